"""What the linear codecs share: coarse votes going in, and blobs coming out."""

import numpy as np
import torch
from scipy import ndimage

from medpriv.volumes.geometry import Array
from medpriv.volumes.preparing import resize

# Smoothed noise over some thousand cells seldom passes this many standard deviations.
_SIGNIFICANT = 4.0
_LESSER_LESION = 0.6
_OUTSKIRTS = 0.4


def coarse_vote(probabilities: torch.Tensor, grid: tuple[int, ...]) -> torch.Tensor:
    """Squaring spends the code's length on what the teacher is sure of."""
    return resize(probabilities.square(), grid)


def blur(volumes: torch.Tensor, width: float) -> torch.Tensor:
    """Blur the last three axes by a Gaussian whose standard deviation is ``width`` cells."""
    for axis in (-3, -2, -1):
        cells = torch.arange(volumes.shape[axis], device=volumes.device)
        kernel = torch.exp(-0.5 * ((cells[:, None] - cells) / width) ** 2)
        kernel = kernel.where(kernel > 1e-6, 0) / kernel.sum(1).max()
        volumes = (volumes.movedim(axis, -1) @ kernel).movedim(-1, axis)
    return volumes


def cut_blobs(
    coarse: torch.Tensor, shape: tuple[int, ...], level: float, noise: float
) -> torch.Tensor:
    """Turn each class's heights into a map that is one half at ``level`` times their peak.

    Only blobs that come near that peak, and stand clear of ``noise``, are kept.
    """
    heights = resize(coarse, shape[1:]).numpy()
    maps = [_cut(height, level, _SIGNIFICANT * noise) for height in heights]
    return torch.from_numpy(np.stack(maps)).float()


def _cut(height: Array, level: float, floor: float) -> Array:
    peak = float(height.max())
    if peak <= floor:
        return np.zeros_like(height)
    blobs, _ = ndimage.label(height > level * peak)
    kept = np.isin(blobs, np.unique(blobs[height > max(floor, max(level, _LESSER_LESION) * peak)]))
    slopes, _ = ndimage.label((height > _OUTSKIRTS * level * peak) & (kept | (blobs == 0)))
    near = np.isin(slopes, np.unique(slopes[kept]))
    return np.asarray(np.interp(height / peak, [0, level, 1], [0, 0.5, 1]) * near)
