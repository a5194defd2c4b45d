"""From noise to epsilon and back, for plans that are fixed before the run."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from typing import TYPE_CHECKING, Any

from medpriv.privacy.events import Event, merge_repeats
from medpriv.support.errors import MedprivError
from medpriv.support.limits import LEAST_EPSILON, MOST_EPSILON, require_within

if TYPE_CHECKING:  # It is imported where it is used, since most commands would wait for it in vain.
    from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

# Plans aim just under the target, so that another accountant's round-off does not pass it.
_LOWEST_SHARE, _HIGHEST_SHARE = 0.992, 0.998
_MOST_SAMPLED_EPSILON, _MOST_SAMPLED_STEPS, _LEAST_SAMPLED_DELTA = 10_000, 1_000_000, 1e-13


def check_target(epsilon: float, delta: float, patients: int = 1) -> None:
    if not 0 < epsilon < math.inf:
        raise MedprivError(f"epsilon must be a positive number, not {epsilon}.")
    if not 0 < delta < 1:
        raise MedprivError(f"delta must lie between 0 and 1, not {delta}. 1e-5 is usual.")
    if delta >= 1 / patients:
        raise MedprivError(
            f"delta {delta:g} is at or above 1/patients (1/{patients}), which would allow "
            "publishing one patient outright. Use a much smaller delta, such as 1e-5."
        )


def gaussian_mu(epsilon: float, delta: float) -> float:
    """Return the mu for which mu-Gaussian-DP is (epsilon, delta)-DP."""
    from dp_accounting import gaussian_mechanism

    return 1 / float(gaussian_mechanism.get_sigma_gaussian(epsilon, delta))


@lru_cache(maxsize=256)
def plan_epsilon(events: tuple[Event, ...], delta: float) -> float:
    """Return a tight upper bound on the epsilon of a plan fixed in advance."""
    from dp_accounting import gaussian_mechanism

    if all(event.sampling_rate == 1 for event in events):
        return float(gaussian_mechanism.get_epsilon_gaussian(1 / central_mu(events), delta))
    # Rounding losses to a grid can only raise epsilon. A grid much finer than one step's typical
    # loss keeps that small. Long plans get a slightly coarser grid, to save time.
    steps = sum(event.count for event in events)
    fineness = min(max(300 / math.sqrt(steps), 3), 5)
    interval = min(central_mu(events) / math.sqrt(steps) / fineness, 0.02)
    losses = composed_losses(events, interval, math.log(delta / steps) - 10)
    return float(losses.get_epsilon_for_delta(delta))


def composed_losses(
    events: Sequence[Event],
    interval: float,
    log_tail: float,
    *,
    swapped: bool = False,
) -> "PrivacyLossDistribution":
    """Compose the events. Each step's tail, of mass ``exp(log_tail)``, counts as a total loss.

    The patient is emptied, or with ``swapped`` replaced by another.
    """
    from dp_accounting import NeighboringRelation
    from dp_accounting.pld import privacy_loss_distribution as pld

    relation = NeighboringRelation["REPLACE_ONE" if swapped else "ADD_OR_REMOVE_ONE"]
    losses = (
        pld.from_gaussian_mechanism(
            event.noise_multiplier,
            sampling_prob=event.sampling_rate,
            value_discretization_interval=interval,
            log_mass_truncation_bound=log_tail,
            neighboring_relation=relation,
        ).self_compose(event.count)
        for event in events
    )
    return reduce(lambda a, b: a.compose(b), losses)


def calibrate(shape: Sequence[Event], epsilon: float, delta: float) -> tuple[Event, ...]:
    """Scale all the noise in ``shape`` by one factor, so that it spends just under epsilon."""
    check_target(epsilon, delta)
    _require_accountable(shape, epsilon, delta)
    aim = epsilon * (_LOWEST_SHARE + _HIGHEST_SHARE) / 2
    factor, too_little, too_much = _first_factor(shape, gaussian_mu(aim, delta)), 0.0, math.inf
    slope, last = -2.0, None  # Of log epsilon against log noise.
    for _ in range(60):
        plan = _scaled(shape, factor)
        spent = plan_epsilon(plan, delta)
        if _LOWEST_SHARE <= spent / epsilon <= _HIGHEST_SHARE:
            return plan
        too_little, too_much = (factor, too_much) if spent > aim else (too_little, factor)
        if 0 < spent < math.inf:
            if last and last[0] != factor:
                slope = min(math.log(spent / last[1]) / math.log(factor / last[0]), -0.5)
            last, factor = (factor, spent), factor * (aim / spent) ** (1 / slope)
        if not too_little < factor < too_much:
            factor = 2 * too_little if math.isinf(too_much) else (too_little + too_much) / 2
    raise MedprivError(f"No noise level gives epsilon {epsilon:g} at delta {delta:g}; raise delta.")


def stated_epsilon(events: tuple[Event, ...], delta: float) -> float:
    """Return a plan's epsilon, rounded up so that another machine's round-off gives the same."""
    _require_accountable(events, 1.0, delta)
    epsilon = plan_epsilon(events, delta) / _HIGHEST_SHARE
    require_within("The epsilon that this noise costs", epsilon, MOST_EPSILON)
    return max(1, math.ceil(100 * epsilon)) / 100


def noise_with_a_last_sum(
    shape: Sequence[Event], share: float, epsilon: float, delta: float
) -> float:
    """Return the noise, relative to ``shape``'s, of an unsampled sum of about this budget."""
    merged: Any = merge_repeats(shape)
    factor = calibrate(merged, epsilon, delta)[0].noise_multiplier / shape[0].noise_multiplier
    return math.sqrt((1 - share) / share) / gaussian_mu(epsilon, delta) / factor


def _require_accountable(shape: Sequence[Event], epsilon: float, delta: float) -> None:
    """Past these limits, the search for a sampled plan's noise takes minutes and gigabytes."""
    require_within("epsilon", epsilon, MOST_EPSILON, LEAST_EPSILON)
    if all(event.sampling_rate == 1 for event in shape):
        return
    sampled, steps = "With a sampling_rate below 1,", sum(event.count for event in shape)
    require_within(f"{sampled} epsilon", epsilon, _MOST_SAMPLED_EPSILON)
    require_within(f"{sampled} delta", delta, least=_LEAST_SAMPLED_DELTA)
    require_within(f"{sampled} the number of steps", steps, _MOST_SAMPLED_STEPS)
    # A patient who is hardly ever drawn is covered by delta alone, whatever the noise.
    draws = sum(event.count * event.sampling_rate for event in shape)
    require_within("sampling_rate times the steps", draws, least=2 * delta)


def _scaled(shape: Sequence[Event], factor: float) -> tuple[Event, ...]:
    return tuple(replace(e, noise_multiplier=e.noise_multiplier * factor) for e in shape)


def central_mu(events: Sequence[Event]) -> float:
    """Return mu by the central limit. It is exact without sampling, and may be too low with it."""
    squares = (
        e.count / e.noise_multiplier**2
        if e.sampling_rate == 1
        else e.count * e.sampling_rate**2 * math.expm1(min(e.noise_multiplier**-2, 50))
        for e in events
    )
    return math.sqrt(sum(squares))


def _first_factor(shape: Sequence[Event], mu: float) -> float:
    low, high = 1e-6, 1e9
    for _ in range(50):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if central_mu(_scaled(shape, middle)) > mu else (low, middle)
    return high
