import json

import pytest

from medpriv import load_model
from medpriv.methods.cascade.request import CANDIDATES, SHARES
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from tests.helpers import medpriv, on_backbone, read_statement
from tests.methods.cascade import brief
from tests.rounds.support import forgotten_plugins  # noqa: F401

pytest.importorskip("nvflare")
pytestmark = pytest.mark.slow


def simulate(config, run, *words):
    assert medpriv("flare", "simulate", "--config", config, "--output", run, *words) == 0
    statement = read_statement(run)
    assert list(statement["sites"]) == ["SiteA", "SiteB"] and statement["one_machine"]
    assert statement["epsilon"] == 8 and not statement["missing_sites"]
    return statement


def test_one_command_simulates_a_vote(config, tmp_path):
    assert simulate(config, tmp_path / "run")["method"] == "pate"


def test_one_command_simulates_a_probe_and_its_validation(config, backbone, tmp_path):
    spec = PhantomSpec(sites=2, patients_per_site=2, public=1, test=0, size=24, validation=2)
    more = ["--data.cases", write_phantoms(spec, tmp_path), "--privacy.trust", "secure_sum"]
    statement = simulate(config, run := tmp_path / "run", *on_backbone(backbone), *more)
    features = load_model(run / "release/model").spec.features
    assert statement["backbone"]["sha256"] == features.backbone_sha256
    assert (statement["method"], list(statement["validation"])) == ("probe", ["SiteA", "SiteB"])
    assert json.loads((run / "release/validation.json").read_text())["patients"] == 2


@pytest.mark.usefixtures("forgotten_plugins")
def test_one_command_simulates_a_cascade(config, backbone, tmp_path):
    """Public masks make every stage work, whatever the noise."""
    more = ["--privacy.trust", "secure_sum", "--data.public_masks_are_usable", "true"]
    more += ["--plugins", json.dumps(list(brief.__path__))]
    statement = simulate(config, run := tmp_path / "run", *on_backbone(backbone, "cascade"), *more)
    assert statement["sites"]["SiteA"]["rounds"] == sum(rounds for _, rounds in SHARES.values())
    spec = load_model(run / "release/model").spec
    assert bool(spec.cascade) == (statement["chosen"] != CANDIDATES[0])
