"""Putting a series' slices in order, and refusing those that form no even grid."""

import filecmp
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from pydicom import Dataset
from pydicom.pixels import apply_modality_lut

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats.dicom.opening import Plane, decode, open_dataset
from medpriv.volumes.geometry import Array, Grid, checked_shape, finite, require_plausible

SAME_POSITION_MM = 0.02
# What tells apart, and orders, the volumes of a 4D series.
_VOLUME_TAGS = (
    ("FrameContentSequence", "TemporalPositionIndex"),
    ("", "TemporalPositionIdentifier"),
    ("MREchoSequence", "EffectiveEchoTime"),
    ("", "EchoTime"),
    ("MRDiffusionSequence", "DiffusionBValue"),
)


@dataclass(frozen=True)
class Stack:
    """A series' slices, by channel and then by position, and the grid that they form."""

    planes: Sequence[Sequence[Plane]]
    grid: Grid

    @classmethod
    def of(cls, files: Sequence[Path]) -> "Stack":
        headers = list(_without_copies(files))
        images = [h for h in headers if "LOCALIZER" not in (h.get("ImageType") or [])] or headers
        for header in images:
            _require_grey_slices(header)
        planes = [plane for header in images for plane in Plane.all_in(header)]
        _require_alike(planes)
        channels = _channels(_by_position(planes))
        first, notes = channels[0][0].header, []
        if left_out := len(headers) - len(images):
            notes.append(f"{left_out} localiser image(s) in the series were left out.")
        if len(channels) > 1:
            notes.append(
                f"each slice position is repeated {len(channels)} times, for time points, echoes "
                "or b-values. They were read as channels, in rising order."
            )
        if _is_inverted(first):
            notes.append("it is stored as a negative (MONOCHROME1), and was inverted.")
        shape = checked_shape([first.Columns, first.Rows, len(channels[0]), len(channels)])
        grid = Grid(
            shape[:3],
            _affine(channels),
            frame_of_reference=str(first.get("FrameOfReferenceUID") or ""),
            series=str(first.get("SeriesInstanceUID") or ""),
            notes=tuple(notes),
        )
        require_plausible(grid)
        return cls(channels, grid)

    def values(self) -> Array:
        """Decode each file once, and rescale each slice by its own slope and intercept."""
        values = np.empty((len(self.planes), *self.grid.shape[::-1]), np.float32)
        by_file = defaultdict(list)
        for channel, planes in zip(values, self.planes, strict=True):
            for out, plane in zip(channel, planes, strict=True):
                by_file[str(plane.header.filename)].append((plane, out))
        for file, slices in by_file.items():
            frames = decode(open_dataset(Path(file), pixels=True))
            for plane, out in slices:
                out[:] = _rescaled(frames[plane.frame], plane)
        finite(values)
        if _is_inverted(self.planes[0][0].header):
            values = values.max() + values.min() - values
        return values.T


def _without_copies(files: Sequence[Path]) -> Iterator[Dataset]:
    """An image that was exported twice counts once."""
    seen: dict[str, Path] = {}
    for file in files:
        header = open_dataset(file)
        earlier = seen.setdefault(str(header.get("SOPInstanceUID")), file)
        if earlier == file or not filecmp.cmp(earlier, file, shallow=False):
            yield header


def _require_grey_slices(header: Dataset) -> None:
    if not str(header.get("PhotometricInterpretation", "MONO")).startswith("MONO"):
        raise MedprivError("it holds colour images, such as screenshots, not intensities")
    if "MOSAIC" in (header.get("ImageType") or []):
        raise MedprivError("it is a mosaic, with many slices in an image. Convert it with dcm2niix")


def _is_inverted(header: Dataset) -> bool:
    return bool(header.get("PhotometricInterpretation") == "MONOCHROME1")


def _require_alike(planes: Sequence[Plane]) -> None:
    steps = np.array([plane.affine[:3, :2] for plane in planes])
    sizes = np.linalg.norm(steps, axis=1, keepdims=True)
    if np.ptp(steps / sizes, axis=0).max() > 0.002:
        raise MedprivError(
            "its slices have mixed orientations, as a localiser's do. Keep only one stack"
        )
    shapes = {(plane.header.Rows, plane.header.Columns) for plane in planes}
    if len(shapes) > 1 or not np.allclose(sizes, sizes[0], rtol=0.001):
        raise MedprivError("its slices differ in size or pixel spacing. Keep only one stack")
    if len({str(plane.header.get("FrameOfReferenceUID")) for plane in planes}) > 1:
        raise MedprivError("its slices lie in different frames of reference. Keep only one stack")


def _by_position(planes: Sequence[Plane]) -> list[list[Plane]]:
    heights = np.array([plane.affine[:3, 3] for plane in planes]) @ planes[0].affine[:3, 2]
    order = np.argsort(heights, kind="stable")
    starts = np.flatnonzero(np.diff(heights[order]) > SAME_POSITION_MM) + 1
    return [[planes[index] for index in group] for group in np.split(order, starts)]


def _channels(positions: list[list[Plane]]) -> list[list[Plane]]:
    if all(len(planes) == 1 for planes in positions):
        return [[planes[0] for planes in positions]]
    volumes = [{_volume(plane): plane for plane in planes} for planes in positions]
    if any(len(volume) < len(planes) for volume, planes in zip(volumes, positions, strict=True)):
        raise MedprivError(
            "it has repeated slice positions, as when two acquisitions, or magnitude and phase, "
            "share a series. Keep one image for each position"
        )
    if any(volume.keys() != volumes[0].keys() for volume in volumes):
        raise MedprivError(
            "it has repeated slice positions, and a slice is missing from one of its time points "
            "or echoes. Export the whole series again"
        )
    return [[volume[key] for volume in volumes] for key in sorted(volumes[0])]


def _volume(plane: Plane) -> tuple[float, ...]:
    return tuple(float(plane.value(group, keyword, 0)) for group, keyword in _VOLUME_TAGS)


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


def _rescaled(stored: Array, plane: Plane) -> Array:
    if plane.header.get("ModalityLUTSequence"):
        return apply_modality_lut(stored, plane.header)
    group = "PixelValueTransformationSequence"
    slope = float(plane.value(group, "RescaleSlope", 1)) or 1.0
    return stored * slope + float(plane.value(group, "RescaleIntercept", 0))
