from pathlib import Path

import pytest

from medpriv.features import backbone as backbones
from medpriv.features.tokens import Features
from tests.helpers import write_backbone
from tests.rounds.support import REQUEST, altered, configure, coordinate, site, spent

pytestmark = pytest.mark.usefixtures("offline")


def ask(apart, backbone, **more):
    apart(**{"method": "probe", "model.backbone.name": str(backbone), **more})
    assert coordinate() == 0


def require_refusal(cause, capsys):
    for options in (["--dry-run"], []):
        assert site("SiteA", *options) == 2
        assert cause in capsys.readouterr().err
    assert not Path("answers").exists() and not spent("SiteA")


@pytest.mark.parametrize("trust", ["site", "aggregator"])
def test_a_repeat_is_free_and_no_message_names_a_file(apart, backbone, monkeypatch, capsys, trust):
    ask(apart, backbone, **{"privacy.trust": trust})
    request = REQUEST.read_bytes()
    assert str(backbone.parent).encode() not in request and site("SiteA") == 0
    assert ("WITHOUT NOISE" in capsys.readouterr().out) == (trust == "aggregator")
    first, before = Path("answers/SiteA.medpriv").read_bytes(), spent("SiteA")
    assert len(first) < 20_000 and b"phantom" not in first
    monkeypatch.setattr(Features, "vote", None)
    assert coordinate() == site("SiteA") == 0 and spent("SiteA") == before
    assert (REQUEST.read_bytes(), Path("answers/SiteA.medpriv").read_bytes()) == (request, first)


def test_a_site_loads_only_the_backbones_in_its_policy(apart, backbone, monkeypatch, capsys):
    ask(apart, backbone)
    loaded, load = [], backbones.load_backbone
    monkeypatch.setattr(backbones, "load_backbone", lambda name: loaded.append(name) or load(name))
    configure("SiteA", {"backbones": []})
    require_refusal("policy.backbones", capsys)
    assert not loaded
    other = write_backbone(Path("sites/SiteA/other"), hidden_size=4)
    configure("SiteA", {"backbones": ["other"]})
    require_refusal("policy.backbones", capsys)
    assert set(loaded) == {str(other.resolve())}


def test_a_site_refuses_a_probe_that_its_policy_leaves_out(apart, backbone, capsys):
    ask(apart, backbone)
    configure("SiteA", {"methods": ["pate", "federated"]})
    require_refusal("policy.methods", capsys)


def test_a_site_refuses_a_tampered_request_before_it_spends(apart, backbone, capsys):
    ask(apart, backbone)
    honest = REQUEST.read_bytes()
    for change, cause in [
        (lambda _, tensors: tensors["setup/whitening.matrix"].mul_(2), "whitening"),
        (lambda _, tensors: tensors.pop("setup/whitening.mean"), "whitening"),
        (lambda body, _: body["request"]["features"].update(components=3), "whitening"),
        (lambda body, _: body["request"]["features"].update(channels=[0, 7]), "channels"),
        (lambda body, _: body["request"]["features"].update(name="someone/else"), "features.name"),
        (lambda body, _: body["request"].update(trust="aggregator"), "raw sums"),
    ]:
        REQUEST.write_bytes(altered(honest, change))
        require_refusal(cause, capsys)
