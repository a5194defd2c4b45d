"""What identifies a release, so that a signed report can be matched with its files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from medpriv import __version__
from medpriv.support.files import file_sha256


@dataclass(frozen=True)
class Record:
    """A release's name, purpose, date and hashes. A blank is left to be filled in by hand."""

    name: str = ""
    purpose: str = ""
    #: SHA-256 by path in the release.
    files: Mapping[str, str] = field(default_factory=dict)
    #: SHA-256 by a description of each public thing that the model was built on.
    sources: Mapping[str, str] = field(default_factory=dict)
    date: str = field(default_factory=lambda: f"{datetime.now(UTC):%Y-%m-%d}")
    version: str = __version__
    approval: str = ""
    recipients: Sequence[str] = ()

    @classmethod
    def of(cls, folder: Path, name: str, purpose: str, sources: Mapping[str, str]) -> Self:
        """List every file in a release but its masks, which may be many."""
        paths = (p for p in sorted(folder.rglob("*")) if p.is_file() and p.suffix != ".gz")
        files = {path.relative_to(folder).as_posix(): file_sha256(path) for path in paths}
        return cls(name, purpose, files, sources)
