"""What one patient has spent in all their runs, and whether that fits their caps.

Later runs are chosen after seeing earlier ones, so in general their epsilons and deltas add up.
A cap that was fixed before a patient's first run allows more. It admits a run if their whole
history fits a Gaussian-DP filter, or fits a Rényi filter at an order that follows from the cap.
Each filter alone is (epsilon, delta / 2)-DP. Every outcome has a history that one of them admits,
so together they are (epsilon, delta)-DP.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from medpriv.privacy.budget import ORDERS, EarlierRelease, Exposure, GaussianFilter, RenyiFilter
from medpriv.privacy.tables import Cap, Run
from medpriv.support.errors import BudgetError

_ROUND_OFF, _USUAL_DELTA = 1 + 1e-12, 1e-5


class Spent(NamedTuple):
    """A patient's guarantee over all their runs."""

    epsilon: float
    delta: float
    #: It is the cap's, which is smaller than the sum of the runs.
    is_cap: bool = False


@dataclass(eq=False)
class Entry:
    """A run in some ledger."""

    path: Path
    ledger: str
    cap: Cap
    run: Run
    #: Whether the ledger lists its patients. If not, it may have had anybody.
    is_listed: bool = True
    _divergences: dict[int, float] = field(default_factory=dict, repr=False)

    @cached_property
    def mu_squared(self) -> float:
        return self.run.budget.mu_squared()

    def divergence(self, order: int) -> float:
        if order not in self._divergences:
            self._divergences[order] = self.run.budget.divergence(order)
        return self._divergences[order]


@dataclass(frozen=True)
class History:
    """The runs of patients who took part in the same ones, oldest first."""

    entries: tuple[Entry, ...]
    patients: list[str] = field(default_factory=list)
    #: Their runs that count for nothing, because an operator said that they never left.
    set_aside: tuple[Entry, ...] = ()

    def has(self, study: str) -> bool:
        return any(entry.run.study == study for entry in self.entries)

    @cached_property
    def exposures(self) -> list[Entry]:
        return [e for e in self.entries if type(e.run.budget) is Exposure]

    @cached_property
    def spent(self) -> Spent:
        added, cap = self._added, self._filtered_cap
        if cap and cap.epsilon < added.epsilon and self._fits(cap) and not self._earlier_releases:
            return cap
        return added

    @property
    def order(self) -> int | None:
        """The order of the Rényi filter that counts these runs, if one does."""
        return _filters(cap)[1].order if (cap := self._filtered_cap) else None

    def room(self) -> float:
        """Return the largest epsilon that one more run without sampling may have."""
        last, low = self.entries[-1], 0.0
        high = min((e.cap.epsilon for e in self.entries if e.cap.epsilon), default=math.inf)
        delta = last.run.budget.delta or _USUAL_DELTA
        for _ in range(12 if high < math.inf else 0):
            run = Run("", GaussianFilter(middle := (low + high) / 2, delta))
            more = History((*self.entries, Entry(last.path, last.ledger, last.cap, run)))
            low, high = (low, middle) if more._passed_cap() else (middle, high)
        return math.floor(100 * low) / 100 if high < math.inf else high

    def _passed_cap(self) -> Entry | None:
        """Return a run whose ledger has a cap that this history passes."""
        filtered, first = self._filtered_cap, self._first
        if filtered and not self._fits(filtered):
            return first
        for entry in {entry.ledger: entry for entry in self.entries}.values():
            if filtered and entry.cap == first.cap and not self._earlier_releases:
                continue
            most = entry.cap.epsilon or math.inf, entry.cap.delta or math.inf
            if self.spent.epsilon > most[0] * _ROUND_OFF or self.spent.delta > most[1] * _ROUND_OFF:
                return entry
        return None

    def require_room(self, before: "History") -> None:
        """Refuse the last of these runs, if its patients are exposed or it passes their cap."""
        whom = f"{self.patients[0]} and others" if self.patients[1:] else "".join(self.patients)
        for entry in self.exposures:
            raise BudgetError(
                f"{whom or 'These patients'} cannot be protected any more: run "
                f"{entry.run.study[:8]} of {entry.run.started[:10]} used them without noise "
                f"({entry.run.purpose}). Leave them out, or list them in data.public_patients. If "
                "nothing of that run ever left this hospital, see medpriv ledger --set-aside. If "
                "they are other people with the same IDs, give them a cohort name."
            )
        if capped := self._passed_cap():
            new = [e.run.budget for e in self.entries if e not in before.entries]
            raise BudgetError(
                f"{capped.path}: {whom or 'its patients'} would pass the lifetime cap of "
                f"{capped.cap}. They have spent epsilon {before.spent.epsilon:g} and delta "
                f"{before.spent.delta:g} in {len(before.entries)} run(s), and this run asks for "
                f"epsilon {sum(b.epsilon for b in new):g} and delta {sum(b.delta for b in new):g}."
                + (f" About epsilon {before.room():g} would fit." if before.entries else "")
            )

    @cached_property
    def _added(self) -> Spent:
        amounts = (attrgetter(f"run.budget.{name}") for name in ("epsilon", "delta"))
        epsilon, delta = (math.fsum(map(amount, self.entries)) for amount in amounts)
        return Spent(epsilon, delta)

    @cached_property
    def _earlier_releases(self) -> list[Entry]:
        """Only their epsilon and delta are known, so no filter can count them."""
        return [e for e in self.entries if type(e.run.budget) is EarlierRelease]

    @cached_property
    def _filtered_cap(self) -> Spent | None:
        """A cap that came later may have been chosen by earlier results, so it only adds up."""
        if not self.entries:
            return None
        cap, delta = self._first.cap, self._first.cap.delta or self._first.run.budget.delta
        has_filters = cap.rule == "filters" and 0 < delta < 1
        return Spent(cap.epsilon, delta, is_cap=True) if has_filters and cap.epsilon else None

    @cached_property
    def _first(self) -> Entry:
        return min(self.entries, key=attrgetter("run.started"))

    def _fits(self, cap: Spent) -> bool:
        own = [e for e in self.entries if e not in self._earlier_releases]
        if len(own) == 1:  # Nothing chose a first run, so it may take the whole cap.
            budget = own[0].run.budget
            if budget.epsilon <= cap.epsilon and budget.delta <= cap.delta:
                return True
        gaussian, renyi = _filters(cap)
        return (
            sum(map(attrgetter("mu_squared"), own)) <= gaussian.limit
            or sum(entry.divergence(renyi.order) for entry in own) <= renyi.limit
        )


@lru_cache(maxsize=64)
def _filters(cap: Spent) -> tuple[GaussianFilter, RenyiFilter]:
    """Take the order that admits the most Gaussian noise."""
    orders = (RenyiFilter(cap.epsilon, cap.delta / 2, order) for order in ORDERS)
    best = max(orders, key=lambda each: each.limit / each.order)
    return GaussianFilter(cap.epsilon, cap.delta / 2), best
