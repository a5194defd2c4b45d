"""Write a model as ONNX or as a MONAI bundle, with its privacy statement. No budget is spent."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from shlex import quote

from medpriv.cli.terminal import say, working


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", type=Path, required=True, help="a run's release/model folder")
    add("--format", choices=("onnx", "bundle"), required=True, help="ONNX, or a MONAI bundle")
    add("--output", type=Path, required=True, help="a new folder, or for ONNX a new .onnx file")


def run(options: Namespace) -> None:
    from medpriv.export import wording
    from medpriv.export.exporting import export_model

    with working("Exporting"):
        export = export_model(options.model, options.format, options.output)
    say(f"Wrote {export.graph or export.folder}")
    say(wording.guarantee(export.statement), None if export.statement["private"] else "yellow")
    if "sites" not in export.statement:
        say(
            "Warning: no privacy.json lies beside the model, so the export does not say who was "
            "trusted or what each site spent.",
            "yellow",
        )
    if export.graph:
        before, after = wording.steps_outside(export.spec)
        say(f"These steps are not in the graph: {', '.join([*before, *after])}.")
        say(f"{export.folder / 'README.md'} describes them. This does them all, around the graph:")
        say(f"  python {quote(str(export.folder / 'run.py'))} --input SCANS --output MASKS")
    else:
        config = quote(str(export.folder / "configs/inference.json"))
        say("The bundle does every step of labelling. To run it:")
        say(
            f"  python -m monai.bundle run --config_file {config} "
            "--dataset_dir SCANS --output_dir MASKS"
        )
