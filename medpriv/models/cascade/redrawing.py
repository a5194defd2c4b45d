"""From a finder's scores to a cascade's outline. It reads one scan and the model, nothing else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from medpriv.models.cascade import descriptions, linear
from medpriv.models.cascade.layers import CORRECTING_COMPONENTS, Parts
from medpriv.models.cascade.linear import Description
from medpriv.models.cascade.separable import blurred, resampled
from medpriv.models.cascade.windows import Finding, Window, findings, windows_of
from medpriv.models.outlines import lesion_maps
from medpriv.models.settings import OutlineSpec, WindowSpec
from medpriv.models.snapping import snap_to_scan
from medpriv.volumes.preparing import one_hot
from medpriv.volumes.scans import Task


@dataclass(frozen=True)
class View:
    """What is seen through one window. Each is a stack of (x, y, z) maps."""

    window: Window
    image: torch.Tensor
    tokens: torch.Tensor
    #: The finder's snapped outline, and its scores as shares of their peak.
    guide: torch.Tensor
    heights: torch.Tensor


@dataclass(frozen=True)
class Found:
    """A prepared scan, and what the finder made of it."""

    image: torch.Tensor
    spacing: tuple[float, ...]
    scores: torch.Tensor
    labels: torch.Tensor
    pieces: list[Finding]


def find(
    image: torch.Tensor,
    spacing: tuple[float, ...],
    scores: torch.Tensor,
    outline: OutlineSpec,
    task: Task,
    *,
    single: bool,
) -> Found:
    maps = lesion_maps(scores, outline, task, single=single)
    labels = torch.from_numpy(snap_to_scan(maps, image, spacing, task))
    return Found(image, spacing, scores, labels, findings(maps, scores))


def look(
    found: Found, spec: WindowSpec, task: Task, tokens_of: Callable[[torch.Tensor], torch.Tensor]
) -> list[View]:
    """A scan in which nothing was found has no view."""
    views = []
    for window in windows_of(found.pieces, found.image, found.spacing, spec):
        image = descriptions.standardised(window.cut(found.image))
        tokens = tokens_of(image[..., spec.shown(image.shape[3])].movedim(3, 1))
        guide = resampled(one_hot(found.labels[window.box], task), window.shape)
        scores = window.cut(found.scores)
        heights = scores / scores.amax((1, 2, 3), keepdim=True).clamp(min=1e-3)
        views.append(View(window, image, tokens.permute(3, 1, 2, 0), guide, heights))
    return views


def for_outline(view: View, is_flat: bool) -> Description:
    image, guide, tokens = view.image.float(), view.guide.float(), view.tokens.float()
    fine = [
        torch.ones_like(image[:1]),
        2 * blurred(guide, 0.6, is_flat) - 1,
        (4 * view.heights.float() - 2).clamp(min=-2),
        descriptions.guided(guide, image, tokens, is_flat),
        descriptions.neighbourhoods(image, is_flat),
    ]
    return torch.cat(fine), torch.cat([tokens, descriptions.positions(tokens.shape[1:], is_flat)])


def for_correction(view: View, parts: Parts, is_flat: bool, task: Task) -> Description:
    assert parts.student
    image, tokens = view.image.float(), view.tokens.float()
    outlined = linear.log_odds(parts.outline, for_outline(view, is_flat))
    taught, features = studied(parts.student, image, is_flat)
    guide = linear.probabilities((outlined + taught) / 2, task)
    odds = (torch.cat([outlined, taught]) / 4).clamp(-3, 3)
    fine = [torch.ones_like(image[:1]), odds, descriptions.guided(guide, image, tokens, is_flat)]
    return torch.cat(fine), features, tokens[:CORRECTING_COMPONENTS]


@torch.no_grad()
def studied(
    student: Callable[[torch.Tensor], Sequence[torch.Tensor]], image: torch.Tensor, is_flat: bool
) -> list[torch.Tensor]:
    """Apply a student to each slice of a window, or to all of it."""
    outputs = student(image.movedim(3, 0) if is_flat else image[None])
    return [own.movedim(0, 3) if is_flat else own[0] for own in outputs]


def described(view: View, parts: Parts, is_flat: bool, task: Task) -> Description:
    """Return what the last head is told."""
    if parts.correction is None:
        return for_outline(view, is_flat)
    return for_correction(view, parts, is_flat, task)


def drawn(view: View, parts: Parts, is_flat: bool, task: Task) -> torch.Tensor:
    """Return the last head's class probabilities in a window."""
    weights = parts.outline if parts.correction is None else parts.correction
    return linear.probabilities(
        linear.log_odds(weights, described(view, parts, is_flat, task)), task
    )


def redraw(
    labels: torch.Tensor, views: Sequence[View], parts: Parts, is_flat: bool, task: Task
) -> torch.Tensor:
    """Return a whole scan's probabilities. Outside the windows, the finder's ``labels`` stand."""
    whole = one_hot(labels, task)
    for view in views:
        whole[:, *view.window.box] = 0
    for view in views:
        inside = whole[:, *view.window.box]
        own = resampled(drawn(view, parts, is_flat, task), view.window.size)
        inside.copy_(own.where(own.sum(0) > inside.sum(0), inside))
    return whole
