import pytest

from medpriv.audit.run import audit
from medpriv.privacy.randomness import Randomness
from medpriv.site.probe import Prober
from medpriv.study.config_file import STOCK, load_config
from tests.helpers import medpriv

TRUSTS = ["site", "aggregator"]
pytestmark = pytest.mark.usefixtures("repeatable_keys", "offline")


@pytest.fixture(autouse=True)
def no_backbone(monkeypatch):
    monkeypatch.setattr("medpriv.features.backbone._load", None)


def verdict(trust, canaries=None):
    return audit(load_config(STOCK / "lgg_probe.yaml", {"privacy.trust": trust}), canaries)


@pytest.mark.parametrize("trust", ["site", pytest.param("aggregator", marks=pytest.mark.slow)])
def test_a_probe_passes_with_a_bound_close_to_its_claim(trust):
    result = verdict(trust)
    assert result.passed and result.claimed == 8 and result.bound > 0.8 * 8


@pytest.mark.parametrize("trust", TRUSTS)
def test_half_the_noise_is_caught(monkeypatch, trust):
    normal = Randomness.normal
    monkeypatch.setattr(Randomness, "normal", lambda self, shape: normal(self, shape) / 2)
    assert not verdict(trust, 201).passed


@pytest.mark.slow
def test_a_vote_for_each_class_is_caught(monkeypatch):
    votes = Prober.votes

    def by_class(self, features):
        for vote in votes(self, features):
            for part in (vote.triu(vote.numel() // 2), vote.tril(vote.numel() // 2 - 1)):
                yield 10 * part

    monkeypatch.setattr(Prober, "votes", by_class)
    assert not verdict("site", 1000).passed


@pytest.mark.parametrize(
    "name",
    [
        "lgg_probe",
        *(
            pytest.param(f"lgg_{method}_backbone", marks=pytest.mark.slow)
            for method in ("pate", "dpsgd", "federated")
        ),
    ],
)
def test_configs_with_a_backbone_are_audited_without_it(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert medpriv("audit", "--config", name, "--canaries", 20) == 0
    assert "PASSED" in capsys.readouterr().out and not list(tmp_path.iterdir())
