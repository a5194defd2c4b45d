"""Finding the scans that a user named, and where each one's mask goes."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from medpriv.labelling.files import ScanToLabel, join_files
from medpriv.support.errors import MedprivError
from medpriv.volumes.formats import (
    count_channels,
    find_volumes,
    format_of,
    passed_over,
    volume_stem,
)
from medpriv.volumes.frames import frames_note, read_frames
from medpriv.volumes.manifest import mask_names, read_manifest


def find_scans(
    inputs: Sequence[Path],
    output: Path,
    channels: Sequence[str],
    patterns: Mapping[str, Sequence[str]] | None = None,
) -> list[ScanToLabel]:
    """List the scans in folders, files and manifests. A case's sequences are put together.

    ``patterns`` say which DICOM series to take for a channel, as those of ``medpriv manifest`` do.
    """
    manifests = [path for path in inputs if path.suffix.lower() == ".csv"]
    held = {path: _volumes(path, output) for path in inputs if path not in manifests}
    files = [file for own in held.values() for file in own if format_of(file) != "dicom"]
    # Until every scan is known, a scan's mask is only the path that it will be named after.
    found = list(join_files(list(dict.fromkeys(files)), channels))
    found += _series(held, channels, patterns or {})
    for path in manifests:
        for case in read_manifest(path, sequences=channels, study=False).cases:
            is_dicom = format_of(case.images[0]) == "dicom"
            found.append(
                ScanToLabel(case.images, case.images[0], is_dicom=is_dicom, patient=case.patient)
            )
    if not found:
        raise MedprivError(f"{inputs[0]}: it holds only masks, and no scan to label.")
    found = list({scan.images: scan for scan in found}.values())
    found = [replace(s, mask=_absolute(p)) for s, p in zip(found, _places(found), strict=True)]
    if len(channels) == 1:
        found = [frame for scan in found for frame in _frames(scan)]
    places = [scan.mask for scan in found]
    root = _absolute(inputs[0])
    is_root = len(inputs) == 1 and all(root in place.parents for place in places)
    names = mask_names(places, root if is_root else None)
    scans = [replace(scan, mask=output / name) for scan, name in zip(found, names, strict=True)]
    sources = {image.resolve() for scan in scans for image in scan.images}
    for scan in scans:
        if scan.mask.resolve() in sources:
            raise MedprivError(
                f"{scan.mask}: a mask would replace this scan. Use another --output."
            )
    return scans


def _frames(scan: ScanToLabel) -> list[ScanToLabel]:
    """Make a scan of each frame of a cine."""
    count, (first, *others) = 1, scan.images
    if not (scan.fault or others) and count_channels(first) not in (1, None):
        with suppress(MedprivError):  # Labelling it will name the cause.
            count = len(read_frames(scan.images, 1)[0])
    if count == 1:
        return [scan]
    stem, digits = volume_stem(scan.mask.name), max(2, len(str(count)))
    names = (f"{stem}_frame{number:0{digits}}.nii.gz" for number in range(1, count + 1))
    frames = [replace(scan, mask=scan.mask.with_name(n), frame=at) for at, n in enumerate(names, 1)]
    frames[0] = replace(frames[0], warning=f"{frames_note(first, count)} {scan.warning}".strip())
    return frames


def _volumes(path: Path, output: Path) -> list[Path]:
    if not path.exists():
        raise MedprivError(f"{path}: no such file or folder.")
    if not path.is_dir():
        return [path]
    if path.resolve() == output.resolve():
        raise MedprivError(f"{output}: the masks would mix with the scans. Use another --output.")
    found, others = find_volumes(path), passed_over(path)
    if path.resolve() in output.resolve().parents:
        found, others = (
            [file for file in files if output.resolve() not in file.resolve().parents]
            for files in (found, others)
        )
    _mention(others)
    if not found:
        raise MedprivError(f"{path}: no NIfTI, NRRD, MetaImage or DICOM scans in this folder.")
    return found


def _mention(files: Sequence[Path]) -> None:
    """Give a line to each suffix, so that a scan is not lost among a hundred sidecar files."""
    by_suffix = defaultdict(list)
    for file in files:
        by_suffix[file.suffix.lower() if file.suffix[1:2].isalpha() else ""].append(file)
    for first, *rest in by_suffix.values():
        more = f" and {len(rest)} more like it" if rest else ""
        logging.getLogger("medpriv").warning(
            "Passed over %s%s: not a scan in a format that medpriv reads, or damaged.", first, more
        )


def _series(
    held: Mapping[Path, Sequence[Path]],
    channels: Sequence[str],
    patterns: Mapping[str, Sequence[str]],
) -> list[ScanToLabel]:
    dicom = [path for path, own in held.items() if any(format_of(file) == "dicom" for file in own)]
    if not dicom:
        if patterns:
            raise MedprivError("--sequence chooses among DICOM series, and no input holds any.")
        return []
    from medpriv.labelling.series import join_series  # It loads pydicom.

    volumes = {_absolute(path): set(map(_absolute, held[path])) for path in dicom}
    return list(join_series(volumes, channels, patterns))


def _places(scans: Sequence[ScanToLabel]) -> Iterator[Path]:
    """A series is named after its folder, unless it is one file or shares that with another."""
    stems = {_absolute(s.mask).with_name(volume_stem(s.mask.name)) for s in scans if not s.is_dicom}

    @cache
    def has_one_series(folder: Path) -> bool:
        from medpriv.volumes.formats.dicom import find_series

        own = [s for s in find_series(folder) if s.path.parent == folder and not s.is_mask]
        return len(own) == 1 and len(own[0].files) > 1 and folder not in stems

    for scan in scans:
        place = _absolute(scan.mask)
        is_slice = scan.is_dicom and place.is_file() and has_one_series(place.parent)
        yield place.parent if is_slice else place


def _absolute(path: Path) -> Path:
    """Unlike ``resolve``, keep the names of links."""
    return Path(os.path.normpath(path.absolute()))
