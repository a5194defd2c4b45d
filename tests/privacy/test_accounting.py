from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from medpriv import MedprivError
from medpriv.privacy.accounting import calibrate, check_target, gaussian_mu
from medpriv.privacy.events import Event
from tests.helpers import independent_epsilon


@given(st.floats(0.05, 50), st.floats(1e-9, 1e-3), st.integers(1, 5000))
def test_unsampled_plans_spend_just_under_the_target(epsilon, delta, count):
    plan = calibrate([Event(1, 1, count)], epsilon, delta)
    assert 0.99 * epsilon < independent_epsilon([asdict(e) for e in plan], delta) <= epsilon


@pytest.mark.parametrize(
    ("epsilon", "rate", "steps"), [(8, 0.25, 200), (1, 0.01, 10_000), (3, 0.5, 2)]
)
def test_sampled_plans_spend_just_under_the_target(epsilon, rate, steps):
    plan = calibrate([Event(rate, 1, steps)], epsilon, 1e-5)
    assert 0.97 * epsilon < independent_epsilon([asdict(e) for e in plan], 1e-5) <= epsilon


def test_epsilon_8_is_mu_1_666():
    assert gaussian_mu(8, 1e-5) == pytest.approx(1.666, abs=1e-3)


@pytest.mark.parametrize(
    ("epsilon", "delta"), [(0, 1e-5), (float("inf"), 1e-5), (float("nan"), 1e-5), (1, 0), (1, 0.1)]
)
def test_meaningless_targets_are_refused(epsilon, delta):
    with pytest.raises(MedprivError):
        check_target(epsilon, delta, patients=10)
