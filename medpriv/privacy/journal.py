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
from medpriv.privacy.tables import checksum
from medpriv.support.files import write_atomically

FORMAT = 1
_TABLES = (
    "journal (format INTEGER, head TEXT)",
    "rows (fact TEXT, numbers BLOB, chain TEXT)",
    "counts (name TEXT PRIMARY KEY, count INTEGER, checksum TEXT)",
)
Fact = Mapping[str, Any]
Append = Callable[[Fact, bytes], None]


class Journal:
    """Hands each row to ``learn`` once, whichever process wrote it. A write creates the file."""

    def __init__(self, path: Path, learn: Append, forget: Callable[[], None]) -> None:
        self.path, self._learn, self._forget = path, learn, forget
        self._rows, self._head, self._lock = 0, "", RLock()

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self._lock:
            if self.path.exists():
                with database.transaction(self.path, write=False) as db:
                    self._catch_up(db)
            elif self._rows:
                self._start_again()
            yield

    @contextmanager
    def writing(self) -> Iterator[Append]:
        with self._lock, self._transaction() as db:

            def append(fact: Fact, numbers: bytes) -> None:
                head = _chain(self._head, text := json.dumps(fact), numbers)
                db.execute("INSERT INTO rows VALUES (?, ?, ?)", (text, numbers, head))
                db.execute("UPDATE journal SET head = ?", (head,))
                self._take(text, numbers, head)

            self._catch_up(db)
            yield append

    def count(self, name: str) -> int:
        """Return a counter. These change too often to be rows."""
        if not self.path.exists():
            return 0
        with database.transaction(self.path, write=False) as db:
            found = db.execute("SELECT count, checksum FROM counts WHERE name = ?", (name,))
            count, stated = found.fetchone() or (0, checksum([name, 0]))
            if stated != checksum([name, count]):
                raise DamageError("a count does not match its checksum")
            return int(count)

    def raise_count(self, name: str, count: int) -> None:
        with self._transaction() as db:
            db.execute(
                "INSERT INTO counts VALUES (?1, ?2, ?3) ON CONFLICT DO "
                "UPDATE SET count = ?2, checksum = ?3 WHERE count < ?2",
                (name, count, checksum([name, count])),
            )

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        if not self.path.exists():
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.path.with_name(f".{self.path.name}.lock")):
                if not self.path.exists():
                    write_atomically(self.path, _blank(), mode=0o600)
        with database.transaction(self.path, write=True) as db:
            yield db

    def _catch_up(self, db: sqlite3.Connection) -> None:
        version, head = db.execute("SELECT format, head FROM journal").fetchone() or (None, None)
        if version != FORMAT:
            raise sqlite3.DatabaseError(f"it says format {version}: upgrade medpriv")
        last = db.execute("SELECT chain FROM rows WHERE rowid = ?", (self._rows,)).fetchone()
        if self._rows and last != (self._head,):  # The file was replaced, or a write was undone.
            self._start_again()
        later = "SELECT fact, numbers, chain FROM rows WHERE rowid > ? ORDER BY rowid"
        for text, numbers, stated in db.execute(later, (self._rows,)):
            if stated != _chain(self._head, text, numbers):
                raise DamageError("a row does not match its checksum")
            self._take(text, numbers, stated)
        if head != self._head:
            raise DamageError("its last rows are missing")

    def _take(self, text: str, numbers: bytes, head: str) -> None:
        self._rows, self._head = self._rows + 1, head
        self._learn(json.loads(text), numbers)

    def _start_again(self) -> None:
        self._rows, self._head = 0, ""
        self._forget()


def _chain(head: str, text: object, numbers: object) -> str:
    return checksum([head, checksum(text), checksum(numbers)])


def _blank() -> bytes:
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        for table in _TABLES:
            db.execute(f"CREATE TABLE {table}")
        db.execute("INSERT INTO journal VALUES (?, '')", (FORMAT,))
        return db.serialize()
