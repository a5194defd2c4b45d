"""A site's folder of requests: where each stands, and deciding and answering it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from medpriv.privacy.records import Run
from medpriv.protocol.cover import REFUSAL
from medpriv.protocol.mailbox import Mailbox, heading_of
from medpriv.protocol.signatures import Misdirected, open_answer
from medpriv.protocol.wire import SUFFIX, read_at_most, unpack
from medpriv.site.config import SiteConfig
from medpriv.site.consent import Decision, Terms, decide, decisions
from medpriv.site.policy import check_request
from medpriv.site.quote import Quote, expiry, quote, stated
from medpriv.site.replies import read_terms, reply, reply_on_time
from medpriv.site.service import SiteService
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically
from medpriv.support.names import file_name


class State(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    ANSWERED = "answered"
    DECLINED = "declined"
    EXPIRED = "expired"


class _Asked(NamedTuple):
    terms: Terms
    round: int


class _Replied(NamedTuple):
    request: str
    round: int
    is_answer: bool


@dataclass(frozen=True)
class Item:
    """One request, with its latest round."""

    terms: Terms
    state: State
    decision: Decision | None
    #: There is none once the request's files are gone.
    file: Path | None = None
    round: int = 0
    #: This site's reply to that round, if it lies whole in the folder.
    reply: Path | None = None
    #: Whether the site owes a reply to that round.
    is_due: bool = False
    is_spent: bool = False


class Inbox:
    """The requests in a folder and in the ledger. Replies go into the folder, or to ``outbox``."""

    def __init__(
        self, config: Path, folder: Path | None = None, outbox: Path | None = None
    ) -> None:
        self._config, self._folder, self._outbox = config, folder, outbox
        self._settings: list[bytes] = []
        self._open()

    @property
    def faults(self) -> dict[Path, str]:
        """The files that ``items`` last passed over, and why."""
        return self._boxes[0].faults

    def items(self) -> list[Item]:
        """Return every request, newest first. No patient's file is opened."""
        if self._settings != self._read_settings():  # A watcher runs for months.
            self._open()
        ledger = self.service.ledger.open()
        decided = {each.terms.id: each for each in decisions(ledger)}
        with ledger.tables() as tables:
            begun = {id_: (tables.declared(id_), tables.position(id_)) for id_ in tables.lists()}
        found = {path: each for box in self._boxes for path, each in box.look().items()}
        replies = {each: path for path, each in found.items() if isinstance(each, _Replied)}
        asked = [(each, path) for path, each in found.items() if isinstance(each, _Asked)]
        asked.sort(key=lambda pair: (pair[0].round, pair[0].terms.issued or 0))
        latest: dict[str, tuple[_Asked, Path | None]]
        latest = {id_: (_Asked(each.terms, 0), None) for id_, each in decided.items()}
        items = []
        for (terms, round_), file in (latest | {e.terms.id: (e, p) for e, p in asked}).values():
            earlier, (run, position) = decided.get(terms.id), begun.get(terms.id, (None, None))
            decision = earlier if earlier and earlier.covers(terms) else None
            # Earlier releases kept no decision, only the run that followed from it.
            is_approved = decision.is_approved if decision else bool(run and not earlier)
            is_expired = (expiry(terms, self.service.policy) or math.inf) < time.time()
            if decision and not is_approved:
                state = State.DECLINED
            elif run and position and position.released >= _sums(run):
                state = State.ANSWERED
            elif is_expired:
                state = State.EXPIRED
            else:
                state = State.RUNNING if is_approved else State.WAITING
            own = replies.get(_Replied(terms.id, round_, state != State.DECLINED))
            # A late copy of an old round must not take the place of a later round's reply.
            is_past = any(e.request == terms.id and e.round > round_ for e in replies)
            is_due = bool(file and (decision or is_approved) and not (own or is_expired or is_past))
            items.append(Item(terms, state, decision, file, round_, own, is_due, bool(run)))
        return sorted(items, key=lambda each: each.terms.issued or 0, reverse=True)

    def item(self, request: str) -> Item | None:
        return next((each for each in self.items() if each.terms.id == request), None)

    def quote(self, item: Item, *, reads_scans: bool = True) -> Quote:
        """Check a request against the policy, the ledger and the site's files. Nothing is spent.

        Without ``reads_scans``, all but the policy is left until the request is answered.
        """
        question, policy = self.service.read(self._content(item)), self.service.policy
        if not reads_scans:
            check_request(question.method, question.request, policy, self.service.party)
            return stated(item.terms, policy)
        (run := self.service.admit(question)).check(question)
        return quote(self.service, item.terms, question, run)

    def decide(
        self,
        item: Item,
        is_approved: bool,
        by: str | None,
        reason: str = "",
        *,
        reads_scans: bool = True,
    ) -> None:
        """A yes overrules only the no that ``item`` was listed with."""
        if is_approved:
            self.quote(item, reads_scans=reads_scans)
        overrules = not is_approved or item.state == State.DECLINED
        decide(self.service.ledger.open(), item.terms, is_approved, by, reason, overrules=overrules)

    def reply(self, item: Item, holding: Callable[[float], None] | None = None) -> Path:
        """Answer or decline a request's latest round, as was decided.

        Given ``holding``, a reply is held until its time, and that is told for how many seconds.
        """
        service, content, ledger = self.service, self._content(item), self.service.ledger.open()
        if not item.decision:  # It was approved before ledgers kept decisions.
            decide(ledger, item.terms, True, "Not recorded", overrules=False)
        if holding:
            content = reply_on_time(service, content, holding, service.running)
        else:
            with service.running():
                content = reply(service, content)
        start = f"reply-{item.terms.id[:8]}-{file_name(service.config.name, '.' * 40)}."
        path = self.outbox / f"{start}{item.round:03}{SUFFIX}"
        write_atomically(path, content, writer=service.config.writer)
        for earlier in {*self.outbox.glob(f"{start}*{SUFFIX}")} - {path}:
            earlier.unlink(missing_ok=True)
        return path

    def to_send(self, item: Item) -> Path:
        """Return a reply's file, unless it holds a patient who has withdrawn since."""
        if not (path := item.reply):
            raise MedprivError("There is no reply to this request yet.")
        content = read_at_most(path, self.service.policy.max_bytes)
        if party := self.service.party:
            content = open_answer(party, content)[1]
        with self.service.ledger.open().tables() as tables:
            stored = tables.answer(item.terms.id, tables.position(item.terms.id).released)
        # Only a withdrawal deletes a run's latest answer.
        if not (unpack(content).tensors and stored and stored.values is None):
            return path
        what_next = "The coordinator has to ask anew, in a new study."
        if item.terms.rounds > 1:
            path.unlink(missing_ok=True)
            what_next = "The site now writes one without sums, so that the plan can go on."
        raise MedprivError(f"This reply holds a patient who has since withdrawn. {what_next}")

    def receive(self, content: bytes) -> Terms:
        """Put a request into the folder, if it is sound and meant for this site."""
        question, terms = read_terms(self.service, content)
        name = f"request-{terms.id[:8]}-{question.round:03}{SUFFIX}"
        write_atomically(self.folder / name, content)
        return terms

    def _content(self, item: Item) -> bytes:
        """The file may have been replaced since it was listed, and decided on."""
        if item.file and item.file.is_file():
            content = read_at_most(item.file, self.service.policy.max_bytes)
            question, terms = read_terms(self.service, content)
            listed = item.terms.id, item.terms.cover.study, item.round
            if (terms.id, terms.cover.study, question.round) == listed:
                return content
        raise MedprivError("its file is no longer in the inbox")

    def _read(self, path: Path) -> _Asked | _Replied | None:
        service, heading = self.service, heading_of(path)
        if heading.get("site", service.config.name) != service.config.name:
            return None
        content = read_at_most(path, service.policy.max_bytes)
        if "site" in heading:
            return self._own_reply(content)
        try:
            question, terms = read_terms(service, content)
        except Misdirected:
            return None
        return _Asked(terms, question.round)

    def _own_reply(self, content: bytes) -> _Replied | None:
        if party := self.service.party:
            signer, content = open_answer(party, content)
            if signer != party.name:
                return None
        kind, body, _ = unpack(content)
        if not isinstance(number := body.get("round", 1), int):
            return None
        return _Replied(str(body.get("request")), number, kind != REFUSAL)

    def _open(self) -> None:
        self.service = SiteService(config := SiteConfig.load(self._config))
        self._settings, self.folder = self._read_settings(), self._folder or config.inbox
        self.outbox = self._outbox or self.folder
        config.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._boxes = [
            Mailbox(each, self._read) for each in dict.fromkeys([self.folder, self.outbox])
        ]

    def _read_settings(self) -> list[bytes]:
        files = self._config, self.service.config.roster
        return [file.read_bytes() for file in files if file]


def _sums(run: Run) -> float:
    return sum(event.count for event in getattr(run.budget, "events", ())) or math.inf
