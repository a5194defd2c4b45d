"""The durable record of everything that one site has released.

A ledger is one SQLite file. Its transactions give the lock between processes, survive a torn
write, and commit a charge together with its answer. Rows are only ever added.
"""

import json
import math
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from medpriv._errors import BudgetError, MedprivError
from medpriv._files import write_atomically
from medpriv.privacy.budget import Budget, budget_from_dict, budget_to_dict, continues
from medpriv.privacy.events import AnyEvent, Event, PureEvent, merge_repeats

FORMAT = 1
MAX_ANSWER_BYTES = 900_000_000  # SQLite holds at most 1e9 in one value.
_SCHEMA = """
CREATE TABLE ledger (format INTEGER, id TEXT, rule TEXT, max_epsilon REAL, max_delta REAL);
CREATE TABLE runs (id TEXT PRIMARY KEY, purpose TEXT, budget TEXT, started TEXT);
CREATE TABLE charges (
    run TEXT, released INTEGER, used REAL, sampling_rate REAL, noise_multiplier REAL,
    count INTEGER, secure INTEGER, answer BLOB, PRIMARY KEY (run, released));
"""


@dataclass(frozen=True)
class Cap:
    """The most that all of a ledger's runs may declare together. ``None`` sets no limit."""

    epsilon: float | None = None
    delta: float | None = None


@dataclass(frozen=True)
class Run:
    """A run that has released something."""

    id: str
    purpose: str
    budget: Budget
    events: tuple[AnyEvent, ...]
    secure: bool
    started: str


class Position(NamedTuple):
    """How far a run is: the releases charged, and the share of its budget that they used."""

    released: int = 0
    used: float = 0.0


class Ledger:
    """An existing ledger file. Its runs' declared epsilons and deltas add up."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        with self.transaction() as db:
            version, self.id, rule, *cap = db.execute("SELECT * FROM ledger").fetchone()
            if (version, rule) != (FORMAT, "sum"):
                raise MedprivError(f"{path}: this ledger's format is too new. Upgrade medpriv.")
            # SQLite would read the missing end of a page as zeros.
            whole = self.path.stat().st_size % db.execute("PRAGMA page_size").fetchone()[0] == 0
            if not whole or db.execute("PRAGMA quick_check").fetchone() != ("ok",):
                raise sqlite3.DatabaseError("its pages are inconsistent")
        self.cap = Cap(*cap)

    @classmethod
    def open_or_create(cls, path: Path, cap: Cap | None = None) -> "Ledger":
        """Open a ledger. Its cap is fixed at creation; naming another later is an error."""
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                write_atomically(path, _blank_ledger(cap or Cap()), mode=0o600)
        ledger = cls(path)
        ledger.require_cap(cap)
        return ledger

    def require_cap(self, cap: Cap | None) -> None:
        if cap not in (None, self.cap):
            raise MedprivError(
                f"{self.path}: the lifetime cap was fixed at epsilon {self.cap.epsilon}, delta "
                f"{self.cap.delta} when this ledger was created. Remove the new cap."
            )

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Hold the ledger's lock. What was written is on disk when the block has ended."""
        try:
            uri = f"{self.path.as_uri()}?mode=rw"
            with closing(sqlite3.connect(uri, uri=True, timeout=60, isolation_level=None)) as db:
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute("BEGIN IMMEDIATE")
                yield db
                db.execute("COMMIT")
        except sqlite3.Error as error:
            cause = error if self.path.exists() else "the file is missing"
            raise MedprivError(
                f"{self.path}: the privacy ledger cannot be used ({cause}), so nothing more is "
                "released. Repair the cause; a new ledger would forget what was spent."
            ) from error

    def runs(self) -> list[Run]:
        with self.transaction() as db:
            rows = db.execute("SELECT * FROM runs ORDER BY rowid").fetchall()
            return [_read_run(db, *row) for row in rows]

    def account(self, run: str, budget: Budget, purpose: str) -> "Account":
        """Start or resume a run. It counts against the cap from its first charge."""
        budget.verify()
        account = Account(self, run, budget, purpose)
        with self.transaction() as db:
            account.check_room(db)
        return account


@dataclass(frozen=True)
class Account:
    """One run's part of a ledger."""

    ledger: Ledger
    run: str
    budget: Budget
    purpose: str

    def position(self) -> Position:
        with self.ledger.transaction() as db:
            return self._position(db)

    def require_at_least(self, released: int) -> None:
        """Refuse a ledger that knows less than the caller's own files show."""
        if self.position().released < released:
            raise MedprivError(
                f"{self.ledger.path}: this ledger knows less than was released. Restore the latest."
            )

    def reserve(self) -> None:
        """Count the whole budget against this ledger, for releases that another one records."""
        with self.ledger.transaction() as db:
            self._enter(db)

    def stored_answer(self) -> bytes | None:
        with self.ledger.transaction() as db:
            return self._stored_answer(db)

    def charge(self, event: AnyEvent, *, secure: bool, answer: bytes | None = None) -> bytes | None:
        """Record a release durably, or refuse it.

        A run stores at most one answer, in the same write as its charge. Offering a second one
        costs nothing and returns the first.
        """
        with self.ledger.transaction() as db:
            if answer is not None and (earlier := self._stored_answer(db)) is not None:
                return earlier
            released, used = self._position(db)
            self._enter(db)
            if not self.budget.admits(event, released, used):
                raise BudgetError(
                    f"{self.ledger.path}: this release is outside the run's budget of epsilon "
                    f"{self.budget.epsilon:g}, so it was refused."
                )
            after = Position(released + event.count, used + self.budget.share(event))
            rate = event.sampling_rate if isinstance(event, Event) else None
            numbers = (rate, event.noise_multiplier, event.count)
            db.execute(
                "INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (self.run, *after, *numbers, secure, answer),
            )
        return answer

    def check_room(self, db: sqlite3.Connection) -> None:
        """Refuse a known run whose budget has changed, and a new one that would pass the cap."""
        known = db.execute("SELECT budget FROM runs WHERE id = ?", (self.run,)).fetchone()
        if known:
            if not continues(self.budget, budget_from_dict(json.loads(known[0]))):
                raise BudgetError(f"{self.ledger.path}: this run began with another budget.")
            return
        earlier = [json.loads(row[0]) for row in db.execute("SELECT budget FROM runs")]
        for name in ("epsilon", "delta"):
            spent, asked = math.fsum(run[name] for run in earlier), getattr(self.budget, name)
            cap = getattr(self.ledger.cap, name)
            if cap is not None and spent + asked > cap * (1 + 1e-12):
                raise BudgetError(
                    f"{self.ledger.path}: {name} {spent:g} of the lifetime cap of {cap:g} is "
                    f"spent, and this run asks for {asked:g} more. At most {cap - spent:g} is left."
                )

    def _enter(self, db: sqlite3.Connection) -> None:
        self.check_room(db)
        row = (self.run, self.purpose, json.dumps(budget_to_dict(self.budget)))
        db.execute("INSERT OR IGNORE INTO runs VALUES (?, ?, ?, datetime('now'))", row)

    def _position(self, db: sqlite3.Connection) -> Position:
        query = "SELECT released, used FROM charges WHERE run = ? ORDER BY released DESC LIMIT 1"
        return Position(*db.execute(query, (self.run,)).fetchone() or ())

    def _stored_answer(self, db: sqlite3.Connection) -> bytes | None:
        query = "SELECT answer FROM charges WHERE run = ? AND answer IS NOT NULL"
        row = db.execute(query, (self.run,)).fetchone()
        return row[0] if row else None


def _blank_ledger(cap: Cap) -> bytes:
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        db.executescript(_SCHEMA)
        row = (FORMAT, secrets.token_hex(16), cap.epsilon, cap.delta)
        db.execute("INSERT INTO ledger VALUES (?, ?, 'sum', ?, ?)", row)
        return db.serialize()


def _read_run(db: sqlite3.Connection, run: str, purpose: str, budget: str, started: str) -> Run:
    rows = db.execute(
        "SELECT sampling_rate, noise_multiplier, count, secure FROM charges "
        "WHERE run = ? ORDER BY released",
        (run,),
    ).fetchall()
    # A pure event is stored without a sampling rate.
    events = tuple(
        merge_repeats(Event(*row[:3]) if row[0] else PureEvent(*row[1:3]) for row in rows)
    )
    secure = all(row[3] for row in rows)
    return Run(run, purpose, budget_from_dict(json.loads(budget)), events, secure, started)
