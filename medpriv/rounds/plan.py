"""A request, and the rounds and noise that follow from it. All of it is public."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import Field, NonNegativeInt, model_validator

from medpriv.features.settings import FeatureSpec
from medpriv.models.settings import NetworkSpec, TrainingSpec
from medpriv.privacy.account import Account
from medpriv.privacy.accounting import calibrate
from medpriv.privacy.budget import FixedPlan, SharedPlan
from medpriv.privacy.events import Event, merge_repeats
from medpriv.privacy.ledger import MAX_ANSWER_BYTES
from medpriv.privacy.mechanism import Bound
from medpriv.privacy.provenance import Inherited
from medpriv.privacy.secure_sum import honest_shares
from medpriv.privacy.statement import Trust
from medpriv.support.errors import MedprivError
from medpriv.support.migration import LAST_IN_DIGEST
from medpriv.support.spec import Positive, Share, Spec
from medpriv.volumes.scans import Task


@dataclass(frozen=True)
class Stage:
    """Rounds in which the same kind of contribution is asked for.

    ``Stage("mean", (1, 3))`` asks every patient once for three numbers, of length at most 1.
    ``Stage("fit", (1, 50), noise=(1,) * 20, rate=0.5)`` asks about half of them in each of 20.
    """

    name: str
    #: How many sums a round has, and how many numbers each.
    shape: tuple[int, int] = (1, 1)
    #: Each round's noise, relative to all others in the plan.
    noise: tuple[float, ...] = (1.0,)
    #: The site clips each of a contribution's rows to this length.
    radius: float = 1.0
    normalise: bool = False
    nonnegative: bool = False
    #: If set, a site's half deals its patients into this many groups, and each group contributes.
    #: At a site with no more patients than that, each must be a group alone.
    groups: int | None = None
    #: Each patient's chance to be in a round.
    rate: float = 1.0
    #: Under ``trust: site``, send a byte a number. Rounding after the noise costs no privacy.
    compress: bool = False

    def __post_init__(self) -> None:
        if self.rate < 1 and (self.shape[0] > 1 or self.groups):
            raise MedprivError(f"stage {self.name}: a sample serves one sum of single patients")
        if not (self.noise and 0 < self.rate <= 1 and min(self.radius, *self.shape) > 0):
            raise MedprivError(f"stage {self.name} has no round, or an impossible size or rate")

    @property
    def rounds(self) -> int:
        return len(self.noise)

    def contributors(self, patients: int) -> int:
        return min(self.groups or patients, patients)


class Round(NamedTuple):
    """One exchange of a plan."""

    #: In the whole plan, from 1.
    number: int
    stage: Stage
    #: In its stage, from 0.
    step: int
    event: Event
    #: How many noisy sums come before it.
    after: int


class Parties(Spec):
    """The sites in a secure sum. Each takes their keys from its own roster."""

    sites: tuple[str, ...] = Field(min_length=1)
    #: How many of them may collude with the coordinator.
    colluders: NonNegativeInt
    #: Only identifies their keys, so that other keys make another request.
    keys_sha256: str

    @model_validator(mode="after")
    def _one_is_honest(self) -> Self:
        if list(self.sites) != sorted({*self.sites}) or self.honest < 1:
            raise ValueError("a secure sum needs distinct sites in order, and more than collude")
        return self

    @property
    def honest(self) -> int:
        return len(self.sites) - self.colluders

    def shares(self, remaining: int) -> float:
        """Return how many shares of the noise make the whole, in a round of so many sites."""
        return honest_shares(len(self.sites), self.colluders, remaining)


class Group(Spec):
    """The sites in one round of a secure sum."""

    sites: tuple[str, ...] = Field(min_length=1)
    keys_sha256: str


class Request(Spec):
    """Names a budget and a method's settings. Each site works out the rounds and noise itself."""

    last_in_digest: ClassVar[tuple[str, ...]] = LAST_IN_DIGEST
    #: Whether it has one round, and holds the hashes of all that is sent with it.
    says_all: ClassVar[bool] = False

    #: Set under ``trust: secure_sum``.
    parties: Parties | None = None
    #: What the weights and labels that it is built on have cost.
    inherited: Inherited | None = None
    study: str
    task: Task
    epsilon: Positive
    delta: Positive
    trust: Trust

    @model_validator(mode="after")
    def _parties_go_with_trust(self) -> Self:
        if (self.trust == "secure_sum") != (self.parties is not None):
            raise ValueError("a secure sum, and nothing else, names its parties")
        return self

    def stages(self) -> list[Stage]:
        """Return what is asked. By default it is one number, once."""
        return [Stage("sum")]

    def networks(self) -> list[tuple[NetworkSpec, TrainingSpec | None, FeatureSpec | None]]:
        """Return each network that a site is to run, with its training and its features."""
        return []

    def further_weights(self) -> Iterable[int]:
        """Count the weights of each thing that a site is to run beside those networks."""
        return ()

    def work_name(self) -> str:
        """Requests with the same name share what a site has stored for them."""
        return self.digest()[:16]


class TrainingRequest(Request):
    """Asks for one network to be trained by gradients."""

    network: NetworkSpec
    training: TrainingSpec
    #: Set if the network is a head on a backbone. The whitening comes with the request.
    features: FeatureSpec | None = None
    #: The part of the budget that buys a comparison of the trained network with its start.
    choice_share: Share = Field(0.0, le=0.5)

    def networks(self) -> list[tuple[NetworkSpec, TrainingSpec | None, FeatureSpec | None]]:
        return [(self.network, self.training, self.features)]


class Plan:
    """A request's rounds, with noise that spends just under its epsilon."""

    def __init__(self, request: Request, stages: list[Stage] | None = None) -> None:
        self.request, self.stages = request, stages or request.stages()
        if len({stage.name for stage in self.stages}) < len(self.stages):
            raise MedprivError("Each stage needs a name of its own.")
        if any(8 * math.prod(stage.shape) > MAX_ANSWER_BYTES for stage in self.stages):
            raise MedprivError("Its sums would be too large to store.")

    @cached_property
    def budget(self) -> FixedPlan:
        request = self.request
        shape = (Event(s.rate, noise, s.shape[0]) for s in self.stages for noise in s.noise)
        merged: Any = merge_repeats(shape)
        events = calibrate(merged, request.epsilon, request.delta)
        plan = FixedPlan(request.epsilon, request.delta, events)
        if parties := request.parties:
            return SharedPlan.of(plan, len(parties.sites), parties.colluders)
        return plan

    @cached_property
    def rounds(self) -> list[Round]:
        rounds, after = list[Round](), 0
        for stage in self.stages:
            for step in range(stage.rounds):
                planned: Any = self.budget.after(after)
                event = replace(planned, count=stage.shape[0])
                rounds.append(Round(len(rounds) + 1, stage, step, event, after))
                after += event.count
        return rounds

    def bound(self, stage: Stage, patients: int) -> Bound:
        """In a secure sum, a site's noise also covers the others, whose groups may be larger."""
        is_shared = bool(stage.groups and (self.request.parties or stage.groups < patients))
        return Bound(stage.radius, is_shared, stage.nonnegative, stage.normalise)

    def noise_on_sum(self, round_: Round, sizes: Collection[int]) -> float:
        """Return the standard deviation on each number of the total of sites of these sizes."""
        reaches = [self.bound(round_.stage, size).sensitivity for size in sizes]
        whole = max(reaches) if self.request.trust == "aggregator" else math.hypot(*reaches)
        shares = parties.shares(len(sizes)) if (parties := self.request.parties) else 1
        return round_.event.noise_multiplier * whole / math.sqrt(shares)

    def charge_missed(self, account: Account, round_: Round) -> None:
        """Charge the rounds that were missed before this one, so that each keeps its own noise."""
        released = account.position().released
        for missed in self.rounds[: round_.number - 1]:
            if missed.after >= released:
                account.charge(missed.event, secure=True)
