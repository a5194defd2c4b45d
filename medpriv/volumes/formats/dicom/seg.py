"""Reading a DICOM Segmentation. Each frame is placed by its own position, so any may be absent."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
from pydicom import Dataset

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats.dicom.opening import Plane, decode
from medpriv.volumes.formats.dicom.stack import SAME_POSITION_MM
from medpriv.volumes.formats.named_segments import Segment
from medpriv.volumes.geometry import Array, Grid, checked_shape, locate

#: A frame's affine, and the (column, row, 0) of the pixels that it marks.
_Piece = tuple[Array, Array]


def read(dataset: Dataset) -> tuple[Array, Grid]:
    """Return the segments' numbers on the grid that the frames span."""
    planes = Plane.all_in(dataset)
    heights = np.array([plane.affine[:3, 3] for plane in planes]) @ planes[0].affine[:3, 2]
    gaps = np.diff(np.sort(heights))
    gaps = gaps[gaps > SAME_POSITION_MM]
    # Empty frames may be left out, so the smallest gap can span several slices.
    stated = planes[0].thickness
    step = gaps.min() if gaps.size else stated
    if abs(step / stated - round(step / stated)) < 0.02 and step > stated:
        step = stated
    steps = round(np.ptp(heights) / step)
    affine = planes[heights.argmin()].affine.copy()
    affine[:3, 2] *= np.ptp(heights) / steps if steps else step
    grid = Grid(checked_shape([dataset.Columns, dataset.Rows, steps + 1])[:3], affine)
    values = np.zeros((*grid.shape, 1), np.float32)
    for segment in read_segments(dataset)[0]:
        values.flat[segment.voxels(grid)] = segment.number
    return values, grid


def read_segments(dataset: Dataset) -> tuple[list[Segment], list[str]]:
    """Return the segments, and notes for the user."""
    kind, frames, notes = dataset.get("SegmentationType"), decode(dataset), []
    if kind == "FRACTIONAL":
        full = int(dataset.get("MaximumFractionalValue") or 255)
        if ((frames > 0) & (frames < full)).any():
            notes.append("it holds fractions, which were cut at one half.")
        frames = frames >= full / 2
    pieces: dict[int, list[_Piece]] = defaultdict(list)
    for plane, frame in zip(Plane.all_in(dataset), frames, strict=True):
        for value in np.unique(frame[frame > 0]):
            own = plane.value("SegmentIdentificationSequence", "ReferencedSegmentNumber")
            pixels = np.argwhere(frame.T[..., None] == value).astype(np.int32)
            pieces[int(value if kind == "LABELMAP" else own)].append((plane.affine, pixels))
    names = {each.SegmentNumber: each.get("SegmentLabel") for each in dataset.SegmentSequence}
    if pieces.keys() - names.keys():
        raise MedprivError("it marks voxels for a segment that it does not describe")
    segments = [
        Segment(str(name or ""), number, not pieces[number], partial(_voxels, pieces[number]))
        for number, name in names.items()
        if number  # A label map may describe its background as segment 0.
    ]
    return segments, notes


def _voxels(pieces: Sequence[_Piece], grid: Grid) -> Array:
    located = (locate(pixels, affine, grid) for affine, pixels in pieces)
    return np.concatenate([np.empty(0, np.intp), *located])
