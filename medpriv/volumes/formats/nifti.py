"""Reading and writing NIfTI files.

nibabel parses the headers, but does not open the files: it trusts file names, guesses an
orientation where there is none, and stops reading before the gzip checksum.
"""

import gzip
import io
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.affines import voxel_sizes
from nibabel.arrayproxy import ArrayProxy
from nibabel.spatialimages import HeaderDataError

from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically
from medpriv.volumes.formats.streams import TOO_MUCH
from medpriv.volumes.geometry import (
    Array,
    Grid,
    checked_shape,
    finite,
    require_invertible,
    require_plausible,
)

_SLACK_BYTES = 2**24  # Room for header extensions and padding.
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}
_PIECE = 2**18  # Voxels that stay in a CPU's cache.
_ZlibError: Any = isal_zlib.error
_IMPOSTORS = {
    rb".{128}DICM": "this is DICOM under a NIfTI name. Unpack or rename it",
    rb"\x1f\x8b": "it was compressed twice. Unpack it once",
    rb"version https://git-lfs": "this is a Git LFS pointer. Fetch the scan with git lfs pull",
    rb"[./\w]*annex/objects": "this is a git-annex pointer. Fetch the scan with git annex get",
    rb"\s*<(!doctype|html)": "this is a web page, not a NIfTI file. Download the scan again",
    rb"\0\x05\x16\x07": "this is a macOS ._ stub, not the scan",
    rb"NRRD": "this is NRRD. Give it the suffix .nrrd",
    rb"\\\x01\0\0.{344}|\0\0\x01\\.{344}": "this is Analyze 7.5, which has no reliable orientation",
    rb"\\\x01\0\0|\0\0\x01\\": "the file is truncated. Copy it again",
}
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units"),
)


def read(path: Path) -> tuple[Array, Grid]:
    with _open(path) as stream:
        header = _parse_header(stream.read(540))
        shape = checked_shape(header.get_data_shape())
        grid = _grid(header, shape[:3])
    with _open(path if header["magic"].item().startswith(b"n+") else _img(path)) as stream:
        return _values(stream, header, shape), grid


def count_channels(path: Path) -> int:
    with _open(path) as stream:
        return checked_shape(_parse_header(stream.read(540)).get_data_shape())[3]


def files(path: Path) -> list[Path]:
    """Of a pair, only the .img counts: stored runs hold its hash."""
    return [_img(path) if path.suffix.lower() == ".hdr" else path]


def write_nifti(path: Path, data: Array, grid: Grid) -> None:
    write_atomically(path, igzip.compress(to_image(data, grid).to_bytes(), 1, mtime=0))


def to_image(data: Array, grid: Grid) -> nib.Nifti1Image:
    """Return unscaled values under a header that holds geometry and nothing else."""
    header = nib.Nifti1Image(data, None, dtype=data.dtype).header
    if grid.header_fields is None:
        header.set_qform(grid.affine, code="scanner")
        header.set_sform(grid.affine, code="scanner")
        header.set_xyzt_units("mm")
    for name, value in (grid.header_fields or {}).items():
        header[name] = value
    return nib.Nifti1Image(data, None, header)


@dataclass(frozen=True)
class ImageInMemory:
    """A user's nibabel image, which is checked and read exactly as a file would be."""

    image: Any

    def __str__(self) -> str:
        return self.image.get_filename() or "The image in memory"

    def read(self) -> tuple[Array, Grid]:
        header, data = self.image.header, self.image.dataobj
        kind = nib.Nifti2Image if isinstance(header, nib.Nifti2Header) else nib.Nifti1Image
        try:
            raw = data.get_unscaled() if isinstance(data, ArrayProxy) else np.asarray(data)
            copy = kind(raw, self.image.affine, header, dtype=raw.dtype)
            if isinstance(data, ArrayProxy):
                copy.header.set_slope_inter(data.slope, data.inter)
            content = copy.to_bytes()
        except (HeaderDataError, ValueError, OSError, zlib.error) as error:
            raise MedprivError(f"nibabel cannot read it as NIfTI ({error})") from error
        header = _parse_header(content[:540])
        shape = checked_shape(header.get_data_shape())
        return _values(io.BytesIO(content), header, shape), _grid(header, shape[:3])


def _img(header: Path) -> Path:
    return header.with_suffix(".IMG" if header.suffix.isupper() else ".img")


@contextmanager
def _open(path: Path) -> Iterator[io.BufferedIOBase]:
    try:
        with path.open("rb") as file:
            yield igzip.IGzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (gzip.BadGzipFile, _ZlibError, HeaderDataError) as error:
        raise MedprivError(f"the file is corrupt ({error}). Copy it again") from error


def _parse_header(start: bytes) -> Any:
    if start[344:348] in (b"n+1\0", b"ni1\0"):
        return nib.Nifti1Header(start[:348], check=False)
    if start[4:8] in (b"n+2\0", b"ni2\0") and len(start) == 540:
        return nib.Nifti2Header(start, check=False)
    if not start:
        raise MedprivError("the file is empty")
    for pattern, cause in _IMPOSTORS.items():
        if re.match(pattern, start, re.DOTALL | re.IGNORECASE):
            raise MedprivError(cause)
    raise MedprivError("this is not a NIfTI, NRRD, MetaImage or DICOM file")


@np.errstate(all="ignore")  # An absurd number is refused by name.
def _grid(header: Any, shape: tuple[int, ...]) -> Grid:
    header = _with_valid_qform(header)
    forms = [header.get_sform()] if header["sform_code"] > 0 else []
    if header["qform_code"] > 0:
        forms.append(header.get_qform())
    if not forms:
        raise MedprivError("it has no qform or sform, so left and right are unknown")
    affine = forms[0].astype(np.float64)
    require_invertible(affine)
    if np.linalg.det(affine) * np.linalg.det(forms[-1]) < 0:
        raise MedprivError("its qform and sform disagree on left and right")
    if not np.allclose(voxel_sizes(affine), voxel_sizes(forms[-1]), rtol=0.25):
        raise MedprivError("its qform and sform disagree on the voxel size")
    affine[:3] *= _MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
    grid = Grid(shape, affine, {name: header[name].copy() for name in _GEOMETRY_FIELDS})
    require_plausible(grid)
    return grid


def _with_valid_qform(header: Any) -> Any:
    # Some converters write a quaternion just over length 1, or a handedness of 0 instead of 1.
    header = header.copy()
    names = ("quatern_b", "quatern_c", "quatern_d")
    length = max(1.0, math.hypot(*(float(header[name]) for name in names)))
    for name in names:
        header[name] = header[name] / length
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    if (header["pixdim"][1:4] < 0).any():  # An old way to flip an axis; readers disagree on it.
        if header["sform_code"] <= 0 < header["qform_code"]:
            raise MedprivError("its voxel size (pixdim) is negative, so its axes may be flipped")
        header["pixdim"][1:4] = np.abs(header["pixdim"][1:4])
    return header


@np.errstate(all="ignore")
def _values(stream: io.BufferedIOBase, header: Any, shape: tuple[int, ...]) -> Array:
    try:
        dtype = header.get_data_dtype()
    except KeyError as error:
        raise MedprivError("its data type is unknown") from error
    if dtype.kind not in "iuf":
        raise MedprivError("it holds colour or complex values, not intensities")
    if not 0 <= header["vox_offset"] <= _SLACK_BYTES:
        raise MedprivError("its header places the voxels at an impossible offset")
    first_free = int(header["sizeof_hdr"]) + 4 if header["magic"].item().startswith(b"n+") else 0
    stream.seek(max(int(header["vox_offset"]), first_free))
    count = math.prod(shape)
    for start in range(0, count, _PIECE):
        wanted = min(_PIECE, count - start) * dtype.itemsize
        if len(piece := stream.read(wanted)) < wanted:
            raise EOFError
        if not start:  # No sooner, since a header's size may be false.
            values = np.empty(count, np.float32)
        values[start : start + _PIECE] = np.frombuffer(piece, dtype)
    if len(stream.read(_SLACK_BYTES)) == _SLACK_BYTES:  # Reaching the end tests the checksum.
        raise MedprivError(TOO_MUCH)
    values = values.reshape(shape, order="F")
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0):
        return finite(values * np.float32(slope) + np.float32(intercept))
    return finite(values) if dtype.kind == "f" else values
