"""What a model drew on a scan, and what that tells without a reader's mask."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch

from medpriv.models.appearance import cross_sections, fullest
from medpriv.volumes.geometry import Array

_TOKENS = 256
_FAINT_PEAK = 2.5  # In standard deviations of normal tissue. Any scan has such a peak.
_RIVAL_LEVEL = 0.35  # Of the peak.
#: Each cause of doubt, with its weight. They were chosen on training patients of three cohorts.
UNSURE, FAINT, RIVALS = "unsure", "faint", "rivals"
_WEIGHTS = {UNSURE: 1.0, FAINT: 0.5, RIVALS: 0.25}


@dataclass(frozen=True)
class Drawing:
    """A scan's (classes, x, y, z) probabilities, with what a head saw on the way to them."""

    probabilities: torch.Tensor
    #: The head's scores, in the same shape.
    scores: torch.Tensor | None = None
    #: As ``some_tokens`` gives them.
    tokens: torch.Tensor | None = None

    @classmethod
    def mean_of(cls, drawings: Iterable[Self], shares: Sequence[float], seen_by: int = 0) -> Self:
        """Where members disagree, their mean is unsure. Only one's scores and tokens are kept."""
        total, scores, tokens = torch.zeros(()), None, None
        for at, (own, share) in enumerate(zip(drawings, shares, strict=True)):
            total = total + own.probabilities * share
            if at == seen_by:
                scores, tokens = own.scores, own.tokens
        return cls(total, scores, tokens)

    @cached_property
    def mask(self) -> Array:
        return np.asarray(self.probabilities.numpy().sum(0) > 0.5)

    @cached_property
    def doubts(self) -> dict[str, float]:
        """Each cause of doubt, between 0 and 1."""
        chances = self.probabilities.numpy()
        maybe = [own[own > 0.1] for own in chances]
        unsure = [np.mean(own < 0.9) for own in maybe if own.size]
        doubts = {UNSURE: float(np.mean(unsure)) if unsure else 1.0}
        if self.scores is not None:
            scores = self.scores.numpy()
            peaks = np.array([max(own.max(), 1e-3) for own in scores])
            warm = (scores > _RIVAL_LEVEL * peaks[:, None, None, None]).any(0)
            shared = 2 * (warm & self.mask).sum() / max(warm.sum() + self.mask.sum(), 1)
            doubts |= {FAINT: min(float(_FAINT_PEAK / peaks.mean()), 1), RIVALS: float(1 - shared)}
        return doubts

    @property
    def doubt(self) -> float:
        """An empty mask has the most, since it may have missed everything."""
        if not self.mask.any():
            return 1.0
        weights = [_WEIGHTS[cause] for cause in self.doubts]
        return float(np.average([*self.doubts.values()], weights=weights))

    @property
    def contacts(self) -> Array:
        """For each axis, the mask's two end slices as shares of its largest, the smaller first."""
        return np.sort([own[[0, -1]] / max(own.max(), 1) for own in cross_sections(self.mask)])


def some_tokens(tokens: torch.Tensor, tissue: torch.Tensor, channels: int) -> torch.Tensor:
    """Pick (channels, n, width) tissue tokens from a scan's unwhitened (slices, x, y, width) ones.

    Only the later half of the layers is kept, which depends less on the scanner.
    """
    tissue = tissue if tissue.any() else ~tissue
    shown = fullest(tissue.sum((1, 2)).numpy())
    rows = tokens[shown][tissue[shown]]
    return evenly(rows.unflatten(1, (channels, 2, -1))[:, :, 1].movedim(1, 0), _TOKENS).half()


def evenly(tokens: torch.Tensor, most: int) -> torch.Tensor:
    count = tokens.shape[1]
    return tokens[:, torch.linspace(0, count - 1, min(count, most)).round().long()]
