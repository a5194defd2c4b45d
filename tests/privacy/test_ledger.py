from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import pytest

from medpriv import BudgetError, MedprivError
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.accounting import calibrate, plan_epsilon
from medpriv.privacy.budget import FixedPlan
from medpriv.privacy.events import Event
from medpriv.privacy.ledger import Ledger
from medpriv.privacy.statement import SiteStatement
from medpriv.privacy.tables import Cap

PLAN = FixedPlan(2.0, 1e-5, calibrate([Event(1, 1, 3)], 2.0, 1e-5))
STEP = replace(PLAN.events[0], count=1)


@pytest.fixture
def ledger(tmp_path):
    return Ledger.open_or_create(tmp_path / "a #1?.ledger", Cap(epsilon=5))


def test_a_reopened_ledger_goes_on_from_its_count_and_stops_at_the_plan(ledger):
    for expected in range(3):
        account = Ledger(ledger.path).account("run", PLAN, "test")
        assert account.position().released == expected
        account.charge(STEP, secure=True)
    with pytest.raises(BudgetError):
        account.charge(STEP, secure=True)
    assert ledger.runs()[0].events == PLAN.events


@pytest.mark.parametrize("change", [{"noise_multiplier": 1}, {"sampling_rate": 0.5}, {"count": 4}])
def test_only_planned_sums_are_admitted(ledger, change):
    with pytest.raises(BudgetError):
        ledger.account("run", PLAN, "test").charge(replace(STEP, **change), secure=True)
    assert ledger.runs() == []


def test_a_plan_that_understates_its_epsilon_is_refused(ledger):
    with pytest.raises(BudgetError, match="too little"):
        ledger.account("run", replace(PLAN, epsilon=1.9), "test")


def test_a_run_cannot_change_its_budget(ledger):
    ledger.account("run", PLAN, "test").charge(STEP, secure=True)
    with pytest.raises(BudgetError, match="another budget"):
        ledger.account("run", replace(PLAN, epsilon=3), "test")


def with_noise(plan, factor):
    (event,) = plan.events
    return replace(plan, events=(replace(event, noise_multiplier=event.noise_multiplier * factor),))


@pytest.mark.parametrize("factor", [1 - 1e-9, 1 + 1e-9])
def test_a_run_goes_on_where_calibration_ends_in_other_digits(ledger, factor):
    ledger.account("run", PLAN, "test").charge(STEP, secure=True)
    plan = with_noise(PLAN, factor)
    ledger.account("run", plan, "test").charge(plan.after(1), secure=True)
    (run,) = ledger.runs()
    assert run.budget == PLAN and [event.count for event in run.events] == [1, 2]


def test_other_digits_are_refused_past_round_off_or_without_room_in_epsilon(ledger):
    tight = replace(PLAN, epsilon=plan_epsilon(PLAN.events, PLAN.delta))
    for run, plan, factor in (("far", PLAN, 1 - 1e-4), ("tight", tight, 1 + 1e-9)):
        ledger.account(run, plan, "test").charge(STEP, secure=True)
        with pytest.raises(BudgetError, match="another budget"):
            ledger.account(run, with_noise(plan, factor), "test")


def test_racing_runs_add_up_and_never_pass_the_cap(ledger):
    def spend(account):
        try:
            account.charge(STEP, secure=True)
        except BudgetError:
            return False
        return True

    accounts = [Ledger(ledger.path).account(f"run{n}", PLAN, "test") for n in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(spend, accounts)) == 2
    statement = SiteStatement.of([ledger.runs()], patients=10).to_json()
    assert (statement["epsilon"], statement["delta"], statement["accounting"]) == (4, 2e-5, "sum")


def test_racing_processes_never_pass_the_cap(tmp_path):
    ledger = Ledger.open_or_create(tmp_path / "ledger", Cap(epsilon=60))
    with (
        ProcessPoolExecutor(2, get_context("spawn")) as pool,
        get_context("spawn").Manager() as shared,
    ):
        together = [shared.Barrier(2)] * 2
        counts = list(pool.map(charge_until_refused, [ledger.path] * 2, "ab", together))
    assert sum(counts) == len(ledger.runs()) == 30


def charge_until_refused(path, name, together):
    together.wait()
    for count in range(99):
        try:
            Ledger(path).account(f"{name}{count}", PLAN, "test").charge(STEP, secure=True)
        except BudgetError:
            return count


def test_the_cap_cannot_be_raised(ledger):
    with pytest.raises(MedprivError, match="fixed"):
        Ledger.open_or_create(ledger.path, Cap(epsilon=50))
    assert Ledger.open_or_create(ledger.path).cap == Cap(epsilon=5)


def test_a_second_answer_costs_nothing_and_returns_the_first(ledger):
    account = ledger.account("run", PLAN, "test")
    assert account.charge(STEP, secure=True, answer=b"first") == b"first"
    assert account.charge(STEP, secure=True, answer=b"second") == b"first"
    assert account.position().released == 1


@pytest.mark.parametrize("kept", [0, 0.1, 0.5, 0.9, 0.999])
def test_a_torn_ledger_is_refused_rather_than_read_as_smaller(ledger, kept):
    ledger.account("run", PLAN, "test").charge(STEP, secure=True)
    content = ledger.path.read_bytes()
    ledger.path.write_bytes(content[: int(kept * len(content))])
    with pytest.raises(MedprivError, match="cannot be used"):
        Ledger.open_or_create(ledger.path)


def test_a_binding_refuses_a_lost_or_replaced_ledger_and_another_cap(tmp_path):
    new = LedgerBinding(tmp_path / "a.ledger", Cap(5))
    bound = replace(new, known_id=new.open().id)
    assert bound.open().cap == Cap(5)
    with pytest.raises(MedprivError, match="fixed"):
        replace(bound, cap=Cap(9)).open()
    new.path.unlink()
    with pytest.raises(MedprivError, match="missing"):
        bound.check_room("run", PLAN)
    new.open()
    with pytest.raises(MedprivError, match="began with"):
        bound.open()


def test_checking_for_room_creates_nothing_and_follows_the_patients(tmp_path):
    north = LedgerBinding(tmp_path / "north.ledger", Cap(5), patients=["A"])
    south = LedgerBinding(tmp_path / "south.ledger", patients=["A"])
    assert "no earlier spending" in north.check_room("run", PLAN)[0]
    with pytest.raises(MedprivError, match="above its lifetime cap"):
        north.check_room("run", replace(PLAN, epsilon=6))
    assert not list(tmp_path.iterdir())
    north.account("run", PLAN, "test").charge(STEP, secure=True)
    assert "epsilon 2 spent so far" in north.check_room("next", PLAN)[0]
    state, other = south.check_room("next", PLAN)
    assert "up to epsilon 2" in state and "north.ledger" in other
    with pytest.raises(BudgetError, match="lifetime cap of 5"):
        south.check_room("next", replace(PLAN, epsilon=4))
    assert not south.path.exists()
    assert south.account("next", PLAN, "test").statement(1).epsilon == 2
