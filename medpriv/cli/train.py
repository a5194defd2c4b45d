"""``medpriv train``, which is also ``python train.py``."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from medpriv._errors import MedprivError
from medpriv.cli.terminal import progress_bars, say, show_table

if TYPE_CHECKING:
    from medpriv.study.method import Preview
    from medpriv.study.run import Summary


def register(add_parser: Callable[..., ArgumentParser]) -> None:
    parser = add_parser(
        "train",
        help="run or resume a study",
        description="Run a study, or resume it after an interruption.",
        epilog="Any setting can be overridden, for example: --data.cases cases.csv "
        "--output runs/a --privacy.epsilon 4. docs/config.md lists them all.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config", type=Path, required=True, help="a YAML file, or a stock config such as demo"
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="check everything and show the cost; spend nothing"
    )
    parser.set_defaults(run=run, overrides=[])


def run(options: Namespace) -> int:
    from medpriv.study.config_file import find_config, load_config
    from medpriv.study.run import preview_study, run_study

    path = find_config(options.config)
    config = load_config(path, parse_overrides(options.overrides))
    say(f"Config: {path}", "dim")
    with progress_bars() as progress:
        if options.dry_run:
            _show_preview(preview_study(config, progress))
            say("Dry run: nothing was trained or spent.", "bold")
            return 0
        summary = run_study(config, progress, _show_preview)
    _show_summary(summary)
    return 0


def parse_overrides(words: Sequence[str]) -> dict[str, str | bool]:
    """Read ``--a.b value`` and ``--a.b=value``. A flag without a value means true."""
    overrides: dict[str, str | bool] = {}
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if not word.startswith("--"):
            raise MedprivError(f"'{word}' is not a setting. Write overrides as --key value.")
        key, equals, value = word[2:].partition("=")
        if equals:
            overrides[key] = value
        else:
            overrides[key] = rest.pop(0) if rest and not rest[0].startswith("--") else True
    return overrides


def _show_preview(preview: Preview) -> None:
    say("\nStages", "bold")
    for number, stage in enumerate(preview.stages, 1):
        say(f"  {number}. {stage}")
    show_table(preview.sites)
    for note in preview.notes:
        say(note)
    say()


def _show_summary(summary: Summary) -> None:
    from medpriv.privacy.statement import plain_sentence
    from medpriv.report.page import SCORE_NAMES

    folder = summary.folder
    say(plain_sentence(summary.statement), "green" if summary.statement["private"] else "bold red")
    say(f"What that does not cover: {folder.release / 'report.html'}\n")
    for name, dice in summary.public_scores.items():
        say(f"{SCORE_NAMES[name]}: Dice {dice:.3f}")
    if summary.has_private_scores:
        say(f"Scores are private (data.test_is_public is off): {folder.private / 'scores.json'}")
    say(f"Release: {folder.release}")
    say(f"Never share: {folder.private}")
    say(f"Next: medpriv label --model {folder.release / 'model'} --input SCANS --output MASKS")
