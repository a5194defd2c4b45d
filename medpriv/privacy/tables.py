"""A ledger's tables, and the checksums that cover them.

One checksum, the seal, covers the ledger's own row, its notes and each run's row. A run's row holds
the checksums of its charges and its patients, and an answer has its own. So everything that is read
can be checked, and adding a charge does not require reading the earlier ones.
"""

import hashlib
import json
import secrets
import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from functools import reduce
from typing import Any, NamedTuple

from medpriv.privacy import format1
from medpriv.privacy.budget import Budget, budget_from_dict
from medpriv.privacy.database import DamageError
from medpriv.privacy.events import AnyEvent, Event, PureEvent, merge_repeats
from medpriv.privacy.people import Marks

FORMAT = 3

_SEALED_TABLES = (
    "ledger (format INTEGER, id TEXT, rule TEXT, max_epsilon REAL, max_delta REAL, key TEXT, "
    "seal TEXT)",
    "runs (id TEXT, purpose TEXT, budget TEXT, started TEXT, released INTEGER, used REAL, "
    "charges_sum TEXT, patients_sum TEXT, answer_sum TEXT, about TEXT)",
    "notes (note TEXT)",
)
# Earlier formats have these tables too, so a migration copies no answer.
_KEPT_TABLES = (
    "patients (run TEXT, hashes TEXT)",
    "charges (run TEXT, released INTEGER, used REAL, sampling_rate REAL, noise_multiplier REAL, "
    "count INTEGER, secure INTEGER, answer BLOB, PRIMARY KEY (run, released))",
)


@dataclass(frozen=True)
class Cap:
    """The most that a patient may spend in all their runs. ``None`` sets no limit."""

    epsilon: float | None = None
    delta: float | None = None
    #: How runs are counted against it. A ledger keeps the rule that it was created with.
    rule: str = field(default="filters", compare=False)

    @classmethod
    def given(cls, epsilon: float | None, delta: float | None) -> "Cap | None":
        return cls(epsilon, delta) if epsilon or delta else None

    def __str__(self) -> str:
        limits = {"epsilon": self.epsilon, "delta": self.delta}
        return " and ".join(f"{name} {limit:g}" for name, limit in limits.items() if limit)


@dataclass(frozen=True)
class Run:
    """A run's budget, and the noisy sums charged to it so far."""

    id: str
    budget: Budget
    purpose: str = ""
    events: tuple[AnyEvent, ...] = ()
    secure: bool = True
    started: str = field(default_factory=lambda: now())
    #: ``study``, the ``starts`` that it built on, and the ``site`` if its answers were sent out.
    about: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def study(self) -> str:
        """A study is one run in each of its ledgers, and more if it validates or exposes."""
        return str(self.about.get("study", self.id))


class Answer(NamedTuple):
    """What a round gave, and the hash of what was asked in it."""

    asked: str
    #: ``None`` if the round was paid for, but its values were never made or are no longer kept.
    values: bytes | None


def now() -> str:
    return f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S}"


class Position(NamedTuple):
    """How far a run is: how many noisy sums it drew, and what share of its budget they used."""

    released: int = 0
    used: float = 0.0


class _RunRow(NamedTuple):
    """A row of the table ``runs``. An empty checksum means that there is nothing to check."""

    id: str
    purpose: str
    budget: str
    started: str
    released: int = 0
    used: float = 0.0
    charges_sum: str = ""
    patients_sum: str = ""
    #: Of the one answer that a run of an earlier format may have.
    answer_sum: str = ""
    about: str = "{}"

    def read_budget(self) -> Budget:
        return budget_from_dict(json.loads(self.budget))

    def read(self) -> Run:
        about = json.loads(self.about)
        return Run(self.id, self.read_budget(), self.purpose, started=self.started, about=about)


class _Charge(NamedTuple):
    """A row of the table ``charges``, without its run and its answer."""

    released: int
    used: float
    #: A pure event has none.
    sampling_rate: float | None
    noise_multiplier: float
    repeats: int
    secure: int

    def event(self) -> AnyEvent:
        if self.sampling_rate is None:
            return PureEvent(self.noise_multiplier, self.repeats)
        return Event(self.sampling_rate, self.noise_multiplier, self.repeats)


class Tables:
    """What a ledger holds during one transaction. Nothing is returned unchecked."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db, self._notes = db, list[tuple[str]]()
        match db.execute("SELECT * FROM ledger").fetchall():
            case [(2 | 3 as version, str(name), str(rule), epsilon, delta, str(key), seal)]:
                self.id, self.cap, self.key = name, Cap(epsilon, delta, rule), key
                self._format = version
                rows = db.execute("SELECT * FROM runs ORDER BY rowid").fetchall()
                if version > 2:
                    self._notes = db.execute("SELECT * FROM notes ORDER BY rowid").fetchall()
                if seal != self._seal(rows):
                    raise DamageError("its cap or its runs do not match their checksum")
                self._runs = {row[0]: _RunRow(*row) for row in rows}
            case [(1, str(name), "sum", epsilon, delta)]:
                self.id, self.cap, self.key = name, Cap(epsilon, delta, "sum"), ""
                self._format = 1
                self._read_format1()
            case [(int(version), *_)] if version > FORMAT:
                raise sqlite3.DatabaseError(
                    f"it says format {version}: upgrade medpriv, or else it is damaged"
                )
            case _:
                raise DamageError("its first table is unreadable")

    def declared(self, run: str) -> Run | None:
        """Return a run without its charges."""
        return self._runs[run].read() if run in self._runs else None

    def position(self, run: str) -> Position:
        row = self._runs.get(run)
        return Position(row.released, row.used) if row else Position()

    def lists(self) -> dict[str, str]:
        """Return each run's id, with a checksum that changes when it lists more patients."""
        return {run: row.patients_sum for run, row in self._runs.items()}

    def run(self, run: str) -> Run:
        if reduce(_chain, charges := self._charges(run), "") != self._runs[run].charges_sum:
            raise DamageError("a run's charges do not match their checksum")
        events = tuple(merge_repeats(charge.event() for charge in charges))
        secure = all(charge.secure for charge in charges)
        return replace(self._runs[run].read(), events=events, secure=secure)

    def patients(self, run: str) -> list[Marks]:
        """Return the marks of each patient whom a run lists."""
        if run not in self._runs or not (expected := self._runs[run].patients_sum):
            return []
        found = self._db.execute("SELECT hashes FROM patients WHERE run = ?", (run,)).fetchone()
        if not found or checksum(found[0]) != expected:
            raise DamageError("a run's patients do not match their checksum")
        return [tuple(patient.split(",")) for patient in found[0].split()]

    def notes(self) -> list[dict[str, Any]]:
        return [json.loads(note) for (note,) in self._notes]

    def answer(self, run: str, released: int) -> Answer | None:
        """Return the answer that brought a run to this many noisy sums, if it is that far."""
        if self.position(run).released < released:
            return None
        columns = "answer, asked, answer_sum" if self._format > 2 else "answer, NULL, NULL"
        query = f"SELECT {columns} FROM charges WHERE run = ? AND released = ?"
        if not (found := self._db.execute(query, (run, released)).fetchone()):
            raise DamageError("a charge is missing")
        values, asked, stated = found
        if self._format == 1:
            format1.require_readable(values)
        elif stated is None:
            if ((values and checksum(values)) or "") != self._runs[run].answer_sum or asked:
                raise DamageError("a stored answer does not match its checksum")
        elif stated != _answer_sum(run, released, Answer(asked, values)):
            raise DamageError("a stored answer does not match its checksum")
        return Answer(asked or "", values)

    def add_run(self, run: Run) -> None:
        self._migrate()
        budget, about = json.dumps(asdict(run.budget)), json.dumps(run.about)
        self._save(_RunRow(run.id, run.purpose, budget, run.started, about=about))

    def add_patients(self, run: str, patients: Iterable[Marks]) -> None:
        self._migrate()
        listed = " ".join(sorted(map(",".join, {*patients, *self.patients(run)})))
        self._db.execute("DELETE FROM patients WHERE run = ?", (run,))
        self._db.execute("INSERT INTO patients VALUES (?, ?)", (run, listed))
        self._save(self._runs[run]._replace(patients_sum=checksum(listed)))

    def add_note(self, note: Mapping[str, Any]) -> None:
        self._migrate()
        self._notes.append((json.dumps(note),))
        self._db.execute("INSERT INTO notes VALUES (?)", self._notes[-1])
        self._save()

    def add_charge(
        self, run: str, after: Position, event: AnyEvent, secure: bool, answer: Answer | None
    ) -> None:
        self._migrate()
        # Convert to the types that SQLite will give back, or the checksum would not match.
        rate = float(event.sampling_rate) if isinstance(event, Event) else None
        released, used = int(after.released), float(after.used)
        noise, count = float(event.noise_multiplier), int(event.count)
        charge = _Charge(released, used, rate, noise, count, int(secure))
        insert = "INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?, ?, NULL, NULL, NULL)"
        self._db.execute(insert, (run, *charge))
        if answer:
            self._store(run, released, answer)
        self._save(_after(self._runs[run], charge))

    def drop_large_answers(self, run: str, larger_than: int) -> None:
        """Keep only what was asked in those rounds, so that none can be answered again."""
        self._migrate()
        query = "SELECT released, asked FROM charges WHERE run = ? AND length(answer) > ?"
        for released, asked in self._db.execute(query, (run, larger_than)).fetchall():
            self._store(run, released, Answer(asked, None))

    def _store(self, run: str, released: int, answer: Answer) -> None:
        self._db.execute(
            "UPDATE charges SET asked = ?, answer = ?, answer_sum = ? "
            "WHERE run = ? AND released = ?",
            (*answer, _answer_sum(run, released, answer), run, released),
        )

    def _save(self, *rows: _RunRow) -> None:
        """Write runs' rows and the seal. Sealing values from memory keeps damage visible."""
        for row in rows:
            self._runs[row.id] = row
            place, marks = list(self._runs).index(row.id) + 1, ", ?" * len(row)
            insert = f"REPLACE INTO runs (rowid, {', '.join(row._fields)}) VALUES (?{marks})"
            self._db.execute(insert, (place, *row))
        self._db.execute("UPDATE ledger SET seal = ?", (self._seal(list(self._runs.values())),))

    def _seal(self, rows: list[Any]) -> str:
        return checksum([self._header(), rows, *self._notes])

    def _header(self) -> tuple[object, ...]:
        return self._format, self.id, self.cap.rule, self.cap.epsilon, self.cap.delta, self.key

    def _charges(self, run: str) -> list[_Charge]:
        query = (
            "SELECT released, used, sampling_rate, noise_multiplier, count, secure FROM charges "
            "WHERE run = ? ORDER BY released"
        )
        return [_Charge(*row) for row in self._db.execute(query, (run,))]

    def _read_format1(self) -> None:
        self._runs = {}
        with format1.as_damage():
            for columns in format1.run_rows(self._db):
                row, charges = _RunRow(*columns), self._charges(columns[0])
                steps = [(c.event(), c.released, c.used, c.secure) for c in charges]
                format1.require_consistent(row.read_budget(), steps)
                self._runs[row.id] = reduce(_after, charges, row)
            budgets = [row.read_budget() for row in self._runs.values()]
            format1.require_within(self.cap.epsilon, [budget.epsilon for budget in budgets])
            format1.require_within(self.cap.delta, [budget.delta for budget in budgets])

    def _migrate(self) -> None:
        """Turn an earlier format into this one, inside the transaction of the first write."""
        if self._format == FORMAT:
            return
        for run, row in self._runs.items() if self._format == 1 else ():
            if row.released and (answer := self.answer(run, row.released)) and answer.values:
                self._runs[run] = row._replace(answer_sum=checksum(answer.values))
        self._db.execute("DROP TABLE ledger")
        self._db.execute("DROP TABLE runs")
        self._format = FORMAT
        _create_tables(self._db, self._header())
        self._save(*self._runs.values())


def blank_ledger(cap: Cap) -> bytes:
    limits = (None if limit is None else float(limit) for limit in (cap.epsilon, cap.delta))
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        _create_tables(db, (FORMAT, secrets.token_hex(16), cap.rule, *limits, ""))
        return db.serialize()


def _create_tables(db: sqlite3.Connection, header: tuple[object, ...]) -> None:
    for table in (*_SEALED_TABLES, *_KEPT_TABLES):
        db.execute(f"CREATE TABLE IF NOT EXISTS {table}")
    for column in ("asked", "answer_sum"):
        db.execute(f"ALTER TABLE charges ADD {column} TEXT")
    db.execute("INSERT INTO ledger VALUES (?, ?, ?, ?, ?, ?, ?)", (*header, checksum([header, []])))


def _answer_sum(run: str, released: int, answer: Answer) -> str:
    return checksum([run, released, answer.asked, checksum(answer.values)])


def _after(row: _RunRow, charge: _Charge) -> _RunRow:
    chained = _chain(row.charges_sum, charge)
    return row._replace(released=charge.released, used=charge.used, charges_sum=chained)


def _chain(earlier: str, charge: _Charge) -> str:
    return checksum([earlier, charge])


def checksum(value: object) -> str:
    # Damage can turn any value into bytes, which JSON does not know.
    content = value if isinstance(value, bytes) else json.dumps(value, default=repr).encode()
    return hashlib.sha256(content).hexdigest()
