"""Noticing a scan whose air is not evenly dark.

``preparing.normalise`` takes the darkest values for air, and those above the mean for tissue. Where
that is untrue, the network sees contrasts that it was never trained on. Stored models depend on
that normalisation, so such a scan gets a warning and is not repaired.
"""

import math
from collections.abc import Sequence
from itertools import chain

import numpy as np
from scipy import ndimage

from medpriv.volumes.formats import Source
from medpriv.volumes.geometry import Array

# Brightness is measured here from 0, the darkest values, to 1, typical tissue.
_DARK = 0.2
_FLAT = 0.03
_SIDE = 96  # Longer axes are thinned out to about this many voxels.
_SHORTEST_SIDE = 12


def air_warnings(values: Array, paths: Sequence[Source]) -> list[str]:
    """Return a warning for each channel of (x, y, z, channels) whose air misleads the model."""
    files = paths if len(paths) == values.shape[3] else [paths[0]] * values.shape[3]
    return [
        f"{file}: the air in channel {index + 1} is not evenly dark: {cause}. The model may miss "
        "much of what it should outline. Use the scanner's magnitude image, in which air is dark."
        for index, file in enumerate(files)
        if (cause := _cause(values[..., index]))
    ]


def _cause(channel: Array) -> str | None:
    steps = tuple(slice(None, None, math.ceil(length / _SIDE)) for length in channel.shape)
    sample = channel[steps].astype(np.float64)
    if sum(length >= _SHORTEST_SIDE for length in sample.shape) < 2 or not np.ptp(sample):
        return None
    scaled = _scaled(sample)
    corners, middle = _corners_and_middle(scaled)
    low, level, high = np.percentile(corners, [25, 50, 75])
    if level > _DARK and high - low < _FLAT:
        return "it is brighter than some tissue, as after masked z-scoring or in a PSIR image"
    # A crop without air is as rough at its corners as in its middle.
    if level > _DARK and _roughness(corners) > max(_DARK, 2 * _roughness(middle)):
        return "it is bright noise, as in an MP2RAGE image or a computed map"
    # Tissue fills a small cube, or a wider patch of one slice, and so outlasts a minimum filter.
    patch = np.where(np.arange(3) == np.argmin(channel.shape), 1, 5)
    solid = (ndimage.minimum_filter(scaled, size).max() for size in (3, patch))
    levels = chain([np.percentile(middle, 90)], solid)
    if all(np.mean(corners > 3 * level) > 0.002 for level in levels):
        return "single voxels are far brighter than any tissue, as after an overflow"
    if _is_padded(scaled, negative=bool(np.percentile(sample, 0.5) < 0)):
        return "part of the image is filled with a value far below the air's"
    return None


def _scaled(sample: Array) -> Array:
    darkest = np.percentile(sample, 0.5)
    span = np.median(sample[sample > sample.mean()]) - darkest
    return np.asarray((sample - darkest) / (span if span > 0 else np.ptp(sample)))


def _corners_and_middle(scaled: Array) -> tuple[Array, Array]:
    """Return stacks of boxes: eight from the corners, and one from the middle."""
    sides = [min(length, max(2, length // 8)) for length in scaled.shape]
    flips = ((), (0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2))
    corners = [np.flip(scaled, axes)[tuple(map(slice, sides))] for axes in flips]
    middle = scaled[tuple(slice(length // 3, length - length // 3) for length in scaled.shape)]
    return np.stack(corners), middle[None]


def _roughness(boxes: Array) -> float:
    """Return the usual step between neighbours, along the axis on which it is smallest."""
    axes = [axis for axis in (1, 2, 3) if boxes.shape[axis] > 1]
    return min(float(np.median(np.abs(np.diff(boxes, axis=axis)))) for axis in axes)


def _is_padded(scaled: Array, *, negative: bool) -> bool:
    rest = scaled[scaled > 0.01]
    if not rest.size or not np.ptp(rest) or (start := np.percentile(rest, 5)) < _DARK:
        return False
    # A stripped brain also stands clear of its background, but has no second, real air in it.
    has_own_air = np.mean(_scaled(rest[rest >= start]) < _DARK / 2) > 0.3
    return bool(has_own_air or (negative and start > 0.8))
