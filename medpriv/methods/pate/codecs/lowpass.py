"""A fixed codec: the mask, blurred on a coarse grid and scaled to unit length."""

import math
from dataclasses import dataclass

import torch

from medpriv.methods.pate.codecs.base import Codec, join_classes, split_classes, unit_rows
from medpriv.methods.pate.codecs.blobs import blur, coarse_vote, cut_blobs
from medpriv.methods.pate.codecs.settings import LowPassSettings


@dataclass(frozen=True)
class LowPassCodec(Codec):
    """Needs no fitting. Decoding blurs again, and cuts out the bumps above the noise."""

    settings: LowPassSettings

    def size(self, shape: tuple[int, ...]) -> int:
        return shape[0] * math.prod(self.settings.grid)

    def encode(self, probabilities: torch.Tensor) -> torch.Tensor:
        coarse = blur(coarse_vote(probabilities, self.settings.grid), self.settings.blur / 2)
        return join_classes(unit_rows(coarse.flatten(1)))

    def decode(self, code: torch.Tensor, shape: tuple[int, ...], noise: float) -> torch.Tensor:
        grid, width = self.settings.grid, self.settings.blur
        rows, noise = split_classes(code, shape[0], noise)
        impulse = torch.zeros(grid)
        impulse[tuple(length // 2 for length in grid)] = noise
        remaining = float(blur(impulse, width).norm())
        return cut_blobs(blur(rows.view(-1, *grid), width), shape, self.settings.level, remaining)
