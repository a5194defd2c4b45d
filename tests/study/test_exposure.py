"""What was once released stays released, wherever its files are copied."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from medpriv import run_study
from medpriv.volumes.identities import signature
from tests.helpers import medpriv, own_home, read_statement
from tests.study.support import rows, save, scan_of, stated, study, write_config

pytestmark = pytest.mark.usefixtures("in_own_folder")
MASKS = ("--data.public_masks_are_usable", "--model.pretraining.steps", 1)
#: Ways to expose "bob": his split, the run's options, and its method.
EXPOSURES = {
    "no noise": ("train", (), "nonprivate"),
    "public row": ("public", (), "dpsgd"),
    "declared": ("train", ("--data.public_patients", "[bob]"), "dpsgd"),
    "scored": ("test", ("--data.test_is_public",), "dpsgd"),
    "scored by a control": ("test", ("--control", "--data.test_is_public"), "dpsgd"),
    "control": ("train", ("--control", "--data.public_patients", "[bob]", *MASKS), "dpsgd"),
}


@pytest.mark.parametrize(("split", "options", "method"), EXPOSURES.values(), ids=EXPOSURES)
def test_an_exposed_patient_is_never_called_protected_again(refused, split, options, method):
    assert study("first", rows("ann cat") + rows("bob", split), *options, method=method) == 0
    for again in (rows("bob dan"), rows("bob dan", site="South", ids="renamed dan")):
        assert again[0]["patient"] in refused(study, "second", again)
    assert "bob" in refused(study, "second", rows("dan eve") + rows("bob", "validation"))
    assert study("second", rows("bob dan eve"), "--data.public_patients=[bob]", "--dry-run") == 0


def test_a_scan_that_was_voted_on_is_exposed(refused):
    assert study("first", rows("ann bob") + rows("open", "public"), method="pate") == 0
    vote = ["vote", "--run", "first", "--output", "vote", "--epsilon", 1, "--input"]
    assert "ann" in refused(medpriv, *vote, shutil.copy("ann.nii.gz", "new.nii.gz"))
    later = rows("cat dan")
    assert medpriv(*vote, "cat.nii.gz") == 0
    assert "cat" in refused(study, "second", later)


def test_a_run_that_never_left_is_set_aside_and_named_and_cannot_be_built_on(refused):
    cases = rows("ann bob")
    assert study("plain", cases, method="nonprivate") == 0
    assert medpriv("ledger", "--set-aside", "plain", "--by", "Dr Lee") == 0
    start = ["--model.weights", "plain", "--privacy.weights_are_public"]
    refused(study, "private", cases, *start)
    refused(study, "private", rows("cat dan"), *start, "--control")
    assert study("private", cases) == 0
    (site,) = (statement := read_statement(Path("private")))["sites"].values()
    assert statement["epsilon"] == 8 and [run["by"] for run in site["set_aside"]] == ["Dr Lee"]


def stripped(run, form):
    """Copy a release's weights with nothing that says where they came from."""
    weights = load_file(f"{run}/release/model/weights.safetensors")
    if form == "half.pt":
        torch.save({"state_dict": {f"net.{n}": t.half() for n, t in weights.items()}}, form)
    else:
        save_file(weights, form)
    return "--model.weights", form


@pytest.mark.parametrize("form", ["bare.safetensors", "half.pt"])
def test_copied_weights_without_privacy_start_no_private_run_of_their_patients(refused, form):
    assert study("plain", rows("ann bob"), method="nonprivate") == 0
    start, declared = stripped("plain", form), "--privacy.weights_are_public"
    assert form in refused(study, "run", rows("cat dan"), *start)
    assert form in refused(study, "run", rows("ann dan"), *start, declared)
    assert study("run", rows("cat dan"), *start, declared) == 0 and stated("run") == 8


@pytest.mark.parametrize("form", ["bare.safetensors", "half.pt"])
def test_copied_private_weights_bring_their_cost_once(form):
    assert study("first", rows("ann bob")) == 0
    options = [*stripped("first", form), "--privacy.epsilon", 1]
    assert study("same", rows("ann bob"), *options) == study("new", rows("cat dan"), *options) == 0
    assert stated("same") == stated("new") == 9


def test_a_copied_teacher_starts_no_private_run_of_its_patients(refused):
    assert study("first", rows("ann bob") + rows("open", "public"), method="pate") == 0
    torch.save(load_file(next(Path("first").glob("private/sites/*/teachers/*"))), "bare.pt")
    start = "--model.weights", "bare.pt"
    assert "bare.pt" in refused(study, "run", rows("cat dan"), *start)
    assert "bare.pt" in refused(
        study, "run", rows("ann bob"), *start, "--privacy.weights_are_public"
    )


@pytest.mark.parametrize("more", [(), ("--control",)])
def test_private_weights_keep_their_cost_when_only_public_masks_train_them_on(monkeypatch, more):
    assert study("first", rows("ann bob")) == 0
    monkeypatch.setattr("medpriv.methods.dpsgd.site.is_better", lambda *_: False)
    cases, cheap = rows("cat dan open"), "--privacy.epsilon=1"
    cases[-1]["split"] = "public"
    assert study("tuned", cases, "--model.weights", "first", *MASKS, cheap, *more) == 0
    assert study("last", rows("eve fay"), *stripped("tuned", "bare.safetensors"), cheap) == 0
    assert (stated("tuned"), stated("last")) == (9, 10)


def test_weights_state_their_cost_on_a_machine_that_has_no_record_of_them(tmp_path):
    with own_home(tmp_path / "their home"):
        assert study("first", rows("ann bob")) == 0
    start = shutil.copy("first/release/model/weights.safetensors", "start.safetensors")
    assert study("second", rows("ann bob"), "--model.weights", start) == 0
    assert stated("second") == 16


def test_starting_from_a_run_does_not_expose_whoever_its_manifest_lists_today():
    assert study("plain", rows("ann bob"), method="nonprivate") == 0
    write_config("plain", ours := rows("cat dan"))
    assert study("run", ours, "--model.weights", "plain", "--privacy.weights_are_public") == 0
    assert stated("run") == 8


@pytest.mark.usefixtures("believed_votes", "repeatable_keys")
@pytest.mark.parametrize("maker", ["release", "label"])
def test_copied_labels_bring_their_cost(maker, monkeypatch):
    public, mask = rows("open", "public"), torch.from_numpy(scan_of("open")[1])[None].float()
    monkeypatch.setattr("medpriv.methods.pate.teachers.predict", lambda *_, **__: mask.flip(1))
    assert study("first", rows("ann bob") + public, "--privacy.epsilon", 90, method="pate") == 0
    if maker == "label":
        monkeypatch.setattr("medpriv.models.model.Model.probabilities", lambda *_: mask)
        assert (
            medpriv("label", "--model=first/release/model", "--input=open.nii.gz", "--output=out")
            == 0
        )
    labels = nib.load({"label": "out", "release": "first/release/labels"}[maker] + "/open.nii.gz")
    public[0]["mask"] = save("drawn.nii", np.asarray(labels.dataobj))
    assert study("second", rows("cat dan") + public, *MASKS, "--privacy.epsilon", 1) == 0
    assert stated("second") == 91


def stock_study(name, *options):
    """Run a stock config on one's own patients. Return whether their test score came out."""
    cases = write_config(name, rows(f"{name}1 {name}2") + rows("tested", "test")).with_suffix(
        ".csv"
    )
    own = {
        "data.channels": ["t1"],
        "data.spacing": [None] * 3,
        "model.network.patch": [16, 16],
        "model.training.steps": 1,
    }
    own |= {"dpsgd.schedule": "constant", "dpsgd.sampling_rate": 1}
    release = run_study("lgg_dpsgd", name, {"data.cases": cases, **own, **dict(options)})
    dice = json.loads(Path(name, "private/scores.json").read_text())["test"]["dice"]
    is_shown = f">{dice:.3f}<" in (release.folder / "report.html").read_text()
    assert release.scores == ({"test": dice} if is_shown else {})
    return is_shown


def test_only_a_known_public_cohort_is_scored_openly_unless_the_config_says_so(monkeypatch):
    assert not stock_study("own")
    assert study("later", rows("tested other"), "--dry-run") == 0
    assert stock_study("declared", ("data.test_is_public", True))
    known = {signature(scan_of("tested")[0])[:12]}
    monkeypatch.setattr("medpriv.volumes.identities._published", lambda: known)
    assert stock_study("known") and not stock_study("withheld", ("data.test_is_public", False))
