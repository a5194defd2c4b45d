"""Masks to fit a codec on, and imitations of how teachers get them wrong."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from medpriv.methods.pate.codecs.blobs import blur

_RADII = (0.04, 0.17)  # As shares of the scan's width.
_EMPTY_SHARE, _SECOND_LESION_SHARE = 0.08, 0.15


@dataclass(frozen=True)
class Shapes:
    """Draws single-class masks on a coarse grid: from ``examples``, or else generated."""

    grid: tuple[int, ...]
    examples: torch.Tensor | None = None

    def masks(self, count: int, rng: torch.Generator) -> torch.Tensor:
        if self.examples is None:
            second = self._blobs(count, rng) * _chance(_SECOND_LESION_SHARE, count, rng)
            masks = torch.maximum(self._blobs(count, rng), second)
        else:
            chosen = self.examples[torch.randint(len(self.examples), (count,), generator=rng)]
            masks = torch.stack([_shifted(mask, rng) for mask in chosen])
        return masks * ~_chance(_EMPTY_SHARE, count, rng)

    def votes(self, masks: torch.Tensor, teachers: int, rng: torch.Generator) -> torch.Tensor:
        """Return (masks, teachers, ...) squared probabilities.

        Teachers agree on a lesion's bright parts and miss others, now and then miss it all, and
        see lesions that are not there, often in the same places.
        """
        count, each = len(masks), (len(masks), teachers, 1, 1, 1)
        plain = 0.5 * self._field(count, 8, rng) + 2 * blur(masks, 2.0) - 0.5
        strictness = torch.rand(each, generator=rng) * 2.2 - 1.0
        found = blur(masks, 0.5)[:, None] * torch.sigmoid(3 * (plain[:, None] - strictness))
        found = found * (torch.rand(each, generator=rng) > 0.1)
        decoys = 0.6 * self._field(count, 7, rng) + 0.7 * self._field(count, 20, rng)
        own = self._field(count * teachers, 10, rng).view(count, teachers, *self.grid)
        common = torch.rand(count, 1, 1, 1, 1, generator=rng)
        caution = 1.2 + common + torch.rand(each, generator=rng)
        false = ((decoys * self._head())[:, None] + 0.4 * own - caution).clamp(0, 0.8)
        return torch.maximum(found, false)

    def _blobs(self, count: int, rng: torch.Generator) -> torch.Tensor:
        low, high = torch.tensor(_RADII).log()
        radii = torch.exp(low + (high - low) * torch.rand(count, 1, generator=rng))
        radii = radii * torch.exp(0.2 * torch.randn(count, 3, generator=rng))
        # Cells are taken to be cubes, so a lesion is a larger share of a shorter axis.
        radii = radii * max(self.grid) / torch.tensor(self.grid)
        centres = 0.18 + 0.64 * torch.rand(count, 3, generator=rng)
        depth = 1 - self._distance(centres, radii) + 0.25 * self._field(count, 12, rng)
        # Cells on the edge are partly filled.
        return (0.5 + depth * radii[:, 0].view(-1, 1, 1, 1) * self.grid[0]).clamp(0, 1)

    def _head(self) -> torch.Tensor:
        return self._distance(torch.full((1, 3), 0.5), torch.tensor([[0.4, 0.45, 0.7]])) < 1

    def _distance(self, centres: torch.Tensor, radii: torch.Tensor) -> torch.Tensor:
        x, y, z = (
            (((torch.arange(length) + 0.5) / length - centres[:, [axis]]) / radii[:, [axis]]) ** 2
            for axis, length in enumerate(self.grid)
        )
        return (x[:, :, None, None] + y[:, None, :, None] + z[:, None, None, :]).sqrt()

    def _field(self, count: int, cells: int, rng: torch.Generator) -> torch.Tensor:
        """Return smooth noise of about unit variance."""
        coarse = [max(2, round(cells * length / max(self.grid))) for length in self.grid]
        noise = torch.randn(count, 1, *coarse, generator=rng)
        return 1.7 * functional.interpolate(noise, self.grid, mode="trilinear")[:, 0]


def _chance(share: float, count: int, rng: torch.Generator) -> torch.Tensor:
    return torch.rand(count, 1, 1, 1, generator=rng) < share


def _shifted(mask: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    """Move and mirror a real mask, as a few examples would otherwise be learned by heart."""
    reach = [length // 8 for length in mask.shape]
    moves: Sequence[int] = [int(torch.randint(-r, r + 1, (), generator=rng)) for r in reach]
    moved = mask.roll(moves, (0, 1, 2))
    return moved.flip(0) if torch.rand((), generator=rng) < 0.5 else moved
