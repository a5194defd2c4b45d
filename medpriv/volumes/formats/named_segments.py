"""A mask whose segments have names, as DICOM SEG, RTSTRUCT and Slicer's .seg.nrrd do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from nibabel.affines import from_matvec

from medpriv.volumes.geometry import Array, Grid, checked_shape


@dataclass(frozen=True, eq=False)
class Solid:
    """A segment's voxels on a grid of its own, which ``affine`` maps to RAS millimetres."""

    inside: Array
    affine: Array

    @classmethod
    def around(cls, indices: Array, affine: Array) -> Self:
        """Return the smallest box that holds these (n, 3) voxels."""
        if not len(indices):
            return cls(np.zeros((1, 1, 1), bool), affine)
        corner = indices.min(0)
        inside = np.zeros(checked_shape(indices.max(0) - corner + 1)[:3], bool)
        inside[tuple((indices - corner).T)] = True
        return cls(inside, affine @ from_matvec(np.eye(3), corner))


@dataclass(frozen=True, eq=False)
class Piece:
    """A part of a segment as its file stores it: a frame, a contour or a whole layer."""

    #: (n, 3) voxel indices, or a contour's corners.
    points: Array
    #: Maps the points to RAS millimetres.
    affine: Array
    #: The SOPInstanceUID and the frame number of each image that it says it was drawn on.
    images: frozenset[tuple[str, str]] = frozenset()


def _whole(pieces: Sequence[Piece], scan: Grid) -> Solid:
    return Solid.around(pieces[0].points, pieces[0].affine)


@dataclass(frozen=True, eq=False)
class Segment:
    """One named structure. It is filled only on request, as most of a plan's are not wanted."""

    name: str
    number: int
    pieces: Sequence[Piece]
    #: Joins some of the pieces. What the file leaves unsaid about their grid comes from the scan's.
    solid: Callable[[Sequence[Piece], Grid], Solid] = _whole
    #: The UIDs of what it was drawn on, where the file gives them.
    frame_of_reference: str = ""
    series: frozenset[str] = frozenset()

    @property
    def is_empty(self) -> bool:
        return not any(len(piece.points) for piece in self.pieces)


@dataclass(frozen=True)
class NamedSegments:
    """A file's segments, and what the user should be told about them."""

    segments: Sequence[Segment]
    notes: Sequence[str] = ()
