import json
import logging
import os
import shutil
import threading

import nibabel as nib
import numpy as np
import pytest

from medpriv import load_model
from medpriv.labelling.folder import claimed
from medpriv.labelling.inputs import find_scans
from medpriv.labelling.labeller import Labeller
from tests.helpers import ROOT, files_below, masks_below, medpriv, read_csv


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
    assert masks_below(tmp_path / "masks") == files_below(images)
    for name in files_below(images):
        image, mask = nib.load(images / name), nib.load(tmp_path / "masks" / name)
        assert (mask.shape, mask.get_data_dtype()) == (image.shape[:3], "uint8")
        assert (mask.affine == image.affine).all()


def test_a_manifest_and_files_are_inputs_too(label, cohort, scans, tmp_path):
    assert label(cohort) == 0
    assert masks_below(tmp_path / "masks") == files_below(cohort.parent / "images")
    assert label(*scans.iterdir(), output=tmp_path / "two") == 0
    assert masks_below(tmp_path / "two") == files_below(scans)


def test_a_bad_file_is_named_and_stops_no_other(label, scans, tmp_path, capsys):
    good = files_below(scans)
    (scans / "a_bad.nii").write_text("no")
    (scans / "._hidden.nii").write_text("no")
    assert label(scans) == 2
    assert "a_bad.nii" in (error := capsys.readouterr().err) and "hidden" not in error
    assert masks_below(tmp_path / "masks") == good


def test_nothing_is_overwritten_unasked(label, scans, tmp_path):
    assert label(scans, "--overwrite", output=scans) == 2
    mine = tmp_path / "masks" / files_below(scans)[0]
    mine.parent.mkdir()
    mine.write_bytes(b"mine")
    assert label(scans) == label(scans) == 2
    assert mine.read_bytes() == b"mine"
    assert label(scans, "--overwrite") == 0
    assert nib.load(mine).ndim == 3
    assert (mine.parent / ".replaced/1" / mine.name).read_bytes() == b"mine"


def test_a_wrong_model_folder_is_named(label, scans, capsys):
    assert label(scans, model=scans) == 2
    assert f"{scans}: " in capsys.readouterr().err


def test_the_table_gives_status_and_volume_and_keeps_text_as_text(label, scans, tmp_path):
    next(scans.iterdir()).rename(scans / "=1+1.nii.gz")
    (scans / "bad.nii").touch()
    for status in ("labelled", "kept"):
        assert label(scans, "--probabilities", "--overlays") == 2
        first, bad, _ = read_csv(tmp_path / "masks/labelling.csv")
        assert (first["mask"], first["status"], bad["status"]) == ("'=1+1.nii.gz", status, "failed")
        mask = nib.load(tmp_path / "masks/=1+1.nii.gz")
        millilitres = mask.get_fdata().sum() * np.prod(mask.header.get_zooms()) / 1000
        assert float(first["lesion_ml"]) == pytest.approx(millilitres, abs=0.001)
    chances = nib.load(tmp_path / "masks/=1+1.probabilities.nii.gz").get_fdata()
    assert np.array_equal(chances > 0.5, mask.get_fdata()) and chances.max() > 0
    assert (tmp_path / "masks/=1+1.png").read_bytes().startswith(b"\x89PNG")


def test_a_killed_job_is_finished_and_tidied_but_not_by_another_model(label, scans, tmp_path):
    assert label(scans) == 0
    before = files_below(masks := tmp_path / "masks")
    (masks / masks_below(masks)[0]).rename(masks / ".0123456789abcdef.partial")
    assert label(scans, model=ROOT / "tests/fixtures/format1/release/model") == 2
    assert label(scans) == 0
    assert files_below(masks) == before


def test_single_slices_and_blank_sequences_are_labelled(label, scans, tmp_path, capsys):
    image = nib.load(next(scans.iterdir()))
    nib.Nifti1Image(image.get_fdata()[:, :, 4:5] * [1, 0], image.affine).to_filename(
        scans / "one.nii"
    )
    assert label(scans / "one.nii") == 0
    assert nib.load(tmp_path / "masks/one.nii.gz").shape == (24, 24, 1)
    (row,) = read_csv(tmp_path / "masks/labelling.csv")
    assert "channel 2" in row["message"] and row["message"] in capsys.readouterr().out


def test_overwriting_some_masks_does_not_pass_the_rest_off_as_ones_own(label, scans):
    first, _ = sorted(scans.iterdir())
    assert label(scans, "--snap") == 0
    assert label(first, "--no-snap", "--overwrite") == 0
    assert label(scans, "--no-snap") == 2
    assert label(scans, "--no-snap", "--overwrite") == 0
    assert label(scans, "--no-snap") == 0


def test_another_model_cannot_join_a_running_job(label, scans, finished, tmp_path, capsys):
    masks, statuses = tmp_path / "masks", []

    def join_in(stage, done, total):
        statuses.append(label(scans, "--snap", "--overwrite"))

    model = load_model(finished / "release/model")
    Labeller(model, masks).run(find_scans([scans], masks, model.spec.task.channels), join_in)
    assert statuses == [2, 2, 2] and str(masks) in capsys.readouterr().err
    assert label(scans) == 0


def test_a_second_job_of_one_model_waits_its_turn(tmp_path, monkeypatch):
    is_waiting, order = threading.Event(), []
    monkeypatch.setattr(logging.getLogger("medpriv"), "warning", lambda *_: is_waiting.set())

    def second():
        with claimed(tmp_path, "model", overwrite=False):
            order.append("second")

    with claimed(tmp_path, "model", overwrite=False):
        (thread := threading.Thread(target=second)).start()
        assert is_waiting.wait(60)
        order.append("first")
    thread.join()
    assert order == ["first", "second"]


def test_the_first_releases_marker_still_guards_its_folder(label, scans, finished, tmp_path):
    (masks := tmp_path / "masks").mkdir()
    own = load_model(finished / "release/model").digest()
    for model, status in ((own, 0), ("0" * 64, 2), ("several", 2)):
        (masks / ".labelling.json").write_text(json.dumps({"format": 1, "model": model}))
        assert label(scans) == status


def test_uneven_air_is_labelled_with_a_warning(label, scans, finished, tmp_path, capsys):
    image = nib.load(next(scans.iterdir()))
    values = image.get_fdata()
    values[:3], values[-3:] = -32768, -32768
    nib.Nifti1Image(values, image.affine).to_filename(scans / "a_padded.nii")
    assert label(scans) == 0
    padded, *plain = read_csv(tmp_path / "masks/labelling.csv")
    assert padded["status"] == "labelled" and padded["message"] in capsys.readouterr().out
    assert "a_padded.nii" in padded["message"] and not any(row["message"] for row in plain)
    with pytest.warns(UserWarning, match="a_padded.nii"):
        load_model(finished / "release/model").label(scans / "a_padded.nii")


@pytest.mark.parametrize("obstacle", ["permissions", "file"])
def test_labelling_needs_no_home_that_can_be_written(label, scans, home, monkeypatch, obstacle):
    if obstacle == "file":
        (home / "file").touch()
        monkeypatch.setenv("MEDPRIV_HOME", str(home / "file/medpriv"))
    else:
        home.chmod(0o500)
        access = os.access  # Root may write anywhere.
        monkeypatch.setattr(os, "access", lambda p, mode: access(p, mode) and mode != os.W_OK)
    monkeypatch.setattr("medpriv.labelling.labeller.telling_marks", lambda *_: {b"12345678"})
    before = files_below(home)
    assert label(scans) == 0
    assert masks_below(scans.with_name("masks")) == files_below(scans)
    assert files_below(home) == before
