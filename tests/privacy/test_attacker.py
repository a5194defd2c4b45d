import math
import re
from dataclasses import asdict

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.attacker import best_chances
from medpriv.privacy.budget import FixedPlan, RenyiFilter
from medpriv.privacy.events import Event, PureEvent
from medpriv.privacy.site_statement import SiteStatement
from medpriv.privacy.statement import Statement
from medpriv.report.wording import percent
from tests.helpers import ROOT

DELTA = 1e-5


def site(accounting, *events, **changes):
    listed = [asdict(Event(*event)) for event in events]
    return {"epsilon": 8, "delta": DELTA, "accounting": accounting, "events": listed} | changes


def chances(*sites):
    read = (SiteStatement.from_json({"patients": 9, "private": True} | each) for each in sites)
    return best_chances(Statement(dict(enumerate(read))))


def mu_of(epsilon):
    def delta(mu):
        shift = epsilon / mu
        return norm.cdf(mu / 2 - shift) - math.exp(epsilon) * norm.cdf(-mu / 2 - shift)

    return brentq(lambda mu: delta(mu) - DELTA, 0.01, 10)


def power(alarms, epsilon, delta=DELTA):
    """The most that a test with so many false alarms finds, by the definition of DP."""
    return np.minimum(
        delta + math.exp(epsilon) * alarms, 1 - (1 - delta - alarms) / math.e**epsilon
    )


@pytest.mark.parametrize(
    "events", [[(1, 1.905, 10)], [(0.2, 0.9, 20)], [(0.1, 2, 30), (0.3, 1, 5), (1, 4, 2)]]
)
def test_a_plans_chances_are_those_of_the_likelihood_ratio_test(events):
    rates, noises, counts = zip(*events, strict=True)
    rates, noises = np.repeat(rates, counts), np.repeat(noises, counts)
    rng, shape = np.random.default_rng(0), (40_000, len(rates))

    def right(truth, other):
        seen = truth * (rng.random(shape) < rates) + noises * rng.normal(size=shape)
        first, second = (
            np.log(1 - rates + rates * np.exp((seen * push - push**2 / 2) / noises**2)).sum(1)
            for push in (truth, other)
        )
        return (first > second).mean()

    expected = (right(1, 0) + right(0, 1)) / 2, (right(1, -1) + right(-1, 1)) / 2
    assert chances(site("pld", *events))[:2] == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(("rate", "noise"), [(0.01, 0.5), (0.4, 2), (0.9, 30)])
def test_one_sampled_step_is_bounded_from_above(rate, noise):
    exact = 0.5 + rate * (norm.cdf(np.array([0.5, 1]) / noise) - 0.5)
    excess = chances(site("pld", (rate, noise, 1)))[:2] - exact
    assert (excess > -1e-12).all() and (excess < 1e-4).all()


def test_a_plan_with_hardly_any_noise_hides_only_those_never_sampled():
    found = chances(site("pld", (0.05, 0.02, 30), epsilon=5000))
    assert found.from_plan and found[:2] == pytest.approx([1 - 0.95**30 / 2] * 2, abs=1e-4)


def test_a_gaussian_filter_counts_its_budget_and_not_its_events():
    found = chances(site("gdp_filter", (1, 100, 1)))
    assert found == pytest.approx((norm.cdf(mu_of(8) / 2), norm.cdf(mu_of(8)), False))


@pytest.mark.parametrize(("epsilon", "order"), [(1, 18), (4, 6), (8, 4)])
def test_a_renyi_filter_gives_the_worst_pair_of_coins(epsilon, order):
    coins = np.linspace(0, 1, 1001)[1:-1]
    p, q = coins[:, None], coins[None]
    moment = p**order * q ** (1 - order) + (1 - p) ** order * (1 - q) ** (1 - order)
    within = np.log(moment) / (order - 1) <= RenyiFilter(epsilon, DELTA, order).limit
    within &= within.T
    highest, lowest = np.where(within, p, 0).max(0), np.where(within, p, 1).min(0)
    searched = (1 + np.array([(highest - coins).max(), (highest - lowest).max()])) / 2
    excess = chances(site("renyi_filter", epsilon=epsilon, order=order))[:2] - searched
    assert (excess >= 0).all() and (excess < 0.002).all()


@pytest.mark.parametrize(("accounting", "delta"), [("pure", 0), ("sum", 0.01)])
def test_a_bare_budget_gives_the_best_test_that_it_allows(accounting, delta):
    alarms = np.linspace(0, 1, 100_001)
    once = power(alarms, 1, delta)
    expected = [(1 + (found - alarms).max()) / 2 for found in (once, power(once, 1, delta))]
    found = chances(site(accounting, (1, 100, 1), epsilon=1, delta=delta))
    assert found[:2] == pytest.approx(expected, abs=1e-4)


def test_a_stopped_run_counts_its_plan_and_several_runs_count_their_budgets(tmp_path):
    ledger, plan = LedgerBinding(tmp_path / "l"), FixedPlan(8, DELTA, (Event(1, 1.905, 10),))
    for steps in (1, 9):
        account = ledger.account("first", plan, "test")
        account.charge(Event(1, 1.905, steps), secure=True)
        own = account.statement(9).to_json()
        assert ("planned" in own) == (steps == 1)
        assert chances(own) == chances(site("pld", (1, 1.905, 10)))
    ledger.account("second", plan, "test").charge(Event(1, 1.905), secure=True)
    assert chances(SiteStatement.of(ledger.histories(), 9).to_json()) == chances(
        site("sum", epsilon=16, delta=2e-5)
    )


def test_each_figure_is_that_of_its_own_worst_site():
    # Sampling makes a swap cost less, next to an emptied record.
    sites = site("pld", (1, 1, 1)), site("pld", (0.5, 0.1, 1))
    assert chances(*sites) == (chances(sites[1]).emptied, chances(sites[0]).swapped, True)


@pytest.mark.parametrize(
    "claim",
    [
        site("unheard of"),
        site("pld"),
        site("pld", (0.5, 1, 10**9)),
        site("pld", (0.5, 1e-200, 1)),
        site("pld", (1, 1e-200, 1)),
        site("pld", *[(0.5, 9, 1)] * 600),
        site("pld", events=[asdict(PureEvent(1))]),
        site("renyi_filter"),
        site("renyi_filter", order="4"),
        site("renyi_filter", order=1),
        site("gdp_filter", delta=0),
    ],
)
def test_a_message_that_cannot_be_used_falls_back_on_its_epsilon(claim):
    assert chances(claim) == chances(site("sum", delta=claim["delta"]))


def test_the_manuals_tables_are_right():
    best, found = [], []
    for epsilon in (1, 2, 4, 8):
        kinds = (chances(site(kind, epsilon=epsilon)) for kind in ("gdp_filter", "sum"))
        best.append([str(epsilon), *(percent(each) for kind in kinds for each in kind[:2])])
        gaussian = norm.cdf(norm.ppf(0.001) + mu_of(epsilon) * np.array([1, 2]))
        once = power(0.001, epsilon)
        found.append([str(epsilon), *map(percent, [*gaussian, once, power(once, epsilon)])])
    rows = re.findall(r"^\| (\d.*) \|$", (ROOT / "docs/choosing.md").read_text(), re.M)
    assert [row.split(" | ") for row in rows] == best + found
