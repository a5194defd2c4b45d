"""How a NRRD file spells its header and stores its voxels.

pynrrd parses the values. By itself it knows one spelling of each, and unpacks without a limit.
"""

import bz2
import io
import math
import re
from pathlib import Path
from typing import Any, BinaryIO

import nrrd  # type: ignore[import-untyped]
import numpy as np

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats.streams import gathered, header_lines, inflated, pieces_of
from medpriv.volumes.geometry import Array

_FIELDS = {
    name.replace(" ", ""): name
    for name in (
        *("type", "dimension", "sizes", "kinds", "endian", "encoding"),
        *("space", "space directions", "space origin", "space units"),
        *("data file", "line skip", "byte skip"),
    )
}
_NUMBERED = re.compile(r"([^%\s]*%\d{0,2}d[^%\s]*)\s+(-?\d+)\s+(-?\d+)\s+(-?\d+)(?:\s+(\d+))?")
_LISTED = re.compile(r"LIST(?:\s+(\d+))?")
_UNPACKERS = {
    **dict.fromkeys(("gzip", "gz"), inflated),
    **dict.fromkeys(("bzip2", "bz2"), lambda file: pieces_of(bz2.BZ2File(file))),
}
_TEXT = ("ascii", "text", "txt")
_MOST_FILES, _MOST_LINES, _MOST_SKIPPED_BYTES = 10**5, 10**6, 2**24


def read_header(file: BinaryIO) -> Any:
    """Return the fields that matter and the writer's own keys, and stop where the voxels start."""
    lines = (line.decode(errors="replace").rstrip() for line in header_lines(file))
    fields, keys, listed = [next(lines)], {}, []
    for line in lines:
        if not line:
            break
        name, _, value = line.partition(":")
        if (field := _field(name)) and not value.startswith("="):
            fields.append(f"{field}: {_respelled(field, value)}")
            if field == "data file" and _LISTED.fullmatch(value.strip()):
                listed = [name for name in lines if name]
        elif not line.startswith("#"):
            name, value = line.split(":=" if ":=" in line else ":", 1)
            if not _field(name):
                keys[name.strip()] = value.strip()
    header = keys | dict(nrrd.read_header(fields))
    if missing := {"type", "dimension", "sizes", "encoding"} - header.keys():
        raise MedprivError(f"its header gives no {min(missing)}")
    if header["dimension"] != len(header["sizes"]):
        raise MedprivError("its header's sizes do not fit its dimension")
    header["data file"] = _data_files(header, listed) if "data file" in header else []
    return header


def read_values(header: Any, file: BinaryIO, folder: Path) -> tuple[Array, int]:
    """Return the values in the header's order of axes, and how many more the files hold."""
    sizes, names = header["sizes"].tolist(), header["data file"]
    count = math.prod(sizes) // max(len(names), 1)
    parts = [] if names else [_part(header, file, count)]
    for name in names:
        if (path := folder / name).exists() and not path.is_file():
            raise MedprivError(f"its data file, {name}, is not an ordinary file")
        with path.open("rb") as own:
            parts.append(_part(header, own, count))
    values = np.concatenate([part[:count] for part in parts]) if parts[1:] else parts[0][:count]
    return values.reshape(sizes, order="F"), sum(map(len, parts)) - len(values)


def _field(name: str) -> str | None:
    return _FIELDS.get(name.lower().replace(" ", ""))


def _respelled(field: str, value: str) -> str:
    if field == "data file":
        return value
    value = " ".join(value.lower().split())
    if field in ("space directions", "space origin"):
        return " ".join(re.findall(r"\([^()]*\)|none|.", value.replace(" ", "")))
    return value


def _data_files(header: Any, listed: list[str]) -> list[str]:
    text, sizes = header["data file"], header["sizes"].tolist()
    if found := _NUMBERED.fullmatch(text):
        first, last, step = map(int, found.group(2, 3, 4))
        numbers = range(first, last + (1 if step > 0 else -1), step)
        listed = [found[1] % number for number in numbers[: _MOST_FILES + 1]]
    elif not (found := _LISTED.fullmatch(text)):
        return [text]
    if not 0 < len(listed) <= _MOST_FILES:
        raise MedprivError(f"its header must name between 1 and {_MOST_FILES:,} data files")
    # A file holds this many whole axes. If that is all of them, the files share the last one.
    axes = int(found.groups()[-1] or len(sizes) - 1)
    if sizes[-1] % len(listed) if axes == len(sizes) else math.prod(sizes[axes:]) != len(listed):
        raise MedprivError(f"its header names {len(listed)} data files, which do not fit its sizes")
    return listed


def _part(header: Any, file: BinaryIO, count: int) -> Array:
    """Return one file's values. The format allows more than ``count``, but not a second scan."""
    encoding, skip = header["encoding"], header.get("byte skip", 0)
    _skip_lines(file, header.get("line skip", 0))
    dtype = np.dtype(float) if encoding in _TEXT else _dtype(header)
    size = count * dtype.itemsize
    most = size + max(size - 1, 1024)
    if skip < -1 or (skip == -1 and encoding != "raw" and encoding not in _UNPACKERS):
        raise MedprivError("its byte skip is negative")
    if unpack := _UNPACKERS.get(encoding):  # Here the skip counts unpacked bytes.
        if skip > _MOST_SKIPPED_BYTES:
            raise MedprivError("its byte skip is over 16 MB, the limit for a compressed file")
        most += _MOST_SKIPPED_BYTES if skip < 0 else skip
        content = gathered(unpack(file), size + max(skip, 0), most)
        del content[: -size if skip < 0 else skip]
    else:
        start, end = file.tell(), file.seek(0, io.SEEK_END)
        if skip > end - start:
            raise MedprivError("its byte skip goes past the end of the file")
        file.seek(max(start, end - size) if skip < 0 else start + skip)
        if encoding == "raw":
            content = gathered(pieces_of(file), size, most)
        elif encoding == "hex":
            digits = file.read().translate(None, b" \t\r\n").decode()
            content = gathered([bytes.fromhex(digits)], size, most)
        elif encoding in _TEXT:
            numbers = np.fromstring(file.read().replace(b",", b" ").strip(), sep=" ")
            content = gathered([numbers.tobytes()], size, most)
        else:
            raise MedprivError("its encoding is not raw, text, hex, gzip or bzip2")
    return np.frombuffer(content, dtype, len(content) // dtype.itemsize)


def _skip_lines(file: BinaryIO, count: int) -> None:
    if not 0 <= count <= _MOST_LINES:
        raise MedprivError(f"its line skip is not between 0 and {_MOST_LINES:,}")
    if not all(file.readline() for _ in range(count)):
        raise MedprivError("its line skip goes past the end of the file")


def _dtype(header: Any) -> np.dtype[Any]:
    """pynrrd knows the forty names of types, and tells them by reading one value."""
    if header["type"] == "block":
        raise MedprivError("it holds blocks of bytes, not intensities")
    one = {name: header[name] for name in ("type", "endian") if name in header}
    one |= {"dimension": 1, "sizes": np.ones(1, int), "encoding": "raw"}
    dtype: np.dtype[Any] = nrrd.read_data(one, io.BytesIO(bytes(8))).dtype
    return dtype
