"""Give Dice, surface distances and the error in volume per patient, class and site."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Mapping
from pathlib import Path

from medpriv.cli.terminal import progress_bars, say, show_table
from medpriv.support.errors import MedprivError

_MEASURES = {"dice": "Dice", "hd95_mm": "HD95 (mm)", "mean_surface_mm": "Mean surface (mm)"}
_VOLUMES = {
    "true_ml": "True (ml)",
    "predicted_ml": "Predicted (ml)",
    "volume_error_ml": "Error (ml)",
}
_PIECES = ("pieces_found", "pieces_missed")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--predictions", type=Path, required=True, help="the folder that medpriv label wrote")
    add("--cases", type=Path, required=True, help="a manifest with the true masks")
    splits = ["test", "train", "validation", "public", "all"]
    add("--split", default="test", choices=splits, help="default: test")
    add("--model", type=Path, help="a model folder, for its class names and label map")
    add("--output", type=Path, help="a CSV file for each patient's scores")


def run(options: Namespace) -> None:
    from medpriv.labelling.evaluation import evaluate, mean_of
    from medpriv.models.metrics import class_score
    from medpriv.volumes.manifest import read_manifest
    from medpriv.volumes.table import write_table

    task = None
    if options.model:  # Only this needs PyTorch.
        from medpriv.models.loading import load_spec

        task = load_spec(options.model)[0].task
    manifest = read_manifest(options.cases, sequences=task.channels if task else ())
    cases = [c for c in manifest.cases if c.mask and options.split in ("all", c.split)]
    if not cases:
        raise MedprivError(f"{options.cases}: no {options.split} row has a mask. Set --split.")
    if options.output and options.output.resolve() == options.cases.resolve():
        raise MedprivError(f"{options.output}: the scores would replace the manifest.")
    with progress_bars() as progress:
        scores = evaluate(cases, options.predictions, task, progress)
    if options.output:
        rows: list[list[object]] = [["site", "patient", "class", *_MEASURES, *_PIECES, *_VOLUMES]]
        for s in scores:
            numbers = [*s.numbers, s.found, s.lesions - s.found, *s.millilitres]
            rows.append([s.site, s.patient, s.label, *(n and round(n, 4) for n in numbers)])
        write_table(options.output, rows)
    else:
        own = []
        for s in scores:
            error = _cells(_VOLUMES, s.millilitres).popitem()[1]
            row = {"Patient": s.patient, "Class": s.label} | _cells(_MEASURES, s.numbers)
            own.append(row | {"Volume error (ml)": error})
        show_table(own)
    outlines, volumes = [], []
    for site in (*sorted({score.site for score in scores}), None):
        for label in dict.fromkeys(score.label for score in scores):
            group = [s for s in scores if s.label == label and site in (None, s.site)]
            row, pieces = {"Site": site or "All", "Class": label}, class_score(group)
            means = map(mean_of, zip(*(s.numbers for s in group), strict=True))
            outlines.append(row | {"Patients": str(len(group))} | _cells(_MEASURES, means))
            means = map(mean_of, zip(*(s.millilitres for s in group), strict=True))
            found = {"Pieces found": str(pieces.found), "Missed": str(pieces.missed)}
            volumes.append(row | _cells(_VOLUMES, means) | found)
    show_table(outlines)
    show_table(volumes)
    if count := sum(score.one_sided for score in scores):
        say(f"{count} time(s) only one mask holds a class. The distance is the scan's diagonal.")
    say("These scores have no noise. Keep them as private as the masks.", "yellow")


def _cells(columns: Mapping[str, str], numbers: Iterable[float | None]) -> dict[str, str]:
    pairs = zip(columns.values(), numbers, strict=True)
    return {name: "" if number is None else f"{number:.3f}" for name, number in pairs}
