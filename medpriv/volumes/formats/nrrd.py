"""Reading NRRD files, and 3D Slicer's segmentations, with pynrrd."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import nrrd  # type: ignore[import-untyped]
import numpy as np
from nibabel.affines import from_matvec

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats.named_segments import NamedSegments, Piece, Segment
from medpriv.volumes.formats.nrrd_storage import read_header, read_values
from medpriv.volumes.geometry import Array, Grid, checked_shape, finite, require_plausible

_SIGNS = {"ras": (1, 1, 1), "las": (-1, 1, 1), "lps": (-1, -1, 1)}
_MM_PER_UNIT = {"": 1, "mm": 1, "cm": 10, "m": 1000, "um": 0.001}


def read(path: Path) -> tuple[Array, Grid]:
    values, grid = _stored(path)
    with np.errstate(over="ignore"):  # What overflows is refused as infinite.
        return finite(values.astype(np.float32)), grid


def count_channels(path: Path) -> int:
    with _open(path) as (header, _):
        return _shape(header)[3]


def files(path: Path) -> list[Path]:
    with _open(path) as (header, _):
        return [path, *(path.parent / name for name in header["data file"])]


def read_named_segments(path: Path) -> NamedSegments | None:
    with _open(path) as (header, _):
        keys = [key.removesuffix("Name") for key in header if re.fullmatch(r"Segment\d+_Name", key)]
        # Before Slicer 4.11, each segment had a layer to itself, and no number.
        layers = [int(header.get(f"{key}Layer", key[7:-1])) for key in keys]
        labels = [int(header.get(f"{key}LabelValue", 0)) for key in keys]
    if not keys:
        return None
    values, grid = _stored(path)
    if not 0 <= min(layers) <= max(layers) < values.shape[3]:
        raise MedprivError("its header lists a segment in a layer that it does not hold")
    numbers = labels if len({0, *labels}) > len(labels) else range(1, len(keys) + 1)
    segments, listed = [], 0
    for key, layer, label, number in zip(keys, layers, labels, numbers, strict=True):
        indices = np.argwhere(values[..., layer] == label if label else values[..., layer])
        segments.append(Segment(header[f"{key}Name"], number, [Piece(indices, grid.affine)]))
        listed += len(indices)
    if listed < np.count_nonzero(values):
        raise MedprivError("it holds a label for which its header names no segment")
    return NamedSegments(segments)


@contextmanager
def _open(path: Path) -> Iterator[tuple[Any, BinaryIO]]:
    with path.open("rb") as file:
        if not file.peek(4).startswith(b"NRRD"):
            raise MedprivError("this is not a NRRD file" if file.peek(1) else "the file is empty")
        try:
            with np.errstate(all="ignore"):  # An absurd number is refused by name.
                yield read_header(file), file
        except MedprivError:
            raise
        except (nrrd.NRRDError, OSError, ValueError, LookupError) as error:
            if getattr(error, "errno", None):  # A damaged bzip2 stream is an OSError without one.
                raise
            raise MedprivError(f"the NRRD file is truncated or corrupt ({error})") from error


def _stored(path: Path) -> tuple[Array, Grid]:
    with _open(path) as (header, file):
        shape = _shape(header)
        grid = Grid(shape[:3], _affine(header))
        require_plausible(grid)
        values, unused = read_values(header, file, path.parent)
        if unused:
            note = f"{unused} value(s) beyond the sizes in its header were not read."
            grid = replace(grid, notes=(note,))
        return np.moveaxis(values, _space_axes(header), (0, 1, 2)).reshape(shape), grid


def _space_axes(header: Any) -> list[int]:
    directions = header.get("space directions", [])
    axes = [axis for axis, step in enumerate(directions) if np.nan_to_num(step[:3]).any()]
    if len(axes) != 3 or len(directions) != header["dimension"]:
        raise MedprivError("it has no three space directions, so left and right are unknown")
    return axes


def _shape(header: Any) -> tuple[int, ...]:
    if any(re.search("color|complex", kind) for kind in header.get("kinds", [])):
        raise MedprivError("it holds colour or complex values, not intensities")
    axes = _space_axes(header)
    return checked_shape([*header["sizes"][axes], *np.delete(header["sizes"], axes)])


def _affine(header: Any) -> Array:
    initials = re.sub(
        r"(r)ight|(l)eft|(a)nterior|(p)osterior|(s)uperior|[-_ ]",
        r"\1\2\3\4\5",
        header.get("space", ""),
    )
    space = initials.removesuffix("time").removesuffix("t")
    if space not in _SIGNS:
        raise MedprivError("its space is not RAS, LAS or LPS, so left and right are unknown")
    units = header.get("space units", [""] * 3)[:3]
    if not set(units) <= _MM_PER_UNIT.keys():
        raise MedprivError("its space units are not mm, cm, m or um")
    if len(units) != 3 or len(header.get("space origin", units)) < 3:
        raise MedprivError("its space units or origin are not those of three axes")
    scale = np.multiply(_SIGNS[space], [_MM_PER_UNIT[unit] for unit in units])
    steps = header["space directions"][_space_axes(header), :3] * scale
    return np.asarray(from_matvec(steps.T, header.get("space origin", np.zeros(3))[:3] * scale))
