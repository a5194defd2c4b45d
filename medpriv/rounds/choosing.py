"""Letting the patients say whether a trained model is better than its start.

Each gives the difference between the two models' Dice on their own scans, cut off at ``CLAMP``.
"""

CLAMP = 0.15
# In units of the clamp. With this noise, a ruined model is five deviations below its start.
_WANTED_NOISE = 0.2
_LEAST_SHARE, _MOST_SHARE = 0.02, 0.25


def choice_share(noise_for_whole_budget: float) -> float:
    """Return the part of a budget that measures the mean difference well enough."""
    return round(
        min(max((noise_for_whole_budget / _WANTED_NOISE) ** 2, _LEAST_SHARE), _MOST_SHARE), 4
    )


def is_better(mean: float, noise: float) -> bool:
    """A clear measurement needs only a gain. An unclear one must also rule out a large loss."""
    return mean > 3 * max(0.0, noise - _WANTED_NOISE)
