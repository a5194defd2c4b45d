"""From a scan's values to the tensors that networks see. Only its own statistics are used."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from torch.nn import functional

from medpriv.volumes.geometry import Array, Grid
from medpriv.volumes.scans import IGNORED, Task, working_shape


def resize(channels: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Resample (channels, x, y, z) over the same extent: average to shrink, else interpolate."""
    smaller = [min(old, new) for old, new in zip(channels.shape[1:], shape, strict=True)]
    if smaller != list(channels.shape[1:]):
        turned = channels.transpose(1, 3)[None]  # Scans lie in memory with x last.
        turned = functional.interpolate(turned, smaller[::-1], mode="area")
        channels = turned[0].transpose(1, 3).contiguous()
    if smaller != list(shape):
        channels = functional.interpolate(channels[None], list(shape), mode="trilinear")[0]
    return channels


#: The normalised value of air, which also pads small scans. Typical tissue is 0.
BACKGROUND = -3.0
BRIGHTEST = 6.0
_VOXELS_FOR_STATISTICS = 2**21


def prepare_image(values: Array, grid: Grid, task: Task) -> torch.Tensor:
    """Return normalised (channels, right, anterior, superior) values at the task's spacing."""
    ras = grid.to_ras(values)
    channels = np.empty(ras.shape, np.float32, order="F")  # The files' order copies fastest.
    for index in range(ras.shape[3]):
        normalise(ras[..., index], out=channels[..., index])
    return resize(torch.from_numpy(channels).permute(3, 0, 1, 2), working_shape(grid, task.spacing))


def prepare_mask(labels: Array, grid: Grid, task: Task) -> torch.Tensor:
    mask = torch.from_numpy(grid.to_ras(labels).copy("K"))
    if mask.shape == (shape := working_shape(grid, task.spacing)):
        return mask
    resized = to_labels(resize(one_hot(mask, task), shape), task)
    if task.ignore is not None:
        resized[resize((mask == IGNORED)[None].float(), shape)[0] > 0.5] = IGNORED
    return resized


def restore_mask(probabilities: torch.Tensor, grid: Grid, task: Task) -> Array:
    """Turn working-grid class probabilities into labels on the scan's own grid."""
    return grid.from_ras(to_labels(resize(probabilities, grid.ras_shape), task).numpy())


def normalise(channel: Array, out: Array | None = None) -> Array:
    """Map air to ``BACKGROUND`` and the median tissue to 0; a bright lesion moves neither."""
    sample = channel[::2, ::2, ::2] if channel.size > _VOXELS_FOR_STATISTICS else channel
    sample = sample.ravel("K")
    tissue = sample[sample > sample.mean(dtype=np.float64)]
    if not tissue.size:
        return np.asarray(np.add(0 * channel, BACKGROUND, out=out, dtype=np.float32))
    middle = np.median(tissue)
    span = middle - np.percentile(sample, 0.5)
    scaled = np.subtract(channel, middle, out=out)
    scaled *= -BACKGROUND / (span if span > 0 else np.ptp(sample))
    return np.asarray(scaled.clip(BACKGROUND, BRIGHTEST, out=scaled))


def one_hot(labels: torch.Tensor, task: Task, dim: int = 0) -> torch.Tensor:
    """Return one float channel per class, without one for the background."""
    masks = [reduce(torch.logical_or, (labels == label for label in own)) for own in task.members]
    return torch.stack(masks, dim).float()


def to_labels(probabilities: torch.Tensor, task: Task) -> torch.Tensor:
    """Pick the likeliest label; the background has whatever probability the classes leave."""
    if task.regions:
        return nearest_labels(probabilities, task)
    if len(probabilities) == 1:
        return (probabilities[0] > 0.5).to(torch.uint8)
    best, index = probabilities.max(0)
    return ((index + 1) * (best > 1 - probabilities.sum(0))).to(torch.uint8)


def nearest_labels(maps: torch.Tensor, task: Task) -> torch.Tensor:
    """Pick the label whose classes best match those above one half. So regions always nest."""
    best, labels = torch.zeros_like(maps[0]), torch.zeros_like(maps[0], dtype=torch.uint8)
    for label in range(1, len(task.label_map)):
        inside = [at for at, own in enumerate(task.members) if label in own]
        score = maps[inside].sum(0) - len(inside) / 2
        labels[score > best] = label
        best = best.maximum(score)
    return labels
