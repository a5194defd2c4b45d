"""Putting a series' slices in order, and refusing those that form no even grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from pydicom import Dataset

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats.dicom.counts import checked_counts
from medpriv.volumes.formats.dicom.opening import Plane, open_dataset, read_pixels
from medpriv.volumes.formats.dicom.repeats import volumes_of
from medpriv.volumes.formats.dicom.siemens import Tile, is_mosaic
from medpriv.volumes.geometry import Array, Grid, checked_shape, finite, require_plausible

SAME_POSITION_MM = 0.02


@dataclass(frozen=True)
class Stack:
    """A series' slices, by channel and then by position, and the grid that they form."""

    planes: Sequence[Sequence[Plane]]
    grid: Grid

    @classmethod
    def of(cls, files: Sequence[Path]) -> "Stack":
        headers = [open_dataset(file) for file in files]
        images = [h for h in headers if "LOCALIZER" not in (h.get("ImageType") or [])] or headers
        for header in images:
            _require_grey_slices(header)
        planes = [plane for h in images for plane in (Tile if is_mosaic(h) else Plane).all_in(h)]
        _require_alike(planes)
        channels, copies = volumes_of(_by_position(planes))
        first, notes = channels[0][0].header, []
        if left_out := len(headers) - len(images):
            notes.append(f"{left_out} localiser image(s) in the series were left out.")
        if copies:
            notes.append(f"{copies} slice(s) were exported more than once, and count once.")
        if len(channels) > 1:
            notes.append(
                f"each slice position is repeated {len(channels)} times, for time points, echoes "
                "or b-values. The volumes were put in rising order."
            )
        if any(isinstance(plane, Tile) and plane.is_order_assumed for plane in planes):
            notes.append(
                "it is a mosaic without Siemens's CSA header. Its slices were taken to run from "
                "foot to head, or from front to back. Check that they do."
            )
        if _is_inverted(first):
            notes.append("it is stored as a negative (MONOCHROME1), and was inverted.")
        shape = checked_shape([*planes[0].shape[::-1], len(channels[0]), len(channels)])
        affine = _affine(channels)
        notes += checked_counts(channels, left_out)
        grid = Grid(
            shape[:3],
            affine,
            frame_of_reference=str(first.get("FrameOfReferenceUID") or ""),
            series=str(first.get("SeriesInstanceUID") or ""),
            notes=tuple(notes),
        )
        require_plausible(grid)
        return cls(channels, grid)

    def values(self) -> Array:
        values = np.empty((len(self.planes), *self.grid.shape[::-1]), np.float32)
        places = {p: (at, z) for at, own in enumerate(self.planes) for z, p in enumerate(own)}
        for plane, pixels in read_pixels(places):
            values[places[plane]] = pixels
        finite(values)
        if _is_inverted(self.planes[0][0].header):
            values = values.max() + values.min() - values
        return values.T


def _require_grey_slices(header: Dataset) -> None:
    if not str(header.get("PhotometricInterpretation", "MONO")).startswith("MONO"):
        raise MedprivError("it holds colour images, such as screenshots, not intensities")


def _is_inverted(header: Dataset) -> bool:
    return bool(header.get("PhotometricInterpretation") == "MONOCHROME1")


def _require_alike(planes: Sequence[Plane]) -> None:
    steps = np.array([plane.affine[:3, :2] for plane in planes])
    sizes = np.linalg.norm(steps, axis=1, keepdims=True)
    if np.ptp(steps / sizes, axis=0).max() > 0.002:
        raise MedprivError(
            "its slices have mixed orientations, as a localiser's do. Keep only one stack"
        )
    shapes = {plane.shape for plane in planes}
    if len(shapes) > 1 or not np.allclose(sizes, sizes[0], rtol=0.001):
        raise MedprivError("its slices differ in size or pixel spacing. Keep only one stack")
    if len({str(plane.header.get("FrameOfReferenceUID")) for plane in planes}) > 1:
        raise MedprivError("its slices lie in different frames of reference. Keep only one stack")


def _by_position(planes: Sequence[Plane]) -> list[list[Plane]]:
    heights = np.array([plane.affine[:3, 3] for plane in planes]) @ planes[0].affine[:3, 2]
    order = np.argsort(heights, kind="stable")
    starts = np.flatnonzero(np.diff(heights[order]) > SAME_POSITION_MM) + 1
    return [[planes[index] for index in group] for group in np.split(order, starts)]


def _affine(channels: Sequence[Sequence[Plane]]) -> Array:
    first, last, count = channels[0][0], channels[0][-1], len(channels[0])
    origins = [[plane.affine[:3, 3] for plane in planes] for planes in channels]
    offsets = apply_affine(np.linalg.inv(first.affine), origins)  # In pixels, pixels and mm.
    if np.abs(offsets[..., :2]).max() > 0.25:
        raise MedprivError(
            "its slices are shifted against each other, as with a tilted gantry. Resample it "
            "onto a straight grid, for example with dcm2niix"
        )
    affine, heights = first.affine.copy(), offsets[0, :, 2]
    if count == 1:
        affine[:3, 2] *= first.thickness
        return affine
    gaps = np.diff(heights)
    if np.abs(heights - np.linspace(0, heights[-1], count)).max() > 0.1 * gaps.min():
        raise MedprivError(
            "a slice is missing, or the spacing is uneven: the gap after slice "
            f"{gaps.argmax() + 1} of {count} is {gaps.max() / gaps.min():.2g} times the smallest. "
            "Export the whole series again"
        )
    affine[:3, 2] = (last.affine[:3, 3] - first.affine[:3, 3]) / (count - 1)
    return affine
