"""``medpriv label``."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

from medpriv._errors import MedprivError
from medpriv.cli.terminal import progress_bars, say


def register(add_parser: Callable[..., ArgumentParser]) -> None:
    parser = add_parser(
        "label",
        help="segment scans with a released model",
        description="Write a mask for each scan, on that scan's own grid. No budget is spent.",
    )
    parser.add_argument(
        "--model",
        type=Path,
        nargs="+",
        action="extend",
        required=True,
        help="a run's release/model folder; several are averaged",
    )
    parser.add_argument(
        "--input",
        type=Path,
        nargs="+",
        action="extend",
        required=True,
        help="folders, NIfTI files or a manifest",
    )
    parser.add_argument("--output", type=Path, required=True, help="the folder for the masks")
    parser.add_argument("--overwrite", action="store_true", help="replace masks that exist")
    parser.set_defaults(run=run)


def run(options: Namespace) -> int:
    from medpriv.segmentation.labelling import find_jobs, label_scans
    from medpriv.segmentation.model import Ensemble, load_model
    from medpriv.segmentation.training import pick_device

    members = [load_model(folder) for folder in options.model]
    model = Ensemble(members, [1] * len(members), [str(folder) for folder in options.model])
    model.to(pick_device())
    jobs = find_jobs(options.input, options.output, model.spec.task.channels)
    with progress_bars() as progress:
        outcome = label_scans(model, jobs, overwrite=options.overwrite, progress=progress)
    say(f"Wrote {outcome.written} mask(s) to {options.output}")
    if outcome.kept:
        say(f"Kept {outcome.kept} mask(s) that were already there; --overwrite replaces them.")
    if outcome.faults:
        raise MedprivError("\n".join([f"{len(outcome.faults)} scan(s) failed.", *outcome.faults]))
    return 0
