"""Fitting numbers from several starts, and choosing how many styles the cases support."""

import numpy as np
from scipy.special import logsumexp

from medpriv.clustering.ascent import PRIOR_CHOICES, Ascent, Fitted, distances_to_seeds
from medpriv.clustering.cases import Array, CompactCases
from medpriv.clustering.gaussian import GaussianErrors

_LEAST_GAIN = 0.03  # In mean log score per report.


def fit_styles(
    ascent: Ascent, errors: GaussianErrors, cases: CompactCases, styles: int, restarts: int
) -> Fitted:
    """Start from groups of clients who are usually close, and keep the best fit."""
    both = cases.present[:, :, None] & cases.present[:, None]
    distances = np.sqrt(errors.distances(cases)) * both
    distances = distances / (distances.mean((1, 2), keepdims=True) + 1e-300)
    usual = ((distances.sum(0) + 1) / (both.sum(0) + 1))[:-1, :-1]
    fits = []
    for _ in range(restarts if styles > 1 else 1):
        groups = _group_clients(usual, styles, ascent.rng)
        scatter = ascent.rng.dirichlet([3] * styles, len(usual))
        leanings = 0.8 * np.eye(styles)[groups] + 0.2 * scatter
        fits.append(ascent.fit(leanings, errors, cases))
    return max(fits, key=lambda fitted: fitted.objective[-1])


def best_supported(fits: list[Fitted], cases: CompactCases) -> Fitted:
    """Take a fit with more styles only if it clearly predicts held-out reports better."""
    best, scores = fits[0], _held_out_scores(fits[0], cases)
    for fitted in fits[1:]:
        gains = (new := _held_out_scores(fitted, cases)) - scores
        doubt = gains.std() / np.sqrt(len(gains)) if len(gains) else 0.0
        if len(gains) and gains.mean() > max(_LEAST_GAIN, 2 * doubt):
            best, scores = fitted, new
    return best


def _group_clients(distances: Array, styles: int, rng: np.random.Generator) -> Array:
    """Return the tightest of several groupings. A client who is far from everyone leads none."""
    others = distances + np.eye(len(distances)) * distances.max()
    beyond = (others - others.min(0)) * (1 - np.eye(len(distances)))
    tries = np.broadcast_to(beyond**2, (4, *distances.shape))
    to_seeds = distances_to_seeds(tries, np.ones(tries.shape[:2], bool), styles, rng)
    return to_seeds[np.sqrt(to_seeds.min(2)).sum(1).argmin()].argmin(1)


def _held_out_scores(fitted: Fitted, cases: CompactCases) -> Array:
    """Score each report from the case's other reports and the client's choices in other cases."""
    scores = []
    for client in range(len(fitted.preferences)):
        rows = np.flatnonzero(cases.present[:, client] & (cases.present.sum(1) > 1))
        if not len(rows):
            continue
        shares = fitted.shares[rows]
        choices = fitted.shares[:, client].sum(0) - shares[:, client] + PRIOR_CHOICES
        shares[:, client] = 0
        foreseen = fitted.errors.foresee(cases.take(rows), shares, client)
        scores.extend(logsumexp(foreseen, 1, b=choices / choices.sum(1, keepdims=True)))
    return np.array(scores)
