"""The config's ``dpsgd`` group. Reading it needs no PyTorch."""

from typing import TYPE_CHECKING, Literal, Self

from medpriv.dpsgd.settings import Clipping, Decay, Rate, Sampling
from medpriv.models.settings import NO_LOSS_SCALER
from medpriv.rounds.method import MethodConfig
from medpriv.support.spec import Scale, Spec

if TYPE_CHECKING:
    from medpriv.study.config import StudyConfig


class DpsgdSpec(Spec):
    """Some of the callback's settings, with the defaults that suit a study."""

    schedule: Literal["pur", "geometric", "constant"] = "pur"
    sampling_rate: Rate = 0.25
    sampling: Sampling = "uniform"
    clipping: Clipping = "normalised"
    max_grad_norm: Scale = 1.0
    noise_decay: Decay = 0.5
    #: Train one model at each site instead of one on all patients pooled.
    per_site: bool = False


class DpsgdGroups(MethodConfig):
    """DP-SGD's part of a study's config."""

    dpsgd: DpsgdSpec = DpsgdSpec()

    @property
    def is_pooled(self) -> bool:
        return not self.dpsgd.per_site

    def variants(self) -> list[Self]:
        specs = (self.dpsgd.model_copy(update={"per_site": each}) for each in (True, False))
        return [self.model_copy(update={"dpsgd": spec}) for spec in specs]

    def check(self, config: "StudyConfig") -> None:
        if config.runtime.precision == "16-mixed":
            raise ValueError(f"runtime.{NO_LOSS_SCALER}")
