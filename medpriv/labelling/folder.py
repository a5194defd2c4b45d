"""A folder of masks: one model, one job at a time, and a record of where each mask came from."""

import hashlib
import logging
import os
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError

from medpriv.labelling.records import Record
from medpriv.support.errors import MedprivError
from medpriv.support.files import (
    file_sha256,
    read_json,
    remove_partial_files,
    rename_durably,
    write_json,
)
from medpriv.support.publishing import require_outside_release
from medpriv.volumes.formats.names import files_below

FORMAT = 1
#: How a mask's name ends, in each output format.
SUFFIXES = {"nifti": ".nii.gz", "seg": ".seg.dcm", "rtstruct": ".rtstruct.dcm"}
#: Where a mask goes that had to make room. It is hidden, so that no program takes it for current.
REPLACED = ".replaced"
_MARKER, _RECORDS = ".labelling.json", ".labelling"
_PROBABILITIES = ".probabilities.nii.gz"
_SEVERAL = "several"


@dataclass(frozen=True)
class Folder:
    """A folder of masks that this job holds. Each mask has a record in a hidden subfolder."""

    path: Path
    #: The model whose folder it was before this job, if that is known.
    earlier_model: str
    #: The masks that this job wrote.
    written: set[Path] = field(default_factory=set)

    def masks(self) -> list[Path]:
        ends = tuple(SUFFIXES.values())
        files = (file for file in files_below(self.path) if file.name.endswith(ends))
        return [file for file in files if not file.name.endswith(_PROBABILITIES)]

    def name_of(self, mask: Path) -> str:
        return mask.relative_to(self.path).as_posix()

    def probabilities(self, name: str) -> Path:
        return self.path / f"{_stem(name)}{_PROBABILITIES}"

    def overlay(self, name: str) -> Path:
        return self.path / f"{_stem(name)}.png"

    def picture(self, name: str) -> Path:
        """The review page's smaller copy of an overlay."""
        return self._file(name).with_suffix(".webp")

    def record(self, name: str) -> Record | None:
        return _read(self._file(name))

    def records(self) -> list[Record]:
        return list(filter(None, map(_read, sorted(self.path.glob(f"{_RECORDS}/*.json")))))

    def keep(self, record: Record) -> None:
        """A failure is kept apart, since the mask of an earlier scan may still have its name."""
        failure = self._file(record.name, has_failed=True)
        file = failure if record.status == "failed" else self._file(record.name)
        write_json(file, {"format": FORMAT, **record.model_dump()})
        if file != failure:
            failure.unlink(missing_ok=True)

    def forget(self, record: Record) -> None:
        self._file(record.name, has_failed=record.status == "failed").unlink(missing_ok=True)
        if record.status != "failed":
            self.picture(record.name).unlink(missing_ok=True)

    def vacate(self, name: str, *, disposable: Container[str]) -> Path | None:
        """Remove a mask with its maps and pictures. Return where it went, if it had to be saved.

        ``disposable`` holds the hashes of files that may simply be deleted.
        """
        mask, saved = self.path / name, None
        for extra in (self.probabilities(name), self.overlay(name), self.picture(name)):
            extra.unlink(missing_ok=True)
        if mask.exists():
            if file_sha256(mask) in disposable:
                mask.unlink()
            else:
                places = (self.path / REPLACED / str(number) / name for number in count(1))
                saved = next(place for place in places if not place.exists())
                saved.parent.mkdir(parents=True, exist_ok=True)
                rename_durably(mask, saved)
        return saved

    def _file(self, name: str, *, has_failed: bool = False) -> Path:
        key = hashlib.sha256(os.fsencode(name)).hexdigest()[:32]
        return self.path / _RECORDS / f"{key}{'-failed' * has_failed}.json"


@contextmanager
def claimed(folder: Path, model: str, *, overwrite: bool) -> Iterator[Folder]:
    """Hold a folder for the model with this hash."""
    require_outside_release(folder, "masks are as private as their scans")
    with _locked(folder, model):
        earlier = _model_of(folder)
        is_foreign = _holds_another(folder, model)
        if is_foreign and not overwrite:
            raise MedprivError(
                f"{folder} holds another model's masks. Use another --output, or --overwrite."
            )
        _mark(folder, _SEVERAL if is_foreign else model)
        remove_partial_files(folder)
        yield (held := Folder(folder, "" if earlier in (None, _SEVERAL) else str(earlier)))
        if is_foreign and held.written.issuperset(held.masks()):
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


def _model_of(folder: Path) -> str | None:
    marker = folder / _MARKER
    return str(read_json(marker, version=FORMAT).get("model")) if marker.exists() else None


def _holds_another(folder: Path, model: str) -> bool:
    return _model_of(folder) not in (None, model)


def _mark(folder: Path, model: str) -> None:
    write_json(folder / _MARKER, {"format": FORMAT, "model": model})


def _stem(name: str) -> str:
    return next(name.removesuffix(end) for end in SUFFIXES.values() if name.endswith(end))


def _read(file: Path) -> Record | None:
    """A mask whose record cannot be read is checked like one that has none."""
    if not file.exists():
        return None
    try:
        return Record.model_validate(read_json(file, version=FORMAT))
    except (MedprivError, ValidationError):
        logging.getLogger("medpriv").warning("Passed over %s: this record cannot be read.", file)
        return None
