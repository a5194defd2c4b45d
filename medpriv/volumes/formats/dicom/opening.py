"""Opening one DICOM file with pydicom, and finding a slice's tags in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from nibabel.affines import from_matvec
from pydicom import Dataset, uid
from pydicom.pixels import get_decoder

from medpriv.support.errors import MedprivError
from medpriv.volumes.geometry import LPS_TO_RAS, Array

# Anonymisers write text where a date or UID belongs, and pydicom's warning would print it.
pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE


@contextmanager
def parsing() -> Iterator[None]:
    """pydicom parses a tag when it is first used, and a damaged one may raise anything."""
    try:
        yield
    except (MedprivError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        # Not the error's own text, which may quote a tag.
        raise MedprivError("a DICOM header is damaged or incomplete. Export it again") from error


def open_dataset(path: Path, *, pixels: bool = False) -> Dataset:
    dataset = pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit = dataset.original_encoding[0]
        syntax = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def decode(dataset: Dataset) -> Array:
    """Return the stored values as (frames, rows, columns)."""
    name, syntax = Path(str(dataset.filename)).name, dataset.file_meta.TransferSyntaxUID
    try:
        return dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
    except (ValueError, RuntimeError, AttributeError, StopIteration) as error:
        if syntax in uid.UncompressedTransferSyntaxes or _has_decoder(syntax):
            cause = "are truncated or cannot be decoded. Export it again, uncompressed"
        else:
            cause = (
                "are compressed in a way that no installed decoder knows. Export it uncompressed"
            )
        raise MedprivError(f"the pixels of {name} {cause}") from error


def _has_decoder(syntax: uid.UID) -> bool:
    try:
        return get_decoder(syntax).is_available
    except NotImplementedError:
        return False


@dataclass(frozen=True, eq=False)
class Plane:
    """One slice: a whole image, or one frame of a multi-frame image."""

    header: Dataset
    #: Counted from 0.
    frame: int

    @classmethod
    def all_in(cls, header: Dataset) -> list["Plane"]:
        frames = int(header.get("NumberOfFrames") or 1)
        if frames > max(1, len(header.get("PerFrameFunctionalGroupsSequence", []))):
            raise MedprivError("its frames have no positions. Export it as one file a slice")
        return [cls(header, frame) for frame in range(frames)]

    def value(self, group: str, keyword: str, default: Any = None) -> Any:
        """Look in the frame's own functional group, in the shared one, and then in the image."""
        own = self.header.get("PerFrameFunctionalGroupsSequence")
        shared = self.header.get("SharedFunctionalGroupsSequence") or []
        places = [own[self.frame], *shared] if own else shared
        items = [item for place in places for item in place.get(group) or []]
        values = (item.get(keyword) for item in (*items, self.header))
        return next((value for value in values if value is not None and value != ""), default)

    @property
    def thickness(self) -> float:
        """The stated distance to the next slice, for where positions cannot show it."""
        keywords = ("SpacingBetweenSlices", "SliceThickness")
        stated = (abs(float(self.value("PixelMeasuresSequence", k, 0))) for k in keywords)
        return next(filter(None, stated), 1.0)

    @cached_property
    def affine(self) -> Array:
        """Map (column, row, mm off the plane) to RAS millimetres."""
        position = self._numbers("PlanePositionSequence", "ImagePositionPatient", 3)
        cosines = self._numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6)
        between_rows, between_columns = self._numbers("PixelMeasuresSequence", "PixelSpacing", 2)
        across, down = cosines.reshape(2, 3)
        normal = np.cross(across, down)
        if abs(np.linalg.norm(normal) - 1) > 0.01 or min(between_rows, between_columns) <= 0:
            raise MedprivError("its ImageOrientationPatient or PixelSpacing is impossible")
        steps = [across * between_columns, down * between_rows, normal / np.linalg.norm(normal)]
        return np.asarray(LPS_TO_RAS @ from_matvec(np.column_stack(steps), position))

    def _numbers(self, group: str, keyword: str, count: int) -> Array:
        numbers = np.array(self.value(group, keyword, []), float)
        if numbers.shape != (count,) or not np.isfinite(numbers).all():
            raise MedprivError(f"an image has no {keyword}, so its place in the patient is unknown")
        return numbers
