"""Applying a network to a whole prepared scan."""

import numpy as np
import torch
from monai.inferers import sliding_window_inference
from scipy import ndimage

from medpriv.segmentation.network import channels_last, class_probabilities
from medpriv.volumes.geometry import Array
from medpriv.volumes.scans import BACKGROUND

_VOXELS_PER_BATCH = 2**18


@torch.no_grad()
def predict(network: torch.nn.Module, image: torch.Tensor, patch: tuple[int, ...]) -> torch.Tensor:
    """Return (classes, x, y, z) probabilities, on the CPU, for a (channels, x, y, z) image."""
    on_slices = len(patch) == 2
    probabilities = sliding_window_inference(
        image.permute(3, 0, 1, 2) if on_slices else image[None],
        patch,
        sw_batch_size=max(1, _VOXELS_PER_BATCH // int(np.prod(patch))),
        predictor=lambda windows: class_probabilities(network(channels_last(windows))),
        mode="gaussian",
        cval=BACKGROUND,
        sw_device=next(network.eval().parameters()).device,
        device="cpu",
    )
    assert isinstance(probabilities, torch.Tensor)
    return probabilities.permute(1, 2, 3, 0) if on_slices else probabilities[0]


def largest_component(labels: Array) -> Array:
    """Keep the largest connected piece of foreground, whatever classes it holds."""
    pieces, count = ndimage.label(labels > 0)
    if count < 2:
        return labels
    return np.asarray(labels * (pieces == np.bincount(pieces.ravel())[1:].argmax() + 1))
