"""Resampling and blurring (channels, x, y, z) maps by one small matrix for each axis.

On a processor this is many times as fast as PyTorch's interpolation or SciPy's filters.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional


def resampled(maps: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Interpolate linearly over the same extent, smoothing first where an axis shrinks."""
    for axis in sorted(range(3), key=lambda at: shape[at] / maps.shape[at + 1]):
        if (length := maps.shape[axis + 1]) != shape[axis]:
            maps = _along(maps, axis, _resampling(length, shape[axis]))
    return maps


def blurred(maps: torch.Tensor, width: float, is_flat: bool) -> torch.Tensor:
    """Apply a Gaussian, within each slice if they are thick."""
    for axis in range(2 if is_flat else 3):
        maps = _along(maps, axis, _blurring(maps.shape[axis + 1], width))
    return maps


def _along(maps: torch.Tensor, axis: int, matrix: torch.Tensor) -> torch.Tensor:
    return (maps.movedim(axis + 1, 3) @ matrix).movedim(3, axis + 1)


@lru_cache(256)
def _resampling(old: int, new: int) -> torch.Tensor:
    each = torch.eye(old)[None, None]
    return functional.interpolate(each, (old, new), mode="bilinear", antialias=True)[0, 0]


@lru_cache(256)
def _blurring(length: int, width: float) -> torch.Tensor:
    each = np.eye(length, dtype=np.float32)
    return torch.from_numpy(ndimage.gaussian_filter1d(each, width, mode="nearest"))
