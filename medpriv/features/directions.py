"""How far to trust a noisy direction among whitened tokens."""

import math

import torch
from scipy import stats

# Patients' votes agree only in part: their mean is about this long along the painted direction.
_EXPECTED_AGREEMENT = 0.3
# How often noise alone may pass for a signal. With no prior, less is at stake.
_BY_CHANCE, _WITHOUT_PRIOR = 0.005, 0.025
_PLAINLY = 0.001


def kept_share(means: torch.Tensor, prior: torch.Tensor, noise: float) -> torch.Tensor:
    """Return how much to keep of each class's mean direction, at right angles to its ``prior``.

    This is James-Stein shrinkage, for a class whose vote stands out at all. A prior may be zero.
    """
    classes, size = means.shape
    chance = _BY_CHANCE if prior.any() else _WITHOUT_PRIOR
    along = (means * prior).sum(1, keepdim=True)
    beside = (means.square().sum(1, keepdim=True) - along**2).clamp(min=1e-12)
    is_signal = along > noise * stats.norm.isf(chance)
    is_signal |= beside > noise**2 * stats.chi2.isf(chance, size)
    # The squared length of noise alone, plus its standard deviation.
    by_chance = noise**2 * (size - 1 + math.sqrt(2 * size))
    # The classes share a length of 1, which limits how much of a long vote can be signal.
    most = 1 / (1 + classes * size * noise**2)
    return (1 - by_chance / beside).clamp(0, most) * is_signal


def towards_prior(means: torch.Tensor, prior: torch.Tensor, noise: float) -> torch.Tensor:
    """Keep only as much of each class's mean vote, beside the prior, as stands out from noise."""
    along = (means * prior).sum(1, keepdim=True)
    # Noise must not turn the prior round. Under light noise, this floor is negligible.
    least = min(_EXPECTED_AGREEMENT / math.sqrt(len(means)), 4 * noise)
    beside = kept_share(means, prior, noise) * (means - along * prior)
    return along.clamp(min=least) * prior + beside


def stands_out(means: torch.Tensor, noise: float) -> torch.Tensor:
    """Tell for each class whether its mean vote is plainly longer than noise."""
    return means.square().sum(1) > noise**2 * stats.chi2.isf(_PLAINLY, means.shape[1])


def absent_classes(means: torch.Tensor, noise: float) -> torch.Tensor:
    """Tell which classes got no votes, where votes like another class's would have shown.

    Under heavier noise no class is called absent, since a real one may be hidden in it.
    """
    size, is_voted = means.shape[1], stands_out(means, noise)
    signal = means.square().sum(1) - size * noise**2
    at_most = signal + 2 * noise**2 * math.sqrt(2 * size)
    return is_voted.any() & ~is_voted & (at_most < signal.max() / 2)
