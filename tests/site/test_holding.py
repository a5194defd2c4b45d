"""What may happen while a site works unattended, and what its answers' times may show."""

import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from medpriv.protocol.cover import REFUSAL
from medpriv.protocol.wire import unpack
from medpriv.site.consent import decide
from medpriv.site.inbox import Inbox
from medpriv.site.replies import read_terms, reply_live
from medpriv.site.roll import Roll
from medpriv.site.withdrawal import withdraw
from tests.helpers import medpriv, stop
from tests.rounds.support import (
    REQUEST,
    charged,
    configure,
    coordinate,
    service,
    site,
    spent,
    unsigned,
)
from tests.site.support import INBOX, NORTH, ask, lay_out, post

pytestmark = pytest.mark.usefixtures("in_own_folder")


@pytest.fixture
def held(monkeypatch):
    """Log each check of the files and each hold. ``meanwhile`` happens during the first hold."""
    own, surveyed = SimpleNamespace(log=[], seconds=[], meanwhile=[]), Roll.surveyed

    def now():
        own.log.append("clock")
        return len(own.log) * 1e-9

    def sleep(seconds):
        own.log.append("hold")
        own.seconds.append(round(seconds, 3))
        while own.meanwhile:
            own.meanwhile.pop()()

    def logged(*given):
        own.log.append("files")
        return surveyed(*given)

    monkeypatch.setattr("medpriv.site.replies.time", SimpleNamespace(monotonic=now, sleep=sleep))
    monkeypatch.setattr(Roll, "surveyed", logged)
    return own


ONE_HOLD = ["clock", "files", "clock", "hold"]


def test_a_live_answer_does_not_leave_with_one_who_withdrew_while_it_was_held(held):
    lay_out(rounds=2)
    content, live = ask().read_bytes(), service("North")
    held.meanwhile.append(lambda: withdraw(live.config, "ann", "Lee"))
    assert not unpack(unsigned(reply_live(live, content))).tensors
    assert charged(spent("North")) == [1]


def test_a_live_answer_does_not_leave_if_it_was_declined_while_it_was_held(held):
    lay_out()
    content, live = ask().read_bytes(), service("North")
    terms = read_terms(live, content)[1]
    held.meanwhile.append(lambda: decide(live.ledger.open(), terms, False, "A"))
    assert unpack(unsigned(reply_live(live, content))).kind == REFUSAL


def test_files_that_are_checked_again_after_a_withdrawal_do_not_set_an_answers_time(held):
    lay_out(rounds=2)
    post("run")
    (inbox := Inbox(NORTH)).decide(inbox.items()[0], True, "A")
    inbox, held.log[:] = Inbox(NORTH), []
    held.meanwhile.append(lambda: withdraw(inbox.service.config, "ann", "Lee"))
    path = inbox.reply(inbox.items()[0], lambda seconds: None)
    assert not unpack(unsigned(path.read_bytes())).tensors and held.log == ONE_HOLD * 2


def test_a_request_that_is_approved_after_it_was_listed_as_declined_is_held(held):
    lay_out()
    post("run")
    (inbox := Inbox(NORTH)).decide(inbox.items()[0], False, "A")
    (item,) = inbox.items()
    decide(inbox.service.ledger.open(), item.terms, True, "B")
    held.log.clear()
    inbox.reply(item, lambda seconds: None)
    assert held.log == ONE_HOLD


@pytest.mark.parametrize(("more", "log"), [(["--yes"], ONE_HOLD), ([], [])])
def test_a_watcher_opens_no_scan_outside_a_hold(held, monkeypatch, more, log):
    lay_out()
    post("run")
    held.log.clear()
    clock = SimpleNamespace(**vars(time) | {"sleep": stop})
    monkeypatch.setattr("medpriv.site.watching.time", clock)
    assert medpriv("site", INBOX, "--config", NORTH, "--watch", *more) == 130
    assert held.log == log and charged(spent("North")) == [1] * len(more)


def test_a_round_is_allowed_the_time_to_prepare_whenever_it_has_to(held):
    """Another request in between, or a restart, has the site check and prepare its files again."""
    lay_out(rounds=3)
    configure("North", round_seconds=None, largest_scan={"per_patient": 20})
    content, live = ask().read_bytes(), service("North")
    for own in (live, live, service("North")):
        Path("answers").mkdir(exist_ok=True)
        Path("answers/North.medpriv").write_bytes(reply_live(own, content))
        assert site("South") == coordinate("--answers", "answers") == 0
        content = REQUEST.exists() and REQUEST.read_bytes()
    first, prepared, afresh = held.seconds
    assert prepared < first == afresh
