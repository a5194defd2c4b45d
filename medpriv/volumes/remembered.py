"""What was learned from reading files, kept for as long as they do not change.

It is only a cache: an entry that is missing, damaged or from another version is worked out again.
It lies outside any private folder, so each entry is encrypted. The key is made of the files' paths,
sizes and exact dates, which also means that a changed file's entry no longer opens.
"""

import json
import os
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from medpriv import __version__
from medpriv.support.errors import MedprivError
from medpriv.support.spec import digest
from medpriv.volumes.formats import files_of

FORMAT = 1
_NONCE, _PADDED = 12, 1024
# A file written twice within one tick of its file system's clock would look unchanged.
_FINE_TICK, _COARSE_TICK = 20 * 10**6, 2 * 10**9


def cache_folder() -> Path:
    if chosen := os.environ.get("MEDPRIV_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "medpriv")


def remembered(question: Any, paths: Sequence[Path], work_out: Callable[[], Any]) -> Any:
    """Return ``work_out()``, which is JSON. ``None`` is never remembered."""
    try:
        name = digest([question, [(str(path), str(path.resolve())) for path in paths]])
        entry, stamp = cache_folder() / f"{name[:40]}.{FORMAT}", _stamp(paths)
    except (OSError, MedprivError, RuntimeError, ValueError):  # Reading will name the cause.
        return work_out()
    if not stamp:
        return work_out()
    cipher = AESGCM(bytes.fromhex(digest([name, stamp])))
    with suppress(OSError, ValueError, InvalidTag):
        stored = entry.read_bytes()
        return json.loads(cipher.decrypt(stored[:_NONCE], stored[_NONCE:], None))
    if (answer := work_out()) is not None:
        nonce, content = secrets.token_bytes(_NONCE), json.dumps(answer).ljust(_PADDED).encode()
        with suppress(OSError):
            entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            (partial := entry.with_name(f".{nonce.hex()}")).touch(0o600)
            partial.write_bytes(nonce + cipher.encrypt(nonce, content, None))
            partial.replace(entry)
    return answer


def _stamp(paths: Sequence[Path]) -> str | None:
    """No program can set a file's ctime, so even a copy that keeps the date is noticed."""
    marks: list[Any] = [FORMAT, __version__]
    for file in (file for path in paths for file in files_of(path)):
        status = file.stat()
        changed = status.st_mtime_ns if os.name == "nt" else status.st_ctime_ns
        if time.time_ns() - changed < (_FINE_TICK if changed % 10**9 else _COARSE_TICK):
            return None
        marks.append([str(file), status.st_size, status.st_ino, status.st_mtime_ns, changed])
    return digest(marks)
