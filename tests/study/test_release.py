import gzip
import json
import stat

import nibabel as nib
import pytest

from medpriv.study.config_file import load_config
from tests.helpers import (
    ROOT,
    files_below,
    independent_epsilon,
    read_rows,
    read_statement,
    train,
    write_rows,
)


def test_an_independent_accountant_confirms_epsilon(finished):
    statement = read_statement(finished)
    assert (statement["private"], statement["unit"], statement["epsilon"]) == (True, "patient", 8)
    assert list(statement["sites"]) == ["SiteA", "SiteB"]
    for site in statement["sites"].values():
        assert (site["patients"], site["accounting"]) == (3, "pld")
        assert 7.9 < independent_epsilon(site["events"], statement["delta"]) <= site["epsilon"]


def test_the_release_names_no_private_patient_or_path(finished, cohort):
    secrets = {row["patient"] for row in read_rows(cohort) if row["split"] != "public"}
    secrets |= {str(cohort.parent), str(finished), "images/train"}
    for name in files_below(finished / "release"):
        content = (finished / "release" / name).read_bytes()
        content = name.encode() + (gzip.decompress(content) if name.endswith(".gz") else content)
        assert [secret for secret in secrets if secret.encode() in content] == []


def test_labels_are_named_as_their_scans_and_lie_on_their_grids(finished, cohort):
    for scan in (cohort.parent / "images/public").iterdir():
        image, label = nib.load(scan), nib.load(finished / "release/labels" / scan.name)
        assert label.shape == image.shape[:3]
        assert (label.affine == image.affine).all()


def test_the_private_folder_is_closed_and_holds_the_resolved_config(finished, config):
    assert stat.S_IMODE((finished / "private").stat().st_mode) == 0o700
    saved = load_config(finished / "private/config.yaml")
    assert saved == load_config(config, {"output": str(finished)})


def test_public_masks_and_test_rows_are_optional(finished, config, cohort, tmp_path):
    rows = [row for row in read_rows(cohort) if row["split"] != "test"]
    rows = [row | {"mask": ""} if row["split"] == "public" else row for row in rows]
    assert train(config, tmp_path, "--data.cases", write_rows(tmp_path / "bare.csv", rows)) == 0
    assert files_below(tmp_path / "release") == files_below(finished / "release")
    ours, theirs = (
        read_statement(run) | {"study": "", "taught": ""} for run in (tmp_path, finished)
    )
    assert ours == theirs


def test_the_pooled_reference_is_marked_not_private(config, tmp_path, capsys):
    assert train(config, tmp_path, "--method", "nonprivate") == 0
    assert read_statement(tmp_path)["private"] is False
    model = json.loads((tmp_path / "release/model/model.json").read_text())
    assert model["privacy"]["private"] is False
    assert "NOT PRIVATE" in capsys.readouterr().out
    assert "NOT PRIVATE" in (tmp_path / "release/report.html").read_text()


@pytest.mark.usefixtures("believed_votes")
@pytest.mark.parametrize(
    "overrides",
    [
        "--privacy.trust aggregator --teachers.per_site 2",
        "--codec.kind voxel",
        "--data.cases null --data.phantoms {size:\t24,sites:\t1,patients_per_site:\t2,classes:\t2} "
        "--data.classes [a,b] --teachers.network.patch [8,8,8] --model.network.patch [8,8,8]",
    ],
)
def test_other_settings_give_a_private_release(config, tmp_path, overrides):
    words = [word.replace("\t", " ") for word in overrides.split(" ")]
    assert train(config, tmp_path, *words) == 0
    statement = read_statement(tmp_path)
    assert statement["private"]
    assert statement["trust"] == ("aggregator" if "aggregator" in overrides else "site")


@pytest.mark.slow
@pytest.mark.usefixtures("repeatable_keys")
def test_the_demos_student_clearly_beats_its_control(tmp_path):
    dice = {}
    for control in ("false", "true"):
        options = ["--control", control, "--runtime.workers", 1, "--model.training.steps", 100]
        options += ["--painting", "null", "--codec.steps", 200, "--seed", 0]
        options += ["--data.phantoms", "{sites: 1, patients_per_site: 20, public: 3, test: 4}"]
        assert train(ROOT / "configs/demo.yaml", tmp_path / control, *options) == 0
        scores = json.loads((tmp_path / control / "private/scores.json").read_text())
        dice[control] = scores["test"]["dice"]
    assert dice["false"] > max(0.5, dice["true"] + 0.2)
