"""Sorting the images that share a position into volumes: time points, echoes and b-values."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats.dicom.opening import Plane, read_pixels
from medpriv.volumes.formats.dicom.siemens import csa_values

_VENDORS_B_VALUES = (
    ("SIEMENS MR HEADER", 0x0019, 0x0C),
    ("GEMS_PARM_01", 0x0043, 0x39),
    ("Philips Imaging DD 001", 0x2001, 0x03),
    ("MMCPrivate", 0x0029, 0x30),
)
_GE_FLAG = 10**9  # Some of GE's scanners add it to the b-value.
_DAY = 86400
# A gated perfusion series takes each image at about the same delay after a heartbeat.
_JITTER_MS = 100
_FRAME = "FrameContentSequence"


class Setting(NamedTuple):
    """What is the same for every slice of a volume."""

    time_point: float
    echo: float
    b_value: float


class _Tags(NamedTuple):
    setting: Setting
    # These differ from slice to slice, so they only order the images at one position.
    trigger: float
    seconds: float
    acquisition: float


def volumes_of(positions: Sequence[Sequence[Plane]]) -> tuple[list[list[Plane]], int]:
    """Return the planes by volume and position, and how many were left out as copies."""
    if all(len(planes) == 1 for planes in positions):
        return [[planes[0] for planes in positions]], 0
    tags = {plane: _tags(plane) for planes in positions for plane in planes}
    copies = _copies(positions, tags)
    try:
        kept = [[plane for plane in planes if plane not in copies] for planes in positions]
        return _sorted(kept, tags), len(copies)
    except MedprivError:  # A slice may be blank in several diffusion directions.
        return _sorted(positions, tags), 0


def setting_of(plane: Plane) -> Setting:
    return Setting(
        _number(plane, (_FRAME, "TemporalPositionIndex"), ("", "TemporalPositionIdentifier")),
        _number(plane, ("MREchoSequence", "EffectiveEchoTime"), ("", "EchoTime")),
        _b_value(plane),
    )


def _copies(positions: Sequence[Sequence[Plane]], tags: dict[Plane, _Tags]) -> set[Plane]:
    """Find the later of the images that agree in position, timing and pixels, whatever the UID."""
    alike = defaultdict(list)
    for place, planes in enumerate(positions):
        for plane in planes:
            alike[place, tags[plane]].append(plane)
    tied = [planes for planes in alike.values() if len(planes) > 1]
    pixels = read_pixels(plane for planes in tied for plane in planes)
    hashes = {plane: hashlib.sha256(values.tobytes()).digest() for plane, values in pixels}
    firsts = ({hashes[plane]: plane for plane in reversed(planes)} for planes in tied)
    return hashes.keys() - {plane for own in firsts for plane in own.values()}


def _sorted(positions: Sequence[Sequence[Plane]], tags: dict[Plane, _Tags]) -> list[list[Plane]]:
    is_diffusion = any(own.setting.b_value for own in tags.values())
    keyed = []
    for planes in positions:
        groups = defaultdict(list)
        for plane in planes:
            groups[tags[plane].setting].append(plane)
        ordered = {key: _in_time(own, tags, is_diffusion) for key, own in groups.items()}
        keyed.append({(key, at): p for key, own in ordered.items() for at, p in enumerate(own)})
    if any(own.keys() != keyed[0].keys() for own in keyed):
        raise MedprivError(
            "it has repeated slice positions, and a slice is missing from one of its volumes, or "
            "was acquired again. Export the whole series, with each slice once"
        )
    return [[own[key] for own in keyed] for key in sorted(keyed[0])]


def _in_time(planes: list[Plane], tags: dict[Plane, _Tags], is_diffusion: bool) -> list[Plane]:
    """Order one position's images by the first clock that tells them all apart."""
    if len(planes) == 1:
        return planes
    triggers, seconds, acquisitions = np.array([tags[plane][1:] for plane in planes]).T
    if np.ptp(seconds) > _DAY / 2:  # The series ran past midnight.
        seconds = (seconds + _DAY / 2) % _DAY
    clocks = [seconds, acquisitions]
    clocks.insert(0 if np.ptp(triggers) > _JITTER_MS else 2, triggers)
    if is_diffusion:  # GE and Philips give every direction one time.
        numbers = np.array([_number(plane, ("", "InstanceNumber")) for plane in planes])
        clocks += [numbers, np.array([plane.frame for plane in planes])]
    clock = next((own for own in clocks if len(set(own)) == len(planes)), None)
    if clock is None or len(set(map(_kind, planes))) > 1:
        raise MedprivError(
            "it has repeated slice positions that no time, echo or b-value tells apart, as when "
            "magnitude and phase share a series. Keep one image for each position"
        )
    return [planes[index] for index in np.argsort(clock)]


def _kind(plane: Plane) -> tuple[str, ...]:
    group = "MRImageFrameTypeSequence"
    keywords = ("ImageType", "FrameType", "ComplexImageComponent")
    return tuple(str(plane.value(group, keyword)) for keyword in keywords)


def _tags(plane: Plane) -> _Tags:
    delay = ("CardiacSynchronizationSequence", "NominalCardiacTriggerDelayTime")
    return _Tags(
        setting_of(plane),
        _number(plane, delay, ("", "TriggerTime")),
        _time_of_day(plane),
        _number(plane, (_FRAME, "FrameAcquisitionNumber"), ("", "AcquisitionNumber")),
    )


def _time_of_day(plane: Plane) -> float:
    def after_date(keyword: str) -> str:
        return str(plane.value(_FRAME, keyword, ""))[len("YYYYMMDD") :]

    time = str(plane.value("", "AcquisitionTime", "")).replace(":", "")
    time = after_date("FrameAcquisitionDateTime") or time or after_date("AcquisitionDateTime")
    parts = re.match(r"(\d\d)(\d\d)(\d\d(?:\.\d+)?)?", time)  # Anonymisers may put text there.
    return float(np.dot(list(map(float, parts.groups("0"))), (3600, 60, 1))) if parts else 0.0


def _b_value(plane: Plane) -> float:
    if stated := _number(plane, ("MRDiffusionSequence", "DiffusionBValue")):
        return stated
    for tag in _VENDORS_B_VALUES:
        if (own := plane.private_number(*tag)) is not None:
            return own % _GE_FLAG
    return float(next(iter(csa_values(plane.header, "B_value")), 0))


def _number(plane: Plane, *tags: tuple[str, str]) -> float:
    return next(filter(None, (float(plane.value(*tag, 0)) for tag in tags)), 0.0)
