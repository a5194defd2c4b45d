"""The PCA codec: a mask's coordinates along the main directions of example masks.

With eigenvalues λ and noise σ per coordinate, keeping a direction costs σ² and dropping it costs
λ. So the best rank keeps those with λ > σ², for an expected squared error of Σ min(λ, σ²).
Shrinking each kept coordinate by λ / (λ + σ²) is free, and never worse.
"""

from dataclasses import dataclass

import torch

from medpriv.methods.pate.codecs.base import Codec, join_classes, split_classes, unit_rows
from medpriv.methods.pate.codecs.blobs import coarse_vote, cut_blobs
from medpriv.methods.pate.codecs.settings import PcaSettings
from medpriv.methods.pate.codecs.shapes import Shapes

_EXAMPLES, _BATCH = 3000, 250


def best_rank(eigenvalues: torch.Tensor, noise: float) -> int:
    return int((eigenvalues > noise**2).sum())


def predicted_error(eigenvalues: torch.Tensor, rank: int, noise: float) -> float:
    """Return the expected squared error of a mask of length 1."""
    kept = eigenvalues[:rank]
    return float((kept * noise**2 / (kept + noise**2)).sum() + eigenvalues[rank:].sum())


@dataclass(frozen=True)
class PcaCodec(Codec):
    """The directions are not centred, so that an empty mask's code is zero."""

    settings: PcaSettings

    @classmethod
    def fit(cls, settings: PcaSettings, shapes: Shapes, noise: float, seed: int) -> "PcaCodec":
        rng = torch.Generator().manual_seed(seed)
        batches = [shapes.masks(_BATCH, rng).flatten(1) for _ in range(_EXAMPLES // _BATCH)]
        return cls.from_rows(settings, unit_rows(torch.cat(batches)), noise)

    @classmethod
    def from_rows(cls, settings: PcaSettings, rows: torch.Tensor, noise: float) -> "PcaCodec":
        # The examples' Gram matrix has the same eigenvalues, and is the smaller one.
        values, vectors = torch.linalg.eigh((rows @ rows.T / len(rows)).double())
        eigenvalues = values.flip(0).clamp(min=0).float()
        usable = int((eigenvalues > 1e-7).sum())
        rank = max(1, min(settings.rank or best_rank(eigenvalues, noise), usable))
        basis = torch.nn.functional.normalize(vectors.flip(1)[:, :rank].T.float() @ rows, dim=1)
        return cls(settings, {"basis": basis, "eigenvalues": eigenvalues})

    @property
    def rank(self) -> int:
        return len(self.weights["basis"])

    def size(self, shape: tuple[int, ...]) -> int:
        return shape[0] * self.rank

    def encode(self, probabilities: torch.Tensor) -> torch.Tensor:
        rows = unit_rows(coarse_vote(probabilities, self.settings.grid).flatten(1))
        return join_classes(rows @ self.weights["basis"].T)

    def reconstruct(self, codes: torch.Tensor, noise: float) -> torch.Tensor:
        kept = self.weights["eigenvalues"][: self.rank]
        return codes * (kept / (kept + noise**2)) @ self.weights["basis"]

    def decode(self, code: torch.Tensor, shape: tuple[int, ...], noise: float) -> torch.Tensor:
        rows, noise = split_classes(code, shape[0], noise)
        coarse = self.reconstruct(rows, noise).view(-1, *self.settings.grid)
        # So few directions hold so few independent bumps that a test of height would drop lesions.
        return cut_blobs(coarse, shape, self.settings.level, 0.0)

    def describe(self, noise: float, classes: int) -> list[str]:
        eigenvalues, noise = self.weights["eigenvalues"], noise * classes**0.5
        error = predicted_error(eigenvalues, self.rank, noise)
        return [
            f"PCA keeps {self.rank} components a class; the best rank for this noise is "
            f"{best_rank(eigenvalues, noise)}. Predicted error: "
            f"{error / float(eigenvalues.sum()):.0%} of a mask's squared length."
        ]
