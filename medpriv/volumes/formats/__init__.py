"""Finding and reading scans and masks.

Each format has a module, which is listed in ``names.SUFFIXES`` and loaded on first use. It offers
``read``, ``count_channels`` and ``files``, and ``read_named_segments`` if it can name a mask's
segments.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats import nifti
from medpriv.volumes.formats.named_segments import NamedSegments
from medpriv.volumes.formats.names import files_below, format_of, volume_stem
from medpriv.volumes.geometry import Array, Grid

__all__ = [
    "Source",
    "count_channels",
    "file_hash",
    "files_of",
    "find_volumes",
    "format_of",
    "is_dicom_mask",
    "naming",
    "passed_over",
    "read_named_segments",
    "read_volume",
    "volume_stem",
]
Source = Path | nifti.ImageInMemory


def find_volumes(folder: Path) -> list[Path]:
    """Return one path for each scan or mask below a folder. A DICOM series counts as one."""
    return sorted(_volumes(folder))


def passed_over(folder: Path) -> list[Path]:
    """Return the files below a folder that are neither hidden nor part of any volume."""
    used = {file for files in _volumes(folder).values() for file in files}
    return [f for f in files_below(folder) if f not in used and f.name.upper() != "DICOMDIR"]


def read_volume(path: Source) -> tuple[Array, Grid]:
    """Return float32 values of shape (x, y, z, channels), with NaN as zero, and their grid."""
    with naming(path):
        return _module(path).read(path) if isinstance(path, Path) else path.read()


def read_named_segments(path: Path) -> NamedSegments | None:
    """Return a mask's named segments, or ``None`` if the file holds only numbers."""
    with naming(path):
        module = _module(path)
        return module.read_named_segments(path) if hasattr(module, "read_named_segments") else None


def is_dicom_mask(path: Source) -> bool:
    """Tell whether a path names a SEG or RTSTRUCT rather than a scan."""
    if not isinstance(path, Path) or format_of(path) != "dicom":
        return False
    with naming(path):
        return bool(_module(path).named_series(path).is_mask)


def count_channels(path: Path) -> int | None:
    """Read only the header. A faulty file gives ``None``; reading it will name the cause."""
    with suppress(MedprivError), naming(path):
        return int(_module(path).count_channels(path))
    return None


def file_hash(path: Path) -> str:
    """Hash all of a volume's files, whatever their names and order."""
    hashes = set()
    with naming(path):
        for part in _module(path).files(path):
            with part.open("rb") as file:
                hashes.add(hashlib.file_digest(file, "sha256").hexdigest())
    if len(hashes) == 1:
        return hashes.pop()
    return hashlib.sha256("".join(sorted(hashes)).encode()).hexdigest()


def files_of(path: Path) -> list[Path]:
    """Return every file that reading a volume may open, without reading a series' headers."""
    if path.is_dir() or path.name.upper() == "DICOMDIR":
        return list(files_below(path if path.is_dir() else path.parent))
    if format_of(path) == "dicom":
        return sorted(file for file in path.parent.iterdir() if file.is_file())
    with naming(path):
        return [path, *_module(path).files(path)]


@contextmanager
def naming(path: Source) -> Iterator[None]:
    """Turn what goes wrong in reading into a message that starts with the path."""
    try:
        yield
    except FileNotFoundError as error:
        missing = "the file" if error.filename in (None, str(path)) else Path(error.filename).name
        raise MedprivError(f"{path}: {missing} is missing.") from error
    except EOFError as error:
        raise MedprivError(f"{path}: the file is truncated. Copy it again.") from error
    except OSError as error:
        raise MedprivError(f"{path}: {error.strerror}.") from error
    except MemoryError as error:
        raise MedprivError(f"{path}: there is not enough memory to read it.") from error
    except MedprivError as error:
        cause = str(error).removeprefix(f"{path}: ").removesuffix(".")
        raise MedprivError(f"{path}: {cause}.") from error


def _module(path: Path) -> ModuleType:
    """An unknown file goes to NIfTI's reader, which says what it looks like."""
    return import_module(f"{__name__}.{format_of(path) or 'nifti'}")


def _volumes(folder: Path) -> dict[Path, list[Path]]:
    kinds = {file: format_of(file) for file in files_below(folder)}
    volumes = {file: [file] for file, kind in kinds.items() if kind not in (None, "dicom")}
    for file, parts in volumes.items():
        with suppress(MedprivError), naming(file):  # Reading it will name the cause.
            parts += _module(file).files(file)
    if "dicom" in kinds.values():
        from medpriv.volumes.formats.dicom import find_series

        volumes |= {series.path: list(series.files) for series in find_series(folder)}
    return volumes
