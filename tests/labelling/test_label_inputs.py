import json
import re
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from medpriv.labelling.inputs import find_scans

pytestmark = pytest.mark.usefixtures("in_own_folder")


def save(*names, channels=1):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        nib.Nifti1Image(np.ones((2, 2, 2, channels), "uint8"), np.eye(4)).to_filename(path)


def find(*channels):
    return find_scans([Path("set")], Path("out"), channels)


def describe(*channels):
    Path("set/dataset.json").write_text(json.dumps({"channel_names": dict(enumerate(channels))}))


@pytest.mark.parametrize(
    ("name", "doubt"),
    [
        ("b_T1", " t1,"),
        ("b_dwi_b1000", " dwi,"),
        ("T2/b", " t2,"),
        ("a_flair_ph", " _ph "),
        ("a_flair_ROI1", " _ROI1 "),
        ("a_flair_Eq_1", " _Eq_1 "),
        ("a_flair_mask", " mask"),
        ("b_T2_FLAIR_3mm", ""),
        ("b", ""),
    ],
)
def test_a_file_that_is_named_as_something_else_gets_a_warning(name, doubt):
    save("set/a_flair.nii", f"set/{name}.nii")
    warnings = {str(scan.images[0]): scan.warning for scan in find("flair")}
    assert not warnings["set/a_flair.nii"]
    assert doubt in warnings[f"set/{name}.nii"] and bool(doubt) == any(warnings.values())


def test_numbered_files_follow_the_dataset_json_above_them():
    save(*(f"set/imagesTs/a_{number:04}.nii" for number in range(3)))
    describe("T2-FLAIR", "ADC", "T1w")
    for channels, numbers in ((["t1", "flair"], "20"), (["adc"], "1")):
        (scan,) = find(*channels)
        assert [image.stem[-1] for image in scan.images] == list(numbers)
        assert not scan.fault and not scan.warning
    (scan,) = find("t2", "adc", "t1")
    assert "t2-flair, adc, t1" in scan.warning


def test_channels_in_one_file_are_checked_against_dataset_json():
    save("set/imagesTs/a.nii", channels=2)
    describe("FLAIR", "T1w")
    assert "t1, flair" in find("t1", "flair")[0].warning
    assert not find("flair", "t1")[0].warning and not find("channel0", "channel1")[0].warning
    Path("set/dataset.json").write_text("{")
    assert "dataset.json: " in find("flair", "t1")[0].warning


def test_a_linked_folder_is_labelled_under_the_links_name():
    save("set/a/flair.nii", "archive/2021/flair.nii")
    Path("set/b").symlink_to(Path("archive/2021").absolute())
    assert [str(scan.mask) for scan in find("flair")] == [
        "out/a/flair.nii.gz",
        "out/b/flair.nii.gz",
    ]


def test_each_kind_of_file_that_is_no_scan_is_mentioned(caplog):
    save("set/a.nii")
    for name in ("a.json", "b.json", "b.mgz", "c.dcm", "d.nrrd", "e.mha", ".hidden"):
        Path("set", name).write_text("no")
    assert [scan.images[0].name for scan in find("flair")] == ["a.nii", "d.nrrd", "e.mha"]
    named = [re.search(r"set/[\w.]+", message)[0] for message in caplog.messages]
    assert named == ["set/a.json", "set/b.mgz", "set/c.dcm"]
