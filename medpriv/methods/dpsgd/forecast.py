"""The budget and the noise that DP-SGD would have."""

import math
from functools import cached_property
from typing import Any

from medpriv.dpsgd.schedules import Schedule, make_schedule
from medpriv.planning.method import Forecast, Noise
from medpriv.privacy.budget import Budget, FixedPlan
from medpriv.privacy.records import Position


class DpsgdForecast(Forecast):
    """Its schedule takes the place of a plan of rounds."""

    def settings(self) -> dict[str, Any]:
        return self.study.training_terms | {"dpsgd": self.study.recipe.own.dpsgd}

    @cached_property
    def _schedule(self) -> Schedule:
        return make_schedule(self.request.plan(self.study.patients))

    @property
    def budget(self) -> Budget:
        return self._schedule.budget

    def noise(self) -> Noise:
        schedule, plan = self._schedule, self._schedule.plan
        if isinstance(budget := schedule.budget, FixedPlan):
            precision = sum(e.count / e.noise_multiplier**2 for e in budget.events)
        else:  # Later levels follow the data. Take that of a last step with an equal share left.
            used = (1 - plan.last_share) * (1 - 1 / plan.steps)
            last = schedule.multiplier(Position(plan.steps - 1, used), 1) or 1
            precision = plan.steps / last**2
        ratio = plan.rate * plan.patients * math.sqrt(precision / len(self.study.trained_at))
        return Noise(schedule.multiplier(Position(), 1) or 0, ratio)
