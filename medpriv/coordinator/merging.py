"""Merging the sites' votes into noisy means."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from medpriv.clustering.estimator import LabelClustering
from medpriv.coordinator.links import Link, gather, require_everyone
from medpriv.ensemble.site_styles import cluster_codes
from medpriv.ensemble.voting import VotePlan, noise_on_mean
from medpriv.methods.pate.codecs.base import Codec
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.mechanism import Bound, noisy_sum
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.secure_sum import open_sum
from medpriv.privacy.statement import Statement
from medpriv.protocol.messages import STATEMENT_BYTES
from medpriv.protocol.pate import VoteRequest
from medpriv.protocol.sums import SumRequest, VoteAnswer
from medpriv.support.errors import MedprivError


@dataclass(frozen=True)
class Consensus:
    """The noisy mean of the votes, and the guarantee that covers it."""

    request: SumRequest
    codes: torch.Tensor
    noise: float
    statement: Statement

    def digest(self) -> str:
        return hashlib.sha256(self.codes.numpy().data).hexdigest()

    def maps(self, codec: Codec) -> Iterator[torch.Tensor]:
        assert isinstance(self.request, VoteRequest)
        self.request.require_codec(codec)
        for code, shape in zip(self.codes, self.request.mask_shapes(), strict=True):
            yield codec.decode(code[: codec.size(shape)], shape, self.noise)


def collect_votes(
    link: Link, request: SumRequest, packed: bytes, sites: Collection[str]
) -> list[VoteAnswer]:
    limit = request.answer_bytes + STATEMENT_BYTES
    answers = gather(link, packed, sites, partial(VoteAnswer.read, request=request), limit)
    require_everyone(request, [answer.site for answer, _ in answers])
    if not answers:
        raise MedprivError("No site has answered.")
    return [answer for answer, _ in answers]


def merge_answers(
    request: SumRequest, answers: Sequence[VoteAnswer], ledger: LedgerBinding | None = None
) -> Consensus:
    """Average the sites' votes. As the trusted aggregator, add the noise first.

    The aggregator's ``ledger`` keeps the noisy result, so that the same sums are noised only once.
    """
    plans = [request.plan(answer.statement.patients) for answer in answers]
    statement = Statement({a.site: replace(a.statement, bytes_sent=len(a.pack())) for a in answers})
    if request.trust == "site":
        total = torch.stack([answer.sums for answer in answers]).sum(0)
    elif request.trust == "secure_sum":
        total = open_sum(answer.sums for answer in answers).float()
    else:
        assert ledger is not None
        total = _add_noise_once(request, answers, plans, ledger)
        statement = replace(statement, insecure_noise=request.digest() in ledger.register.insecure)
    teachers = sum(plan.teachers for plan in plans)
    noise = noise_on_mean(plans, request.trust, request.parties.colluders if request.parties else 0)
    return Consensus(request, total / teachers, noise, statement)


def merge_by_style(
    consensus: Consensus, answers: Sequence[VoteAnswer], styles: int
) -> tuple[LabelClustering, list[Consensus]]:
    """Cluster the sites by their noisy votes, and average each style's votes apart."""
    if consensus.request.trust != "site":
        raise MedprivError("Only votes that their own site has noised may be clustered.")
    styles = min(styles, len(answers))
    plans = [consensus.request.plan(answer.statement.patients) for answer in answers]
    codes = torch.stack([a.sums / p.teachers for a, p in zip(answers, plans, strict=True)], 1)
    noises = [plan.noise / plan.teachers for plan in plans]
    clustering, weights = cluster_codes(codes, noises, styles)
    clustering.client_names = [answer.site for answer in answers]
    return clustering, [
        replace(consensus, codes=row @ codes, noise=float((row * torch.tensor(noises)).norm()))
        for row in weights
    ]


def _add_noise_once(
    request: SumRequest,
    answers: Sequence[VoteAnswer],
    plans: Sequence[VotePlan],
    ledger: LedgerBinding,
) -> torch.Tensor:
    method = "PATE" if request.method == "pate" else request.method
    purpose = f"{method} aggregation of {', '.join(sorted(answer.site for answer in answers))}"
    same_request = (run for run in ledger.open().runs() if run.id == request.digest())
    if earlier := [run.purpose for run in same_request if run.purpose != purpose]:
        raise MedprivError(f"The noise was already added, in the {earlier[0]}. Give those answers.")
    # A sum of unit codes is no longer than its teachers are many, so honest sums are not clipped.
    bound = Bound(max(p.teachers for p in plans), max(p.bound.sensitivity for p in plans))
    return noisy_sum(
        (answer.sums[None] for answer in answers),
        size=request.shape[1],
        bound=bound,
        event=plans[0].event,
        account=ledger.account(request.digest(), plans[0].budget, purpose),
        randomness=Randomness(),
        remember=True,
    )
