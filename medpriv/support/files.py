"""Atomic writes, and JSON files that carry a format version."""

import errno
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NoReturn

from filelock import FileLock, Timeout

from medpriv.support.errors import MedprivError

#: How deeply the lists and groups of a JSON or YAML file may nest.
MOST_DEPTH = 32
_PARTIAL = f".{'[0-9a-f]' * 16}.partial"
RESTORE = "Restore it from a backup."
DISK_IS_FULL = "the disk is full. Free some space, and run the same command again"
# numpy, PyTorch, safetensors, SQLite and a process that trained report it only in words.
_FULL_DISK = re.compile(
    r"\d+ requested and \d+ written|PytorchStreamWriter failed writing|unexpected pos \d+ vs \d+"
    r"|No space left on device|not enough space on the disk|disk is full|quota exceeded"
)


class FullDiskError(OSError):
    """A write failed for lack of room. Its ``filename`` says where."""


@contextmanager
def writing(*places: Path) -> Iterator[None]:
    """Say that a disk is full, and where. Of several places, the one with least room is named."""
    try:
        yield
    except (FullDiskError, MedprivError):
        raise
    except Exception as error:
        words = getattr(error, "strerror", None) or str(error)
        code = getattr(error, "errno", None)
        if code not in (errno.ENOSPC, errno.EDQUOT) and not _FULL_DISK.search(words):
            raise
        named = str(getattr(error, "filename", None) or "")
        if not named or ".partial" in named:
            named = str(min(places, key=free_bytes))
        raise FullDiskError(errno.ENOSPC, DISK_IS_FULL, named) from error


def free_bytes(place: Path) -> int:
    """Return the room on the disk where a file or folder is, or would be made."""
    existing = (path for path in (place, *place.absolute().parents) if path.exists())
    return shutil.disk_usage(next(existing)).free


def partial_name(owner: str) -> str:
    """Name unfinished work so that its owner finds it again after being killed."""
    return f".{hashlib.sha256(os.fsencode(owner)).hexdigest()[:16]}.partial"


def write_atomically(
    path: Path, content: bytes | str, *, mode: int = 0o666, writer: str | None = None
) -> None:
    """Leave either the old file or the whole new one, whenever the process dies.

    A ``writer`` that never runs twice at once may name itself. What it left in this folder when it
    was killed is then cleared away, and others' unfinished files are not.
    """
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(partial_name(writer or secrets.token_hex()))
        try:
            partial.unlink(missing_ok=True)
            partial.touch(mode)
            with partial.open("wb") as stream:
                stream.write(content.encode() if isinstance(content, str) else content)
                stream.flush()
                os.fsync(stream.fileno())
            rename_durably(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def rename_durably(source: Path, target: Path) -> None:
    source.replace(target)
    if os.name == "posix":  # Windows cannot open a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def file_sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def write_json(path: Path, content: Mapping[str, Any], *, mode: int = 0o666) -> None:
    write_atomically(path, json.dumps(content, indent=2, allow_nan=False) + "\n", mode=mode)


def parse_json(text: str | bytes) -> Any:
    """As ``json.loads``, but deep nesting is a ``ValueError`` too."""
    with suppress(RecursionError):
        level = [content := json.loads(text)]
        for _ in range(MOST_DEPTH + 1):
            if not (groups := [value for value in level if isinstance(value, dict | list)]):
                return content
            level = [
                v for each in groups for v in (each.values() if isinstance(each, dict) else each)
            ]
    raise ValueError(f"it nests more than {MOST_DEPTH} levels deep")


class _Content(dict[str, Any]):
    """A file's keys. To ask for one that it lacks is an error that names the file."""

    def __init__(self, path: Path, content: Mapping[str, Any]) -> None:
        super().__init__(content)
        self._path = path

    def __missing__(self, key: str) -> NoReturn:
        raise MedprivError(f"{self._path}: the file is damaged (it has no {key}). {RESTORE}")


def read_json(path: Path, *, version: int | range) -> dict[str, Any]:
    """Return the file's content without its ``format`` key, which must be a known one."""
    try:
        content = parse_json(path.read_bytes())
        found = content.pop("format")
    except OSError as error:
        raise MedprivError(f"{path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise MedprivError(f"{path}: the file is damaged. Restore it from a backup.") from error
    if found not in (version if isinstance(version, range) else [version]):
        raise MedprivError(f"{path}: format {found} is unknown to this release. Upgrade medpriv.")
    return _Content(path, content)


def remove_partial_files(folder: Path, *, below: bool = True) -> None:
    """Clear away what killed processes were writing."""
    for partial in folder.rglob(_PARTIAL) if below else folder.glob(_PARTIAL):
        if not partial.is_dir():
            partial.unlink(missing_ok=True)


#: The folder of the run or site that is at work, if any.
private_folder = ContextVar[Path | None]("private_folder", default=None)


@contextmanager
def exclusive_folder(folder: Path, scratch: Path, *, wait: bool = False) -> Iterator[None]:
    """Keep a private folder to this process. Its ``scratch`` is emptied before and after."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    lock = FileLock(folder / ".lock", timeout=-1 if wait else 0)
    try:
        lock.acquire()
    except Timeout as error:
        raise MedprivError(f"{folder} is in use by another run. Wait for it.") from error
    earlier = private_folder.set(folder)
    try:
        shutil.rmtree(scratch, ignore_errors=True)
        remove_partial_files(folder)
        with writing(folder, scratch):
            yield
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        private_folder.reset(earlier)
        lock.release()
