"""Reading a DICOM Segmentation. Each frame has its own position, so any may be absent."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from pydicom import Dataset

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats.dicom import outlines
from medpriv.volumes.formats.dicom.opening import Plane, decode
from medpriv.volumes.formats.named_segments import Piece, Segment, Solid
from medpriv.volumes.geometry import Array, Grid, checked_shape, sample


def read(dataset: Dataset) -> tuple[Array, Grid]:
    """Return the segments' numbers on the grid that the frames span."""
    planes = Plane.all_in(dataset)
    affine = _stacked([plane.affine for plane in planes], planes[0].thickness)
    last = max(_place(plane.affine, affine)[2] for plane in planes)
    grid = Grid(checked_shape([dataset.Columns, dataset.Rows, last + 1])[:3], affine)
    values = np.zeros((*grid.shape, 1), np.float32)
    solids = [(each.solid(each.pieces, grid), each.number) for each in read_segments(dataset)[0]]
    for solid, number in sorted(solids, key=lambda each: -each[0].inside.sum()):
        values[sample(solid.inside, solid.affine, grid)] = number
    return values, grid


def read_segments(dataset: Dataset) -> tuple[list[Segment], list[str]]:
    """Return the segments, and notes for the user."""
    kind, frames, notes = dataset.get("SegmentationType"), decode(dataset), []
    if kind == "FRACTIONAL":
        full = int(dataset.get("MaximumFractionalValue") or 255)
        if ((frames > 0) & (frames < full)).any():
            notes.append("it holds fractions, which were cut at one half.")
        frames = frames >= full / 2
    names = {each.SegmentNumber: each.get("SegmentLabel") for each in dataset.SegmentSequence}
    names.pop(0, None)  # A label map may describe its background as segment 0.
    planes = Plane.all_in(dataset)
    pieces: dict[int, list[Piece]] = defaultdict(list)
    for plane, frame in zip(planes, frames, strict=True):
        pixels = np.argwhere(frame.T[..., None]).astype(np.int32)
        if kind == "LABELMAP":
            numbers = frame[pixels[:, 1], pixels[:, 0]]
            parts = {int(own): pixels[numbers == own] for own in {*names, *np.unique(numbers)}}
        else:
            own = plane.value("SegmentIdentificationSequence", "ReferencedSegmentNumber", 0)
            parts = {int(own): pixels}
        images = outlines.images_in(_sources(plane))
        for number, part in parts.items():
            if len(part) and number not in names:
                raise MedprivError("it marks voxels for a segment that it does not describe")
            pieces[number].append(Piece(part, plane.affine, images))
    listed = outlines.series_images(
        outlines.items([dataset], "ReferencedSeriesSequence"), "ReferencedInstanceSequence"
    )
    solid, frame_uid = partial(_solid, planes), str(dataset.get("FrameOfReferenceUID") or "")
    series = {number: outlines.series_of(pieces[number], listed) for number in names}
    segments = [
        Segment(str(name or ""), number, pieces[number], solid, frame_uid, series[number])
        for number, name in names.items()
    ]
    return segments, notes


def _sources(plane: Plane) -> list[Dataset]:
    groups = plane.header.get("PerFrameFunctionalGroupsSequence")
    own = [groups[plane.frame]] if groups else []
    return outlines.items(own, "DerivationImageSequence", "SourceImageSequence")


def _solid(planes: Sequence[Plane], pieces: Sequence[Piece], scan: Grid) -> Solid:
    affine = _stacked([plane.affine for plane in planes], _stated_distance(planes[0], scan))
    frames: dict[tuple[int, ...], Array] = {}
    for piece in pieces:
        place = _place(piece.affine, affine)
        if not np.array_equal(frames.setdefault(place, piece.points), piece.points):
            raise MedprivError(
                "a segment has different outlines for one slice, as for two cardiac phases. Save "
                "each phase's outlines in a file of their own, or give the scan of one phase"
            )
    voxels = [np.empty((0, 3), int), *(pixels + place for place, pixels in frames.items())]
    return Solid.around(np.concatenate(voxels), affine)


def _stated_distance(plane: Plane, scan: Grid) -> float:
    """A slice's thickness comes last, since slices may overlap or have gaps between them."""
    is_the_scans = any(
        source.get("SpatialLocationsPreserved") == "YES"
        and source.get("ReferencedSOPInstanceUID") in scan.images
        for source in _sources(plane)
    )
    if is_the_scans and not plane.value("PixelMeasuresSequence", "SpacingBetweenSlices"):
        return float(voxel_sizes(scan.affine)[2])
    return plane.thickness


def _stacked(frames: Sequence[Array], stated: float) -> Array:
    """Return the affine of the grid that starts at the lowest frame."""
    heights = np.array([frame[:3, 3] for frame in frames]) @ frames[0][:3, 2]
    if not (step := outlines.slice_distance(heights, stated)):
        raise MedprivError("its slices are unevenly spaced")
    return np.asarray(frames[heights.argmin()] @ from_matvec(np.diag([1, 1, step])))


def _place(frame: Array, affine: Array) -> tuple[int, ...]:
    """Return the voxel at which a frame starts."""
    exact = apply_affine(np.linalg.inv(affine), frame[:3, 3])
    is_alike = np.allclose(frame[:3, :2], affine[:3, :2], atol=0.003 * np.abs(affine[:3, :2]).max())
    if not is_alike or np.abs(exact - np.rint(exact)).max() > 0.3:
        raise MedprivError("its frames differ in voxel size or tilt, or are shifted sideways")
    return tuple(np.rint(exact).astype(int).tolist())
