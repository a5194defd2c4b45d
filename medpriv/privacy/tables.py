"""A ledger's tables, and the checksums that cover them.

A run's row holds the checksums of its charges and its patients, and has one of its own, as has
each answer. The ledger's row holds the total of the runs' and the notes' checksums, under a seal.
So all that is read can be checked, and a charge reads no other run and no earlier charge.
"""

import json
import secrets
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

from medpriv.privacy import format1
from medpriv.privacy.database import DamageError
from medpriv.privacy.events import AnyEvent, merge_repeats
from medpriv.privacy.people import Marks, Person
from medpriv.privacy.records import Answer, Cap, Charge, Position, Run, RunRow, chain, checksum, now

FORMAT = 3
_TABLES = (
    "ledger (format INTEGER, id TEXT, rule TEXT, max_epsilon REAL, max_delta REAL, key TEXT, "
    "total TEXT, seal TEXT)",
    "runs (id TEXT PRIMARY KEY, purpose TEXT, budget TEXT, started TEXT, released INTEGER, "
    "used REAL, charges_sum TEXT, patients_sum TEXT, answer_sum TEXT, about TEXT, own_sum TEXT)",
    "notes (note TEXT)",
    # Earlier formats have these two as well, so a migration copies no answer.
    "patients (run TEXT, hashes TEXT)",
    "charges (run TEXT, released INTEGER, used REAL, sampling_rate REAL, noise_multiplier REAL, "
    "count INTEGER, secure INTEGER, answer BLOB, PRIMARY KEY (run, released))",
)
_UNSEALED = "its cap or its runs do not match their checksum"
_DAMAGED_ANSWER = "a stored answer does not match its checksum"


class Tables:
    """What a ledger holds during one transaction. Nothing is returned unchecked."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db, self._total = db, _total([])
        self._earlier_rows: dict[str, RunRow] = {}
        match db.execute("SELECT * FROM ledger").fetchall():
            case [(3, str(name), str(rule), epsilon, delta, str(key), str(total), seal)]:
                self.format, self.id, self.cap, self.key = 3, name, Cap(epsilon, delta, rule), key
                self._total = total
                _require(seal == checksum([*self._header, total]), _UNSEALED)
            case [(2, str(name), "sum", epsilon, delta, str(key), seal)]:
                self.format, self.id, self.cap, self.key = 2, name, Cap(epsilon, delta, "sum"), key
                rows = db.execute("SELECT * FROM runs ORDER BY rowid").fetchall()
                _require(seal == checksum([self._header, rows]), _UNSEALED)
                self._earlier_rows = {row[0]: RunRow(*row) for row in rows}
            case [(1, str(name), "sum", epsilon, delta)]:
                self.format, self.id, self.cap, self.key = 1, name, Cap(epsilon, delta, "sum"), ""
                self._read_format1()
            case [(int(version), *_)] if version > FORMAT:
                raise sqlite3.DatabaseError(
                    f"it says format {version}: upgrade medpriv, or else it is damaged"
                )
            case _:
                raise DamageError("its first table is unreadable")

    def declared(self, run: str) -> Run | None:
        """Return a run without its charges."""
        return row.read() if (row := self._find(run)) else None

    def position(self, run: str) -> Position:
        return Position(row.released, row.used) if (row := self._find(run)) else Position()

    def lists(self) -> dict[str, str]:
        """Return each run's id, with a checksum that changes when it lists more patients."""
        return {row.id: row.patients_sum for row in self._everything()[0]}

    def notes(self) -> list[dict[str, Any]]:
        return list(map(json.loads, self._everything()[1]))

    def run(self, run: str) -> Run:
        row, charges = self._row(run), self._charges(run)
        is_whole = reduce(chain, charges, "") == row.charges_sum
        _require(is_whole, "a run's charges do not match their checksum")
        events = tuple(merge_repeats(charge.event() for charge in charges))
        return replace(row.read(), events=events, secure=all(each.secure for each in charges))

    def patients(self, run: str) -> list[Marks]:
        """Return the marks of each patient whom a run lists."""
        if not ((row := self._find(run)) and row.patients_sum):
            return []
        found = self._db.execute("SELECT hashes FROM patients WHERE run = ?", (run,)).fetchone()
        is_whole = found and checksum(found[0]) == row.patients_sum
        _require(is_whole, "a run's patients do not match their checksum")
        return [tuple(patient.split(",")) for patient in found[0].split()]

    def answer(self, run: str, released: int) -> Answer | None:
        """Return the answer that brought a run to this many noisy sums, if it is that far."""
        if not (row := self._find(run)) or row.released < released:
            return None
        columns = "answer, asked, answer_sum" if self.format == FORMAT else "answer, NULL, NULL"
        query = f"SELECT {columns} FROM charges WHERE run = ? AND released = ?"
        found = self._db.execute(query, (run, released)).fetchone()
        _require(found, "a charge is missing")
        values, asked, stated = found
        if self.format == 1:
            format1.require_readable(values)
        elif stated is None:  # It has no answer, or one from an earlier format.
            own = "" if values is None else checksum(values)
            _require(own == row.answer_sum and asked is None, _DAMAGED_ANSWER)
        else:
            _require(stated == _answer_sum(run, released, Answer(asked, values)), _DAMAGED_ANSWER)
        return Answer(asked or "", values)

    def enter(self, run: Run, patients: Sequence[Person]) -> None:
        """Add a run as started now, or list more patients in one that is here."""
        listed = {*self.patients(run.id)}
        if not self._find(run.id):
            self._migrate()
            self._insert(RunRow.of(replace(run, started=now())))
        elif not listed:  # A run that began without a list already counts for everybody.
            return
        keys = [self.key] if listed else []
        if new := {p.marks for p in patients if listed.isdisjoint((p.marks, p.keyed_marks(keys)))}:
            self._migrate()
            text = " ".join(sorted(map(",".join, listed | new)))
            self._db.execute("DELETE FROM patients WHERE run = ?", (run.id,))
            self._db.execute("INSERT INTO patients VALUES (?, ?)", (run.id, text))
            self._update(row := self._row(run.id), row._replace(patients_sum=checksum(text)))

    def add_note(self, note: Mapping[str, Any]) -> None:
        self._migrate()
        self._db.execute("INSERT INTO notes VALUES (?)", (text := json.dumps(note),))
        self._seal(checksum(text))

    def add_charge(
        self, run: str, after: Position, event: AnyEvent, secure: bool, answer: Answer | None
    ) -> None:
        self._migrate()
        row, charge = self._row(run), Charge.of(after, event, secure)
        insert = "INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?, ?, NULL, NULL, NULL)"
        self._db.execute(insert, (run, *charge))
        if answer:
            self._store(run, charge.released, answer)
        self._update(row, row.after(charge))

    def drop_large_answers(self, run: str, larger_than: int) -> int:
        """Keep only what was asked in those rounds, so that none can be answered again."""
        self._migrate()
        self._db.execute("PRAGMA secure_delete = ON")
        query = "SELECT released FROM charges WHERE run = ? AND length(answer) > ?"
        for (released,) in (found := self._db.execute(query, (run, larger_than)).fetchall()):
            if answer := self.answer(run, released):
                self._store(run, released, answer._replace(values=None))
        return len(found)

    @property
    def _header(self) -> tuple[object, ...]:
        return self.format, self.id, self.cap.rule, self.cap.epsilon, self.cap.delta, self.key

    def _find(self, run: str) -> RunRow | None:
        if self.format < FORMAT:
            return self._earlier_rows.get(run)
        if found := self._db.execute("SELECT * FROM runs WHERE id = ?", (run,)).fetchone():
            return _checked(found)
        # Only all the rows together can show that one is not lost.
        _require(run not in self.lists(), _UNSEALED)
        return None

    def _row(self, run: str) -> RunRow:
        if not (row := self._find(run)):
            raise DamageError("a run is missing, so it may be an older copy")
        return row

    def _everything(self) -> tuple[list[RunRow], list[str]]:
        if self.format < FORMAT:
            return list(self._earlier_rows.values()), []
        found = self._db.execute("SELECT * FROM runs ORDER BY rowid").fetchall()
        notes = [note for (note,) in self._db.execute("SELECT note FROM notes ORDER BY rowid")]
        rows, sums = list(map(_checked, found)), [row[-1] for row in found]
        _require(_total([*sums, *map(checksum, notes)]) == self._total, _UNSEALED)
        return rows, notes

    def _charges(self, run: str) -> list[Charge]:
        query = (
            "SELECT released, used, sampling_rate, noise_multiplier, count, secure FROM charges "
            "WHERE run = ? ORDER BY released"
        )
        return [Charge(*row) for row in self._db.execute(query, (run,))]

    def _insert(self, row: RunRow) -> None:
        self._db.execute(f"INSERT INTO runs VALUES (?{', ?' * len(row)})", (*row, checksum(row)))
        self._seal(checksum(row))

    def _update(self, old: RunRow, new: RunRow) -> None:
        self._db.execute(
            "UPDATE runs SET released = ?, used = ?, charges_sum = ?, patients_sum = ?, "
            "own_sum = ? WHERE id = ?",
            (new.released, new.used, new.charges_sum, new.patients_sum, checksum(new), new.id),
        )
        self._seal(checksum(new), f"-{checksum(old)}")

    def _seal(self, *changes: str) -> None:
        """Change the total only by what was written, so that damage elsewhere stays visible."""
        self._total = total = _total([self._total, *changes])
        seal = checksum([*self._header, total])
        self._db.execute("UPDATE ledger SET total = ?, seal = ?", (total, seal))

    def _store(self, run: str, released: int, answer: Answer) -> None:
        self._db.execute(
            "UPDATE charges SET asked = ?, answer = ?, answer_sum = ? "
            "WHERE run = ? AND released = ?",
            (*answer, _answer_sum(run, released, answer), run, released),
        )

    def _read_format1(self) -> None:
        budgets = []
        with format1.as_damage():
            for columns in format1.run_rows(self._db):
                row, charges = RunRow(*columns), self._charges(columns[0])
                budgets.append(row.read().budget)
                steps = [(c.event(), c.released, c.used, c.secure) for c in charges]
                format1.require_consistent(budgets[-1], steps)
                self._earlier_rows[row.id] = reduce(RunRow.after, charges, row)
            format1.require_within(self.cap.epsilon, [budget.epsilon for budget in budgets])
            format1.require_within(self.cap.delta, [budget.delta for budget in budgets])

    def _migrate(self) -> None:
        """Turn an earlier format into this one, inside the transaction of the first write."""
        if self.format == FORMAT:
            return
        rows = self._earlier_rows
        for run, row in rows.items() if self.format == 1 else ():
            if row.released and (answer := self.answer(run, row.released)) and answer.values:
                rows[run] = row._replace(answer_sum=checksum(answer.values))
        self._db.execute("DROP TABLE ledger")
        self._db.execute("DROP TABLE runs")
        self.format = FORMAT
        _create_tables(self._db, self._header)
        for row in rows.values():
            self._insert(row)


def blank_ledger(cap: Cap) -> bytes:
    limits = (None if limit is None else float(limit) for limit in (cap.epsilon, cap.delta))
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        _create_tables(db, (FORMAT, secrets.token_hex(16), cap.rule, *limits, ""))
        return db.serialize()


def _create_tables(db: sqlite3.Connection, header: tuple[object, ...]) -> None:
    for table in _TABLES:
        db.execute(f"CREATE TABLE IF NOT EXISTS {table}")
    for column in ("asked", "answer_sum"):
        db.execute(f"ALTER TABLE charges ADD {column} TEXT")
    sealed = [*header, _total([])]
    db.execute("INSERT INTO ledger VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (*sealed, checksum(sealed)))


@lru_cache(maxsize=1024)
def _checked(columns: tuple[Any, ...]) -> RunRow:
    _require(checksum(columns[:-1]) == columns[-1], _UNSEALED)
    return RunRow(*columns[:-1])


def _total(checksums: Iterable[str]) -> str:
    return f"{sum(int(each, 16) for each in checksums) % 2**256:064x}"


def _answer_sum(run: str, released: int, answer: Answer) -> str:
    return checksum([run, released, answer.asked, checksum(answer.values)])


def _require(condition: object, finding: str) -> None:
    if not condition:
        raise DamageError(finding)
