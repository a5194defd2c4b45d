"""A few numbers on how a prepared scan looks. They need no network, and take any voxel size."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from medpriv.volumes.geometry import Array
from medpriv.volumes.preparing import BACKGROUND

_SLICES, _PIXEL_MM, _SIDES = 8, 2.5, (12, 160)
#: The parts of a layout. Each has a step that another kind of scan takes, and no scanner does.
LAYOUT = {"grain": 0.4, "size": 0.9, "air around it": 0.5, "air within it": 0.3, "symmetry": 0.6}
CONTRASTS = 9


@dataclass(frozen=True)
class Appearance:
    """What a scan's fullest slices look like."""

    #: In the steps of ``LAYOUT``.
    layout: Array
    #: How little edges stand out from flat tissue. Motion raises it.
    haze: float
    #: For each channel, ``CONTRASTS`` numbers on how it differs from the others.
    contrasts: Array
    #: The tissue's length along each axis in mm, and whether an edge of the scan cuts through it.
    lengths: Array
    is_cut: Array

    @classmethod
    def of(cls, image: torch.Tensor, spacing: tuple[float, ...]) -> Self:
        areas = cross_sections(_tissue(image.numpy()))
        lengths = np.multiply([np.sum(own > own.max() / 10) for own in areas], spacing)
        is_cut = np.array([own[[0, -1]].max() > own.max() / 2 for own in areas])
        sharp = image[..., fullest(areas[2])].movedim(3, 1).float()
        shape = np.clip(np.multiply(sharp.shape[2:], spacing[:2]) / _PIXEL_MM, *_SIDES).round()
        slices = functional.interpolate(
            sharp, [int(side) for side in shape], mode="bilinear", antialias=True
        ).numpy()
        tissue, grey = _tissue(slices), slices.mean(0)
        # One channel's air may be bright, so the body is found anew, in the channels' median.
        middle = np.median(slices, 0)
        air, typical = np.quantile(middle, 0.05), np.median(middle[middle >= middle.mean() - 1e-3])
        body = middle >= air + (typical - air) / 3
        rims = body[:, 0], body[:, -1], body[..., 0], body[..., -1]
        layout = [
            _smoothness(sharp.mean(0).numpy()),
            np.log(body.mean() * np.prod(np.multiply(sharp.shape[2:], spacing[:2]))) / 2,
            np.mean([rim.mean() for rim in rims]),
            _hollowness(body),
            _lopsidedness(middle, body),
        ]
        flat, steep = np.quantile(np.hypot(*np.gradient(grey, axis=(1, 2)))[tissue], [0.25, 0.95])
        haze = float(np.log(flat / (steep + 1e-6) + 0.01))
        steps = np.divide(layout, [*LAYOUT.values()])
        return cls(steps, haze, _contrasts(slices, tissue), lengths, is_cut)


def cross_sections(mask: Array) -> list[Array]:
    """Count a mask's voxels in each slice, along each axis."""
    return [mask.sum(tuple({0, 1, 2} - {axis})) for axis in range(3)]


def fullest(areas: Array) -> list[int]:
    """Choose a few slices, evenly among those with at least half of the most tissue."""
    full = np.flatnonzero(areas >= areas.max() / 2)
    return [int(at) for at in np.unique(full[np.linspace(0, len(full) - 1, _SLICES).astype(int)])]


def _tissue(channels: Array) -> Array:
    """In a blank scan everything counts, so that every statistic exists."""
    tissue: Array = channels.max(0) > BACKGROUND + 1
    return tissue if tissue.any() else ~tissue


def _smoothness(grey: Array) -> float:
    """Return the correlation of neighbouring voxels, which is 0 in noise."""
    steps = sum(np.square(np.diff(grey, axis=axis)).sum() for axis in (1, 2))
    return float(1 - steps / (4 * grey.size * grey.var() + 1e-6))


def _hollowness(body: Array) -> float:
    """Measure wide dark places, such as lungs, that have some of the body on all four sides."""
    within = np.ones_like(body)
    for axis in (1, 2):
        before = body.cumsum(axis)
        within &= (before > 0) & (before - body < body.sum(axis, keepdims=True))
    return float(np.sqrt(np.mean(ndimage.gaussian_filter(1.0 * body, (0, 3, 3))[within] < 0.3)))


def _lopsidedness(grey: Array, tissue: Array) -> float:
    """Compare left with right, about the middle of the tissue."""
    coarse, width = ndimage.gaussian_filter(grey, (0, 3, 3)), grey.shape[1]
    twice = round(2 * np.average(np.arange(width), weights=tissue.sum((0, 2))))
    both = coarse[:, max(0, twice - width + 1) : twice + 1]
    return float(np.abs(both - both[:, ::-1]).mean() / (coarse.std() + 1e-6))


def _contrasts(slices: Array, tissue: Array) -> Array:
    """What all channels share is taken off, since that depends on the scanner."""
    deep = ndimage.gaussian_filter(tissue.astype(float), (0, 3, 3)) > 0.9
    deep = deep if deep.any() else tissue
    texture = np.abs(np.gradient(slices, axis=2))[:, deep].mean(1)
    numbers = np.vstack(
        [
            np.quantile(slices[:, tissue], [0.1, 0.25, 0.75, 0.9, 0.99], axis=1),
            np.quantile(slices[:, deep], [0.05, 0.5, 0.95], axis=1),
            np.log(texture + 1e-3),
        ]
    ).T
    return np.asarray(numbers - numbers.mean(0))
