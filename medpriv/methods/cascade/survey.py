"""The first round: is the structure one piece, may it be absent, and which sequence shows it?"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from medpriv.rounds.halves import NoisySum
from medpriv.volumes.preparing import one_hot
from medpriv.volumes.scans import IGNORED, Task
from medpriv.volumes.store import PreparedScan

_LEAST_PIECE = 0.1  # Of the largest. Anything smaller is a fleck.
_RARE = 0.08  # A share of the scans.


def _weights(channels: int) -> tuple[float, float]:
    """Return the length of each of the two shares in an answer, and of the sequences' votes."""
    return (0.5, 0.5**0.5) if channels > 1 else (0.5**0.5, 0.0)


def answer(scans: Iterable[PreparedScan], task: Task) -> torch.Tensor:
    """Return the shares of scans with several pieces and with none, and votes for sequences."""
    counts, contrasts = [], torch.zeros(len(task.classes), len(task.channels))
    for image, mask, _ in scans:
        assert mask is not None
        known = mask != IGNORED
        pieces, count = ndimage.label(((mask > 0) & known).numpy(), np.ones((3, 3, 3)))
        sizes = np.sort(np.bincount(pieces[pieces > 0]))
        is_several = count > 1 and sizes[-2] >= _LEAST_PIECE * sizes[-1]
        counts.append([float(is_several), float(count == 0 and known.any())])
        if len(task.channels) > 1:
            contrasts += torch.stack([_contrast(image, own, known) for own in one_hot(mask, task)])
    votes = functional.one_hot(contrasts.argmax(1), len(task.channels)) * contrasts.any(1, True)
    (share, vote), shares = _weights(len(task.channels)), torch.tensor(counts).mean(0)
    return torch.cat(
        [share * (2 * shares - 1), vote * functional.normalize(votes.sum(0).float(), dim=0)]
    )


def _contrast(image: torch.Tensor, mask: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
    """Return how far each sequence sets a class apart from what lies around it."""
    shown = mask.amax((0, 1)) > 0
    image, inside = image[..., shown], mask[..., shown].numpy() > 0
    around = ndimage.maximum_filter(inside, (9, 9, 1)) & ~inside & known[..., shown].numpy()
    if min(inside.sum(), around.sum()) < 2:
        return torch.zeros(len(image))
    (spread, mean), (other_spread, other) = (
        torch.var_mean(image[:, torch.from_numpy(own)], 1) for own in (inside, around)
    )
    return (mean - other).abs() / (spread + other_spread + 1e-3).sqrt()


@dataclass(frozen=True)
class Survey:
    """What the patients' noisy answers show."""

    is_one_piece: bool
    is_sometimes_absent: bool
    #: All the sequences but those that are clearly little use.
    channels: list[int]

    @classmethod
    def of(cls, answers: NoisySum) -> Self:
        mean, noise = answers.mean[0], answers.noise_on_mean
        weight, _ = _weights(len(votes := mean[2:]))
        (several, absent), unsure = ((mean[:2] / weight + 1) / 2).tolist(), noise / (2 * weight)
        useful = votes + 1.5 * noise >= min(votes.max(), votes.max() / 2)
        return cls(
            several < _RARE + 1.5 * unsure, absent > 3 * unsure, useful.nonzero()[:, 0].tolist()
        )
