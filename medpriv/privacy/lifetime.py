"""What one patient has spent in all their runs, and whether that fits their caps.

Later runs are chosen after seeing earlier ones, so in general their epsilons and deltas add up.
A cap that was fixed before a patient's first run allows more. It admits a run if their whole
history fits a Gaussian-DP filter, or fits a Rényi filter at an order that follows from the cap.
Each filter alone is (epsilon, delta / 2)-DP. Every outcome has a history that one of them admits,
so together they are (epsilon, delta)-DP.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from medpriv.privacy.budget import ORDERS, EarlierRelease, Exposure, GaussianFilter, RenyiFilter
from medpriv.privacy.people import Person
from medpriv.privacy.records import Cap, Run, Withdrawn
from medpriv.support.errors import BudgetError

_ROUND_OFF, _USUAL_DELTA = 1 + 1e-12, 1e-5


class Spent(NamedTuple):
    """A patient's guarantee over all their runs."""

    epsilon: float
    delta: float
    #: It is the cap's, which is smaller than the sum of the runs.
    is_cap: bool = False

    def is_within(self, cap: Cap) -> bool:
        limits = zip(self, (cap.epsilon, cap.delta), strict=False)
        return all(limit is None or spent <= limit * _ROUND_OFF for spent, limit in limits)


class Entry:
    """A run in some ledger. Thousands of histories read it, so its figures are kept at hand."""

    def __init__(self, path: Path, ledger: str, cap: Cap, run: Run, is_listed: bool = True) -> None:
        self.path, self.ledger, self.cap, self.run = path, ledger, cap, run
        #: Whether the ledger lists its patients. If not, it may have had anybody.
        self.is_listed = is_listed
        self.id, self.study, self.started, budget = run.id, run.study, run.started, run.budget
        self.epsilon, self.delta, self.mu_squared = (
            budget.epsilon,
            budget.delta,
            budget.mu_squared(),
        )
        self.is_exposure = isinstance(budget, Exposure)
        #: Only its epsilon and delta are known, so no filter can count it.
        self.is_inherited = isinstance(budget, EarlierRelease)
        self._divergences: dict[int, float] = {}

    def divergence(self, order: int) -> float:
        if order not in self._divergences:
            self._divergences[order] = self.run.budget.divergence(order)
        return self._divergences[order]

    @property
    def counts_apart(self) -> bool:
        """Whether it adds to the same run in another ledger, for a person whom both list."""
        return self.is_listed and not (self.is_inherited or self.run.is_on_one_machine)


@dataclass(frozen=True)
class History:
    """The runs of patients who took part in the same ones, oldest first."""

    entries: tuple[Entry, ...]
    patients: Sequence[Person] = field(default=(), repr=False)
    #: Their runs that count for nothing, because an operator said that they never left.
    set_aside: tuple[Entry, ...] = ()
    #: The notes that they have withdrawn, oldest first.
    withdrawals: tuple[Withdrawn, ...] = ()

    def has(self, study: str) -> bool:
        return any(entry.study == study for entry in self.entries)

    @cached_property
    def exposures(self) -> list[Entry]:
        return [entry for entry in self._inherited if entry.is_exposure]

    @cached_property
    def added(self) -> Spent:
        return Spent(_sum("epsilon", self.entries), _sum("delta", self.entries))

    @cached_property
    def spent(self) -> Spent:
        return min(self._guarantees, key=attrgetter("epsilon"))

    @property
    def order(self) -> int | None:
        """The order of the Rényi filter that counts these runs, if one does."""
        return _filters(cap)[1].order if (cap := self._filtered_cap) else None

    def room(self, like: Entry | None = None) -> float:
        """Return the most that one more run without sampling may have, to a hundredth.

        It has the ledger and the delta of ``like``, or else of the last run.
        """
        like = like or self.entries[-1]
        if not (caps := [e.cap.epsilon for e in (*self.entries, like) if e.cap.epsilon]):
            return math.inf

        def is_refused(hundredths: int) -> bool:
            run = Run("", GaussianFilter(hundredths / 100, like.delta or _USUAL_DELTA))
            more = Entry(like.path, like.ledger, like.cap, run)
            return History((*self.entries, more))._passed_cap() is not None

        return bisect_left(range(1, round(100 * min(caps)) + 1), True, key=is_refused) / 100

    def left(self, *caps: Cap) -> float:
        """Return the ``room`` under their runs' caps and these."""
        limits = [cap.epsilon or math.inf for cap in caps]
        return min([self.room() if self.entries else math.inf, *limits])

    def require_unexposed(self) -> None:
        for run in (entry.run for entry in self.exposures):
            raise BudgetError(
                f"No later run can protect {self._whom}: run {run.study[:8]} of {run.started[:10]} "
                f"used them without noise ({run.purpose}). Leave them out, or list them in "
                "data.public_patients. If nothing of that run ever left this hospital, see medpriv "
                "ledger --set-aside. If they are other people with the same IDs, name their cohort."
            )

    def require_room(self, new: Sequence[Entry]) -> None:
        """Refuse the ``new`` ones of these runs, if they take the patients past a cap."""
        if not (capped := self._passed_cap()):
            return
        before = History(tuple(entry for entry in self.entries if entry not in new))
        left = f" At most {before.room(new[-1]):g} is left." if capped.cap.epsilon else ""
        raise BudgetError(
            f"{capped.path}: {self._whom} would pass the lifetime cap of {capped.cap}. They have "
            f"spent epsilon {before.spent.epsilon:g} and delta {before.spent.delta:g} in "
            f"{len(before.entries)} run(s), and this one asks for epsilon {_sum('epsilon', new):g} "
            f"and delta {_sum('delta', new):g}.{left}"
        )

    def _passed_cap(self) -> Entry | None:
        """Return a run whose ledger has a cap that this history passes."""
        if self._filtered_cap and not self._fits_filters:
            return self.entries[0]
        ledgers = dict(zip(map(attrgetter("ledger"), self.entries), self.entries, strict=True))
        for entry in (each for each in ledgers.values() if each.cap.epsilon or each.cap.delta):
            guarantees = self._guarantees if entry.cap.rule == "filters" else [self.added]
            if not any(each.is_within(entry.cap) for each in guarantees):
                return entry
        return None

    @cached_property
    def _guarantees(self) -> list[Spent]:
        cap = self._filtered_cap
        return (
            [self.added, cap]
            if cap and self._fits_filters and not self._inherited
            else [self.added]
        )

    @cached_property
    def _filtered_cap(self) -> Spent | None:
        """A cap that came later may have been chosen by earlier results, so it only adds up."""
        if not self.entries or (first := self.entries[0]).is_inherited:
            return None
        epsilon, delta = first.cap.epsilon, first.cap.delta or first.delta
        has_filters = first.cap.rule == "filters" and 0 < delta < 1
        return Spent(epsilon, delta, is_cap=True) if has_filters and epsilon else None

    @cached_property
    def _fits_filters(self) -> bool:
        assert self._filtered_cap is not None
        own = [e for e in self.entries if not e.is_inherited] if self._inherited else self.entries
        # Nothing chose a first run, so it may take the whole cap.
        if len(own) == 1 and History(tuple(own)).added.is_within(Cap(*self._filtered_cap[:2])):
            return True
        gaussian, renyi = _filters(self._filtered_cap)
        return (
            _sum("mu_squared", own) <= gaussian.limit
            or sum(entry.divergence(renyi.order) for entry in own) <= renyi.limit
        )

    @cached_property
    def _inherited(self) -> list[Entry]:
        return list(filter(attrgetter("is_inherited"), self.entries))

    @property
    def _whom(self) -> str:
        if not (name := self.patients[0].name if self.patients else ""):
            return "these patients"
        return f"{name} and others" if self.patients[1:] else name


def _sum(figure: str, entries: Iterable[Entry]) -> float:
    return math.fsum(map(attrgetter(figure), entries))


@lru_cache(maxsize=64)
def _filters(cap: Spent) -> tuple[GaussianFilter, RenyiFilter]:
    """Take the order that admits the most Gaussian noise."""
    orders = (RenyiFilter(cap.epsilon, cap.delta / 2, order) for order in ORDERS)
    best = max(orders, key=lambda each: each.limit / each.order)
    return GaussianFilter(cap.epsilon, cap.delta / 2), best
