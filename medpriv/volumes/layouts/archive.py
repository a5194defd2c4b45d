"""A tree of DICOM exports. Tags say whose each series is, and which one a mask was drawn on.

Of all that the tags hold, only the patient's ID goes into the manifest. Channels are named from a
fixed list of words, and classes by the user.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from medpriv.support.names import identity
from medpriv.volumes.formats import format_of, naming
from medpriv.volumes.formats.dicom import Series, find_series
from medpriv.volumes.formats.dicom.opening import open_dataset, parsing
from medpriv.volumes.layouts import people
from medpriv.volumes.layouts.found import OTHER, Candidate, Found, Layout, below, common_channels
from medpriv.volumes.sequences import MASK, guess_sequence, sequence_of_series, split_name

# What anonymisers put in place of an ID or a name. It says nothing of who is who.
_STAND_IN = re.compile(
    r"[\W_0]*(anon|anonym(ous|e|i[sz]ed)?|unknown|none|null|n/?a|removed|redacted|xx+|patient"
    r"|(no|patient)[\W_]?(id|name)|de-?identified)?[\W_0]*",
    re.IGNORECASE,
)
_NO_SCAN = re.compile(r"locali[sz]er|scout|survey|3[- ]?pl|(?<![a-z])(mip|sub)(?![a-z])|subtra")


@dataclass(frozen=True)
class _Tags:
    """What a series' first file says beyond what sorts files into series."""

    name: str
    birth: str
    sex: str
    accession: str
    has_agent: bool


def read(
    folder: Path, files: Sequence[Path], channels: Sequence[str], patient: re.Pattern[str] | None
) -> Layout:
    """``channels`` are names to look for besides the usual ones."""
    found = find_series(folder)
    tags = {series: _read_tags(series) for series in found if not series.is_mask}
    visits: dict[tuple[str, ...], list[Series]] = defaultdict(list)
    for series in tags:
        # Anonymisers may give everybody one ID and one study. Then only the paths differ.
        by_path = people.patient_in(below(series.path, folder), patient) if patient else ""
        study = series.study_uid or series.frame_of_reference or str(series.path.parents[1])
        visits[person_of_series(series), by_path, study].append(series)
    cases = {_case(folder, own, tags, channels): own for own in visits.values()}
    notes = list(_shared_ids(cases, tags)) if not patient else []
    unpaired = []
    for mask in (series for series in found if series.is_mask):
        if not _pair(mask, cases):
            unpaired.append(
                Found(_name(folder, [mask]), person_of_series(mask), masks=[_as_mask(mask)])
            )
            unpaired[
                -1
            ].fault = "is a mask that refers to no single series of its patient in this folder"
    _pair_other_formats([file for file in files if format_of(file) != "dicom"], list(cases))
    segments = Counter(name for series in found for name in set(series.segments))
    held = ", ".join(f'"{name}" in {count}' for name, count in sorted(segments.items()))
    notes.append(
        "Add data.classes to your config. Its names are released, so they are not copied from "
        f"the masks.{f' These have the segments {held}.' if held else ''}"
    )
    values = {value for s in found for value in (s.patient_id, s.study_uid, s.uid)}
    values |= {value for t in tags.values() for value in (*t.name.split("^"), t.accession, t.birth)}
    identifiers = frozenset(value for value in values if not _STAND_IN.fullmatch(value))
    everything = [*cases, *unpaired]
    return Layout("DICOM", common_channels(list(cases)), {}, everything, notes, True, identifiers)


def _read_tags(series: Series) -> _Tags:
    keywords = ("PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber")
    with naming(series.files[0]), parsing():
        header = open_dataset(series.files[0])
        name, birth, sex, accession = (str(header.get(key) or "").strip() for key in keywords)
        agent = str(header.get("ContrastBolusAgent") or "").strip()
        has_agent = not _STAND_IN.fullmatch(agent) and agent.lower() != "no"
        has_agent |= bool(header.get("ContrastBolusAgentSequence"))
    return _Tags(name.casefold().strip("^"), birth, sex, accession, has_agent)


def person_of_series(series: Series) -> str:
    """Return nothing for a series without a real PatientID."""
    return _person(series.patient_id)


def ids_of_series(series: Series) -> set[str]:
    """Return every real ID that a series gives its patient."""
    return {_person(each) for each in (series.patient_id, *series.other_patient_ids)} - {""}


def _person(patient_id: str) -> str:
    own = identity(patient_id)
    return "" if _STAND_IN.fullmatch(own) else people.person_of(own)


def _name(folder: Path, own: Sequence[Series]) -> str:
    place = Path(os.path.commonpath([series.path for series in own]))
    place = place if place.is_dir() or own[0].is_mask else place.parent
    return f"{person_of_series(own[0]) or 'a visit'} in {below(place, folder)}".removesuffix(
        " in ."
    )


def _case(
    folder: Path, own: Sequence[Series], tags: dict[Series, _Tags], channels: Sequence[str]
) -> Found:
    case = Found(_name(folder, own), person_of_series(own[0]))
    for series in sorted(own, key=lambda series: (series.number or 0, series.path)):
        sequence = _sequence(series, tags[series].has_agent, channels) or OTHER
        case.files.append(Candidate(series.path, sequence, series.description, _number(series)))
    first, above = tags[own[0]], own[0].path.relative_to(folder).parts[:-2]
    case.traits = people.folder_trait(above[:1])
    for known in set().union(*map(ids_of_series, own)):
        case.traits["id", known.casefold()] = "are tied together by OtherPatientIDsSequence"
    if not _STAND_IN.fullmatch(first.name) and first.birth:
        case.traits["born", first.name, first.birth] = "have the same name and date of birth"
    if case.patient:  # It matters when --patient tells them apart.
        case.traits["id", case.patient] = "have one PatientID"
    if own[0].study_uid:
        case.traits["study", own[0].study_uid] = "have series of one study"
    return case


def _sequence(series: Series, has_agent: bool, channels: Sequence[str]) -> str | None:
    place = series.path if series.path.is_dir() else series.path.parent
    words = (series.description or place.name).lower()
    if not series.has_position or series.modality not in ("MR", "") or _NO_SCAN.search(words):
        return None
    own_words = [channel for channel in channels if guess_sequence(channel) != channel]
    return sequence_of_series(words, own_words) or guess_sequence(words, has_agent=has_agent)


def _number(series: Series) -> str:
    return "" if series.number is None else str(series.number)


def _as_mask(mask: Series) -> Candidate:
    return Candidate(mask.path, MASK, f"{mask.modality} {mask.description}".strip(), _number(mask))


def _pair(mask: Series, cases: dict[Found, list[Series]]) -> bool:
    """Give a mask to the one visit that holds its series, or its frame if it names no series."""
    if mask.referenced_series:
        fitting = [(c, s) for c in cases for s in cases[c] if s.uid == mask.referenced_series]
    else:
        place = (mask.frame_of_reference, person_of_series(mask))
        fitting = [
            (case, series)
            for case, own in cases.items()
            for series in own
            if any(place) and place == (series.frame_of_reference, person_of_series(series))
        ]
    fitting = [pair for pair in fitting if pair[0].patient == person_of_series(mask)] or fitting
    if len({case for case, _ in fitting}) != 1:
        return False
    case = fitting[0][0]
    case.masks.append(_as_mask(mask))
    if mask.referenced_series:
        case.drawn_on[mask.path] = {series.path for _, series in fitting}
    if person_of_series(mask) not in ("", case.patient) and case.patient:
        case.fault = f"has a mask that is filed under another patient, {person_of_series(mask)}"
        return False
    return True


def _pair_other_formats(files: Sequence[Path], cases: Sequence[Found]) -> None:
    """A NIfTI or NRRD file refers to no series, so it must lie in the folder of just one visit."""
    holders: dict[Path, set[Found]] = defaultdict(set)
    for case in cases:
        for above in (above for file in case.files for above in file.path.parents):
            holders[above].add(case)
    for file in files:
        nearest = next((holders[above] for above in file.parents if above in holders), set())
        if len(nearest) == 1:
            (case,), (_, sequence) = nearest, split_name(file) or ("", "")
            if sequence == MASK:
                case.masks.append(Candidate(file, MASK))
            else:
                case.files.append(Candidate(file, OTHER if sequence else None))


def _shared_ids(cases: dict[Found, list[Series]], tags: dict[Series, _Tags]) -> Iterator[str]:
    """Name the IDs that may stand for several people. They stay one patient, which is safe."""
    held = defaultdict(list)
    for case in (case for case in cases if case.patient):
        held[case.patient].append(tags[cases[case][0]])
    for patient, own in held.items():
        differ = any(
            len({getattr(t, key) for t in own} - {""}) > 1 for key in ("name", "birth", "sex")
        )
        if differ or (len(own) > 1 and len(held) == 1):
            why = "differ in name, birth date or sex" if differ else "are all that the folder holds"
            yield (
                f"The {len(own)} visits with the PatientID {patient} {why}. They count as one "
                "patient. If an anonymiser gave several people this ID, use --patient REGEX."
            )
