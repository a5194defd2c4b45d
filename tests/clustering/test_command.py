import nibabel as nib
import nrrd
import numpy as np
import pytest

from medpriv.clustering.raters import read_raters
from tests.clustering.support import dice, masks
from tests.helpers import medpriv, read_csv, write_rows

TRUTH, REPORTS = masks(0, cases=4)
AFFINE = np.diag([-2.0, 2, 3, 1])


def save(path, mask, affine=AFFINE):
    nib.Nifti1Image(np.uint8(mask[..., None]), affine).to_filename(path)
    return path.name


def load(path):
    return np.asarray(nib.load(path).dataobj)[..., 0] > 0


@pytest.fixture
def raters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        {"case": f"0{n}", "rater": f"R{k}", "mask": save(tmp_path / f"{n}_{k}.nii", REPORTS[n, k])}
        for n, k in np.ndindex(4, 6)
    ]
    return write_rows(tmp_path / "raters.csv", rows[:-1])


@pytest.mark.slow
def test_fitting_labelling_and_refitting_with_a_correction(raters, tmp_path, capsys):
    assert medpriv("cluster", raters, "--output", "a") == 0
    assert "NOT PRIVATE" in capsys.readouterr().out and (tmp_path / "a/styles.png").is_file()
    row = read_csv(tmp_path / "a/raters.csv")[1]
    wide = max(["style1", "style2"], key=lambda style: float(row[style]))
    assert dice(load(f"a/{wide}/01.nii.gz"), TRUTH[1, 1]) > 0.93
    assert np.array_equal(nib.load(f"a/{wide}/01.nii.gz").affine, AFFINE)
    assert medpriv("cluster", raters, "--output", "a") == 2
    assert medpriv("cluster", raters, "--model", "a", "--output", "b") == 0
    assert np.array_equal(load(f"a/{wide}/03.nii.gz"), load(f"b/{wide}/03.nii.gz"))
    fix = {"case": "01", "rater": "R1", "mask": save(tmp_path / "fixed.nii", TRUTH[1, 1])}
    more = ["--refit", "--corrections", write_rows(tmp_path / "fixes.csv", [fix])]
    assert medpriv("cluster", raters, "--model", "a", "--output", "c", *more) == 0
    assert np.array_equal(load(f"c/{wide}/01.nii.gz"), TRUTH[1, 1])


@pytest.mark.parametrize(
    "change", [(REPORTS[2, 3, :30], 2 * AFFINE), (REPORTS[2, 3], np.diag([-1, 1, 1, 1]))]
)
def test_a_mask_on_another_grid_is_named(raters, tmp_path, capsys, change):
    save(tmp_path / "2_3.nii", *change)
    assert medpriv("cluster", raters, "--output", "a") == 2
    error = capsys.readouterr().err
    assert "2_3.nii" in error and "largest mask" in error and not (tmp_path / "a").exists()


@pytest.mark.slow
def test_numbers_boxes_and_names_change_nothing(raters, tmp_path):
    assert medpriv("cluster", raters, "--output", "plain") == 0
    for n, k in np.ndindex(4, 6):
        rows = np.flatnonzero(REPORTS[n, k].any(1))[-1] + 1 if k == 0 else None
        save(tmp_path / f"{n}_{k}.nii", REPORTS[n, k, :rows] * np.uint8(53))
    names = {"00": "a", "01": "a.nii.gz", "02": "Müller", "03": "../x"}
    write_rows(raters, [row | {"case": names[row["case"]]} for row in read_csv(raters)])
    assert medpriv("cluster", raters, "--output", "odd") == 0
    assert medpriv("cluster", raters, "--model", "odd", "--output", "again") == 0
    assert read_csv(tmp_path / "odd/raters.csv") == read_csv(tmp_path / "plain/raters.csv")
    for plain, name in (names | {"03": "%2E.%2Fx"}).items():
        written = np.asarray(nib.load(f"again/style1/{name}.nii.gz").dataobj)[..., 0]
        assert np.array_equal(written, 53 * load(f"plain/style1/{plain}.nii.gz"))


@pytest.mark.parametrize(("number", "warning"), [(0, "R0 is empty"), (2, "R0 never uses label 1")])
def test_a_rater_who_saves_masks_otherwise_is_named(raters, tmp_path, caplog, number, warning):
    for n in range(4):
        save(tmp_path / f"{n}_0.nii", REPORTS[n, 0] * np.uint8(number))
    assert medpriv("cluster", raters, "--output", "a", "--styles", 1) == 0
    assert warning in caplog.text


def test_the_table_of_cases_names_blunders_and_unread_styles(raters, tmp_path):
    save(tmp_path / "1_2.nii", 0 * REPORTS[1, 2])
    rows = [r for r in read_csv(raters) if r["case"] != "02" or r["rater"] in ("R0", "R2")]
    assert medpriv("cluster", write_rows(raters, rows), "--output", "a", "--styles", 3) == 0
    table = read_csv(tmp_path / "a/cases.csv")
    assert [row["left_out"] for row in table] == ["", "R2 (empty)", "", ""]
    assert sorted(table[2][f"style{n}"] for n in (1, 2, 3)) == ["copy", "derived", "drawn"]


def test_a_users_table_is_not_overwritten(raters):
    before = raters.read_bytes()
    assert medpriv("cluster", raters, "--output", ".") == 2 and raters.read_bytes() == before


def test_an_absurd_number_of_styles_is_refused(raters, capsys):
    assert medpriv("cluster", raters, "--styles", 10**15, "--output", "a") == 2
    assert "styles" in capsys.readouterr().err


def test_named_segments_are_matched_by_name_whatever_their_numbers(tmp_path):
    truth = np.zeros((8, 8, 4), np.uint8)
    truth[1:4], truth[5:7] = 1, 2
    for rater, (core, edema) in {"a": (1, 2), "b": (2, 1)}.items():
        header = {"space": "RAS", "space directions": np.eye(3), "space origin": np.zeros(3)}
        for at, (name, number) in enumerate({"core": core, "edema": edema}.items()):
            header |= {f"Segment{at}_Name": name, f"Segment{at}_LabelValue": str(number)}
            header[f"Segment{at}_Layer"] = "0"
        values = np.array([0, core, edema], np.uint8)[truth]
        nrrd.write(str(tmp_path / f"{rater}.seg.nrrd"), values, header)
    (tmp_path / "masks.csv").write_text("case,rater,mask\n1,a,a.seg.nrrd\n1,b,b.seg.nrrd\n")
    (case,) = read_raters(tmp_path / "masks.csv")
    assert all(np.array_equal(case.read(path), truth) for path in case.masks.values())
