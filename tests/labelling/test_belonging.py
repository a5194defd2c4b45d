"""A mask belongs to its scan, and no person's work is lost."""

import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import ROOT, stop, write_rows
from tests.labelling.support import REFUSAL, SIGN, column, label, save, scan, table, voxels

pytestmark = pytest.mark.usefixtures("model")
MASK, SAVED = Path("out/a.nii.gz"), Path("out/.replaced/1/a.nii.gz")


def edit(mask):
    (edited := mask.copy())[0, 0, :2] = 1
    save(MASK, edited)
    return edited


def test_a_new_scan_under_an_old_name_gets_its_own_mask():
    first = scan("in/a.nii.gz")
    assert label("in", "--probabilities", "--overlays") == 0
    picture, second = Path("out/a.png").read_bytes(), scan("in/a.nii.gz", side=6)
    assert label("in") == 0
    assert np.array_equal(voxels(MASK), second) and np.array_equal(voxels(SAVED), first)
    (row,) = table()
    assert (row["status"], row["spot_ml"]) == ("labelled", "0.144") and str(SAVED) in row["message"]
    assert not Path("out/a.probabilities.nii.gz").exists()
    assert Path("out/a.png").read_bytes() != picture


def test_a_namesake_from_another_folder_takes_no_mask_away():
    first, second = scan("alder/a.nii.gz"), scan("birch/a.nii.gz", side=6)
    assert label("alder") == 0 and label("birch") == 2
    assert np.array_equal(voxels(MASK), first)
    rows = {(row["scan"], row["mask"], row["status"]) for row in table()}
    assert rows == {("alder/a.nii.gz", "a.nii.gz", "kept"), ("birch/a.nii.gz", "", "failed")}
    assert label("birch", "--overwrite") == 0
    assert np.array_equal(voxels(MASK), second) and column("scan") == ["birch/a.nii.gz"]


def test_a_moved_and_unpacked_scan_keeps_its_mask_but_a_shifted_one_does_not(model):
    scan("in/a.nii.gz")
    assert label("in") == 0
    scan("moved/a.nii")
    assert label("moved") == 0 and (column("status"), model.examined) == (["kept"], 1)
    scan("moved/a.nii", affine=np.diag([2, 1, 1, 1]))
    assert label("moved") == 0 and column("spot_ml") == ["0.128"]


def test_the_table_covers_the_folder_as_it_is_on_disk():
    mask = scan("monday/a.nii.gz")
    scan("monday/gone.nii.gz"), scan("tuesday/b.nii.gz")
    Path("monday/bad.nii").touch()
    assert label("monday") == 2
    edit(mask), Path("out/gone.nii.gz").unlink()
    assert label("tuesday") == 0
    assert column("status") == ["kept", "labelled", "failed"]
    assert (column("spot_ml"), column("pieces")) == (["0.066", "0.064", ""], ["2", "1", ""])
    Path("monday/bad.nii").unlink()
    assert label("tuesday") == 0 and column("mask") == ["a.nii.gz", "b.nii.gz"]


def test_an_edited_mask_is_kept_and_even_overwriting_saves_it():
    mask = scan("in/a.nii.gz")
    assert label("in") == label("in", "--overwrite") == 0 and not SAVED.exists()
    edited = edit(mask)
    assert label("in", "--probabilities") == 0 and np.array_equal(voxels(MASK), edited)
    assert (column("status"), column("spot_ml"), column("review")) == (["kept"], ["0.066"], [""])
    assert label("in", "--overwrite") == 0
    assert np.array_equal(voxels(MASK), mask) and np.array_equal(voxels(SAVED), edited)


def test_a_damaged_mask_is_drawn_again():
    mask = scan("in/a.nii.gz")
    assert label("in") == 0
    MASK.write_bytes(half := MASK.read_bytes()[:60])
    assert label("in") == 0 and column("status") == ["labelled"]
    assert np.array_equal(voxels(MASK), mask) and SAVED.read_bytes() == half


@pytest.mark.parametrize(
    "step", ["labeller.rename_durably", "folder.write_json", "folder.Folder.vacate"]
)
def test_a_job_that_dies_while_replacing_a_mask_leaves_no_wrong_one(step, monkeypatch):
    scan("in/a.nii.gz")
    assert label("in") == 0
    second = scan("in/a.nii.gz", side=6)
    with monkeypatch.context() as patch:
        patch.setattr("medpriv.labelling.folder._mark", lambda *_: None)
        patch.setattr(f"medpriv.labelling.{step}", stop)
        assert label("in") != 0
    assert label("in") == 0 and np.array_equal(voxels(MASK), second)


def test_a_refused_scan_has_no_mask_unless_it_is_asked_for(capsys):
    mask = scan("in/a.nii.gz", width=48)
    scan("in/b.nii.gz")
    for _ in range(2):
        assert label("in", "--probabilities") == 2 and "a.nii.gz" in capsys.readouterr().err
        cells = [table()[0][name] for name in ("status", "mask", "spot_ml", "review", "message")]
        assert cells == ["refused", "", "", "", REFUSAL] and not list(Path("out").glob("a.*"))
        for status in ("labelled", "kept"):
            assert label("in", "--anyway") == 0 and np.array_equal(voxels(MASK), mask)
            assert (column("status")[0], column("message")[0]) == (status, REFUSAL)


def test_the_table_names_the_patient_the_model_the_day_and_the_sign(model):
    mask, before = scan("a.nii.gz", side=8), datetime.now(UTC).replace(microsecond=0)
    assert label(write_rows(Path("list.csv"), [{"patient": "=7", "image": "a.nii.gz"}])) == 0
    for _ in range(2):
        (row,) = table()
        assert (row["patient"], row["message"]) == ("'=7", SIGN)
        assert row["model"].lstrip("'") == model.digest()[:12]
        assert float(row["review"]) == pytest.approx(mask.mean(), abs=1e-3)
        assert before <= datetime.fromisoformat(row["date"]) <= datetime.now(UTC)
        assert label("a.nii.gz") == 0


def test_masks_of_an_earlier_release_are_checked_against_their_scans(model):
    masks = {name: scan(f"in/{name}.nii.gz") for name in ("a", "same", "swapped", "unasked")}
    for name, mask in masks.items():
        save(f"out/{name}.nii.gz", mask)
    Path("out/.labelling.json").write_text(json.dumps({"format": 1, "model": model.digest()}))
    rows = [{"scan": f"in/{n}.nii.gz", "mask": f"{n}.nii.gz", "spot_ml": 0.064} for n in masks]
    write_rows(Path("out/labelling.csv"), rows)
    edited, swapped = edit(masks["a"]), scan("in/swapped.nii.gz", side=6)
    assert label("in/same.nii.gz") == 0  # The old table is replaced before the rest are asked for.
    assert label("in/a.nii.gz", "in/swapped.nii.gz") == 0
    assert column("status") == ["kept", "kept", "labelled", "kept"]
    assert column("spot_ml") == ["0.066", "0.064", "0.144", "0.064"]
    assert column("scan") == [row["scan"] for row in rows]
    assert np.array_equal(voxels(MASK), edited)
    assert np.array_equal(voxels("out/swapped.nii.gz"), swapped)
    assert np.array_equal(voxels("out/.replaced/1/swapped.nii.gz"), masks["swapped"])


def test_a_stored_record_still_vouches_for_its_mask(model, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/records", "out")
    monkeypatch.setattr(model, "digest", lambda: "a" * 64)
    scan("in/a.nii.gz")
    assert label("in") == 0
    assert (column("status"), column("review"), model.examined) == (["kept"], ["0.014"], 0)
