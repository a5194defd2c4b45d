"""Tune a released model on this hospital's own patients, without noise. Some patients are held out,
and the model that scores best on them is kept. It is NOT PRIVATE, and must stay in the hospital.
Nothing is spent or sent, and the patients can still join later studies.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from medpriv.cli.terminal import progress_bars, say, show_table


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", type=Path, required=True, help="a run's release/model folder")
    cases = "a manifest, whose train rows are used, or a table with the columns image and mask"
    add("--cases", type=Path, required=True, help=cases)
    add("--output", type=Path, required=True, help="a new folder for the adapted model")
    add("--cohort", default="", help="your site config's cohort, if it sets one")


def run(options: Namespace) -> None:
    from medpriv.adapting.run import adapt
    from medpriv.privacy.provenance import ADAPTED

    with progress_bars() as progress:
        result = adapt(options.model, options.cases, options.output, options.cohort, progress)
    say(f"Mean Dice on {len(result.held_out)} held-out patient(s) of {result.patients}:")
    scores = {"Before": result.dice_before, "After": result.dice_after}
    show_table([{name: f"{dice:.3f}" for name, dice in scores.items()}])
    if result.is_tuned:
        say(f"Kept the tuned model, and tuned it again on all {result.patients} patients.")
    else:
        say("Tuning did not help, so the released weights were kept.")
    say(f"Wrote {result.folder}")
    say(f"This model is {ADAPTED} Keep it in this hospital.", "yellow")
    say("If one of these patients withdraws, delete it and adapt the release again.")
