"""The settings of a backbone and of its features. Reading them needs no PyTorch."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeInt

from medpriv.support.errors import MedprivError
from medpriv.support.spec import Count, Millimetres, Names, Spec


def _absolute_if_folder(name: str) -> str:
    """A saved config must find the folder from anywhere."""
    folder = Path(name).expanduser()
    return str(folder.absolute()) if folder.is_dir() else name


class BackboneSpec(Spec):
    """A frozen pretrained model, on which the released network is a small head."""

    #: A model on huggingface.co, or a folder.
    name: Annotated[str, Field(min_length=1), AfterValidator(_absolute_if_folder)] = (
        "facebook/dinov2-small"
    )
    #: The sequences that it is shown. By default all, each at the cost of another pass.
    channels: Names = ()
    slice_mm: Millimetres = 5.0
    #: The most components of the whitening to keep. Heavy noise lowers their number.
    components: Count = Field(256, le=1024)


class FeatureSpec(Spec):
    """Says exactly which features a head reads, without naming any place to get them."""

    backbone_sha256: str
    whitening_sha256: str
    #: Positions among the task's channels.
    channels: tuple[NonNegativeInt, ...] = Field(min_length=1)
    slice_mm: Millimetres
    components: Count = Field(le=1024)
    #: Whether the backbone is shown only the squares that lie within the body.
    skips_air: bool = False

    def require_channels(self, count: int) -> None:
        if max(self.channels) >= count or len({*self.channels}) < len(self.channels):
            raise MedprivError("its backbone's channels are not among its task's")
