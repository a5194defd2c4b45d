"""Turning a mask's named segments into one number a voxel on a scan's grid."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats.named_segments import NamedSegments, Segment
from medpriv.volumes.geometry import Array, Grid, on_first_fit

OVERLAP_NOTE = "some segments overlap. Those voxels went to the smaller segment."
_LONGEST_DICOM_NAME = 64


def paint(outlines: NamedSegments, grid: Grid, classes: Sequence[str]) -> tuple[Array, list[str]]:
    """Return each voxel's class, counted from 1, and notes for the user.

    Without ``classes``, a segment keeps the number that its file gives it.
    """
    notes = list(outlines.notes)
    if classes:
        numbered = _by_name(outlines.segments, classes, notes)
    else:
        numbered = [(each.number, each) for each in outlines.segments if not each.is_empty]
    if not all(0 <= number < 2**16 for number, _ in numbered):
        raise MedprivError("a segment has a negative or huge number")
    grids = _candidates(outlines, grid)
    labels = on_first_fit(lambda own: _fill(numbered, own, outlines, notes), grids, grid)
    return labels, notes


def _by_name(
    segments: Sequence[Segment], classes: Sequence[str], notes: list[str]
) -> list[tuple[int, Segment]]:
    matches = [(_class_of(segment.name, classes), segment) for segment in segments]
    numbered = [(number, segment) for number, segment in matches if number]
    left = [s.name for number, s in matches if not number and not s.is_empty]
    left = [name for name in left if _plain(name) != "background"]
    found = {number for number, _ in numbered}
    missing = [name for number, name in enumerate(classes, 1) if number not in found]
    if left and missing:  # One of them may be the missing class under another name.
        raise MedprivError(
            f"no segment is named {_listed(missing)}, and no class is named {_listed(left)}. "
            "Segments are matched to data.classes by name, so rename one or the other. If the "
            "class is truly absent, give it an empty segment"
        )
    if left:
        notes.append(f"no class is named {_listed(left)}, so those segments were left out.")
    return numbered


def _class_of(name: str, classes: Sequence[str]) -> int | None:
    if name in classes:
        return classes.index(name) + 1
    alike = [number for number, own in enumerate(classes, 1) if _plain(own) == _plain(name)]
    return alike[0] if len(alike) == 1 else None


def _plain(name: str) -> str:
    folded = unicodedata.normalize("NFKC", name[:_LONGEST_DICOM_NAME]).casefold()
    return re.sub(r"[\s_/\\-]", "", folded)


def _listed(names: Sequence[str]) -> str:
    return " or ".join(f"'{name}'" for name in names)


def _candidates(outlines: NamedSegments, grid: Grid) -> list[Grid]:
    """Return the grids of the sequences on which the mask can have been drawn."""
    grids, frame = [grid, *grid.others], outlines.frame_of_reference
    if named := [own for own in grids if own.series and own.series == outlines.series]:
        return named
    if alike := [own for own in grids if not frame or own.frame_of_reference in ("", frame)]:
        return alike
    raise MedprivError(
        "it was drawn on another scan: its frame of reference is not the image's. Name the series "
        "that it was drawn on"
    )


def _fill(
    numbered: Sequence[tuple[int, Segment]], grid: Grid, outlines: NamedSegments, notes: list[str]
) -> Array:
    try:
        filled = [(number, segment.voxels(grid)) for number, segment in numbered]
    except MedprivError as error:
        raise MedprivError(f"{error}. Name the series that it was drawn on") from error
    highest = max((number for number, _ in filled), default=0)
    labels, overlap = np.zeros(grid.shape, np.min_scalar_type(highest)), False
    # The smallest goes last, so that a core stays visible inside its tumour.
    for number, voxels in sorted(filled, key=lambda each: -len(each[1])):
        overlap |= not np.isin(labels.flat[voxels], (0, number)).all()
        labels.flat[voxels] = number
    if grid.series and outlines.series not in ("", grid.series):
        gaps = np.diff(np.flatnonzero(labels.any((0, 1))))
        if len(gaps) > 1 and np.gcd.reduce(gaps) > 1:  # Stripes, on every second slice or so.
            raise MedprivError("it was drawn on another series, with thicker slices. Name that one")
        notes.append("it was drawn on another series, whose slices lie where the image's do.")
    if overlap:
        notes.append(OVERLAP_NOTE)
    return labels
