from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy import ndimage

from medpriv.models.loading import load_model
from medpriv.models.model import Model
from tests.helpers import medpriv, train

BALL = np.linalg.norm(np.moveaxis(np.indices((24, 24, 24)), 0, -1) - 12, axis=-1) < 5


@pytest.fixture
def label(tmp_path, monkeypatch):
    """Label a bright ball with networks whose outline is too wide."""
    monkeypatch.chdir(tmp_path)
    scan = np.pad(100 + 100 * BALL[2:-2, 2:-2, 2:-2], 2).astype(np.int16)
    nib.save(nib.Nifti1Image(np.stack([scan, scan], -1), np.diag([3, 3, 3, 1])), "ball.nii.gz")
    rough = torch.from_numpy(0.55 * ndimage.binary_dilation(BALL, iterations=1)).float()
    rough += 0.3 * torch.from_numpy(ndimage.binary_dilation(BALL, iterations=4)) * (rough == 0)

    def run(output, *options):
        monkeypatch.setattr(Model, "probabilities", lambda *_: rough[None].clone())
        assert medpriv("label", "--input", "ball.nii.gz", "--output", output, *options) == 0
        return np.asarray(nib.load(Path(output, "ball.nii.gz")).dataobj) > 0

    return run


def test_a_plain_model_snaps_only_when_asked(finished, label):
    model = finished / "release/model"
    plain, snapped = label("plain", "--model", model), label("snapped", "--model", model, "--snap")
    assert np.array_equal(plain, ndimage.binary_dilation(BALL))
    assert (snapped ^ BALL).sum() < (plain ^ BALL).sum() / 2


def test_a_unet_may_be_released_to_snap(config, label):
    assert train(config, "run", "--method", "nonprivate", "--model.snap", "true") == 0
    model = Path("run/release/model")
    assert load_model(model).spec.snap
    snapped, plain = label("snapped", "--model", model), label("no", "--model", model, "--no-snap")
    assert (snapped ^ BALL).sum() < (plain ^ BALL).sum() / 2


@pytest.mark.parametrize("members", [1, 2])
def test_plain_masks_are_not_taken_for_snapped_ones(finished, label, members):
    models = ["--model", *[finished / "release/model"] * members]
    label("masks", *models)
    assert medpriv("label", "--input", "ball.nii.gz", "--output", "masks", *models, "--snap") == 2
