"""The record after crashes, restored backups and damage, and runs that are set aside."""

import os
import shutil
import sqlite3
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from medpriv import BudgetError, MedprivError
from medpriv.privacy.account import Account
from medpriv.privacy.ledger import Ledger
from medpriv.privacy.provenance import Provenance
from medpriv.privacy.records import Answer, Cap
from medpriv.privacy.register import Register, standing_register
from tests.helpers import ROOT
from tests.privacy.support import (
    PLAN,
    STEP,
    expose,
    flipped,
    new_process,
    sampled_bits,
    scanned,
    site,
    spend,
)

pytestmark = pytest.mark.usefixtures("in_own_folder")
TWO_RUNS = Cap(delta=2e-5)


def answer(run, values=b"sums", after=0, path="north/site.ledger", name="North", patients="A"):
    account = site(path, patients, TWO_RUNS, sent=name).account(run, PLAN, "Probe")
    return account.charge(STEP, secure=True, answer=Answer("", values), after=after).values


def total(patient="A"):
    return site("nowhere/a.ledger", [patient]).histories()[0].spent.epsilon


def test_a_restored_ledger_does_not_lift_the_cap():
    answer("first")
    shutil.copy("north/site.ledger", "backup")
    answer("second")
    shutil.copy("backup", "north/site.ledger")
    new_process()
    with pytest.raises(BudgetError):
        answer("third")
    assert answer("first", b"other") == b"sums"


AFTER_RESTORING = {
    "as before": {},
    "under another name": {"name": "Northern"},
    "with other patients": {"patients": "XY"},
    "in another place": {"path": "backup"},
}


@pytest.mark.parametrize("rounds_in_backup", [0, 1])
@pytest.mark.parametrize("change", AFTER_RESTORING.values(), ids=AFTER_RESTORING)
def test_a_restored_ledger_does_not_answer_a_round_twice(change, rounds_in_backup):
    answer("earlier")
    for done in range(2):
        if done == rounds_in_backup:
            shutil.copy("north/site.ledger", "backup")
        answer("request", after=done)
    shutil.copy("backup", "north/site.ledger")
    with pytest.raises(MedprivError, match="older copy"):
        answer("request", b"other", rounds_in_backup, **change)


def test_an_aggregators_restored_ledger_adds_no_second_noise():
    (own := site("study.aggregator.ledger")).open()
    shutil.copy(own.path, "backup")
    own.account("request", PLAN, "").charge(STEP, secure=True, answer=Answer("", b"sums"))
    shutil.copy("backup", own.path)
    with pytest.raises(MedprivError, match="older copy"):
        own.account("request", PLAN, "")


def test_of_two_open_copies_only_one_takes_the_next_step():
    spend("a/site.ledger", "run", ["A"])
    shutil.copytree("a", "b")
    first, second = (site(f"{each}/site.ledger", ["A"]).account("run", PLAN, "") for each in "ab")
    second.reserve()
    first.charge(STEP, secure=True)
    with pytest.raises(MedprivError, match="older copy"):
        second.charge(STEP, secure=True)
    assert (first.position().released, second.position().released) == (2, 1)


class Crash(BaseException):
    pass


def crash_at_commit(patch, number):
    """Fail instead of making the commit with this number, in whichever file."""
    commits, connect = iter(range(99)), sqlite3.connect

    class Crashing(sqlite3.Connection):
        def execute(self, statement, *values):
            if statement == "COMMIT" and next(commits) == number:
                raise Crash
            return super().execute(statement, *values)

    patch.setattr(sqlite3, "connect", lambda *a, **k: connect(*a, **k, factory=Crashing))


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("commit", range(4))
def test_a_crash_between_any_two_writes_neither_passes_the_cap_nor_loses_a_run(
    commit, restarts, home, monkeypatch
):
    answer("first")
    (other := Register(home)).read()  # As in another process.
    with monkeypatch.context() as patch, pytest.raises(Crash):
        crash_at_commit(patch, commit)
        answer("second", b"lost")
    sent, register = [], Register(home) if restarts else other
    third = partial(spend, "far/a.ledger", "third", ["A"], register=register)
    for attempt in (third, partial(answer, "second")):
        try:
            sent.append(attempt())
        except BudgetError:
            sent.append(None)
    # Only a process that has read the ledger before can miss an entry that was cut short.
    expected = [[4, None], [None, b"sums"] if restarts else [4, None], [None, b"sums"]]
    assert sent == [*expected, [None, b"lost"]][commit]


@pytest.fixture
def filled(home):
    """Patient A has spent 2 in the home and 2 elsewhere. One more run is set aside."""
    spend(home / "ledgers/a.ledger", "here", ["A"])
    shutil.copy(home / "register.sqlite", "backup")
    spend("far/a.ledger", "unused", ["A"])
    standing_register().put_aside("unused", "Dr Lee")
    own = site("north/site.ledger", ["A"], sent="North")
    own.account("request", PLAN, "").charge(STEP, secure=True)
    expose(home / "ledgers/study.exposed.ledger", "open", ["B"])
    return home / "register.sqlite"


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("has_backup", [False, True])
def test_a_lost_or_restored_register_is_filled_from_every_ledger(
    filled, has_backup, restarts, caplog
):
    filled.unlink()
    if has_backup:
        shutil.copy("backup", filled)
    if restarts:
        new_process()
    assert (total("A"), total("B")) == (4, float("inf"))
    assert len(caplog.records) == (not has_backup)


def test_a_damaged_register_is_refused_and_its_remedy_works(filled):
    filled.write_bytes(filled.read_bytes().replace(b"Dr Lee", b"Dr Lea"))
    new_process()
    for _ in range(2):
        with pytest.raises(MedprivError, match="move it away"):
            total()
    filled.rename("damaged")
    assert total() == 4


def test_a_flipped_bit_in_the_register_is_refused_or_reads_the_same(filled, home):
    made = Provenance(private=False, study="open")
    standing_register().note_product([b"8 bytes."], made)
    counter = site("north/site.ledger").account("request", PLAN, "")._counter

    def reading():
        register = Register(home)
        own = site("nowhere/a.ledger", "AB", register=register).histories()
        runs = [[(e.run, e.cap, e.ledger) for e in (*h.entries, *h.set_aside)] for h in own]
        facts = register.set_aside, register.recognise([b"8 bytes."])
        return runs, facts, register.journal.count(counter)

    content, expected, refused = filled.read_bytes(), reading(), 0
    assert expected[1:] == ((standing_register().set_aside, [made]), 1)
    names = [at for at in range(len(content)) if content.startswith(counter.encode(), at)]
    for bit in [*sampled_bits(content, 250), *(8 * at for at in names)]:
        zeroed = content[: bit // 8] + b"\0" + content[bit // 8 + 1 :]
        for damaged in (flipped(content, bit), zeroed):
            filled.write_bytes(damaged)
            try:
                assert reading() == expected, bit
            except MedprivError as error:
                assert str(filled) in str(error)
                refused += 1
    assert refused > 250


@pytest.mark.parametrize("kept", [0, 0.3, 0.7])
def test_a_torn_register_is_refused(filled, kept):
    filled.write_bytes(filled.read_bytes()[: int(kept * filled.stat().st_size)])
    with pytest.raises(MedprivError, match="cannot be used"):
        total()


def test_a_ledger_that_is_gone_or_damaged_still_counts(filled, home, caplog):
    (home / "ledgers/a.ledger").unlink()
    Path("north/site.ledger").write_bytes(b"damaged")
    new_process()
    assert spend("new/a.ledger", "later", ["A"]) == 6 and len(caplog.records) == 1
    with pytest.raises(MedprivError, match="cannot be used"):
        spend("north/other.ledger", "beside it", ["A"])
    filled.unlink()
    for _ in range(2):
        with pytest.raises(MedprivError, match="cannot be used"):
            total()


def test_a_home_that_has_moved_keeps_its_runs_and_their_events(filled, home, monkeypatch):
    monkeypatch.setenv("MEDPRIV_HOME", str(home.rename("moved")))
    (account := site("new/a.ledger", ["A"]).account("later", PLAN, "")).charge(STEP, secure=True)
    assert account.statement(1).events == (STEP,) * 3


@pytest.mark.parametrize("fault", ["read-only", "below a file"])
def test_a_home_that_cannot_be_written_is_refused_before_any_spending(fault, monkeypatch):
    if fault == "read-only":  # Permissions would not bind a test that runs as root.
        access = os.access
        monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK and access(path, mode))
    else:
        Path("file").touch()
        monkeypatch.setenv("MEDPRIV_HOME", "file/home")
    with pytest.raises(MedprivError, match="MEDPRIV_HOME"):
        spend("a.ledger", "run", ["A"])
    assert not Path("a.ledger").exists()


@pytest.mark.parametrize("look", [(os, "stat"), (sqlite3, "connect")], ids=["files", "ledgers"])
def test_a_studys_sites_look_at_their_folder_once(look, monkeypatch):
    def looks(sites):
        own = [site(f"{sites}/{n}.ledger", [f"{sites} {n}"], study="new") for n in range(sites)]
        for each in own:
            spend(each.path, "old", each.patients)
        new_process()
        own, seen = [replace(e, register=standing_register()) for e in own], []
        real = getattr(*look)
        standing_register().read()
        with monkeypatch.context() as patch:
            patch.setattr(*look, lambda *a, **k: seen.append(a) or real(*a, **k))
            assert [e.account("new", PLAN, "").histories[0].spent[0] for e in own] == [4] * sites
        return len(seen)

    assert looks(30) <= 12 * looks(3)


def test_a_run_that_is_set_aside_is_named_and_not_counted():
    spend("a.ledger", "unused", ["A"], TWO_RUNS)
    expose("study.exposed.ledger", "unused", ["B"])
    standing_register().put_aside("unu", "Dr Lee", "a trial")
    assert [spend("a.ledger", run, "AB") for run in ("one", "two")] == [2, 4]
    (named,) = site("a.ledger", "AB").account("two", PLAN, "").statement(2).set_aside
    assert (named.run, named.by) == ("unused", "Dr Lee")
    assert len(Ledger(Path("a.ledger")).runs()) == 3


def test_a_run_that_is_set_aside_cannot_go_on_be_stated_or_be_built_on():
    (account := site("a.ledger", ["A"], study="unused").account("unused", PLAN, "")).reserve()
    standing_register().put_aside("unused", "Dr Lee")
    built_on = replace(site("b.ledger", ["B"]), about={"study": "later", "starts": ["unused"]})
    for use in (
        lambda: spend("a.ledger", "unused", ["A"]),
        lambda: Account(account.binding, account.run).statement(1),
        lambda: built_on.account("later", PLAN, ""),
    ):
        with pytest.raises(MedprivError, match="set aside"):
            use()


def test_a_run_is_set_aside_only_after_those_that_were_built_on_it():
    spend("a.ledger", "base", ["A"])
    later = replace(site("a.ledger", ["A"]), about={"study": "later", "starts": ["base"]})
    later.account("later", PLAN, "").reserve()
    with pytest.raises(MedprivError, match="built on"):
        standing_register().put_aside("base", "Dr Lee")
    for study in ("later", "base"):
        standing_register().put_aside(study, "Dr Lee")
    assert total() == 0


def test_what_may_have_been_sent_cannot_be_set_aside():
    spend("north/site.ledger", "request", [scanned("1", "a")], sent="North")
    old = Path(shutil.copy(ROOT / "tests/fixtures/format2/site.ledger", "."))
    standing_register().read([old])
    for study in ("request", *(run.id for run in Ledger(old).runs())):
        with pytest.raises(MedprivError, match="cannot be set aside"):
            standing_register().put_aside(study, "Dr Lee")
    assert not standing_register().set_aside
