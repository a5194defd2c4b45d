"""List a folder's cases in a manifest. Labelled ones are private train rows.

A PATTERN is a part of a file's path or of a DICOM series' description, in any letter case, with *
for any text. '#5' is the series of that number.
"""

import math
import os
import random
import re
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from medpriv.cli.terminal import say, working
from medpriv.support.errors import MedprivError
from medpriv.support.floods import summarised
from medpriv.support.names import identity

if TYPE_CHECKING:
    from medpriv.volumes.layouts.cohort import Cohort, Wishes


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path)
    add("--output", type=Path, help="by default cases.csv in the folder")
    add("--site", help="the hospital's name, which is released; by default the folder's")
    add("--test", type=int, default=0, metavar="N", help="set N random patients aside for scoring")
    add("--validation", type=int, default=0, metavar="N", help="and N for a private, noisy score")
    add("--unlabelled-are-public", action="store_true", help="list them as scans that all may see")
    add("--channels", nargs="+", default=[], metavar="NAME", help="the sequences to list, in order")
    several = partial(add, action="append", default=[])
    several("--sequence", metavar="NAME=PATTERN", help="the scan to take for a channel")
    several("--mask", metavar="PATTERN", help="the file to take as a case's mask")
    add("--patient", metavar="REGEX", help="take the patient from each path: the part in ( )")
    add("--dry-run", action="store_true", help="show what would be listed, and write nothing")


def run(options: Namespace) -> None:
    from medpriv.volumes.layouts.cohort import read_cohort
    from medpriv.volumes.table import write_table

    folder = Path(os.path.normpath(options.folder.absolute()))
    if folder.resolve() != options.folder.resolve():  # ".." after a link.
        folder = options.folder.resolve()
    output = options.output or options.folder / "cases.csv"
    if output.exists() and not options.dry_run:
        raise MedprivError(f"{output} exists, and is never overwritten. Name another --output.")
    with working("Reading the folder"):
        cohort = read_cohort(folder, _wishes(options))
    site = _site(options.site, folder, cohort)
    _show(cohort, folder)
    if not cohort.layout.cases:
        raise MedprivError(
            f"{options.folder}: found no DICOM series, no BIDS subjects, no files named like "
            "CASE_flair.nii.gz, and no dataset.json beside imagesTr/."
        )
    if not cohort.rows:
        raise MedprivError(f"{options.folder}: no case has a mask and all its sequences.")
    splits = _splits(cohort, options.test, options.validation)
    columns = [f"image_{name}" if name else "image" for name in cohort.columns]
    rows = [["patient", "site", "split", *columns, "mask"]]
    for row in cohort.rows:
        images = (_relative(row.images[name].path, output.parent) for name in cohort.columns)
        mask = _relative(row.mask.path, output.parent) if row.mask else ""
        rows.append([row.case.patient, site, splits.get(row.case.patient, "public"), *images, mask])
    if not options.dry_run:
        write_table(output, rows, for_people=False)
    say(
        f"{'Would write' if options.dry_run else 'Wrote'} {len(cohort.rows)} {cohort.layout.name} "
        f"case(s) of the site {site} to {output}. Your config needs:\n"
    )
    data = {"cases": str(output), "channels": cohort.channels, **cohort.layout.labels}
    lines = [f"  {key}: {_one_line(value)}" for key, value in data.items() if value]
    say("\n".join(["data:", *lines, ""]))
    note = "Check the patient column: scans of one person must share an ID, or the guarantee fails."
    say(note, "bold")


def sequence_patterns(texts: list[str]) -> dict[str, list[str]]:
    from medpriv.volumes.sequences import canonical

    patterns: dict[str, list[str]] = {}
    for text in texts:
        name, _, pattern = (part.strip() for part in text.partition("="))
        if not (name and pattern):
            raise MedprivError(f"--sequence {text}: write NAME=PATTERN, as in flair='*dark*fluid'.")
        patterns.setdefault(canonical(name), []).append(pattern)
    return patterns


def _one_line(value: object) -> str:
    import yaml

    text = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=math.inf)
    return text.strip()[1:-1]


def _wishes(options: Namespace) -> "Wishes":
    from medpriv.volumes.layouts.cohort import Wishes
    from medpriv.volumes.sequences import canonical

    try:
        patient = re.compile(options.patient) if options.patient else None
    except re.error as error:
        raise MedprivError(f"--patient {options.patient}: no valid regex ({error}).") from error
    names = (name.strip() for word in options.channels for name in word.split(","))
    channels = [canonical(name) for name in names if name]
    sequences = sequence_patterns(options.sequence)
    return Wishes(channels, sequences, options.mask, patient, options.unlabelled_are_public)


def _site(given: str | None, folder: Path, cohort: "Cohort") -> str:
    from medpriv.volumes.layouts.people import words_of

    if site := identity(given or ""):
        return site
    site = identity(folder.resolve().name)
    if not site or any(words_of(value) in words_of(site) for value in cohort.layout.identifiers):
        raise MedprivError(
            "Name the hospital with --site. A site's name is released, and this folder's name is "
            "empty or repeats one of its scans' tags."
        )
    return site


def _show(cohort: "Cohort", folder: Path) -> None:
    for row in cohort.rows if cohort.layout.is_guessed else ():
        title, patient = row.case.name, row.case.patient
        say(title if title.startswith(patient) else f"{patient}: {title}", "bold")
        drawn_on = row.case.drawn_on.get(row.mask.path, set()) if row.mask else set()
        marks = dict.fromkeys(drawn_on, " (the mask was drawn on it)")
        for name, file in row.images.items():
            say(f"  {name or 'image'}: {file.shown(folder)}{marks.get(file.path, '')}")
        say(f"  mask: {row.mask.shown(folder) if row.mask else 'none, so it is public'}")
        for file in row.left():
            mark = marks.get(file.path, "")
            say(f"  not used: {file.shown(folder)}{mark}", "yellow" if mark else "dim")
    for note in summarised(cohort.notes, "warnings"):
        say(note, "yellow")


def _splits(cohort: "Cohort", test: int, validation: int) -> dict[str, str]:
    labelled = sorted({row.case.patient for row in cohort.rows if row.mask})
    if not 0 <= test <= len(labelled):
        raise MedprivError(f"--test must lie between 0 and the {len(labelled)} labelled patients.")
    chance = random.Random(0)
    splits = dict.fromkeys(labelled, "train") | dict.fromkeys(chance.sample(labelled, test), "test")
    left = [patient for patient in labelled if splits[patient] == "train"]
    if not 0 <= validation <= len(left):
        raise MedprivError(
            f"--validation must lie between 0 and the {len(left)} labelled patients that --test "
            "leaves."
        )
    return splits | dict.fromkeys(chance.sample(left, validation), "validation")


def _relative(file: Path, folder: Path) -> str:
    """Keep the names of links, unless a link above the manifest would make the path wrong."""
    plain = os.path.relpath(file, folder)
    if (folder / plain).resolve() != file.resolve():
        plain = os.path.relpath(file.parent.resolve() / file.name, folder.resolve())
    return Path(plain).as_posix()
