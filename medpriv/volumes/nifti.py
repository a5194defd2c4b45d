"""Reading and writing NIfTI files.

nibabel parses the headers, but does not open the files: it trusts file names, guesses an
orientation where there is none, and stops reading before the gzip checksum.
"""

import gzip
import hashlib
import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.affines import voxel_sizes
from nibabel.spatialimages import HeaderDataError

from medpriv._errors import MedprivError
from medpriv._files import write_atomically
from medpriv.volumes.geometry import Array, Grid

MAX_VALUES = 2**29
_SUFFIXES = (".nii.gz", ".nii", ".hdr")
_SLACK_BYTES = 2**24  # Room for header extensions and padding.
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}
_PIECE_BYTES = 2**24
_ZlibError: Any = isal_zlib.error
_IMPOSTORS = {
    rb".{128}DICM": "this is DICOM. Convert it to NIfTI, for example with dcm2niix",
    rb"\x1f\x8b": "it was compressed twice. Unpack it once",
    rb"version https://git-lfs": "this is a Git LFS pointer. Fetch the scan with git lfs pull",
    rb"[./\w]*annex/objects": "this is a git-annex pointer. Fetch the scan with git annex get",
    rb"\s*<(!doctype|html)": "this is a web page, not a NIfTI file. Download the scan again",
    rb"\0\x05\x16\x07": "this is a macOS ._ stub, not the scan",
    rb"NRRD": "this is NRRD. Export it as NIfTI",
    rb"\\\x01\0\0.{344}|\0\0\x01\\.{344}": "this is Analyze 7.5, which has no reliable orientation",
    rb"\\\x01\0\0|\0\0\x01\\": "the file is truncated. Copy it again",
}
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units"),
)


def find_nifti_files(folder: Path) -> list[Path]:
    """Return the NIfTI files below a folder, except hidden ones."""
    return [
        file
        for file in sorted(folder.rglob("*"))
        if file.name.lower().endswith(_SUFFIXES)
        and not file.is_dir()
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]


def nifti_stem(name: str) -> str:
    return next((name[: -len(s)] for s in _SUFFIXES if name.lower().endswith(s)), name)


def file_hash(path: Path) -> str:
    with (_voxel_file(path) if path.suffix.lower() == ".hdr" else path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_nifti(path: Path) -> tuple[Array, Grid]:
    """Return float32 values of shape (x, y, z, channels), with NaN as zero, and their grid."""
    try:
        with _open(path) as stream:
            header = _parse_header(stream.read(540))
            shape = _checked_shape(header)
            grid = _grid(header, shape[:3])
            if header["magic"].item().startswith(b"n+"):
                return _values(stream, header, shape), grid
        with _open(_voxel_file(path)) as stream:
            return _values(stream, header, shape), grid
    except FileNotFoundError as error:
        missing = "the file" if error.filename == str(path) else Path(error.filename).name
        raise MedprivError(f"{path}: {missing} is missing.") from error
    except EOFError as error:
        raise MedprivError(f"{path}: the file is truncated. Copy it again.") from error
    except (gzip.BadGzipFile, _ZlibError, HeaderDataError) as error:
        raise MedprivError(f"{path}: the file is corrupt ({error}). Copy it again.") from error
    except OSError as error:
        raise MedprivError(f"{path}: {error.strerror}.") from error
    except MemoryError as error:
        raise MedprivError(f"{path}: there is not enough memory to read it.") from error
    except MedprivError as error:
        raise MedprivError(f"{path}: {error}.") from error


def count_channels(path: Path) -> int | None:
    """Read only the header. A faulty file gives ``None``; reading it will name the cause."""
    try:
        with _open(path) as stream:
            return _checked_shape(_parse_header(stream.read(540)))[3]
    except (OSError, EOFError, _ZlibError, HeaderDataError, MedprivError):
        return None


def write_nifti(path: Path, data: Array, grid: Grid) -> None:
    """Write unscaled values to a gzipped file whose header holds geometry and nothing else."""
    image = nib.Nifti1Image(data, None, dtype=data.dtype)
    if grid.header_fields is None:
        image.header.set_qform(grid.affine, code="scanner")
        image.header.set_sform(grid.affine, code="scanner")
        image.header.set_xyzt_units("mm")
    else:
        for name, value in grid.header_fields.items():
            image.header[name] = value
    write_atomically(path, igzip.compress(image.to_bytes(), compresslevel=1, mtime=0))


def _voxel_file(header: Path) -> Path:
    return header.with_suffix(".IMG" if header.suffix.isupper() else ".img")


@contextmanager
def _open(path: Path) -> Iterator[io.BufferedIOBase]:
    with path.open("rb") as file:
        yield igzip.IGzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file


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
    raise MedprivError("this is not a NIfTI file")


def _checked_shape(header: Any) -> tuple[int, ...]:
    shape = (*(int(length) for length in header.get_data_shape()), 1, 1, 1)
    if min(shape) < 1 or math.prod(shape) > MAX_VALUES:
        raise MedprivError(f"the header claims {shape[:-3]} voxels; the limit is {MAX_VALUES:,}")
    if sum(length > 1 for length in shape[3:]) > 1:
        raise MedprivError(f"its shape {shape[:-3]} is neither 3D nor channel-last 4D")
    return (*shape[:3], math.prod(shape[3:]))


def _grid(header: Any, shape: tuple[int, ...]) -> Grid:
    header = _with_valid_qform(header)
    forms = [header.get_sform()] if header["sform_code"] > 0 else []
    if header["qform_code"] > 0:
        forms.append(header.get_qform())
    if not forms:
        raise MedprivError("it has no qform or sform, so left and right are unknown")
    affine = forms[0].astype(np.float64)
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise MedprivError("its affine is not finite or not invertible")
    if np.linalg.det(affine) * np.linalg.det(forms[-1]) < 0:
        raise MedprivError("its qform and sform disagree on left and right")
    if not np.allclose(voxel_sizes(affine), voxel_sizes(forms[-1]), rtol=0.25):
        raise MedprivError("its qform and sform disagree on the voxel size")
    affine[:3] *= _MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
    if not 1 <= (extent := max(voxel_sizes(affine) * shape)) <= 5000:
        raise MedprivError(f"it would be {extent:g} mm across; check the header's units")
    return Grid(shape, affine, {name: header[name].copy() for name in _GEOMETRY_FIELDS})


def _with_valid_qform(header: Any) -> Any:
    # Converters round quaternions to just over length 1, and leave the handedness at 0.
    header = header.copy()
    names = ("quatern_b", "quatern_c", "quatern_d")
    length = max(1.0, math.hypot(*(float(header[name]) for name in names)))
    for name in names:
        header[name] = header[name] / length
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    return header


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
    pieces, left = [], math.prod(shape) * dtype.itemsize
    while left:  # Piece by piece, so that a false header claims no memory.
        pieces.append(stream.read(wanted := min(left, _PIECE_BYTES)))
        left -= wanted
        if len(pieces[-1]) < wanted:
            raise EOFError
    if len(stream.read(_SLACK_BYTES)) == _SLACK_BYTES:  # Reaching the end tests the checksum.
        raise MedprivError("it holds far more data than its header describes")
    values = np.concatenate([np.frombuffer(piece, dtype) for piece in pieces], dtype=np.float32)
    values = values.reshape(shape, order="F")
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0):
        values = values * np.float32(slope) + np.float32(intercept)
    if (dtype.kind == "f" or slope not in (None, 1)) and not np.isfinite(values).all():
        if np.isinf(values).any():
            raise MedprivError("it holds infinite values")
        values[np.isnan(values)] = 0
    return values
