"""Two ways to reach the sites without a network."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from medpriv._errors import BudgetError, MedprivError
from medpriv._files import write_atomically
from medpriv.federation.replies import Reply
from medpriv.federation.wire import read_at_most


class AwaitingAnswers(Exception):
    """The request is written. The study goes on when the answers are given."""


@dataclass(frozen=True)
class FileLink:
    request: Path
    #: Files, or folders of them.
    answers: Sequence[Path]

    def exchange(self, request: bytes, limit: int) -> list[Reply]:
        write_atomically(self.request, request)
        if not self.answers:
            raise AwaitingAnswers
        files = [
            file
            for path in self.answers
            for file in (sorted(path.glob("[!.]*")) if path.is_dir() else [path])
        ]
        return [Reply(str(file), read_at_most(file, limit)) for file in files]

    def reject(self, faults: Sequence[str]) -> None:
        raise MedprivError("\n".join([*faults, "Replace or remove these answers, and run again."]))


@dataclass(frozen=True)
class MemoryLink:
    sites: Mapping[str, Callable[[bytes], bytes]]

    def exchange(self, request: bytes, limit: int) -> list[Reply]:
        replies = []
        for name, respond in self.sites.items():
            with suppress(BudgetError):  # It lost a step in a crash, and so ends early.
                replies.append(Reply(name, respond(request), name))
        return replies

    def reject(self, faults: Sequence[str]) -> None:
        raise MedprivError("\n".join(faults))
