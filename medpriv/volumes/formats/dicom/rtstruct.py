"""Reading an RT Structure Set: a voxel belongs to a region if its centre is inside or on it."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import NoReturn

import numpy as np
from nibabel.affines import apply_affine
from pydicom import Dataset
from pydicom.dataelem import RawDataElement

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats.named_segments import Segment
from medpriv.volumes.geometry import LPS_TO_RAS, Array, Grid

_ON_THE_LINE = 0.01  # In pixels. Some tools draw through the centres of a region's outer pixels.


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
    segments = []
    for region in dataset.StructureSetROISequence:
        own = contours[number := int(region.ROINumber)]
        closed = [each for each in own if each.ContourGeometricType.startswith("CLOSED")]
        polygons = [np.array(each.ContourData, float).reshape(-1, 3) for each in closed]
        voxels = _refuse_lines if own and not closed else partial(_voxels, polygons)
        segments.append(Segment(str(region.get("ROIName") or ""), number, not closed, voxels))
    return segments, []


def _is_whole(dataset: Dataset) -> bool:
    raw = dataset.get_item("ROIContourSequence")
    return not isinstance(raw, RawDataElement) or len(raw.value or b"") == raw.length


def _refuse_lines(grid: Grid) -> NoReturn:
    raise MedprivError("a region holds only points or open lines, which enclose nothing")


def _voxels(polygons: Sequence[Array], grid: Grid) -> Array:
    to_voxels = np.linalg.inv(grid.affine) @ LPS_TO_RAS
    placed = [apply_affine(to_voxels, polygon) for polygon in polygons]
    if not placed:
        return np.empty(0, np.intp)
    # The scan may be a NIfTI copy, with its slices along any axis.
    misfit = np.max([np.abs(each - np.rint(each[0])).max(0) for each in placed], 0)
    if not misfit.min() <= 0.2:
        raise MedprivError("its contours do not lie in the image's slices")
    axis = 2 if misfit[2] <= 0.2 else int(misfit.argmin())
    slices = defaultdict(list)
    for polygon in placed:
        slices[round(polygon[0, axis])].append(np.delete(polygon, axis, 1))
    inside = np.zeros(grid.shape, bool)
    planes = np.moveaxis(inside, axis, 0)
    for index, outlines in slices.items():
        points = np.concatenate(outlines)
        is_beside = (points.max(0) < -1).any() or (points.min(0) > planes.shape[1:]).any()
        if is_beside or not 0 <= index < len(planes):
            raise MedprivError("it has contours outside the image")
        for shift in product((-_ON_THE_LINE, 0, _ON_THE_LINE), repeat=2):
            planes[index] |= _fill([outline + shift for outline in outlines], planes.shape[1:])
    return np.flatnonzero(inside)


def _fill(outlines: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """Mark the pixels behind an odd number of edges, which leaves holes and keyholes empty."""
    start = np.concatenate(outlines)
    end = np.concatenate([np.roll(outline, -1, 0) for outline in outlines])
    first, beyond = np.ceil(np.sort([start[:, 0], end[:, 0]], 0)).clip(0, shape[0]).astype(int)
    counts = beyond - first
    edge = np.repeat(np.arange(len(start)), counts)
    row = first[edge] + np.arange(len(edge)) - (counts.cumsum() - counts)[edge]
    (row_0, column_0), (rows, columns) = start[edge].T, (end - start)[edge].T
    column = np.ceil(column_0 + (row - row_0) * columns / rows).clip(0, shape[1]).astype(int)
    crossings = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(crossings, (row, column), True)
    return np.asarray(np.logical_xor.accumulate(crossings, 1)[:, :-1])
