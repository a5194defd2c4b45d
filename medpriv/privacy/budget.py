"""What one run may release, decided before it starts.

Tight accounting is valid only for noise levels fixed in advance. Levels chosen from earlier noisy
values need a filter: releases have costs that add up, and the run stops before their sum passes a
limit. A filter's epsilon is its budget, however much of it was used.
"""

import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
from scipy.special import gammaln

from medpriv._errors import BudgetError, MedprivError
from medpriv.privacy.accounting import check_target, gaussian_mu, plan_epsilon
from medpriv.privacy.events import AnyEvent, Event, same_mechanism
from medpriv.privacy.importance import Floats, SampledPlan

_MARGIN = 0.999  # Keeps round-off, here or in a checker, on the safe side of the limit.
_ROUND_OFF = 1e-5  # How far noise calibrated on another machine may differ.


@dataclass(frozen=True)
class FixedPlan:
    """Releases listed in advance. Only they are admitted."""

    epsilon: float
    delta: float
    events: tuple[Event, ...]
    accounting: Literal["pld"] = "pld"

    def verify(self) -> None:
        check_target(self.epsilon, self.delta)
        if plan_epsilon(self.events, self.delta) > self.epsilon:
            raise BudgetError(f"The planned noise is too little for epsilon {self.epsilon:g}.")

    def after(self, released: int) -> Event | None:
        """Return the releases that come next at one noise level, if any are left."""
        for planned in self.events:
            if released < planned.count:
                return Event(
                    planned.sampling_rate, planned.noise_multiplier, planned.count - released
                )
            released -= planned.count
        return None

    def share(self, event: AnyEvent) -> float:
        """Return the part of the budget that an event uses. Here it only shows progress."""
        whole = sum(planned.count / planned.noise_multiplier**2 for planned in self.events)
        return event.count / event.noise_multiplier**2 / whole

    def admits(self, event: AnyEvent, released: int, used: float) -> bool:
        planned = self.after(released)
        return bool(planned and same_mechanism(planned, event) and event.count <= planned.count)


@dataclass(frozen=True)
class _Filter:
    epsilon: float
    delta: float

    def shares(self, sampling_rate: float, multipliers: Floats) -> Floats:
        """Return the part of the budget that one release uses at each noise level."""
        raise NotImplementedError

    def verify(self) -> None:
        check_target(self.epsilon, self.delta)

    def share(self, event: AnyEvent) -> float:
        assert isinstance(event, Event)
        multipliers = np.array([event.noise_multiplier])
        return event.count * float(self.shares(event.sampling_rate, multipliers)[0])

    def admits(self, event: AnyEvent, released: int, used: float) -> bool:
        return isinstance(event, Event) and used + self.share(event) <= 1


@dataclass(frozen=True)
class GaussianFilter(_Filter):
    """Keeps the sum of 1/z² under mu². It takes no credit for sampling."""

    accounting: Literal["gdp_filter"] = "gdp_filter"

    @cached_property
    def limit(self) -> float:
        return _MARGIN * gaussian_mu(self.epsilon, self.delta) ** 2

    def shares(self, sampling_rate: float, multipliers: Floats) -> Floats:
        return multipliers**-2.0 / self.limit


@dataclass(frozen=True)
class RenyiFilter(_Filter):
    """Keeps the summed Rényi divergence at one whole order under what converts to epsilon."""

    order: int
    accounting: Literal["renyi_filter"] = "renyi_filter"

    @cached_property
    def limit(self) -> float:
        conversion = math.log1p(-1 / self.order) - math.log(self.delta * self.order) / (
            self.order - 1
        )
        return _MARGIN * (self.epsilon - conversion)

    def verify(self) -> None:
        super().verify()
        if self.order < 2 or self.limit <= 0:
            raise BudgetError(f"Rényi order {self.order} cannot give epsilon {self.epsilon:g}.")

    def shares(self, sampling_rate: float, multipliers: Floats) -> Floats:
        if sampling_rate == 1:
            return self.order / (2 * multipliers**2) / self.limit
        # The sampled Gaussian's moment is 1 + E[expm1(k(k-1)/2z²)] for binomial k. Without the 1,
        # tiny costs keep their digits.
        log_chances, pairs = _binomial_terms(self.order, sampling_rate)
        exponents = pairs / multipliers[:, None] ** 2
        terms = log_chances + exponents + np.log(-np.expm1(-exponents))
        return np.logaddexp(0, np.logaddexp.reduce(terms, axis=1)) / (self.order - 1) / self.limit


Filter = GaussianFilter | RenyiFilter
Budget = FixedPlan | Filter | SampledPlan


def continues(budget: Budget, first: Budget) -> bool:
    """Tell whether a run that began with ``first`` may go on with ``budget``.

    Calibration ends in other digits on another processor. Such a plan passes if the least noise
    that could pass still meets epsilon, so any mix of them does.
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
    least = (
        replace(e, noise_multiplier=e.noise_multiplier * (1 - _ROUND_OFF)) for e in first.events
    )
    return plan_epsilon(tuple(least), first.delta) <= first.epsilon


@lru_cache(maxsize=8)
def _binomial_terms(order: int, rate: float) -> tuple[Floats, Floats]:
    k = np.arange(2.0, order + 1)
    ways = gammaln(order + 1) - gammaln(k + 1) - gammaln(order - k + 1)
    return ways + k * math.log(rate) + (order - k) * math.log1p(-rate), k * (k - 1) / 2


def budget_to_dict(budget: Budget) -> dict[str, Any]:
    return asdict(budget)


def budget_from_dict(content: dict[str, Any]) -> Budget:
    match content["accounting"]:
        case "pld":
            events = tuple(Event(**event) for event in content["events"])
            return FixedPlan(content["epsilon"], content["delta"], events)
        case "gdp_filter":
            return GaussianFilter(**content)
        case "renyi_filter":
            return RenyiFilter(**content)
        case "pure":
            return SampledPlan(**content)
    raise MedprivError(f"Accounting '{content['accounting']}' is unknown here. Upgrade medpriv.")
