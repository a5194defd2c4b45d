"""Stored ledgers and registers give the figures that the release which wrote them gave."""

import hashlib
import json
import math
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch

from medpriv import BudgetError, MedprivError
from medpriv.privacy.ledger import Ledger
from medpriv.privacy.provenance import weight_marks
from medpriv.privacy.records import Answer
from medpriv.privacy.register import standing_register
from tests.helpers import ROOT
from tests.privacy.support import plan, scanned, site, spend

pytestmark = pytest.mark.usefixtures("in_own_folder")
FIXTURES = ROOT / "tests/fixtures"
#: Each run's purpose, epsilon, delta, noisy sums, and the hash of its last answer.
FIGURES = json.loads((FIXTURES / "record/figures.json").read_text())


@pytest.mark.parametrize("is_written_to", [False, True])
@pytest.mark.parametrize("name", FIGURES)
def test_a_stored_ledger_gives_its_stored_figures(name, is_written_to):
    ledger, found = Ledger(Path(shutil.copy(FIXTURES / name, "copy.ledger"))), []
    if is_written_to:
        with ledger.tables(write=True) as tables:
            tables.add_note({})
    with ledger.tables() as tables:
        for run in map(tables.run, tables.lists()):
            count, epsilon = sum(event.count for event in run.events), run.budget.epsilon
            values = count and tables.answer(run.id, count).values
            answer = hashlib.sha256(values).hexdigest()[:16] if values else None
            own = epsilon if epsilon < math.inf else None, run.budget.delta
            found.append([run.purpose, *own, count, answer])
        assert {"cap": [tables.cap.epsilon, tables.cap.delta], "runs": found} == FIGURES[name]


@pytest.mark.parametrize("name", ["format1/site/site.ledger", "format2/site.ledger"])
def test_an_old_sites_patients_have_still_spent_their_cap(name):
    own = site(shutil.copy(FIXTURES / name, "site.ledger"), ["phantom0000"], sent="SiteA")
    assert own.histories()[0].spent == (16, 2e-5, False)
    with pytest.raises(BudgetError):
        own.account("new", plan(0.1), "Probe")


@pytest.fixture
def stored(monkeypatch):
    shutil.copytree(FIXTURES / "record/format3", ".", dirs_exist_ok=True)
    monkeypatch.setenv("MEDPRIV_HOME", "home")


@pytest.mark.parametrize("lost", ["home/register.sqlite", "home/ledgers"])
def test_a_stored_register_and_its_ledgers_each_give_every_total(stored, lost):
    Path(lost).rename("lost")
    people = [scanned("X", "a1"), scanned("Bob"), scanned("Cy"), scanned("Dee")]
    totals = [site("a.ledger", [person]).histories()[0].spent[:2] for person in people]
    assert totals == [(9, 4e-5), (3, pytest.approx(1.1e-5)), (math.inf, 1), (0, 0)]
    assert standing_register().set_aside["unused"]["by"] == "Dr Lee"


def test_a_stored_register_knows_its_weights_and_how_far_each_run_got(stored):
    (made,) = standing_register().recognise(weight_marks([(torch.arange(20) / 7).half()]))
    assert (made.study, made.epsilon) == ("first", 4)
    own = site("site.ledger", [scanned("7", "b1")], sent="South", study="ask")
    budget = own.open().declared("request").budget
    account = own.account("request", budget, "Probe")
    assert account.stored_answer(1) == Answer("round 0", b"sums")
    assert standing_register().journal.count(account._counter) == 2
    assert spend("home/ledgers/north.ledger", "fourth", ["Ann"], budget=plan(4)) == 9


def test_a_newer_register_is_refused_with_the_remedy(stored):
    with closing(sqlite3.connect("home/register.sqlite", isolation_level=None)) as db:
        db.execute("UPDATE journal SET format = 2")
    with pytest.raises(MedprivError, match="upgrade medpriv"):
        standing_register().read()
