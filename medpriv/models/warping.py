"""Strong variations of a whole batch, which let a student learn from few scans."""

import math

import numpy as np
import torch
from torch.nn import functional

from medpriv.models.inference import channels_last
from medpriv.models.patches import Batch

# By the number of axes: the deviation of a turn in radians, and the largest log of a scale.
_TURN, _SCALE = {2: 0.7, 3: 0.14}, {2: 0.35, 3: 0.15}
_SHIFT, _WARP, _GAMMA, _BIAS, _NOISE = 0.1, 0.05, 0.3, 0.15, 0.15


def vary_strongly(batch: Batch, rng: np.random.Generator) -> Batch:
    """Turn, scale and warp each patch, and change its contrast. MONAI would take them singly."""
    images = batch["image"]
    (count, channels, *shape), axes = images.shape, images.ndim - 2

    def normal(*size: int) -> torch.Tensor:
        return torch.from_numpy(rng.standard_normal((count, *size), np.float32))

    def uniform(*size: int) -> torch.Tensor:
        return torch.from_numpy(2 * rng.random((count, *size), np.float32) - 1)

    def field(width: int, knots: int) -> torch.Tensor:
        mode = "bicubic" if axes == 2 else "trilinear"
        return functional.interpolate(normal(width, *[knots] * axes), shape, mode=mode)

    turn, sides = normal(axes, axes) * _TURN[axes] / math.sqrt(2), torch.tensor(shape[::-1])
    matrix = torch.linalg.matrix_exp(turn - turn.mT) * (uniform(1, 1) * _SCALE[axes]).exp()
    affine = torch.cat([matrix * sides / sides[:, None], uniform(axes, 1) * _SHIFT], 2)
    grid = functional.affine_grid(affine, list(images.shape), align_corners=False)
    grid += _WARP * field(axes, 4).movedim(1, -1)
    images = functional.grid_sample(images, grid, "bilinear", "border", align_corners=False)
    labels = functional.grid_sample(batch["label"], grid, "nearest", "border", align_corners=False)
    each = channels, *[1] * axes
    darkest = images.amin(tuple(range(2, 2 + axes)), keepdim=True)
    images = 4 * ((images - darkest) / 4) ** (_GAMMA * normal(*each)).exp() + darkest
    images *= 1 + _BIAS * field(channels, 3)
    images += _NOISE * uniform(*each).abs() * normal(channels, *shape)
    return {"image": channels_last(images), "label": labels}
