"""The settings of DP-SGD, and the plan that a run fixes from them. They need no PyTorch."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from medpriv.privacy.events import Event
from medpriv.support.limits import MOST_STEPS, require_within
from medpriv.support.spec import Count, Epsilon, Positive, Scale, Spec, within

ScheduleName = Literal["pur", "geometric", "constant", "pur_literal"]
Clipping = Literal["flat", "normalised"]
Sampling = Literal["uniform", "importance"]
_SAMPLED_LEVELS, _FULL_BATCH_LEVELS = 11, 100  # Accounting for sampling takes time for each level.
_Rate = Annotated[Positive, Field(le=1), within(1, 1e-9)]
_Decay = Annotated[Positive, within(1000, 0.001)]


class Settings(Spec):
    """Everything that can be chosen about a private step. The callback offers all of it."""

    epsilon: Epsilon
    delta: Positive = Field(lt=1)
    schedule: ScheduleName = "pur"
    max_grad_norm: Scale = 1.0
    clipping: Clipping = "flat"
    sampling_rate: _Rate | None = None
    sampling: Sampling = "uniform"
    items_per_patient: Count | None = None
    noise_decay: _Decay = 0.5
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
    #: The noise of each step up to a common factor, in place of ``settings.schedule``.
    shape: tuple[Event, ...] = ()

    def __post_init__(self) -> None:
        require_within("The number of steps", self.steps, MOST_STEPS)


class _ConfigGroup(Spec):
    """A study's keys for some of the settings, with the defaults and limits that suit it."""

    def plan(self, epsilon: float, delta: float, steps: int, patients: int) -> Plan:
        chosen = self.model_dump(include=set(Settings.model_fields))
        settings = Settings.checked({"epsilon": epsilon, "delta": delta, **chosen}, "The plan")
        return Plan(settings, chosen["sampling_rate"], steps, patients, self.noise_shape(steps))

    def noise_shape(self, steps: int) -> tuple[Event, ...]:
        return ()


class DpsgdSpec(_ConfigGroup):
    """The config's ``dpsgd`` group."""

    schedule: Literal["pur", "geometric", "constant"] = "pur"
    sampling_rate: _Rate = 0.25
    sampling: Sampling = "uniform"
    clipping: Clipping = "normalised"
    max_grad_norm: Scale = 1.0
    noise_decay: _Decay = 0.5
    #: Train one model at each site instead of one on all patients pooled.
    per_site: bool = False


class RoundSettings(_ConfigGroup):
    """What a site does in a round."""

    sampling_rate: Positive = Field(0.25, ge=1e-3, le=1)
    clipping: Clipping = "normalised"
    max_grad_norm: Positive = Field(1.0, ge=1e-6, le=1e6)
    allocation: Literal["dynamic", "constant"] = "dynamic"
    #: The share of the error that a round is expected to leave.
    contraction: Positive = Field(0.99, le=1)
    #: The most that an early round's noise may be, over the last round's.
    max_noise_ratio: Positive = Field(2.0, ge=1, le=1000)
    #: Send a byte a weight instead of four.
    compress: bool = True

    def noise_shape(self, steps: int) -> tuple[Event, ...]:
        """Noise in proportion to ``contraction ** (round / 4)``, up to its cap, in stairs."""
        logs = -math.log(self.contraction) / 4 * np.arange(steps)[::-1]
        logs = logs.clip(max=math.log(self.max_noise_ratio)) * (self.allocation == "dynamic")
        stair = logs[0] / (_FULL_BATCH_LEVELS if self.sampling_rate == 1 else _SAMPLED_LEVELS) or 1
        stairs = groupby((logs / stair).round() * stair)
        return tuple(Event(self.sampling_rate, math.exp(log), len([*same])) for log, same in stairs)
