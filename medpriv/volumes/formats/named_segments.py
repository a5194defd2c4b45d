"""A mask whose segments have names, as DICOM SEG, RTSTRUCT and Slicer's .seg.nrrd do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from medpriv.volumes.geometry import Array, Grid


@dataclass(frozen=True)
class Segment:
    """One named structure. It is filled only on request, as most of a plan's are not wanted."""

    name: str
    number: int
    is_empty: bool
    #: Gives the flat indices of its voxels on a grid, or refuses a grid that it does not fit.
    voxels: Callable[[Grid], Array]


@dataclass(frozen=True)
class NamedSegments:
    """A file's segments, and the UIDs of what they were drawn on, where it gives them."""

    segments: Sequence[Segment]
    frame_of_reference: str = ""
    series: str = ""
    notes: Sequence[str] = ()
