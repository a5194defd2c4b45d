"""How a round's request reaches the sites, and their answers come back."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from medpriv.protocol.roster import Party
from medpriv.protocol.signatures import SEAL_BYTES, open_answer, sign_request
from medpriv.protocol.wire import SUFFIX, peek, read_at_most, require_size
from medpriv.support.errors import BudgetError, MedprivError
from medpriv.support.files import file_sha256, write_atomically
from medpriv.support.floods import summarised


class Asking(NamedTuple):
    """One round's request, on its way out."""

    content: bytes
    sites: Collection[str]
    #: A longer answer may be cut one byte past this.
    limit: int
    #: The request's digest, and which of its rounds this is.
    run: str
    round: int
    rounds: int
    #: Given a reply and its proven sender, returns its site and its content, or says its fault.
    read: Callable[[bytes, str | None], tuple[str, Any]]


class Reply(NamedTuple):
    """What came back from a site, still unchecked."""

    #: A file or a site, for messages.
    source: str
    content: bytes
    #: The sender, if the link has proved who it is.
    sender: str | None = None


class Link(Protocol):
    """A way to reach the sites."""

    def exchange(self, asking: Asking) -> list[Reply]: ...

    def reject(self, faults: Sequence[str]) -> None:
        """Raise if a person can mend these replies; otherwise note them."""


@dataclass
class AwaitingAnswers(Exception):
    """The request is written. The study goes on when these sites' answers are given."""

    request: Path
    asking: Asking
    sites: list[str]


@dataclass(frozen=True)
class FileLink:
    """Writes requests to a run's folder, and reads the answers from files."""

    folder: Path
    #: Files, or folders of them.
    answers: Sequence[Path]
    #: The sites that a round of a longer plan does not wait for.
    without: Collection[str] = ()

    def exchange(self, asking: Asking) -> list[Reply]:
        write_atomically(request := self.folder / f"request{SUFFIX}", asking.content)
        if asking.rounds > 1:
            request = self.folder / f"request-{asking.round:03}{SUFFIX}"
            for earlier in {*self.folder.glob(f"request-*{SUFFIX}")} - {request}:
                earlier.unlink()
            write_atomically(request, asking.content)
        replies, missing = list[Reply](), {*asking.sites}
        for file, site in self._answers(asking):
            content = read_at_most(file, asking.limit)
            # A folder that is kept in step for many rounds may come to hold copies.
            if asking.rounds == 1 or all(content != reply.content for reply in replies):
                replies.append(Reply(str(file), content))
            missing.discard(site)
        is_waiting = missing - {*self.without} if asking.rounds > 1 else not self.answers
        if is_waiting or not (replies or asking.rounds == 1):
            raise AwaitingAnswers(request, asking, sorted(missing))
        return replies

    def reject(self, faults: Sequence[str]) -> None:
        advice = "Replace or remove these answers, and run again."
        raise MedprivError("\n".join([*summarised(faults), advice]))

    def _answers(self, asking: Asking) -> Iterator[tuple[Path, str]]:
        """Subfolders are searched only for the sites whose answers lie nowhere else."""
        yield from (named := [*self._named(asking)])
        if not (missing := {*asking.sites} - {site for _, site in named}):
            return
        seen = set[str]()
        for file in (file for path in self.answers for file in messages_below(path, "*/**")):
            heading = peek(file)
            site, answered = str(heading.get("site")), heading.get("round", 1)
            is_ours = (heading.get("request"), answered) == (asking.run, asking.round)
            is_wanted = (is_ours and site in missing) or (not heading and asking.rounds == 1)
            if is_wanted and (content := file_sha256(file)) not in seen:
                seen.add(content)
                yield file, site

    def _named(self, asking: Asking) -> Iterator[tuple[Path, str]]:
        """Pass over requests, other rounds' answers, and what else a folder has gathered."""
        for path in self.answers:
            files = filter(Path.is_file, sorted(path.glob("[!.]*"))) if path.is_dir() else [path]
            for file in files:
                heading = peek(file)
                if asking.rounds > 1:
                    is_ours = heading.get("request") == asking.run
                    if file == path and not is_ours and "setup_sha256" not in heading:
                        self.reject([f"{file}: it is no answer to this study's request."])
                    is_wanted = is_ours and heading.get("round") == asking.round
                else:
                    is_damaged = not heading and file.suffix == SUFFIX
                    is_wanted = file == path or "site" in heading or is_damaged
                if is_wanted:
                    yield file, str(heading.get("site"))


def messages_below(folder: Path, within: str = "**") -> Iterator[Path]:
    """Leave out hidden files, Windows' recycle bin, and the private folder of a run or a site."""
    for file in sorted(folder.glob(f"{within}/*{SUFFIX}")):
        names = file.relative_to(folder).parts
        if file.is_file() and not any(name[0] in ".$" or name == "private" for name in names):
            yield file


@dataclass(frozen=True)
class MemoryLink:
    """Hands the bytes to sites in this process, one after another."""

    sites: Mapping[str, Callable[[bytes], bytes]]
    #: What the sites share while they answer, such as worker processes.
    shared: AbstractContextManager[Any] = field(default_factory=nullcontext)

    def exchange(self, asking: Asking) -> list[Reply]:
        replies = []
        with self.shared:
            for name in (name for name in self.sites if name in asking.sites):
                try:
                    replies.append(Reply(name, self.sites[name](asking.content), name))
                except MedprivError as error:
                    kind = BudgetError if isinstance(error, BudgetError) else MedprivError
                    raise kind(f"{name} could not answer: {str(error).rstrip('.')}.") from error
        return replies

    def reject(self, faults: Sequence[str]) -> None:
        raise MedprivError("\n".join(faults))


@dataclass(frozen=True)
class SignedLink:
    """Signs what another link sends, and passes on only what a site on the roster has signed."""

    carrier: Link
    party: Party

    def exchange(self, asking: Asking) -> list[Reply]:
        signed, limit = sign_request(self.party, asking.content, asking.sites), asking.limit

        def opened(content: bytes, sender: str | None) -> tuple[bytes, str]:
            require_size(content, limit + SEAL_BYTES)
            signer, answer = open_answer(self.party, content)
            if sender not in (None, signer):
                raise MedprivError(f"it is signed by {signer}")
            return answer, signer

        outer = asking._replace(
            content=signed,
            limit=limit + SEAL_BYTES,
            read=lambda content, sender: asking.read(*opened(content, sender)),
        )
        replies, faults = [], []
        for source, content, sender in self.carrier.exchange(outer):
            try:
                replies.append(Reply(source, *opened(content, sender)))
            except MedprivError as error:
                faults.append(f"{source}: {error}.")
        if faults:
            self.reject(faults)
        return replies

    def reject(self, faults: Sequence[str]) -> None:
        self.carrier.reject(faults)
