"""Matching files to a model's channels by their names, and doubting those that seem wrong."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats import count_channels, volume_stem
from medpriv.volumes.sequences import (
    canonical,
    channel_order_above,
    guess_sequence,
    sequence_of_channel,
    split_name,
    unnamed_channels,
)

# What dcm2niix adds to the name of a further file from one series.
_SECOND_FILE = re.compile(r"_(ph|phmag|real|imaginary|(roi|e|eq_|tilt_|crop_)\d+)$", re.IGNORECASE)
_MASK = re.compile(r"(^|[-_. ])(seg|segmentation|mask|label)$", re.IGNORECASE)


@dataclass(frozen=True)
class ScanToLabel:
    """One scan's files, and the path of its mask."""

    images: tuple[Path, ...]
    mask: Path
    #: Why the scan cannot be labelled, if its files' names or headers already show it.
    fault: str = ""
    #: Why it may be the wrong input for the model.
    warning: str = ""
    is_dicom: bool = False
    #: As a manifest names them.
    patient: str = ""
    #: Which of a cine's frames it is, counted from 1. It is 0 for a whole scan.
    frame: int = 0


def join_files(files: Sequence[Path], channels: Sequence[str]) -> Iterator[ScanToLabel]:
    """Put each case's sequences together. ``mask`` is only the path that it is named after."""
    wanted = [canonical(channel) for channel in channels]
    cases: dict[tuple[Path, str], list[tuple[str, Path]]] = defaultdict(list)
    for file in files:
        parts = split_name(file, _numbering(file, channels) or channels)
        if parts and count_channels(file) in (1, None):
            cases[file.parent, parts[0]].append((parts[1], file))
        else:
            yield _alone(file, channels)
    for (folder, case), members in cases.items():
        matches = [[file for name, file in members if name == channel] for channel in wanted]
        images = tuple(file for match in matches for file in match)
        if not images and (len(members) == 1 or tuple(wanted) == unnamed_channels(1)):
            # No name matches a channel, so each file is a scan of its own.
            yield from (_alone(file, channels) for _, file in members)
            continue
        faults = (
            f"{members[0][1]}: this case has {len(match)} files of the sequence {channel}, and "
            f"the model needs one each of {', '.join(channels)}."
            for channel, match in zip(channels, matches, strict=True)
            if len(match) != 1
        )
        whole = folder / f"{case or folder.absolute().name}.nii.gz"
        named_after = images[0] if len(wanted) == 1 and images else whole
        first = members[0][1]
        is_by_position = _is_numbered(first) and not _numbering(first, channels)
        warning = _doubt_order(first, channels) if is_by_position else ""
        yield ScanToLabel(images or (first,), named_after, next(faults, ""), warning)


def _alone(file: Path, channels: Sequence[str]) -> ScanToLabel:
    warning = _doubt_name(file, channels) or _doubt_order(file, channels)
    return ScanToLabel((file,), file, warning=warning)


def _is_numbered(file: Path) -> bool:
    return bool(re.search(r"_\d{4}$", volume_stem(file.name)))


def _numbering(file: Path, channels: Sequence[str]) -> list[str] | None:
    """Return what nnU-Net's numbers stand for, if a dataset.json numbers all of ``channels``."""
    try:
        order = _in_models_words(channel_order_above(file) or (), channels)
    except MedprivError:  # _doubt_order names the cause.
        return None
    return order if all(order.count(channel) == 1 for channel in channels) else None


def _in_models_words(names: Sequence[str], channels: Sequence[str]) -> list[str]:
    by_name = {canonical(channel): channel for channel in channels}
    by_sequence = {kind: channel for channel in channels if (kind := sequence_of_channel(channel))}
    return [by_name.get(n) or by_sequence.get(sequence_of_channel(n) or "", n) for n in names]


def _doubt_order(file: Path, channels: Sequence[str]) -> str:
    if tuple(channels) == unnamed_channels(len(channels)):
        return ""
    try:
        order = channel_order_above(file)
    except MedprivError as error:
        return f"{error} So the order of the channels was not checked."
    if not order or _in_models_words(order, channels) == list(channels):
        return ""
    return (
        f"{file}: the dataset.json above it lists the channels {', '.join(order)}. They were given "
        f"in that order to a model that expects {', '.join(channels)}."
    )


def _doubt_name(file: Path, channels: Sequence[str]) -> str:
    stem = volume_stem(file.name)
    if ending := _SECOND_FILE.search(stem):
        return (
            f"{file}: dcm2niix ends a name in {ending[0]} for a phase map, overlay, further echo "
            "or resampled copy. Check that this is a scan to label."
        )
    if _MASK.search(stem) or file.name.lower().endswith(".seg.nrrd"):
        return f"{file}: its name is that of a mask. Check that this is a scan to label."
    named = guess_sequence(stem) or guess_sequence(file.absolute().parent.name)
    needed = sequence_of_channel(channels[0]) if len(channels) == 1 else None
    if named and needed and named != needed:
        return f"{file}: it is named as the sequence {named}, but the model expects {channels[0]}."
    return ""
