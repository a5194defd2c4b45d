"""How often the best attacker can tell two cohorts apart, at even odds.

That chance is (1 + TV) / 2, where TV is the total variation between the two cohorts' noisy sums.
docs/guarantee.md says why each bound holds.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, log_expit, ndtr

from medpriv.privacy.accounting import central_mu, composed_losses, gaussian_mu
from medpriv.privacy.budget import RenyiFilter
from medpriv.privacy.events import Event
from medpriv.privacy.site_statement import SiteStatement
from medpriv.privacy.statement import Statement

# A site's message may describe any plan. These keep the time and memory for it small.
_MOST_LEVELS, _MOST_STEPS = 32, 10**6
_POINTS_PER_STEP, _POINTS_IN_ALL = 2000, 10**6
_LEAST_NOISE, _MOST_NOISE = 1e-3, 1e6
_CERTAIN = 40.0  # Log odds beyond which a chance is 1 as a float.


class Chances(NamedTuple):
    """Upper bounds on the chance of a right guess."""

    #: Between a cohort with a patient's record, and the same cohort with that record empty.
    emptied: float
    #: Between a cohort with one patient, and the same cohort with another in their place.
    swapped: float
    #: Whether they follow from the noise itself. Otherwise they are the worst within the budget.
    from_plan: bool = False


def best_chances(statement: Statement) -> Chances:
    """Return the chances for the most exposed patient of a private statement."""
    emptied, swapped, from_plan = zip(*map(_site_chances, statement.groups), strict=True)
    return Chances(max(emptied), max(swapped), all(from_plan))


def _site_chances(site: SiteStatement) -> Chances:
    epsilon, delta = site.epsilon, site.delta
    try:
        match site.runs[0].accounting if len(site.runs) == 1 else "sum":
            case "pld":
                # Whoever stopped a run early may have looked at it, so its whole plan counts.
                return _plan_chances(site.runs[0].planned or site.events)
            case "gdp_filter" if epsilon > 0 and 0 < delta < 1:
                return _gaussian_chances(gaussian_mu(epsilon, delta))
            case "renyi_filter":
                order: Any = dict(site.runs[0].settings)["order"]
                return _renyi_chances(RenyiFilter(epsilon, delta, order))
    except (ArithmeticError, AttributeError, KeyError, RuntimeError, TypeError, ValueError):
        pass  # Another party's plan may make no sense. Its epsilon and delta still give a bound.
    return _budget_chances(epsilon, delta)


def _budget_chances(epsilon: float, delta: float) -> Chances:
    """The worst of all (epsilon, delta)-DP mechanisms."""
    odds = math.exp(-epsilon)
    return Chances(min((1 + delta * odds) / (1 + odds), 1), min(1 - odds * (0.5 - delta), 1))


def _gaussian_chances(mu: float) -> Chances:
    return Chances(float(ndtr(mu / 2)), float(ndtr(mu)))


def _renyi_chances(budget: RenyiFilter) -> Chances:
    """The worst within the divergence. A guess is yes or no, so only biased coins need trying."""
    order, limit = budget.order, budget.limit
    if order < 2 or not limit > 0:
        raise ValueError("no such filter")

    def divergence(log_odds: float, other: float) -> float:
        first, second = (log_expit([each, -each]) for each in (log_odds, other))
        return float(np.logaddexp(*(order * first + (1 - order) * second))) / (order - 1)

    def largest(cost: Callable[[float], float]) -> float:
        if cost(_CERTAIN) <= limit:
            return 1.0
        return float(expit(brentq(lambda log_odds: cost(log_odds) - limit, 0, _CERTAIN)))

    # A swap passes through the empty record, which at worst leaves the attacker a fair coin.
    return Chances(
        largest(lambda log_odds: divergence(log_odds, -log_odds)),
        largest(lambda log_odds: max(divergence(log_odds, 0), divergence(0, log_odds))),
    )


@lru_cache(maxsize=64)
def _plan_chances(events: tuple[Event, ...]) -> Chances:
    if events and all(event.sampling_rate == 1 for event in events):
        return _gaussian_chances(central_mu(events))._replace(from_plan=True)
    steps = sum(event.count for event in events)
    noises = [event.noise_multiplier for event in events]
    if not (
        0 < len(events) <= _MOST_LEVELS
        and steps <= _MOST_STEPS
        and _LEAST_NOISE <= min(noises) <= max(noises) <= _MOST_NOISE
    ):
        raise ValueError("no plan that can be composed quickly")
    interval = _grid_interval(events, steps)

    def chance(*, swapped: bool) -> float:
        losses = composed_losses(events, interval, -20 - math.log(steps), swapped=swapped)
        return min((1 + float(losses.get_delta_for_epsilon(0))) / 2, 1)

    return Chances(chance(swapped=False), chance(swapped=True), from_plan=True)


def _grid_interval(events: tuple[Event, ...], steps: int) -> float:
    """A coarse grid overstates the chance, so take a fine one unless it needs too many points."""
    typical = sum(e.count * e.sampling_rate / e.noise_multiplier for e in events) / steps
    turns = sum(e.count * e.sampling_rate for e in events)  # How many lots a patient is in.
    points = min(_POINTS_PER_STEP, _POINTS_IN_ALL / turns)
    return max(min(typical / 20, 0.02), max(map(_largest_loss, events)) / points, 1e-6)


def _largest_loss(event: Event) -> float:
    """One step's privacy loss, seven standard deviations out."""
    rate, noise = event.sampling_rate, event.noise_multiplier
    unsampled = (0.5 / noise + 7) / noise
    return unsampled + math.log(rate + (1 - rate) * math.exp(-unsampled))
