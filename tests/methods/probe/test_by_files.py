from pathlib import Path

import pytest
import yaml

from medpriv.features.tokens import Features
from medpriv.models import backbone as backbones
from tests.cli.test_site_and_coordinate import REQUEST, altered, coordinate, site, spent
from tests.helpers import independent_epsilon, read_statement, write_backbone

pytestmark = pytest.mark.usefixtures("offline")


def ask(apart, backbone, **more):
    apart(**{"method": "probe", "model.backbone.name": str(backbone), **more})
    assert coordinate() == 0


def set_policy(**changes):
    path = Path("sites/SiteA/site.yaml")
    config = yaml.safe_load(path.read_text())
    path.write_text(yaml.safe_dump(config | {"policy": config["policy"] | changes}))


def require_refusal(cause, capsys):
    for options in (["--dry-run"], []):
        assert site("SiteA", *options) == 2
        assert cause in capsys.readouterr().err
    assert not Path("answers").exists()
    assert not Path("sites/SiteA/site.ledger").exists() or not spent("SiteA")


@pytest.mark.parametrize("trust", ["site", pytest.param("aggregator", marks=pytest.mark.slow)])
def test_a_probe_by_files_charges_each_site_once(apart, backbone, monkeypatch, capsys, trust):
    ask(apart, backbone, **{"privacy.trust": trust})
    request = REQUEST.read_bytes()
    assert str(backbone.parent).encode() not in request
    assert site("SiteA", "--dry-run") == 0 and not spent("SiteA")
    assert site("SiteA") == site("SiteB") == 0
    assert ("WITHOUT NOISE" in capsys.readouterr().out) == (trust == "aggregator")
    first = Path("answers/SiteA.medpriv").read_bytes()
    assert len(first) < 20_000 and b"phantom" not in first
    monkeypatch.setattr(Features, "vote", None)
    assert coordinate() == site("SiteA") == 0
    assert (REQUEST.read_bytes(), Path("answers/SiteA.medpriv").read_bytes()) == (request, first)
    assert coordinate("--answers", "answers") == 0
    statement = read_statement(Path("run"))
    assert (statement["method"], statement["trust"], len(spent("SiteA"))) == ("probe", trust, 1)
    own = statement["sites"]["SiteA"]
    assert own["bytes_sent"] == len(first) and 7.9 < independent_epsilon(own["events"], 1e-5) <= 8


def test_a_site_loads_only_the_backbones_in_its_policy(apart, backbone, monkeypatch, capsys):
    ask(apart, backbone)
    loaded, load = [], backbones.load_backbone
    monkeypatch.setattr(backbones, "load_backbone", lambda name: loaded.append(name) or load(name))
    set_policy(backbones=[])
    require_refusal("policy.backbones", capsys)
    assert not loaded
    other = write_backbone(Path("sites/SiteA/other"), hidden_size=4)
    set_policy(backbones=["other"])
    require_refusal("policy.backbones", capsys)
    assert set(loaded) == {str(other.resolve())}


def test_a_site_refuses_a_probe_unless_its_policy_names_it(apart, backbone, capsys):
    ask(apart, backbone)
    set_policy(methods=["pate", "federated"])
    require_refusal("policy.methods", capsys)


def test_a_site_refuses_a_tampered_request_before_it_spends(apart, backbone, capsys):
    ask(apart, backbone)
    honest = REQUEST.rename("honest.medpriv")
    for change, cause in [
        (lambda _, tensors: tensors["whitening.matrix"].mul_(2), "whitening"),
        (lambda _, tensors: tensors.pop("whitening.mean"), "whitening"),
        (lambda body, _: body["features"].update(components=3), "whitening"),
        (lambda body, _: body["features"].update(channels=[0, 7]), "channels"),
        (lambda body, _: body["features"].update(name="someone/else"), "features.name"),
        (lambda body, _: body.update(trust="aggregator"), "raw sums"),
    ]:
        REQUEST.write_bytes(altered(honest, change))
        require_refusal(cause, capsys)
