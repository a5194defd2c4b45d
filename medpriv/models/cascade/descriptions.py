"""What a head is told of a window: stacks of (x, y, z) maps, with values near 1 in size."""

import math

import torch
from torch.nn import functional

from medpriv.models.cascade.separable import blurred, resampled

#: How many maps describe each channel's neighbourhoods, each class's guide, and a position.
LOCAL, GUIDED, POSITIONS = 11, 4, 63
_MOST_EVIDENCE = 3.0


def standardised(image: torch.Tensor) -> torch.Tensor:
    deviation, mean = torch.std_mean(image, (1, 2, 3), keepdim=True, correction=0)
    return (image - mean) / deviation.clamp(min=1e-3)


def neighbourhoods(image: torch.Tensor, is_flat: bool) -> torch.Tensor:
    """Describe intensity, differences between four blurs, contrast and edges."""

    def edges(maps: torch.Tensor) -> torch.Tensor:
        slopes = torch.gradient(maps, dim=(1, 2) if is_flat else (1, 2, 3))
        return 4 * torch.stack(slopes).square().sum(0).sqrt()

    a, b, c, d = (blurred(image, width, is_flat) for width in (1, 2, 4, 8))
    contrast = (image - d) / (blurred((image - d).square(), 8, is_flat) + 0.05).sqrt()
    bands = 4 * (a - b), 4 * (b - c), 4 * (c - d)
    halves = (image - 1).clamp(min=0), image.clamp(max=0)
    return torch.cat([image, *bands, d, contrast, contrast.abs(), edges(a), edges(b), *halves])


def positions(shape: tuple[int, ...], is_flat: bool) -> torch.Tensor:
    """Return products of cosines up to the third order. Thick slices have none across them."""
    x, y, z = (
        torch.cos(torch.arange(4)[:, None] * (torch.arange(n) + 0.5) * math.pi / n) for n in shape
    )
    if is_flat:
        z[1:] = 0
    return 2 * torch.einsum("ax,by,cz->abcxyz", x, y, z).flatten(0, 2)[1:]


def guided(
    guide: torch.Tensor, image: torch.Tensor, tokens: torch.Tensor, is_flat: bool
) -> torch.Tensor:
    """Say how near each voxel is to each class's rough outline, and how like its inside it looks.

    This lets one head follow each lesion's own brightness and texture.
    """
    near, far = blurred(guide, 2, is_flat), blurred(guide, 5, is_flat)
    inside, around = guide * near**2, (1 - guide) * far * (1 - near)
    by_intensity = _likeness(blurred(image, 0.7, is_flat), inside, around, by_spread=True)
    _, x, y, z = tokens.shape
    pooled = (functional.adaptive_avg_pool3d(own, (x, y, z)) for own in (inside, around))
    by_tokens = resampled(_likeness(tokens.float(), *pooled, by_spread=False), guide.shape[1:])
    is_close = (8 * far).clamp(max=1)
    return torch.cat([4 * far, 2 * is_close, by_intensity * is_close, by_tokens])


def _likeness(
    maps: torch.Tensor, inside: torch.Tensor, around: torch.Tensor, *, by_spread: bool
) -> torch.Tensor:
    """Return, for each class, a linear discriminant between two weightings of the voxels."""
    values = maps.flatten(1)
    weights = functional.normalize(torch.stack([inside, around]).flatten(2), 1, 2)
    means = weights @ values.T
    direction = means[0] - means[1]
    if by_spread:
        direction = direction / (((weights @ values.square().T) - means**2).mean(0) + 0.05)
    else:
        direction = 2 * direction / (direction.square().sum(1, keepdim=True) + 1e-3)
    evidence = direction @ values - (direction * means.mean(0)).sum(1, keepdim=True)
    return evidence.clamp(-_MOST_EVIDENCE, _MOST_EVIDENCE).view_as(inside)
