from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import pytest

from medpriv import BudgetError, MedprivError
from medpriv.privacy.accounting import plan_epsilon
from medpriv.privacy.ledger import Ledger
from medpriv.privacy.records import Answer, Cap
from medpriv.privacy.register import Register
from tests.privacy.support import PLAN, STEP, plan, site, spend


@pytest.fixture
def ledger(tmp_path):
    return Ledger.open_or_create(tmp_path / "a #1?.ledger", Cap(epsilon=5))


def test_a_reopened_ledger_goes_on_from_its_count_and_stops_at_the_plan(ledger):
    for expected in range(3):
        account = site(ledger.path).account("run", PLAN, "test")
        assert account.position().released == expected
        account.charge(STEP, secure=True)
    with pytest.raises(BudgetError):
        account.charge(STEP, secure=True)
    assert ledger.runs()[0].events == PLAN.events


@pytest.mark.parametrize("change", [{"noise_multiplier": 1}, {"sampling_rate": 0.5}, {"count": 4}])
def test_only_planned_sums_are_admitted(ledger, change):
    with pytest.raises(BudgetError):
        site(ledger.path).account("run", PLAN, "test").charge(replace(STEP, **change), secure=True)
    assert ledger.runs() == []


def test_a_plan_that_understates_its_epsilon_is_refused(ledger):
    with pytest.raises(BudgetError, match="too little"):
        site(ledger.path).account("run", replace(PLAN, epsilon=1.9), "test")


def test_a_run_cannot_change_its_budget(ledger):
    site(ledger.path).account("run", PLAN, "test").charge(STEP, secure=True)
    with pytest.raises(BudgetError, match="another budget"):
        site(ledger.path).account("run", replace(PLAN, epsilon=3), "test")


def with_noise(plan, factor):
    (event,) = plan.events
    return replace(plan, events=(replace(event, noise_multiplier=event.noise_multiplier * factor),))


@pytest.mark.parametrize("factor", [1 - 1e-9, 1 + 1e-9])
def test_a_run_goes_on_where_calibration_ends_in_other_digits(ledger, factor):
    site(ledger.path).account("run", PLAN, "test").charge(STEP, secure=True)
    plan = with_noise(PLAN, factor)
    site(ledger.path).account("run", plan, "test").charge(plan.after(1), secure=True)
    (run,) = ledger.runs()
    assert run.budget == PLAN and [event.count for event in run.events] == [1, 2]


def test_other_digits_are_refused_past_round_off_or_without_room_in_epsilon(ledger):
    tight = replace(PLAN, epsilon=plan_epsilon(PLAN.events, PLAN.delta))
    for run, budget, factor in (("far", PLAN, 1 - 1e-4), ("tight", tight, 1 + 1e-9)):
        site(ledger.path).account(run, budget, "test").charge(STEP, secure=True)
        with pytest.raises(BudgetError, match="another budget"):
            site(ledger.path).account(run, with_noise(budget, factor), "test")


@pytest.mark.parametrize("places", [("a/site", "b/site"), ("a/north", "a/south")])
def test_racing_processes_never_pass_the_cap(tmp_path, places):
    """They share a home, or else a folder of ledgers."""
    paths = [tmp_path / f"{place}.ledger" for place in places]
    homes = [tmp_path / f"home of {path.stem}" for path in paths]
    with (
        ProcessPoolExecutor(2, get_context("spawn")) as pool,
        get_context("spawn").Manager() as shared,
    ):
        together = [shared.Barrier(2)] * 2
        counts = list(pool.map(charge_until_refused, paths, homes, "ab", together))
    assert sum(counts) == sum(len(Ledger(path).runs()) for path in paths if path.exists()) == 30


def charge_until_refused(path, home, name, together):
    together.wait()
    for count in range(99):
        try:
            spend(path, f"{name}{count}", ["A"], Cap(delta=3e-4), register=Register(home))
        except BudgetError:
            return count


def test_the_cap_cannot_be_raised(ledger):
    with pytest.raises(MedprivError, match="fixed"):
        Ledger.open_or_create(ledger.path, Cap(epsilon=50))
    assert Ledger.open_or_create(ledger.path).cap == Cap(epsilon=5)


def test_rounds_are_answered_in_order_and_a_repeat_returns_the_first_at_no_cost(ledger):
    def answer(values, after):
        account = site(ledger.path).account("run", PLAN, "test")
        return account.charge(STEP, secure=True, answer=Answer("asked", values), after=after).values

    with pytest.raises(MedprivError, match="before the earlier"):
        answer(b"early", 1)
    assert ledger.runs() == []
    rounds = [(b"a", 0), (b"b", 0), (b"c", 1), (b"d", 0), (b"e", 1)]
    assert [answer(*each) for each in rounds] == [b"a", b"a", b"c", b"a", b"c"]
    assert ledger.position("run").released == 2


def test_of_large_answers_only_the_latest_is_kept(ledger):
    account = site(ledger.path).account("run", PLAN, "test")
    for done, values in enumerate([b"small", b"a" * 50_000, b"b" * 50_000]):
        account.charge(STEP, secure=True, answer=Answer(str(done), values), after=done)
    kept = [("0", b"small"), ("1", None), ("2", b"b" * 50_000), None]
    assert [account.stored_answer(released) for released in (1, 2, 3, 4)] == kept
    assert account.charge(STEP, secure=True, answer=Answer("1", b"new"), after=1) == ("1", None)


def test_a_charge_reads_no_other_run(ledger, monkeypatch):
    spend(ledger.path, "earlier", ["A"])
    (account := site(ledger.path, ["B"]).account("run", PLAN, "test")).reserve()
    with monkeypatch.context() as patch:
        patch.setattr("medpriv.privacy.tables.Tables._everything", None)
        account.charge(STEP, secure=True)
        assert account.position().released == 1


@pytest.mark.parametrize("kept", [0, 0.1, 0.5, 0.9, 0.999])
def test_a_torn_ledger_is_refused_rather_than_read_as_smaller(ledger, kept):
    site(ledger.path).account("run", PLAN, "test").charge(STEP, secure=True)
    content = ledger.path.read_bytes()
    ledger.path.write_bytes(content[: int(kept * len(content))])
    with pytest.raises(MedprivError, match="cannot be used"):
        Ledger.open_or_create(ledger.path)


def test_a_binding_refuses_a_lost_or_replaced_ledger_and_another_cap(tmp_path):
    new = site(tmp_path / "a.ledger", cap=Cap(5))
    bound = replace(new, known_id=new.open().id)
    assert bound.open().cap == Cap(5)
    with pytest.raises(MedprivError, match="fixed"):
        replace(bound, cap=Cap(9)).open()
    new.path.unlink()
    with pytest.raises(MedprivError, match="missing"):
        bound.account("run", PLAN, "test")
    new.open()
    with pytest.raises(MedprivError, match="began with"):
        bound.open()


def test_checking_a_run_creates_nothing(tmp_path, home):
    north = site(tmp_path / "north.ledger", ["A"], Cap(5))
    assert [each.spent.epsilon for each in north.account("run", PLAN, "test").histories] == [2]
    with pytest.raises(BudgetError):
        north.account("run", plan(6), "test")
    assert not [*tmp_path.iterdir(), *home.iterdir()]
