"""Grouping the raters of masks into styles, and choosing how many styles the masks support."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import entr, gammaln, softmax

from medpriv.clustering.pairs import PairModel, Pairs, sum_by
from medpriv.volumes.geometry import Array

#: Careless outlines are also a little biased, and no number of cases tells that from a style. So
#: two styles must differ by this share of the variance of either's followers, and by the second
#: share divided by their number, since one rater's own bias averages out in a group.
_SHARED_BIAS, _OWN_BIAS = 0.2, 0.4
_STEPS_FOR_A_START, _PRIOR_CHOICES = 10, 0.1


class Grouping(NamedTuple):
    """A fit with a certain number of styles."""

    model: PairModel
    #: By rater and style.
    preferences: Array
    #: By mask and style.
    shares: Array
    objective: list[float]
    converged: bool = False


@dataclass(frozen=True)
class Grouper:
    """Adds styles one at a time, with each rater in one style. Then lets raters vary by case."""

    pairs: Pairs
    raters: int
    restarts: int
    max_steps: int
    tolerance: float
    rng: np.random.Generator

    def fit(self, most: int, *, merge: bool) -> Grouping:
        start = self._start(PairModel.start(self.pairs, self.raters), np.ones((self.raters, 1)))
        best = self._improve(start, self.max_steps)
        for _ in range(1, most if self.pairs.weight.any() else 1):
            best = best._replace(model=best.model.calibrated(self.pairs, best.shares))
            tries = [self._improve(split, _STEPS_FOR_A_START) for split in self._splits(best)]
            leader = max(tries, key=lambda fit: (self._distinct(fit), fit.objective[-1]))
            leader = self._improve(leader, self.max_steps)
            if merge and not (self._distinct(leader) and self._gain(best, leader) > 0):
                break
            best = leader
        best = self._by_case(best)
        while merge and not self._distinct(best):
            kept = np.argsort(best.preferences.max(0))[1:]
            members = softmax(np.log(best.preferences[:, kept]), 1)
            best = self._by_case(self._start(best.model.only(kept), members))
        return best

    def _start(self, model: PairModel, members: Array) -> Grouping:
        return Grouping(model, members, members[self.pairs.rater], [])

    def _splits(self, fit: Grouping) -> Iterator[Grouping]:
        """Start a new style from raters who lean the same way, or who agree unusually well."""
        pairs, styles = self.pairs, fit.shares.shape[1]
        home, own = fit.preferences.argmax(1), fit.shares.argmax(1)
        a, b = own[pairs.first], own[pairs.second]
        rest, expected = (part[np.arange(len(a)), a, b] for part in fit.model.rests(pairs))
        trust = pairs.weight / (rest + expected)
        pull = fit.model.leftovers(pairs, a, b).reshape(len(a), -1) * trust[:, None]
        support = self._by_rater(pairs.by_mask(trust, trust))[:, None] + 1e-9
        leanings = self._by_rater(pairs.by_mask(pull, -pull)) / support
        agreement = trust * (expected - rest)
        for style in range(styles):
            if (inside := home == style).sum() < 2:
                continue
            clear = np.argsort(-(inside * (support * leanings**2).sum(1)))
            groups = [
                ((leanings - leanings[seed]) ** 2).sum(1) < (leanings**2).sum(1)
                for seed in clear[: (self.restarts + 1) // 2]
            ]
            groups += [self._side(agreement, inside) for _ in range(max(1, self.restarts // 2))]
            for group in np.unique(np.array(groups) & inside, axis=0):
                model = fit.model.only(np.append(np.arange(styles), style))
                model.apart[style, -1] = model.apart[-1, style] = np.median(model.variances)
                yield self._start(model, np.eye(styles + 1)[np.where(group, styles, home)])
        if np.bincount(home).max() < 2:
            model = fit.model.only(np.append(np.arange(styles), 0))
            yield self._start(model, np.eye(styles + 1)[home])

    def _side(self, agreement: Array, inside: Array) -> Array:
        """Halve a group by power iteration, so that raters who agree are on the same side."""
        first, second = self.pairs.rater[self.pairs.first], self.pairs.rater[self.pairs.second]
        side = self.rng.normal(size=self.raters) * inside
        for _ in range(20):
            pull = np.bincount(first, agreement * side[second], self.raters)
            pull += np.bincount(second, agreement * side[first], self.raters)
            side = inside * (side + pull / (np.abs(pull).max() + 1e-12))
            side = inside * (side - side[inside].mean()) / (np.abs(side).max() + 1e-12)
        return side > 0

    def _improve(self, fit: Grouping, steps: int) -> Grouping:
        pairs, model, members, history = self.pairs, fit.model, fit.preferences, [*fit.objective]
        for step in range(steps):
            model = model.refit(pairs, members[pairs.rater])
            if step > 1:
                evidence = self._by_rater(model.evidence(pairs, members[pairs.rater]))
                # Half a step, since two partners who both change style would gain nothing.
                members = (members + softmax(evidence + np.log(members.sum(0) + 1), 1)) / 2
            history.append(self._score(fit := self._start(model, members)))
            if step > 2 and history[-1] - history[-2] < self.tolerance * len(pairs.rater):
                return fit._replace(objective=history, converged=True)
        return fit._replace(objective=history)

    def _by_case(self, fit: Grouping) -> Grouping:
        """Let each mask have its own style, with its rater's other masks as the prior."""
        pairs, model, shares = self.pairs, fit.model, fit.shares
        for _ in range(_STEPS_FOR_A_START * 2):
            model = model.calibrated(pairs, shares)
            others = self._by_rater(shares)[pairs.rater] - shares + fit.shares + _PRIOR_CHOICES
            shares = (shares + softmax(model.evidence(pairs, shares) + np.log(others), 1)) / 2
            model = model.refit(pairs, shares)
        choices = self._by_rater(shares) + _PRIOR_CHOICES
        preferences = choices / choices.sum(1, keepdims=True)
        return fit._replace(model=model, preferences=preferences, shares=shares)

    def _gain(self, simpler: Grouping, richer: Grouping) -> float:
        """Compare two fits on one scale, midway between what each takes a pair of masks to hold."""
        own = richer.model.calibrated(self.pairs, richer.shares).freedom
        freedom = float(np.sqrt(own * simpler.model.freedom))
        before, after = (
            self._score(fit._replace(model=replace(fit.model, freedom=freedom)))
            for fit in (simpler, richer)
        )
        return after - before

    def _score(self, fit: Grouping) -> float:
        """A bound on the log-likelihood, less Hannan and Quinn's penalty for parameters."""
        pairs, styles = self.pairs, fit.shares.shape[1]
        likelihood = (pairs.joint(fit.shares) * fit.model.fits(pairs)).sum()
        sizes = gammaln(fit.preferences.sum(0) + 1).sum() - gammaln(self.raters + styles)
        groups = sizes + gammaln(styles) + entr(fit.preferences).sum()
        moves = np.count_nonzero(np.einsum("ncff->cf", pairs.gram))
        parameters = (styles - 1) * (moves + styles / 2)
        return float(
            likelihood + groups - parameters * np.log(np.log(np.e**2 + pairs.weight.sum()))
        )

    def _distinct(self, fit: Grouping) -> bool:
        """Say if every style is some rater's usual one, and stands out from its raters' errors."""
        if (styles := fit.shares.shape[1]) == 1:
            return True
        masks = np.bincount(self.pairs.rater, minlength=self.raters)
        followers = (fit.preferences > 0.5) * masks[:, None]
        if not followers.any(0).all():
            return False
        errors = followers.sum(0) / (followers.T @ (1 / fit.model.variances))
        errors *= _SHARED_BIAS + _OWN_BIAS / np.count_nonzero(followers, axis=0)
        grams = self.pairs.gram[np.unique(self.pairs.case)]
        # Rough errors do not add up exactly, which passes for a little shared shape.
        gaps = fit.model.moved_by(grams).mean(0) + fit.model.apart / 2
        enough = gaps > np.maximum.outer(errors, errors)
        return bool((enough | np.eye(styles, dtype=bool)).all())

    def _by_rater(self, by_mask: Array) -> Array:
        return sum_by(self.pairs.rater, by_mask, self.raters)
