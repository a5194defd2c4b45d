"""The autoencoder codec, trained through the vote that it will meet.

One network serves every class. The encoder learns which parts of a flawed vote deserve the code's
limited length. The decoder learns what a lesion looks like under the planned noise.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset

from medpriv.methods.pate.codecs.base import Codec, join_classes, split_classes, unit_rows
from medpriv.methods.pate.codecs.blobs import blur, coarse_vote
from medpriv.methods.pate.codecs.settings import AutoencoderSettings
from medpriv.methods.pate.codecs.shapes import Shapes
from medpriv.models.module import adam_with_cosine
from medpriv.models.training import fit
from medpriv.volumes.preparing import resize

_ENCODER_BLURS = (0.6, 1.2)
_DECODER_BLURS = (0.4, 0.7, 1.1, 1.6)
_SOFTENING = 4  # Dice makes logits overconfident, and snapping needs slopes to move along.
_MASKS_A_STEP, _TEACHERS, _DRAWS = 8, 6, 2
_POOL = 96  # Batches of votes are costly to make, so they are met again under fresh noise.


class Autoencoder(nn.Module):
    """An encoder that weighs each cell of a vote, and a decoder that outlines lesions."""

    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.Linear(1 + 2 * len(_ENCODER_BLURS), 8), nn.SiLU(), nn.Linear(8, 1)
        )
        self.features = nn.Sequential(
            nn.Linear(4 * len(_DECODER_BLURS), 32), nn.SiLU(), nn.Linear(32, 16), nn.SiLU()
        )
        self.outline = nn.Sequential(
            nn.Conv3d(16, 16, 3, padding=1), nn.SiLU(), nn.Conv3d(16, 1, 1)
        )

    def encode(self, cells: torch.Tensor) -> torch.Tensor:
        """Map (votes, x, y, z) cells to nonnegative ones of length at most 1. Zero stays zero."""
        smooth = torch.stack([blur(cells, width) for width in _ENCODER_BLURS], -1)
        features = torch.cat([cells[..., None], smooth, smooth / (_peaks(smooth) + 1e-3)], -1)
        # A narrow gate keeps the code sensible on votes unlike those imitated in training.
        gated = cells * (2 + 4 * torch.sigmoid(3 * self.gate(features)[..., 0]))
        return unit_rows(gated.flatten(1)).view_as(cells)

    def decode(self, cells: torch.Tensor, noise: float) -> torch.Tensor:
        """Return logits on the full grid. Each cell is told how it compares with the highest."""
        smooth = torch.stack([blur(cells, width) for width in _DECODER_BLURS], -1)
        # The gains undo each blur's effect on noise, and so put the features on one scale.
        gains = [max(1, 2 * math.sqrt(math.pi) * width) ** 1.5 for width in _DECODER_BLURS]
        scores = smooth * smooth.new_tensor(gains) / (4 * math.hypot(noise, 0.04))
        peaks = _peaks(scores).clamp(min=0.1)
        below_peak = 4 * (scores - peaks).clamp(min=-1)
        features = torch.cat([scores, peaks.expand_as(scores), 2 * scores / peaks, below_peak], -1)
        # The offset is negative because most cells are empty.
        logits = 3 * self.outline(self.features(features).movedim(-1, 1)) - 4
        return functional.interpolate(logits, scale_factor=2, mode="trilinear")[:, 0]


@dataclass(frozen=True)
class AutoencoderCodec(Codec):
    """Applies one trained autoencoder to each class."""

    settings: AutoencoderSettings

    @classmethod
    def fit(
        cls, settings: AutoencoderSettings, shapes: Shapes, noise: float, seed: int, **options: Any
    ) -> "AutoencoderCodec":
        """``options`` go to the Lightning loop."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            module = _ThroughTheVote(noise, settings.steps)
            loader = DataLoader(_Votes(shapes, seed), batch_size=None)
            fit(module, loader, settings.steps, **options)
        weights = module.network.state_dict()
        return cls(settings, {name: value.cpu().contiguous() for name, value in weights.items()})

    @cached_property
    def network(self) -> Autoencoder:
        with torch.random.fork_rng(devices=[]):
            network = Autoencoder()
        network.load_state_dict(self.weights)
        return network.requires_grad_(False)

    def size(self, shape: tuple[int, ...]) -> int:
        return shape[0] * math.prod(self.settings.grid) // 8

    def encode(self, probabilities: torch.Tensor) -> torch.Tensor:
        cells = self.network.encode(_halve(coarse_vote(probabilities, self.settings.grid)))
        return join_classes(cells.flatten(1))

    def decode(self, code: torch.Tensor, shape: tuple[int, ...], noise: float) -> torch.Tensor:
        rows, noise = split_classes(code, shape[0], noise)
        cells = rows.view(-1, *(length // 2 for length in self.settings.grid))
        return resize((self.network.decode(cells, noise) / _SOFTENING).sigmoid(), shape[1:])


class _ThroughTheVote(LightningModule):
    """Flawed votes are encoded, averaged and noised; the decoder must find the true mask."""

    def __init__(self, noise: float, steps: int) -> None:
        super().__init__()
        self.network, self.noise, self.steps = Autoencoder(), noise, steps

    def training_step(self, batch: list[torch.Tensor], batch_index: int) -> torch.Tensor:
        masks, votes = batch
        codes = self.network.encode(votes.flatten(0, 1)).unflatten(0, votes.shape[:2]).mean(1)
        codes, masks = codes.repeat(_DRAWS, 1, 1, 1), masks.repeat(_DRAWS, 1, 1, 1)
        noisy = codes + self.noise * torch.randn(codes.shape).to(codes)
        logits = self.network.decode(noisy, self.noise)
        found, truth = logits.sigmoid().flatten(1), masks.flatten(1)
        dice = (2 * (found * truth).sum(1) + 1) / (found.sum(1) + truth.sum(1) + 1)
        return 1 - dice.mean() + 5 * functional.binary_cross_entropy_with_logits(logits, masks)

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        return adam_with_cosine(self, 0.01, self.steps)


class _Votes(IterableDataset[tuple[torch.Tensor, torch.Tensor]]):
    """Endless batches of masks, each with imitated votes."""

    def __init__(self, shapes: Shapes, seed: int) -> None:
        self.shapes, self.seed = shapes, seed

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        rng = torch.Generator().manual_seed(self.seed)
        batches = (self.shapes.masks(_MASKS_A_STEP, rng) for _ in range(_POOL))
        return cycle((masks, _halve(self.shapes.votes(masks, _TEACHERS, rng))) for masks in batches)


def _halve(votes: torch.Tensor) -> torch.Tensor:
    return functional.avg_pool3d(votes, 2)


def _peaks(features: torch.Tensor) -> torch.Tensor:
    return features.amax((1, 2, 3), keepdim=True)
