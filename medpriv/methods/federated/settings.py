"""The config's ``federated`` group. Reading it needs no PyTorch."""

import math
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat

from medpriv.dpsgd.settings import Clipping
from medpriv.models.settings import NO_LOSS_SCALER
from medpriv.rounds.method import MethodConfig
from medpriv.support.spec import Positive, Scale, Spec, within

if TYPE_CHECKING:
    from medpriv.study.config import StudyConfig

_SAMPLED_LEVELS, _FULL_BATCH_LEVELS = 11, 100  # Accounting for sampling takes time for each level.


class RoundSettings(Spec):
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

    def noise(self, rounds: int) -> tuple[float, ...]:
        """Noise in proportion to ``contraction ** (round / 4)``, up to its cap, in stairs."""
        logs = -math.log(self.contraction) / 4 * np.arange(rounds)[::-1]
        logs = logs.clip(max=math.log(self.max_noise_ratio)) * (self.allocation == "dynamic")
        stair = logs[0] / (_FULL_BATCH_LEVELS if self.sampling_rate == 1 else _SAMPLED_LEVELS) or 1
        return tuple(map(math.exp, (logs / stair).round() * stair))


class StepSettings(Spec):
    """What the coordinator does with the sites' mean update."""

    #: ``adam`` warms up and decays. ``sgd`` takes steps of one size.
    optimiser: Literal["adam", "sgd"] = "adam"
    l1: Annotated[NonNegativeFloat, within(1e12)] = 0.0
    #: Project each weight onto this public range, which undoes very large early noise.
    max_weight: Scale | None = None


class FederatedConfig(RoundSettings, StepSettings):
    """The sites' part of a round, and the coordinator's."""

    @property
    def rounds(self) -> RoundSettings:
        return RoundSettings(**self.model_dump(include=set(RoundSettings.model_fields)))


class FederatedGroups(MethodConfig):
    """Federated training's part of a study's config."""

    federated: FederatedConfig = FederatedConfig()

    def check(self, config: "StudyConfig") -> None:
        if config.runtime.precision == "16-mixed":
            raise ValueError(f"runtime.{NO_LOSS_SCALER}")
