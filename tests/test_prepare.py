"""Generated files in the layout of each public download become a sound cohort."""

import csv
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from medpriv.volumes.manifest import read_manifest


@pytest.fixture(autouse=True)
def _as_a_script(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["prepare", ".", "cohort"])


def prepare(cohort):
    import_module(f"prepare_{cohort}").main()
    assert read_manifest(Path("cohort/cases.csv")).sites()
    return list(csv.DictReader(Path("cohort/cases.csv").read_text().splitlines()))


def patients_by_split(rows):
    return Counter(split for _, split in {(row["patient"], row["split"]) for row in rows})


def voxels(file):
    return np.asarray(nib.load(Path("cohort", file)).dataobj)


def test_lgg_slices_are_stacked_in_numeric_order():
    rng = np.random.default_rng(0)
    for position in range(4):
        Path(folder := f"TCGA_CS_{position}_19960909").mkdir()
        for number in (1, 2, 10):
            stem = f"{folder}/{folder}_{number}"
            Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype="u1")).save(f"{stem}.tif")
            Image.new("L", (32, 32), 255 * (number == 10)).save(f"{stem}_mask.tif")
    assert [row["split"] for row in prepare("lgg")] == ["train", "test", "train"]
    assert voxels("images/CS_0.nii.gz").shape == (96, 96, 3, 3)
    assert voxels("masks/CS_0.nii.gz").mean((0, 1)).tolist() == [0, 0, 1]


def cheng_files():
    """Return each file's fields as HDF5 gives them. One of 184 people has eight IDs."""
    tumour = np.zeros((16, 16), "u1")
    tumour[:4, 8:] = 1  # MATLAB's top rows and right-hand columns.
    ids = [*(f"MR0001{letter}" for letter in ["", *"BCDEFGH"]), *map(str, range(1000, 1183))]
    pictures = {"image": (np.int16(tumour) * 3000 + 7).T, "tumorMask": tumour.T}
    return {
        f"{number}.mat": pictures | {"PID": np.array([[ord(c)] for c in source_id], "u2")}
        for number, source_id in enumerate(ids, 1)
    }


def check_cheng(rows):
    assert patients_by_split(rows) == {"train": 134, "public": 20, "test": 30}
    assert Counter(Counter(row["patient"] for row in rows).values()) == {1: 183, 6: 1}
    assert {row["site"] for row in rows if row["split"] == "train"} == {*"ABCD"}
    # A picture's top right is the patient's front left.
    expected = np.zeros((224, 224, 1), "u1")
    expected[112:, :56] = 1
    assert nib.aff2axcodes(nib.load(Path("cohort", rows[0]["mask"])).affine) == ("L", "P", "S")
    assert np.array_equal(voxels(rows[0]["mask"]), expected)
    assert np.array_equal(voxels(rows[0]["image"]), 255 * expected)


def test_cheng_slices_are_grouped_by_person(monkeypatch):
    files = cheng_files()
    for name in (*files, "cvind.mat"):
        Path(name).touch()
    monkeypatch.setattr("prepare_cheng.read_field", lambda path, field: files[path.name][field])
    check_cheng(prepare("cheng"))


def test_cheng_is_read_from_matlab_files():
    h5py = pytest.importorskip("h5py")
    for name, fields in cheng_files().items():
        with h5py.File(name, "w", userblock_size=512) as file:
            for field, values in fields.items():
                file[f"cjdata/{field}"] = values
    check_cheng(prepare("cheng"))


def test_hippocampus_volumes_are_paired_and_copied_unchanged():
    for folder in ("imagesTr", "labelsTr"):
        Path(folder).mkdir()
        Path(folder, "._hippocampus_001.nii.gz").touch()
        for number in (*range(1, 270, 2), *range(2, 40, 2)):
            Path(folder, f"hippocampus_{number:03}.nii.gz").write_text(f"{folder} {number}")
    rows = prepare("hippocampus")
    assert patients_by_split(rows) == {"train": 110, "test": 20}
    for row in rows:
        number, subject = int(row["image"][-10:-7]), int(row["patient"][1:])
        assert number in (2 * subject - 1, 2 * subject)
        assert Path("cohort", row["image"]).read_text() == f"imagesTr {number}"
        assert Path("cohort", row["mask"]).read_text() == f"labelsTr {number}"
    for patient, scans in Counter(row["patient"] for row in rows).items():
        assert scans == (2 if int(patient[1:]) < 20 else 1)


def acdc_patient(number, shape, box):
    Path(name := f"patient{number:03}").mkdir()
    Path(name, "Info.cfg").write_text("ED: 1\nES: 12\nGroup: DCM\nNbFrame: 30\n")
    for frame, label in (("01", 3), ("12", 1)):
        mask = np.zeros(shape, "u1")
        mask[box] = label
        for end, values in (("", np.where(mask, 500, 100).astype("i2")), ("_gt", mask)):
            nib.save(nib.Nifti1Image(values, np.eye(4)), f"{name}/{name}_frame{frame}{end}.nii.gz")


def test_acdc_hearts_are_cropped_about_the_centre():
    acdc_patient(1, (216, 156, 2), np.s_[100:130, 50:70])
    acdc_patient(2, (400, 352, 1), np.s_[184:244, 120:160])
    acdc_patient(5, (8, 8, 1), np.s_[:2])
    acdc_patient(20, (176, 176, 14), np.s_[80:110, 60:80])
    rows = prepare("acdc")
    people = [("P001", "B", "train"), ("P002", "C", "test"), ("P020", "B", "public")]
    assert [tuple(row.values())[:3] for row in rows] == sorted(2 * people)
    heart = np.zeros((176, 176), "u1")
    heart[80:110, 60:80] = 1
    for row, label, mm in zip(rows, [3, 1] * 3, [10] * 4 + [5] * 2, strict=True):
        assert np.array_equal(voxels(row["mask"])[..., -1], label * heart)
        assert np.array_equal(voxels(row["image"])[:, 10:166, 0], 51 + 204 * heart[:, 10:166])
        assert nib.load(Path("cohort", row["image"])).header.get_zooms() == (1.5, 1.5, mm)
    splits = Counter(map(import_module("prepare_acdc").split_of, range(1, 101)))
    assert splits == {"train": 65, "public": 10, "test": 14, None: 11}
    Path("patient001/patient001_frame12_gt.nii.gz").unlink()
    with pytest.raises(SystemExit, match="frame12_gt"):
        prepare("acdc")


def test_the_split_does_not_depend_on_the_order_of_files():
    deal, names = import_module("prepare_shared").deal, [*"abcdefgh"]
    assert deal(names, {"train": 4, "test": 2}) == deal(names[::-1], {"train": 4, "test": 2})


@pytest.mark.parametrize("cohort", ["lgg", "cheng", "hippocampus", "acdc"])
def test_a_folder_without_the_download_is_refused(cohort):
    with pytest.raises(SystemExit, match="holds (no|0) "):
        prepare(cohort)
    assert not Path("cohort").exists()
