"""Importance sampling under pure epsilon (Fay, Mair and Sjölund, arXiv:2307.10187).

A record is kept with probability q and weighted by 1/q. If the mechanism would cost it c without
a weight, it costs c/q with one, and sampling brings that down to ``amplified(q, c / q)``. The
largest cost in a cohort is private, so a plan is charged the largest for any possible record.

Lengths are relative to the public bound, and so lie between 0 and 1.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from medpriv._errors import BudgetError
from medpriv.privacy.events import AnyEvent, PureEvent

Floats = NDArray[np.float64]
Sampler = Literal["constrained", "coreset", "uniform"]
_MARGIN = 0.999  # Covers clipping in float32.
_LENGTHS = np.linspace(0, 1, 2049)


def amplified(chance: Floats, weighted_cost: Floats) -> Floats:
    """Return log(1 + q (exp(cost) - 1)), without overflow."""
    return np.asarray(
        np.logaddexp(0, np.log(chance) + weighted_cost + np.log(-np.expm1(-weighted_cost)))
    )


def smallest_chance(cost: Floats, target: float) -> Floats:
    """Bisect for the least q that meets the target, and return the safe end."""
    low, high = np.zeros_like(cost), np.ones_like(cost)
    for _ in range(30):
        middle = (low + high) / 2
        safe = amplified(middle, cost / middle) <= target
        low, high = np.where(safe, low, middle), np.where(safe, middle, high)
    return high


@dataclass(frozen=True)
class SampledPlan:
    """One sample, then ``iterations`` pairs of weighted counts and sums."""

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

    def cost(self, lengths: Floats) -> Floats:
        return self.iterations * (1 / self.count_noise + lengths / self.sum_noise)

    def chances(self, lengths: Floats) -> Floats:
        if self.sampler == "constrained":
            return smallest_chance(self.cost(lengths), _MARGIN * self.epsilon)
        return np.minimum(1.0, self.base + self.slope * lengths**2)

    def is_sound(self) -> bool:
        """In a range of lengths, none does worse than its top's cost at its bottom's q."""
        if self.sampler == "constrained":
            return bool(self.cost(_LENGTHS)[-1] <= _MARGIN * self.epsilon)
        chances, costs = self.chances(_LENGTHS[:-1]), self.cost(_LENGTHS[1:])
        return self.slope >= 0 and bool(
            amplified(chances, costs / chances).max() <= _MARGIN * self.epsilon
        )

    def verify(self) -> None:
        if not self.is_sound():
            raise BudgetError(
                f"A record at the bound would cost more than epsilon {self.epsilon:g}."
            )

    def share(self, event: AnyEvent) -> float:
        return event.count / (2 * self.iterations)

    def admits(self, event: AnyEvent, released: int, used: float) -> bool:
        return released < 2 * self.iterations and event == self.pair[released % 2]

    def scaled(self, factor: float) -> "SampledPlan":
        return replace(
            self, count_noise=factor * self.count_noise, sum_noise=factor * self.sum_noise
        )


def plan_sampling(
    epsilon: float,
    iterations: int,
    sampler: Sampler,
    rate: float,
    size: int,
    public_lengths: Floats,
) -> SampledPlan:
    """Return the plan with the least noise that samples about ``rate`` of the public lengths."""
    if rate == 1:
        sampler = "uniform"  # Keeping every record needs no more noise than dropping some.
    # This ratio gives the least error in a centre that lies halfway to the bound.
    plan = SampledPlan(epsilon, iterations, (2 * size * (size + 1)) ** (1 / 3), 1.0, sampler, rate)
    if sampler == "coreset":
        plan = replace(
            plan, base=rate / 2, slope=rate / 2 / max(float(np.mean(public_lengths**2)), 1e-12)
        )
    typical = np.quantile(public_lengths, np.linspace(0.5, 199.5, 200) / 200)
    low, high = 1e-6, 1e12
    for _ in range(40):
        trial = plan.scaled(middle := (low * high) ** 0.5)
        fits = trial.is_sound() and (
            sampler != "constrained" or trial.chances(typical).mean() <= rate
        )
        low, high = (low, middle) if fits else (middle, high)
    return plan.scaled(high)
