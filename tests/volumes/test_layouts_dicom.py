import zlib
from pathlib import Path

import numpy as np
import pydicom
import pytest

from medpriv.volumes.manifest import mask_names, released_names
from tests.helpers import medpriv, read_csv
from tests.volumes.dicom_support import write_rtstruct, write_seg, write_series

SHAPE = (8, 8, 3)
SQUARE = [[(1.5, 1.5, 1), (5.5, 1.5, 1), (5.5, 5.5, 1), (1.5, 5.5, 1)]]


@pytest.fixture
def manifest(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*options, status=0, folder="export"):
        Path("cases.csv").unlink(missing_ok=True)
        assert medpriv("manifest", folder, "--output", "cases.csv", *options) == status
        rows = read_csv(Path("cases.csv")) if Path("cases.csv").exists() else []
        return rows, "".join(capsys.readouterr())

    return run


def series(folder, patient, description="Ax T2 FLAIR", *, outlined=False, **tags):
    values = np.random.default_rng(zlib.crc32(folder.encode())).uniform(1, 900, SHAPE)
    files = write_series(
        f"export/{folder}", values, patient=patient, description=description, **tags
    )
    if outlined:
        write_rtstruct(f"export/{folder}-rt.dcm", {"lesion": SQUARE}, files)
    return files


def folders(rows, column):
    return [Path(row[column]).parent.relative_to("export").as_posix() for row in rows]


def test_from_an_export_to_a_checked_manifest(manifest, capsys):
    labels = np.pad(np.ones((4, 4, 1)), [(2, 2), (2, 2), (1, 1)]).astype(np.uint8)
    for place, patient, study in (("x", "A7", "1.1"), ("y", "A7", "1.2"), ("z", "B9", "1.3")):
        series(f"{place}/1", patient, "T1 survey", StudyInstanceUID=study)
        series(f"{place}/2", patient, "t1_mprage", StudyInstanceUID=study, SeriesNumber=2)
        series(f"{place}/3", patient, "t1_mprage", StudyInstanceUID=study, ContrastBolusAgent="Gd")
        series(f"{place}/4", patient, StudyInstanceUID=study)
        drawn_on = series(f"{place}/5", patient, StudyInstanceUID=study)
        write_seg(f"export/masks/{study}.dcm", labels, drawn_on, ["Dr Who's"])
    rows, text = manifest("--site", "North")
    assert [row["patient"] for row in rows] == ["A7", "A7", "B9"]
    for name, number in (("t1", 2), ("t1ce", 3), ("flair", 5)):
        assert folders(rows, f"image_{name}") == [f"{place}/{number}" for place in "xyz"]
    assert [row["mask"] for row in rows] == [f"export/masks/1.{n}.dcm" for n in (1, 2, 3)]
    assert 't1: #2 "t1_mprage" x/2/' in text and 'not used: #1 "Ax T2 FLAIR" x/4/' in text
    notes, block = text.split("Your config needs")
    assert "Dr Who" in notes and "Dr Who" not in block and "Secret" not in text
    assert medpriv("check", "cases.csv") == 0
    Path("cases.csv").write_text(Path("cases.csv").read_text().replace("A7", "C3", 1))
    assert medpriv("check", "cases.csv") == 2
    assert "A7" in (error := capsys.readouterr().err) and "C3" in error and "B9" not in error


def test_the_user_settles_what_is_ambiguous(manifest):
    series("a/flair", "A", outlined=True)
    series("a/t1", "A", "T1", SeriesNumber=2)
    series("a/again", "A", "T1 repeat", SeriesNumber=3)
    series("a/odd", "A", "[cest]", SeriesNumber=4)
    assert "2 candidates for t1" in manifest(status=2)[1]
    for pattern, taken in (("t1", "t1"), ("rep", "again"), ("#3", "again"), ("[cest]", "odd")):
        assert folders(manifest("--sequence", f"t1={pattern}")[0], "image_t1") == [f"a/{taken}"]
    rows, text = manifest("--channels", "flair", "--dry-run")
    assert not rows and "Would write 1" in text


def test_without_descriptions_the_mask_names_the_series(manifest):
    series("a/1", "A", None)
    series("a/2", "A", None, outlined=True)
    assert folders(manifest()[0], "image") == ["a/2"]


@pytest.mark.parametrize("stand_in", ["", "Anonymous", "0000"])
def test_without_real_ids_the_paths_must_say_who_is_who(manifest, stand_in):
    for place in ("ann/1", "bob/1"):
        series(place, stand_in, outlined=True)
    assert "no real patient ID" in manifest(status=2)[1]
    rows, _ = manifest("--patient", "^([^/]+)/")
    assert [row["patient"] for row in rows] == ["ann", "bob"]
    assert folders(rows, "mask") == ["ann", "bob"]


def test_people_who_share_an_id_stay_one_patient(manifest):
    series("a", "X1", outlined=True, StudyInstanceUID="1.1", PatientSex="F")
    series("b", "X1", outlined=True, StudyInstanceUID="1.2", PatientSex="M")
    rows, text = manifest()
    assert [row["patient"] for row in rows] == ["X1", "X1"] and "differ in name, birth" in text


def test_only_a_patient_without_any_mask_becomes_public(manifest):
    born = {"PatientName": "Roe^Ann", "PatientBirthDate": "19700203"}
    series("a", "A1", outlined=True, **born)
    series("b", "B2", **born)
    series("c", "A1", StudyInstanceUID="1.2")
    series("d", "D4", outlined=True)
    series("d", "D4")  # Exported again, with new UIDs.
    series("e", "E5")
    series("f", "F6", outlined=True)
    mask = pydicom.dcmread("export/f-rt.dcm")
    mask.PatientID = "G7"
    mask.save_as("export/f-rt.dcm")
    series("g", "G7")
    rows, text = manifest("--unlabelled-are-public")
    assert "refers to no single series" in text and "another patient" in text
    assert {row["patient"]: row["split"] for row in rows} == {"A1": "train", "E5": "public"}


def test_no_tag_names_the_site_or_a_released_file(manifest):
    files = series("MRN55/flair", "MRN55", outlined=True)
    assert "--site" in manifest(status=2, folder="export/MRN55")[1]
    images = [files[0], files[0].parent, Path("export/open.nii.gz")]
    names = [name.as_posix() for name in released_names(images, mask_names(images))]
    assert names == ["dicom_0001.nii.gz", "dicom_0002.nii.gz", "open.nii.gz"]
