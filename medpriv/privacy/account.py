"""One run's part of a ledger, checked against all that its patients have spent anywhere."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

from filelock import FileLock

from medpriv.privacy.budget import Budget, EarlierRelease, Exposure, RenyiFilter, continues
from medpriv.privacy.events import AnyEvent
from medpriv.privacy.ledger import POOLED, Ledger, usable
from medpriv.privacy.lifetime import Entry, History
from medpriv.privacy.people import Person
from medpriv.privacy.provenance import Inherited
from medpriv.privacy.records import Answer, Cap, Position, Purpose, Run
from medpriv.privacy.register import Register, standing_register
from medpriv.privacy.site_statement import SiteStatement
from medpriv.privacy.view import View
from medpriv.support.errors import BudgetError, MedprivError, WithdrawnError

_LARGE_ANSWER = 2**15
_WITHDRAWN = (
    "A patient of this run has just withdrawn, so it has stopped. Resume it, and it goes on "
    "without them. Nothing is spent twice."
)


@dataclass(frozen=True)
class LedgerBinding:
    """Ties some patients to one ledger, so that a lost one is not quietly replaced."""

    path: Path
    cap: Cap | None = None
    #: The id of the ledger that they began with. Before they begin, a ledger may be created.
    known_id: str | None = None
    #: With none, a run counts for everybody in the ledger's folder.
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
        """Start or resume a run, or refuse it. It is entered with its first charge."""
        budget.verify()
        self.register.require_writable()
        account = Account(self, Run(run, budget, str(purpose), about=self.about))
        account._withdrawals = self.withdrawals()
        account.histories = account.require_room()
        return account

    @contextmanager
    def view(self, *, afresh: bool = False) -> Iterator[View]:
        """Have the register read this ledger and those beside it, and hold it still."""
        register, path, about = self.register, usable(self.path), self.about
        site = about.get("site", "") if about.get("sent") else None
        with register.journal.reading():
            study = about.get("study", "") if site is None else ""
            beside = (
                register.read_folder(path.parent, study, afresh=afresh) if self.patients else {}
            )
            yield View(register, self._read(), beside, site, self.whole_folder)

    def histories(self) -> list[History]:
        """Return one history for each group of the patients who took part in the same runs."""
        with self.view() as view:
            if self.patients:
                return view.histories(self.patients)
            whole, listed = view.history(self._places().values()), self.with_listed()
            each = listed.histories() if listed.patients else []
            return [whole, *(history for history in each if not history.exposures)]

    def withdrawals(self) -> int:
        """Count those on record, whoever they are of, so that a new one can be noticed."""
        with self.view():
            return len(self.register.withdrawals)

    def withdrawn(self) -> list[Person]:
        """Return those of the patients who have withdrawn."""
        with self.view() as view:
            histories = view.histories(self.patients) if self.register.withdrawals else []
        return [patient for each in histories if each.withdrawals for patient in each.patients]

    def adopt(self) -> None:
        """Have the runs of earlier formats that count for these patients here follow them."""
        with self.view() as view:
            view.adopt(self.patients)

    def entries(self) -> list[Entry]:
        """Return the ledger's runs, with any that a restored copy lacks."""
        with self.register.journal.reading():
            return [self.register.entries[at] for at in self._places().values()]

    def with_listed(self, run: str | None = None) -> "LedgerBinding":
        """Add everybody who is on record in one of the ledger's runs, or in any."""
        with self.register.journal.reading():
            places = [at for name, at in self._places().items() if run in (None, name)]
            listed = self.register.listings.patients_in(places)
        absent = sorted(listed - {patient.marks for patient in self.patients})
        return replace(self, patients=[*self.patients, *(Person("", marks) for marks in absent)])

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

    def _read(self) -> str:
        return "".join(self.register.read([self.path] if usable(self.path).exists() else []))

    def _places(self) -> Mapping[str, int]:
        ledger = self._read()
        return self.register.places.get(ledger, {})


@dataclass
class Account:
    """Charges one run's noisy sums. Its whole budget counts from its first charge."""

    binding: LedgerBinding
    run: Run
    #: What its patients will have spent with it, as of when it was admitted.
    histories: Sequence[History] = ()
    _is_entered: bool = False
    #: How many withdrawals the register had when the run's patients were last checked.
    _withdrawals: int = 0

    @cached_property
    def ledger(self) -> Ledger:
        return self.binding.open()

    @property
    def budget(self) -> Budget:
        return self.run.budget

    def is_begun(self) -> bool:
        return self._has_ledger and self.ledger.declared(self.run.id) is not None

    def position(self) -> Position:
        return self.ledger.position(self.run.id) if self._has_ledger else Position()

    def require_at_least(self, released: int) -> None:
        """Refuse a ledger that knows less than other files show."""
        if released and self.position().released < released:
            raise self._older_copy()

    def listed(self) -> tuple[list[Person], int]:
        """Return those of today's patients whom the run began with, and how many it began with."""
        patients = self.binding.patients
        if self._has_ledger:
            with self.ledger.tables() as tables:
                ids, keys = {marks[0] for marks in tables.patients(self.run.id)}, [tables.key]
            if ids:
                own = [
                    p for p in patients if not ids.isdisjoint((p.marks[0], *p.keyed_marks(keys)))
                ]
                return own, len(ids)
        return list(patients), len(patients)

    def require_room(self) -> list[History]:
        """Refuse a run that is changed, repeated or over a cap. Return the histories it makes."""
        binding, run = self.binding, self.run
        first = self.ledger.declared(run.id) if self._has_ledger else None
        if first and not continues(run.budget, first.budget):
            raise BudgetError(f"{binding.path}: this run began with another budget.")
        if first:
            self.require_at_least(binding.register.journal.count(self._counter))
        else:
            self._require_not_lost()
        is_protected = not isinstance(run.budget, Exposure)
        if is_protected or not first:
            binding.register.require_not_set_aside([run.study, *run.about.get("starts", ())])
        if is_protected and not first:
            with binding.view() as view:
                view.require_distinct(binding.patients)
        is_charged, own, histories = self.position().released > 0, self._entry(first or run), []
        start = self._start and self._entry(self._start)
        for history in binding.histories():
            if is_protected and binding.patients and history.withdrawals:
                raise WithdrawnError(_WITHDRAWN)
            new = same = [entry for entry in history.entries if entry.id == run.id]
            if not (first and any(e.ledger == own.ledger or not e.counts_apart for e in same)):
                self._require_no_other_answer(same)
                kept = [e for e in history.entries if e not in same] if same else history.entries
                new = [start, own] if start and self._owes_start(history) else [own]
                entries = (*kept, *new)
                if first:  # They join a run that has its place among the others already.
                    entries = tuple(sorted(entries, key=attrgetter("started")))
                history = replace(history, entries=entries)
            if is_protected:
                history.require_unexposed()
                # After a crash, another run may have been admitted without seeing this one.
                if own in new or not is_charged:
                    history.require_room(new)
            histories.append(history)
        return histories

    def reserve(self) -> None:
        """Count the whole budget now, with the run's patients and what its start has cost."""
        if self._is_entered:
            return
        binding, register, start = self.binding, self.binding.register, self._start
        # The second lock is for another home that shares these ledgers.
        with register.locked(), FileLock((path := self.ledger.path).with_name(".ledgers.lock")):
            with binding.view(afresh=True):
                self.histories = self.require_room()
            owing = [h for h in self.histories if start and any(e.run is start for e in h.entries)]
            register.note_path(path)
            with self.ledger.tables(write=True) as tables:
                if start and owing:
                    tables.enter(start, [each for history in owing for each in history.patients])
                tables.enter(self.run, binding.patients)
            register.read([path], afresh=True)
            # Who is public was in no neighbour's run, whose statement they would otherwise block.
            is_exposure = isinstance(self.run.budget, Exposure)
            (replace(binding, whole_folder=False) if is_exposure else binding).adopt()
        self._is_entered = True

    def stored_answer(self, released: int) -> Answer | None:
        """Return the answer that brought the run to this many noisy sums, if it is that far."""
        if not self._has_ledger:
            return None
        self._require_nobody_left()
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
            if answer and (earlier := self.stored_answer(after + event.count)):
                return earlier
            self._require_admitted(event, self.position(), after if answer else None)
            self.reserve()
        if not secure and run.id not in register.insecure:
            register.note({"insecure": run.id})
        # A step in the home's own ledger is not counted there too: one backup holds both.
        is_counted = answer or not self.ledger.path.is_relative_to(register.home)
        with register.locked() if is_counted else nullcontext():
            self._require_nobody_left()
            count = register.journal.count(self._counter) if is_counted else 0
            with self.ledger.tables(write=True) as tables:
                if (position := tables.position(run.id)).released < count:
                    raise self._older_copy()
                if not (earlier := answer and tables.answer(run.id, after + event.count)):
                    self._require_admitted(event, position, after if answer else None)
                    if answer and len(answer.values or b"") > _LARGE_ANSWER:
                        tables.drop_large_answers(run.id, _LARGE_ANSWER)
                    used = position.used + run.budget.share(event)
                    position = Position(position.released + event.count, used)
                    tables.add_charge(run.id, position, event, secure, answer)
            if is_counted:
                register.journal.raise_count(self._counter, position.released)
        return earlier or answer

    def statement(self, patients: int, *others: "Account") -> SiteStatement:
        """State all that the run's patients have spent, and those of ``others`` in the same run.

        Those who have left the manifest since the run began are still in its sums, so they count.
        """
        register = self.binding.register
        register.require_not_set_aside([self.run.study])
        bindings = (each.binding.with_listed(each.run.id) for each in (self, *others))
        histories = [history for binding in bindings for history in binding.histories()]
        for history in histories:
            history.require_unexposed()
        return SiteStatement.of(
            histories, patients, self._with_charges, register.insecure, register.set_aside
        )

    def _with_charges(self, entry: Entry) -> Run:
        """A pooled run's charges are beside its sites' ledgers. A ledger may also be gone."""
        paths = self.binding.register.paths(entry.ledger)
        if entry.run.purpose == Purpose.POOLED_DPSGD:
            paths = [*filter(Path.exists, (each.with_name(f"{POOLED}.ledger") for each in paths))]
        copies = [entry.run]
        for path in paths:
            with Ledger(path, only_to_read=True).tables() as tables:
                copies += [tables.run(entry.id)] if tables.declared(entry.id) else []
        return max(copies, key=lambda run: sum(event.count for event in run.events))

    def _require_admitted(self, event: AnyEvent, position: Position, after: int | None) -> None:
        budget = self.run.budget
        fits = budget.admits(event, *position)
        if fits and isinstance(budget, RenyiFilter):
            fits = all(budget.is_proportional(event, order) for order in self._orders)
        if not fits:
            raise BudgetError(
                f"{self.binding.path}: this noisy sum is outside the run's budget of epsilon "
                f"{budget.epsilon:g}, so it was refused."
            )
        if after not in (None, position.released):
            raise MedprivError("it asks for a round before the earlier ones")

    def _require_nobody_left(self) -> None:
        """Refuse a sum that may hold a patient who withdrew while the run was at work."""
        binding, register = self.binding, self.binding.register
        with register.journal.reading():
            if not (new := register.withdrawals[self._withdrawals :]):
                return
            # A pooled run lists its patients in their sites' ledgers.
            theirs = register.listings.runs_of((each.marks for each in new), None)
            runs = {register.entries[at].id for places in theirs for at in places if at >= 0}
            if binding.withdrawn() if binding.patients else self.run.id in runs:
                raise WithdrawnError(_WITHDRAWN)
            self._withdrawals += len(new)

    def _require_not_lost(self) -> None:
        """Refuse a run that this ledger once held, unless that was a copy at another site."""
        site = self.run.about.get("site")
        for run in (entry.run for entry in self.binding.entries() if entry.id == self.run.id):
            if not self.binding.patients or (site and run.about.get("site") == site):
                raise self._older_copy()

    def _require_no_other_answer(self, same: Sequence[Entry]) -> None:
        for entry in same:
            if entry.is_listed and self._has_ledger and entry.ledger == self.ledger.id:
                raise self._older_copy()
            if entry.counts_apart:
                raise MedprivError(
                    f"{entry.path} has already answered run {self.run.study[:8]} for some of these "
                    "patients. A run is answered only once, so use that ledger."
                )

    def _older_copy(self) -> MedprivError:
        return MedprivError(
            f"{self.binding.path}: this ledger is an older copy, and knows less of run "
            f"{self.run.study[:8]} than was sent out. Restore the latest."
        )

    @cached_property
    def _orders(self) -> set[int]:
        """The orders of the caps' Rényi filters that count this run."""
        return {history.order for history in self.histories if history.order}

    @property
    def _has_ledger(self) -> bool:
        return self.binding.known_id is not None or usable(self.binding.path).exists()

    @cached_property
    def _counter(self) -> str:
        """Copies of a ledger share a run's count, unless each has entered that run by itself."""
        if not (entered := self.ledger.declared(self.run.id)):
            raise self._older_copy()
        return f"{self.ledger.id} {entered.id} {entered.started}"

    @cached_property
    def _start(self) -> Run | None:
        if not (earlier := self.binding.inherited):
            return None
        budget = EarlierRelease(earlier.epsilon, earlier.delta)
        return Run(earlier.run, budget, Purpose.START, about={"sent": self.run.is_sent})

    def _owes_start(self, history: History) -> bool:
        """Nobody can tell from weights whom they saw, so all pay who were not in that study."""
        earlier = self.binding.inherited
        assert earlier is not None
        was_in = earlier.studies and all(map(history.has, earlier.studies))
        return not (was_in or history.has(earlier.run))

    def _entry(self, run: Run) -> Entry:
        if self._has_ledger:
            return Entry(self.ledger.path, self.ledger.id, self.ledger.cap, run)
        return Entry(usable(self.binding.path), "", self.binding.cap or Cap(), run)
