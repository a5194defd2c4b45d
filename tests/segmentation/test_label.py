import shutil

import nibabel as nib
import pytest

from tests.helpers import files_below, medpriv


@pytest.fixture
def label(finished, tmp_path):
    def run(*inputs, output=tmp_path / "masks", model=finished / "release/model"):
        return medpriv("label", "--model", model, "--output", output, "--input", *inputs)

    return run


@pytest.fixture
def scans(cohort, tmp_path):
    return shutil.copytree(cohort.parent / "images/test", tmp_path / "scans")


def test_a_folder_is_mirrored_on_each_scans_grid(label, cohort, tmp_path):
    images = cohort.parent / "images"
    assert label(images) == 0
    assert files_below(tmp_path / "masks") == files_below(images)
    for name in files_below(images):
        image, mask = nib.load(images / name), nib.load(tmp_path / "masks" / name)
        assert (mask.shape, mask.get_data_dtype()) == (image.shape[:3], "uint8")
        assert (mask.affine == image.affine).all()


def test_a_manifest_and_files_are_inputs_too(label, cohort, scans, tmp_path):
    assert label(cohort) == 0
    assert files_below(tmp_path / "masks") == files_below(cohort.parent / "images")
    assert label(*scans.iterdir(), output=tmp_path / "two") == 0
    assert files_below(tmp_path / "two") == files_below(scans)


def test_a_bad_file_is_named_and_stops_no_other(label, scans, tmp_path, capsys):
    good = files_below(scans)
    (scans / "a_bad.nii").write_text("no")
    (scans / "._hidden.nii").write_text("no")
    assert label(scans) == 2
    assert "1 scan(s) failed" in (error := capsys.readouterr().err) and "a_bad.nii" in error
    assert files_below(tmp_path / "masks") == good


def test_nothing_is_overwritten_unasked(label, scans, tmp_path):
    assert label(scans, "--overwrite", output=scans) == 2
    mine = tmp_path / "masks" / files_below(scans)[0]
    mine.parent.mkdir()
    mine.write_bytes(b"mine")
    assert label(scans) == 0
    assert mine.read_bytes() == b"mine"
    assert label(scans, "--overwrite") == 0
    assert nib.load(mine).ndim == 3


def test_a_wrong_model_folder_is_explained(label, scans, capsys):
    assert label(scans, model=scans) == 2
    assert "release/model" in capsys.readouterr().err
