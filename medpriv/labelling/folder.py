"""Keeping a folder of masks to one model, and to one job at a time."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from medpriv.support.errors import MedprivError
from medpriv.support.files import read_json, remove_partial_files, write_json

FORMAT = 1
#: How a mask's name ends, in each output format.
SUFFIXES = {"nifti": ".nii.gz", "seg": ".seg.dcm", "rtstruct": ".rtstruct.dcm"}
_MARKER = ".labelling.json"
_SEVERAL = "several"


@contextmanager
def claimed(folder: Path, model: str, *, overwrite: bool) -> Iterator[set[Path]]:
    """Hold a folder for the model with this hash. Add the masks written to the set it gives."""
    with _locked(folder, model):
        is_foreign = _holds_another(folder, model)
        if is_foreign and not overwrite:
            raise MedprivError(
                f"{folder} holds another model's masks. Use another --output, or --overwrite."
            )
        _mark(folder, _SEVERAL if is_foreign else model)
        remove_partial_files(folder)
        written: set[Path] = set()
        yield written
        if is_foreign and written.issuperset(_masks(folder)):
            _mark(folder, model)


@contextmanager
def _locked(folder: Path, model: str) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".labelling.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        if _holds_another(folder, model):
            raise MedprivError(
                f"{folder} is being filled by another model. Use another --output."
            ) from error
        logging.getLogger("medpriv").warning("Waiting for another job that writes to %s.", folder)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _holds_another(folder: Path, model: str) -> bool:
    marker = folder / _MARKER
    return marker.exists() and read_json(marker, version=FORMAT).get("model") != model


def _mark(folder: Path, model: str) -> None:
    write_json(folder / _MARKER, {"format": FORMAT, "model": model})


def _masks(folder: Path) -> list[Path]:
    files = (file for suffix in SUFFIXES.values() for file in folder.rglob(f"*{suffix}"))
    return [file for file in files if not file.name.endswith(".probabilities.nii.gz")]
