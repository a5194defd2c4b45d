import nibabel as nib
import numpy as np
import pytest

from medpriv import MedprivError, load_model
from medpriv.models.model import Model, ModelSpec
from medpriv.models.network import build_network
from medpriv.models.settings import NetworkSpec
from medpriv.volumes.scans import Task
from tests.helpers import NOT_PRIVATE, medpriv

VALUES = np.random.default_rng(0).random((12, 10, 4, 2)) * 100
AFFINE = np.array([[0, -2, 0, 5], [3, 0, 0, 6], [0, 0, 4, 7], [0, 0, 0, 1.0]])


@pytest.fixture
def folder(tmp_path):
    """A model that marks some voxels, and writes them as 7."""
    task = Task(channels=("t1", "flair"), classes=("lesion",), labels=((0,), (7,)))
    spec = ModelSpec(task=task, network=NetworkSpec(patch=(8, 8), channels=(4, 8)))
    network = build_network(spec.network, task)
    list(network.parameters())[-1].data.zero_()
    Model(spec, network).save(tmp_path / "model", NOT_PRIVATE)
    return tmp_path / "model"


def test_paths_and_images_get_the_mask_that_the_command_writes(folder, tmp_path):
    path = tmp_path / "scan.nii.gz"
    nib.Nifti1Image(VALUES, AFFINE, dtype="int16").to_filename(path)  # Stored with a slope.
    assert medpriv("label", "--model", folder, "--input", path, "--output", tmp_path / "out") == 0
    written, image = nib.load(tmp_path / "out/scan.nii.gz"), nib.load(path)
    assert set(np.unique(written.dataobj)) == {0, 7}
    sequences = [nib.Nifti1Image(image.get_fdata()[..., index], AFFINE) for index in (0, 1)]
    model = load_model(str(folder))
    for scan in (path, str(path), image, sequences, nib.Nifti2Image(image.get_fdata(), AFFINE)):
        mask = model.label(scan)
        assert np.array_equal(mask.dataobj, written.dataobj)
        assert np.array_equal(mask.affine, AFFINE) and mask.get_data_dtype() == "uint8"


@pytest.mark.parametrize(
    ("scan", "cause"),
    [
        ("absent.nii", "absent.nii: "),
        (VALUES, "a path or a nibabel image"),
        ([], "a path or a nibabel image"),
        (nib.Nifti1Image(VALUES[..., 0], AFFINE), "1 channel"),
        (nib.Nifti1Image(VALUES, None), "left and right are unknown"),
        (nib.Nifti1Image(VALUES * np.inf, AFFINE), "infinite"),
        ([nib.Nifti1Image(VALUES[:n, ..., 0], AFFINE) for n in (12, 8)], "does not fit"),
    ],
)
def test_a_bad_scan_is_explained(folder, scan, cause):
    with pytest.raises(MedprivError, match=cause):
        load_model(folder).label(scan)
