"""The file behind a home's register: rows that are only ever added, each chained to the last."""

import json
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from threading import RLock
from typing import Any

from filelock import FileLock

from medpriv.privacy import database
from medpriv.privacy.database import DamageError
from medpriv.privacy.records import checksum
from medpriv.support.errors import MedprivError
from medpriv.support.files import DISK_IS_FULL, write_atomically

FORMAT = 1
_TABLES = (
    "journal (format INTEGER, head TEXT)",
    "rows (fact TEXT, numbers BLOB, chain TEXT)",
    "counts (name TEXT PRIMARY KEY, count INTEGER, checksum TEXT)",
)
_OUT_OF_REACH = ("SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_IOERR", "SQLITE_PERM", "SQLITE_READONLY")
Fact = Mapping[str, Any]
Append = Callable[[Fact, bytes], None]


class Journal:
    """Hands each row to ``learn`` once, whichever process wrote it. A write creates the file.

    No ledger may be open while it is used, nor opened in ``writing``: two processes could then
    each wait for the other's file.
    """

    def __init__(self, path: Path, learn: Append, forget: Callable[[], None]) -> None:
        self.path, self._learn, self._forget, self._lock = path, learn, forget, RLock()
        self._rows, self._head, self._counters = 0, "", set[str]()
        forget()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Learn the new rows, and keep other threads from adding any."""
        with self._lock:
            if self.path.exists():
                with self._transaction(write=False):
                    pass
            elif self._rows:
                self._start_again()
            yield

    @contextmanager
    def writing(self) -> Iterator[Append]:
        with self._transaction(write=True) as db:
            yield lambda fact, numbers: self._append(db, fact, numbers)

    def count(self, name: str) -> int:
        """Return a counter. These change too often to be rows."""
        if not self.path.exists():
            return 0
        with self._transaction(write=False) as db:
            return self._count(db, name)

    def raise_count(self, name: str, count: int) -> None:
        with self._transaction(write=True) as db:
            if count > self._count(db, name):
                if name not in self._counters:  # This row shows that there must be a count.
                    self._append(db, {"counter": name}, b"")
                row = name, count, checksum([name, count])
                db.execute("REPLACE INTO counts VALUES (?, ?, ?)", row)

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                if write and not self.path.exists():
                    self._create()
                with database.transaction(self.path, write=write) as db:
                    self._catch_up(db)
                    yield db
            except BaseException as error:
                self._start_again()  # What it has learned may be half a row, or undone.
                cause = error.__cause__
                is_sqlite = isinstance(cause, sqlite3.Error | UnicodeDecodeError)
                if is_sqlite and DISK_IS_FULL not in str(error):
                    raise self._unusable(cause) from cause
                raise

    def _unusable(self, cause: object) -> MedprivError:
        remedy = (
            "Restore it from a backup, or else move it away. Either way, it is filled up again "
            "from the ledgers. Keep those: they hold what was spent."
        )
        if (getattr(cause, "sqlite_errorname", None) or "").startswith(_OUT_OF_REACH):
            remedy = "Repair the cause, and run the same command again."
        return MedprivError(
            f"{self.path}: the register of the privacy ledgers cannot be used "
            f"({ascii(str(cause))[1:-1][:200]}), so nothing more is sent out. {remedy}"
        )

    def _create(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self.path.with_name(f".{self.path.name}.lock")):
            if not self.path.exists():
                # SQLite would roll a lost register's torn write back into this one.
                Path(f"{self.path}-journal").unlink(missing_ok=True)
                write_atomically(self.path, _blank(), mode=0o600)

    def _catch_up(self, db: sqlite3.Connection) -> None:
        version, head = db.execute("SELECT format, head FROM journal").fetchone() or (None, None)
        if version != FORMAT:
            raise sqlite3.DatabaseError(
                f"it says format {version}: upgrade medpriv, or else it is damaged"
            )
        last = db.execute("SELECT chain FROM rows WHERE rowid = ?", (self._rows,)).fetchone()
        if self._rows and last != (self._head,):  # Another file has taken its place.
            self._start_again()
        later = "SELECT fact, numbers, chain FROM rows WHERE rowid > ? ORDER BY rowid"
        for text, numbers, stated in db.execute(later, (self._rows,)):
            if stated != _chain(self._head, text, numbers):
                raise DamageError("a row does not match its checksum")
            self._take(text, numbers, stated)
        if head != self._head:
            raise DamageError("its last rows are missing")

    def _append(self, db: sqlite3.Connection, fact: Fact, numbers: bytes) -> None:
        head = _chain(self._head, text := json.dumps(fact), numbers)
        db.execute("INSERT INTO rows VALUES (?, ?, ?)", (text, numbers, head))
        db.execute("UPDATE journal SET head = ?", (head,))
        self._take(text, numbers, head)

    def _take(self, text: str, numbers: bytes, head: str) -> None:
        self._rows, self._head = self._rows + 1, head
        if "counter" in (fact := json.loads(text)):
            self._counters.add(fact["counter"])
        else:
            self._learn(fact, numbers)

    def _count(self, db: sqlite3.Connection, name: str) -> int:
        if name not in self._counters:
            return 0
        found = db.execute("SELECT count, checksum FROM counts WHERE name = ?", (name,)).fetchone()
        if not found or found[1] != checksum([name, found[0]]):
            raise DamageError("a count does not match its checksum")
        return int(found[0])

    def _start_again(self) -> None:
        self._rows, self._head, self._counters = 0, "", set[str]()
        self._forget()


def _chain(head: str, text: object, numbers: object) -> str:
    # Damage can change a value's type, which its repr then shows.
    return checksum(f"{head} {checksum(numbers)} {text!r}".encode())


def _blank() -> bytes:
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        for table in _TABLES:
            db.execute(f"CREATE TABLE {table}")
        db.execute("INSERT INTO journal VALUES (?, '')", (FORMAT,))
        return db.serialize()
