import math
import runpy
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from medpriv import BudgetError
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.budget import PurePlan
from medpriv.privacy.events import Event
from medpriv.privacy.ledger import Ledger
from medpriv.privacy.mechanism import Bound, noisy_sum
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.records import Cap
from medpriv.sampling.importance import keep_chances, plan_sampling
from medpriv.sampling.kmeans import WeightedRadial, draw_sample, private_kmeans
from tests.helpers import ROOT, medpriv

SAMPLERS = ["constrained", "coreset", "uniform"]
LENGTHS = np.random.default_rng(0).beta(2, 5, 500)


@given(st.floats(0.001, 1), st.floats(0.01, 20))
def test_uniform_sampling_of_a_weight_blind_mechanism_has_the_usual_bound(rate, epsilon):
    usual, noise = math.log(1 + rate * (math.exp(epsilon) - 1)), 2 / (rate * epsilon)
    assert PurePlan(1.002 * usual, 1, noise, noise, "uniform", rate).is_sound()
    assert not PurePlan(usual, 1, noise, noise, "uniform", rate).is_sound()


@pytest.mark.parametrize("sampler", SAMPLERS)
@given(st.floats(0.05, 10), st.floats(0.005, 1), st.integers(1, 9))
def test_no_possible_record_passes_the_target_and_some_come_close(sampler, epsilon, rate, rounds):
    plan = plan_sampling(epsilon, rounds, sampler, rate, 5, LENGTHS)
    lengths = np.append(np.random.default_rng(1).random(3000), [0, 1])
    chances = keep_chances(plan, lengths)
    weighted = rounds / chances * (1 / plan.count_noise + lengths / plan.sum_noise)
    assert 0.97 * epsilon < np.log1p(chances * np.expm1(weighted)).max() <= epsilon
    assert keep_chances(plan, LENGTHS).mean() < 1.02 * rate


def test_a_plan_that_a_record_at_the_bound_would_break_is_refused():
    with pytest.raises(BudgetError):
        PurePlan(1, 1, 2, 1.9, "constrained").verify()


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_weighted_sums_are_unbiased(sampler):
    points = np.column_stack([LENGTHS, 0 * LENGTHS])
    plan, randomness = plan_sampling(1, 2, sampler, 0.2, 2, LENGTHS), Randomness(insecure_seed=0)
    totals = []
    for _ in range(300):
        kept, weights = map(torch.from_numpy, draw_sample(points, plan, randomness))
        noise = WeightedRadial(randomness, torch.zeros(len(kept), dtype=torch.long), weights)
        totals.append(float(noise.add(kept, (1, 2), Bound(), 0)[0, 0]))
    assert abs(np.mean(totals) - LENGTHS.sum()) < 3 * stats.sem(totals)


def test_the_noise_has_a_gamma_radius_and_only_planned_sums_pass(tmp_path):
    plan = plan_sampling(1, 1, "uniform", 1, 6, LENGTHS)
    account = LedgerBinding(tmp_path / "ledger").account("run", plan, "test")
    noise = WeightedRadial(
        Randomness(insecure_seed=0), *(torch.zeros(0, dtype=t) for t in (int, float))
    )

    def draw(size, event):
        return noisy_sum(torch.zeros(0, size), (3000, size), Bound(), noise, event, account)

    with pytest.raises(BudgetError):
        draw(1, Event(1, plan.count_noise))
    counts, sums = map(draw, (1, 6), plan.pair)
    assert stats.kstest(counts[:, 0], stats.laplace(scale=plan.count_noise).cdf).pvalue > 0.01
    assert stats.kstest(sums.norm(dim=1), stats.gamma(6, scale=plan.sum_noise).cdf).pvalue > 0.01
    assert sums.mean(0).abs().max() < 0.2 * plan.sum_noise
    with pytest.raises(BudgetError):
        draw(1, plan.pair[0])


@pytest.mark.usefixtures("repeatable_keys")
def test_kmeans_finds_clusters_and_is_charged_as_its_own_kind(tmp_path):
    true = np.array([[3.0, 0], [-3, 1]])
    records = np.repeat(true, 4000, 0) + np.random.default_rng(0).normal(size=(8000, 2)) / 3
    records[:3] = [[np.nan, 0], [1e300, 1e300], [1e9, 0]]
    ledger = Ledger.open_or_create(tmp_path / "ledger", Cap(epsilon=3))
    options = {"epsilon": 2, "bound": 5, "ledger": ledger.path, "sampling_rate": 0.3}
    found = private_kmeans(records, [[1, 1], [-1, 0]], **options)
    assert found.centres == pytest.approx(true, abs=0.3)
    own = found.statement["sites"]["local"]
    assert (own["epsilon"], own["delta"], own["accounting"]) == (2, 0, "pure")
    assert [event["kind"] for event in own["events"]] == ["weighted_l2_laplace"] * 6
    assert medpriv("ledger", ledger.path) == 0
    with pytest.raises(BudgetError):
        private_kmeans(records, true, **options)


def test_the_example_runs(cohort, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", str(cohort), str(tmp_path / "ledger")])
    runpy.run_path(str(ROOT / "examples/lesion_prototypes.py"))
    assert [run.budget.epsilon for run in Ledger(tmp_path / "ledger").runs()] == [4]
    assert len(capsys.readouterr().out.splitlines()) == 3
