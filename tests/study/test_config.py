import pytest

from medpriv.study.config_file import STOCK, config_keys, load_config
from medpriv.study.run_folder import RunFolder
from medpriv.study.setups import OneMachine
from medpriv.support.progress import no_progress
from tests.helpers import ROOT

STOCK_CONFIGS = sorted(STOCK.glob("*.yaml"))


def test_an_override_keeps_the_rest_of_its_groups_defaults(tmp_path):
    (tmp_path / "c.yaml").write_text("data: {cases: a.csv}\nprivacy: {delta: 1e-6}")
    overrides = {"teachers.training.steps": "5", "codec.blur": "2", "output": "007"}
    config = load_config(tmp_path / "c.yaml", overrides)
    assert (config.teachers.training.steps, config.teachers.training.batch_size) == (5, 8)
    assert (config.codec.blur, config.privacy.delta, config.output.name) == (2, 1e-6, "007")


def test_an_override_does_not_reach_through_a_yaml_anchor(tmp_path):
    path = tmp_path / "study.yaml"
    path.write_text("teachers: &shared {training: {steps: 5}}\nmodel: *shared\n")
    config = load_config(path, {"model.training.steps": 7, "model.backbone.name": "a/b"})
    assert (config.teachers.training.steps, config.model.training.steps) == (5, 7)


@pytest.mark.parametrize("path", STOCK_CONFIGS, ids=lambda path: path.stem)
def test_a_stock_config_has_its_own_output_and_declares_no_test_patient_public(path):
    config = load_config(path)
    assert (config.output.name, config.data.test_is_public) == (path.stem, None)


@pytest.mark.parametrize(
    ("method", "name"),
    [("cascade", "facebook/dinov2-small"), ("probe", "facebook/dinov2-small"), ("pate", None)],
)
def test_a_method_that_needs_a_backbone_gets_the_default(tmp_path, method, name):
    (tmp_path / "c.yaml").write_text(f"method: {method}")
    backbone = load_config(tmp_path / "c.yaml").model.backbone
    assert (backbone and backbone.name) == name


def test_every_setting_is_in_the_reference():
    reference = (ROOT / "docs/config.md").read_text()
    names = {key.rpartition(".")[2] for key in config_keys()}
    assert [name for name in names if f"{name}`" not in reference] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hippocampus_probe", "lgg_dpsgd", "heart"])
def test_a_stock_config_scores_its_own_public_cohort_openly(name, real_data, tmp_path):
    cohort = load_config(STOCK / f"{name}.yaml").data.cases.parent.name
    overrides = {"data.cases": real_data / cohort / "cases.csv"}
    setup = OneMachine(load_config(STOCK / f"{name}.yaml", overrides))
    assert setup.wire(RunFolder(tmp_path), tmp_path, no_progress).test_is_public
