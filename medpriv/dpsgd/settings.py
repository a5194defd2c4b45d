"""The settings of DP-SGD, and the plan that a run fixes from them. They need no PyTorch."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from medpriv.support.limits import MOST_STEPS, require_within
from medpriv.support.spec import Count, Epsilon, Positive, Scale, Spec, within

ScheduleName = Literal["pur", "geometric", "constant", "pur_literal"]
Clipping = Literal["flat", "normalised"]
Sampling = Literal["uniform", "importance"]
Rate = Annotated[Positive, Field(le=1), within(1, 1e-9)]
Decay = Annotated[Positive, within(1000, 0.001)]


class Settings(Spec):
    """Everything that can be chosen about a private step. The callback offers all of it."""

    epsilon: Epsilon
    delta: Positive = Field(lt=1)
    schedule: ScheduleName = "pur"
    max_grad_norm: Scale = 1.0
    clipping: Clipping = "flat"
    sampling_rate: Rate | None = None
    sampling: Sampling = "uniform"
    items_per_patient: Count | None = None
    noise_decay: Decay = 0.5
    smoothness: Scale | None = None

    @model_validator(mode="after")
    def _literal_rule_is_complete(self) -> Self:
        if (self.schedule == "pur_literal") != (self.smoothness is not None):
            raise ValueError("schedule='pur_literal' and smoothness go together")
        return self


@dataclass(frozen=True)
class Plan:
    """Binds sampling, clipping, noise and accounting. It follows from public numbers alone."""

    settings: Settings
    rate: float
    steps: int
    patients: int
    #: The part of the budget that is kept for one sum over all patients, after the last step.
    last_share: float = 0.0

    def __post_init__(self) -> None:
        require_within("The number of steps", self.steps, MOST_STEPS)
