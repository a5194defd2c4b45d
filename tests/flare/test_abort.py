"""Both classes stop when their job is aborted. NVFlare's engine is a mock here."""

import multiprocessing
import os
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

pytest.importorskip("nvflare")
from nvflare.apis.controller_spec import TaskCompletionStatus
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.impl.wf_comm_server import WFCommServer
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal

from medpriv.flare.controller import StudyController
from medpriv.flare.executor import SiteExecutor
from medpriv.flare.kits import SITE_CONFIGS
from tests.helpers import read_statement
from tests.rounds.support import service, spent

SITES = ["SiteA", "SiteB"]


def run_job(abort_after=None):
    """Abort after so many answers, or at the log line that starts so. Return who was asked."""
    controller, abort, asked = StudyController("coordinator.yaml", 60), Signal(), []

    def log(_, line):
        if isinstance(abort_after, str) and line.startswith(abort_after):
            abort.trigger(True)

    def broadcast(task, context, names, **_):
        for name in names[: abort_after if isinstance(abort_after, int) else None]:
            asked.append(name)
            result = {"message": service(name).respond(task.data["message"])}
            client = SimpleNamespace(name=name)
            task.result_received_cb(SimpleNamespace(client=client, result=result), context)
        if len(asked) == abort_after:
            abort.trigger(True)
        if asked:  # Otherwise the controller must end the task itself.
            task.completion_status = TaskCompletionStatus.CANCELLED

    controller.broadcast, controller.log_info, controller.system_panic = broadcast, log, Mock()
    controller.communicator = WFCommServer()
    context = Mock()
    context.get_engine().get_clients.return_value = [SimpleNamespace(name=name) for name in SITES]
    controller.control_flow(abort, context)
    controller.system_panic.assert_not_called()
    return asked


def test_an_aborted_job_releases_nothing_and_the_next_goes_on(apart, believed_votes):
    apart()
    for moment, asked in [("Checking", []), (0, []), (1, ["SiteA"]), ("Rounds", SITES)]:
        assert run_job(moment) == asked and not Path("run/release").exists()
    assert run_job() == list(read_statement(Path("run"))["sites"]) == SITES
    assert [len(spent(name)) for name in SITES] == [1, 1]


def test_a_busy_site_stops_and_leaves_no_process(tmp_path, monkeypatch):
    (tmp_path / "North").mkdir()
    os.mkfifo(config := tmp_path / "North/site.yaml")  # Reading it takes for ever.
    monkeypatch.setenv(SITE_CONFIGS, str(tmp_path))

    class OnceAtWork:
        triggered = property(lambda _: config.with_suffix(".log").exists())

    executor, before = SiteExecutor(), multiprocessing.active_children()
    context = Mock(get_identity_name=lambda: "North")
    for _ in range(2):  # The second task comes after the abort.
        reply = executor.execute("medpriv", Shareable({"message": b""}), context, OnceAtWork())
        assert reply.get_return_code() == ReturnCode.TASK_ABORTED and "message" not in reply
        assert {*multiprocessing.active_children()} <= {*before}
    executor.handle_event(EventType.END_RUN, context)
