"""Moving a lesion's outline onto the edges in its scan.

A decoded vote or a model says roughly where a lesion is. The scan then shows how that lesion
differs from its surroundings, and so where it ends. No other scan is read.
"""

import numpy as np
import torch
from scipy import ndimage

from medpriv.volumes.geometry import Array
from medpriv.volumes.preparing import BACKGROUND, nearest_labels
from medpriv.volumes.scans import Task

_SMOOTHING_MM = 1.75
_REACH = 0.2  # The outline may move out to where the decoded map has this value.
_MAP_WEIGHT, _MOST_EVIDENCE = 4.2, 3.0
_ROUNDS, _FEWEST_VOXELS = 2, 8


def strongest_lesion(maps: torch.Tensor) -> torch.Tensor:
    """Keep only the region around the highest vote, which false ones may well outgrow."""
    best = maps.amax(0).numpy()
    cores, count = ndimage.label(best > 0.5)
    if count < 2:
        return maps
    rivals = (cores > 0) & (cores != cores.flat[best.argmax()])
    return maps * torch.from_numpy(~rivals)


def snap_to_scan(
    maps: torch.Tensor, image: torch.Tensor, spacing: tuple[float, ...], task: Task
) -> Array:
    """Return labels for decoded (classes, x, y, z) maps. Each lesion is fitted on its own.

    A region that lies inside another is told apart from the rest of that one.
    """
    widths, scores = _SMOOTHING_MM / np.array(spacing), np.zeros(maps.shape, np.float32)
    for at in task.outermost_first:
        within = None if (parent := task.parents[at]) is None else scores[parent] > 0
        _score_lesions(scores[at], maps[at].numpy(), image.numpy(), widths, within)
    if task.regions:
        return nearest_labels(torch.from_numpy(scores > 0).float(), task).numpy()
    best = scores.argmax(0) + 1 if len(scores) > 1 else np.uint8(1)
    return np.asarray(best * scores.any(0), np.uint8)


def _score_lesions(
    scores: Array, heights: Array, image: Array, widths: Array, within: Array | None
) -> None:
    """Make ``scores`` positive inside one class's lesions."""
    if within is not None:
        heights = heights * within
    regions, count = ndimage.label(heights > _REACH)
    sure = np.bincount(regions[heights > 0.5], minlength=count + 1)
    for region, tight in enumerate(ndimage.find_objects(regions), 1):
        if not sure[region]:
            continue
        box = tuple(slice(max(0, part.start - 3), part.stop + 3) for part in tight)
        height = heights[box] * (regions[box] == region)
        score = _MAP_WEIGHT * (height - 0.5)
        if sure[region] >= _FEWEST_VOXELS:
            around = True if within is None else within[box]
            score = _refine(image[(slice(None), *box)], height, widths, around)
        scores[box] = np.maximum(scores[box], score)


def _refine(image: Array, height: Array, widths: Array, within: Array | bool) -> Array:
    """Alternate between a linear discriminant of lesion and surroundings, and the outline."""
    voxels = np.moveaxis(ndimage.gaussian_filter(image, (0, *widths)), 0, -1)
    tissue = (voxels.max(-1) > BACKGROUND + 1) & within
    score = prior = _MAP_WEIGHT * (height - 0.5)
    for _ in range(_ROUNDS):
        inside = score > 0
        outside = tissue & ~ndimage.binary_dilation(inside)
        if min(inside.sum(), outside.sum()) < _FEWEST_VOXELS:
            break
        lesion = np.average(voxels[inside], 0, weights=height[inside] ** 2)
        around = np.median(voxels[outside], 0)
        spread = (np.cov(voxels[inside].T) + np.cov(voxels[outside].T)) / 2
        direction = np.linalg.solve(spread + 0.05 * np.eye(len(lesion)), lesion - around)
        evidence = (voxels - (lesion + around) / 2) @ direction
        evidence = evidence.clip(-_MOST_EVIDENCE, _MOST_EVIDENCE)
        score = np.where(height > 0, prior + ndimage.gaussian_filter(evidence, 1.2 * widths), -1)
        pieces, _ = ndimage.label(score > 0)
        score[~np.isin(pieces, np.unique(pieces[height > 0.6 * height.max()]))] = -1
    return np.asarray(score)
