"""Opening every file of a cohort before anything is trained or spent."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from medpriv.privacy.people import Person
from medpriv.support.errors import MedprivError
from medpriv.support.floods import summarised
from medpriv.support.identities import Identities
from medpriv.support.progress import Progress, no_progress
from medpriv.support.threads import map_ahead
from medpriv.volumes import scans
from medpriv.volumes.air import air_warnings
from medpriv.volumes.formats import read_named_segments
from medpriv.volumes.geometry import Array, Grid, marked
from medpriv.volumes.identities import dicom_ids, people_in, signature, turned_signature
from medpriv.volumes.manifest import PRIVATE_SPLITS, Case, raise_faults
from medpriv.volumes.remembered import remembered
from medpriv.volumes.scans import Task

_MOST_LABELS = 64
_REMEMBERED = ("signatures", "turned", "dicom_ids", "labels", "classes", "warnings")
_USUAL = Identities()


@dataclass
class Finding:
    """What opening one case's files showed."""

    case: Case
    grid: Grid | None = None
    #: One per channel; ``None`` for a blank one.
    signatures: list[str | None] = field(default_factory=list)
    #: Hashes of the channels that turning or mirroring leaves alone.
    turned: list[str] = field(default_factory=list)
    dicom_ids: list[str] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    #: The task's classes that its mask holds.
    classes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Survey:
    """What opening all of a cohort's files showed."""

    findings: list[Finding]
    channels: int
    faults: list[str]
    warnings: list[str]
    #: By their IDs in the manifest.
    people: dict[str, Person]

    def require_sound(self, earlier_faults: Sequence[str] = ()) -> "Survey":
        raise_faults([*earlier_faults, *self.faults])
        return self

    def warn(self) -> None:
        for warning in summarised(self.warnings, "warnings"):
            logging.getLogger("medpriv").warning("Warning: %s", warning)


def survey_cases(
    cases: Sequence[Case],
    channels: int | None = None,
    task: Task | None = None,
    progress: Progress = no_progress,
    identities: Identities = _USUAL,
) -> Survey:
    """Find every fault in the files. Without a ``task``, a mask may use any 64 numbers or names."""
    findings = []
    inspect = partial(_recall, channels=channels, task=task)
    for finding in map_ahead(inspect, cases):
        findings.append(finding)
        progress("Checking files", len(findings), len(cases))
    readable = [finding for finding in findings if finding.grid]
    usual = Counter(len(f.signatures) for f in readable).most_common(1)[0][0] if readable else 0
    faults = [fault for finding in findings for fault in finding.faults]
    faults += [
        f"{f.case.images[0]}: the scan has {len(f.signatures)} channel(s), but most others have "
        f"{usual}. Channels go on the last axis."
        for f in readable
        if len(f.signatures) != usual
    ]
    people, twins = people_in(readable, identities)
    warnings = [warning for finding in findings for warning in finding.warnings]
    warnings += _absences(findings, task) if task and not faults else ()
    return Survey(findings, usual, list(dict.fromkeys([*faults, *twins])), warnings, people)


def _absences(findings: Sequence[Finding], task: Task) -> Iterator[str]:
    """These only warn the operator. To refuse would tell the coordinator what the masks hold."""
    for split in PRIVATE_SPLITS:
        held: dict[str, set[str]] = defaultdict(set)
        for finding in findings:
            if finding.case.split == split:
                held[finding.case.site].update(finding.classes)
        for site in (site for site, classes in held.items() if not classes):
            yield f"Every {split} mask of {site} is empty. Check the masks before you spend."
        found = set().union(*held.values())
        for name in (name for name in task.classes if found and name not in found):
            yield (
                f"No {split} mask of {', '.join(held)} holds the class {name}. Check its number "
                "in the masks before you spend."
            )


def _classes_in(labels: Array, task: Task) -> list[str]:
    masks = task.class_masks(marked(labels))
    return [name for name, own in zip(task.classes, masks, strict=True) if own.any()]


def _recall(case: Case, channels: int | None, task: Task | None) -> Finding:
    """Open a case's files, unless they passed before and have not changed."""
    opened = []

    def work_out() -> dict[str, Any] | None:
        opened.append(found := _inspect(case, channels, task))
        if found.faults or not found.grid:
            return None
        kept = {name: getattr(found, name) for name in _REMEMBERED}
        return kept | {"grid": [list(map(int, found.grid.shape)), found.grid.affine.tolist()]}

    rules = task and task.model_dump(mode="json", exclude={"channels"})
    paths = [*case.images, *filter(None, [case.mask])]
    known = remembered([_REMEMBERED, channels, rules, len(case.images)], paths, work_out)
    if opened:
        return opened[0]
    shape, affine = known.pop("grid")
    return Finding(case, Grid(tuple(shape), np.array(affine)), **known)


def _inspect(case: Case, channels: int | None, task: Task | None) -> Finding:
    finding = Finding(case)
    try:
        values, finding.grid = scans.read_image(case.images, channels)
        upright = np.moveaxis(finding.grid.to_ras(values), 3, 0)
        finding.signatures = list(map(signature, upright))
        finding.turned = list(filter(None, map(turned_signature, np.moveaxis(values, 3, 0))))
        finding.dicom_ids = dicom_ids(case)
        finding.warnings = [
            *finding.grid.notes,
            *scans.blank_channels(values, case.images),
            *air_warnings(values, case.images),
        ]
        if task:
            scans.working_shape(finding.grid, task.spacing)
    except MedprivError as error:
        finding.faults.append(str(error))
    if case.mask:
        try:
            _inspect_mask(finding, case.mask, task)
        except MedprivError as error:
            finding.faults.append(str(error))
    return finding


def _inspect_mask(finding: Finding, path: Path, task: Task | None) -> None:
    grid, labels = finding.grid, task.label_map if task else ()
    if read_named_segments(path):
        if grid:  # Segments can be judged only on their scan.
            numbers, warnings = scans.read_segments(path, grid, task) or (np.zeros(1), [])
            finding.labels = np.unique(marked(numbers)).tolist()
            finding.classes = _classes_in(numbers, task) if task else []
            finding.warnings += warnings
        return
    numbers = scans.read_numbers(path, grid)
    finding.labels = np.unique(marked(numbers)).tolist()
    if len(finding.labels) > max(_MOST_LABELS, sum(map(len, labels))):
        raise MedprivError(f"{path}: this mask holds intensities. Are image and mask swapped?")
    if task:
        finding.classes = _classes_in(scans.to_classes(path, numbers, labels, task.ignore), task)
