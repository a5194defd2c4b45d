"""Reading an RT Structure Set. It states no grid, so its contours and the scan have to show one."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from itertools import product
from typing import NoReturn

import numpy as np
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from pydicom import Dataset
from pydicom.dataelem import RawDataElement

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats.dicom import filling, outlines
from medpriv.volumes.formats.named_segments import Piece, Segment, Solid
from medpriv.volumes.geometry import LPS_TO_RAS, Array, Grid, checked_shape

_OFF_THE_SLICE = 0.2
#: Contours that are further apart are not on neighbouring slices.
_THICKEST_MM = 15.5
_OUTSIDE = "it has contours outside the image"


def read(dataset: Dataset) -> NoReturn:
    raise MedprivError(
        "an RTSTRUCT has no voxels of its own, so it can be read only as the mask of a scan"
    )


def read_segments(dataset: Dataset) -> tuple[list[Segment], list[str]]:
    """Return the regions, and notes for the user."""
    # This comes last in the file, and pydicom reads a file that was cut short without a word.
    if "RTROIObservationsSequence" not in dataset and not _is_whole(dataset):
        raise EOFError
    contours: dict[int, list[Dataset]] = defaultdict(list)
    for region in dataset.ROIContourSequence:
        contours[int(region.ReferencedROINumber)] += region.get("ContourSequence") or []
    frames = {
        str(frame.get("FrameOfReferenceUID") or ""): outlines.series_images(
            outlines.items([frame], "RTReferencedStudySequence", "RTReferencedSeriesSequence"),
            "ContourImageSequence",
        )
        for frame in outlines.items([dataset], "ReferencedFrameOfReferenceSequence")
    }
    usual = next(iter(frames), dataset.get("FrameOfReferenceUID") or "")
    segments = []
    drawn: dict[object, list[Piece]] = defaultdict(list)
    for region in dataset.StructureSetROISequence:
        own = contours[number := int(region.ROINumber)]
        kinds = {each.ContourGeometricType for each in own}
        pieces = [_piece(each) for each in own if each.ContourGeometricType.startswith("CLOSED")]
        frame = str(region.get("ReferencedFrameOfReferenceUID") or usual)
        series = outlines.series_of(pieces, frames.get(frame, {}))
        drawn[frame, series] += pieces
        solid = partial(_solid, kinds, series, drawn[frame, series])
        name = str(region.get("ROIName") or "")
        segments.append(Segment(name, number, pieces, solid, frame, series))
    return segments, []


def _is_whole(dataset: Dataset) -> bool:
    raw = dataset.get_item("ROIContourSequence")
    return not isinstance(raw, RawDataElement) or len(raw.value or b"") == raw.length


def _piece(contour: Dataset) -> Piece:
    numbers = contour.ContourData
    if isinstance(numbers, bytes):  # Beyond 64 kB, the explicit encoding stores it without a type.
        numbers = numbers.rstrip(b"\0").split(b"\\")
    points = np.array(numbers, float).reshape(-1, 3)
    if not (len(points) and (np.abs(points) < 1e6).all()):
        raise MedprivError("a contour has no corners, or impossible ones")
    images = outlines.images_in(outlines.items([contour], "ContourImageSequence"))
    return Piece(points, LPS_TO_RAS, images)


def _solid(
    kinds: Collection[str],
    series: Collection[str],
    all_regions: Sequence[Piece],
    pieces: Sequence[Piece],
    scan: Grid,
) -> Solid:
    """``all_regions`` are the contours drawn on the same series, which show its slices."""
    if not pieces:
        if kinds:
            raise MedprivError("a region holds only points or open lines, which enclose nothing")
        return Solid.around(np.empty((0, 3), int), scan.affine)
    affine = _with_slices(_axes(pieces, scan), pieces, all_regions, series, scan)
    corners = np.array(list(product(*((0, length - 1) for length in scan.shape))))
    reach = np.rint(apply_affine(np.linalg.inv(affine) @ scan.affine, corners)).astype(int)
    contours = _in_voxels(pieces, affine)
    points = np.concatenate(contours)
    low, high = np.rint([points.min(0), points.max(0)]).astype(int)
    # What a slice's contours hold beyond the scan's edge is cut off.
    low[:2], high[:2] = np.clip([low, high], reach.min(0), reach.max(0))[:, :2]
    inside = np.zeros(checked_shape(high - low + 1)[:3], bool)
    slices = defaultdict(list)
    for contour in contours:
        slices[round(contour[:, 2].mean()) - low[2]].append(contour[:, :2] - low[:2])
    fill = filling.exclusive if "CLOSEDPLANAR_XOR" in kinds else filling.joined
    for index, own in slices.items():
        points = np.concatenate(own)
        if (points.max(0) < -1).any() or (points.min(0) > inside.shape[:2]).any():
            raise MedprivError(_OUTSIDE)
        inside[..., index] = fill(own, inside.shape[:2])
    return Solid(inside, affine @ from_matvec(np.eye(3), low))


def _in_voxels(pieces: Sequence[Piece], affine: Array) -> list[Array]:
    to_voxels = np.linalg.inv(affine)
    return [apply_affine(to_voxels @ piece.affine, piece.points) for piece in pieces]


def _is_flat(contour: Array) -> bool:
    return bool(np.ptp(contour[:, 2]) <= 2 * _OFF_THE_SLICE)


def _axes(pieces: Sequence[Piece], scan: Grid) -> Array:
    """Return an affine whose first two axes lie in the contours' planes."""
    # The scan may be a NIfTI copy, with its slices along any axis.
    choices = [scan.affine[:, order] for order in ([0, 1, 2, 3], [0, 2, 1, 3], [1, 2, 0, 3])]
    spread = np.concatenate([each - each.mean(0) for each in _in_voxels(pieces, np.eye(4))])
    directions = np.linalg.eigh(spread.T @ spread).eigenvectors[:, ::-1]
    choices.append(from_matvec(directions * voxel_sizes(scan.affine).min() * [0.25, 0.25, 1]))
    for affine in choices:
        if all(map(_is_flat, _in_voxels(pieces, affine))):
            return np.asarray(affine)
    raise MedprivError("a region's contours do not lie in parallel slices")


def _with_slices(
    axes: Array,
    pieces: Sequence[Piece],
    all_regions: Sequence[Piece],
    series: Collection[str],
    scan: Grid,
) -> Array:
    """Give the third axis the slices on which the contours were drawn."""
    size = voxel_sizes(axes)[2]

    def planes(some: Sequence[Piece]) -> Array:
        heights = [each[:, 2].mean() for each in _in_voxels(some, axes) if _is_flat(each)]
        return outlines.distinct(size * np.array(heights))

    own = planes(pieces)
    is_parallel = np.array_equal(axes[:, 3], scan.affine[:, 3]) and np.isin(axes, scan.affine).all()
    fits = is_parallel and np.abs(own / size - np.rint(own / size)).max() <= _OFF_THE_SLICE
    if fits and scan.series in series:
        return axes
    heights = planes(all_regions)
    step = outlines.slice_distance(heights) or np.inf
    # Two planes with a gap show thicker slices only if the scan is known to be another series.
    is_shown = step <= _THICKEST_MM and (len(heights) > 2 or not fits or (series and scan.series))
    if fits and (not is_shown or step < 1.5 * size):
        return axes
    if not is_shown:
        raise MedprivError(
            "its contours do not lie in the image's slices, and are too few or too uneven to show "
            "their own. Name the series that it was drawn on"
        )
    return np.asarray(axes @ from_matvec(np.diag([1, 1, step / size]), [0, 0, heights[0] / size]))
