"""Steps on a cascade's linear head. Known windows shape them, so that few suffice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from medpriv.models.cascade import linear
from medpriv.models.cascade.linear import Description
from medpriv.models.settings import WindowSpec
from medpriv.volumes.scans import Task

#: How large a weight on each kind of map is expected to be.
_EXPECTED = {"guides": 1.5, "local": 1.0, "student": 0.6, "tokens": 0.3, "positions": 0.3}
_SAMPLED_VOXELS = 20_000
_LAST_RATE = 0.3  # Of the first.
# The noise on the mean of a whole stage at which a weight of 1 is damped by half.
_USUAL_NOISE = 0.022


@dataclass(frozen=True)
class Fitting:
    """Newton's method, with the curvature taken from public windows and damped by the noise."""

    public: Sequence[Description]
    sizes: dict[str, int]
    task: Task
    window: WindowSpec
    rounds: int
    #: How far the first step moves the log-odds of unsure voxels, if all the patients agree.
    rate: float
    #: On each number of the mean contribution, over all the rounds.
    noise: float

    def basis(self, weights: torch.Tensor) -> torch.Tensor:
        """Return each class's axes. A step along any moves its unsure voxels about equally."""
        # Along an axis on which the window does not follow the finder, a position says more.
        fixed = self.window.size_mm[: len(self.window.patch)].count(None)
        by_kind = _EXPECTED | {"positions": _EXPECTED["positions"] * (1 + fixed)}
        expected = torch.cat([torch.full((n,), by_kind[kind]) for kind, n in self.sizes.items()])
        curvature = torch.zeros(len(weights), len(expected), len(expected))
        for description in self.public:
            found = linear.probabilities(linear.log_odds(weights, description), self.task)
            voxels, shares = unsure_voxels(found, _SAMPLED_VOXELS // len(self.public))
            rows = linear.features_at(description, voxels) * expected
            curvature += (rows.T * shares[:, None]) @ rows / len(self.public)
        values, axes = torch.linalg.eigh(curvature.double())
        damping = 0.1 + (self.noise / _USUAL_NOISE) ** 2
        return (
            (expected[:, None] * axes / (values.clamp(min=0) + damping).sqrt()[:, None])
            .float()
            .contiguous()
        )

    def stepped(
        self, weights: torch.Tensor, basis: torch.Tensor, mean: torch.Tensor, step: int
    ) -> torch.Tensor:
        rate = (
            self.rate * (1 - (1 - _LAST_RATE) * step / (self.rounds - 1)) * math.sqrt(len(weights))
        )
        # Past the usual noise, damping alone would let the noise move the head as far as before.
        rate /= max(1.0, self.noise / (4 * _USUAL_NOISE))
        return weights - rate * (basis @ mean.view(len(weights), -1, 1))[..., 0]

    def on_masks(self, weights: torch.Tensor, masks: Sequence[torch.Tensor | None]) -> torch.Tensor:
        """Take the same steps with no noise, on the windows that have a mask."""
        pairs = [(a, b) for a, b in zip(self.public, masks, strict=True) if b is not None]
        for step in range(self.rounds if pairs else 0):
            basis = self.basis(weights)
            each = [
                (linear.gradient(weights, *pair, self.task)[:, None] @ basis).flatten()
                for pair in pairs
            ]
            weights = self.stepped(
                weights, basis, functional.normalize(torch.stack(each)).mean(0), step
            )
        return weights


def unsure_voxels(found: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw voxels where any class is in doubt. Return them, and each class's weights on them."""
    doubt = (found * (1 - found)).flatten(1).clamp(min=1e-6)
    total = doubt.sum(0).double().cumsum(0)
    voxels = torch.searchsorted(total, (torch.arange(count) + 0.5) / count * total[-1])
    return voxels, functional.normalize(doubt[:, voxels] / doubt[:, voxels].sum(0), 1)
