"""A site's end of an NVFlare job.

NVFlare can stream a client's logs and errors to the server. So all work on patients is done in a
child process that writes to the site's own log, and a failure goes out as a bare refusal.
"""

import os
import sys
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from functools import cache, partial
from multiprocessing import Pipe, connection, get_context
from pathlib import Path
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal

from medpriv.flare.kits import POINTER, SITE_CONFIGS
from medpriv.support.threads import exit_with_parent

_held = ExitStack()


class SiteExecutor(Executor):
    """It takes no arguments: a job cannot choose the site's config."""

    def __init__(self) -> None:
        super().__init__()
        self._child: _Child | None = None

    def execute(
        self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal
    ) -> Shareable:
        if abort_signal.triggered:
            return make_reply(ReturnCode.TASK_ABORTED)
        reply = Shareable()
        try:
            child = self._child = self._child or _Child()
            answer = child.pool.submit(_respond, _config_path(fl_ctx), bytes(shareable["message"]))
            while not wait([answer], timeout=0.05).done:
                if abort_signal.triggered:
                    self._child = None
                    child.kill()
                    return make_reply(ReturnCode.TASK_ABORTED)
            reply["message"] = answer.result()
        except Exception:
            self.log_warning(
                fl_ctx, "The kit is not locked for medpriv, or its process died.", False
            )
            reply["message"] = None
        return reply

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.END_RUN and (child := self._child):
            self._child = None
            with suppress(RuntimeError):  # It has died already.
                if wait([child.pool.submit(_close)], timeout=5).done:
                    child.pool.shutdown()
            child.kill()


class _Child:
    """The process that works on patients. It ends when its lifeline is cut, however busy it is."""

    def __init__(self) -> None:
        far_end, self._lifeline = Pipe(duplex=False)
        self.pool = ProcessPoolExecutor(1, get_context("spawn"), _hold, (far_end,))

    def kill(self) -> None:
        """What was charged stays charged, and the next job goes on from there."""
        self._lifeline.close()
        self.pool.shutdown()


def _hold(lifeline: connection.Connection) -> None:
    def exit_when_cut() -> None:
        connection.wait([lifeline])
        os._exit(1)

    for watch in (exit_when_cut, exit_with_parent):
        threading.Thread(target=watch, daemon=True).start()


def _config_path(fl_ctx: FLContext) -> Path:
    if folder := os.environ.get(SITE_CONFIGS):
        return Path(folder, fl_ctx.get_identity_name(), "site.yaml")
    local = fl_ctx.get_engine().get_workspace().get_site_config_dir()
    return Path(Path(local, POINTER).read_text().strip())


def _respond(config: Path, request: bytes) -> bytes | None:
    try:
        service = _service(config)  # It first sends all that is printed to the site's log.
        from medpriv.site.replies import reply_live

        return reply_live(service, request)
    except Exception:
        print(f"{datetime.now(UTC):%F %T} A request was refused.", file=sys.stderr)
        traceback.print_exc()
        return None


@cache
def _service(config: Path) -> Any:
    log = os.open(config.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for stream in (1, 2):
        os.dup2(log, stream)
    from medpriv.site.config import SiteConfig
    from medpriv.site.service import SiteService
    from medpriv.support.progress import ProgressLines

    # Into the site's own log, and never NVFlare's, which may be sent to the server.
    service = SiteService(SiteConfig.load(config), ProgressLines(partial(print, flush=True)))
    _held.enter_context(service.running())
    return service


def _close() -> None:
    _held.close()
