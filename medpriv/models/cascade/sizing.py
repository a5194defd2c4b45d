"""How a cascade fits itself to a task, from public numbers and the public scans."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage

from medpriv.models.settings import MOST_FLAT_WINDOW, MOST_WINDOW_VOXELS, WINDOW_STEP, WindowSpec
from medpriv.volumes.geometry import Array

_MARGIN = 1.6  # Of a window, over the extent that three findings in four stay within.
_NEARLY_WHOLE = 0.7
_THICK, _FEWEST_THIN_SLICES, _LEAST_FLAT_SIDE = 1.5, 12, 48
_CLEAR_MM = 8


def components_for(noise: float, classes: int, width: int) -> int:
    """Each of the finder's components adds noise. ``noise`` is on a mean, for the whole budget."""
    return min(max(16 * round(2 / noise / classes**0.3 / 16), 48), 512, width)


def window_for(spacings: Array, tissues_mm: Array, findings_mm: Array) -> WindowSpec:
    """Each argument has a row for each public scan, or for each in which something was found."""
    spacing, whole = np.median(spacings, 0), np.median(tissues_mm, 0)
    size = _MARGIN * np.quantile(findings_mm, 0.75, 0)
    is_flat = (
        spacing[2] >= _THICK * spacing[:2].max() or whole[2] < _FEWEST_THIN_SLICES * spacing[2]
    )
    if is_flat:
        size[:2] = size[:2].max()
    is_whole = size > _NEARLY_WHOLE * whole
    steps = np.where(is_whole, whole, size) / spacing / WINDOW_STEP
    if is_flat:
        sides = np.clip(WINDOW_STEP * steps.round(), _LEAST_FLAT_SIDE, MOST_FLAT_WINDOW)
        sides[2] = MOST_FLAT_WINDOW[2]
    else:
        while math.prod(sides := WINDOW_STEP * steps.round().clip(2)) > 0.8 * MOST_WINDOW_VOXELS:
            steps *= 0.95
    size_mm = [
        None if spans else round(mm, 1) for spans, mm in zip(is_whole, size.tolist(), strict=True)
    ]
    return WindowSpec(size_mm=size_mm, shape=sides.astype(int).tolist(), is_flat=bool(is_flat))


def false_peaks(scores: torch.Tensor, labels: torch.Tensor, slice_mm: float) -> list[float]:
    """Return the highest score in each slab of slices that lies clear of the outline."""
    near = ndimage.maximum_filter1d(
        labels.amax((0, 1)).numpy(), 2 * math.ceil(_CLEAR_MM / slice_mm) + 1
    )
    slabs, count = ndimage.label(near == 0)
    return [float(scores[..., slabs == number].max()) for number in range(1, count + 1)]


def least_score(peaks: Sequence[float], false: Sequence[float], floor: float) -> float:
    """Return the score below which a scan is taken to hold nothing.

    Nearly all clear slabs should stay empty, but neither they nor ``floor`` may empty a usual scan.
    """
    least = 0.4 * np.median(peaks)
    if false:
        least = max(0.53 * np.median(peaks), np.quantile(false, 0.85))
        least = min(least, 0.75 * np.quantile(peaks, 0.25))
    return float(max(least, min(floor, 0.8 * np.quantile(peaks, 0.75))))
