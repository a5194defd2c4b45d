"""A site's side of every round: draw the lot, clip, charge, add noise, mask, store and replay."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, load_file

from medpriv.models.weights import tensor_bytes, tensors_sha256
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.mechanism import Gaussian, LeftToAggregator, MaskedShare, Noise, noisy_sum
from medpriv.privacy.provenance import Provenance, weight_marks
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.records import THROUGH_AN_AGGREGATOR
from medpriv.privacy.secure_sum import Share
from medpriv.protocol.roster import Party
from medpriv.rounds.halves import Drawn, SiteHalf
from medpriv.rounds.messages import Answer, Question, Tensors, as_planned
from medpriv.rounds.plan import Plan, Round, Stage
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically
from medpriv.support.spec import digest

if TYPE_CHECKING:
    from medpriv.site.data import SiteData

_CHANGED = (
    "Warning: this plan began with %d patients. Of those, %d are no longer listed, and count as "
    "empty records. It leaves out %d who have been added since."
)
_OTHER_KEYS = (
    "Warning: round %d names keys that are not on this site's roster, so its answer has no sums. "
    "Unless a site has replaced its keys, compare your rosters with medpriv keys."
)


class SiteRun:
    """One request at one site. Its whole budget is counted with its first answer."""

    #: What each answer to a secure sum says of the site's policy.
    min_sites: int | None = None

    def __init__(
        self, first: Question, data: "SiteData", ledger: LedgerBinding, party: Party | None = None
    ) -> None:
        self.request, self.plan, self._party = first.request, Plan(first.request), party
        self.id, purpose = self.request.digest(), first.method.purpose or first.method.name
        if self.request.trust == "aggregator":
            purpose += THROUGH_AN_AGGREGATOR
        self.account = ledger.account(self.id, self.plan.budget, purpose)
        # A run keeps the patients that it began with. One who has left is an empty record.
        people, self.patients = self.account.listed()
        gone, added = self.patients - len(people), len(ledger.patients) - len(people)
        if gone > 0 or added:
            logging.getLogger("medpriv").warning(_CHANGED, self.patients, gone, added)
            data = replace(data, patients={p.name: data.patients[p.name] for p in people})
            self.account.binding = replace(ledger, patients=people)
        #: Once somebody has left, it names the rest, and is stored with each answer.
        self._remaining = f" {digest(sorted(p.marks[0] for p in people))}" if gone > 0 else ""
        self.data, self.patients = data, self.patients or len(data.patients)
        self.half: SiteHalf[Any] = first.method.load("site")(self.request, data)
        self.randomness, self._prepared = Randomness(), tuple[str, ...]()
        self._cache, self._setups = data.cache / self.id[:16], data.folder / "setups"
        # The site's own folder remembers too, in case the ledger and the home are both restored.
        self._answered = data.folder / "answered" / self.id[:32]
        if self._answered.exists():
            self.account.require_at_least(int(self._answered.read_text() or 1))
        if first.method.split == "train":  # The first releases kept a file for each round.
            self.account.require_at_least(len([*data.folder.glob("updates/[!.]*")]))

    def check(self, question: Question) -> Round:
        """Refuse a question that cannot be answered. Nothing is spent."""
        if question.round > len(self.plan.rounds):
            raise MedprivError(f"its plan has no round {question.round}")
        if not (question.setup_sha256 or self.request.says_all):
            raise MedprivError("it does not name its stage's setup")
        round_ = self.plan.rounds[question.round - 1]
        if len(self.plan.rounds) == 1 and self._is_outdated(round_):
            raise MedprivError("its stored answer holds a patient who has since withdrawn")
        if self._can_mask(question) and isinstance(noise := self._noise(question), MaskedShare):
            for each in self.plan.budget.events:
                noise.share.deviation(each.noise_multiplier)
        is_prepared = self._prepared == (round_.stage.name, question.setup_sha256)
        if not is_prepared and (question.setup or not self.is_paid(question)):
            self.half.check(round_.stage, self._setup(question, round_.stage))
        return round_

    def is_paid(self, question: Question) -> bool:
        return self.account.position().released > self.plan.rounds[question.round - 1].after

    def answer(self, question: Question) -> bytes:
        """Return a round's answer once it is paid for. A repeat gets the stored one for free."""
        round_, account, sums = self.check(question), self.account, None
        # Without sums the round is as if lost, so that the plan can go on.
        if not self._can_mask(question):
            logging.getLogger("medpriv").warning(_OTHER_KEYS, question.round)
        elif not self._is_outdated(round_):
            sums = noisy_sum(
                self._contributions(question, round_),
                round_.stage.shape,
                self.plan.bound(round_.stage, self.patients),
                self._noise(question),
                round_.event,
                account,
                (round_.after, question.asked + self._remaining),
            )
        write_atomically(self._answered, str(account.position().released))
        if question.round == len(self.plan.rounds):
            for folder in (self._cache, self._setups):
                shutil.rmtree(folder, ignore_errors=True)
        elif question.setup:
            write_atomically(self._setups / digest(round_.stage.name), tensor_bytes(question.setup))
        stated = as_planned(account.statement(self.patients)) if question.wants_statement else None
        whose = {"request": self.id, "site": self.data.name, "statement": stated}
        answer = Answer(
            **whose, round=question.round, asked=question.asked, min_sites=self.min_sites
        )
        # Rounding a sum that has no noise yet would let one patient move it further.
        return answer.pack(sums, compress=round_.stage.compress and self.request.trust == "site")

    def _is_outdated(self, round_: Round) -> bool:
        """Tell whether the round was answered before the latest withdrawal."""
        stored = self._remaining and self.account.stored_answer(round_.after + round_.event.count)
        return bool(stored and not stored.asked.endswith(self._remaining))

    def _contributions(self, question: Question, round_: Round) -> Iterator[torch.Tensor]:
        """Nothing runs until these are read, so a stored answer opens no scan."""
        stage, count = round_.stage, 0
        if self._prepared != (stage.name, question.setup_sha256):
            self._prepared = ()
            self._cache.mkdir(parents=True, exist_ok=True)
            setup = self._setup(question, stage)
            try:
                self.half.prepare(stage, setup, self._cache)
            finally:
                self._note_weights(setup)
            self._prepared = stage.name, question.setup_sha256
        lot = self._draw(stage)
        for given in map(torch.as_tensor, self.half.contribute(stage, question.sent, lot)):
            stack = given.view(*[1] * (3 - given.ndim), *given.shape)
            if (count := count + len(stack)) > stage.contributors(len(lot)):
                raise MedprivError("the method gave more contributions than its plan allows")
            yield stack
        self.plan.charge_missed(self.account, round_)

    def _note_weights(self, setup: Tensors) -> None:
        """What a half has trained and stored had no noise, so no copy of it may pass as public."""
        register, marks = self.account.binding.register, set[bytes]()
        for file in self.data.folder.rglob("*.safetensors"):
            with suppress(SafetensorError):  # Nothing can start from a damaged one.
                # A few biases may well be another network's by chance.
                marks |= weight_marks(each for each in load_file(file).values() if each.ndim > 1)
        if marks:
            made = Provenance(private=False, study=self.request.study)
            register.note_product(marks - weight_marks(setup.values()), made)

    def _draw(self, stage: Stage) -> list[Drawn]:
        patients = list(self.data.patients.items())
        drawn = self.randomness.poisson_sample(len(patients), stage.rate)
        seeds = self.randomness.seeds((len(patients),)).tolist()
        return [Drawn(*patients[at], seeds[at]) for at in drawn if patients[at][1]]

    def _noise(self, question: Question) -> Noise:
        if self.request.trust == "aggregator":
            return LeftToAggregator()
        if not ((parties := self.request.parties) and (group := question.group)):
            return Gaussian(self.randomness)
        assert self._party is not None
        party, label = self._party, f"{self._party.roster.digest(group.sites)} {self.id}"
        if question.asked or question.round > 1:
            label += f" {question.round} {question.asked}"
        shares, secrets = parties.shares(len(group.sites)), party.secrets_with(group.sites)
        return MaskedShare(self.randomness, Share(party.name, shares, secrets, label))

    def _can_mask(self, question: Question) -> bool:
        """Tell whether the round's keys are on this site's roster, or its stored answer will do."""
        if not (group := question.group):
            return True
        assert self._party is not None
        roster = self._party.roster
        is_stored = {*group.sites} <= {*roster.sites} and self.is_paid(question)
        return is_stored or roster.holds(group.sites, group.keys_sha256)

    def _setup(self, question: Question, stage: Stage) -> Tensors:
        """Return the stage's setup, from this question or from an earlier one."""
        setup, kept = question.setup, self._setups / digest(stage.name)
        if not setup and kept.exists():
            setup = load(kept.read_bytes())
        if question.setup_sha256 not in ("", tensors_sha256(setup)):
            raise MedprivError("this site lacks the setup that came with its stage's first round")
        return setup
