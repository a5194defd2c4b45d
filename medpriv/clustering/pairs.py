"""The model of masks: what two raters' outlines of one case should differ by.

The signed distance between them is the difference of their styles' ``moves``, plus a rest. The
rest's variance is the sum of the two raters' ``variances`` and of what their styles lie ``apart``.
So a style shows as a move that repeats, or as an agreement that its followers share, and
carelessness is a variance of one rater. The rest has heavy tails, so that blunders weigh little.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from medpriv.clustering.outlines import MOVES, Gaps
from medpriv.volumes.geometry import Array

#: The variance of rounding an outline to whole voxels.
ROUNDING = 1 / 12
_PRIOR_PAIRS, _RIDGE = 0.5, 0.01
_FREEDOM = (4.0, 12.0)


class Pairs(NamedTuple):
    """The ``Gaps`` of several cases, with the masks numbered through."""

    #: By mask.
    rater: Array
    #: By case.
    gram: Array
    case: Array
    first: Array
    second: Array
    squares: Array
    along: Array
    #: The pairs of n masks weigh n - 1 together. Masks that do not touch say nothing of style.
    weight: Array

    @classmethod
    def join(cls, raters: Sequence[Array], cases: Sequence[Gaps]) -> "Pairs":
        classes = max(len(gaps.gram) for gaps in cases)
        starts = np.cumsum([0, *map(len, raters)])
        grams, rows = [], []
        for case, gaps in enumerate(cases):
            missing, count = (0, classes - len(gaps.gram)), len(gaps.first)
            grams.append(np.pad(gaps.gram, (missing, (0, 0), (0, 0))))
            along = np.pad(gaps.along, ((0, 0), missing, (0, 0)))
            weight = gaps.overlap * (len({*gaps.first, *gaps.second}) - 1) / max(1, count)
            ends = gaps.first + starts[case], gaps.second + starts[case]
            rows.append((np.full(count, case), *ends, gaps.squares, along, weight))
        columns = map(np.concatenate, zip(*rows, strict=True))
        return cls(np.concatenate(raters), np.array(grams), *columns)

    def joint(self, shares: Array) -> Array:
        """Spread each pair's weight over the styles of its two masks."""
        return (self.weight[:, None] * shares[self.first])[..., None] * shares[self.second, None]

    def by_mask(self, for_first: Array, for_second: Array) -> Array:
        count = len(self.rater)
        return sum_by(self.first, for_first, count) + sum_by(self.second, for_second, count)


@dataclass(frozen=True)
class PairModel:
    """The styles and the raters' errors, in voxels."""

    #: By style, class and move.
    moves: Array
    #: The variance between each two styles that their moves do not explain.
    apart: Array
    variances: Array
    #: How many independent numbers a pair of outlines counts as.
    freedom: float

    @classmethod
    def start(cls, pairs: Pairs, raters: int) -> Self:
        usual = np.median(pairs.squares) / 2 if len(pairs.squares) else 0
        moves = np.zeros((1, pairs.gram.shape[1], MOVES))
        return cls(moves, np.zeros((1, 1)), np.full(raters, usual + ROUNDING), _FREEDOM[1])

    def only(self, styles: Array) -> Self:
        return replace(self, moves=self.moves[styles], apart=self.apart[np.ix_(styles, styles)])

    def rests(self, pairs: Pairs) -> tuple[Array, Array]:
        """Return the squared rest and its expected size, by pair and the styles of its masks."""
        along = np.tensordot(pairs.along, self.moves, ((1, 2), (1, 2)))
        rest = pairs.squares[:, None, None] + self.moved_by(pairs.gram)[pairs.case]
        rest -= 2 * (along[:, :, None] - along[:, None])
        own = self.variances[pairs.rater]
        expected = (own[pairs.first] + own[pairs.second])[:, None, None] + self.apart
        return rest.clip(min=0) + 2 * ROUNDING, expected

    def moved_by(self, grams: Array) -> Array:
        """Return the mean squared distance that the moves put between each two styles, by case."""
        gaps = self.moves[:, None] - self.moves
        return np.tensordot(grams, gaps[..., None] * gaps[..., None, :], ((1, 2, 3), (2, 3, 4)))

    def fits(self, pairs: Pairs) -> Array:
        """The log-likelihood of a multivariate t distribution, but for a constant."""
        rest, expected = self.rests(pairs)
        return self.freedom * (np.log(expected) / 2 - np.log(rest + expected))

    def evidence(self, pairs: Pairs, shares: Array) -> Array:
        """Return how well each mask fits each style, given its partners' styles."""
        fits = self.fits(pairs) * pairs.weight[:, None, None]
        return pairs.by_mask(
            np.einsum("pab,pb->pa", fits, shares[pairs.second]),
            np.einsum("pab,pa->pb", fits, shares[pairs.first]),
        )

    def refit(self, pairs: Pairs, shares: Array) -> Self:
        """Take one step of reweighted least squares, and one on the variances."""
        joint, (rest, expected) = pairs.joint(shares), self.rests(pairs)
        trust, growth = joint / (rest + expected), joint / (2 * expected)
        both = np.stack([growth.sum((1, 2)), trust.sum((1, 2))], 1)
        up, down = sum_by(pairs.rater, pairs.by_mask(both, both), len(self.variances)).T
        up = up + _PRIOR_PAIRS / (2 * self.variances)
        down = down + _PRIOR_PAIRS / (self.variances + np.median(self.variances))
        variances = (self.variances * (up / down) ** 1.5).clip(min=ROUNDING)
        up, down = (part.sum(0) + part.sum(0).T + 1e-12 for part in (growth, trust))
        # Without a pair within a style, what sets it apart cannot be told from its rater's errors.
        shared = joint.sum(0).diagonal() > _PRIOR_PAIRS
        known = np.outer(shared, shared) & ~np.eye(len(shared), dtype=bool)
        apart = known * self.apart.clip(min=0.05 * np.median(variances)) * (up / down) ** 1.5
        return replace(self, moves=_solve_moves(pairs, trust), apart=apart, variances=variances)

    def calibrated(self, pairs: Pairs, shares: Array) -> Self:
        """Set ``freedom`` by how much the rests vary, and how much of them is a plain margin."""
        if not (used := pairs.weight > 0).any():
            return self
        a, b = shares.argmax(1)[pairs.first], shares.argmax(1)[pairs.second]
        rest, expected = (part[np.arange(len(a)), a, b][used] for part in self.rests(pairs))
        margins = (self.leftovers(pairs, a, b)[used, :, : MOVES // 2].sum(2) ** 2).sum(1)
        ratios = np.log(rest / expected)
        deviation = np.median(abs(ratios - np.median(ratios))) / NormalDist().inv_cdf(0.75)
        freedom = 1 / max(deviation**2 / 4, np.mean(margins / rest), 1e-9)
        return replace(self, freedom=float(np.clip(freedom, *_FREEDOM)))

    def leftovers(self, pairs: Pairs, first: Array, second: Array) -> Array:
        """Return ``along``, less what these styles of each pair's masks explain."""
        explained = np.einsum("ncfg,mcg->nmcf", pairs.gram, self.moves)
        return pairs.along - explained[pairs.case, first] + explained[pairs.case, second]


def _solve_moves(pairs: Pairs, trust: Array) -> Array:
    styles, classes = trust.shape[1], pairs.gram.shape[1]
    links = sum_by(pairs.case, trust, len(pairs.gram))
    links = links + links.swapaxes(1, 2)
    laplacian = links.sum(2)[..., None] * np.eye(styles) - links
    left = np.tensordot(laplacian, pairs.gram, (0, 0)).transpose(2, 0, 3, 1, 4)
    left = left.reshape(classes, styles * MOVES, -1) + _RIDGE * np.eye(styles * MOVES)
    right = np.tensordot(trust.sum(2) - trust.sum(1), pairs.along, (0, 0)).swapaxes(0, 1)
    moves = np.linalg.solve(left, right.reshape(classes, -1, 1))
    return moves.reshape(classes, styles, MOVES).swapaxes(0, 1)


def sum_by(groups: Array, values: Array, count: int) -> Array:
    width = int(np.prod(values.shape[1:]))
    cells = (groups[:, None] * width + np.arange(width)).ravel()
    sums = np.bincount(cells, values.ravel(), count * width).astype(float)
    return sums.reshape(count, *values.shape[1:])
