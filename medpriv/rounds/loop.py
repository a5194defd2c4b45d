"""The coordinator's side of every plan: ask, open the sum, update the state, save it."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import Field

from medpriv.models.weights import tensors_sha256
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.mechanism import Gaussian, SiteSums, noisy_sum
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.secure_sum import open_sum
from medpriv.privacy.statement import Statement
from medpriv.protocol.cover import REFUSAL, Cover, Refusal
from medpriv.protocol.links import Asking, Link
from medpriv.protocol.wire import pack, require_size, unpack
from medpriv.rounds.halves import CoordinatorHalf, NoisySum
from medpriv.rounds.messages import (
    Answer,
    Question,
    Stated,
    Tensors,
    answer_limit,
    below,
    prefixed,
)
from medpriv.rounds.method import Method
from medpriv.rounds.plan import Plan, Round
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically
from medpriv.support.progress import Progress, no_progress
from medpriv.support.spec import Spec


class _Saved(Spec):
    """What the coordinator keeps between rounds, beside the tensors."""

    done: int = 0
    #: Of every site that ever took part, with the bytes and rounds that it sent.
    statements: dict[str, Stated] = Field(default_factory=dict)
    #: The stage of the round that is being asked, and the sites that hold its setup.
    stage: str = ""
    holders: tuple[str, ...] = ()


@dataclass
class Loop:
    """Drives one plan to its end, going on from its checkpoint.

    Each round is saved before it is asked, so a resumed run asks the very same again.
    """

    method: Method
    half: CoordinatorHalf[Any]
    link: Link
    sites: Collection[str]
    #: Keeps the noisy sums under ``trust: aggregator``, so that raw ones are noised only once.
    aggregator: LedgerBinding
    checkpoint: Path
    progress: Progress = no_progress
    cover: Cover = field(default_factory=Cover)

    def run(self) -> tuple[Tensors, Statement]:
        """Return the last state, and the guarantee that covers it."""
        self._plan = plan = Plan(request := self.half.request)
        saved, state, setup, sent = self._resume()
        self._statements, begun, holders = dict(saved.statements), saved.stage, {*saved.holders}
        for round_ in plan.rounds[saved.done :]:
            number, stage, step = round_[:3]
            if begun != stage.name:
                state, setup = self.half.begin(stage, state)
                begun, holders = stage.name, set()
            if not saved.stage or number > saved.done + 1:
                sent = self.half.ask(stage, step, state)
                if not request.says_all:
                    self._save(number - 1, begun, holders, state=state, setup=setup, sent=sent)
            question = Question(
                self.method,
                request,
                number,
                {} if holders >= {*self.sites} else setup,
                "" if request.says_all else tensors_sha256(setup),
                sent,
                number == len(plan.rounds) or not self._statements.keys() >= {*self.sites},
                self.cover,
            )
            holders = {*(sums := self._gather(question, round_))}
            if total := self._open(round_, sums):
                state = self.half.update(stage, step, state, replace(total, sent=sent))
            elif len(plan.rounds) == 1:
                raise MedprivError("A site has paid for its answer, but has lost it.")
            self.progress("Rounds", number, len(plan.rounds))
        if len(plan.rounds) > 1:  # A single round is merged anew, so a late answer can be added.
            self._save(len(plan.rounds), begun, holders, state=state)
        is_seeded = request.digest() in self.aggregator.register.insecure
        return state, Statement(dict(sorted(self._statements.items())), insecure_noise=is_seeded)

    def _gather(self, question: Question, round_: Round) -> dict[str, torch.Tensor | None]:
        """Return the sound answers' sums by site, and count them in the statements."""
        rounds, limit = len(self._plan.rounds), answer_limit(round_.stage)
        run, read = question.request.digest(), partial(self._read, question, round_)
        asking = Asking(question.pack(), self.sites, limit, run, round_.number, rounds, read)
        sums, sources, faults = dict[str, torch.Tensor | None](), dict[str, str](), []
        for source, content, sender in self.link.exchange(asking):
            try:
                site, (answer, values) = read(content, sender)
                if isinstance(answer, Refusal):
                    reason = answer.reason or "no reason was given"
                    logging.getLogger("medpriv").warning("%s has declined: %s", site, reason)
                    continue
                if site in sums:
                    raise MedprivError(f"it is a duplicate: {sources[site]} is also from {site}")
            except MedprivError as error:
                faults.append(f"{source}: {str(error).rstrip('.')}.")
                continue
            sums[site], sources[site] = values, source
            size, count = len(content), int(values is not None)
            if earlier := self._statements.get(site):
                size, count = size + (earlier.bytes_sent or 0), count + (earlier.rounds or 0)
            self._statements[site] = replace(
                answer.statement or self._statements[site],
                bytes_sent=size,
                rounds=count if rounds > 1 else None,
            )
        if faults:
            self.link.reject(faults)
        self._require_enough(sums, round_)
        return dict(sorted(sums.items()))

    def _read(
        self, question: Question, round_: Round, content: bytes, sender: str | None
    ) -> tuple[str, tuple[Answer | Refusal, torch.Tensor | None]]:
        """Return a sound reply's site and its content."""
        require_size(content, answer_limit(round_.stage))
        reply: tuple[Answer | Refusal, torch.Tensor | None]
        if (message := unpack(content)).kind == REFUSAL:
            reply = message.read(REFUSAL, Refusal), None
            if reply[0].request != question.request.digest():
                raise MedprivError("it declines another study's request")
        else:
            reply = Answer.read(message, question, round_.stage)
        if (site := reply[0].site) not in self.sites or sender not in (None, site):
            raise MedprivError(f"it is from {site[:80]!r}, which was not asked")
        return site, reply

    def _require_enough(self, answered: Collection[str], round_: Round) -> None:
        request = self._plan.request
        if request.parties and (missing := ", ".join(sorted({*self.sites} - {*answered}))):
            raise MedprivError(
                f"The secure sum cannot be opened without {missing}. Run the study again when "
                f"every site can answer; that costs nothing more. Asking again without {missing} "
                "is a new study in a new --output. It costs the patients of each site that has "
                f"answered another epsilon {request.epsilon:g} and delta {request.delta:g}, "
                "because the missing answers could still arrive. Each site's policy.min_sites "
                "must also allow it."
            )
        if not answered:
            raise MedprivError(
                f"No site has answered round {round_.number}. Each site's own log says why. Run "
                "the study again to go on."
            )

    def _open(self, round_: Round, sums: Mapping[str, torch.Tensor | None]) -> NoisySum | None:
        plan, stage, trust = self._plan, round_.stage, self._plan.request.trust
        given = {site: values for site, values in sums.items() if values is not None}
        if not given or (trust == "secure_sum" and len(given) < len(sums)):
            return None
        sizes = {site: self._statements[site].patients for site in given}

        def of(total: torch.Tensor, *sites: str) -> NoisySum:
            count = stage.rate * sum(stage.contributors(sizes[site]) for site in sites)
            return NoisySum(total, plan.noise_on_sum(round_, [sizes[s] for s in sites]), count)

        if trust == "secure_sum":
            return of(open_sum(given.values(), stage.radius).float(), *given)
        if trust == "aggregator":
            return of(self._add_noise(round_, given, max(sizes.values())), *given)
        total = of(torch.stack([*given.values()]).sum(0), *given)
        return replace(total, by_site={site: of(own, site) for site, own in given.items()})

    def _add_noise(self, round_: Round, raw: Mapping[str, torch.Tensor], most: int) -> torch.Tensor:
        plan, names = self._plan, f"aggregation of {', '.join(raw)}"
        account = self.aggregator.account(plan.request.digest(), plan.budget, names)
        first = account.ledger.declared(account.run.id)
        if first and len(plan.rounds) == 1 and not first.purpose.endswith(names):
            raise MedprivError(f"The noise was already added, in the {first.purpose}. Give those.")
        plan.charge_missed(account, round_)
        bound = SiteSums(**vars(plan.bound(round_.stage, most)))
        sums, noise = (each[None] for each in raw.values()), Gaussian(Randomness())
        terms = round_.stage.shape, bound, noise, round_.event, account
        noisy: torch.Tensor | None = noisy_sum(sums, *terms, (round_.after, names))
        if noisy is None:
            raise MedprivError(f"The noisy sum of round {round_.number} is no longer kept.")
        return noisy

    def _resume(self) -> tuple[_Saved, Tensors, Tensors, Tensors]:
        if not self.checkpoint.exists():
            return _Saved(), {}, {}, {}
        try:
            message = unpack(self.checkpoint.read_bytes())
            saved, tensors = message.read("rounds", _Saved), message.tensors
        except MedprivError as error:
            raise MedprivError(f"{self.checkpoint}: {error}, or restore it.") from error
        # The first releases saved no stage, and nothing but the state.
        state = below("state", tensors) if saved.stage else tensors
        return saved, state, below("setup", tensors), below("sent", tensors)

    def _save(self, done: int, stage: str, holders: Collection[str], **groups: Tensors) -> None:
        saved = _Saved(done=done, statements=self._statements, stage=stage, holders=sorted(holders))
        write_atomically(self.checkpoint, pack("rounds", saved, prefixed(**groups)))
