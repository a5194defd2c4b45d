"""Open every file of a cohort, list all faults, and summarise it."""

from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from medpriv.cli.terminal import progress_bars, say, show_table
from medpriv.support.floods import summarised

if TYPE_CHECKING:
    from medpriv.volumes.checks import Survey


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("cases", type=Path, help="the manifest")
    parser.add_argument("--config", type=Path, help="also check against its channels and classes")


def run(options: Namespace) -> None:
    from medpriv.study.config_file import find_config, load_config
    from medpriv.volumes.checks import survey_cases
    from medpriv.volumes.manifest import parse_manifest

    data = None
    if options.config:
        data = load_config(find_config(options.config), {"data.cases": options.cases}).data
    manifest, faults = parse_manifest(options.cases, sequences=data.channels if data else ())
    with progress_bars() as progress:
        if data:
            survey = data.survey(manifest, progress)
        else:
            survey = survey_cases(manifest.cases, progress=progress)
    _summarise(survey)
    survey.warn()
    _warn_of_split_people(survey)
    survey.require_sound(faults)
    say("No faults found.", "green")


def _summarise(survey: "Survey") -> None:
    groups = defaultdict(list)
    for finding in survey.findings:
        groups[finding.case.site, finding.case.split].append(finding.case.patient)
    rows = [
        {"Site": site, "Split": split, "Patients": str(len(set(ids))), "Scans": str(len(ids))}
        for (site, split), ids in sorted(groups.items())
    ]
    show_table(rows)
    if grids := [finding.grid for finding in survey.findings if finding.grid]:
        say(f"Channels: {survey.channels}")
        say(f"Voxels (right, anterior, superior): {_ranges(grid.ras_shape for grid in grids)}")
        say(f"Spacing in mm: {_ranges(grid.ras_spacing for grid in grids)}")
    masks = (finding for finding in survey.findings if finding.case.mask and not finding.faults)
    labels = Counter(label for mask in masks for label in mask.labels or [0])
    counts = (f"{label or 'none'} in {count} mask(s)" for label, count in sorted(labels.items()))
    say(f"Labels: {', '.join(counts) or 'no masks'}")
    say("This summary is not private. Take settings such as spacing from your protocol.", "dim")


def _warn_of_split_people(survey: "Survey") -> None:
    from medpriv.volumes.layouts.people import person_of

    groups = defaultdict(set)
    for case in (finding.case for finding in survey.findings if not finding.faults):
        groups[person_of(case.patient)].add(case.patient)
    warnings = [
        f"{' and '.join(sorted(patients))} are named like visits of one person. If they are one "
        "person, give them one ID."
        for patients in groups.values()
        if len(patients) > 1
    ]
    for warning in summarised(warnings, "warnings"):
        say(f"Warning: {warning}", "yellow")


def _ranges(triples: Iterable[Sequence[float]]) -> str:
    ends = ((f"{min(axis):.4g}", f"{max(axis):.4g}") for axis in zip(*triples, strict=True))
    return ", ".join(low if low == high else f"{low} to {high}" for low, high in ends)
