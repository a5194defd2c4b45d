"""From several raters' masks, write one mask per style and case, each rater's preferences and
reliability, a table of cases that names blunders, and a picture.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from medpriv.cli.terminal import progress_bars, say, show_table
from medpriv.support.errors import MedprivError

_NOTES = {
    "left_out": "mask(s) were left out as blunders",
    "disputed": "case(s) have masks that contradict each other, and none to decide",
    "derived": "style mask(s) had no reader, and were derived from another style",
    "copy": "style mask(s) are copies of another style",
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("raters", type=Path, help="a CSV file with the columns case,rater,mask")
    add("--output", type=Path, required=True, help="a new folder")
    add("--styles", default="auto", help="how many styles, or auto (the default)")
    add("--keep-styles", action="store_true", help="do not merge styles that lack support")
    add("--corrections", type=Path, help="corrected masks, in a CSV file of the same columns")
    add("--model", type=Path, help="an earlier output folder: label with its model")
    add("--refit", action="store_true", help="fit --model again, keeping its style numbers")


def run(options: Namespace) -> None:
    from medpriv.clustering import folder
    from medpriv.clustering.estimator import LabelClustering
    from medpriv.clustering.raters import read_raters

    if (options.output / folder.MODEL_FILE).exists():
        raise MedprivError(f"{options.output} holds a finished clustering. Name a new --output.")
    for table in (options.output / "raters.csv", options.output / "cases.csv"):
        if table.exists():
            raise MedprivError(f"{table} would be overwritten. Name a new --output.")
    if options.model:
        path = options.model / folder.MODEL_FILE if options.model.is_dir() else options.model
        model = LabelClustering.load(path)
        if not model.client_names or not hasattr(model, "confusion_"):
            raise MedprivError(f"{path}: this model was not fitted to named raters' masks.")
    elif options.styles != "auto" and not options.styles.isdigit():
        raise MedprivError("--styles takes a whole number, or auto.")
    elif options.refit:
        raise MedprivError("--refit needs --model.")
    else:
        model = LabelClustering(options.styles, "bernoulli", merge_styles=not options.keep_styles)
    cases = read_raters(options.raters, options.corrections)
    with progress_bars() as progress:
        if options.refit or not options.model:
            folder.fit_to_files(model, cases, progress)
        counts = folder.write_styles(model, cases, options.output, progress)
    header, *rows = ([str(cell) for cell in row] for row in folder.rater_table(model))
    show_table([dict(zip(header, row, strict=True)) for row in rows])
    if model.distinct_styles_ < model.preferences_.shape[1]:
        say(
            f"These masks support only {model.distinct_styles_} distinct style(s), so the others "
            "are copies. --keep-styles splits them regardless."
        )
    for kind, note in _NOTES.items():
        if counts[kind]:
            say(f"{counts[kind]} {note}. cases.csv names them.", "yellow")
    say(f"Masks, raters.csv, cases.csv and styles.png: {options.output}")
    say(folder.NOT_PRIVATE, "yellow")
