"""A CSV file of cases, raters and mask files."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from medpriv.support.errors import MedprivError
from medpriv.support.names import identity
from medpriv.support.progress import OnStep
from medpriv.volumes.formats import read_named_segments, read_volume
from medpriv.volumes.geometry import Array, Grid, marked
from medpriv.volumes.manifest import raise_faults
from medpriv.volumes.scans import HIGHEST_VALUE, Task, read_255_as_1, read_numbers, read_segments
from medpriv.volumes.segments import plain_name
from medpriv.volumes.table import read_table

_COLUMNS = ("case", "rater", "mask")


@dataclass(eq=False)
class RatedCase:
    """One case's mask files, by rater."""

    name: str
    masks: dict[str, Path] = field(default_factory=dict)
    #: The rater whose mask was corrected, and the corrected mask.
    correction: tuple[str, Path] | None = None
    #: Set if named segments must be matched by name, because the files number them differently.
    task: Task | None = None

    def read(self, path: Path) -> Array:
        """Return a mask's numbers on the case's grid."""
        grid = self.grid
        try:
            if self.task and (named := read_segments(path, grid, self.task)):
                return named[0]
            return read_255_as_1(read_numbers(path, grid))
        except MedprivError as error:
            cause = str(error).replace("the image", "the largest mask")
            raise MedprivError(f"Case {self.name}: {cause}") from error

    @cached_property
    def grid(self) -> Grid:
        """That of the largest mask. The others may be cropped to a box inside it."""
        grids = (read_volume(path)[1] for path in self.masks.values())
        return max(grids, key=lambda grid: math.prod(grid.shape))


@dataclass(frozen=True)
class MaskFiles:
    """Cases that are read when they are asked for, so that only one is in memory."""

    cases: Sequence[RatedCase]
    raters: Sequence[str]
    #: The number that stands for each class, background first.
    numbers: Sequence[int]
    #: Told how many cases come before the one that is being read.
    on_case: OnStep = lambda done, total: None

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> list[Array | None]:
        case = self.cases[index]
        self.on_case(index, len(self))
        return [
            self._classes(case, case.masks[r]) if r in case.masks else None for r in self.raters
        ]

    @property
    def present(self) -> Array:
        return np.array([[rater in case.masks for rater in self.raters] for case in self.cases])

    def feedback(self) -> dict[int, tuple[int, Array]]:
        return {
            index: (self.raters.index(case.correction[0]), self._classes(case, case.correction[1]))
            for index, case in enumerate(self.cases)
            if case.correction
        }

    def _classes(self, case: RatedCase, path: Path) -> Array:
        table = np.full(HIGHEST_VALUE + 1, -1, np.int16)
        table[list(self.numbers)] = range(len(self.numbers))
        if (classes := table[numbers := case.read(path)]).min() < 0:
            unknown = numbers[classes < 0].max()
            raise MedprivError(f"{path}: the model does not know label {unknown}. Add --refit.")
        return np.asarray(classes, np.uint8)


def labels_by_rater(cases: Sequence[RatedCase], on_case: OnStep) -> dict[str, set[int]]:
    """Return the numbers, besides 0, that each rater has used anywhere."""
    used: dict[str, set[int]] = {}
    for done, case in enumerate(cases, 1):
        for rater, path in [*case.masks.items(), *filter(None, [case.correction])]:
            numbers = case.read(path)
            used.setdefault(rater, set()).update(np.unique(marked(numbers)).tolist())
        on_case(done, len(cases))
    return used


def label_warnings(used: dict[str, set[int]]) -> list[str]:
    """Name the raters whose way of saving masks would pass for a style."""
    everyone = set[int]().union(*used.values())
    return [
        f"{rater} never uses label {min(everyone - own)}, which others do. That counts as their "
        "style. If it is only another numbering, renumber their masks."
        if own
        else f"every mask of {rater} is empty, so their figures mean nothing. Check those files."
        for rater, own in used.items()
        if own != everyone
    ]


def read_raters(path: Path, corrections: Path | None = None) -> list[RatedCase]:
    cases: dict[str, RatedCase] = {}
    faults, corrected = [], []
    for where, name, rater, mask, correction in _rows(path):
        case = cases.setdefault(name, RatedCase(name))
        if rater in case.masks:
            faults.append(f"{where}: rater {rater} already has a mask for case {name}.")
        case.masks[rater] = mask
        corrected += [(where, name, rater, correction)] if correction else []
    corrected += [row[:4] for row in _rows(corrections)] if corrections else []
    for where, name, rater, mask in corrected:
        if name not in cases or rater not in cases[name].masks:
            faults.append(f"{where}: {path} has no mask of case {name} by {rater} to correct.")
        elif cases[name].correction:
            faults.append(f"{where}: case {name} already has a correction. Keep the latest.")
        else:
            cases[name].correction = (rater, mask)
    if len({name.casefold() for name in cases}) < len(cases):
        faults.append(f"{path}: some case names differ only in letter case. Spell them alike.")
    raise_faults(faults)
    paths = [path for case in cases.values() for path in case.masks.values()]
    task = _by_name([*paths, *(row[3] for row in corrected)])
    return [replace(case, task=task) for case in cases.values()]


def _by_name(paths: Sequence[Path]) -> Task | None:
    """Return classes in the order of the first file's segments, if any name has two numbers."""
    numbers: dict[str, set[int]] = {}
    for named in filter(None, map(read_named_segments, paths)):
        for segment in named.segments:
            numbers.setdefault(plain_name(segment.name), set()).add(segment.number)
    if all(len(own) == 1 for own in numbers.values()):
        return None
    return Task(channels=("any",), classes=tuple(numbers))


def _rows(path: Path) -> list[tuple[str, str, str, Path, Path | None]]:
    table = read_table(path, _COLUMNS)
    raise_faults(list(table.faults(_COLUMNS, _COLUMNS)))
    rows, missing = [], []
    for at, row in table.rows:
        mask = table.locate(row["mask"])
        correction = table.locate(row["correction"]) if row["correction"] else None
        missing += [f"{at}: {f} is missing." for f in (mask, correction) if f and not f.exists()]
        rows.append((at, identity(row["case"]), identity(row["rater"]), mask, correction))
    raise_faults(missing)
    return rows
