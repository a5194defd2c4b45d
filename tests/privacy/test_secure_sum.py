import math
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy import stats

from medpriv import MedprivError
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.budget import FixedPlan, SharedPlan
from medpriv.privacy.events import Event
from medpriv.privacy.mechanism import Bound, MaskedShare
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.secure_sum import STEPS_IN_RADIUS, Share, open_sum
from tests.helpers import independent_epsilon

SITES, SIZE, EVENT = "ABCD", 20_000, Event(1.0, 2.0)
PLAN = FixedPlan(2.0, 1e-5, (EVENT,))


def share(site, label="request"):
    secrets = {other: "".join(sorted(site + other)).encode() for other in SITES if other != site}
    return Share(site, 3, secrets, label)


def answer(share, votes=(), radius=1.0):
    noise = MaskedShare(Randomness(insecure_seed=ord(share.site)), share)
    return noise.add(votes, (1, SIZE), Bound(radius), EVENT.noise_multiplier * radius)


def test_the_opened_sum_is_exactly_the_sum_of_the_sites_noisy_values():
    votes = {s: [torch.randn(3, 1, SIZE, generator=torch.manual_seed(ord(s)))] for s in SITES}
    plain = [answer(replace(share(site), secrets={}), votes[site]) for site in SITES]
    opened = open_sum(answer(share(site), votes[site]) for site in SITES)
    assert torch.equal(opened, torch.stack(plain).sum(0).double() / STEPS_IN_RADIUS)


@pytest.mark.parametrize("radius", [1e-6, 1, 1e6])
def test_the_honest_sites_add_the_stated_noise(radius):
    noise = open_sum((answer(share(site), radius=radius) for site in SITES), radius) / radius
    assert noise.std() == pytest.approx(2 * math.sqrt(4 / 3), rel=0.02)
    colluders = open_sum([answer(replace(share("D"), secrets={}), radius=radius)])
    assert stats.kstest((noise - colluders)[0], stats.norm(0, 2).cdf).pvalue > 0.01


def test_rounding_never_lengthens_a_contribution():
    vote, alone = (
        torch.rand(1, 1, SIZE, generator=torch.manual_seed(0)),
        replace(share("A"), secrets={}),
    )
    moved = (answer(alone, [1000 * vote]) - answer(alone)).double().norm() / STEPS_IN_RADIUS
    assert 0.9999 < moved <= 1 + 1e-6
    tiny = torch.full((1, 1, SIZE), -0.9 / STEPS_IN_RADIUS)
    assert torch.equal(answer(alone, [tiny, tiny * torch.nan]), answer(alone))


def test_fewer_answers_than_all_are_uniform():
    answers = {site: answer(share(site)).numpy().view(np.uint64)[0] for site in SITES}
    for group in (group for count in (1, 2, 3) for group in combinations(SITES, count)):
        total = np.add.reduce([answers[site] for site in group])
        by_byte = [
            np.bincount(column, minlength=256) for column in total.view(np.uint8).reshape(-1, 8).T
        ]
        assert stats.chisquare(by_byte, axis=1).pvalue.min() > 1e-4


def test_another_label_gives_another_stream():
    zeros = torch.zeros(SIZE, dtype=torch.int64)
    assert (share("A").masked(zeros) != share("A", "other").masked(zeros)).all()


@pytest.mark.parametrize("noise", [1e-4, 1e7])
def test_noise_that_the_grid_cannot_hold_is_refused(noise):
    with pytest.raises(MedprivError, match="secure sum"):
        share("A").deviation(noise)


def test_the_ledger_keeps_what_is_left_if_more_collude(tmp_path):
    plan = SharedPlan.of(PLAN, 5, 1)
    (binding := LedgerBinding(tmp_path / "ledger")).account("run", plan, "").reserve()
    assert binding.open().runs()[0].budget == plan
    for honest, stated in (
        (3, plan.epsilon_if_one_more_colludes),
        (1, plan.epsilon_if_all_others_collude),
    ):
        event = {"sampling_rate": 1, "noise_multiplier": 2 * math.sqrt(honest / 4), "count": 1}
        assert 0 <= stated - independent_epsilon([event], 1e-5) < 0.011
