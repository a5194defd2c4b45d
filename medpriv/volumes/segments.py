"""Turning a mask's named segments into one label a voxel on a scan's grid."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats.named_segments import NamedSegments, Segment
from medpriv.volumes.geometry import Array, Grid
from medpriv.volumes.placing import place, why_elsewhere

_LONGEST_DICOM_NAME = 64
#: Classes or regions, by their numbers.
_Classes = frozenset[int]


def paint(
    outlines: NamedSegments,
    grid: Grid,
    names: Sequence[Sequence[str]] = (),
    members: Sequence[Sequence[int]] = (),
) -> tuple[Array, list[str]]:
    """Return each voxel's label, and notes for the user.

    ``names`` has the names of the background and of each class, and ``members`` each class's
    labels. Without them, a segment keeps the number that its file gives it.
    """
    notes = list(outlines.notes)
    if names:
        wanted = _by_name(outlines.segments, names, notes)
        labels = {
            label: frozenset(at for at, own in enumerate(members, 1) if label in own)
            for label in set().union(*members)
        }
    else:
        wanted = {s: frozenset([s.number]) for s in outlines.segments if not s.is_empty}
        labels = {segment.number: own for segment, own in wanted.items()}
        if not all(0 <= number < 2**16 for number in labels):
            raise MedprivError("a segment has a negative or huge number")
    segments = _on_this_scan(list(wanted), grid, notes, wanted if names else {})
    parts = zip(map(wanted.__getitem__, segments), place(segments, grid, notes), strict=True)
    places, mixes = _overlay(parts, list(labels.values()), grid, notes)
    found = [0, *(_label_of(mix, labels, names) for mix in mixes[1:])]
    return np.array(found, np.min_scalar_type(max(found)))[places], list(dict.fromkeys(notes))


def voxels_by_name(outlines: NamedSegments, grid: Grid) -> tuple[dict[str, Array], list[str]]:
    """Return the flat indices of each name's voxels, overlaps and all, and notes for the user."""
    notes = list(outlines.notes)
    segments = _on_this_scan([s for s in outlines.segments if not s.is_empty], grid, notes, {})
    found: dict[str, Array] = {}
    for segment, voxels in zip(segments, place(segments, grid, notes), strict=True):
        name = segment.name or str(segment.number)
        found[name] = np.concatenate([found.get(name, voxels[:0]), voxels])
    return found, list(dict.fromkeys(notes))


def plain_name(name: str) -> str:
    """Return what is compared of a name."""
    folded = unicodedata.normalize("NFKC", name[:_LONGEST_DICOM_NAME]).casefold()
    return re.sub(r"[\s_/\\-]", "", folded)


def listed(names: Iterable[str]) -> str:
    return " or ".join(f"'{name}'" for name in names)


def _by_name(
    segments: Sequence[Segment], names: Sequence[Sequence[str]], notes: list[str]
) -> dict[Segment, _Classes]:
    matches = {segment: _classes_of(segment.name, names) for segment in segments}
    left = [s.name for s, classes in matches.items() if not classes and not s.is_empty]
    found = set().union(*matches.values())
    missing = [name for at, own in enumerate(names) if at and at not in found for name in own]
    if left and missing:  # One of them may be the missing class under another name.
        raise MedprivError(
            f"no segment is named {listed(missing)}, and no class is named {listed(left)}. "
            "List each class's names in data.classes, as in {tumour: [GTV, GTVp]}, and those of "
            "other structures under background"
        )
    if left:
        notes.append(f"no class is named {listed(left)}, so those segments were left out.")
    return {segment: classes - {0} for segment, classes in matches.items() if classes - {0}}


def _classes_of(name: str, names: Sequence[Sequence[str]]) -> _Classes:
    """A name that is spelled otherwise counts only if it is like just one of the names."""
    known = {each for own in names for each in own}
    alike = {name} & known or {each for each in known if plain_name(each) == plain_name(name)}
    choices = {frozenset(at for at, own in enumerate(names) if each in own) for each in alike}
    return choices.pop() if len(choices) == 1 else frozenset()


def _on_this_scan(
    segments: Sequence[Segment], grid: Grid, notes: list[str], needed: Mapping[Segment, _Classes]
) -> list[Segment]:
    """Leave out what was drawn on another scan, unless nothing is then left of a class."""
    reasons = {segment: why_elsewhere(segment, grid) for segment in segments}
    kept = [segment for segment in segments if not reasons[segment]]
    found = set().union(*(needed.get(segment, ()) for segment in kept))
    for segment in segments:
        if reasons[segment]:
            fault = f"'{segment.name}' {reasons[segment]}"
            if not kept or not (segment.is_empty or found.issuperset(needed.get(segment, ()))):
                raise MedprivError(f"{fault}. Name the scan that it was drawn on")
            notes.append(f"{fault}. It was left out.")
    return kept


def _overlay(
    parts: Iterable[tuple[_Classes, Array]],
    possible: Sequence[_Classes],
    grid: Grid,
    notes: list[str],
) -> tuple[Array, list[_Classes]]:
    """Return the mixes of classes that voxels lie in, and each voxel's place in that list."""
    places, mixes = np.zeros(grid.shape, np.uint16), [_Classes()]
    flat = places.reshape(-1)
    # Where classes exclude each other, the smallest goes last: a core stays visible in its tumour.
    for classes, voxels in sorted(parts, key=lambda part: (-len(part[1]), sorted(part[0]))):
        before = flat[voxels]
        for earlier in np.flatnonzero(np.bincount(before)):
            mix = mixes[earlier] | classes
            if not any(mix <= each for each in possible):
                notes.append("some segments overlap. Those voxels went to the smaller segment.")
                mix = classes
            if mix not in mixes:
                mixes.append(mix)
            flat[voxels[before == earlier]] = mixes.index(mix)
    used = np.bincount(flat[flat > 0], minlength=len(mixes))
    return places, [mix if count else _Classes() for mix, count in zip(mixes, used, strict=True)]


def _label_of(mix: _Classes, labels: Mapping[int, _Classes], names: Sequence[Sequence[str]]) -> int:
    """Return the label that lies in these regions, and in no others but those around them."""
    if not mix:
        return 0
    fitting = {label: own for label, own in labels.items() if mix <= own}
    for label, own in fitting.items():
        if all(own <= other for other in fitting.values()):
            return label
    inside = " and ".join(f"'{names[at][0]}'" for at in sorted(mix))
    raise MedprivError(f"some voxels lie only in {inside}, which no label of data.regions does")
