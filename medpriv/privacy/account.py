"""One run's part of a ledger, checked against all that its patients have spent anywhere."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from medpriv.privacy.budget import Budget, EarlierRelease, Exposure, RenyiFilter, continues
from medpriv.privacy.events import AnyEvent
from medpriv.privacy.ledger import POOLED, Ledger, ledgers_in, usable
from medpriv.privacy.lifetime import Entry, History
from medpriv.privacy.people import Person
from medpriv.privacy.provenance import Inherited
from medpriv.privacy.register import Register, standing_register
from medpriv.privacy.statement import Purpose, SiteStatement
from medpriv.privacy.tables import Answer, Cap, Position, Run, Tables
from medpriv.support.errors import BudgetError, MedprivError

_LARGE_ANSWER = 2**15


@dataclass(frozen=True)
class LedgerBinding:
    """Ties some patients to one ledger, so that a lost one is not quietly replaced."""

    path: Path
    cap: Cap | None = None
    #: The id of the ledger that they began with. Before they begin, a ledger may be created.
    known_id: str | None = None
    #: With none, a run counts for everybody in the ledger.
    patients: Sequence[Person] = field(default=(), repr=False)
    register: Register = field(default_factory=standing_register, repr=False)
    #: Kept with each run: see ``Run.about``.
    about: Mapping[str, Any] = field(default_factory=dict)
    #: What the run's starting weights and labels have cost.
    inherited: Inherited | None = None
    #: Whether runs that list nobody count from all the ledgers in the folder, or only from this.
    whole_folder: bool = True

    def open(self) -> Ledger:
        if self.known_id is None:
            return Ledger.open_or_create(self.path, self.cap)
        ledger = Ledger(self.path)
        if ledger.id != self.known_id:
            raise MedprivError(
                f"{self.path} is not the ledger that this run or site began with. Restore it."
            )
        ledger.require_cap(self.cap)
        return ledger

    def account(self, run: str, budget: Budget, purpose: str) -> "Account":
        """Start or resume a run, or refuse it. Nothing is written before its first charge."""
        budget.verify()
        account = Account(self, Run(run, budget, str(purpose), about=self.about))
        account.histories = account.require_room()
        return account

    def histories(self) -> list[History]:
        """Return one history for each group of the patients who took part in the same runs."""
        register, groups = self.register, defaultdict[frozenset[int], list[str]](list)
        with register.journal.reading():
            ledgers = self.read_ledgers()
            unlisted, sites = self.unlisted(ledgers), ledgers if self.about.get("sent") else None
            for person in self.patients:
                groups[frozenset(register.runs_of(person, sites) | unlisted)].append(person.name)
            if not self.patients:
                groups[
                    frozenset(at for each in ledgers for at in register.places[each].values())
                ] = []
            return [self._history(*group) for group in groups.items()]

    def entries(self) -> list[Entry]:
        """Return the ledger's runs, with any that a restored copy lacks."""
        (ledger,) = self.register.read([usable(self.path)])
        return [self.register.entries[at] for at in self.register.places[ledger].values()]

    def with_all_listed(self) -> "LedgerBinding":
        (ledger,) = self.register.read([usable(self.path)])
        listed = self.register.patients_in(self.register.places[ledger].values())
        sent = any(entry.run.about.get("sent") for entry in self.entries())
        return replace(self, patients=[Person("", marks) for marks in listed], about={"sent": sent})

    def require_unexposed(self, source: str, studies: Sequence[str], are_public: bool) -> None:
        """Refuse a start that these studies made without noise, unless it saw only public data."""
        if studies and any(h.has(study) for h in self.histories() for study in studies):
            raise MedprivError(
                f"{source}: this is NOT PRIVATE, and was made from some of these patients. No "
                "noise that is added now could take them out of it."
            )
        if studies and not are_public:
            raise MedprivError(
                f"{source}: this is NOT PRIVATE. If it saw any of these patients, starting from it "
                "would break the guarantee. If it saw only public data, set weights_are_public."
            )

    def read_ledgers(self) -> dict[str, Path]:
        """Have the register learn what these ledgers hold, and return their paths by id."""
        path = usable(self.path)
        paths = [*(ledgers_in(path.parent) if self.patients else []), *[path] * path.exists()]
        return dict(zip(self.register.read(paths), paths, strict=True))

    def unlisted(self, ledgers: Mapping[str, Path]) -> set[int]:
        """Return the runs that count for these patients although they list nobody."""
        own = {name for name, path in ledgers.items() if self.whole_folder or path == self.path}
        return {at for at in self.register.unlisted if self.register.entries[at].ledger in own}

    def _history(self, places: frozenset[int], names: list[str]) -> History:
        register = self.register
        entries = list(map(register.entries.__getitem__, sorted(places)))
        if not places.isdisjoint(register.unlisted):
            # A study has one id in all its sites' ledgers, and a patient was at only one of them.
            chosen = {e.run.id: e for e in sorted(entries, key=lambda each: each.is_listed)}
            entries = [e for e in entries if e.is_listed or chosen[e.run.id] is e]
        aside = (
            [e for e in entries if e.run.study in register.set_aside] if register.set_aside else []
        )
        counted = [entry for entry in entries if entry not in aside] if aside else entries
        return History(tuple(counted), names, tuple(aside))


@dataclass
class Account:
    """Charges one run's noisy sums. Its whole budget counts from its first charge."""

    binding: LedgerBinding
    run: Run
    #: What its patients will have spent with it, as of when it was admitted.
    histories: Sequence[History] = ()
    _is_entered: bool = False

    @cached_property
    def ledger(self) -> Ledger:
        return self.binding.open()

    @property
    def budget(self) -> Budget:
        return self.run.budget

    def is_begun(self) -> bool:
        return self._has_ledger and self.ledger.declared(self.run.id) is not None

    def position(self) -> Position:
        if not self._has_ledger:
            return Position()
        with self.ledger.tables() as tables:
            return tables.position(self.run.id)

    def require_at_least(self, released: int) -> None:
        """Refuse a ledger that knows less than other files show."""
        if released and self.position().released < released:
            raise MedprivError(
                f"{self.binding.path}: this ledger is an older copy, and knows less of run "
                f"{self.run.study[:8]} than was sent out. Restore the latest."
            )

    def listed(self) -> tuple[list[Person], int]:
        """Return those of today's patients whom the run began with, and how many it began with."""
        patients = self.binding.patients
        if self._has_ledger:
            with self.ledger.tables() as tables:
                if ids := {marks[0] for marks in tables.patients(self.run.id)}:
                    own = [p for p in patients if {p.marks[0], p.keyed_mark(tables.key)} & ids]
                    return own, len(ids)
        return list(patients), len(patients)

    def require_room(self) -> list[History]:
        """Refuse a run that is changed, repeated or over a cap. Return the histories it makes."""
        binding, run, first = self.binding, self.run, None
        if self._has_ledger:
            first = self.ledger.declared(run.id)
            self.require_at_least(binding.register.journal.count(self._counter))
        if first and not continues(run.budget, first.budget):
            raise BudgetError(f"{binding.path}: this run began with another budget.")
        if not (first and isinstance(run.budget, Exposure)):
            binding.register.require_not_set_aside([run.study, *run.about.get("starts", ())])
        own, start, after = self._entry(run), self._start and self._entry(self._start), []
        for before in binding.histories():
            same = [e for e in before.entries if e.run.id == run.id]
            if not first and any(e.is_listed for e in same):
                raise MedprivError(
                    f"{same[0].path} already holds run {run.study[:8]} for these patients, and "
                    f"{binding.path} does not. Restore that ledger: a run is answered only once."
                )
            new = [] if same else [start, own] if start and self._owes_start(before) else [own]
            after.append(history := replace(before, entries=(*before.entries, *new)))
            if not isinstance(run.budget, Exposure) and (new or history.exposures):
                history.require_room(before)
        return after

    def reserve(self) -> None:
        """Count the whole budget now, with the run's patients and what its start has cost."""
        if self._is_entered:
            return
        binding, register, path = self.binding, self.binding.register, self.ledger.path
        with register.locked(path.parent):
            self.histories = self.require_room()
            owing = {
                name
                for history in self.histories
                if any(entry.run is self._start for entry in history.entries)
                for name in history.patients
            }
            with self.ledger.tables(write=True) as tables:
                if owing and self._start:
                    _enter(tables, self._start, [p for p in binding.patients if p.name in owing])
                _enter(tables, self.run, binding.patients)
            register.adopt(binding.unlisted(binding.read_ledgers()), binding.patients)
        self._is_entered = True

    def stored_answer(self, released: int) -> Answer | None:
        """Return the answer that brought the run to this many noisy sums, if it is that far."""
        if not self._has_ledger:
            return None
        with self.ledger.tables() as tables:
            answer = tables.answer(self.run.id, released)
        if answer:  # A crash may have come between the charge and this note.
            self.binding.register.journal.raise_count(self._counter, released)
        return answer

    def charge(
        self, event: AnyEvent, *, secure: bool, answer: Answer | None = None, after: int = 0
    ) -> Answer | None:
        """Record a noisy sum durably, or refuse it.

        An ``answer`` follows ``after`` earlier sums, and is stored in the same write as its charge.
        If that round already has one, the first is returned at no cost.
        """
        run, register = self.run, self.binding.register
        if not self._is_entered:
            if not (answer and self.stored_answer(after + event.count)):
                self._require_admitted(event, self.position())
            self.reserve()
        with self.ledger.tables(write=True) as tables:
            if answer and (earlier := tables.answer(run.id, after + event.count)):
                return earlier
            self._require_admitted(event, position := tables.position(run.id))
            if answer and position.released != after:
                raise MedprivError("it asks for a round before the earlier ones")
            if answer and len(answer.values or b"") > _LARGE_ANSWER:
                tables.drop_large_answers(run.id, _LARGE_ANSWER)
            released = position.released + event.count
            reached = Position(released, position.used + run.budget.share(event))
            tables.add_charge(run.id, reached, event, secure, answer)
        if not secure and run.id not in register.insecure:
            register.note({"insecure": run.id})
        if answer or not self.ledger.path.is_relative_to(register.home):
            register.journal.raise_count(self._counter, released)
        return answer

    def statement(self, patients: int, *others: "Account") -> SiteStatement:
        """State all that the run's patients have spent, and those of ``others`` in the same run."""
        histories = [each for account in (self, *others) for each in account._with_absent()]
        for history in histories:
            if history.exposures:
                history.require_room(history)
        register, ledgers = self.binding.register, dict[Path, Ledger]()

        def charged(entry: Entry) -> Run:
            """A pooled run's charges are beside its sites' ledgers. A ledger may also be gone."""
            run = entry.run
            for path in (self.binding.path, entry.path, entry.path.with_stem(POOLED)):
                with suppress(MedprivError, KeyError):
                    if not run.events:
                        ledgers[path] = ledgers.get(path) or Ledger(path)
                        with ledgers[path].tables() as tables:
                            run = replace(run, events=tables.run(run.id).events)
            return run

        return SiteStatement.of(histories, patients, charged, register.insecure, register.set_aside)

    def _with_absent(self) -> list[History]:
        """Those who have left the manifest since the run began are still in its sums."""
        with self.ledger.tables() as tables:
            listed = tables.patients(self.run.id)
        if not (listed or self.binding.patients):
            self.binding.read_ledgers()
            places = self.binding.register.places[self.ledger.id]
            listed = self.binding.register.patients_in([places[self.run.id]])
        absent = {*listed} - {person.marks for person in self.binding.patients}
        patients = [*self.binding.patients, *(Person("", marks) for marks in absent)]
        return replace(self.binding, patients=patients).histories()

    def _require_admitted(self, event: AnyEvent, position: Position) -> None:
        budget = self.run.budget
        fits = budget.admits(event, *position)
        if fits and isinstance(budget, RenyiFilter):
            fits = all(budget.is_proportional(event, order) for order in self._orders)
        if not fits:
            raise BudgetError(
                f"{self.binding.path}: this noisy sum is outside the run's budget of epsilon "
                f"{budget.epsilon:g}, so it was refused."
            )

    @cached_property
    def _orders(self) -> set[int]:
        """The orders of the caps' Rényi filters that count this run."""
        return {history.order for history in self.histories if history.order}

    @property
    def _has_ledger(self) -> bool:
        return self.binding.known_id is not None or usable(self.binding.path).exists()

    @property
    def _counter(self) -> str:
        """A ledger may have been copied for a second site, which then counts for itself."""
        return f"{self.ledger.id} {self.run.id} {self.run.about.get('site', '')}"

    @cached_property
    def _start(self) -> Run | None:
        if not (earlier := self.binding.inherited):
            return None
        budget, sent = EarlierRelease(earlier.epsilon, earlier.delta), self.run.about.get("sent")
        return Run(earlier.run, budget, Purpose.START, about={"sent": True} if sent else {})

    def _owes_start(self, history: History) -> bool:
        """Nobody can tell from weights whom they saw, so all pay who were not in that study."""
        earlier = self.binding.inherited
        assert earlier is not None
        was_in = earlier.studies and all(map(history.has, earlier.studies))
        return not (was_in or history.has(earlier.run))

    def _entry(self, run: Run) -> Entry:
        cap = self.ledger.cap if self._has_ledger else self.binding.cap or Cap()
        return Entry(usable(self.binding.path), "", cap, run)


def _enter(tables: Tables, run: Run, patients: Sequence[Person]) -> None:
    listed = {*tables.patients(run.id)}
    if not tables.declared(run.id):
        tables.add_run(run)
    elif not listed:  # A run that began without a list already counts for everybody.
        return
    if new := [p.marks for p in patients if not {p.marks, (p.keyed_mark(tables.key),)} & listed]:
        tables.add_patients(run.id, new)
