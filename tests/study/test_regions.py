import json

import nibabel as nib
import numpy as np
import pytest

from medpriv import load_model
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from tests.helpers import UNSAMPLED, masks_below, medpriv, on_backbone, read_csv, read_rows, train

REGIONS = ("--data.regions", "{whole: [2, 4], core: [4]}", "--data.ignore", 7)


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    """A cohort with oedema 2 and core 4, whose first rows were not annotated."""
    spec = PhantomSpec(sites=2, patients_per_site=2, public=2, test=2, size=24, classes=2)
    manifest = write_phantoms(spec, tmp_path_factory.mktemp("nested"))
    for row in read_rows(manifest):
        image = nib.load(row["mask"])
        numbers = 2 * np.asarray(image.dataobj)
        numbers[:3] = 7
        nib.save(nib.Nifti1Image(numbers, image.affine), row["mask"])
    return manifest


@pytest.mark.usefixtures("believed_votes")
@pytest.mark.parametrize(
    "options",
    [
        "--codec.kind voxel",
        "--styles 2 --painting.pretraining_steps 2",
        pytest.param("--codec {kind:pca,grid:[6,6,4]}", marks=pytest.mark.slow),
        "--codec {kind:autoencoder,grid:[8,8,4],steps:2}",
        "--method federated",
        "--method dpsgd --dpsgd.per_site true --styles 2",
        "probe --styles 2 --painting.radius_mm [16,28]",
        "dpsgd",
        "pate",
    ],
)
def test_a_study_trains_labels_and_scores_regions(options, nested, config, backbone, tmp_path):
    words, run = [word.replace(":", ": ") for word in options.split()], tmp_path / "run"
    if not words[0].startswith("-"):
        words = [*on_backbone(backbone, words[0]), *words[1:]]
    assert train(config, run, "--data.cases", nested, *REGIONS, *UNSAMPLED, *words) == 0
    scores = json.loads((run / "private/scores.json").read_text())
    assert list(scores["test"]["classes"]) == ["whole", "core"]
    assert ("styles" in scores) == ("--styles" in words)
    assert load_model(run / "release/model").spec.task.members == ((1, 2), (2,))
    for name in masks_below(run / "release"):
        assert set(np.unique(nib.load(run / "release" / name).dataobj)) <= {0, 2, 4}


def test_evaluate_scores_each_region(nested, config, tmp_path):
    options = ["--data.cases", nested, *REGIONS, "--method", "nonprivate"]
    assert train(config, tmp_path / "run", *options) == 0
    (tmp_path / "drawn").mkdir()
    expected = []
    for row in (row for row in read_rows(nested) if row["split"] == "test"):
        image = nib.load(row["mask"])
        true = np.asarray(image.dataobj)
        drawn = nib.Nifti1Image(np.uint8(4 * (true > 0)), image.affine)  # Also where it is ignored.
        nib.save(drawn, tmp_path / "drawn" / row["mask"].rpartition("/")[2])
        expected += [1, 2 * (true == 4).sum() / ((true == 2).sum() + 2 * (true == 4).sum())]
    options = ["--cases", nested, "--model", tmp_path / "run/release/model"]
    table = tmp_path / "scores.csv"
    assert (
        medpriv("evaluate", *options, "--predictions", tmp_path / "drawn", "--output", table) == 0
    )
    assert [float(row["dice"]) for row in read_csv(table)] == pytest.approx(expected, abs=1e-3)
