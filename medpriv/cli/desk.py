"""Serve a page on which this site's operator approves and declines requests, follows their work,
sees what was spent, and withdraws patients. It can be opened only on this machine.
"""

from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from medpriv.support.errors import MedprivError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", type=Path, required=True, help="this site's own config")
    add("--port", type=int, default=0, help="by default, any that is free")
    add("--inbox", type=Path, help="the folder of requests; by default the config's inbox")


def run(options: Namespace) -> None:
    if not all(map(find_spec, ("starlette", "uvicorn", "python_multipart"))):
        raise MedprivError('The desk is not installed. In a clone, run: pip install ".[desk]"')
    if not 0 <= options.port < 2**16:
        raise MedprivError("--port takes a number up to 65535.")
    from medpriv.desk.serving import serve

    serve(options.config, options.inbox, options.port, _tell)


def _tell(address: str) -> None:
    print(f"Open this address in a browser, and keep it to yourself:\n{address}")
    print("Work goes on while this command runs. Press Ctrl+C to stop.", flush=True)
