import copy
import pickle
import re
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from lightning import seed_everything
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode

from medpriv import MedprivError
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.accounting import calibrate
from medpriv.privacy.budget import FixedPlan
from medpriv.privacy.events import Event
from medpriv.privacy.mechanism import Bound, Gaussian, noisy_sum
from medpriv.privacy.randomness import Randomness

PLAN = FixedPlan(2.0, 1e-5, calibrate([Event(1, 1, 2)], 2.0, 1e-5))


@pytest.fixture
def account(tmp_path):
    return LedgerBinding(tmp_path / "site.ledger").account("run", PLAN, "test")


def noisy(account, randomness, contributions=(), asked=None):
    terms = (2, 20_000), Bound(1.5, is_shared=True), Gaussian(randomness), PLAN.events[0]
    return noisy_sum(contributions, *terms, account, asked and (0, asked))


@given(arrays(np.float32, (4, 2, 5), elements=st.floats(-100, 100, width=32)), st.booleans())
def test_the_sum_matches_clipping_one_vector_at_a_time(vectors, nonnegative):
    kept = (vectors.clip(min=0) if nonnegative else vectors).astype(float)
    expected = sum(
        np.stack([row * 2 / max(2, np.linalg.norm(row)) for row in rows]) for rows in kept
    )
    total = Bound(2, nonnegative=nonnegative).total(torch.tensor(vectors).split(3), (2, 5))
    np.testing.assert_allclose(total, expected, atol=1e-5)


@given(arrays(np.float32, (1, 1, 6), elements=st.floats(width=32)))
def test_no_vector_at_all_passes_the_radius(vector):
    assert Bound().total([torch.tensor(vector)], (1, 6)).norm() <= 1 + 1e-6


def test_a_long_even_vector_is_clipped_accurately():
    total = Bound().total([torch.full((1, 1, 5_000_000), 0.1)], (1, 5_000_000))
    assert total.norm() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("normalise", [False, True])
def test_low_precision_cannot_push_a_contribution_past_the_radius(kind, normalise):
    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            used.add(operation.overloadpacket.__name__)
            return operation(*arguments, **keywords or {})

    used, bound = set(), Bound(normalise=normalise)
    vectors = (1 + torch.rand(20, 1, 1, 3000, generator=torch.Generator().manual_seed(0))).to(kind)
    with torch.autocast("cpu", torch.bfloat16), Operations():
        lengths = [float(bound.total([alone], (1, 3000)).norm()) for alone in vectors]
    assert lengths == pytest.approx([1] * 20, abs=1e-6)
    # A CPU has no TF32. It applies only to matrix products and convolutions, so none may be used.
    assert used and not [name for name in used if re.search("mm|mv|dot|matmul|conv", name)]


@pytest.mark.parametrize("block", [1, 1000])
def test_rounding_does_not_let_one_of_many_move_the_sum_further(block):
    vectors = 1 + torch.rand(1000, 1, 4, generator=torch.Generator().manual_seed(0))
    emptied = torch.cat([torch.zeros(1, 1, 4), vectors[1:]])
    whole, without = (Bound().total(v.split(block), (1, 4)) for v in (vectors, emptied))
    assert float((whole - without).norm()) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_a_non_finite_contribution_counts_as_zero(bad):
    batch = torch.tensor([[[bad, 0.3]], [[0.1, 0.2]]])
    assert Bound(nonnegative=True).total([batch], (1, 2))[0].tolist() == pytest.approx([0.1, 0.2])


def test_the_noise_is_gaussian_with_the_charged_deviation(account):
    noise = noisy(account, Randomness(insecure_seed=1)).flatten()
    deviation = 3.0 * account.ledger.runs()[0].events[0].noise_multiplier
    assert stats.kstest(noise / deviation, "norm").pvalue > 0.01


def test_nothing_is_returned_when_the_charge_fails(account):
    account.ledger.path.unlink()
    with pytest.raises(MedprivError, match="missing"):
        noisy(account, Randomness())


def test_a_remembered_answer_is_reused_without_reading_contributions(account):
    first = noisy(account, Randomness(), asked="this")
    assert torch.equal(noisy(account, Randomness(), contributions=None, asked="this"), first)
    with pytest.raises(MedprivError, match="answered before"):
        noisy(account, Randomness(), asked="that")
    assert account.position().released == 2


def test_a_seeded_generator_makes_the_statement_not_private(account):
    noisy(account, Randomness(insecure_seed=0))
    assert account.statement(5).private is False


def test_global_seeds_do_not_reach_the_generator(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    draws = []
    for _ in range(2):
        seed_everything(0, verbose=False)
        draws.append(Randomness().normal((4,)))
    assert not torch.equal(*draws)


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
def test_the_generator_cannot_be_saved_or_copied(duplicate):
    with pytest.raises(TypeError):
        duplicate(Randomness())


def test_a_sum_and_its_norm_together_cost_what_is_charged():
    noise = Gaussian(Randomness(insecure_seed=0), norm_share=0.2)
    account = mock.Mock(**{"charge.return_value": None})
    noisy = noisy_sum([], (5000, 4), Bound(3), noise, Event(1, 2, 5000), account)
    on_sum, on_norm = noisy[:, :4].std() / 3, noisy[:, 4].std() / 3
    assert float(on_sum**-2 + on_norm**-2) == pytest.approx(2**-2, rel=0.03)
    assert float(on_norm**-2) == pytest.approx(0.2 * 2**-2, rel=0.06)
