import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from medpriv import BudgetError
from medpriv.privacy.ledger import Ledger
from medpriv.privacy.statement import Purpose, SiteStatement, Statement
from medpriv.privacy.tables import Cap
from tests.helpers import ROOT
from tests.privacy.test_ledger import PLAN, STEP


@pytest.fixture
def spend(tmp_path):
    """Spend epsilon 2, or more, at a site. Return the most that its patients have now spent."""

    def run(site, name, patients, cap=None, epsilon=2):
        ledger = Ledger.open_or_create(tmp_path / f"{site}.ledger", cap and Cap(cap))
        account = ledger.account(name, replace(PLAN, epsilon=epsilon), "test", patients=patients)
        account.charge(STEP, secure=True)
        return max(history.spent("epsilon") for history in account.histories())

    return run


@pytest.mark.parametrize("seed", range(4))
def test_patients_who_wander_between_new_sites_are_counted_exactly(spend, seed):
    rng, spent = random.Random(seed), dict.fromkeys("ABCDEF", 0)
    for number in range(10):
        patients, epsilon = rng.sample(sorted(spent), rng.randint(1, 3)), rng.randint(2, 4)
        total = max(spent[patient] for patient in patients) + epsilon
        if total > 9:
            with pytest.raises(BudgetError, match="lifetime cap of 9"):
                spend(f"site{number}", f"run{number}", patients, 9, epsilon)
            continue
        assert spend(f"site{number}", f"run{number}", patients, 9, epsilon) == total
        spent |= {patient: spent[patient] + epsilon for patient in patients}


def test_a_patient_who_moves_within_one_study_pays_for_it_once(spend):
    assert spend("north", "study", ["A", "B"]) == spend("south", "study", ["C"]) == 2
    assert spend("north", "more", ["A", "B"]) == 4
    assert spend("south", "later", ["B", "C"]) == 6


def test_one_request_answered_from_two_ledgers_costs_twice(spend):
    assert [spend(site, "request", ["A"]) for site in ("north", "northern")] == [2, 4]


@pytest.mark.parametrize("cap", [None, 50])
@pytest.mark.parametrize("spelling", ["RENÉ 5", "rene\u0301\t5", "René\u200b\n 5"])
def test_the_first_cap_binds_under_any_site_and_spelling(spend, cap, spelling):
    spend("north", "first", ["René 5"], 3)
    with pytest.raises(BudgetError, match="north.ledger: epsilon 2 of the lifetime cap of 3"):
        spend("northern", "second", [spelling, "new"], cap)
    assert spend("northern", "second", ["new"], cap) == 2


def test_a_patient_who_joins_a_run_is_checked_and_listed(spend):
    spend("north", "first", ["A"], 3)
    spend("south", "rounds", ["B"])
    with pytest.raises(BudgetError):
        spend("south", "rounds", ["A", "B"])
    spend("south", "rounds", ["B", "C"])
    assert spend("east", "later", ["C"]) == 4


def test_a_copied_ledger_counts_once_and_both_may_go_on(spend, tmp_path):
    spend("north", "first", ["A", "B"])
    shutil.copy(tmp_path / "north.ledger", tmp_path / "south.ledger")
    assert spend("north", "study", ["A"]) == spend("south", "study", ["B"]) == 4
    assert spend("west", "last", ["B"]) == 6


def test_an_old_ledgers_runs_count_for_everybody_beside_it(spend, tmp_path):
    for name in ("north", "south"):
        old = ROOT / "tests/fixtures/format1/unfinished/private/ledgers/sitea.ledger"
        shutil.copy(old, tmp_path / f"{name}.ledger")
    assert spend("north", "first", ["A"]) == spend("renamed", "second", ["B"]) == 10
    with pytest.raises(BudgetError, match="list no patients"):
        spend("capped", "third", ["C"], 9)


def test_runs_that_race_at_different_sites_never_pass_the_cap(tmp_path):
    def charge(account):
        try:
            account.charge(STEP, secure=True)
        except BudgetError:
            return False
        return True

    ledgers = [Ledger.open_or_create(tmp_path / f"{n}.ledger", Cap(5)) for n in range(6)]
    accounts = [each.account(each.id, PLAN, "test", patients=["A"]) for each in ledgers]
    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(charge, accounts)) == 2


def test_ledgers_hold_no_id_and_share_no_hash(spend, tmp_path):
    hashes = []
    for site in ("north", "south"):
        spend(site, "run", ["Jane Doe"])
        assert b"jane" not in (tmp_path / f"{site}.ledger").read_bytes().lower()
        with Ledger(tmp_path / f"{site}.ledger").records() as records:
            hashes += records.patients("run")
    assert len(set(hashes)) == 2


def test_the_statement_takes_the_worst_of_every_history(spend, tmp_path):
    spend("north", "run", ["A"])
    (run,) = Ledger(tmp_path / "north.ledger").runs()
    costly = replace(run, budget=replace(PLAN, epsilon=7))
    loose = replace(run, budget=replace(PLAN, delta=1e-3), secure=False)
    worst = SiteStatement.of([[loose], [costly]], 5)
    assert (worst.epsilon, worst.delta, worst.private) == (7, 1e-3, False)
    trusting = SiteStatement.of([[costly], [replace(run, purpose=Purpose.AGGREGATED_VOTE)]], 5)
    assert Statement({"site": trusting}).trust == "aggregator"
    assert all(SiteStatement.from_json(each.to_json()) == each for each in (worst, trusting))
