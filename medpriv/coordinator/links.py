"""How a request reaches the sites, and how their answers are checked."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from medpriv.protocol.federated import ROUND, MaskedUpdate, Update
from medpriv.protocol.messages import Answer, Request
from medpriv.protocol.roster import Party
from medpriv.protocol.signatures import SEAL_BYTES, open_answer, sign_request, without_signature
from medpriv.protocol.sums import VoteAnswer
from medpriv.protocol.wire import Message, read_at_most, require_size, unpack
from medpriv.support.errors import BudgetError, MedprivError
from medpriv.support.files import write_atomically
from medpriv.support.floods import summarised

_Read = TypeVar("_Read", bound=Answer | Update | MaskedUpdate | VoteAnswer)


class Reply(NamedTuple):
    """What came back from a site, still unchecked."""

    #: A file or a site, for messages.
    source: str
    content: bytes
    #: The sender, if the link has proved who it is.
    sender: str | None = None


class Link(Protocol):
    """A way to reach the sites."""

    def exchange(self, request: bytes, sites: Collection[str], limit: int) -> list[Reply]:
        """Return the sites' replies. A longer one than ``limit`` may be cut one byte past it."""

    def reject(self, faults: Sequence[str]) -> None:
        """Raise if a person can mend these replies; otherwise note them."""


class AwaitingAnswers(Exception):
    """The request is written. The study goes on when the answers are given."""


@dataclass(frozen=True)
class FileLink:
    """Writes the request to a file, and reads the answers from files."""

    request: Path
    #: Files, or folders of them.
    answers: Sequence[Path]

    def exchange(self, request: bytes, sites: Collection[str], limit: int) -> list[Reply]:
        write_atomically(self.request, request)
        if not self.answers:
            raise AwaitingAnswers
        found = (sorted(path.glob("[!.]*")) if path.is_dir() else [path] for path in self.answers)
        return [Reply(str(file), read_at_most(file, limit)) for files in found for file in files]

    def reject(self, faults: Sequence[str]) -> None:
        advice = "Replace or remove these answers, and run again."
        raise MedprivError("\n".join([*summarised(faults), advice]))


@dataclass(frozen=True)
class MemoryLink:
    """Hands the bytes to sites in this process, one after another."""

    sites: Mapping[str, Callable[[bytes], bytes]]
    #: What the sites share while they answer, such as worker processes.
    shared: AbstractContextManager[Any] = field(default_factory=nullcontext)
    #: Why each site that left the latest round unanswered did so.
    refusals: dict[str, str] = field(default_factory=dict)

    def exchange(self, request: bytes, sites: Collection[str], limit: int) -> list[Reply]:
        replies = []
        with self.shared:
            for name, respond in self.sites.items():
                try:
                    replies.append(Reply(name, respond(request), name))
                    self.refusals.pop(name, None)
                except MedprivError as error:
                    reason = f"{name} could not answer: {str(error).rstrip('.')}."
                    if not isinstance(error, BudgetError):
                        raise MedprivError(reason) from error
                    # A site that lost a round in a crash has paid for it, and so ends early.
                    if unpack(without_signature(request)).kind != ROUND:
                        raise BudgetError(reason) from error
                    if name not in self.refusals:
                        logging.getLogger("medpriv").warning("Warning: %s", reason)
                    self.refusals[name] = reason
        return replies

    def reject(self, faults: Sequence[str]) -> None:
        raise MedprivError("\n".join(faults))


@dataclass(frozen=True)
class SignedLink:
    """Signs what another link sends, and passes on only what a site on the roster has signed."""

    carrier: Link
    party: Party

    def exchange(self, request: bytes, sites: Collection[str], limit: int) -> list[Reply]:
        signed, room, replies, faults = (
            sign_request(self.party, request, sites),
            limit + SEAL_BYTES,
            [],
            [],
        )
        for source, content, sender in self.carrier.exchange(signed, sites, room):
            try:
                require_size(content, room)
                signer, answer = open_answer(self.party, content, request)
                if sender not in (None, signer):
                    raise MedprivError(f"it is signed by {signer}")
                replies.append(Reply(source, answer, signer))
            except MedprivError as error:
                faults.append(f"{source}: {error}.")
        if faults:
            self.reject(faults)
        return replies

    def reject(self, faults: Sequence[str]) -> None:
        self.carrier.reject(faults)


def refusals(link: Link) -> list[str]:
    """Return the sites' reasons for not answering. Those of a site elsewhere never leave it."""
    carrier = link.carrier if isinstance(link, SignedLink) else link
    return list(carrier.refusals.values()) if isinstance(carrier, MemoryLink) else []


def require_everyone(
    request: Request, answered: Collection[str], reasons: Sequence[str] = ()
) -> None:
    """Stop if a site of a secure sum has not answered, and say what going on would cost."""
    if request.parties and (missing := sorted({*request.parties.sites} - {*answered})):
        names = ", ".join(missing)
        raise MedprivError(
            f"The secure sum cannot be opened without {names}. Run the study again when every "
            f"site can answer; that costs nothing more. Asking again without {names} is a new "
            f"study in a new --output. It costs the patients of each site that has answered "
            f"another epsilon {request.epsilon:g} and delta {request.delta:g}, because the "
            "missing answers could still arrive, and each site's policy.min_sites must allow it."
            + "".join(f"\n{reason}" for reason in reasons)
        )


def gather(
    link: Link, request: bytes, sites: Collection[str], read: Callable[[Message], _Read], limit: int
) -> list[tuple[_Read, int]]:
    """Return each sound answer with its length, in the order of the sites' names."""
    answers: dict[str, tuple[_Read, int]] = {}
    sources: dict[str, str] = {}
    faults = []
    for source, content, sender in link.exchange(request, sites, limit):
        try:
            require_size(content, limit)
            answer = read(unpack(content))
            if answer.site not in sites or sender not in (None, answer.site):
                raise MedprivError(f"it is from {answer.site[:80]!r}, which was not asked")
            if answer.site in answers:
                first = sources[answer.site]
                raise MedprivError(f"it is a duplicate: {first} is also from {answer.site}")
            answers[answer.site], sources[answer.site] = (answer, len(content)), source
        except MedprivError as error:
            faults.append(f"{source}: {str(error).rstrip('.')}.")
    if faults:
        link.reject(faults)
    return [answers[site] for site in sorted(answers)]
