"""Errors in numbers and codes.

A case's styles scatter about their own mean with standard deviation ``spread``, which pulls a
style with little support towards the consensus. A report is its style plus the client's noise.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from medpriv.clustering.cases import Array, Beliefs, CompactCases, Reports

_CORRECTION_NOISE = 1e-4  # Of the spread or the least noise.
_PRIOR_REPORTS = 2.0


def compact_numbers(case: Reports) -> CompactCases:
    """Keep only the distances between reports, which need no more axes than there are reports."""
    values = _centred(case)[0]
    size = values.shape[1]
    if size > len(values):
        powers, axes = np.linalg.eigh(values @ values.T)
        values = axes * np.sqrt(powers.clip(min=0))
    return CompactCases(values, np.array(float(size)), case.present, np.array(case.corrector))


class _Posterior(NamedTuple):
    """The Gaussian belief about each case's styles, given its reports."""

    #: The weight of each report in each style's mean.
    mixing: Array
    variances: Array
    #: The variance of the styles about their own mean, summed over styles.
    scatter: Array
    log_determinant: Array


@dataclass(frozen=True)
class GaussianErrors:
    """Each client adds Gaussian noise of their own size to their style."""

    noise: Array
    #: ``None`` takes a generous guess from each case's own reports.
    spread: float | None
    #: Carry the labels' uncertainty, instead of taking their likeliest values.
    variational: bool
    least_noise: Array
    #: The centres of the weak priors that keep the noise and the spread above zero.
    usual_noise: float
    usual_spread: float

    @classmethod
    def start(cls, cases: CompactCases, least_noise: Array, *, variational: bool) -> Self:
        both = cases.present[:, :, None] & cases.present[:, None]
        both &= ~np.eye(len(least_noise) + 1, dtype=bool)
        squares = np.where(both, _squares(cases.values, cases.values), np.nan)
        squares = squares[both.any((1, 2))] / (2 * cases.weights[both.any((1, 2)), None, None])
        if not np.nansum(squares) > 0:
            return cls(np.maximum(1e-6, least_noise), 1e-6, variational, least_noise, 1e-6, 1e-6)
        total = float(np.sqrt(np.nanmean(squares)))
        nearest = max(float(np.sqrt(np.nanmedian(np.fmin.reduce(squares, 2)))), 1e-3 * total)
        noise = np.maximum(np.sqrt(total * nearest), least_noise)
        return cls(noise, total, variational, least_noise, nearest, nearest)

    def expect(self, cases: CompactCases, shares: Array) -> Beliefs:
        posterior = self._posterior(cases, shares)
        size, spread = cases.weights, self._spreads(cases)
        means = posterior.mixing @ cases.values
        squares = _squares(cases.values, means)
        apart = ((means - means.mean(1, keepdims=True)) ** 2).sum((1, 2))
        fits = self._log_density(squares, size, self._variances[:, None])
        evidence = (shares * fits).sum((1, 2)) - apart / (2 * spread**2)
        if self.variational:
            scale = 2 * (shares.shape[2] - 1) * np.log(spread)
            evidence -= size / 2 * (posterior.log_determinant + scale)
            doubt = (size[:, None] * posterior.variances)[:, None]
            squares, apart = squares + doubt, apart + size * posterior.scatter
            fits = fits - doubt / (2 * self._variances[:, None])
        return Beliefs(evidence, fits, (squares, apart))

    def refit(self, cases: CompactCases, shares: Array, beliefs: Beliefs, weights: Array) -> Self:
        squares, apart = beliefs.statistics
        sizes = weights * cases.weights
        errors = weights @ np.einsum("nkm,nkm->nk", shares, squares)[:, :-1]
        noise = _deviation(errors, sizes @ cases.present[:, :-1], self.usual_noise)
        spread = self.spread
        if self.variational:  # Fitted to point estimates, it would fall to zero.
            count = sizes.sum() * (shares.shape[2] - 1)
            spread = float(_deviation(weights @ apart, count, self.usual_spread))
        return replace(self, noise=np.maximum(noise, self.least_noise), spread=spread)

    def log_prior(self) -> float:
        spread = self.spread or self.usual_spread
        ratios = np.append(self.usual_noise / self.noise, self.usual_spread / spread)
        return float(_PRIOR_REPORTS * (np.log(ratios) - ratios**2 / 2).sum())

    def distances(self, cases: CompactCases) -> Array:
        return _squares(cases.values, cases.values)

    def foresee(self, cases: CompactCases, shares: Array, client: int) -> Array:
        posterior = self._posterior(cases, shares)
        squares = _squares(cases.values[:, [client]], posterior.mixing @ cases.values)
        variances = self._variances[client] + posterior.variances[:, None]
        return self._log_density(squares, cases.weights, variances)[:, 0]

    def labels(self, case: Reports, shares: Array) -> Array:
        values, centre = _centred(case)
        posterior = self._posterior(CompactCases.stack([compact_numbers(case)]), shares[None])
        means = posterior.mixing[0] @ values
        if self.variational and means.shape[1] == 1 and (apart := means.var() * len(means)):
            # Posterior means of single numbers lie closer together than the styles do.
            means = means.mean() + (means - means.mean()) * np.sqrt(1 + posterior.scatter / apart)
        return (means + centre).reshape(len(means), *case.shape)

    @property
    def _variances(self) -> Array:
        return np.append(self.noise, _CORRECTION_NOISE * self.usual_noise) ** 2

    def _log_density(self, squares: Array, size: Array, variances: Array) -> Array:
        return -(squares / variances + size[:, None, None] * np.log(variances)) / 2

    def _spreads(self, cases: CompactCases) -> Array:
        if self.spread is not None:
            return np.full(len(cases.values), self.spread)
        trust = cases.present / (self._variances + np.quantile(self.noise, 0.25) ** 2)
        trust /= trust.sum(1, keepdims=True)
        squares = np.einsum("nj,njk,nk->n", trust, self.distances(cases), trust)
        return np.sqrt(squares / cases.weights + self.usual_spread**2)

    def _posterior(self, cases: CompactCases, shares: Array) -> _Posterior:
        """The precision matrix is diagonal but for one outer product, so it inverts by hand."""
        pull = self._spreads(cases)[:, None] ** -2
        precisions = (shares / self._variances[:, None]).swapaxes(1, 2)
        diagonal = precisions.sum(2) + pull
        own = precisions / diagonal[..., None]
        support = own.sum((1, 2))[:, None]
        mixing = own + (pull / diagonal / support)[..., None] * own.sum(1, keepdims=True)
        variances = 1 / diagonal + pull / diagonal**2 / support
        loose = (1 / diagonal).sum(1)
        scatter = variances.sum(1) - (loose + (pull / support)[:, 0] * loose**2) / shares.shape[2]
        log_determinant = np.log(diagonal).sum(1) + np.log(support[:, 0] / shares.shape[2])
        return _Posterior(mixing, variances, scatter, log_determinant)


def _centred(case: Reports) -> tuple[Array, Array]:
    given = np.array([report.ravel() for report in case.reports if report is not None], float)
    values = np.zeros((len(case.reports), given.shape[1]))
    values[case.present] = given - (centre := np.median(given, axis=0))
    return values, centre


def _squares(first: Array, second: Array) -> Array:
    if first.shape[2] == 1:
        return (first - second.swapaxes(1, 2)) ** 2
    lengths = (first**2).sum(2)[:, :, None] + (second**2).sum(2)[:, None]
    return (lengths - 2 * first @ second.swapaxes(1, 2)).clip(min=0)


def _deviation(squares: Array, count: Array, usual: float) -> Array:
    return np.sqrt((squares + _PRIOR_REPORTS * usual**2) / (count + _PRIOR_REPORTS))
