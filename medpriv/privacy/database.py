"""A ledger's SQLite file: opening it durably, and saying where its lock cannot be trusted."""

import logging
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path, PurePath
from urllib.parse import quote

import psutil

from medpriv.support.errors import MedprivError
from medpriv.support.files import DISK_IS_FULL, free_bytes

_NETWORK_KINDS = re.compile(
    r"nfs\d?|cifs|smb.*|afpfs|webdav|9p|afs|ceph|lustre|gpfs|beegfs|vboxsf|drvfs|fuse\..+"
)


class DamageError(sqlite3.DatabaseError):
    """The file's content is not what was written."""

    def __init__(self, finding: str) -> None:
        super().__init__(f"it is damaged: {finding}")


@contextmanager
def transaction(path: Path, *, write: bool) -> Iterator[sqlite3.Connection]:
    """Give one consistent view. A writer holds the lock, and its rows are on disk at the end."""
    try:
        with closing(sqlite3.connect(uri(path), uri=True, timeout=60, isolation_level=None)) as db:
            db.execute("PRAGMA synchronous = EXTRA")
            db.execute("PRAGMA fullfsync = ON")  # A plain fsync on macOS stops at the cache.
            db.execute("PRAGMA cell_size_check = ON")
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield db
            db.execute("COMMIT" if write else "ROLLBACK")
    # SQLite's complaint about a damaged schema quotes it, and then may not be UTF-8.
    except (sqlite3.Error, UnicodeDecodeError) as error:
        if _is_for_lack_of_room(error, path):
            raise MedprivError(
                f"{path}: {DISK_IS_FULL}. Nothing more is sent out until then. Keep the ledger "
                "and its journal: a new ledger would forget what was spent."
            ) from error
        cause = ascii(str(error))[1:-1][:200] if path.exists() else "the file is missing"
        raise MedprivError(
            f"{path}: the privacy ledger cannot be used ({cause}), so nothing more is sent out. "
            "Repair the cause or restore the latest copy; a new ledger would forget what was spent."
        ) from error


def _is_for_lack_of_room(error: Exception, path: Path) -> bool:
    # Where not even its journal can be made, SQLite reports a failure to open or to write.
    name = getattr(error, "sqlite_errorname", "")
    is_unclear = name.startswith(("SQLITE_IOERR", "SQLITE_CANTOPEN")) and path.exists()
    return name == "SQLITE_FULL" or (is_unclear and not free_bytes(path))


def require_whole_pages(db: sqlite3.Connection, path: Path) -> None:
    if db.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
        raise DamageError("its pages are inconsistent")
    # SQLite would read the missing end of a page as zeros.
    if path.stat().st_size % db.execute("PRAGMA page_size").fetchone()[0]:
        raise DamageError("its end is cut off")


def uri(path: PurePath) -> str:
    """Name an existing file. SQLite refuses a host in a URI, so a share's goes in the path."""
    name = path.as_posix()
    rooted = name if name.startswith("/") else f"/{name}"
    # Readers ask for rw too: they may have to roll back a torn write. SQLite falls back to
    # reading where the file is write-protected.
    return f"file://{quote(rooted, safe='/:', errors='surrogateescape')}?mode=rw"


@cache
def warn_if_on_network(folder: Path) -> None:
    """Warn once. SQLite's FAQ says that locks are unreliable on NFS and on Windows shares."""
    # On Windows, resolving turns a mapped drive into its share.
    if kind := network_kind(folder.resolve()):
        logging.getLogger("medpriv").warning(
            "Warning: %s is on a network or virtual file system (%s), whose locks may not hold. "
            "Two runs at once could damage a ledger or pass its cap. Keep ledgers on a local disk, "
            "or run one job at a time.",
            folder,
            kind,
        )


def network_kind(folder: PurePath) -> str | None:
    """Return the kind of a remote folder's file system."""
    if re.match(r"\\\\(?!\?\\[A-Za-z]:)", folder.drive):
        return "a Windows share"
    kinds = {PurePath(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    nearest = next((kinds[place] for place in (folder, *folder.parents) if place in kinds), "")
    return nearest if _NETWORK_KINDS.fullmatch(nearest) else None
