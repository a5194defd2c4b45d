"""The ``medpriv`` command. Subcommands import PyTorch only when they run, so help is instant."""

import argparse
import logging
import re
import sys
import tempfile
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from medpriv import __version__
from medpriv.support.errors import MedprivError
from medpriv.support.files import writing
from medpriv.support.names import printable
from medpriv.support.startup import start_quickly

_MOST_OPTIONS = 1000  # The time that argparse takes grows with their square.
_NO_MEMORY = re.compile("DefaultCPUAllocator|out of memory")
_NO_MEMORY_ADVICE = (
    "there is not enough memory. Use fewer workers, or a smaller batch, patch or network."
)

#: Each has a module here, whose docstring is the description in its --help.
_COMMANDS = {
    "manifest": "write the manifest for a DICOM, BIDS, BraTS, Decathlon or nnU-Net folder",
    "check": "find every fault in a manifest and its files",
    "plan": "forecast a study's noise, traffic, time, memory and disk, without any scans",
    "train": "run or resume a study",
    "label": "segment scans with a released model",
    "adapt": "tune a released model on this hospital's patients, for use only here",
    "export": "write a model as ONNX or as a MONAI bundle",
    "evaluate": "score predicted masks",
    "vote": "label more public scans with a PATE run's teachers; this spends privacy",
    "cluster": "separate raters' styles from their errors",
    "keys": "make a site's or a coordinator's keys, and print its line for the roster",
    "coordinate": "run a study by files: write the request, then merge the sites' answers",
    "validate": "score models on the sites' validation patients; this spends privacy",
    "site": "answer a coordinator's request at a hospital; this spends privacy",
    "desk": "serve a page on which a hospital's operator decides requests",
    "withdraw": "keep a patient out of every later round and study",
    "ledger": "show what patients have spent, or set aside a run that never left",
    "flare": "run a study live on NVFlare",
    "audit": "attack a config's privacy plan with canary patients",
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="medpriv", description="Private MRI segmentation across hospitals."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, text in _COMMANDS.items():
        module = import_module(f"{__name__}.{name}")
        own = commands.add_parser(name, help=text, description=module.__doc__, allow_abbrev=False)
        own.set_defaults(run=getattr(module, "run", None))  # Each step of flare sets its own.
        module.add_arguments(own)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # Then this is no call from another program.
        start_quickly()
    parser = build_parser()
    words = sys.argv[1:] if arguments is None else arguments
    if sum(word.startswith("-") for word in words) > _MOST_OPTIONS:
        print(f"Error: a command takes at most {_MOST_OPTIONS:,} options.", file=sys.stderr)
        return 2
    options, rest = parser.parse_known_args(arguments)
    if rest and "overrides" not in options:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.overrides = rest
    # Warnings must reach the operator even if a plugin or a caller has set up its own logging.
    logging.getLogger("medpriv").addHandler(shown := logging.lastResort or logging.StreamHandler())
    try:
        with writing(Path(getattr(options, "output", None) or "."), Path(tempfile.gettempdir())):
            return options.run(options) or 0
    except MedprivError as error:
        print(f"Error: {error}", file=sys.stderr)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        print(printable(f"Error: {where}{error.strerror or error}."), file=sys.stderr)
    except (MemoryError, RuntimeError) as error:
        # PyTorch has no error of its own for the main memory.
        if isinstance(error, RuntimeError) and not _NO_MEMORY.search(str(error)):
            raise
        print(f"Error: {_NO_MEMORY_ADVICE}", file=sys.stderr)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to go on.", file=sys.stderr)
        return 130
    finally:
        logging.getLogger("medpriv").removeHandler(shown)
    return 2
