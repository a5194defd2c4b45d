"""The baseline: no compression."""

import math
from typing import ClassVar, Literal

import torch

from medpriv._spec import Spec


class VoxelCodec(Spec):
    """Each voxel's class probabilities have length at most 1, so dividing by √voxels fits."""

    kind: Literal["voxel"]
    nonnegative: ClassVar[bool] = True

    def size(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape)

    def encode(self, probabilities: torch.Tensor) -> torch.Tensor:
        return probabilities.flatten() / math.sqrt(probabilities[0].numel())

    def decode(self, code: torch.Tensor, shape: tuple[int, ...], noise: float) -> torch.Tensor:
        return (code.reshape(shape) * math.sqrt(math.prod(shape[1:]))).clamp(0, 1)
