"""A run whose noise is given, as in Opacus, and whose epsilon follows from it."""

from dataclasses import replace
from typing import Annotated, Self

from pydantic import model_validator

from medpriv.dpsgd.schedules import Schedule
from medpriv.dpsgd.settings import Plan, Settings
from medpriv.privacy.accounting import stated_epsilon
from medpriv.privacy.budget import FixedPlan
from medpriv.privacy.events import Event
from medpriv.privacy.records import Position
from medpriv.support.spec import Positive, within


class NoiseSettings(Settings):
    """Settings with a noise multiplier in place of epsilon."""

    epsilon: None = None  # type: ignore[assignment]
    noise_multiplier: Annotated[Positive, within(1e6, 0.1)]

    @model_validator(mode="after")
    def _is_constant(self) -> Self:
        if self.schedule != "constant":
            raise ValueError(f"schedule='{self.schedule}' chooses the noise, so it needs epsilon")
        return self


class GivenNoise(Schedule):
    """The same noise at every step. Its plan has the epsilon that this costs."""

    def __init__(self, plan: Plan, multiplier: float) -> None:
        events, delta = (Event(plan.rate, multiplier, plan.steps),), plan.settings.delta
        self.budget = FixedPlan(stated_epsilon(events, delta), delta, events)
        settings = plan.settings.model_copy(update={"epsilon": self.budget.epsilon})
        super().__init__(replace(plan, settings=settings))
        self._multiplier = multiplier

    def multiplier(self, position: Position, parameters: int) -> float | None:
        return self._multiplier if position.released < self.plan.steps else None
