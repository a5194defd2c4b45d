"""What an operator is shown, and that their decision stands."""

import shutil
from pathlib import Path

import pytest

from medpriv import MedprivError
from medpriv.privacy.ledger import Ledger
from medpriv.protocol.cover import REFUSAL, About
from medpriv.protocol.wire import unpack
from medpriv.site.consent import decide, decisions
from medpriv.site.history import history
from medpriv.site.inbox import Inbox
from medpriv.site.replies import read_terms, reply_live
from medpriv.site.roll import Roll
from tests.helpers import ROOT, medpriv, read_statement
from tests.rounds.support import (
    REQUEST,
    charged,
    configure,
    coordinate,
    service,
    site,
    spent,
    unsigned,
    words,
)
from tests.site.support import GLIOMA, INBOX, NORTH, ask, lay_out, post

pytestmark = pytest.mark.usefixtures("in_own_folder")
ABOUT = About(
    name="Glioma 2",
    purpose="Outline tumours before surgery",
    approval="EC-41",
    recipients=("North", "South"),
)


def decided(ledger="sites/North/site.ledger"):
    return [(each.is_approved, each.by) for each in decisions(Ledger(Path(ledger)))]


def states():
    return {each.terms.cover.study.name: each.state for each in Inbox(NORTH).items()}


def answer_folder(*more):
    return medpriv("site", INBOX, "--config", NORTH, *more)


def test_the_quote_and_the_ledger_say_who_asks_and_why(capsys):
    lay_out()
    configure("North", lifetime_epsilon=20, lifetime_delta=1e-4)
    ask(**GLIOMA)
    capsys.readouterr()
    assert site("North", "--dry-run") == 0 and not decided() and not spent("North")
    shown = capsys.readouterr().out
    assert all(each in shown for each in (ABOUT.name, ABOUT.purpose, "EC-41", "North; South"))
    assert site("North", "--by", "Operator 1") == 0
    approved, run = history(service("North").ledger)
    assert (approved.event, approved.by, run.epsilon, run.patients) == (
        "approved",
        "Operator 1",
        8,
        3,
    )
    assert {(e.study, e.purpose, e.approval) for e in (approved, run)} == {
        (ABOUT.name, ABOUT.purpose, ABOUT.approval)
    }
    capsys.readouterr()
    assert medpriv("ledger", NORTH) == 0
    shown = capsys.readouterr().out
    assert ABOUT.name in shown and "Operator 1" in shown


def test_a_purpose_that_was_changed_on_the_way_is_refused():
    lay_out()
    content = ask(**GLIOMA).read_bytes()
    REQUEST.write_bytes(content.replace(b"EC-41", b"EC-42"))
    assert b"EC-41" in content and site("North", "--yes") == 2 and not spent("North")


def test_a_declined_request_stays_declined_until_somebody_says_yes():
    lay_out()
    request = ask(**GLIOMA).read_bytes()
    assert site("North", "--decline", "--by", "A", "--reason", "No approval here") == 0
    assert site("North") == 1  # As a script would run it.
    for reply in (
        Path("answers/North.medpriv").read_bytes(),
        reply_live(service("North"), request),
    ):
        kind, body, _ = unpack(unsigned(reply))
        assert reply != unsigned(reply) and (kind, body["reason"]) == (REFUSAL, "No approval here")
    INBOX.mkdir()
    shutil.copy(REQUEST, INBOX)
    assert answer_folder("--yes") == 0 and not spent("North") and decided() == [(False, "A")]
    assert site("North", "--yes", "--by", "B") == 0
    assert charged(spent("North")) == [1] and decided() == [(False, "A"), (True, "B")]


def test_the_coordinator_goes_on_without_a_site_that_declined(capsys):
    lay_out()
    ask(**GLIOMA)
    assert site("North", "--decline", "--reason", "No approval here") == site("South") == 0
    capsys.readouterr()
    assert coordinate("--answers", "answers", *words(GLIOMA)) == 0
    assert "No approval here" in "".join(capsys.readouterr())
    assert list(read_statement(Path("run"))["sites"]) == ["South"]


def test_an_approval_does_not_cover_the_same_plan_under_another_purpose():
    lay_out(rounds=2)
    post("run", **GLIOMA)
    inbox = Inbox(NORTH)
    inbox.decide(item := inbox.items()[0], True, "A")
    own = inbox.service.ledger.open()
    sold = item.terms.cover.model_copy(update={"study": About(name="For sale")})
    (decision,) = decisions(own)
    assert decision.covers(item.terms)
    assert not decision.covers(item.terms.model_copy(update={"cover": sold}))


def test_an_inbox_spends_only_what_was_approved():
    lay_out()
    for name in ("yes", "no", "later"):
        post(name, **{"study.name": name})
    assert answer_folder() == 0 and not spent("North")
    assert set(states().values()) == {"waiting"}
    for item in (inbox := Inbox(NORTH)).items():
        if (name := item.terms.cover.study.name) != "later":
            inbox.decide(item, name == "yes", "A")
    assert states() == {"yes": "running", "no": "declined", "later": "waiting"}
    assert answer_folder() == answer_folder() == 0 and charged(spent("North")) == [1]
    configure("North", {"max_age_days": 1e-9})
    assert states() == {"yes": "answered", "no": "declined", "later": "expired"}
    assert answer_folder("--yes") == 0 and charged(spent("North")) == [1]


def test_a_file_that_was_swapped_after_it_was_listed_is_not_approved():
    lay_out()
    file = post("one", **GLIOMA)
    (item,) = (inbox := Inbox(NORTH)).items()
    shutil.copy(ask("other"), file)
    with pytest.raises(MedprivError):
        inbox.decide(item, True, "A")
    assert not decided()


def test_stored_decisions_open(tmp_path):
    ledger = shutil.copy(ROOT / "tests/fixtures/decisions/site.ledger", tmp_path)
    assert decided(ledger) == [(False, "A"), (True, "B")]
    assert {each.terms.cover.study for each in decisions(Ledger(Path(ledger)))} == {ABOUT}


@pytest.mark.parametrize("way", ["script", "folder", "live"])
def test_a_refusal_stands_although_it_came_while_the_files_were_checked(way, monkeypatch):
    lay_out()
    content, own, surveyed = post("run").read_bytes(), service("North"), Roll.surveyed

    def declining(*given):
        decide(own.ledger.open(), read_terms(own, content)[1], False, "A")
        return surveyed(*given)

    monkeypatch.setattr(Roll, "surveyed", declining)
    if way == "live":
        reply_live(service("North", round_seconds=0.01), content)
    else:
        assert site("North") == 1 if way == "script" else answer_folder("--yes") == 0
    assert not spent("North") and decided() == [(False, "A")]


def test_a_plan_from_before_decisions_were_kept_can_be_stopped_while_it_is_queued():
    lay_out(rounds=2)
    service("North").respond(post("run").read_bytes())
    (item,) = (inbox := Inbox(NORTH)).items()
    inbox.decide(item, False, "A")
    assert unpack(unsigned(inbox.reply(item).read_bytes())).kind == REFUSAL


def test_a_reason_that_could_never_be_sent_is_not_recorded():
    lay_out()
    ask()
    assert site("North", "--decline", "--reason", "x" * 2001) == 2 and not decided()
