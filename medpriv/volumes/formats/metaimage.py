"""Reading MetaImage files (.mha, or .mhd with its data beside it) with SimpleITK."""

import math
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK
from nibabel.affines import from_matvec

from medpriv.support.errors import MedprivError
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


def read(path: Path) -> tuple[Array, Grid]:
    fields, end = _fields(path)
    reader = _reader(path)
    shape, axes = _shape(reader), reader.GetDimension()
    if axes < 3 or not fields.keys() & {"TransformMatrix", "Orientation", "Rotation"}:
        raise MedprivError("it has no 3D TransformMatrix, so left and right are unknown")
    steps = np.reshape(reader.GetDirection(), (axes, axes)) * reader.GetSpacing()
    grid = Grid(shape[:3], LPS_TO_RAS @ from_matvec(steps[:3, :3], reader.GetOrigin()[:3]))
    require_plausible(grid)
    with (data := files(path)[-1]).open("rb") as file:
        file.seek(end if data == path else max(0, int(fields.get("HeaderSize", 0))))
        is_packed = fields.get("CompressedData", "").lower().startswith(("t", "1"))
        size = _unpacked_size(file.read()) if is_packed else None
    try:
        values = _itk.GetArrayFromImage(reader.Execute())
    except RuntimeError as error:
        raise MedprivError(_CORRUPT) from error
    if size not in (None, values.nbytes):
        raise MedprivError(_CORRUPT)
    values = np.moveaxis(values, -1, 0) if reader.GetNumberOfComponents() > 1 else values
    return finite(values.T.reshape(shape).astype(np.float32)), grid


def count_channels(path: Path) -> int:
    _fields(path)
    return _shape(_reader(path))[3]


def files(path: Path) -> list[Path]:
    name = _fields(path)[0]["ElementDataFile"]
    if name.startswith("LIST") or "%" in name:
        raise MedprivError("its voxels are spread over several files. Save it as one .mha")
    return [path] if name.upper() == "LOCAL" else [path, path.parent / name]


def _fields(path: Path) -> tuple[dict[str, str], int]:
    """Return the header and its length. ITK tells neither, and fills in what a header lacks."""
    fields = {}
    with path.open("rb") as file:
        for line in file:
            name, _, value = os.fsdecode(line).partition("=")
            fields[name.strip()] = value.strip()
            if "ElementDataFile" in fields:
                return fields, file.tell()
    raise MedprivError("this is not a MetaImage file" if fields else "the file is empty")


def _reader(path: Path) -> Any:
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


def _unpacked_size(packed: bytes) -> int:
    """ITK reads a damaged stream without a word, so zlib tests its checksum first."""
    stream, size = zlib.decompressobj(zlib.MAX_WBITS | 32), 0
    try:
        for start in range(0, len(packed), 2**16):
            size += len(stream.decompress(packed[start : start + 2**16]))
    except zlib.error as error:
        raise MedprivError(_CORRUPT) from error
    if not stream.eof:
        raise MedprivError(_CORRUPT)
    return size
