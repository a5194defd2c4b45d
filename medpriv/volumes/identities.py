"""Telling who is who from what the files hold, whatever IDs the manifest gives."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

import numpy as np

from medpriv.privacy.people import Person
from medpriv.privacy.provenance import mark_of
from medpriv.support.identities import Identities
from medpriv.support.spec import digest
from medpriv.volumes.formats import format_of
from medpriv.volumes.geometry import Array, Grid
from medpriv.volumes.manifest import PRIVATE_SPLITS, Case

if TYPE_CHECKING:
    from medpriv.volumes.checks import Finding

_FEWEST_GREYS, _FEWEST_OUTLINED = 16, 12
_KNOWN_LENGTH = 12


def people_in(
    findings: Sequence["Finding"], given: Identities
) -> tuple[dict[str, Person], list[str]]:
    """Return each patient's marks, and a fault for each person who has two IDs."""
    scans = _holders(findings, lambda f: [*filter(None, f.signatures), *f.turned])
    wholes = _holders(findings, lambda f: [" ".join(sorted(filter(None, f.signatures)))])
    ids = _holders(findings, lambda f: f.dicom_ids if given.dicom_ids_are_unique else ())
    everyone = _holders(findings, lambda f: [f.case.site, "\0"])
    # A channel that every patient has alike is an atlas, and such an ID is an anonymiser's.
    scans = {key: own for key, own in scans.items() if not _is_all(own, everyone["\0"])}
    ids = {
        key: own
        for key, own in ids.items()
        if not any(_is_all(own, everyone[case.site]) for case in own.values())
    }
    faults = [
        f"{case.images[0]}: the same scan is filed under {first.patient} and {case.patient} "
        f"(see {first.images[0]}), which would break the guarantee. Give each person one ID."
        for first, *others in (own.values() for own in (*scans.values(), *wholes.values()))
        for case in others
    ]
    faults += [
        f"{' and '.join(own)} have scans with one DICOM PatientID, so one person would count "
        "as several. Give them one ID. If they are different people, set dicom_ids_are_unique "
        "to false."
        for own in ids.values()
        if len(own) > 1 and any(case.split in PRIVATE_SPLITS for case in own.values())
    ]
    marks = _by_patient(ids), _by_patient(scans)
    people = {p: Person.of(p, given.cohort, *(m[p] for m in marks)) for p in everyone["\0"]}
    return people, faults


def signature(channel: Array) -> str | None:
    """Hash where the brightness rises from voxel to voxel, which rescaling does not change."""
    rises = channel[1:] > channel[:-1] if len(channel) > 1 else channel > channel.min()
    return hashlib.sha256(np.packbits(rises).tobytes()).hexdigest() if rises.any() else None


def turned_signature(channel: Array) -> str | None:
    """Hash the exact sums of planes, in no order of axes, for a copy that lost its header."""
    if len(np.unique(channel[len(channel) // 2])) < _FEWEST_GREYS:
        return None
    bits = channel.view(np.uint32)
    rows = bits.sum(2, np.uint64)
    sums = (own.tolist() for own in (rows.sum(1), rows.sum(0), bits.sum((0, 1), np.uint64)))
    return digest(sorted(min(own, own[::-1]) for own in sums))


def outline_mark(labels: Array, grid: Grid) -> bytes | None:
    """Recognise a mask that was renamed, reoriented, cropped or relabelled."""
    if not (drawn := grid.to_ras(labels) > 0).any():
        return None
    used = (np.flatnonzero(drawn.any(tuple({0, 1, 2} - {axis}))) for axis in range(3))
    box = drawn[tuple(slice(own[0], own[-1] + 1) for own in used)]
    return mark_of(repr(box.shape).encode() + np.packbits(box).tobytes())


def telling_marks(labels: Array, grid: Grid) -> set[bytes]:
    """Return a mask's mark, unless it is so small that another mask may well be the same."""
    mark = outline_mark(labels, grid) if np.count_nonzero(labels) >= _FEWEST_OUTLINED else None
    return {mark} if mark else set()


def dicom_ids(case: Case) -> list[str]:
    if not (images := [image for image in case.images if format_of(image) == "dicom"]):
        return []
    from medpriv.volumes.formats.dicom import named_series  # It loads pydicom.
    from medpriv.volumes.layouts.archive import ids_of_series

    return sorted({own.casefold() for each in images for own in ids_of_series(named_series(each))})


def are_published(findings: Iterable["Finding"]) -> bool:
    """Tell whether all these scans are from the public cohorts that the stock configs are for."""
    signatures = (each for finding in findings for each in finding.signatures if each)
    return all(each[:_KNOWN_LENGTH] in _published() for each in signatures)


@cache
def _published() -> frozenset[str]:
    return frozenset(files(__package__).joinpath("published.txt").read_text().split())


def _holders(
    findings: Sequence["Finding"], keys: Callable[["Finding"], Iterable[str]]
) -> dict[str, dict[str, Case]]:
    """Return, for each key, one case of each patient who has it."""
    holders: dict[str, dict[str, Case]] = defaultdict(dict)
    for finding in findings:
        for key in filter(None, keys(finding)):
            holders[key].setdefault(finding.case.patient, finding.case)
    return holders


def _is_all(holders: dict[str, Case], group: dict[str, Case]) -> bool:
    return len(group) > 2 and holders.keys() >= group.keys()


def _by_patient(holders: dict[str, dict[str, Case]]) -> dict[str, list[str]]:
    keys = defaultdict(list)
    for key, own in holders.items():
        for patient in own:
            keys[patient].append(key)
    return keys
