from dataclasses import replace

import numpy as np
import pytest
import torch

from medpriv import BudgetError
from medpriv.dpsgd.settings import RoundSettings
from medpriv.models.network import count_weights
from medpriv.privacy.randomness import Randomness
from medpriv.protocol.federated import PLAN, ROUND, RoundRequest, Update
from medpriv.protocol.wire import checksum, pack, unpack
from medpriv.site.config import Policy
from medpriv.site.site import Site
from tests.site.support import training_plan

EXACT, ROUNDED = training_plan(compress=False), training_plan()


@pytest.fixture
def seeded_site(make_site):
    """Make sites that all draw the same noise."""

    def make(folder, emptied=()):
        premises = make_site(folder)
        patients = premises.patients | {patient: [] for patient in emptied}
        premises = replace(premises, patients=patients, randomness=Randomness(insecure_seed=1))
        return Site(Policy(), lambda _: premises)

    return make


def update(site, plan, number=1):
    size = count_weights(plan.network, plan.task)
    weights = 0.1 * torch.randn(size, generator=torch.Generator().manual_seed(0))
    request = pack(ROUND, RoundRequest(plan=plan, number=number), {"weights": weights})
    return Update.read(unpack(site.respond(request)), checksum(request), size).gradient


def test_one_patient_moves_an_update_by_the_clip_norm_under_the_ledgers_noise(
    seeded_site, make_site
):
    whole = update(seeded_site("whole"), EXACT)
    without = update(seeded_site("without", ["phantom0005"]), EXACT)
    assert 3 * float((whole - without).norm()) == pytest.approx(1, abs=1e-3)
    nobody = make_site("nobody")
    noise = 3 * float(update(seeded_site("nobody", nobody.patients), EXACT).std())
    (run,) = nobody.ledger.open().runs()
    assert noise == pytest.approx(run.events[0].noise_multiplier, rel=0.1)


def test_compression_only_rounds_the_noisy_update(seeded_site):
    exact, rounded = update(seeded_site("exact"), EXACT), update(seeded_site("rounded"), ROUNDED)
    assert 0 < (exact - rounded).abs().max() <= exact.abs().max() / 253


def test_a_repeated_round_is_free_and_an_extra_one_is_refused(seeded_site):
    site = seeded_site("site")
    assert not unpack(site.respond(pack(PLAN, ROUNDED))).body["statement"]["private"]
    first, site = update(site, ROUNDED), seeded_site("site")  # The site is restarted.
    assert torch.equal(first, update(site, ROUNDED))
    update(site, ROUNDED, 2), update(site, ROUNDED, 3)
    with pytest.raises(BudgetError):
        update(site, ROUNDED, 4)


def test_dynamic_noise_follows_the_fourth_root_up_to_its_cap():
    shape = RoundSettings(sampling_rate=1, contraction=0.8, max_noise_ratio=5).noise_shape(50)
    levels = [event.noise_multiplier for event in shape for _ in range(event.count)]
    assert levels == pytest.approx(np.minimum(5, 0.8 ** (np.arange(-49, 1) / 4)), rel=0.01)
    assert len(RoundSettings(allocation="constant").noise_shape(50)) == 1
