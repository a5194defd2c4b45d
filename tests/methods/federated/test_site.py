import numpy as np
import pytest
import torch

from medpriv import MedprivError
from medpriv.dpsgd.gradients import Objective
from medpriv.features.settings import FeatureSpec
from medpriv.methods.federated.request import FederatedRequest
from medpriv.methods.federated.settings import RoundSettings
from medpriv.models.network import count_weights
from tests.fixtures.write_released import seeded_noise
from tests.helpers import TINY_NETWORK
from tests.rounds.support import TERMS, Hospital, charged


def plan(compress=False, **more):
    own = {"network": TINY_NETWORK, "training": {"steps": 3, "batch_size": 2}}
    return FederatedRequest(**TERMS | own | more, rounds={"sampling_rate": 1, "compress": compress})


def update(hospital, request, number=1):
    size = count_weights(request.network, request.task)
    weights = 0.1 * torch.randn(size, generator=torch.Generator().manual_seed(0))
    with seeded_noise():
        return hospital.sums("federated", request, number=number, weights=weights)


@pytest.fixture
def hospital(cohort, tmp_path):
    return Hospital.of(tmp_path / "whole", cohort)


def test_one_patient_moves_an_update_by_the_clip_norm_under_the_ledgers_noise(hospital, tmp_path):
    without = hospital.with_patients(tmp_path / "without", phantom0005=[])
    assert (update(hospital, plan()) - update(without, plan())).norm() == pytest.approx(1, abs=1e-3)
    nobody = hospital.with_patients(tmp_path / "none", **dict.fromkeys(hospital.data.patients, ()))
    noise = float(update(nobody, plan()).std())
    assert noise == pytest.approx(nobody.runs[0].events[0].noise_multiplier, rel=0.1)


def test_a_gradient_for_each_crop_is_never_sent(hospital, monkeypatch):
    gradients = Objective.gradients
    monkeypatch.setattr(Objective, "gradients", lambda self, lot: gradients(self, [*lot] * 2))
    with pytest.raises(MedprivError, match="more contributions"):
        update(hospital, plan())
    assert not hospital.runs


def test_compression_only_rounds_the_noisy_update(hospital):
    exact, rounded = update(hospital, plan()), update(hospital, plan(compress=True))
    assert 0 < (exact - rounded).abs().max() <= exact.abs().max() / 253


def test_a_seeded_site_says_that_it_is_not_private(hospital, monkeypatch):
    monkeypatch.setattr("medpriv.privacy.mechanism.Gaussian.secure", False)
    update(hospital, plan())
    assert not hospital.runs[0].secure and charged(hospital.runs) == [1]


def test_a_backbone_that_is_not_allowed_or_raw_gradients_are_refused_at_once(hospital):
    hashes = {"backbone_sha256": "0" * 64, "whitening_sha256": ""}
    features = FeatureSpec(**hashes, channels=[0], slice_mm=5, components=64)
    head = {"kind": "head", "patch": (8, 8), "channels": (64, 64)}
    with pytest.raises(MedprivError, match="policy.backbones"):
        update(hospital, plan(network=head, features=features))
    with pytest.raises(MedprivError, match="aggregator"):
        update(hospital, plan(trust="aggregator"))
    assert not hospital.runs


def test_dynamic_noise_follows_the_fourth_root_up_to_its_cap():
    levels = RoundSettings(sampling_rate=1, contraction=0.8, max_noise_ratio=5).noise(50)
    assert levels == pytest.approx(np.minimum(5, 0.8 ** (np.arange(-49, 1) / 4)), rel=0.01)
    assert RoundSettings(allocation="constant").noise(50) == (1,) * 50
