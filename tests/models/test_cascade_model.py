"""A cascade's folder is used like any other model's."""

import nibabel as nib
import numpy as np
import pytest
import torch

from medpriv import load_model
from medpriv.models.model import AveragedModel
from tests.fixtures.write_cascade import STATEMENT
from tests.helpers import medpriv, read_rows
from tests.models.cascades import CLASSES, FLAT, REGIONS, THIN, cascade


@pytest.fixture
def scan(cohort):
    return read_rows(cohort)[0]["image"]


def voxels(image):
    return np.asarray(image.dataobj)


def labelled(scan, output, *options):
    assert medpriv("label", "--input", scan, "--output", output, *options) == 0
    return [voxels(nib.load(path)) for path in sorted(output.rglob("*.nii.gz"))]


@pytest.mark.parametrize(
    ("window", "task", "is_corrected"),
    [(FLAT, CLASSES, True), (THIN, REGIONS, True), (THIN, CLASSES, False)],
)
def test_a_saved_cascade_draws_what_it_drew(scan, tmp_path, window, task, is_corrected):
    (model := cascade(window, task, is_corrected=is_corrected)).save(tmp_path / "m", STATEMENT)
    wanted, loaded = voxels(model.label(scan)), load_model(tmp_path / "m")
    assert np.unique(wanted).tolist() == [0, 1, 2] and loaded.digest() == model.digest()
    assert np.array_equal(voxels(loaded.label(scan)), wanted)
    assert np.array_equal(*labelled(scan, tmp_path / "masks", "--model", tmp_path / "m"), wanted)


def test_cascades_average_snap_and_give_probabilities(scan, tmp_path):
    folders = [tmp_path / name for name in "ab"]
    cascade(FLAT).save(folders[0], STATEMENT)
    cascade(THIN, is_corrected=False, seed=1).save(folders[1], STATEMENT)

    def mask_and_chances(name, *models):
        found = labelled(scan, tmp_path / name, "--probabilities", "--model", *models)
        mask, chances = sorted(found, key=lambda values: values.dtype.kind == "f")
        return mask, chances.reshape(mask.shape)

    first, second = (mask_and_chances(f"by_{own.name}", own)[1] for own in folders)
    mask, mean = mask_and_chances("both", *folders)
    assert np.abs(first - second).max() > 0.5
    assert np.allclose(mean, (first + second) / 2, atol=0.01)
    assert np.array_equal((mask > 0)[clear := np.abs(mean - 0.5) > 0.01], (mean > 0.5)[clear])
    (snapped,) = labelled(scan, tmp_path / "snapped", "--snap", "--model", *folders)
    assert (snapped & mask).any() and not np.array_equal(snapped, mask)


def test_a_scan_in_which_nothing_is_found_stays_empty():
    model = cascade()
    strict = model.spec.outline.model_copy(update={"least_score": 1e6})
    model.spec = model.spec.model_copy(update={"outline": strict})
    image = torch.randn(2, 24, 24, 6, generator=torch.Generator().manual_seed(0))
    assert not AveragedModel([model], [1], ["only"]).probabilities(image).any()
