"""Applying a network to a whole prepared scan."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import nn

from medpriv.support.convolutions import convolve
from medpriv.support.cores import map_on_cores, workers_on
from medpriv.volumes.geometry import Array
from medpriv.volumes.preparing import BACKGROUND
from medpriv.volumes.scans import Task

_VOXELS_PER_BATCH = 2**17  # More would overflow a CPU's cache.
OVERLAP = 0.25  # MONAI's default, with which stored models label.
AIR_LEVEL = BACKGROUND + 0.5  # A sixth of the way to typical tissue.


@torch.no_grad()
def predict(
    network: nn.Module,
    image: torch.Tensor,
    patch: tuple[int, ...],
    task: Task,
    overlap: float = OVERLAP,
) -> torch.Tensor:
    """Return (classes, x, y, z) probabilities, on the CPU, for a (channels, x, y, z) image."""
    device = next(network.eval().parameters()).device
    forward = _quickest(network)

    def predictor(windows: torch.Tensor) -> torch.Tensor:
        return class_probabilities(forward(windows), task)

    return slide(predictor, image, patch, device, overlap, workers_on(device))


def _quickest(network: nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
    """Replace instance norms by group norms with one channel a group, which are much quicker.

    A network that has to be copied for this also gets the quicker thin convolutions.
    """
    kinds = nn.InstanceNorm2d | nn.InstanceNorm3d
    if not any(isinstance(layer, kinds) for layer in network.modules()):
        return lambda windows: network(channels_last(windows))
    # The copy shares the weights.
    quick = copy.deepcopy(network, {id(weight): weight for weight in network.parameters()})
    for name, layer in list(quick.named_modules()):
        if isinstance(layer, kinds):
            norm = nn.GroupNorm(layer.num_features, layer.num_features, layer.eps, affine=False)
            norm.weight, norm.bias = layer.weight, layer.bias
            quick.set_submodule(name, norm)
        elif isinstance(layer, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d):
            vars(layer)["forward"] = partial(convolve, layer)
    return lambda windows: quick(windows.contiguous())


def slide(
    predictor: Callable[[torch.Tensor], torch.Tensor],
    image: torch.Tensor,
    patch: tuple[int, ...],
    device: torch.device | str = "cpu",
    overlap: float = OVERLAP,
    workers: int = 1,
) -> torch.Tensor:
    """Blend the probabilities that ``predictor`` gives for batches of overlapping windows."""
    from monai.inferers import sliding_window_inference  # Slow to import, and a head needs none.

    on_slices, box = len(patch) == 2, (slice(None), *tissue_box(image, (*patch, 1)[:3]))
    blend = partial(
        sliding_window_inference,
        roi_size=patch,
        sw_batch_size=windows_a_pass(patch),
        predictor=predictor,
        overlap=overlap,
        mode="gaussian",
        cval=BACKGROUND,
        sw_device=device,
        device="cpu",
    )
    items = image[box].permute(3, 0, 1, 2) if on_slices else image[box][None]
    parts: list[Any] = map_on_cores(blend, items.chunk(workers), workers)
    inside = torch.cat(parts)
    inside = inside.permute(1, 2, 3, 0) if on_slices else inside[0]
    probabilities = torch.zeros(len(inside), *image.shape[1:])
    probabilities[box] = inside
    return probabilities


def windows_a_pass(patch: tuple[int, ...]) -> int:
    return max(1, _VOXELS_PER_BATCH // math.prod(patch))


def tissue_box(image: torch.Tensor, least: tuple[int, ...]) -> Iterator[slice]:
    """Leave out the air around the head, but keep at least one window's length."""
    tissue: Array = reduce(np.logical_or, (channel > AIR_LEVEL for channel in image.numpy()))
    for axis, (length, window) in enumerate(zip(tissue.shape, least, strict=True)):
        used = np.flatnonzero(tissue.any(tuple({0, 1, 2} - {axis})))
        first, last = (used[0], used[-1]) if len(used) else (0, length - 1)
        size = min(length, max(window, last + 1 - first))
        start = min(max(0, (first + last + 1 - size) // 2), length - size)
        yield slice(start, start + size)


def largest_component(labels: Array) -> Array:
    """Keep the largest connected piece of foreground, whatever classes it holds."""
    drawn, kept = labels > 0, np.zeros_like(labels)
    for box in ndimage.find_objects(drawn.view(np.uint8)):
        pieces, _ = ndimage.label(drawn[box])
        kept[box] = labels[box] * (pieces == np.bincount(pieces.ravel())[1:].argmax() + 1)
    return kept


def class_probabilities(logits: torch.Tensor, task: Task) -> torch.Tensor:
    """Return a batch's probabilities without the background's channel."""
    return logits.sigmoid() if task.uses_sigmoid else logits.softmax(1)[:, 1:]


def channels_last(batch: torch.Tensor) -> torch.Tensor:
    """Use the memory layout in which convolutions are fastest."""
    layout = torch.channels_last if batch.ndim == 4 else torch.channels_last_3d
    return batch.contiguous(memory_format=layout)
