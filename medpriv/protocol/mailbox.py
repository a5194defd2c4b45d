"""A folder that some tool keeps in step between the parties. Any file in it may be half copied."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from medpriv.protocol.cover import Refusal
from medpriv.protocol.links import Asking, Reply, messages_below
from medpriv.protocol.wire import SUFFIX, peek, read_at_most
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically

POLL_SECONDS = 0.5
#: A site pads its answers' times, and a large site's padding is long.
USUAL_PATIENCE = 24 * 3600
# A copy may end, or a lock may be lifted, without a change to the file's size or times.
_RECHECK_SECONDS = 20
_Read = TypeVar("_Read")


@dataclass
class Mailbox(Generic[_Read]):
    """The messages in a folder. A sound file is read again only when it changes."""

    folder: Path
    #: Returns ``None`` for a file that is somebody else's, and raises for a faulty one.
    read: Callable[[Path], _Read | None]
    #: Why each faulty file was passed over at the last look.
    faults: dict[Path, str] = field(default_factory=dict)
    _known: dict[Path, tuple[object, _Read | MedprivError | None]] = field(default_factory=dict)
    _recheck: float = 0.0

    def look(self) -> dict[Path, _Read]:
        if time.monotonic() >= self._recheck:
            self._known = {p: own for p, own in self._known.items() if p not in self.faults}
            self._recheck = time.monotonic() + _RECHECK_SECONDS
        self._known = dict(self._each())
        found = {path: own for path, (_, own) in self._known.items() if own is not None}
        self.faults = {p: str(own) for p, own in found.items() if isinstance(own, MedprivError)}
        return {path: own for path, own in found.items() if not isinstance(own, MedprivError)}

    def _each(self) -> Iterator[tuple[Path, tuple[object, _Read | MedprivError | None]]]:
        for path in messages_below(self.folder):
            with suppress(FileNotFoundError):
                status = path.stat()
                stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
                known = self._known.get(path)
                yield path, known if known and known[0] == stamp else (stamp, self._read(path))

    def _read(self, path: Path) -> _Read | MedprivError | None:
        try:
            return self.read(path)
        except MedprivError as error:
            return error
        except FileNotFoundError:
            raise
        except OSError:  # Windows locks a file while it is copied.
            return MedprivError("it cannot be opened")


def heading_of(path: Path) -> dict[str, object]:
    if not (heading := peek(path)):
        raise MedprivError("it is damaged, or is still being copied")
    return heading


def post(path: Path, content: bytes, writer: str) -> None:
    """Write a message, unless it is there whole."""
    if not (path.is_file() and read_at_most(path, len(content)) == content):
        write_atomically(path, content, writer=writer)


@dataclass(frozen=True)
class WatchLink:
    """Posts each round's request in a folder, and waits there for the sites' replies."""

    folder: Path
    #: How long the others are waited for, once a site has answered. By default, the first round
    #: waits for as long as the operators take to decide.
    patience: float | None
    without: Collection[str]
    #: Told whom a round is waiting for.
    tell: Callable[[Asking, list[str]], None]

    def exchange(self, asking: Asking) -> list[Reply]:
        run = f"request-{asking.run[:8]}"
        request, patience = self.folder / f"{run}-{asking.round:03}{SUFFIX}", self.patience
        if patience is None:
            patience = USUAL_PATIENCE if asking.round > 1 else float("inf")
        mailbox, deadline = Mailbox(self.folder, partial(_reply, asking)), float("inf")
        told, warned = None, set[str]()
        self.folder.mkdir(parents=True, exist_ok=True)
        while True:
            try:
                post(request, asking.content, run)
                for earlier in {*self.folder.glob(f"{run}-*{SUFFIX}")} - {request}:
                    with suppress(PermissionError):
                        earlier.unlink(missing_ok=True)
                found = sorted(mailbox.look().values())
            except OSError as error:  # A tool may hold a file, or a share may be away for a while.
                faults = {f"{error.filename or self.folder}: {error.strerror or error}."}
            else:
                replies = {each.site: each.reply for each in found}
                if any(each.is_answer for each in found):
                    deadline = min(deadline, time.monotonic() + patience)
                missing = sorted({*asking.sites} - {*replies, *self.without})
                if not missing or time.monotonic() > deadline:
                    return list(replies.values())
                if told != missing:
                    self.tell(asking, told := missing)
                faults = {f"{path}: {fault}." for path, fault in mailbox.faults.items()}
            self.reject(sorted(faults - warned))
            warned |= faults
            time.sleep(POLL_SECONDS)

    def reject(self, faults: Sequence[str]) -> None:
        for fault in faults:
            logging.getLogger("medpriv").warning("Passed over for now: %s", fault)


class _Found(NamedTuple):
    """Of a site's replies, the greatest counts. An operator who declined may have thought again."""

    is_answer: bool
    written: float
    site: str
    reply: Reply


def _reply(asking: Asking, path: Path) -> _Found | None:
    heading = heading_of(path)
    is_ours = (heading.get("request"), heading.get("round", 1)) == (asking.run, asking.round)
    if not (is_ours and str(heading.get("site")) in asking.sites):
        return None
    site, (said, _) = asking.read(content := read_at_most(path, asking.limit), None)
    is_answer = not isinstance(said, Refusal)
    return _Found(is_answer, path.stat().st_mtime, site, Reply(str(path), content))
