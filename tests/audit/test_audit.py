from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from medpriv.audit.bounds import epsilon_lower_bound
from medpriv.audit.run import audit
from medpriv.dpsgd.gradients import Objective
from medpriv.features.tokens import Features
from medpriv.methods.pate import site as pate
from medpriv.privacy import randomness
from medpriv.privacy.mechanism import Bound
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.secure_sum import Share
from medpriv.rounds.method import methods
from medpriv.rounds.plan import Parties
from medpriv.study.config_file import STOCK, load_config
from tests.helpers import independent_epsilon, medpriv

BRIEF = {"model.training.steps": 12, "dpsgd.sampling_rate": 0.5, "federated.sampling_rate": 0.5}
BRIEF["federated.allocation"] = "constant"
PRIVATE = [name for name, method in methods().items() if method.is_private]
OF_ROUNDS = [name for name in PRIVATE if methods()[name].by_rounds]
SECURE = {"privacy.trust": "secure_sum"}
pytestmark = pytest.mark.usefixtures("repeatable_keys", "offline")


@pytest.fixture(autouse=True)
def no_backbone(monkeypatch):
    monkeypatch.setattr("medpriv.features.backbone._load", None)
    monkeypatch.setattr(Features, "vote", None)


def verdict(method, canaries=200, loses_site=False, **changes):
    stock = "lgg_probe" if method in ("cascade", "probe", "validation") else "lgg_pate"
    config = load_config(STOCK / f"{stock}.yaml", BRIEF | changes)
    return audit(config.model_copy(update={"method": method}), canaries, loses_site=loses_site)


def slow_but(quick, names):
    return [pytest.param(n, marks=[] if n in quick else pytest.mark.slow) for n in names]


def test_the_bound_covers_the_truth_as_often_as_it_says():
    true = independent_epsilon([{"sampling_rate": 1, "noise_multiplier": 1, "count": 1}], 1e-5)
    gaps = np.random.default_rng(0).normal(1, 2**0.5, (200, 50))
    assert 0.01 < np.mean([epsilon_lower_bound(row, 1e-5, 0.95) > true for row in gaps]) < 0.1


@pytest.mark.parametrize("trust", ["site", "aggregator"])
def test_a_probe_passes_with_a_bound_close_to_its_claim(trust):
    result = verdict("probe", None, **{"privacy.trust": trust})
    assert result.passed and result.claimed == 8 and result.bound > 0.8 * 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "changes"),
    [
        *((method, {}) for method in PRIVATE),
        ("pate", {"teachers.per_site": 2}),
        ("pate", {"teachers.per_site": 2, "codec.kind": "pca", "privacy.trust": "aggregator"}),
        ("federated", {"federated.allocation": "dynamic"}),
        ("dpsgd", {"dpsgd.sampling": "importance", "dpsgd.schedule": "geometric"}),
    ],
)
def test_sound_plans_pass_with_a_bound_that_could_have_failed(method, changes):
    result = verdict(method, **changes)
    assert result.passed and result.claimed == 8 and result.bound > 0.3 * 8


@pytest.mark.parametrize("method", slow_but(["probe"], OF_ROUNDS))
def test_a_coordinator_and_a_colluder_learn_no_more_than_is_claimed(method):
    result = verdict(method, 300, **SECURE)
    assert result.passed and result.claimed == 8 and result.bound > 0.5 * 8


@pytest.mark.parametrize("method", slow_but(["probe"], OF_ROUNDS))
def test_shares_that_forget_the_colluders_are_caught(monkeypatch, method):
    deviation = Share.deviation
    monkeypatch.setattr(Share, "deviation", lambda own, sd: deviation(replace(own, honest=4), sd))
    assert not verdict(method, 300, **SECURE, **{"privacy.colluders": 3}).passed


@pytest.mark.parametrize("method", slow_but(["federated"], ["federated", "cascade"]))
def test_a_plan_that_loses_a_site_passes_only_with_larger_shares(monkeypatch, method):
    # The attack on sampled rounds is too blunt to notice that half of the variance is missing.
    three = SECURE | {"sites": dict.fromkeys("ABC", 1), "federated.sampling_rate": 1}
    result = verdict(method, 300, loses_site=True, **three)
    assert result.passed and result.claimed == 8 and result.bound > 0.5 * 8
    monkeypatch.setattr(Parties, "shares", lambda own, remaining: own.honest)
    assert not verdict(method, 500, loses_site=True, **three).passed


@pytest.mark.parametrize(
    ("method", "trust", "share"),
    [
        *(("probe", trust, 1 / 2) for trust in ("site", "aggregator")),
        ("validation", "site", 1 / 2),
        *((method, "site", 1 / 4) for method in ("pate", "federated")),
        pytest.param("dpsgd", "site", 1 / 4, marks=pytest.mark.slow),
    ],
)
def test_too_little_noise_is_caught(monkeypatch, method, trust, share):
    normal = Randomness.normal
    monkeypatch.setattr(Randomness, "normal", lambda self, shape: share * normal(self, shape))
    assert not verdict(method, 201, **{"privacy.trust": trust}).passed


@pytest.mark.parametrize("method", slow_but(["probe"], PRIVATE))
def test_the_same_noise_on_every_run_is_caught(monkeypatch, method):
    seeded = SimpleNamespace(randbits=lambda bits: int(np.random.randint(2**31)))
    monkeypatch.setattr(randomness, "secrets", seeded)
    assert not verdict(method).passed


def test_the_callbacks_validation_passes_unless_it_forgets_its_other_metrics(monkeypatch):
    config = load_config(STOCK / "lgg_dpsgd.yaml")
    result = audit(config, 64, of_callback_validation=True)
    assert result.passed and result.claimed == 8 and result.bound > 0.5 * 8
    monkeypatch.setattr(Bound, "sensitivity", 1.0)
    words = ["--config", "lgg_dpsgd", "--callback-validation", "--canaries", 32]
    assert medpriv("audit", *words) == 1


def test_a_sensitivity_that_forgets_shared_teachers_is_caught(monkeypatch):
    monkeypatch.setattr(Bound, "sensitivity", 1.0)
    assert not verdict("pate", **{"teachers.per_site": 2, "codec.kind": "pca"}).passed


@pytest.mark.slow
def test_clipping_per_crop_is_caught(monkeypatch):
    gradients = Objective.gradients

    def per_crop(self, lot):
        crops = (replace(p, batches=[crop]) for p in lot for crop in p.batches[0].split(1))
        return gradients(self, crops)

    monkeypatch.setattr(Objective, "gradients", per_crop)
    assert not verdict("dpsgd").passed


def test_a_patient_with_several_teachers_is_caught_and_the_command_fails(
    monkeypatch, tmp_path, home
):
    monkeypatch.chdir(tmp_path)
    command = ["audit", "--config", "lgg_pate", "--canaries", 200, "--privacy.ledgers", "real"]
    assert medpriv(*command) == 0 and not [*tmp_path.iterdir(), *home.iterdir()]
    deal = pate.load_or_deal

    def overlapping(*arguments):
        hands = deal(*arguments)
        return [
            replace(h, patients=h.patients + hands[n - 1].patients) for n, h in enumerate(hands)
        ]

    monkeypatch.setattr(pate, "load_or_deal", overlapping)
    assert medpriv(*command) == 1


@pytest.mark.parametrize(
    "words",
    [
        ["lgg_probe"],
        ["lgg_probe", "--validation"],
        *(
            pytest.param([f"lgg_{method}_backbone"], marks=pytest.mark.slow)
            for method in ("pate", "dpsgd", "federated")
        ),
    ],
    ids=" ".join,
)
def test_configs_with_a_backbone_are_audited_without_it(words, tmp_path, monkeypatch, home):
    monkeypatch.chdir(tmp_path)
    assert medpriv("audit", "--config", *words, "--canaries", 20) == 0
    assert not [*tmp_path.iterdir(), *home.iterdir()]
