"""CSV files as spreadsheets save them, and as spreadsheets open them."""

import csv
import io
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically
from medpriv.support.names import identity

_LINES_ABOVE_HEADER = 20
_Lines = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Table:
    """The header and rows of a CSV file."""

    path: Path
    header: list[str]
    #: Each row's place, for messages, and its cells by column. A missing cell is empty.
    rows: Sequence[tuple[str, dict[str, str]]]
    _overfull: list[str]

    def faults(self, needed: Sequence[str], example: Sequence[str]) -> Iterator[str]:
        """Describe each faulty row. A missing column is an error."""
        if missing := ", ".join(name for name in needed if name not in self.header):
            raise MedprivError(
                f"{self.path}: no column named {missing}. The header must be: {','.join(example)}"
            )
        for at in self._overfull:
            yield f"{at}: more cells than columns. Quote cells that hold a comma."
        for at, row in self.rows:
            yield from (f"{at}: {name} is empty." for name in needed if not row[name])
        for at, row in self.rows:
            paths = (row[name] for name in row if name.startswith(("image", "mask")))
            for cell in (path for path in paths if os.name != "nt" and path[1:3] in (":/", ":\\")):
                yield f"{at}: {cell} is a path on a Windows drive. Make it relative to this file."
        if not self.rows:
            yield f"{self.path}: no rows below the header."

    def locate(self, cell: str) -> Path:
        """Find a file as Windows would: with either slash, and in any letter case."""
        return in_any_case(self.path.parent / cell.replace("\\", "/"))


def read_table(path: Path, known: Sequence[str]) -> Table:
    """Read from the line that names the most ``known`` columns, past any title above it."""
    _names_in.cache_clear()  # Some file systems keep a folder's time too coarsely to rely on.
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))  # It knows the byte-order marks.
        readings = [_split(text, delimiter) for delimiter in ",;\t|"]
    except OSError as error:
        raise MedprivError(f"{path}: cannot read the file ({error.strerror}).") from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise MedprivError(
            f"{path}: the encoding is not UTF-8, or this is no CSV file. Save it as 'CSV UTF-8'."
        ) from error
    starts = [(lines, at) for lines in readings for at in range(len(lines[:_LINES_ABOVE_HEADER]))]
    if not starts:
        raise MedprivError(f"{path}: the file is empty.")

    def named(start: tuple[_Lines, int]) -> int:
        cells = start[0][start[1]][1]
        return sum(_column(cell).partition("_")[0] in known for cell in cells)

    lines, first = max(starts, key=named)
    header, body = [_column(cell) for cell in lines[first][1]], lines[first + 1 :]
    if repeated := sorted(name for name, count in Counter(header).items() if name and count > 1):
        raise MedprivError(f"{path}: the column {', '.join(repeated)} appears twice.")
    placed = [(f"{path}, line {number}", cells) for number, cells in body]
    rows = [(at, defaultdict(str, zip(header, cells, strict=False))) for at, cells in placed]
    return Table(path, header, rows, [at for at, cells in placed if any(cells[len(header) :])])


def write_table(path: Path, rows: Iterable[Sequence[object]], *, for_people: bool = True) -> None:
    write_atomically(path, table_bytes(rows, for_people=for_people))


def table_bytes(rows: Iterable[Sequence[object]], *, for_people: bool = True) -> bytes:
    """For people, text that a spreadsheet would run or convert gets a leading quote."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_text, row) if for_people else row for row in rows)
    return text.getvalue().encode("utf-8-sig" if for_people else "utf-8", "backslashreplace")


def _as_text(cell: object) -> object:
    converted = r"\s*[=+\-@]|[\t\r\n]|[\d.,:/eE% -]*\d[\d.,:/eE% -]*$"
    return f"'{cell}" if isinstance(cell, str) and re.match(converted, cell) else cell


def _column(cell: str) -> str:
    return re.sub(r"\s+", "_", cell.lower())


def _split(text: str, delimiter: str) -> _Lines:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return [line for line in lines if any(line[1])]


def in_any_case(path: Path) -> Path:
    found, names = path, []
    while not os.path.lexists(found) and found != found.parent:
        names.append(found.name)
        found = found.parent
    for name in reversed(names):
        if not os.path.lexists(found / name):
            try:
                matches = _names_in(found.absolute(), found.stat().st_mtime_ns).get(
                    _folded(name), []
                )
            except (OSError, ValueError):
                return path
            if len(matches) != 1:
                return path
            name = matches[0]
        found /= name
    return found


@cache
def _names_in(folder: Path, last_change: int) -> dict[str, list[str]]:
    """A folder is listed once, however many of its files are asked for, until it changes."""
    names = defaultdict(list)
    for entry in folder.iterdir():
        names[_folded(entry.name)].append(entry.name)
    return names


def _folded(name: str) -> str:
    return identity(name).casefold()
