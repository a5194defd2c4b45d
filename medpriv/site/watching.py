"""Working through an inbox unattended, and leaving word of the work for the desk."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path

from pydantic import Field

from medpriv.protocol.mailbox import POLL_SECONDS
from medpriv.site.inbox import Inbox, Item, State
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_json
from medpriv.support.progress import Pace, Progress, no_progress
from medpriv.support.spec import Stored

_RETRY_SECONDS = 20
_INBOX = "The inbox"
_log = logging.getLogger("medpriv")


class Activity(Stored):
    """What a watcher is doing. It is kept only so that the desk can show it."""

    request: str = ""
    doing: str = ""
    done: int = 0
    total: int = 0
    #: Why each request that is due could not be answered.
    faults: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def at(cls, inbox: Inbox) -> "Activity":
        with suppress(MedprivError):
            return cls.read(_activity_file(inbox), 1)
        return cls()


class Watcher:
    """Replies to what has been decided. A request that fails is tried again, and stops no other.

    ``decide`` is given each request that is waiting, and ``tell`` each thing that happens.
    """

    def __init__(
        self,
        inbox: Inbox,
        decide: Callable[[Item], None] = lambda item: None,
        tell: Callable[[str], None] = lambda text: None,
        bars: Callable[[], AbstractContextManager[Progress]] = lambda: nullcontext(no_progress),
    ) -> None:
        self._inbox, self._decide, self._tell, self._bars = inbox, decide, tell, bars
        self.faults: dict[str, str] = {}
        self._retry: dict[str, float] = {}
        self._passed_over: set[tuple[Path, str]] = set()
        self._noted = 0.0
        self._paces: dict[str, Pace] = {}

    def watch(self) -> None:
        self._note()
        while True:
            self._attempt(_INBOX, partial(self.work, is_unattended=True))
            time.sleep(POLL_SECONDS)

    def work(self, *, is_unattended: bool) -> None:
        """Go through the inbox once."""
        for item in self._inbox.items():
            if item.state == State.WAITING and item.file:
                self._attempt(item.terms.id, partial(self._decide, item))
        for path, fault in self._inbox.faults.items() - self._passed_over:
            _log.warning("Passed over for now: %s: %s.", path, fault)
        self._passed_over = {*self._inbox.faults.items()}
        for item in reversed(self._inbox.items()):
            if item.is_due:
                self._attempt(item.terms.id, partial(self._reply, item, is_unattended))

    def _reply(self, item: Item, is_unattended: bool) -> None:
        request, which = item.terms.id, f"Round {item.round} of {item.terms.rounds}"

        def progress(stage: str, done: int, total: int) -> None:
            show(stage, done, total)
            if time.monotonic() > self._noted + 1:
                self._note(request, stage, done, total)

        def holding(seconds: float) -> None:
            until = time.strftime("%H:%M", time.localtime(time.time() + seconds))
            text = f"Held until {until}, so that its timing says nothing of the patients"
            self._note(request, text)
            if seconds > _RETRY_SECONDS:
                self._tell(f"Request {request[:8]}. {which}. {text}.")

        self._inbox.service.progress = progress
        self._note(request, "Working")
        try:
            with self._bars() as show:
                path = self._inbox.reply(item, holding if is_unattended else None)
        finally:
            self._inbox.service.progress = no_progress
            self._note()
        # The pace includes the waits for the coordinator, which the remaining rounds will have too.
        pace = self._paces.setdefault(request, Pace(item.round, now := time.monotonic()))
        left = pace.left(item.round, item.terms.rounds, now)
        which += f", {left}" * bool(left)
        self._tell(f"Request {request[:8]}. {which}. The reply is in {path}.")

    def _attempt(self, name: str, act: Callable[[], None]) -> None:
        if time.monotonic() < self._retry.get(name, 0):
            return
        earlier = self.faults.pop(name, None)
        try:
            act()
        except Exception as error:  # A plugin's fault or a lack of memory must stop no other plan.
            is_foreseen = isinstance(error, MedprivError | OSError)
            fault = str(error) if is_foreseen else f"{type(error).__name__}: {error}"
            self.faults[name], self._retry[name] = fault, time.monotonic() + _RETRY_SECONDS
            if fault != earlier:
                what = name if name == _INBOX else f"Request {name[:8]}"
                _log.warning("%s: %s.", what, fault.rstrip("."))
        if self.faults.get(name) != earlier:
            with suppress(OSError):  # The fault may be a full disk.
                self._note()

    def _note(self, request: str = "", doing: str = "", done: int = 0, total: int = 0) -> None:
        own = Activity(request=request, doing=doing, done=done, total=total, faults=self.faults)
        write_json(_activity_file(self._inbox), {"format": 1, **own.model_dump()})
        self._noted = time.monotonic()


def _activity_file(inbox: Inbox) -> Path:
    return inbox.service.config.folder / "activity.json"
