"""Running the desk: its pages in this process, and the work on patients in another."""

import multiprocessing
import secrets
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

import uvicorn

from medpriv.desk.app import Desk
from medpriv.site.inbox import Inbox
from medpriv.site.watching import Watcher
from medpriv.support.startup import start_quickly
from medpriv.support.threads import exit_with_parent, without_main_script

_RESTART_SECONDS = 10


def serve(config: Path, folder: Path | None, port: int, tell: Callable[[str], None]) -> None:
    """Serve until interrupted. ``tell`` is given the address, once it can be opened."""
    desk = Desk(inbox := Inbox(config, folder), secrets.token_urlsafe(24))
    inbox.folder.mkdir(parents=True, exist_ok=True)
    inbox.items()
    with socket.create_server(("127.0.0.1", port)) as listener:
        tell(f"http://127.0.0.1:{listener.getsockname()[1]}{desk.link('/')}")
        # The log would hold the token and patients' IDs.
        settings = uvicorn.Config(desk.app(), access_log=False, log_level="warning")
        workers: list[multiprocessing.process.BaseProcess] = []
        threading.Thread(target=_keep_working, args=(config, folder, workers), daemon=True).start()
        try:
            uvicorn.Server(settings).run([listener])
        finally:
            for worker in workers:
                worker.kill()


def _keep_working(
    config: Path, folder: Path | None, workers: list[multiprocessing.process.BaseProcess]
) -> None:
    """A worker that is killed, as for lack of memory, is replaced and goes on from the ledger."""
    while True:
        worker = multiprocessing.get_context("spawn").Process(target=_work, args=(config, folder))
        with without_main_script():
            worker.start()
        workers[:] = [worker]
        worker.join()
        time.sleep(_RESTART_SECONDS)


def _work(config: Path, folder: Path | None) -> None:
    start_quickly()
    threading.Thread(target=exit_with_parent, daemon=True).start()
    Watcher(Inbox(config, folder)).watch()
