"""A site's side of every round: draw the lot, clip, charge, add noise, mask, store and replay."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file

from medpriv.models.weights import tensor_bytes, tensors_sha256
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.mechanism import Gaussian, LeftToAggregator, MaskedShare, Noise, noisy_sum
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.secure_sum import Share
from medpriv.privacy.statement import THROUGH_AN_AGGREGATOR
from medpriv.protocol.roster import Party
from medpriv.rounds.halves import Drawn, SiteHalf
from medpriv.rounds.messages import Answer, Question, Tensors, as_planned
from medpriv.rounds.plan import Plan, Round, Stage
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically

if TYPE_CHECKING:
    from medpriv.site.data import SiteData


class SiteRun:
    """One request at one site. Its whole budget is counted with its first answer."""

    def __init__(
        self, first: Question, data: "SiteData", ledger: LedgerBinding, party: Party | None = None
    ) -> None:
        self.request, self.plan, self._party = first.request, Plan(first.request), party
        purpose = first.method.purpose + THROUGH_AN_AGGREGATOR * (
            self.request.trust == "aggregator"
        )
        self.account = ledger.account(self.request.digest(), self.plan.budget, purpose)
        # A run keeps the patients that it began with. One who has left is an empty record.
        people, self.patients = self.account.listed()
        if len(people) < len(ledger.patients):
            data = replace(data, patients={p.name: data.patients[p.name] for p in people})
            self.account.binding = replace(ledger, patients=people)
        self.data, self.patients = data, self.patients or len(data.patients)
        self.half: SiteHalf[Any] = first.method.load("site")(self.request, data)
        self.randomness, self._prepared = Randomness(), tuple[str, ...]()
        # The site's own folder remembers too, in case the ledger and the home are both restored.
        self._answered = data.folder / "answered" / self.request.digest()[:32]
        if self._answered.exists():
            self.account.require_at_least(int(self._answered.read_text() or 1))

    def check(self, question: Question) -> Round:
        """Refuse a question that cannot be answered. Nothing is spent."""
        if question.round > len(self.plan.rounds):
            raise MedprivError(f"its plan has no round {question.round}")
        round_ = self.plan.rounds[question.round - 1]
        if isinstance(noise := self._noise(question), MaskedShare):
            for each in self.plan.budget.events:
                noise.share.deviation(each.noise_multiplier)
        if self._prepared != self._preparation(question) and not self.is_paid(question):
            self.half.check(round_.stage, self._setup(question))
        return round_

    def is_paid(self, question: Question) -> bool:
        return self.account.position().released > self.plan.rounds[question.round - 1].after

    def answer(self, question: Question) -> bytes:
        """Return a round's answer once it is paid for. A repeat gets the stored one for free."""
        round_, account = self.check(question), self.account
        sums = noisy_sum(
            self._contributions(question, round_),
            round_.stage.shape,
            self.plan.bound(round_.stage, self.patients),
            self._noise(question),
            round_.event,
            account,
            (round_.after, question.asked),
        )
        write_atomically(self._answered, str(account.position().released))
        if question.round == len(self.plan.rounds):
            for folder in (self._cache, self.data.folder / "setups"):
                shutil.rmtree(folder, ignore_errors=True)
        stated = as_planned(account.statement(self.patients)) if question.wants_statement else None
        whose = {"request": self.request.digest(), "site": self.data.name, "statement": stated}
        answer = Answer(**whose, round=question.round, asked=question.asked)
        return answer.pack(sums, compress=round_.stage.compress)

    def _contributions(self, question: Question, round_: Round) -> Iterator[torch.Tensor]:
        """Nothing runs until these are read, so a stored answer opens no scan."""
        stage, count = round_.stage, 0
        if self._prepared != (preparation := self._preparation(question)):
            self.half.prepare(stage, self._setup(question, keep=stage.rounds > 1), self._cache)
            self._prepared = preparation
        lot = self._draw(stage)
        for contribution in self.half.contribute(stage, question.sent, lot):
            stack = contribution[None] if contribution.ndim == 2 else contribution
            if (count := count + len(stack)) > (stage.groups or len(lot)):
                raise MedprivError("the method gave more contributions than its plan allows")
            yield stack
        # Rounds that this site missed stay charged, so that each has its planned noise.
        for missed in self.plan.rounds[: question.round - 1]:
            if self.account.position().released == missed.after:
                self.account.charge(missed.event, secure=True)

    def _draw(self, stage: Stage) -> list[Drawn]:
        patients = list(self.data.patients.items())
        drawn = self.randomness.poisson_sample(len(patients), stage.rate)
        seeds = self.randomness.seeds((len(patients),)).tolist()
        return [Drawn(*patients[at], seeds[at]) for at in drawn if patients[at][1]]

    def _noise(self, question: Question) -> Noise:
        if self.request.trust == "aggregator":
            return LeftToAggregator()
        if not (parties := self.request.parties):
            return Gaussian(self.randomness)
        assert self._party is not None
        party, content = self._party, [str(question.round), question.asked] * bool(question.asked)
        label = " ".join([party.roster.digest(parties.sites), self.request.digest(), *content])
        share = Share(party.name, parties.honest, party.secrets_with(parties.sites), label)
        return MaskedShare(self.randomness, share)

    def _setup(self, question: Question, *, keep: bool = False) -> Tensors:
        """Return the stage's setup, from this question or from an earlier one."""
        if not (expected := question.setup_sha256):
            if len(self.plan.rounds) > 1:  # Two rounds would share a mask.
                raise MedprivError("it does not name its stage's setup")
            return question.setup
        kept = self.data.folder / "setups" / f"{self.plan.rounds[question.round - 1].stage.name}.st"
        setup = question.setup or (load_file(kept) if kept.exists() else {})
        if tensors_sha256(setup) != expected:
            raise MedprivError("this site lacks the setup that came with its stage's first round")
        if keep and question.setup:
            write_atomically(kept, tensor_bytes(setup))
        return setup

    def _preparation(self, question: Question) -> tuple[str, ...]:
        return self.plan.rounds[question.round - 1].stage.name, question.setup_sha256

    @property
    def _cache(self) -> Path:
        return self.data.cache / self.request.digest()[:16]
