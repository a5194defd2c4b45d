"""Opening one DICOM file with pydicom, and finding a slice's tags in it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from nibabel.affines import from_matvec
from pydicom import DataElement, Dataset, uid
from pydicom.errors import BytesLengthException
from pydicom.multival import MultiValue
from pydicom.pixels import apply_modality_lut, get_decoder

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats.dicom.jpeg import decode_12_bits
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
        is_deep = syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8
        values = decode_12_bits(dataset) if is_deep else dataset.pixel_array
        return values.reshape(-1, dataset.Rows, dataset.Columns)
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


def private_element(dataset: Dataset, creator: str, group: int, offset: int) -> DataElement | None:
    try:
        return dataset.get_private_item(group, offset, creator)
    except KeyError:
        return None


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

    def private_number(self, creator: str, group: int, offset: int) -> float | None:
        """Return the first number in a vendor's tag, unless an anonymiser has spoilt it."""
        with suppress(ValueError, TypeError, IndexError, BytesLengthException):
            if element := private_element(self.header, creator, group, offset):
                value = element.value
                return float(value[0] if isinstance(value, list | MultiValue) else value)
        return None

    @property
    def shape(self) -> tuple[int, int]:
        return self.header.Rows, self.header.Columns

    def cut(self, frames: Array) -> Array:
        """Return this slice from its file's frames."""
        return np.asarray(frames[self.frame])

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


def read_pixels(planes: Iterable[Plane]) -> Iterator[tuple[Plane, Array]]:
    """Decode each file once, and rescale each slice by its own slope and intercept."""
    by_file = defaultdict(list)
    for plane in planes:
        by_file[str(plane.header.filename)].append(plane)
    for file, own in by_file.items():
        frames = decode(open_dataset(Path(file), pixels=True))
        for plane in own:
            yield plane, _rescaled(plane.cut(frames), plane)


def _rescaled(stored: Array, plane: Plane) -> Array:
    if plane.header.get("ModalityLUTSequence"):
        return apply_modality_lut(stored, plane.header)
    group = "PixelValueTransformationSequence"
    slope = float(plane.value(group, "RescaleSlope", 1)) or 1.0
    return stored * slope + float(plane.value(group, "RescaleIntercept", 0))
