"""Labelling with the mask models of formats 1 and 2. No such model is fitted any more.

Each voxel has a consensus class. Each style turns that into its own class by its ``habits``, and
a client turns their style's class into a report by their ``confusion``. With two classes, that
matrix's diagonal is the client's specificity and sensitivity. With one style, this is STAPLE.
Voxels on which the clients vote alike share a pattern, and are worked out once.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from medpriv.clustering.cases import Array, Beliefs, CompactCases, Reports

_CORRECTION_ERROR = 1e-30
_PATTERNS_AT_ONCE = 2**14
#: Neighbouring voxels err together, so a case counts as only this many independent ones.
INDEPENDENT_VOXELS = 70.0
_MOST_PATTERNS = 384


class _Posterior(NamedTuple):
    """The belief about each style's class, for each pattern of votes."""

    log_evidence: Array
    styles: Array


@dataclass(frozen=True)
class MaskErrors:
    """Errors as confusion matrices. Arrays run by case, client or style, class, and pattern."""

    #: By client, true class and reported class.
    confusion: Array
    #: By style, consensus class and the style's class.
    habits: Array
    prevalence: Array
    client_prior: Array

    @property
    def classes(self) -> int:
        return len(self.prevalence)

    def expect(self, cases: CompactCases, shares: Array) -> Beliefs:
        votes, weights = self._one_hot(cases.values), cases.weights[:, None, None]
        posterior = self._posterior(votes, shares)
        (count, clients, styles), classes = shares.shape, self.classes
        truth = (posterior.styles * weights).reshape(count, styles * classes, -1)
        seen = (votes @ truth.swapaxes(1, 2)).reshape(count, clients, classes, styles, classes)
        evidence = (posterior.log_evidence * cases.weights).sum(1)
        fits = np.einsum("nksmy,kys->nkm", seen, self._log_confusion)
        return Beliefs(evidence, fits, ())

    def distances(self, cases: CompactCases) -> Array:
        votes, weights = cases.values, cases.weights[:, None]
        rows = [((votes != votes[:, [k]]) * weights).sum(2) for k in range(votes.shape[1])]
        return np.stack(rows, 1) ** 2

    def labels(self, case: Reports, shares: Array) -> Array:
        votes, marked, pattern_of = find_patterns(case, self.classes)
        parts = np.array_split(votes[None], votes.shape[1] // _PATTERNS_AT_ONCE + 1, axis=2)
        beliefs = [self._posterior(self._one_hot(part), shares[None]).styles[0] for part in parts]
        chances, given = np.concatenate(beliefs, axis=2), votes[case.present]
        agreed = (given == given[0]).all(0)
        chances[..., agreed] = np.eye(self.classes)[:, given[0, agreed]]
        first = 1 if self.classes == 2 else 0
        labels = np.zeros((len(chances), self.classes - first, *marked.shape), np.float32)
        if not first:
            labels[:, 0] = 1
        by_voxel = labels.reshape(*labels.shape[:2], -1)
        by_voxel[..., np.flatnonzero(marked)] = chances[:, first:, pattern_of]
        return labels[:, 0] if first else labels

    @property
    def _log_confusion(self) -> Array:
        return np.log([*self.confusion, np.eye(self.classes) + _CORRECTION_ERROR])

    def _one_hot(self, votes: Array) -> Array:
        hits = votes[:, :, None] == np.arange(self.classes, dtype=np.uint8)[:, None]
        return hits.reshape(len(votes), -1, votes.shape[2]).astype(float)

    def _posterior(self, votes: Array, shares: Array) -> _Posterior:
        count, _, styles = shares.shape
        weights = np.einsum("nkm,kys->nmyks", shares, self._log_confusion)
        logs = weights.reshape(count, styles * self.classes, -1) @ votes
        logs = logs.reshape(count, styles, self.classes, -1)
        peak = logs.max(2, keepdims=True)
        upward = np.exp(logs - peak)
        messages = self.habits @ upward
        joint = self.prevalence[:, None] * messages.prod(1)
        consensus = joint / (total := joint.sum(1, keepdims=True))
        downward = consensus[:, None] / messages
        own = upward * (self.habits.swapaxes(1, 2) @ downward)
        return _Posterior(np.log(total[:, 0]) + peak.sum((1, 2)), own)


def find_patterns(case: Reports, classes: int) -> tuple[Array, Array, Array]:
    """Return the votes by client and pattern, the voxels that anyone marked, and their patterns.

    The last pattern is background from everyone.
    """
    reports = [report for report in case.reports if report is not None]
    marked = np.zeros_like(reports[0], bool, subok=False)
    for report in reports:
        np.logical_or(marked, report, out=marked)
    where = np.nonzero(marked)
    votes = np.zeros((len(case.reports), len(where[0]) + 1), np.uint8)
    keys, bound = np.zeros(len(where[0]), np.int64), 1
    for client, report in zip(np.flatnonzero(case.present), reports, strict=True):
        if bound * classes >= 2**63:
            keys, bound = np.unique(keys, return_inverse=True)[1], len(keys)
        votes[client, :-1] = report[where]
        keys, bound = keys * classes + votes[client, :-1], bound * classes
    _, first, pattern_of = np.unique(keys, return_index=True, return_inverse=True)
    return votes[:, [*first, -1]], marked, pattern_of


def compact_masks(case: Reports, classes: int) -> CompactCases:
    """Return the votes by client and pattern, and each pattern's scaled-down voxel count."""
    votes, marked, pattern_of = find_patterns(case, classes)
    counts = np.bincount(pattern_of, minlength=votes.shape[1]).astype(float)
    # With all the empty background counted, every specificity would be near 1, and a few clients
    # could outvote the rest. So it counts only as much as a typical mask.
    volumes = np.array([counts[own > 0].sum() for own in votes[case.present]])
    counts[-1] = min(np.median(volumes), marked.size - len(pattern_of))
    if len(counts) > _MOST_PATTERNS:  # An even sample of the voxels stands in for them all.
        picks = np.floor(counts.cumsum() / counts.sum() * _MOST_PATTERNS + 0.5)
        counts = np.diff(picks, prepend=0) * counts.sum() / _MOST_PATTERNS
    kept = np.append(np.flatnonzero(counts[:-1]), -1)
    weights = counts[kept] * INDEPENDENT_VOXELS / max(counts.sum(), INDEPENDENT_VOXELS)
    return CompactCases(votes[:, kept], weights, case.present, np.array(case.corrector))
