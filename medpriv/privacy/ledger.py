"""The durable record of every noisy sum that was drawn from one site's patients.

A ledger is one SQLite file. Its transactions give the lock between processes, survive a torn
write, and commit a charge together with its answer. Spending is only ever added.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from medpriv.privacy import database
from medpriv.privacy.records import Cap, Position, Run
from medpriv.privacy.tables import Tables, blank_ledger
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically

MAX_ANSWER_BYTES = 900_000_000  # SQLite holds at most 1e9 in one value.
#: Ledgers of a whole study. Their runs are also in the sites' ledgers, which know the patients.
AGGREGATOR, POOLED = "study.aggregator", "study.pooled"
#: Lists the patients whom a study made public, or learned from without noise.
EXPOSED = "study.exposed"


class Ledger:
    """An existing ledger file."""

    def __init__(self, path: Path, *, only_to_read: bool = False) -> None:
        """Checking every page takes time. A reader can rely on the checksums, if there are any."""
        self.path = usable(path)
        with database.transaction(self.path, write=False) as db:
            tables = Tables(db)
            if tables.format == 1 or not only_to_read:
                database.require_whole_pages(db, self.path)
                tables.lists()
        self.id, self.cap = tables.id, tables.cap
        database.warn_if_on_network(self.path.parent)

    @classmethod
    def open_or_create(cls, path: Path, cap: Cap | None = None) -> "Ledger":
        """Open a ledger. Its cap is fixed at creation; naming another later is an error."""
        if not usable(path).exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(path.with_name(f".{path.name}.lock")):
                if not path.exists():
                    write_atomically(path, blank_ledger(cap or Cap()), mode=0o600)
        ledger = cls(path)
        ledger.require_cap(cap)
        return ledger

    def require_cap(self, cap: Cap | None) -> None:
        if cap not in (None, self.cap):
            raise MedprivError(
                f"{self.path}: the lifetime cap was fixed at {str(self.cap) or 'none'} when this "
                "ledger was created. Remove the new cap."
            )

    @contextmanager
    def tables(self, *, write: bool = False) -> Iterator[Tables]:
        """Read and check the file again, as it may have been damaged since it was opened."""
        with database.transaction(self.path, write=write) as db:
            tables = Tables(db)
            if tables.id != self.id:
                raise sqlite3.DatabaseError("another ledger has taken its place")
            yield tables

    def declared(self, run: str) -> Run | None:
        with self.tables() as tables:
            return tables.declared(run)

    def position(self, run: str) -> Position:
        with self.tables() as tables:
            return tables.position(run)

    def runs(self) -> list[Run]:
        with self.tables() as tables:
            return list(map(tables.run, tables.lists()))


def ledgers_in(folder: Path, *, below: bool = False) -> list[Path]:
    found = (folder.rglob if below else folder.glob)("[!.]*.ledger")
    return sorted((path for path in found if is_of_patients(path) and not path.is_dir()), key=str)


def is_of_patients(path: Path) -> bool:
    return path.stem not in (AGGREGATOR, POOLED)


def usable(path: Path) -> Path:
    if "\0" in str(path):
        raise MedprivError(f"{str(path)!r}: a ledger's path cannot hold a NUL. Remove it.")
    return path.absolute()
