"""How a run's budget is spread over its steps. A schedule sees only noisy values."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.optimize import brentq

from medpriv.dpsgd.settings import Plan
from medpriv.privacy.accounting import calibrate, noise_with_a_last_sum
from medpriv.privacy.budget import (
    ORDERS,
    Budget,
    Filter,
    FixedPlan,
    Floats,
    GaussianFilter,
    RenyiFilter,
)
from medpriv.privacy.events import Event
from medpriv.privacy.records import Position
from medpriv.support.errors import MedprivError

_GEOMETRIC_LEVELS = 12  # Tight accounting takes time for each level, so the noise falls in stairs.
# Candidates for log(last gradient norm / first gradient norm), and the belief before any step.
_TRENDS = np.linspace(math.log(1 / 3), math.log(1.5), 31)
_TREND_PRIOR = -0.5 * ((_TRENDS - math.log(0.75)) / 0.3) ** 2
_FORECAST_POINTS = 16


class Schedule:
    """Gives each step of a plan its noise, within one budget."""

    budget: Budget
    #: The part of each step's privacy cost that buys the noisy gradient norm.
    norm_share = 0.0

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        #: Plain numbers derived from noisy values, which checkpoints keep.
        self.state: dict[str, Any] = {}

    def multiplier(self, position: Position, parameters: int) -> float | None:
        """Return the next step's noise multiplier, or ``None`` when the budget is spent."""
        raise NotImplementedError

    def last_sum(self) -> Event:
        """Return the sum that ``plan.last_share`` pays for."""
        raise NotImplementedError

    def observe(self, step: int, norm: float, multiplier: float) -> None:
        """Learn from the noisy norm of a step's clipped sum, in clip norms."""


class Fixed(Schedule):
    """Noise that is constant or geometric, with tight accounting."""

    budget: FixedPlan

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        settings, rate, steps = plan.settings, plan.rate, plan.steps
        levels = 1 if settings.schedule == "constant" else min(steps, _GEOMETRIC_LEVELS)
        noises = settings.noise_decay ** np.linspace(0, 1, levels)
        counts = np.diff(np.linspace(0, steps, levels + 1).round())
        shape = [Event(rate, float(z), int(n)) for z, n in zip(noises, counts, strict=True)]
        target = settings.epsilon, settings.delta
        if plan.last_share:
            shape.append(Event(1.0, noise_with_a_last_sum(shape, plan.last_share, *target)))
        self.budget = FixedPlan(*target, calibrate(shape, *target))

    def multiplier(self, position: Position, parameters: int) -> float | None:
        event = self.budget.after(position.released)
        return event.noise_multiplier if event and position.released < self.plan.steps else None

    def last_sum(self) -> Event:
        return self.budget.events[-1]


class Pur(Schedule):
    """Noise proportional to the gradient norm, scaled so that its forecast spends the budget.

    The norm is modelled as ``a * exp(trend * step / steps)``. The scale absorbs ``a``, so only the
    trend matters. It is the posterior mean over a bounded grid, given all noisy norms.
    """

    budget: Filter
    norm_share = 0.03

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        settings = plan.settings
        self.budget = _best_filter(settings.epsilon, settings.delta, plan.rate, plan.steps)
        self.state = {"fit": [0.0] * len(_TRENDS), "power": [1e-12] * len(_TRENDS)}

    def multiplier(self, position: Position, parameters: int) -> float | None:
        left, room = self.plan.steps - position.released, 1 - self.plan.last_share - position.used
        if left <= 0 or room <= 1e-9:
            return None
        ahead = np.linspace(0, left - 1, min(left, _FORECAST_POINTS))
        forecast = np.exp(self.trend() * ahead / self.plan.steps)
        return _scale_to_spend(self.budget, self.plan.rate, forecast, room / left)

    def last_sum(self) -> Event:
        return Event(1.0, _scale_to_spend(self.budget, 1.0, np.ones(1), self.plan.last_share))

    def observe(self, step: int, norm: float, multiplier: float) -> None:
        # The norm varies with its own noise, and with who happened to be in the lot.
        variance = multiplier**2 / self.norm_share + self.plan.rate * self.plan.patients / 4
        curve = np.exp(_TRENDS * step / self.plan.steps)
        self.state["fit"] = (self.state["fit"] + curve * norm / variance).tolist()
        self.state["power"] = (self.state["power"] + curve**2 / variance).tolist()

    def trend(self) -> float:
        fit = np.maximum(self.state["fit"], 0)  # A norm is never negative.
        log_weights = _TREND_PRIOR + fit**2 / (2 * np.array(self.state["power"]))
        return float(np.average(_TRENDS, weights=np.exp(log_weights - log_weights.max())))


class LiteralPur(Schedule):
    """Noise of ``gradient norm / √parameters`` on full batches, until the budget runs out."""

    budget: GaussianFilter
    norm_share = 0.1

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        if plan.rate != 1:
            raise MedprivError("schedule='pur_literal' needs full batches: pass sampling_rate=1.")
        self.budget = GaussianFilter(plan.settings.epsilon, plan.settings.delta)
        self.state = {"norm": float(plan.patients)}  # The most that a clipped sum can be.

    def multiplier(self, position: Position, parameters: int) -> float | None:
        on_gradient = self.state["norm"] / math.sqrt(parameters)
        event = Event(1.0, on_gradient * math.sqrt(1 - self.norm_share))
        if position.released < self.plan.steps and self.budget.admits(event, *position):
            return event.noise_multiplier
        if position.released == 0:
            raise MedprivError(
                "schedule='pur_literal' would overspend in its first step: the model has too many "
                "parameters for these patients. Use schedule='pur'."
            )
        return None

    def observe(self, step: int, norm: float, multiplier: float) -> None:
        # Noise alone must not collapse the estimate, for that would end the run.
        old = self.state["norm"]
        self.state["norm"] = min(max(0.7 * old + 0.3 * norm, 0.7 * old), self.plan.patients)


def make_schedule(plan: Plan) -> Schedule:
    kinds: dict[str, type[Schedule]] = {"pur": Pur, "pur_literal": LiteralPur}
    return kinds.get(plan.settings.schedule, Fixed)(plan)


@lru_cache(maxsize=16)
def _best_filter(epsilon: float, delta: float, rate: float, steps: int) -> Filter:
    """Pick, from public numbers, the filter that allows the least constant noise."""
    orders = (RenyiFilter(epsilon, delta, order) for order in ORDERS if rate < 1)
    filters: list[Filter] = [GaussianFilter(epsilon, delta), *(f for f in orders if f.limit > 0)]
    return min(filters, key=lambda budget: _scale_to_spend(budget, rate, np.ones(1), 1 / steps))


def _scale_to_spend(budget: Filter, rate: float, shape: Floats, mean_share: float) -> float:
    def excess(log_scale: float) -> float:
        return math.log(budget.shares(rate, math.exp(log_scale) * shape).mean() / mean_share)

    # The small step up puts the root on the side that the filter admits.
    return math.exp(brentq(excess, -12, 25, xtol=1e-7) + 1e-6)
