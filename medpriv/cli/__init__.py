"""The ``medpriv`` command. Subcommands import PyTorch only when they run, so help is instant."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial

from medpriv import __version__
from medpriv._errors import MedprivError
from medpriv.cli import (
    audit,
    check,
    cluster,
    coordinate,
    evaluate,
    flare,
    label,
    ledger,
    manifest,
    site,
    train,
    vote,
)

_COMMANDS = (
    manifest,
    check,
    train,
    label,
    evaluate,
    vote,
    cluster,
    coordinate,
    site,
    ledger,
    flare,
    audit,
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="medpriv", description="Private MRI segmentation across hospitals."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.register(partial(commands.add_parser, allow_abbrev=False))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = build_parser()
    options, rest = parser.parse_known_args(arguments)
    if rest and "overrides" not in options:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.overrides = rest
    try:
        return int(options.run(options))
    except MedprivError as error:
        print(f"Error: {error}", file=sys.stderr)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        print(f"Error: {where}{error.strerror or error}.", file=sys.stderr)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to go on.", file=sys.stderr)
        return 130
    return 2
