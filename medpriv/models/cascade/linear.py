"""A linear head on maps of several resolutions, and the gradient that a patient gives it."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from medpriv.models.cascade.separable import resampled
from medpriv.models.inference import class_probabilities
from medpriv.volumes.preparing import one_hot
from medpriv.volumes.scans import IGNORED, Task

#: Stacks of (features, x, y, z) maps over one window. The first has the window's own shape.
Description = Sequence[torch.Tensor]
_CROSS_ENTROPY = 0.15
_FEWEST_VOXELS = 50  # Stands in for the size of a structure that is absent.


def log_odds(weights: torch.Tensor, description: Description) -> torch.Tensor:
    """Apply (classes, features) weights. Each class is scored against the background."""
    parts = weights.split([len(maps) for maps in description], 1)
    each = (
        torch.tensordot(own, maps.float(), 1) for own, maps in zip(parts, description, strict=True)
    )
    return torch.stack([resampled(own, description[0].shape[1:]) for own in each]).sum(0)


def probabilities(odds: torch.Tensor, task: Task) -> torch.Tensor:
    return class_probabilities(_logits(odds, task)[None], task)[0]


def loss(odds: torch.Tensor, labels: torch.Tensor, task: Task) -> torch.Tensor:
    """Dice, and a cross-entropy that counts against the structure's size, not the window's."""
    known, truth = labels != IGNORED, one_hot(labels, task)
    found = probabilities(odds, task) * known
    dice = (2 * (found * truth).sum((1, 2, 3)) + 1) / ((found + truth).sum((1, 2, 3)) + 1)
    if task.uses_sigmoid:
        surprise = functional.binary_cross_entropy_with_logits(
            odds, truth, known.float(), reduction="sum"
        )
    else:
        surprise = ((_logits(odds, task).logsumexp(0) - (odds * truth).sum(0)) * known).sum()
    return 1 - dice.mean() + _CROSS_ENTROPY * surprise / truth.sum().clamp(min=_FEWEST_VOXELS)


@torch.enable_grad()
def gradient(
    weights: torch.Tensor, description: Description, labels: torch.Tensor, task: Task
) -> torch.Tensor:
    weights = weights.detach().requires_grad_()
    return torch.autograd.grad(loss(log_odds(weights, description), labels, task), weights)[0]


def features_at(description: Description, voxels: torch.Tensor) -> torch.Tensor:
    """Return the (voxels, features) that the head sees at these flat indices of the window."""
    shape = description[0].shape[1:]
    places = (torch.stack(torch.unravel_index(voxels, shape), 1) + 0.5) / torch.tensor(shape)
    grid = (2 * places.flip(1) - 1)[None, None, None]
    sampled = (
        functional.grid_sample(maps[None].float(), grid, padding_mode="border", align_corners=False)
        for maps in description
    )
    return torch.cat([own[0, :, 0, 0] for own in sampled]).T


def _logits(odds: torch.Tensor, task: Task) -> torch.Tensor:
    return odds if task.uses_sigmoid else torch.cat([torch.zeros_like(odds[:1]), odds])
