import pytest

from medpriv import load_model
from tests.helpers import medpriv, on_backbone, read_statement

pytest.importorskip("nvflare")


@pytest.mark.slow
def test_one_command_simulates_a_probe(config, backbone, tmp_path):
    places = ["--config", config, "--output", tmp_path / "run"]
    assert medpriv("flare", "simulate", *places, *on_backbone(backbone)) == 0
    statement, model = read_statement(tmp_path / "run"), load_model(tmp_path / "run/release/model")
    assert list(statement["sites"]) == ["SiteA", "SiteB"] and statement["method"] == "probe"
    assert statement["backbone"]["sha256"] == model.spec.features.backbone_sha256
