"""Reading MetaImage files (.mha, or .mhd with its data beside it) with SimpleITK."""

import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK
from nibabel.affines import from_matvec

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats.streams import gathered, header_lines, inflated
from medpriv.volumes.geometry import (
    LPS_TO_RAS,
    Array,
    Grid,
    checked_shape,
    finite,
    require_plausible,
)

_CORRUPT = "the MetaImage file is truncated or corrupt. Copy it again"
_itk: Any = SimpleITK  # It has no type annotations.


@np.errstate(all="ignore")  # An absurd number is refused by name.
def read(path: Path) -> tuple[Array, Grid]:
    fields, end = _fields(path)
    reader = _reader(path, fields)
    shape, axes = _shape(reader), reader.GetDimension()
    if axes < 3 or not fields.keys() & {"TransformMatrix", "Orientation", "Rotation"}:
        raise MedprivError("it has no 3D TransformMatrix, so left and right are unknown")
    steps = np.reshape(reader.GetDirection(), (axes, axes)) * reader.GetSpacing()
    grid = Grid(shape[:3], LPS_TO_RAS @ from_matvec(steps[:3, :3], reader.GetOrigin()[:3]))
    require_plausible(grid)
    if (data := files(path)[-1]).exists() and not data.is_file():
        raise MedprivError(f"its data file, {data.name}, is not an ordinary file")
    dtype = _itk.GetArrayFromImage(_itk.Image([1, 1], reader.GetPixelID())).dtype
    size, components = math.prod(shape) * dtype.itemsize, reader.GetNumberOfComponents()
    start = max(_number(fields, "HeaderSize"), end if data == path else 0)
    # ITK reads a damaged stream or too short a text without a word, and reserves its memory first.
    if _is_set(fields.get("CompressedData", "")):
        with data.open("rb") as file:
            file.seek(start)
            content = gathered(inflated(file), size, size)
        order = fields.get("BinaryDataByteOrderMSB", fields.get("ElementByteOrderMSB", ""))
        values = np.frombuffer(content, dtype.newbyteorder(">" if _is_set(order) else "<"))
    else:
        if _is_set(fields.get("BinaryData", "True")):
            is_short = data.stat().st_size - start < size
        else:
            is_short = sum(1 for _ in re.finditer(rb"\S+", data.read_bytes()[start:])) < math.prod(
                shape
            )
        if is_short:
            raise EOFError
        try:
            values = _itk.GetArrayFromImage(reader.Execute())
        except RuntimeError as error:
            raise MedprivError(_CORRUPT) from error
    values = values.reshape(-1, components).T.reshape(shape[::-1]).T
    return finite(values.astype(np.float32)), grid


def count_channels(path: Path) -> int:
    return _shape(_reader(path, _fields(path)[0]))[3]


def files(path: Path) -> list[Path]:
    name = _fields(path)[0]["ElementDataFile"]
    if name.startswith("LIST") or "%" in name:
        raise MedprivError("its voxels are spread over several files. Save it as one .mha")
    if "\0" in name:
        raise MedprivError(_CORRUPT)
    return [path] if name.upper() == "LOCAL" else [path, path.parent / name]


def _fields(path: Path) -> tuple[dict[str, str], int]:
    """Return the header and its length. ITK tells neither, and fills in what a header lacks."""
    fields = {}
    with path.open("rb") as file:
        for line in header_lines(file):
            name, _, value = os.fsdecode(line).partition("=")
            fields[name.strip()] = value.strip()
            if "ElementDataFile" in fields:
                return fields, file.tell()
    raise MedprivError("this is not a MetaImage file" if fields else "the file is empty")


def _is_set(value: str) -> bool:
    return value.lower().startswith(("t", "1"))


def _number(fields: dict[str, str], name: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,12}", value := fields.get(name, "0")):
        raise MedprivError(f"its {name} is not a whole number of a possible size")
    return int(value)


def _reader(path: Path, fields: dict[str, str]) -> Any:
    if not 1 <= _number(fields, "NDims") <= 5:
        raise MedprivError("its NDims is not between 1 and 5")
    if any("\udc80" <= letter <= "\udcff" for letter in str(path)):  # ITK would end the process.
        raise MedprivError("its path is not valid UTF-8, which ITK needs. Rename it")
    reader = _itk.ImageFileReader()
    reader.SetImageIO("MetaImageIO")
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError as error:
        raise MedprivError(_CORRUPT) from error
    return reader


def _shape(reader: Any) -> tuple[int, ...]:
    size = (*reader.GetSize(), 1, 1)
    return checked_shape([*size[:3], math.prod(size[3:]), reader.GetNumberOfComponents()])
