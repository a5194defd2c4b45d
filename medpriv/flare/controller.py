"""The coordinator's end of an NVFlare job."""

import os
import threading
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from nvflare.apis.controller_spec import ClientTask, Task
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal

from medpriv.flare.kits import SITE_CONFIGS, TASK
from medpriv.protocol.links import Asking, Reply
from medpriv.study.config_file import load_config
from medpriv.study.run import run_setup
from medpriv.study.run_folder import RunFolder
from medpriv.study.setups import Coordinated
from medpriv.support.errors import MedprivError
from medpriv.support.progress import ProgressLines


class _Aborted(Exception):
    """The job was aborted. That is no fault, so NVFlare is not told of one."""


class StudyController(Controller):
    """Runs the study that a config on the server describes, and is its link to the sites."""

    def __init__(self, config: str, patience: int) -> None:
        super().__init__(task_check_period=0.02)
        self._config, self._patience = Path(config), patience

    def start_controller(self, fl_ctx: FLContext) -> None:
        """There is nothing to set up."""

    def stop_controller(self, fl_ctx: FLContext) -> None:
        """There is nothing to clear away."""

    def process_result_of_unknown_task(self, *_: object, **__: object) -> None:
        """An answer that comes too late is dropped. Its site has still charged it."""

    def control_flow(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        self._context, self._abort, self._thread = fl_ctx, abort_signal, threading.get_ident()
        self._lines = ProgressLines(partial(self.log_info, fl_ctx))
        try:
            config = load_config(self._config)
            clients = fl_ctx.get_engine().get_clients()
            self._connected = {client.name for client in clients} & {*config.site_names}
            away = {*config.site_names} - self._connected
            is_new = not RunFolder(config.output).started
            if away and is_new and config.privacy.trust == "secure_sum":
                raise MedprivError(
                    f"A secure sum begins with every site, and {', '.join(sorted(away))} is not "
                    "connected. Nothing was asked. Submit the job again when it is."
                )
            setup = Coordinated(config, self, simulated=SITE_CONFIGS in os.environ)
            release = run_setup(setup, self._progress)
        except _Aborted:
            self.log_info(fl_ctx, "The job was aborted. Submit it again to go on.")
        except MedprivError as error:
            self.system_panic(str(error), fl_ctx)
        else:
            self.log_info(fl_ctx, f"Release: {release.folder}")

    def exchange(self, asking: Asking) -> list[Reply]:
        self._stop_if_aborted()
        replies, asked = [], sorted(self._connected & {*asking.sites})

        def receive(client_task: ClientTask, fl_ctx: FLContext) -> None:
            name, content = client_task.client.name, client_task.result.get("message")
            if isinstance(content, bytes):
                replies.append(Reply(name, content, name))

        task = Task(TASK, Shareable({"message": asking.content}), result_received_cb=receive)
        if asked:
            # A refusal comes at once, and must not start the clock for those who are working.
            self.broadcast(task, self._context, asked, min_responses=len(asked))
            self._wait(task, replies)
        # An abort also ends the task. The sites that were still working must not be left out.
        self._stop_if_aborted()
        silent = {*asked} - {reply.sender for reply in replies}
        self.reject([f"{site} refused or did not answer, and is left out." for site in silent])
        self._connected -= silent
        return list(replies)

    def reject(self, faults: Sequence[str]) -> None:
        for fault in faults:
            self.log_warning(self._context, fault)

    def _wait(self, task: Task, replies: list[Reply]) -> None:
        deadline = None
        while task.completion_status is None:
            deadline = deadline or (time.monotonic() + self._patience if replies else None)
            if self._abort.triggered or (deadline and time.monotonic() > deadline):
                self.cancel_task(task, fl_ctx=self._context)
            time.sleep(0.02)

    def _stop_if_aborted(self) -> None:
        # Training on several devices reports from another thread, and would hang without it.
        if self._abort.triggered and threading.get_ident() == self._thread:
            raise _Aborted

    def _progress(self, stage: str, done: int, total: int) -> None:
        self._stop_if_aborted()
        self._lines(stage, done, total)
