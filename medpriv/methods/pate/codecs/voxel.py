"""The baseline: no compression."""

import math

import torch

from medpriv.methods.pate.codecs.base import Codec


class VoxelCodec(Codec):
    """Dividing by √voxels fits the unit ball, unless overlapping regions fill most of a scan."""

    def size(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape)

    def encode(self, probabilities: torch.Tensor) -> torch.Tensor:
        return probabilities.flatten() / math.sqrt(probabilities[0].numel())

    def decode(self, code: torch.Tensor, shape: tuple[int, ...], noise: float) -> torch.Tensor:
        return (code.reshape(shape) * math.sqrt(math.prod(shape[1:]))).clamp(0, 1)
