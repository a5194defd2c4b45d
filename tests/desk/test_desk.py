"""The operator's page, served by the real command."""

import csv
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from starlette.testclient import TestClient

from medpriv.desk.app import Desk
from medpriv.protocol.wire import unpack
from medpriv.site.config import SiteConfig
from medpriv.site.inbox import Inbox
from medpriv.site.roll import find_patient
from medpriv.site.withdrawal import withdraw
from tests.helpers import ROOT
from tests.rounds.support import charged, configure, service, spent, unsigned
from tests.site.support import GLIOMA, NORTH, ask, lay_out, post

pytestmark = pytest.mark.usefixtures("in_own_folder")
MARKUP = "<img src=x onerror=document.title=1>"


@pytest.fixture
def client():
    lay_out()
    client = TestClient(Desk(Inbox(NORTH), "secret").app(), base_url="http://127.0.0.1:8000")
    client.params = {"token": "secret"}
    return client


def decide(client, decision="approve", **headers):
    (item,) = Inbox(NORTH).items()
    form = {"seen": item.terms.cover.study.digest(), "decision": decision, "by": "=1+1"}
    return client.post("/request", params={"id": item.terms.id}, data=form, headers=headers)


@contextmanager
def running_desk():
    command = [sys.executable, "-m", "medpriv", "desk", "--config", NORTH]
    own = {"env": os.environ | {"PYTHONPATH": str(ROOT)}, "start_new_session": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **own) as desk:
        try:
            yield next(line.strip() for line in desk.stdout if line.startswith("http"))
        finally:
            os.killpg(desk.pid, signal.SIGKILL)


def test_only_the_operators_own_page_is_let_in(client):
    post("run")
    for headers in (
        {"host": "example.test"},
        {"origin": "http://example.test"},
        {"origin": "null"},
    ):
        assert client.get("/", headers=headers).status_code == 403
        assert decide(client, **headers).status_code == 403
    for token in ("", "secre", "é"):
        client.params = {"token": token}
        assert decide(client).status_code == client.get("/history.csv").status_code == 403
    assert Inbox(NORTH).items()[0].state == "waiting"
    client.params = {"token": "secret"}
    assert decide(client, origin="http://127.0.0.1:8000").status_code == 200
    assert Inbox(NORTH).items()[0].state == "running"


def test_a_request_that_is_added_stays_text_in_the_page_and_the_table(client):
    content = ask(**{"study.name": MARKUP, "study.purpose": "=cmd()"}).read_bytes()
    assert client.post("/add", files={"file": content[:-9]}).status_code == 400
    shown = client.post("/add", files={"file": content}).text
    assert "&lt;img" in shown and "<img" not in shown + decide(client, "decline").text
    (row,) = csv.DictReader(client.get("/history.csv").content.decode("utf-8-sig").splitlines())
    assert (row["event"], row["study"]) == ("declined", MARKUP)
    assert (row["purpose"], row["by"]) == ("'=cmd()", "'=1+1")


def test_a_request_past_the_cap_cannot_be_approved(client):
    configure("North", lifetime_epsilon=2, lifetime_delta=1e-4)
    post("run")
    assert decide(client).status_code == 400 and Inbox(NORTH).items()[0].state == "waiting"


def test_a_withdrawal_does_not_wait_for_a_round_at_work(client):
    site = service("North")
    (left := site.cache / "plan/tmp-scans").mkdir(parents=True)
    with site.running():
        reply = client.post("/patient", params={"id": "ann"}, data={"by": "A", "sure": "on"})
        assert reply.status_code == 200 and find_patient(site.config, "ann").withdrawn.by == "A"
        assert left.exists()
    assert not left.exists()


@pytest.mark.parametrize("rounds", [1, 2])
def test_a_reply_that_holds_one_who_has_since_withdrawn_is_not_handed_out(rounds):
    lay_out(rounds)
    post("run")
    (inbox := Inbox(NORTH)).decide(inbox.items()[0], True, "A")
    inbox.reply(item := inbox.items()[0])
    desk = TestClient(Desk(inbox, "secret").app(), base_url="http://127.0.0.1:8000")
    desk.params = {"token": "secret", "id": item.terms.id}
    assert desk.get("/reply").status_code == 200
    withdraw(inbox.service.config, "ann", "Lee")
    assert desk.get("/reply").status_code == 400
    (item,) = inbox.items()
    assert item.is_due == (rounds > 1)
    if item.is_due:
        inbox.reply(item)
        assert not unpack(unsigned(desk.get("/reply").content)).tensors


@pytest.mark.slow
def test_an_operators_day_in_a_browser(page):
    lay_out()
    configure("North", round_seconds=3600)  # So the first desk dies before its answer has left.
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.set_default_timeout(90_000)
    with running_desk() as address:
        page.goto(address)
        assert page.locator("table").count() == 0
        post("sale", **{"study.name": MARKUP, "study.recipients": "A vendor"})
        post("glioma", **GLIOMA)
        page.get_by_role("link", name="Waiting (2)").wait_for()
        page.get_by_role("link", name=MARKUP).click()
        page.get_by_label("Your name").fill("Operator 1")
        page.get_by_label("If you decline").fill("Not covered by our approval")
        page.get_by_role("button", name="Decline").click()
        page.get_by_role("link", name="Glioma 2").click()
        assert "EC-41" in page.inner_text("main") and not spent("North")
        page.get_by_role("button", name="Approve").click()
        page.get_by_role("link", name="Running (1)").wait_for()
        page.goto("about:blank")
        deadline = time.monotonic() + 90
        while charged(spent("North")) != [1] and time.monotonic() < deadline:
            time.sleep(0.2)
    configure("North", round_seconds=0.01)
    with running_desk() as address:
        page.goto(address)
        page.get_by_role("link", name="Answered (1)").wait_for()
        page.get_by_role("link", name="Glioma 2").click()
        while not page.get_by_role("link", name="Download it").count():
            assert time.monotonic() < deadline + 90
            page.reload()
        with page.expect_download() as download:
            page.get_by_role("link", name="Download it").click()
        assert Path(download.value.path()).stat().st_size and charged(spent("North")) == [1]
        page.get_by_role("link", name="Patients").click()
        page.get_by_label("Patient ID").fill("BO")
        page.get_by_role("button", name="Find").click()
        page.get_by_role("link", name="bob").click()
        assert "Glioma 2" in page.inner_text("table")
        page.get_by_label("I understand").check()
        page.get_by_role("button", name="Withdraw").click()
        page.locator(".done").wait_for()
    config = SiteConfig.load(NORTH)
    assert [bool(find_patient(config, name).withdrawn) for name in ("ann", "bob")] == [False, True]
    assert {each.state: each.decision.by for each in Inbox(NORTH).items()} == dict.fromkeys(
        ("declined", "answered"), "Operator 1"
    )
    assert all(url.startswith("http://127.0.0.1:") for url in asked)
