import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from opacus.accountants.analysis import rdp
from torch.utils.data import DataLoader

from medpriv import MedprivError
from medpriv.dpsgd.schedules import make_schedule
from medpriv.dpsgd.settings import Plan, Settings
from medpriv.privacy.budget import RenyiFilter
from medpriv.privacy.events import Event
from medpriv.privacy.records import Position
from tests.dpsgd.support import Module, loader, privacy, records, releases, trainer
from tests.helpers import independent_epsilon


def renyi_epsilon(events, order, delta):
    spent = sum(
        rdp.compute_rdp(
            q=e["sampling_rate"],
            noise_multiplier=e["noise_multiplier"],
            steps=e["count"],
            orders=[order],
        )[0]
        for e in events
    )
    return rdp.get_privacy_spent(orders=[order], rdp=[spent], delta=delta)[0]


@given(st.floats(1e-3, 1), st.floats(0.5, 30), st.integers(3, 64))
def test_the_renyi_cost_matches_opacus(rate, multiplier, order):
    budget = RenyiFilter(8, 1e-5, order)
    expected = rdp.compute_rdp(q=rate, noise_multiplier=multiplier, steps=3, orders=[order])[0]
    assert budget.share(Event(rate, multiplier, 3)) * budget.limit == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize(
    "schedule", ["constant", pytest.param("geometric", marks=pytest.mark.slow)]
)
def test_fixed_schedules_are_accounted_tightly(schedule):
    trainer(callback := privacy(schedule=schedule), max_steps=30).fit(Module(), loader())
    site = callback.statement()["sites"]["local"]
    assert (site["accounting"], site["patients"], releases(callback)) == ("pld", 12, 30)
    assert site["epsilon"] / 1.03 < independent_epsilon(site["events"], 1e-5) <= site["epsilon"]
    decay = site["events"][-1]["noise_multiplier"] / site["events"][0]["noise_multiplier"]
    assert decay == pytest.approx(0.5 if schedule == "geometric" else 1)


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize(("rate", "accounting"), [(0.25, "renyi_filter"), (1, "gdp_filter")])
def test_pur_spends_its_budget_under_a_filter(rate, accounting):
    callback = privacy(schedule="pur", sampling_rate=rate, epsilon=3)
    trainer(callback, max_steps=30).fit(Module(learning_rate=0.1), loader())
    site = callback.statement()["sites"]["local"]
    assert (site["accounting"], site["epsilon"], releases(callback)) == (accounting, 3, 30)
    if rate == 1:
        assert 2.98 < independent_epsilon(site["events"], 1e-5) <= 3
    else:
        assert 2.98 < renyi_epsilon(site["events"], site["order"], 1e-5) <= 3


def noise_levels(norm_at, epsilon=8, rate=0.1, steps=60):
    schedule = make_schedule(Plan(Settings(epsilon=epsilon, delta=1e-5), rate, steps, 10_000))
    position, levels = Position(), []
    while (level := schedule.multiplier(position, 10)) is not None:
        event = Event(rate, level)
        assert schedule.budget.admits(event, *position)
        schedule.observe(position.released, norm_at(position.released / steps), level)
        position = Position(position.released + 1, position.used + schedule.budget.share(event))
        levels.append(level)
    assert (position.released, position.used) == (steps, pytest.approx(1, abs=1e-2))
    return levels


@pytest.mark.parametrize("decay", [0.5, 1.0, 1.3])
def test_pur_noise_follows_the_gradient_norm(decay):
    levels = noise_levels(lambda time: 800 * decay**time)
    assert levels[-1] / levels[30] == pytest.approx(decay**0.5, rel=0.05)


@given(st.floats(0.05, 60), st.floats(1e-4, 1), st.integers(1, 30), st.integers(0, 99))
def test_pur_keeps_its_budget_whatever_norms_it_is_shown(epsilon, rate, steps, seed):
    rng = np.random.default_rng(seed)
    assert min(noise_levels(lambda _: rng.standard_cauchy() * 1e3, epsilon, rate, steps)) > 0


@pytest.mark.slow
def test_the_literal_rule_sets_noise_and_step_size_and_stops_at_the_budget():
    items = [item | {"label": item["image"].sum(0, True) / 4} for item in records(60)]
    module = Module()
    callback = privacy(60, seed=0, schedule="pur_literal", smoothness=4, sampling_rate=1)
    (fit := trainer(callback, max_steps=500)).fit(module, DataLoader(items))
    events = callback.statement()["sites"]["local"]["events"]
    assert fit.optimizers[0].param_groups[0]["lr"] == 1 / 8
    assert events[0]["noise_multiplier"] == pytest.approx(60 / math.sqrt(4) * math.sqrt(0.9))
    assert events[-1]["noise_multiplier"] < events[0]["noise_multiplier"] / 4
    assert fit.global_step == releases(callback) < 500
    assert independent_epsilon(events, 1e-5) <= 8
    assert torch.allclose(module.network.weight, torch.tensor(0.25), atol=0.2)


def test_the_literal_rule_refuses_a_network_that_it_cannot_afford():
    callback = privacy(schedule="pur_literal", smoothness=1, sampling_rate=1)
    with pytest.raises(MedprivError, match="first step"):
        trainer(callback).fit(Module(torch.nn.Linear(3, 5000)), loader())
