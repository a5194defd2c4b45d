"""Write a mask for each scan, on that scan's own grid. No budget is spent."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections import Counter
from functools import partial
from pathlib import Path

from medpriv.api import load_model
from medpriv.cli.manifest import sequence_patterns
from medpriv.cli.terminal import progress_bars, say
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically
from medpriv.support.floods import summarised


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_paths = partial(add, type=Path, nargs="+", action="extend", required=True)
    add_paths("--model", help="a run's release/model folder; several are averaged")
    add_paths("--input", help="folders, scans, DICOM series or a manifest")
    add("--output", type=Path, required=True, help="the folder for the masks")
    add(
        "--format",
        default="nifti",
        choices=["nifti", "seg", "rtstruct"],
        help="default: nifti. DICOM SEG and RTSTRUCT need DICOM scans",
    )
    add(
        "--sequence",
        action="append",
        default=[],
        metavar="NAME=PATTERN",
        help="the DICOM series to take for a channel, by a part of its description or path",
    )
    add("--overwrite", action="store_true", help="replace masks that exist")
    add("--probabilities", action="store_true", help="also write probability maps")
    add(
        "--snap",
        action=BooleanOptionalAction,
        help="move outlines onto the scan's edges, or not; by default as the model says",
    )
    add("--overlays", action="store_true", help="also write pictures, and a page to review them")
    add("--anyway", action="store_true", help="label scans of another kind than the model knows")


def run(options: Namespace) -> None:
    from medpriv.labelling.inputs import find_scans
    from medpriv.labelling.labeller import Labeller
    from medpriv.labelling.page import PAGE
    from medpriv.labelling.records import TABLE
    from medpriv.models.loading import provenance_of
    from medpriv.models.model import AveragedModel
    from medpriv.privacy.provenance import ADAPTED
    from medpriv.privacy.register import standing_register
    from medpriv.volumes.sequences import canonical

    members = [load_model(folder) for folder in options.model]
    names = [str(folder) for folder in options.model]
    model = members[0] if len(members) == 1 else AveragedModel(members, [1] * len(members), names)
    if options.snap is not None:
        model.spec = model.spec.model_copy(update={"snap": options.snap})
    channels, patterns = model.spec.task.channels, sequence_patterns(options.sequence)
    if unknown := patterns.keys() - map(canonical, channels):
        raise MedprivError(f"--sequence {min(unknown)}: the model has {', '.join(channels)}.")
    scans = find_scans(options.input, options.output, channels, patterns)
    # A folder that has a review page keeps it up to date.
    overlays = options.overlays or (options.output / PAGE).exists()
    switches = (options.overwrite, options.probabilities, overlays)
    labeller = Labeller(model, options.output, *switches, options.format, options.anyway)
    with progress_bars() as progress:
        outcomes = labeller.run(scans, progress)
    # Masks that are later given as public then bring the model's cost with them.
    # No study can run with a read-only home, so nothing is lost by noting nothing there.
    register, marks = standing_register(), set().union(*(each.marks for each in outcomes))
    for made_by in map(provenance_of, options.model):
        if made_by.is_adapted:
            note = f"The model that drew masks here is {ADAPTED} Keep them in the hospital.\n"
            write_atomically(options.output / "NOT_PRIVATE.txt", note)
            say(note.strip(), "yellow")
        if made_by.study and register.is_writable():
            register.note_product(marks, made_by)
    counts = Counter(outcome.status for outcome in outcomes)
    warnings = [each.told for each in outcomes if each.message and each.record.has_mask]
    for warning in summarised(warnings, "warnings"):
        say(f"Warning: {warning}", "yellow")
    say(f"Wrote {counts['labelled']} mask(s) and {TABLE} to {options.output}")
    if counts["kept"]:
        say(f"Kept {counts['kept']} mask(s) that were already there; --overwrite replaces them.")
    if overlays:
        say(f"Review them, worst first, in {options.output / PAGE}")
    if faults := [each.told for each in outcomes if not each.record.has_mask]:
        totals = [f"{counts['failed']} scan(s) failed."] if counts["failed"] else []
        if counts["refused"]:
            totals.append(f"{counts['refused']} scan(s) were refused; --anyway labels them.")
        raise MedprivError("\n".join([" ".join(totals), *summarised(faults)]))
