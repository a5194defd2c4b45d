"""Turning a folder into a manifest's rows. Every file is either in a row or named in a note."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from medpriv.support.errors import MedprivError
from medpriv.volumes import dataset_json
from medpriv.volumes.formats import find_volumes, format_of, passed_over
from medpriv.volumes.layouts import bids, described, leftovers, named, people
from medpriv.volumes.layouts.choosing import Choice, Chooser
from medpriv.volumes.layouts.found import WHOLE, Layout, below
from medpriv.volumes.layouts.public import reasons_to_withhold

_EXAMPLES = 3


@dataclass(frozen=True)
class Wishes:
    """What the user says of a folder. It overrules what the files' names and tags suggest."""

    channels: Sequence[str] = ()
    sequences: Mapping[str, Sequence[str]] = field(default_factory=dict)
    masks: Sequence[str] = ()
    patient: re.Pattern[str] | None = None
    unlabelled_are_public: bool = False


@dataclass(frozen=True)
class Cohort:
    """The rows for a folder. Those without a mask are public."""

    layout: Layout
    channels: list[str]
    #: A name for each image column: the channels, or only ``WHOLE``.
    columns: list[str]
    rows: list[Choice]
    notes: list[str]


def read_cohort(folder: Path, wishes: Wishes) -> Cohort:
    if not folder.is_dir():
        raise MedprivError(f"{folder}: no such folder.")
    files = find_volumes(folder)
    layout = _read_layout(folder, files, wishes)
    if wishes.patient and layout.cases:
        people.name_patients(layout.cases, folder, wishes.patient)
    people.spell_alike(layout.cases)
    channels, columns = _channels(layout, wishes)
    chooser = Chooser(folder, wishes.sequences, wishes.masks)
    choices = [chooser.choose(case, columns) for case in layout.cases]
    if choices and (unmatched := chooser.unmatched()):
        raise MedprivError(f"{folder}: no file or series of a case matches '{unmatched[0]}'.")
    claimed = {file.path for case in layout.cases for file in (*case.files, *case.masks)}
    claimed |= layout.outside
    strays = [file for file in files if file not in claimed]
    claimed.add(folder / dataset_json.FILE_NAME)
    unread = [file for file in passed_over(folder) if file not in claimed]
    alike = list(people.look_alikes(layout.cases, by_name=not wishes.patient))
    withheld = {}
    if wishes.unlabelled_are_public:
        doubts = [*strays, *(file for file in unread if leftovers.may_be_mask(file, folder))]
        withheld = reasons_to_withhold(folder, choices, doubts, (group for group, _ in alike))
    for choice in (choice for choice in choices if not (choice.case.fault or choice.is_labelled())):
        if not wishes.unlabelled_are_public:
            could_be = any(file.sequence is None for file in choice.left())
            advice = ". If one of its other files is that, name it with --mask PATTERN"
            choice.fault = f"has no mask{advice if could_be else ''}"
        elif reason := withheld.get(choice.case.patient):
            choice.fault = f"has no mask, and is not made public because {reason}"
    rows = [choice for choice in choices if not choice.fault]
    notes = [
        *layout.notes,
        *_left_out(folder, choices, layout),
        *(f"Not used: {below(path, folder)}, which belongs to no case." for path in strays),
        *leftovers.describe_unread(folder, unread),
        *_who_is_who(rows, alike),
    ]
    return Cohort(layout, channels, columns, rows, notes)


def _read_layout(folder: Path, files: Sequence[Path], wishes: Wishes) -> Layout:
    if (folder / dataset_json.FILE_NAME).is_file():
        return described.read(folder, files)
    if bids.is_bids(folder, files):
        return bids.read(folder, files)
    channels = [*wishes.channels, *wishes.sequences]
    layouts = [named.read(folder, files, channels)]
    if any(format_of(file) == "dicom" for file in files):
        from medpriv.volumes.layouts import archive  # It loads pydicom.

        layouts.insert(0, archive.read(folder, files, channels, wishes.patient))
    # Of a folder that holds both, the kind with more labelled cases is listed.
    return max(layouts, key=lambda each: sum(bool(c.files and c.masks) for c in each.cases))


def _channels(layout: Layout, wishes: Wishes) -> tuple[list[str], list[str]]:
    channels = list(dict.fromkeys(wishes.channels or [*layout.channels, *wishes.sequences]))
    if unused := [name for name in wishes.sequences if name not in channels]:
        raise MedprivError(f"--sequence names {unused[0]}, which is not among --channels.")
    is_whole = (any(file.sequence == WHOLE for file in case.files) for case in layout.cases)
    if not layout.cases or not all(is_whole):
        return channels, channels or [WHOLE]
    if len(channels) != len(layout.channels) or wishes.sequences:
        raise MedprivError(
            f"Each scan here is one file with {len(layout.channels)} channel(s), so sequences "
            "cannot be chosen. --channels can only rename them."
        )
    return channels, [WHOLE]


def _left_out(folder: Path, choices: Sequence[Choice], layout: Layout) -> Iterator[str]:
    for choice in choices:
        if choice.fault:
            yield f"Left out {choice.case.name}, which {choice.fault}."
        if layout.is_guessed and not choice.fault:
            continue  # Its row is shown in full.
        # A DICOM series' name says little, so the user needs to see them all to write a pattern.
        for file in choice.case.files + choice.case.masks if layout.is_guessed else choice.left():
            yield f"Not used: {file.shown(folder)}, of {choice.case.name}."
        if choice.fault and choice.mask and not layout.is_guessed:
            yield f"Not used: {choice.mask.shown(folder)}, of {choice.case.name}."


def _who_is_who(rows: Sequence[Choice], alike: Sequence[tuple[list[str], str]]) -> Iterator[str]:
    visits = defaultdict(list)
    for row in rows:
        visits[row.case.patient].append(row.case.name)
    if several := [f"{who} ({', '.join(own)})" for who, own in visits.items() if len(own) > 1]:
        more = " and others" if len(several) > _EXAMPLES else ""
        examples = "; ".join(several[:_EXAMPLES])
        yield f"{len(several)} patient(s) have several visits: {examples}{more}."
    for patients, why in alike:
        if len(listed := [patient for patient in patients if patient in visits]) > 1:
            if len(listed) > 2 * _EXAMPLES:
                listed[_EXAMPLES:] = [f"{len(listed) - _EXAMPLES} more"]
            yield (
                f"Are {' and '.join(listed)} one person? They {why}. If so, give them one ID, with "
                "--patient REGEX or in the manifest."
            )
