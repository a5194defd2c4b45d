"""From a case's files to the arrays that networks see. Only the scan's own statistics are used."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from medpriv._errors import MedprivError
from medpriv._spec import Positive, Spec
from medpriv.volumes.geometry import Array, Grid, align, resize
from medpriv.volumes.nifti import MAX_VALUES, read_nifti

#: The normalised value of air, which also pads small scans. Typical tissue is 0.
BACKGROUND = -3.0
BRIGHTEST = 6.0

_Millimetres = Annotated[Positive, Field(ge=0.01)] | None
Spacing = tuple[_Millimetres, _Millimetres, _Millimetres]


class Task(Spec):
    """What goes into a model and what comes out. All of it is public."""

    channels: tuple[str, ...] = Field(min_length=1)
    #: The classes that masks number 1, 2 and so on. 0 is the background.
    classes: tuple[str, ...] = Field(min_length=1, max_length=254)
    #: Voxel size in mm along right, anterior and superior. ``None`` keeps the scan's own.
    spacing: Spacing = (None, None, None)


def read_image(paths: Sequence[Path], channels: int | None = None) -> tuple[Array, Grid]:
    """Return the raw (x, y, z, channels) values of one scan, on its first file's grid."""
    values, grid = read_nifti(paths[0])
    if len(paths) > 1:
        others = [_read_aligned(path, grid, pad=False) for path in paths[1:]]
        values = np.concatenate([values, *others], axis=3)
    if channels not in (None, values.shape[3]):
        raise MedprivError(
            f"{paths[0]}: the scan has {values.shape[3]} channel(s) where {channels} are expected. "
            "Channels go on the last axis, or in one file each."
        )
    if (values == values[0, 0, 0]).all():
        raise MedprivError(f"{paths[0]}: the image is blank; every voxel has the same value.")
    return values, grid


def read_mask(path: Path, grid: Grid, classes: int, *, pad: bool = True) -> Array:
    """Return uint8 labels on the image's grid. With ``pad``, the file may cover only a box."""
    values = _read_aligned(path, grid, pad=pad)
    if values.shape[3] > 1:
        raise MedprivError(f"{path}: the mask has several channels. Save it as one label map.")
    labels = np.rint(values[..., 0])
    if np.abs(values[..., 0] - labels).max() > 0.05 or labels.min() < 0:
        raise MedprivError(f"{path}: the mask holds fractional or negative values, not labels.")
    if classes == 1 and labels.max() == 255 and not labels[labels < 255].any():
        labels = labels / 255
    if labels.max() > classes:
        raise MedprivError(
            f"{path}: the mask holds label {labels.max():g}, but data.classes names only "
            f"{classes}. List one name for each label from 1 up."
        )
    return labels.astype(np.uint8)


def voxel_hash(values: Array, grid: Grid) -> str:
    """Recognise a volume under another name, number type or axis order."""
    return hashlib.sha256(np.ascontiguousarray(grid.to_ras(values)).data).hexdigest()


def prepare_image(values: Array, grid: Grid, task: Task) -> torch.Tensor:
    """Return normalised (channels, right, anterior, superior) values at the task's spacing."""
    channels = np.stack([normalise(channel) for channel in np.moveaxis(grid.to_ras(values), 3, 0)])
    return resize(torch.from_numpy(channels), working_shape(grid, task.spacing))


def prepare_mask(labels: Array, grid: Grid, task: Task) -> torch.Tensor:
    mask = torch.from_numpy(grid.to_ras(labels).copy())
    if mask.shape == (shape := working_shape(grid, task.spacing)):
        return mask
    return to_labels(resize(one_hot(mask, len(task.classes)), shape))


def restore_mask(probabilities: torch.Tensor, grid: Grid) -> Array:
    """Turn working-grid class probabilities into labels on the scan's own grid."""
    return grid.from_ras(to_labels(resize(probabilities, grid.ras_shape)).numpy())


def working_shape(grid: Grid, spacing: Spacing) -> tuple[int, ...]:
    shape = tuple(
        length if target is None else max(1, round(length * own / target))
        for length, own, target in zip(grid.ras_shape, grid.ras_spacing, spacing, strict=True)
    )
    if math.prod(shape) > MAX_VALUES:
        raise MedprivError(f"At spacing {spacing} mm, a scan would have {shape} voxels.")
    return shape


def normalise(channel: Array) -> Array:
    """Map air to ``BACKGROUND`` and the median tissue to 0; a bright lesion moves neither."""
    tissue = channel[channel > channel.mean(dtype=np.float64)]
    if not tissue.size:
        return np.full(channel.shape, BACKGROUND, np.float32)
    middle = np.median(tissue)
    span = middle - np.percentile(channel, 0.5)
    scaled = (channel - middle) * (-BACKGROUND / (span if span > 0 else np.ptp(channel)))
    return np.asarray(scaled.clip(BACKGROUND, BRIGHTEST), np.float32)


def one_hot(labels: torch.Tensor, classes: int, dim: int = 0) -> torch.Tensor:
    """Return one float channel per class, without one for the background."""
    return torch.stack([labels == label for label in range(1, classes + 1)], dim).float()


def to_labels(probabilities: torch.Tensor) -> torch.Tensor:
    """Pick the likeliest class; the background has whatever probability the classes leave."""
    best, index = probabilities.max(0)
    return ((index + 1) * (best > 1 - probabilities.sum(0))).to(torch.uint8)


def _read_aligned(path: Path, target: Grid, *, pad: bool) -> Array:
    values, grid = read_nifti(path)
    try:
        return align(values, grid, target, pad=pad)
    except MedprivError as error:
        raise MedprivError(f"{path}: {error}. Resample it onto the image's grid.") from error
