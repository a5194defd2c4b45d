"""Totals, caps and their filters."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import pytest

from medpriv import BudgetError
from medpriv.privacy.budget import RenyiFilter
from medpriv.privacy.events import Event
from medpriv.privacy.ledger import Ledger
from medpriv.privacy.provenance import Inherited
from medpriv.privacy.records import THROUGH_AN_AGGREGATOR, Cap
from medpriv.privacy.site_statement import SiteStatement
from tests.helpers import ROOT, independent_epsilon
from tests.privacy.support import PLAN, STEP, expose, plan, site, spend

pytestmark = pytest.mark.usefixtures("in_own_folder")


def until_refused(path, budget, cap=None, patients=("A",)):
    """Return the epsilon that each admitted run stated."""
    stated = []
    with pytest.raises(BudgetError, match="lifetime cap"):
        for number in range(40):
            stated.append(spend(path, f"{path} {number}", patients, cap, budget))
    return stated


def test_without_a_cap_runs_add_up_and_none_is_refused():
    stated = [spend(f"{n}/site.ledger", str(n), ["A"], budget=plan(100)) for n in range(3)]
    assert stated == [100, 200, 300]


def test_a_cap_of_16_takes_eleven_runs_at_epsilon_4():
    assert until_refused("a.ledger", plan(4), Cap(16, 1e-4)) == [4, 8, 12, *[16] * 8]
    event = asdict(plan(4).events[0])
    assert independent_epsilon([event] * 11, 5e-5) < 16 < independent_epsilon([event] * 12, 5e-5)
    (history,) = site("a.ledger", ["A"]).histories()
    assert history.spent == (16, 1e-4, True)


def test_sampled_runs_share_a_cap_too():
    budget = plan(4, steps=100, rate=0.1)
    count = len(until_refused("a.ledger", budget, Cap(16, 1e-4)))
    assert count > 6 and independent_epsilon([asdict(budget.events[0])] * count, 5e-5) < 16


def test_a_cap_without_a_delta_takes_the_first_runs():
    assert spend("a.ledger", "first", ["A"], Cap(8), plan(4, 1e-7)) == 4
    assert until_refused("a.ledger", plan(3)) == [7, 8]
    assert site("a.ledger", ["A"]).histories()[0].spent == (8, 1e-7, True)


def test_a_first_run_may_take_the_whole_cap_and_is_then_the_last():
    assert spend("a.ledger", "first", ["A"], Cap(8, 1e-5), plan(8)) == 8
    assert until_refused("b.ledger", plan(0.1)) == []


def test_a_cap_that_comes_after_a_first_run_only_adds_up():
    spend("free.ledger", "first", ["A"], budget=plan(4))
    assert until_refused("capped.ledger", plan(4), Cap(16, 1e-4)) == [8, 12, 16]


def test_a_run_that_is_checked_early_but_entered_late_is_not_the_first():
    late = site("capped.ledger", ["A"], Cap(16, 1e-4)).account("late", plan(4), "test")
    spend("free.ledger", "first", ["A"], budget=plan(4))
    late.reserve()
    assert until_refused("capped.ledger", plan(4)) == [12, 16]


@pytest.mark.parametrize("later", [None, Cap(16, 1e-4), Cap(99, 1e-3)])
def test_the_first_cap_and_its_filters_follow_the_patient(later):
    spend("north/a.ledger", "first", ["A"], Cap(16, 1e-4), plan(4))
    assert len(until_refused("south/b.ledger", plan(4), later)) == 10
    assert spend("south/b.ledger", "others", ["B"], later) == 2


def test_a_stored_ledger_keeps_adding_up_beside_a_new_one_with_the_same_cap():
    spend("new/a.ledger", "first", ["A"], Cap(16, 1e-4), plan(4))
    Ledger.open_or_create(site("old/a.ledger").path, Cap(16, 1e-4, "sum"))
    assert until_refused("old/a.ledger", plan(4)) == [8, 12, 16]
    assert until_refused("new/a.ledger", plan(4)) == []


@pytest.mark.parametrize("cap", [Cap(16, 1e-4), Cap(16, 1e-4, "sum")])
def test_what_is_said_to_be_left_fits_and_no_more(cap):
    for name in "ab":
        spend("a.ledger", name, ["A"], cap, plan(5))
    own = site("a.ledger", ["A"])
    room = own.histories()[0].room()
    own.account("fits", plan(room), "test")
    with pytest.raises(BudgetError, match=f"At most {room:g} is left"):
        own.account("over", plan(1.02 * room), "test")
    assert room == 6 if cap.rule == "sum" else room > 12


def test_a_renyi_budget_is_not_counted_at_a_higher_order_than_its_own():
    spend("a.ledger", "first", ["A"], Cap(12, 1e-4), plan(1))
    with pytest.raises(BudgetError):
        site("a.ledger", ["A"]).account("low", RenyiFilter(10.2, 1e-5, 2), "test")
    account = site("a.ledger", ["A"]).account("high", RenyiFilter(4, 1e-5, 6), "test")
    account.charge(Event(0.1, 2), secure=True)
    assert account.statement(1).epsilon == 5


START = Inherited(sha256="0" * 64, epsilon=3, delta=1e-5, studies=("maker",))


def test_a_start_is_paid_once_and_only_by_those_who_were_not_in_it():
    spend("theirs/a.ledger", "maker", ["A"], budget=plan(3))
    spend("a.ledger", "unrelated", ["B"], budget=plan(7))
    assert spend("a.ledger", "tuned", ["A", "B", "C"], inherited=START) == 12
    assert spend("b.ledger", "again", ["A", "C"], inherited=START) == 7
    totals = [site("a.ledger", [name]).histories()[0].spent.epsilon for name in "ABC"]
    assert totals == [7, 12, 7]


def test_a_start_counts_against_the_cap_and_then_runs_add_up():
    with pytest.raises(BudgetError):
        spend("a.ledger", "tuned", ["A"], Cap(9, 1e-4), plan(7), inherited=START)
    assert spend("a.ledger", "tuned", ["A"], Cap(9, 1e-4), inherited=START) == 5
    assert until_refused("a.ledger", PLAN) == [7, 9]


def test_exposed_patients_are_refused_everywhere_and_others_are_not():
    account = site("b.ledger", ["A"]).account("begun", PLAN, "test")
    account.charge(STEP, secure=True)
    expose("elsewhere/study.exposed.ledger", "open", ["A"])
    with pytest.raises(BudgetError, match="without noise"):
        spend("a.ledger", "later", ["A", "B"])
    with pytest.raises(BudgetError, match="without noise"):
        account.statement(1)
    assert spend("a.ledger", "later", ["B"]) == 2


def test_a_patient_who_joins_a_run_is_checked_and_one_who_leaves_still_counts():
    spend("north.ledger", "first", ["A"], Cap(2))
    spend("north.ledger", "first", ["A"])
    spend("east.ledger", "other", ["B"], budget=plan(5))
    spend("south.ledger", "rounds", ["B", "C"])
    with pytest.raises(BudgetError):
        spend("south.ledger", "rounds", ["A", "C"])
    today = site("south.ledger", ["C", "D"])
    assert today.account("rounds", PLAN, "test").listed() == (today.patients[:1], 2)
    assert spend("south.ledger", "rounds", ["C", "D"]) == 7
    assert spend("east.ledger", "later", ["D"]) == 4


def test_an_old_ledgers_runs_count_for_everybody_beside_it_and_then_follow_them():
    for name in ("north", "south"):
        old = ROOT / "tests/fixtures/format1/unfinished/private/ledgers/sitea.ledger"
        shutil.copy(old, f"{name}.ledger")
    assert spend("north.ledger", "first", ["A"]) == spend("renamed.ledger", "second", ["B"]) == 10
    assert spend("far/a.ledger", "third", ["B"]) == 12
    assert spend("far/a.ledger", "fourth", ["C"]) == 2


def test_a_run_that_lists_nobody_is_held_to_the_caps_of_its_ledgers_patients():
    spend("capped/a.ledger", "first", ["A"], Cap(delta=3e-5))
    spend("a.ledger", "second", ["A"])
    assert until_refused("a.ledger", PLAN, patients=()) == [6]


def test_threads_that_race_at_different_sites_never_pass_the_cap():
    def charge(account):
        try:
            account.charge(STEP, secure=True)
        except BudgetError:
            return False
        return True

    sites = [site(f"{n}/a.ledger", ["A"], Cap(delta=2e-5)) for n in range(6)]
    accounts = [each.account(str(each.path), PLAN, "test") for each in sites]
    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(charge, accounts)) == 2


def test_the_statement_takes_the_worst_of_every_history():
    spend("a.ledger", "costly", ["A"], budget=plan(7))
    loose = site("a.ledger", ["B"]).account("loose", replace(PLAN, delta=1e-3), "test")
    loose.charge(STEP, secure=False)
    site("a.ledger", ["C"]).account("raw", PLAN, "vote" + THROUGH_AN_AGGREGATOR).reserve()
    (account := site("a.ledger", "ABC").account("all", PLAN, "test")).charge(STEP, secure=True)
    worst = account.statement(3)
    assert (worst.epsilon, worst.delta) == (9, pytest.approx(1.01e-3))
    assert (worst.private, worst.trust) == (False, "aggregator")
    assert SiteStatement.from_json(worst.to_json()) == worst
