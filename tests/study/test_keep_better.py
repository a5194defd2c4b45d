"""Training by gradients keeps its start unless the patients find the result better."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from medpriv import load_model
from tests.helpers import independent_epsilon, own_home, read_statement
from tests.study.support import rows, scan_of, study

pytestmark = [
    pytest.mark.usefixtures("in_own_folder", "repeatable_keys"),
    pytest.mark.parametrize("method", ["dpsgd", "federated"]),
]
PATIENTS = "ann bob cat dan eve fay"


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    """The bare weights of a model that finds the lesions, from a machine elsewhere."""
    folder = tmp_path_factory.mktemp("good")
    with own_home(folder / "home"), pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        options = [
            "--seed=0",
            "--model.training",
            "{steps: 60, learning_rate: 0.05, batch_size: 4}",
        ]
        assert study("run", rows("gus hal ivy"), *options, method="nonprivate") == 0
        assert dice("run") > 0.9
        save_file(weights("run"), "good.safetensors")
    return folder / "good.safetensors"


def weights(run):
    return load_file(f"{run}/release/model/weights.safetensors")


def dice(run):
    image, mask = scan_of("unseen")
    found = load_model(f"{run}/release/model").label(nib.Nifti1Image(image, np.eye(4))).get_fdata()
    return 2 * (found * mask).sum() / (found.sum() + mask.sum())


def test_training_that_ruins_a_good_start_is_undone_within_the_budget(good, method):
    ruinous = ["--model.weights", good, "--model.training", "{steps: 3, learning_rate: 30}"]
    assert study("kept", rows(PATIENTS), *ruinous, method=method) == 0
    assert all(torch.equal(weights("kept")[name], own) for name, own in load_file(good).items())
    (site,) = (statement := read_statement(Path("kept")))["sites"].values()
    assert statement["taught"] is False and sum(event["count"] for event in site["events"]) == 4
    assert 7.8 < independent_epsilon(site["events"], 1e-5) <= statement["epsilon"] == 8

    assert (
        study("ruined", rows(PATIENTS), *ruinous, "--model.keep_better=false", method=method) == 0
    )
    assert dice("ruined") < 0.6 and "taught" not in read_statement(Path("ruined"))


def test_training_that_mends_a_poor_start_is_kept(good, method):
    start = load_file(good)
    *_, last = sorted(name for name in start if name.endswith("conv.bias"))
    save_file(start | {last: start[last] + 12}, "poor.safetensors")  # It marks every voxel.
    options = ["--model.weights", "poor.safetensors", "--privacy.epsilon", 200]
    options += ["--model.training", "{steps: 12, learning_rate: 0.3, batch_size: 2}"]
    assert study("run", rows(PATIENTS), *options, method=method) == 0
    assert read_statement(Path("run"))["taught"] is True
    assert weights("run")[last] < start[last] + 12
