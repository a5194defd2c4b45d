"""A private folder's scratch files, on another disk."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from medpriv.support.files import write_atomically


def scratch_of(private: Path, disk: Path | None) -> Path:
    """Several machines may share the disk, so the name is a new one each time."""
    return disk / f"{_prefix(private)}{secrets.token_hex(4)}" if disk else private / "scratch"


def lasting_scratch(private: Path, disk: Path | None) -> Path:
    """Return a folder that only this user can read, and that the next command finds again."""
    folder = disk / f"{_prefix(private)}cache" if disk else private / "cache"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


@contextmanager
def claimed(private: Path, scratch: Path) -> Iterator[None]:
    """Keep a scratch folder to this user while it is in use. It holds patients' scans."""
    if (note := private / ".scratch").exists():  # A killed run left its scans.
        if (left := Path(os.fsdecode(note.read_bytes()))).name.startswith(_prefix(private)):
            shutil.rmtree(left, ignore_errors=True)
        note.unlink()
    if scratch == private / "scratch":  # It is guarded and emptied with that folder.
        scratch.mkdir(exist_ok=True)
        yield
        return
    write_atomically(note, os.fsencode(scratch.absolute()))
    scratch.mkdir(mode=0o700, parents=True)
    try:
        yield
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        note.unlink()


def _prefix(private: Path) -> str:
    """A copy of a run's folder must not clear the original's scans."""
    return f"medpriv-{hashlib.sha256(os.fsencode(private.resolve())).hexdigest()[:8]}-"
