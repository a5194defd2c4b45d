"""The noisy sums that one run may draw, decided before it starts.

Tight accounting is valid only for noise levels fixed in advance. Levels chosen from earlier noisy
values need a filter: each noisy sum has a cost, and the run stops before the costs add up to more
than a limit. A filter's epsilon is its whole budget, however much of it was used.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln

from medpriv.privacy.accounting import check_target, gaussian_mu, plan_epsilon
from medpriv.privacy.events import AnyEvent, Event, PureEvent, same_mechanism
from medpriv.support.errors import BudgetError, MedprivError

Floats = NDArray[np.float64]
Sampler = Literal["constrained", "coreset", "uniform"]
_MARGIN = 0.999  # Keeps round-off, here or in a checker, on the safe side of the limit.
#: The Rényi orders among which a filter chooses.
ORDERS = tuple(sorted({round(order) for order in np.geomspace(2, 4096, 80)}))
_ROUND_OFF = 1e-5  # How far noise calibrated on another machine may differ.


@dataclass(frozen=True)
class FixedPlan:
    """A budget that admits only the noisy sums that it lists in advance."""

    epsilon: float
    delta: float
    events: tuple[Event, ...]
    accounting: Literal["pld"] = "pld"

    def verify(self) -> None:
        check_target(self.epsilon, self.delta)
        if plan_epsilon(self.events, self.delta) > self.epsilon:
            raise BudgetError(f"The planned noise is too little for epsilon {self.epsilon:g}.")

    def after(self, released: int) -> Event | None:
        """Return the noisy sums that come next at one noise level, if any are left."""
        for planned in self.events:
            if released < planned.count:
                return replace(planned, count=planned.count - released)
            released -= planned.count
        return None

    def share(self, event: AnyEvent) -> float:
        """Return the part of the budget that an event uses. Here it only shows progress."""
        whole = sum(planned.count / planned.noise_multiplier**2 for planned in self.events)
        return event.count / event.noise_multiplier**2 / whole

    def admits(self, event: AnyEvent, released: int, used: float) -> bool:
        planned = self.after(released)
        return bool(planned and same_mechanism(planned, event) and event.count <= planned.count)

    def mu_squared(self) -> float:
        """Return what the whole budget costs a Gaussian-DP filter, which ignores sampling."""
        return sum(event.count / event.noise_multiplier**2 for event in self.events)

    def divergence(self, order: int) -> float:
        """Return what the whole budget costs a Rényi filter of this order."""
        return sum(event_divergence(event, order) for event in self.events)


@dataclass(frozen=True, kw_only=True)
class SharedPlan(FixedPlan):
    """A fixed plan of secure sums. Its events hold the noise that the honest sites add together."""

    sites_in_sum: int
    colluders: int
    #: What is left of the guarantee if the assumption fails.
    epsilon_if_one_more_colludes: float
    epsilon_if_all_others_collude: float

    @classmethod
    def of(cls, plan: FixedPlan, sites: int, colluders: int) -> "SharedPlan":
        def epsilon(honest: int) -> float:
            kept = math.sqrt(honest / (sites - colluders))
            left = (replace(e, noise_multiplier=e.noise_multiplier * kept) for e in plan.events)
            return max(plan.epsilon, math.ceil(100 * plan_epsilon(tuple(left), plan.delta)) / 100)

        return cls(
            **vars(plan),
            sites_in_sum=sites,
            colluders=colluders,
            epsilon_if_one_more_colludes=epsilon(max(1, sites - colluders - 1)),
            epsilon_if_all_others_collude=epsilon(1),
        )


@dataclass(frozen=True)
class _Filter:
    """A budget that admits noisy sums at any noise level, until their shares add up to 1."""

    epsilon: float
    delta: float

    def shares(self, sampling_rate: float, multipliers: Floats) -> Floats:
        """Return the part of the budget that one noisy sum uses at each noise level."""
        raise NotImplementedError

    def verify(self) -> None:
        check_target(self.epsilon, self.delta)

    def share(self, event: AnyEvent) -> float:
        assert isinstance(event, Event)
        multipliers = np.array([event.noise_multiplier])
        return event.count * float(self.shares(event.sampling_rate, multipliers)[0])

    def admits(self, event: AnyEvent, released: int, used: float) -> bool:
        return isinstance(event, Event) and used + self.share(event) <= 1

    def mu_squared(self) -> float:
        return math.inf

    def divergence(self, order: int) -> float:
        return order * self.mu_squared() / 2


@dataclass(frozen=True)
class GaussianFilter(_Filter):
    """Keeps the sum of 1/z² under mu². It takes no credit for sampling."""

    accounting: Literal["gdp_filter"] = "gdp_filter"

    @cached_property
    def limit(self) -> float:
        return _MARGIN * gaussian_mu(self.epsilon, self.delta) ** 2

    def shares(self, sampling_rate: float, multipliers: Floats) -> Floats:
        return multipliers**-2.0 / self.limit

    def mu_squared(self) -> float:
        return self.limit


@dataclass(frozen=True)
class RenyiFilter(_Filter):
    """Keeps the summed Rényi divergence at one whole order under what converts to epsilon."""

    order: int
    accounting: Literal["renyi_filter"] = "renyi_filter"

    @cached_property
    def limit(self) -> float:
        order = self.order
        conversion = math.log1p(-1 / order) - math.log(self.delta * order) / (order - 1)
        return _MARGIN * (self.epsilon - conversion)

    def verify(self) -> None:
        super().verify()
        if self.order < 2 or self.limit <= 0:
            raise BudgetError(f"Rényi order {self.order} cannot give epsilon {self.epsilon:g}.")

    def shares(self, sampling_rate: float, multipliers: Floats) -> Floats:
        return _divergences(self.order, sampling_rate, multipliers) / self.limit

    def divergence(self, order: int) -> float:
        """At a lower order it is smaller in proportion, which ``is_proportional`` verifies."""
        return self.limit * order / self.order if order <= self.order else math.inf

    def is_proportional(self, event: AnyEvent, order: int) -> bool:
        assert isinstance(event, Event)
        own = event_divergence(event, self.order) / self.order
        return order > self.order or event_divergence(event, order) / order <= own * (1 + 1e-9)


@dataclass(frozen=True)
class PurePlan:
    """A pure-epsilon budget: one sample, then ``iterations`` pairs of noisy counts and sums.

    A record is kept with chance q and weighted by 1/q. Its length, as a share of the public bound,
    decides q and its cost. The lengths in a cohort are private, so every length must meet epsilon.
    """

    epsilon: float
    iterations: int
    #: The noise's scale over the sensitivity, for the counts and for the sums.
    count_noise: float
    sum_noise: float
    sampler: Sampler
    #: Except under ``constrained``, q is ``base + slope * length²``, and at most 1.
    base: float = 1.0
    slope: float = 0.0
    delta: float = 0.0
    accounting: Literal["pure"] = "pure"

    @property
    def pair(self) -> tuple[PureEvent, PureEvent]:
        return PureEvent(self.count_noise), PureEvent(self.sum_noise)

    def meets_epsilon(self, lengths: Floats, chances: Floats) -> NDArray[np.bool_]:
        """Weighting raises a record's cost to c, and sampling lowers it to log(1 + q expm1(c))."""
        cost = self.iterations * (1 / self.count_noise + lengths / self.sum_noise) / chances
        sampled = np.logaddexp(0, np.log(chances) + cost + np.log(-np.expm1(-cost)))
        return np.asarray(sampled <= _MARGIN * self.epsilon)

    def fixed_chances(self, lengths: Floats) -> Floats:
        return np.minimum(1.0, self.base + self.slope * lengths**2)

    def is_sound(self) -> bool:
        """Tell whether a record of any length meets epsilon.

        Lengths are cut into narrow ranges. A longer record and a lower chance both cost more, so
        each range is checked with its greatest length and its lowest chance.
        """
        if self.sampler == "constrained":  # It raises q as far as needed, so q = 1 must do.
            return bool(self.meets_epsilon(np.ones(1), np.ones(1)).all())
        edges = np.linspace(0, 1, 2049)
        lowest = self.fixed_chances(edges[:-1])
        return self.slope >= 0 and bool(self.meets_epsilon(edges[1:], lowest).all())

    def verify(self) -> None:
        if not self.is_sound():
            raise BudgetError(f"A record at the bound would cost over epsilon {self.epsilon:g}.")

    def share(self, event: AnyEvent) -> float:
        return event.count / (2 * self.iterations)

    def admits(self, event: AnyEvent, released: int, used: float) -> bool:
        return released < 2 * self.iterations and event == self.pair[released % 2]

    def mu_squared(self) -> float:
        return math.inf

    def divergence(self, order: int) -> float:
        """Bun and Steinke, arXiv:1605.02065, proposition 1.4."""
        return min(self.epsilon, order * self.epsilon**2 / 2)


@dataclass(frozen=True)
class EarlierRelease(_Filter):
    """What the release that a run starts from has cost. It pays for nothing new."""

    accounting: Literal["earlier_release"] = "earlier_release"

    def admits(self, event: AnyEvent, released: int, used: float) -> bool:
        return False


@dataclass(frozen=True)
class Exposure(EarlierRelease):
    """Patients were made public, or were learned from without noise. No later run protects them."""

    epsilon: float = math.inf
    delta: float = 1.0
    accounting: Literal["exposure"] = "exposure"  # type: ignore[assignment]

    def verify(self) -> None:
        """There is no guarantee to check."""


Filter = GaussianFilter | RenyiFilter
Budget = FixedPlan | Filter | PurePlan | EarlierRelease


def continues(budget: Budget, first: Budget) -> bool:
    """Tell whether a run that began with ``first`` may go on with ``budget``.

    Another processor calibrates very slightly different noise. That is allowed if the lowest noise
    within the tolerance still meets epsilon, because then any mix of such plans does.
    """
    if budget == first or not (isinstance(budget, FixedPlan) and isinstance(first, FixedPlan)):
        return budget == first

    def outline(plan: FixedPlan) -> object:
        return plan.epsilon, plan.delta, [(e.sampling_rate, e.count) for e in plan.events]

    if outline(budget) != outline(first) or any(
        abs(now.noise_multiplier / then.noise_multiplier - 1) > _ROUND_OFF
        for now, then in zip(budget.events, first.events, strict=True)
    ):
        return False
    share = 1 - _ROUND_OFF
    least = (replace(e, noise_multiplier=e.noise_multiplier * share) for e in first.events)
    return plan_epsilon(tuple(least), first.delta) <= first.epsilon


def event_divergence(event: Event, order: int) -> float:
    multipliers = np.array([event.noise_multiplier])
    return event.count * float(_divergences(order, event.sampling_rate, multipliers)[0])


def _divergences(order: int, sampling_rate: float, multipliers: Floats) -> Floats:
    if sampling_rate == 1:
        return order / (2 * multipliers**2)
    # The sampled Gaussian's moment is 1 + E[expm1(k(k-1)/2z²)] for binomial k. The 1 is added
    # last, so that tiny costs are not rounded away.
    log_chances, pairs = _binomial_terms(order, sampling_rate)
    exponents = pairs / multipliers[:, None] ** 2
    terms = log_chances + exponents + np.log(-np.expm1(-exponents))
    return np.logaddexp(0, np.logaddexp.reduce(terms, axis=1)) / (order - 1)


@lru_cache(maxsize=8)
def _binomial_terms(order: int, rate: float) -> tuple[Floats, Floats]:
    k = np.arange(2.0, order + 1)
    ways = gammaln(order + 1) - gammaln(k + 1) - gammaln(order - k + 1)
    return ways + k * math.log(rate) + (order - k) * math.log1p(-rate), k * (k - 1) / 2


def budget_from_dict(content: dict[str, Any]) -> Budget:
    match content["accounting"]:
        case "pld":
            events = tuple(Event(**event) for event in content["events"])
            kind = SharedPlan if "colluders" in content else FixedPlan
            content = content | {"events": events}
            return kind(**content)
        case "gdp_filter":
            return GaussianFilter(**content)
        case "renyi_filter":
            return RenyiFilter(**content)
        case "pure":
            return PurePlan(**content)
        case "earlier_release":
            return EarlierRelease(**content)
        case "exposure":
            return Exposure()
    raise MedprivError(f"Accounting '{content['accounting']}' is unknown here. Upgrade medpriv.")
