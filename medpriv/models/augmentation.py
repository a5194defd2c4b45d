"""MONAI's random variations, applied to one training patch."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from monai import transforms

from medpriv.models.settings import AugmentSpec
from medpriv.volumes.preparing import BACKGROUND


def augment(
    image: torch.Tensor, mask: torch.Tensor, spec: AugmentSpec, rng: np.random.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Vary a (channels, x, y[, z]) patch. ``rng`` alone decides how, so patients share nothing."""
    steps = _steps(spec, tuple(image.shape[1:])).set_random_state(int(rng.integers(2**32)))
    # MONAI pads with zero and multiplies brightness, so air must be zero.
    varied = steps({"image": image - BACKGROUND, "label": mask})
    image, mask = (varied[key].as_subclass(torch.Tensor) for key in ("image", "label"))
    return image + BACKGROUND, mask


@cache
def _steps(spec: AugmentSpec, shape: tuple[int, ...]) -> transforms.Compose:
    chance, axes = spec.chance, len(shape)
    steps: list[Any] = []
    if spec.rotate or spec.scale or spec.shift:
        moved = transforms.RandAffined(
            ("image", "label"),
            spatial_size=shape,
            prob=chance,
            rotate_range=[math.radians(spec.rotate)] * (1 if axes == 2 else 3),
            scale_range=[spec.scale] * axes,
            translate_range=[spec.shift * length for length in shape],
            mode=("bilinear", "nearest"),
            padding_mode="zeros",
            cache_grid=True,
        )
        steps.append(moved)
    if reach := spec.bias_field:
        steps.append(transforms.RandBiasFieldd("image", coeff_range=(-reach, reach), prob=chance))
    if spec.blur:
        widths = spec.blur / 4, spec.blur
        steps.append(transforms.RandGaussianSmoothd("image", widths, widths, widths, prob=chance))
    if spec.gamma:
        exponents = 1 / (1 + spec.gamma), 1 + spec.gamma
        steps.append(transforms.RandAdjustContrastd("image", chance, exponents, retain_stats=True))
    if spec.noise:
        steps.append(transforms.RandGaussianNoised("image", chance, std=spec.noise))
    return transforms.Compose(steps)
