"""Each codec's settings. Reading them needs no PyTorch."""

import math
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from medpriv.support.limits import require_within
from medpriv.support.spec import Count, Location, Positive, Spec, Steps, within

_Length = Annotated[Count, within(1024)]


class CodecSettings(Spec):
    """What every codec's settings have."""

    kind: str
    #: Whether codes lose nothing when the site clamps them at zero.
    nonnegative: ClassVar[bool] = True
    most_cells: ClassVar[int] = 256**3

    @model_validator(mode="after")
    def _grid_is_within_limits(self) -> Self:
        cells = math.prod(getattr(self, "grid", ()))
        require_within("the grid's number of cells", cells, self.most_cells)
        return self


class FittedSettings(CodecSettings):
    """Where a fitted codec comes from. A codec's own settings hold neither path."""

    #: Public masks to fit on, in place of generated shapes.
    masks: Location | None = None
    #: A codec fitted earlier, to use as it is.
    file: Location | None = None
    #: Fitting holds thousands of examples on the grid.
    most_cells: ClassVar[int] = 2**20

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.masks and self.file:
            raise ValueError("give either file or masks, not both")
        return self


class LowPassSettings(CodecSettings):
    """A blurred mask on a coarse grid."""

    kind: Literal["lowpass"]
    grid: tuple[_Length, _Length, _Length] = (32, 32, 20)
    #: The Gaussian's standard deviation in cells, when decoding. Encoding uses half of it.
    blur: Annotated[Positive, within(100, 1e-12)] = 1.2
    #: A lesion is outlined at this share of the highest vote.
    level: Positive = Field(0.35, lt=1)


class VoxelSettings(CodecSettings):
    """No compression."""

    kind: Literal["voxel"]


Cells = Annotated[Count, Field(multiple_of=2), within(1024)]


class AutoencoderSettings(FittedSettings):
    """A small network, trained for the planned noise."""

    kind: Literal["autoencoder"]
    #: The code has half as many cells along each axis.
    grid: tuple[Cells, Cells, Cells] = (32, 32, 20)
    steps: Steps = 600


class PcaSettings(FittedSettings):
    """The main directions of example masks."""

    kind: Literal["pca"]
    grid: tuple[_Length, _Length, _Length] = (24, 24, 16)
    #: ``None`` takes the rank with the least squared error at the planned noise.
    rank: Count | None = None
    level: Positive = Field(0.5, lt=1)
    nonnegative: ClassVar[bool] = False


Fittable = AutoencoderSettings | PcaSettings
CodecSpec = Annotated[LowPassSettings | VoxelSettings | Fittable, Field(discriminator="kind")]
