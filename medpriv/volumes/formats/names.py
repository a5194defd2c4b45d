"""Telling a file's format, and listing a folder, without loading any format's library."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from medpriv.support.errors import MedprivError

#: The module that reads each suffix. A longer suffix comes before its own ending.
SUFFIXES = {
    **dict.fromkeys((".nii.gz", ".nii", ".hdr"), "nifti"),
    **dict.fromkeys((".seg.nrrd", ".seg.nhdr", ".nrrd", ".nhdr"), "nrrd"),
    **dict.fromkeys((".mha", ".mhd"), "metaimage"),
    **dict.fromkeys((".dcm", ".dicom", ".ima"), "dicom"),
}
# Old archives leave out the preamble, and start with one of the first tags of group 2 or 8.
_DICOM_START = re.compile(rb".{128}DICM|[\x02\x08]\0[\0\1\5\x08]\0([A-Z]{2}|.\0\0\0)", re.DOTALL)


def volume_stem(name: str) -> str:
    return next((name[: -len(s)] for s in SUFFIXES if name.lower().endswith(s)), name)


def format_of(path: Path) -> str | None:
    """DICOM files may have any name, so a file of no known suffix is judged by its content."""
    if named := next((kind for s, kind in SUFFIXES.items() if path.name.lower().endswith(s)), None):
        return named
    return "dicom" if path.is_dir() or starts_as_dicom(path) else None


def starts_as_dicom(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return bool(_DICOM_START.match(file.read(132)))
    except OSError as error:
        raise MedprivError(f"{path}: {error.strerror}.") from error


def files_below(folder: Path) -> list[Path]:
    """Return the files that are not hidden. Links are followed, unless they lead back up."""
    return list(_walk(folder, ())) if folder.is_dir() else []


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    real = Path(os.path.realpath(folder))
    if any(parent.is_relative_to(real) for parent in above):
        return
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise MedprivError(f"{folder}: {error.strerror}.") from error
    for path in paths:
        yield from _walk(path, (*above, real)) if path.is_dir() else [path]
