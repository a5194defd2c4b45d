"""From how unusual each voxel is to where the lesions are."""

import numpy as np
import torch
from scipy import ndimage

from medpriv.models.settings import OutlineSpec
from medpriv.volumes.scans import Task

_INNER_SHARE = 0.75  # Of the least score. A small inner region fills few tokens.


def lesion_maps(
    scores: torch.Tensor, spec: OutlineSpec, task: Task, *, single: bool
) -> torch.Tensor:
    """Map (classes, x, y, z) scores to values between 0 and 1 that pass one half in a lesion."""
    if not task.regions:
        return _rival_maps(scores, spec, single)
    maps = torch.zeros_like(scores)
    for at in task.outermost_first:
        if (parent := task.parents[at]) is None:
            maps[at] = _rival_maps(scores[at, None], spec, single)[0]
        elif (within := maps[parent] > 0.5).any():
            # The lesion around an inner region scores well too, so heights count from its edge.
            peak = scores[at][within].max()
            heights = (scores[at] / peak - spec.level) / (1 - spec.level) * (0.5 / spec.level)
            if peak > _INNER_SHARE * spec.least_score:
                maps[at] = heights.clamp(0, 1) * within
    return maps


def _rival_maps(scores: torch.Tensor, spec: OutlineSpec, single: bool) -> torch.Tensor:
    """Give each voxel to at most one class.

    A lesion is a region that stands above a share of its class's highest score. Its own peak must
    also pass an absolute floor, or every healthy scan would get one.
    """
    peaks = scores.amax((1, 2, 3), keepdim=True)
    relative = scores / peaks.clamp(min=1e-6) * (peaks >= spec.least_score)
    best, classes = relative.max(0)
    heights = (best * (0.5 / spec.level)).clamp(0, 1).numpy()
    own = scores.gather(0, classes[None])[0].numpy()
    regions, count = ndimage.label(heights > 0.5)
    tops = np.zeros(count + 1, np.float32)
    np.maximum.at(tops, regions[regions > 0], own[regions > 0])
    least = max(spec.least_score, tops.max() * (1 if single else spec.rival_share))
    heights[(regions > 0) & (tops < least)[regions]] = 0
    return torch.zeros_like(scores).scatter_(0, classes[None], torch.from_numpy(heights)[None])
