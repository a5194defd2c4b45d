"""What a folder holds, before any file is chosen for a row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from medpriv.volumes.sequences import USUAL

#: The sequence of a file that holds every channel.
WHOLE = ""
#: The sequence of a file that is surely a scan, but is taken for a channel only on request.
OTHER = "?"


@dataclass(frozen=True)
class Candidate:
    """A file or DICOM series of a case."""

    path: Path
    #: ``None`` if nothing says what it is. It may then be a mask.
    sequence: str | None
    #: A DICOM series' own words, for the terminal and for patterns. They go into no file.
    description: str = ""
    number: str = ""

    def shown(self, folder: Path) -> str:
        words = [self.number and f"#{self.number}", self.description and f'"{self.description}"']
        return " ".join([*filter(None, words), below(self.path, folder)])


@dataclass(eq=False)
class Found:
    """One visit of one patient, with every file that may belong to it."""

    name: str
    patient: str
    files: list[Candidate] = field(default_factory=list)
    masks: list[Candidate] = field(default_factory=list)
    #: The series that each DICOM mask refers to.
    drawn_on: dict[Path, set[Path]] = field(default_factory=dict)
    #: Where the layout keeps this case's mask, if that is a folder of masks.
    masks_in: Path | None = None
    #: Patients who share a trait may be one person. Each is a key, and words that follow "they".
    traits: dict[tuple[str, ...], str] = field(default_factory=dict)
    #: Why it cannot be listed, in words that follow "which".
    fault: str = ""


@dataclass(frozen=True)
class Layout:
    """The channels, classes and cases that a folder holds."""

    name: str
    channels: list[str]
    #: The keys of a config's ``data`` that say what the masks hold.
    labels: dict[str, Any]
    cases: list[Found]
    notes: list[str] = field(default_factory=list)
    #: Whether the sequences were guessed from free text, so that the user must see each choice.
    is_guessed: bool = False
    #: Tags' values that must not become a site's name.
    identifiers: frozenset[str] = frozenset()
    #: Files that are surely scans, and that the layout keeps outside its data set.
    outside: frozenset[Path] = frozenset()


def common_channels(cases: Sequence[Found]) -> list[str]:
    """Return the usual sequences that half of the labelled cases have, or else any other."""
    counted = [case for case in cases if case.masks and case.files] or cases
    held = [{file.sequence for file in case.files} for case in counted]

    def common(names: Iterable[str]) -> list[str]:
        return [name for name in names if 2 * sum(name in own for own in held) >= len(held) > 0]

    return common(USUAL) or common(sorted({n for own in held for n in own if n} - {OTHER}))


def below(path: Path, folder: Path) -> str:
    return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()
