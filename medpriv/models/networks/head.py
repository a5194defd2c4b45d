"""A linear head on a backbone's whitened tokens. ``channels[0]`` is the number of components."""

from typing import Any

import torch

from medpriv.models.outlines import lesion_maps
from medpriv.models.settings import NetworkSpec, OutlineSpec
from medpriv.volumes.scans import Task

# As logits, a token 3 standard deviations along a class's direction is as likely in it as not.
_GAIN, _BIAS = 1.5, -4.5


def build(spec: NetworkSpec, task: Task) -> torch.nn.Conv2d:
    head = torch.nn.Conv2d(spec.channels[0], task.outputs, 1)
    point(head, torch.zeros(len(task.classes), spec.channels[0]))
    return head


def describe(spec: NetworkSpec, task: Task) -> dict[str, Any]:
    return {}


def inputs(spec: NetworkSpec, task: Task) -> int:
    return spec.channels[0]


def predict(head: Any, tokens: torch.Tensor, patch: tuple[int, ...], task: Task) -> torch.Tensor:
    """Outline lesions among (components, x, y, slices) tokens, at their own coarse size."""
    scores = torch.einsum("ck,kxyz->cxyz", directions_of(head, task), tokens.float())
    return lesion_maps(scores, OutlineSpec(least_score=0), task, single=False)


@torch.no_grad()
def point(head: Any, directions: torch.Tensor) -> None:
    """Make the head score each class along its (classes, components) direction."""
    head.weight.zero_()[-len(directions) :, :, 0, 0] = _GAIN * _unit(directions)
    head.bias.zero_()[-len(directions) :] = _BIAS


def directions_of(head: Any, task: Task) -> torch.Tensor:
    """Return each class's unit direction, however the head was trained."""
    rows = head.weight.detach()[:, :, 0, 0].cpu()
    return _unit(rows if task.uses_sigmoid else rows[1:] - rows[0])


def _unit(rows: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(rows, dim=1)
