import nibabel as nib
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from medpriv import load_model
from medpriv.methods.pate.teachers import Teacher
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from tests.helpers import (
    files_below,
    medpriv,
    on_backbone,
    read_rows,
    read_statement,
    train,
    write_rows,
)

pytestmark = pytest.mark.usefixtures("repeatable_keys")
LONG = ("--model.training.steps", 100, "--model.training.learning_rate", 0.03)
LONG += ("--model.training.batch_size", 8)
DROWNED = ("--privacy.epsilon", 0.5)
PAINTED = ("--painting.radius_mm", "[16,28]", "--painting.pretraining_steps", 3)


@pytest.fixture(scope="module")
def models(config, tmp_path_factory):
    """A good model and one that has learned nothing yet, both from other patients."""
    home = tmp_path_factory.mktemp("models")
    spec = PhantomSpec(sites=1, patients_per_site=8, public=0, test=0, size=24, seed=1)
    rows = read_rows(write_phantoms(spec, home / "data"))
    others = [row | {"patient": f"other {row['patient']}"} for row in rows]
    options = ["--method", "nonprivate", "--data.cases", write_rows(home / "cases.csv", others)]
    for name, more in (("good", LONG), ("poor", ())):
        assert train(config, home / name, *options, "--seed", 0, *more) == 0
    return home / "good/release/model", home / "poor/release/model"


@pytest.fixture
def good(models):
    return models[0]


def starting_at(model):
    return "--model.weights", model, "--privacy.weights_are_public"


def joined(masks):
    return np.concatenate([np.asarray(mask.dataobj).ravel() for mask in masks])


def masks_in(folder):
    return joined(nib.load(folder / name) for name in files_below(folder))


def drawn_by(model, scans):
    return joined(model.label(scans / name) for name in files_below(scans))


def assert_kept(start, released, scans):
    before, after = (load_file(at / "weights.safetensors") for at in (start, released / "model"))
    assert all(torch.equal(before[name], after[name]) for name in before)
    expected = drawn_by(load_model(start), scans)
    assert np.any(expected) and np.array_equal(masks_in(released / "labels"), expected)


@pytest.mark.parametrize(
    "more",
    [
        DROWNED,
        ("--control", "--privacy.epsilon", 50),
        pytest.param((*DROWNED, "--codec.kind", "voxel"), marks=pytest.mark.slow),
        pytest.param(
            (*DROWNED, "--codec.kind", "pca", "--codec.grid", "[6,6,4]"), marks=pytest.mark.slow
        ),
    ],
)
def test_noise_leaves_a_good_start_and_its_labels(config, cohort, good, tmp_path, more):
    assert train(config, tmp_path, *starting_at(good), *more) == 0
    assert_kept(good, tmp_path / "release", cohort.parent / "images/public")
    assert read_statement(tmp_path)["taught"] is False


@pytest.mark.slow
def test_noise_leaves_it_in_each_style_and_a_later_vote(config, cohort, good, tmp_path):
    run, scans = tmp_path / "run", cohort.parent / "images"
    options = [*starting_at(good), *DROWNED, "--styles", 2, "--data.test_is_public"]
    assert train(config, run, *options) == 0
    for style in ("style1", "style2"):
        assert_kept(good, run / "release/styles" / style, scans / "public")
    later = ["--input", scans / "test", "--output", tmp_path / "more", "--epsilon", 0.5]
    assert medpriv("vote", "--run", run, *later) == 0
    expected = drawn_by(load_model(good), scans / "test")
    assert np.array_equal(masks_in(tmp_path / "more/release/labels"), expected)


def test_with_no_start_noise_gives_empty_labels(config, tmp_path):
    assert train(config, tmp_path, *DROWNED, "--codec.kind", "voxel", "--votes.scans", 1) == 0
    assert len(files_below(labels := tmp_path / "release/labels")) == 2
    assert not masks_in(labels).any() and read_statement(tmp_path)["taught"] is False


@pytest.mark.parametrize("method", ["pate", "probe"])
def test_a_control_gives_the_painted_prior(config, backbone, tmp_path, method):
    options = [*on_backbone(backbone, method), *PAINTED, "--control", "--seed", 0]
    for name in "ab":  # Their noise differs.
        assert train(config, tmp_path / name, *options) == 0
    first, second = (load_model(tmp_path / name / "release/model").network for name in "ab")
    assert first.weight.any() and torch.equal(first.weight, second.weight)


def test_clear_votes_teach_a_poor_start_and_leave_a_good_one(
    config, cohort, models, good, tmp_path, monkeypatch
):
    model, public = load_model(good), cohort.parent / "images/public"
    monkeypatch.setattr(
        Teacher, "predict", lambda _, scans: (model.probabilities(s.image()) for s in scans)
    )
    for name, start in zip("ab", models, strict=True):
        assert train(config, tmp_path / name, *starting_at(start), "--privacy.epsilon", 100) == 0
    assert [read_statement(tmp_path / name)["taught"] for name in "ab"] == [False, True]
    assert_kept(good, tmp_path / "a/release", public)
    found, true = masks_in(tmp_path / "b/release/labels"), drawn_by(model, public)
    assert found[true > 0].mean() > 0.9 and found[true == 0].mean() < 0.03
