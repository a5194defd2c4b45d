"""Sorting the DICOM files in a folder into series, by their headers alone."""

import errno
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from pydicom import Dataset
from pydicom.uid import UID, RTStructureSetStorage, SegmentationStorage

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats.dicom.opening import open_dataset, parsing
from medpriv.volumes.formats.names import files_below, format_of, starts_as_dicom

_MASKS = ("SEG", "RTSTRUCT")
_MASK_CLASSES = (SegmentationStorage, RTStructureSetStorage)


@dataclass(frozen=True)
class Series:
    """An image series, or one SEG or RTSTRUCT file. A tag that is absent is empty here."""

    #: What names it: its first file, or the folder above it if it is spread over several.
    path: Path
    files: tuple[Path, ...]
    uid: str
    patient_id: str
    study_uid: str
    frame_of_reference: str
    #: SeriesDescription, or else ProtocolName.
    description: str
    number: int | None
    modality: str
    #: False for screenshots and the like, which have no place in the patient.
    has_position: bool
    #: Of a mask: the UID of the series that it was drawn on, and its segments' names.
    referenced_series: str = ""
    segments: tuple[str, ...] = ()
    other_patient_ids: tuple[str, ...] = ()
    instances: frozenset[str] = field(default=frozenset(), repr=False)

    @property
    def is_mask(self) -> bool:
        return self.modality in _MASKS


def find_series(folder: Path) -> list[Series]:
    """Return the series below a folder. Reports, plans and damaged files are in none."""
    return _sort_files(files_below(folder))[0]


def named_series(path: Path, *, mask: bool = False) -> Series:
    """Return the series that a file or folder names. ``mask`` prefers a SEG or RTSTRUCT."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, "missing", str(path))
    if path.is_dir() or path.name.upper() == "DICOMDIR":
        found, damaged = _sort_files(files_below(path if path.is_dir() else path.parent))
        series = _only(found, damaged, mask=mask)
    elif (own := _describe(path)) is None:
        raise MedprivError("this DICOM file holds no image, SEG or RTSTRUCT")
    elif own.is_mask:
        return own
    else:
        beside = (f for f in path.parent.iterdir() if not f.name.startswith(".") and not f.is_dir())
        found, damaged = _sort_files(sorted({path, *beside}))
        series = next(each for each in found if path in each.files)
    # It may be the first or last slice, whose absence would leave no gap.
    if near := [file for file in damaged if file.parent in {f.parent for f in series.files}]:
        raise MedprivError(
            f"{near[0].name} is damaged, and may be one of its slices. Copy it again, or remove it"
        )
    return series


def _only(found: Sequence[Series], damaged: Sequence[Path], *, mask: bool) -> Series:
    masks = [series for series in found if series.is_mask]
    images = [series for series in found if series.has_position and not series.is_mask]
    choice = (masks if mask else images) or images or found
    if len({_key(series) for series in choice}) == 1 < len(choice):  # It was exported twice.
        return _joined(choice, choice[0].path)
    if len(choice) > 1:
        examples = ", ".join(str(series.path) for series in choice[:3])
        raise MedprivError(
            f"the folder holds {len(choice)} DICOM series, so it is ambiguous which is meant. Name "
            f"one file of the right series instead, such as one of: {examples}"
        )
    if not choice:
        cause = f"; {damaged[0].name} is damaged" if damaged else ""
        raise MedprivError(f"this directory holds no DICOM series{cause}")
    return choice[0]


def _sort_files(files: Iterable[Path]) -> tuple[list[Series], list[Path]]:
    """Return the series among files, and the damaged files."""
    groups, damaged = defaultdict(list), []
    for file in files:
        try:
            if format_of(file) == "dicom" and (one := _describe(file)):
                # Some anonymisers delete the UID.
                key = (one.uid or (one.number, one.description), one.patient_id)
                groups[file if one.is_mask else file.parent, key].append(one)
        except (MedprivError, OSError):
            damaged.append(file)
    alike = defaultdict(list)
    for members in groups.values():
        part = _joined(members, members[0].path)
        alike[_key(part)].append(part)
    return [series for parts in alike.values() for series in _across_folders(parts)], damaged


def _key(part: Series) -> object:
    """Return what the parts of one series have in common."""
    label = (part.uid, part.patient_id, part.number, part.description)
    return label if part.uid and not part.is_mask else part.path


def _across_folders(parts: list[Series]) -> list[Series]:
    """Some exports start a new folder in mid-series. Folders that share an image are copies."""
    whole = _joined(parts, Path(os.path.commonpath([part.path for part in parts])))
    return [whole] if len(whole.instances) == sum(len(p.instances) for p in parts) else parts


def _joined(parts: Sequence[Series], path: Path) -> Series:
    return replace(
        parts[0],
        path=path,
        files=tuple(file for part in parts for file in part.files),
        has_position=any(part.has_position for part in parts),
        instances=frozenset(instance for part in parts for instance in part.instances),
    )


def _describe(file: Path) -> Series | None:
    status = file.stat()
    return _describe_version(file, (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(2**14)  # One folder often holds a whole study, and is listed again for each series.
def _describe_version(file: Path, _version: tuple[int, ...]) -> Series | None:
    if not starts_as_dicom(file):
        raise MedprivError(
            "this is not a DICOM file" if file.stat().st_size else "the file is empty"
        )
    with parsing():
        header = open_dataset(file)
        kind = UID(header.file_meta.get("MediaStorageSOPClassUID") or _text(header, "SOPClassUID"))
        modality = _text(header, "Modality")
        if modality == "RTDOSE" or ("Columns" not in header and modality != "RTSTRUCT"):
            if not (kind and header) or kind in _MASK_CLASSES or "Image Storage" in kind.name:
                raise MedprivError("the DICOM file is truncated or damaged. Copy it again")
            return None
        number = _text(header, "SeriesNumber")
        frame = _first(header, "ReferencedFrameOfReferenceSequence")
        study = _first(frame, "RTReferencedStudySequence")
        source = _first(study, "RTReferencedSeriesSequence") or _first(
            header, "ReferencedSeriesSequence"
        )
        names = [_text(each, "SegmentLabel") for each in header.get("SegmentSequence", [])]
        names += [_text(each, "ROIName") for each in header.get("StructureSetROISequence", [])]
        return Series(
            path=file,
            files=(file,),
            uid=_text(header, "SeriesInstanceUID"),
            patient_id=_text(header, "PatientID"),
            study_uid=_text(header, "StudyInstanceUID"),
            frame_of_reference=_text(frame or header, "FrameOfReferenceUID"),
            description=_text(header, "SeriesDescription") or _text(header, "ProtocolName"),
            number=int(number) if number.isdecimal() else None,
            modality=modality,
            has_position=any(
                keyword in header
                for keyword in ("ImagePositionPatient", "PerFrameFunctionalGroupsSequence")
            ),
            referenced_series=_text(source, "SeriesInstanceUID") if modality in _MASKS else "",
            segments=tuple(names),
            other_patient_ids=tuple(
                _text(other, "PatientID") for other in header.get("OtherPatientIDsSequence") or []
            ),
            instances=frozenset([_text(header, "SOPInstanceUID")]),
        )


def _text(dataset: Dataset, keyword: str) -> str:
    value = dataset.get(keyword)
    return "" if value is None else str(value).strip()


def _first(dataset: Dataset, sequence: str) -> Dataset:
    return next(iter(dataset.get(sequence) or []), Dataset())
