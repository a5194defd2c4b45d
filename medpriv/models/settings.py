"""The settings of a network and of its training. Reading them needs no PyTorch."""

import math
from itertools import pairwise
from pkgutil import iter_modules
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, model_validator

from medpriv.models import networks
from medpriv.support.limits import MOST_STEPS, require_within
from medpriv.support.spec import Count, Millimetres, Positive, Share, Spec, within

_KINDS = tuple(module.name for module in iter_modules(networks.__path__))
_Length = Annotated[Count, within(2**14)]
_MOST_LEVELS, _MOST_REPEATS = 14, 100
_MOST_PATCH_VOXELS, _MOST_WEIGHTS = 512**3, 10**9
_MOST_PATCH_FEATURES, _MOST_BATCH_FEATURES, _MOST_TRAINING_VOXELS = 2 * 10**9, 2 * 10**10, 10**15


class NetworkSpec(Spec):
    """The kind and size of a network."""

    #: Two lengths train on axial slices, three on 3D patches.
    patch: tuple[_Length, ...] = Field((96, 96), min_length=2, max_length=3)
    channels: tuple[_Length, ...] = Field((16, 32, 64, 128), min_length=2, max_length=_MOST_LEVELS)
    residual_units: Annotated[NonNegativeInt, within(_MOST_REPEATS)] = 1
    #: BatchNorm is not offered: it mixes patients and stores their raw statistics.
    norm: Literal["instance", "group", "none"] = "instance"
    kind: Literal[_KINDS] = "unet"  # type: ignore[valid-type]
    #: For SegResNet, the residual blocks at each level on the way down. By default 1, 2, 2, 4.
    blocks: tuple[Annotated[Count, within(_MOST_REPEATS)], ...] = ()

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        first, levels = self.channels[0], len(self.channels)
        if self.kind == "segresnet" and self.channels != tuple(first << n for n in range(levels)):
            raise ValueError("a SegResNet's channels double at each level, as in [8, 16, 32]")
        if self.kind == "dynunet" and levels < 3:
            raise ValueError("a DynUNet needs at least three levels of channels")
        if self.blocks and (self.kind != "segresnet" or len(self.blocks) != levels):
            raise ValueError("blocks is for kind: segresnet, with one number for each level")
        return self

    @model_validator(mode="after")
    def _patch_fits_levels(self) -> Self:
        stride = 2 ** (len(self.channels) - 1)
        if any(length % stride or length == stride for length in self.patch):
            raise ValueError(
                f"with {len(self.channels)} levels of channels, each patch length must be a "
                f"multiple of {stride}, and at least {2 * stride}"
            )
        return self

    @model_validator(mode="after")
    def _is_within_limits(self) -> Self:
        require_within("the patch's number of voxels", math.prod(self.patch), _MOST_PATCH_VOXELS)
        require_within("the patch times the channels", self._features, _MOST_PATCH_FEATURES)
        require_within("the network's number of weights", self.fewest_weights, _MOST_WEIGHTS)
        return self

    @property
    def _features(self) -> int:
        """One patch's values at every level. Each level halves the patch's lengths."""
        voxels, axes = math.prod(self.patch), len(self.patch)
        return sum(width * voxels >> level * axes for level, width in enumerate(self.channels))

    @property
    def fewest_weights(self) -> int:
        """Count the weights of the main convolutions, without building anything."""
        if self.kind == "head":
            return self.channels[0]
        levels, units = len(self.channels), self.residual_units
        # At each level, the convolutions that keep its width.
        keeping = {
            "unet": [units and units - (level >= levels - 2) for level in range(levels)],
            "dynunet": [1] * levels,
            "segresnet": [2 * count for count in self.blocks or [1] * levels],
        }.get(self.kind, [0] * levels)
        inside = sum(n * width**2 for n, width in zip(keeping, self.channels, strict=True))
        between = sum(above * below for above, below in pairwise(self.channels))
        return int(3 ** len(self.patch)) * (inside + between)

    def require_trainable(self, steps: int, batch_size: int, group: str = "training") -> None:
        """Refuse too many steps, and values that are too large together."""
        require_within(f"{group}.steps", steps, MOST_STEPS)
        batch = f"{group}.batch_size times the patch"
        require_within(
            f"{batch} and the channels", batch_size * self._features, _MOST_BATCH_FEATURES
        )
        voxels = steps * batch_size * math.prod(self.patch)
        require_within(f"{batch} and the steps", voxels, _MOST_TRAINING_VOXELS)


Accelerator = Literal["auto", "cpu", "gpu", "cuda", "mps"]
_SHORT_PRECISIONS = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}
Precision = Annotated[
    Literal["32-true", "bf16-mixed", "16-mixed"],
    BeforeValidator(lambda given: _SHORT_PRECISIONS.get(str(given), given)),
]
NO_LOSS_SCALER = (
    "precision 16-mixed needs a loss scaler, which reads raw gradients and so is not private. "
    "Use bf16-mixed or 32-true"
)
LossName = Literal["dice_ce", "dice", "cross_entropy", "dice_focal", "tversky"]


class AugmentSpec(Spec):
    """Random variations of training patches. Each is off at 0, and otherwise gives its most."""

    #: In degrees, about each axis.
    rotate: NonNegativeFloat = Field(0.0, le=180)
    #: As shares of the patch's size.
    scale: Share = Field(0.0, le=0.5)
    shift: Share = Field(0.0, le=0.5)
    #: The contrast's exponent lies between 1 / (1 + gamma) and 1 + gamma.
    gamma: NonNegativeFloat = Field(0.0, le=4)
    #: A standard deviation. Air and typical tissue are 3 apart.
    noise: NonNegativeFloat = Field(0.0, le=3)
    #: A standard deviation in voxels.
    blur: NonNegativeFloat = Field(0.0, le=4)
    bias_field: Share = 0.0
    #: Each variation's chance to be applied to a patch.
    chance: Share = 0.5


class TrainingSpec(Spec):
    """How long and on what variations a network is trained."""

    #: ``require_trainable`` limits it, after a site's policy has named its own, lower limit.
    steps: Count = 1000
    batch_size: Annotated[Count, within(1_000_000)] = 16
    learning_rate: Annotated[Positive, within(1e12)] = 0.005
    #: Flip left and right at random. Turn it off where a class names a side.
    mirror: bool = True
    jitter: Share = 0.08
    smooth_kernels: bool = False
    loss: LossName = "dice_ce"
    augment: AugmentSpec = AugmentSpec()
    #: Layers that keep their starting weights, by name. ``*`` stands for any text.
    freeze: tuple[str, ...] = Field((), max_length=100)


class OutlineSpec(Spec):
    """How a head's scores become lesions. A score is in standard deviations of normal tissue."""

    #: The share of the highest score at which a lesion ends.
    level: Positive = Field(0.4, lt=1)
    #: No lesion is drawn whose peak is lower. Heavy noise lowers this by up to 40%.
    least_score: NonNegativeFloat = 3.4
    #: Nor one whose peak is a smaller share of the highest.
    rival_share: Share = 0.7


#: The most voxels of a window of thin slices, and the most of one of thick slices along each axis.
MOST_WINDOW_VOXELS, MOST_FLAT_WINDOW = 80_000, (96, 96, 32)
#: A window's sides are multiples of this, so that a student can halve them three times.
WINDOW_STEP = 8


class WindowSpec(Spec):
    """Where a cascade looks closely, and how finely."""

    #: Along each axis. Without one, a window spans all the tissue.
    size_mm: tuple[Millimetres | None, Millimetres | None, Millimetres | None]
    #: In voxels. If the slices are thick, the last is only their most.
    shape: tuple[Count, Count, Count]
    is_flat: bool

    @model_validator(mode="after")
    def _is_small(self) -> Self:
        """A site agrees to a cascade's cost before the window is known."""
        halved = self.patch
        if any(side % WINDOW_STEP or side == WINDOW_STEP for side in halved):
            raise ValueError(f"a window's sides must be two or more times {WINDOW_STEP}")
        if self.is_flat and any(map(int.__gt__, self.shape, MOST_FLAT_WINDOW)):
            raise ValueError("the window is too large")
        if not self.is_flat:
            require_within("the window's voxels", math.prod(self.shape), MOST_WINDOW_VOXELS)
        return self

    @property
    def patch(self) -> tuple[int, ...]:
        """What a student sees at once."""
        return self.shape[:2] if self.is_flat else self.shape

    @property
    def cells(self) -> int:
        """The number of tokens along each side."""
        return min(max(round(math.sqrt(self.shape[0] * self.shape[1]) / 7), 8), 14)

    def shown(self, depth: int) -> list[int]:
        """Return which of a window's slices the backbone sees."""
        count = min(depth, 16 if self.is_flat else round(depth / 3))
        return [int((at + 0.5) * depth / count) for at in range(count)]


class CascadeSpec(Spec):
    """What a cascade has beyond its finder."""

    window: WindowSpec
    #: The length of a token before it is whitened.
    token_width: Annotated[Count, within(2**17)]
    #: Whether it has a student and a correction after its outline.
    is_corrected: bool
