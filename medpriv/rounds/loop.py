"""The coordinator's side of every plan: ask, open the sum, update the state, save it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from medpriv.models.weights import tensors_sha256
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.mechanism import Gaussian, SiteSums, noisy_sum
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.secure_sum import open_sum
from medpriv.privacy.statement import Statement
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
    """What the coordinator keeps between rounds, beside the state and the stage's setup."""

    done: int = 0
    #: Of every site that ever took part, with the bytes and rounds that it sent.
    statements: dict[str, Stated] = {}  # noqa: RUF012
    #: The stage that has begun, and the sites that hold its setup.
    stage: str = ""
    holders: tuple[str, ...] = ()


@dataclass
class Loop:
    """Drives one plan to its end, going on from its checkpoint."""

    method: Method
    half: CoordinatorHalf[Any]
    link: Link
    sites: Collection[str]
    #: Keeps the noisy sums under ``trust: aggregator``, so that raw ones are noised only once.
    aggregator: LedgerBinding
    checkpoint: Path
    progress: Progress = no_progress

    def run(self) -> tuple[Tensors, Statement]:
        """Return the last state, and the guarantee that covers it."""
        self._plan = plan = Plan(self.half.request)
        saved, state, setup = self._resume()
        for round_ in plan.rounds[saved.done :]:
            stage, is_long = round_.stage, len(plan.rounds) > 1
            if saved.stage != stage.name:
                state, setup = self.half.begin(stage, state)
                saved = saved.model_copy(update={"stage": stage.name, "holders": ()})
                self._save(saved, state, setup)
            question = Question(
                self.method,
                plan.request,
                round_.number,
                {} if {*self.sites} <= {*saved.holders} else setup,
                tensors_sha256(setup) if is_long else "",
                self.half.ask(stage, round_.step, state),
                round_ == plan.rounds[-1] or not saved.statements.keys() >= {*self.sites},
            )
            statements = dict(saved.statements)
            sums = self._gather(question, round_, statements)
            if total := self._open(round_, sums, {n: s.patients for n, s in statements.items()}):
                state = self.half.update(stage, round_.step, state, total)
            elif not is_long:
                raise MedprivError("A site has paid for its answer, but has lost it.")
            holders = sorted(sums)
            saved = _Saved(
                done=round_.number, statements=statements, stage=stage.name, holders=holders
            )
            self._save(saved, state, setup)
            if is_long:
                self.progress("Rounds", round_.number, len(plan.rounds))
        is_seeded = plan.request.digest() in self.aggregator.register.insecure
        return state, Statement(dict(sorted(saved.statements.items())), insecure_noise=is_seeded)

    def _gather(
        self, question: Question, round_: Round, statements: dict[str, Stated]
    ) -> dict[str, torch.Tensor | None]:
        """Return the sound answers' sums by site, and count them in ``statements``."""
        rounds, limit = len(self._plan.rounds), answer_limit(round_.stage)
        run = question.request.digest()
        asking = Asking(question.pack(), self.sites, limit, run, round_.number, rounds)
        sums, sources, faults = dict[str, torch.Tensor | None](), dict[str, str](), []
        for source, content, sender in self.link.exchange(asking):
            try:
                require_size(content, limit)
                answer, values = Answer.read(unpack(content), question, round_.stage)
                if (site := answer.site) not in self.sites or sender not in (None, site):
                    raise MedprivError(f"it is from {site[:80]!r}, which was not asked")
                if site in sums:
                    raise MedprivError(f"it is a duplicate: {sources[site]} is also from {site}")
            except MedprivError as error:
                faults.append(f"{source}: {str(error).rstrip('.')}.")
                continue
            sums[site], sources[site], earlier = values, source, statements.get(site)
            sent = len(content) + ((earlier and earlier.bytes_sent) or 0)
            count = (
                (values is not None) + ((earlier and earlier.rounds) or 0) if rounds > 1 else None
            )
            latest = answer.statement or statements[site]
            statements[site] = replace(latest, bytes_sent=sent, rounds=count)
        if faults:
            self.link.reject(faults)
        self._require_enough(sums, round_)
        return dict(sorted(sums.items()))

    def _require_enough(self, answered: Collection[str], round_: Round) -> None:
        request = self._plan.request
        if request.parties and (
            missing := ", ".join(sorted({*request.parties.sites} - {*answered}))
        ):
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

    def _open(
        self, round_: Round, sums: Mapping[str, torch.Tensor | None], sizes: Mapping[str, int]
    ) -> NoisySum | None:
        plan, stage, trust = self._plan, round_.stage, self._plan.request.trust
        given = {site: values for site, values in sums.items() if values is not None}
        if not given or (trust == "secure_sum" and len(given) < len(sums)):
            return None

        def of(total: torch.Tensor, *sites: str) -> NoisySum:
            count = stage.rate * sum(stage.contributors(sizes[site]) for site in sites)
            return NoisySum(total, plan.noise_on_sum(round_, [sizes[s] for s in sites]), count)

        if trust == "secure_sum":
            return of(open_sum(given.values(), stage.radius).float(), *given)
        if trust == "aggregator":
            return of(self._add_noise(round_, given, max(sizes[site] for site in given)), *given)
        total = of(torch.stack([*given.values()]).sum(0), *given)
        return replace(total, by_site={site: of(own, site) for site, own in given.items()})

    def _add_noise(self, round_: Round, raw: Mapping[str, torch.Tensor], most: int) -> torch.Tensor:
        plan, names = self._plan, f"aggregation of {', '.join(raw)}"
        account = self.aggregator.account(plan.request.digest(), plan.budget, names)
        first = account.ledger.declared(account.run.id)
        if first and len(plan.rounds) == 1 and not first.purpose.endswith(names):
            raise MedprivError(f"The noise was already added, in the {first.purpose}. Give those.")
        bound = SiteSums(**vars(plan.bound(round_.stage, most)))
        sums, noise = (each[None] for each in raw.values()), Gaussian(Randomness())
        terms = round_.stage.shape, bound, noise, round_.event, account
        noisy: torch.Tensor | None = noisy_sum(sums, *terms, (round_.after, names))
        if noisy is None:
            raise MedprivError(f"The noisy sum of round {round_.number} is no longer kept.")
        return noisy

    def _resume(self) -> tuple[_Saved, Tensors, Tensors]:
        if not self.checkpoint.exists():
            return _Saved(), {}, {}
        try:
            message = unpack(self.checkpoint.read_bytes())
            saved, setup = message.read("rounds", _Saved), below("setup", message.tensors)
        except MedprivError as error:
            raise MedprivError(f"{self.checkpoint}: {error}, or restore it.") from error
        return (
            saved,
            {n: t for n, t in message.tensors.items() if not n.startswith("setup/")},
            setup,
        )

    def _save(self, saved: _Saved, state: Tensors, setup: Tensors) -> None:
        """A single round is merged anew each time, so that a late answer can still be added."""
        if len(self._plan.rounds) > 1:
            write_atomically(
                self.checkpoint, pack("rounds", saved, state | prefixed("setup", setup))
            )
