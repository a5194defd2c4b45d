"""Whether a noisy vote says more than the model that a study starts from.

A long code is mostly noise, so its length tells nothing. A label's *fit* is how far the code
reaches along that label's own code. Noise adds just one standard deviation to it.
"""

import math
from dataclasses import dataclass

import torch
from torch.nn import functional

from medpriv.methods.pate.codecs.base import Codec

# In standard deviations. Noise alone seldom passes the first, and passes the second now and then.
_CLEAR, _LIKELY = 2.0, 1.0
# Teachers err and codes are coarse, so even a true mask fits only about this share as well as a
# vote's label. On a single scan it may be a third.
_USUAL_SHARE, _LEAST_SHARE = 0.85, 0.33
# Teachers that have learned nothing mark every voxel. A mask of the whole scan then fits this well.
_FLAT_SHARE = 0.95
_REDRAWS, _SEED = 24, 7919
_SHAKE = 0.6  # The noise that each redraw adds, as a share of the vote's own.


@dataclass(frozen=True)
class Verdict:
    """Whose label each (scan, class) gets. With neither, it stays empty."""

    from_vote: torch.Tensor
    from_start: torch.Tensor
    #: Whether the model has anything to learn from these labels.
    teaches: bool


def label_fit(codec: Codec, code: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    """Return each class's fit for (classes, x, y, z) masks that were drawn without the code."""
    return (code.view(len(masks), -1) * _directions(codec, masks)).sum(1)


def vote_fit(
    codec: Codec, code: torch.Tensor, shape: tuple[int, ...], noise: float
) -> torch.Tensor:
    """Return each class's fit for the label that is decoded from the code itself.

    That label follows the noise, and so fits too well. Decoding under a little more noise shows by
    how much (Stein's lemma), and this is taken off. Noise alone then has a fit of 0 on average.
    """
    shape = (shape[0], *getattr(codec.settings, "grid", shape[1:]))

    def decoded(rows: torch.Tensor) -> torch.Tensor:
        return _directions(codec, (codec.decode(rows.flatten(), shape, noise) > 0.5).float())

    rows, generator = code.view(shape[0], -1), torch.Generator().manual_seed(_SEED)
    mean, mean_shake, followed = (torch.zeros_like(rows) for _ in range(3))
    for _ in range(_REDRAWS):
        shake = torch.randn(rows.shape, generator=generator)
        directions = decoded(rows + _SHAKE * noise * shake)
        mean += directions / _REDRAWS
        mean_shake += shake / _REDRAWS
        followed += shake * directions
    covariance = (followed - _REDRAWS * mean * mean_shake) / (_REDRAWS - 1)
    fit = (rows * mean - noise / _SHAKE * covariance).sum(1)
    # More noise can bring out a lesion that the label itself lacks.
    fit = fit.minimum((rows * decoded(rows)).sum(1))
    flat = label_fit(codec, code, torch.ones(shape))
    return fit.where(flat < _FLAT_SHARE * fit, fit.clamp(max=0))


def weigh(votes: torch.Tensor, starts: torch.Tensor, noise: float, *, trained: bool) -> Verdict:
    """Choose between the votes' labels and the start's by their (scans, classes) fits.

    A start that was ``trained`` on real masks has finer outlines than a code can show, so it stands
    until the votes contradict it. Any other start gains from all votes that are not noise.
    """
    unclamped, starts = starts, starts.clamp(min=0)
    votes = votes.clamp(max=1)  # No mean code is longer, so the rest is noise.
    pooled_noise = noise * math.sqrt(len(votes))
    moves = votes.sum(0) > _CLEAR * pooled_noise
    # Teachers drew nothing of such a class, although votes like another class's would have shown.
    best = torch.maximum(votes.sum(0), unclamped.sum(0))
    absent = (best <= _CLEAR * pooled_noise) & (best + _CLEAR * pooled_noise < best.max() / 2)
    absent &= moves.any() & (not trained)
    if trained:
        moves &= (_USUAL_SHARE * votes - starts).sum(0) > _LIKELY * pooled_noise
    better = votes > (_USUAL_SHARE * starts).clamp(min=_LIKELY * noise)
    missed = _LEAST_SHARE * votes - starts > _CLEAR * noise
    from_vote = missed | (moves & better)
    from_start = ~from_vote & ~absent & (~moves | (starts > _LIKELY * noise))
    return Verdict(from_vote, from_start, bool(moves.any()))


def _directions(codec: Codec, masks: torch.Tensor) -> torch.Tensor:
    return functional.normalize(codec.encode(masks).view(len(masks), -1), dim=1)
