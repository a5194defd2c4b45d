"""Run a study, or resume it after an interruption."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from medpriv.cli.terminal import say
from medpriv.support.errors import MedprivError

if TYPE_CHECKING:
    from medpriv.study.config import StudyConfig

DRY_RUN_HELP = "check everything and show the cost; spend nothing"


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.epilog = (
        "Any setting can be overridden, for example: --data.cases cases.csv --output runs/a "
        "--privacy.epsilon 4. docs/config.md lists them all."
    )


def run(options: Namespace) -> None:
    config = read_config(options)  # First, so that a typo is found before PyTorch loads.
    from medpriv.cli.studies import execute
    from medpriv.study.setups import OneMachine

    execute(OneMachine(config), dry_run=options.dry_run)


def add_config_arguments(parser: ArgumentParser, *, dry_run: bool = True) -> None:
    add = parser.add_argument
    add("--config", type=Path, required=True, help="a YAML file, or a stock config such as demo")
    if dry_run:
        add("--dry-run", action="store_true", help=DRY_RUN_HELP)
    parser.set_defaults(overrides=[])


def read_config(options: Namespace, fixed: Mapping[str, object] | None = None) -> "StudyConfig":
    from medpriv.study.config_file import find_config, load_config

    path = find_config(options.config)
    config = load_config(path, {**parse_overrides(options.overrides), **(fixed or {})})
    say(f"Config: {path}", "dim")
    return config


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
