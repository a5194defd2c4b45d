"""A fixed codec: the mask, blurred on a coarse grid and scaled to unit length."""

import math
from typing import ClassVar, Literal

import numpy as np
import torch
from scipy import ndimage

from medpriv._spec import Count, Positive, Share, Spec
from medpriv.volumes.geometry import Array, resize

# A vote fainter than this stays faint instead of being scaled up, so empty scans get empty labels.
_FAINTEST_NORM = 0.5
# Blurred noise over some thousand cells seldom passes this many standard deviations.
_SIGNIFICANT = 4.0
_LESSER_LESION = 0.6


class LowPassCodec(Spec):
    kind: Literal["lowpass"]
    grid: tuple[Count, Count, Count] = (32, 32, 20)
    #: The Gaussian's standard deviation in cells, when decoding. Encoding uses half of it.
    blur: Positive = 1.2
    #: A lesion is cut out at this share of the highest vote.
    level: Share = 0.35
    nonnegative: ClassVar[bool] = True

    def size(self, shape: tuple[int, ...]) -> int:
        return shape[0] * math.prod(self.grid)

    def encode(self, probabilities: torch.Tensor) -> torch.Tensor:
        # Squaring spends the code's length on what the teacher is sure of.
        coarse = _blur(resize(probabilities.square(), self.grid).numpy(), self.blur / 2)
        rows = torch.from_numpy(coarse).flatten(1)
        norms = rows.norm(dim=1, keepdim=True).clamp(min=_FAINTEST_NORM)
        return (rows / norms).flatten() / math.sqrt(len(rows))

    def decode(self, code: torch.Tensor, shape: tuple[int, ...], noise: float) -> torch.Tensor:
        coarse = _blur(code.reshape(shape[0], *self.grid).numpy(), self.blur)
        impulse = np.zeros((1, 15, 15, 15))
        impulse[0, 7, 7, 7] = 1
        floor = _SIGNIFICANT * noise * float(np.linalg.norm(_blur(impulse, self.blur)))
        heights = resize(torch.from_numpy(coarse), shape[1:]).numpy()
        lesions = np.stack([self._lesions(height, floor) for height in heights])
        winners = np.arange(shape[0]).reshape(-1, 1, 1, 1) == lesions.argmax(0)
        return torch.from_numpy(winners & (lesions > 0)).float()

    def _lesions(self, height: Array, floor: float) -> Array:
        """Keep the heights inside blobs that stand clear of the noise and near the highest."""
        peak = height.max()
        blobs, _ = ndimage.label(height > self.level * peak)
        kept = np.unique(blobs[height > max(floor, _LESSER_LESION * peak)])
        return np.asarray(height * np.isin(blobs, kept[kept > 0]))


def _blur(coarse: Array, width: float) -> Array:
    return np.asarray(ndimage.gaussian_filter(coarse, width, mode="constant", axes=(1, 2, 3)))
