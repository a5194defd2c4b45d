"""Block-coordinate ascent on one objective: the log posterior, or a variational bound on it.

The blocks are the labels, each report's share in each style, and the clients' parameters.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import entr

from medpriv.clustering.cases import Array, Beliefs, CompactCases, Errors
from medpriv.clustering.gaussian import GaussianErrors

PRIOR_CHOICES = 0.5  # Added to a client's count of each style, so that no preference is zero.
_STEPS_FOR_A_START = 8
_REFRESHES = (3, 15, 45)


class Clients(NamedTuple):
    """The clients' parameters: the styles that they prefer, and the errors that they make."""

    preferences: Array
    errors: Errors


class Fitted(NamedTuple):
    """The result of a fit from one start."""

    preferences: Array
    errors: GaussianErrors
    #: Each report's share in each style, by case.
    shares: Array
    objective: list[float]
    converged: bool


class _State(NamedTuple):
    """The current estimate for every row, and its score."""

    shares: Array
    beliefs: Beliefs
    scores: Array


@dataclass(frozen=True)
class Ascent:
    """Improves each block in turn, until the objective stops rising."""

    #: Weigh a correction's possible styles by their evidence, instead of keeping only the best.
    variational: bool
    starts: int
    max_steps: int
    tolerance: float
    rng: np.random.Generator

    def infer(self, clients: Clients, cases: CompactCases) -> Array:
        """Return the shares that best explain each case."""
        rows = _Rows(cases, clients.preferences.shape[1])
        starts = (rows.guess(clients, self.rng, first=not start) for start in range(self.starts))
        state = rows.best(clients, [self._settle(rows, clients, s, self.max_steps) for s in starts])
        return state.shares[rows.leaders(state.scores)]

    def fit(self, preferences: Array, errors: GaussianErrors, cases: CompactCases) -> Fitted:
        clients = Clients(preferences, errors)
        rows = _Rows(cases, styles := clients.preferences.shape[1])
        state = rows.evaluate(clients, rows.guess(clients, self.rng, first=True))
        history: list[float] = []
        fresh = styles == 1
        for step in range(self.max_steps):
            total, weights = rows.weigh(state.scores, softly=self.variational)
            prior = PRIOR_CHOICES * float(np.log(clients.preferences).sum()) + errors.log_prior()
            history.append(total + prior)
            stalled = step > 0 and history[-1] - history[-2] < self.tolerance * cases.present.sum()
            if stalled and (fresh or styles == 1):
                best = state.shares[rows.leaders(state.scores)]
                return Fitted(clients.preferences, errors, best, history, True)
            shares = rows.update(clients, state.beliefs)
            choices = np.tensordot(weights, shares, 1)[:-1] + PRIOR_CHOICES
            errors = errors.refit(rows.cases, shares, state.beliefs, weights)
            clients = Clients(choices / choices.sum(1, keepdims=True), errors)
            if fresh := styles > 1 and (stalled or step in _REFRESHES):
                state = self._refresh(rows, clients, shares)
            else:
                state = rows.evaluate(clients, shares)
        best = state.shares[rows.leaders(state.scores)]
        return Fitted(clients.preferences, errors, best, history, False)

    def _refresh(self, rows: "_Rows", clients: Clients, shares: Array) -> _State:
        """Let each case leave a local optimum, or swap styles that it has mixed up."""
        guesses = [rows.guess(clients, self.rng, first=first) for first in (True, False)]
        starts = [rows.aligned(clients, shares), *guesses]
        settled = [self._settle(rows, clients, start, _STEPS_FOR_A_START) for start in starts]
        return rows.best(clients, [rows.evaluate(clients, shares), *settled])

    def _settle(self, rows: "_Rows", clients: Clients, shares: Array, steps: int) -> _State:
        state = rows.evaluate(clients, shares)
        for _ in range(steps):
            before, state = state, rows.evaluate(clients, rows.update(clients, state.beliefs))
            if (state.scores - before.scores).max() < self.tolerance * shares.shape[1]:
                break
        return state


class _Rows:
    """The cases, with a corrected case repeated for each style that its correction may have."""

    def __init__(self, cases: CompactCases, styles: int) -> None:
        counts = np.where(cases.corrector < 0, 1, styles)
        self.case = np.repeat(np.arange(len(counts)), counts)
        self.first = counts.cumsum() - counts
        self.cases = cases.take(self.case)
        self.present = self.cases.present[..., None]
        self.allowed = np.ones((*self.cases.present.shape, styles), bool)
        corrected = np.flatnonzero(self.cases.corrector >= 0)
        only = np.eye(styles, dtype=bool)[corrected - self.first[self.case[corrected]]]
        self.allowed[corrected, self.cases.corrector[corrected]] = only
        self.allowed[corrected, -1] = only
        self._distances: Array | None = None

    def evaluate(self, clients: Clients, shares: Array) -> _State:
        beliefs = clients.errors.expect(self.cases, shares)
        choices = (shares * _log_preferences(clients) + entr(shares)).sum((1, 2))
        return _State(shares, beliefs, beliefs.evidence + choices)

    def update(self, clients: Clients, beliefs: Beliefs) -> Array:
        return self._shares(beliefs.fits + _log_preferences(clients))

    def best(self, clients: Clients, states: list[_State]) -> _State:
        winner = np.argmax([state.scores for state in states], axis=0)
        shares = np.stack([state.shares for state in states])[winner, np.arange(len(winner))]
        return self.evaluate(clients, shares)

    def leaders(self, scores: Array) -> Array:
        return np.lexsort((-scores, self.case))[self.first]

    def weigh(self, scores: Array, *, softly: bool) -> tuple[float, Array]:
        """Return the sum of the cases' scores, and each row's weight in its case."""
        leaders = self.leaders(scores)
        weights = np.exp(scores - scores[leaders][self.case]) * softly
        weights[leaders] = 1
        totals = np.add.reduceat(weights, self.first)
        return float((scores[leaders] + np.log(totals)).sum()), weights / totals[self.case]

    def guess(self, clients: Clients, rng: np.random.Generator, *, first: bool) -> Array:
        """Start from the preferences, or from groups around randomly chosen, distant reports."""
        if first:
            return self._shares(_log_preferences(clients))
        if self._distances is None:
            self._distances = clients.errors.distances(self.cases)
        styles = self.allowed.shape[2]
        to_seeds = distances_to_seeds(self._distances, self.cases.present, styles, rng)
        nearest = np.eye(styles)[to_seeds.argmin(2)]
        return self.aligned(clients, (0.95 * nearest + 0.05 * nearest.mean()) * self.present)

    def aligned(self, clients: Clients, shares: Array) -> Array:
        """Name each row's groups after the styles that their members prefer."""
        gains = (_log_preferences(clients) - 50 * ~self.allowed).swapaxes(1, 2) @ shares
        orders = np.array([linear_sum_assignment(gain, maximize=True)[1] for gain in gains])
        return self._shares(np.log(np.take_along_axis(shares, orders[:, None], 2) + 1e-12))

    def _shares(self, logits: Array) -> Array:
        logits = np.where(self.allowed, logits, -np.inf)
        odds = np.exp(logits - logits.max(2, keepdims=True))
        return odds * (self.present / odds.sum(2, keepdims=True))


def distances_to_seeds(
    distances: Array, present: Array, count: int, rng: np.random.Generator
) -> Array:
    """Pick reports as k-means++ does, but more gently, so that outliers are not always picked."""
    to_seeds: list[Array] = []
    nearest = np.ones(present.shape)
    for _ in range(count):
        chances = (np.sqrt(nearest) + 1e-30) * present
        seeds = (chances / rng.exponential(size=present.shape)).argmax(1)
        to_seeds.append(distances[np.arange(len(seeds)), seeds])
        nearest = np.min(to_seeds, axis=0)
    return np.stack(to_seeds, 2)


def _log_preferences(clients: Clients) -> Array:
    """The correction follows its client, and so has no preference of its own."""
    logs = np.log(clients.preferences.clip(min=1e-300))
    return np.vstack([logs, np.zeros(logs.shape[1])])
