import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage, spatial

from medpriv.cli.terminal import console
from tests.helpers import medpriv, read_csv, write_rows

SPACING = np.array([1.0, 2, 3])


def save(path, labels):
    path.parent.mkdir(exist_ok=True)
    nib.Nifti1Image(np.uint8(labels), np.diag([*SPACING, 1])).to_filename(path)


def test_scores_match_brute_force_and_a_missing_prediction_is_named(tmp_path, capsys):
    true, predicted = np.zeros((2, 12, 12, 12))
    true[2:8, 2:8, 2:8], predicted[4:11, 3:8, 2:6], true[10, 10, 10] = 1, 1, 2
    save(tmp_path / "true/m.nii.gz", true)
    row = {
        "patient": "007",
        "site": "A",
        "split": "test",
        "image": "a.nii",
        "mask": "true/m.nii.gz",
    }
    command = ["evaluate", "--cases", write_rows(tmp_path / "cases.csv", [row])]
    command += ["--predictions", tmp_path / "masks", "--output", tmp_path / "scores.csv"]
    assert medpriv(*command) == 2
    assert "a.nii.gz" in capsys.readouterr().err
    save(tmp_path / "masks/a.nii.gz", predicted)
    assert medpriv(*command) == 0
    found, missed = read_csv(tmp_path / "scores.csv")
    surfaces = (np.argwhere(m & ~ndimage.binary_erosion(m)) for m in (true == 1, predicted == 1))
    distances = spatial.distance.cdist(*(surface * SPACING for surface in surfaces))
    ways = [distances.min(axis) for axis in (0, 1)]
    expected = [
        2 * 80 / (216 + 140),
        max(np.percentile(w, 95) for w in ways),
        np.hstack(ways).mean(),
    ]
    assert [float(v) for v in list(found.values())[3:6]] == pytest.approx(expected, abs=1e-3)
    assert (missed["patient"], missed["dice"], missed["pieces_missed"]) == ("'007", "0.0", "1")
    assert float(missed["hd95_mm"]) == pytest.approx(np.linalg.norm(12 * SPACING), abs=1e-3)
    assert (found["pieces_found"], found["pieces_missed"]) == ("1", "0")
    volumes = [float(found[f"{name}_ml"]) for name in ("true", "predicted", "volume_error")]
    assert volumes == pytest.approx([216 * 0.006, 140 * 0.006, 76 * 0.006])
    save(tmp_path / "a.nii", 1 + true)
    nib.Nifti1Image(np.uint8(predicted), np.diag([3, 2, 1, 1])).to_filename(
        tmp_path / "masks/a.nii.gz"
    )
    assert medpriv(*command) == 2 and "a.nii.gz: " in capsys.readouterr().err


def test_names_stay_whole_and_errors_in_volume_do_not_cancel(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(console, "_width", 80)
    sites, rows = (
        [f"Universitaetsklinikum_Schleswig_Holstein_{end}" for end in ("Nord", "Sued")],
        [],
    )
    for site, size in zip(sites, (3, 7), strict=True):
        for folder, length in (("true", 5), ("masks", size)):
            save(tmp_path / folder / f"{size}.nii.gz", np.indices((10, 10, 10))[0] < length)
        files = {"image": f"{size}.nii", "mask": f"true/{size}.nii.gz"}
        rows.append({"patient": f"{site}_patient", "site": site, "split": "test"} | files)
    cases = write_rows(tmp_path / "cases.csv", rows)
    assert medpriv("evaluate", "--cases", cases, "--predictions", tmp_path / "masks") == 0
    shown = capsys.readouterr().out
    assert [shown.count(site) for site in sites] == [3, 3] and "lesion" not in shown.lower()
    overall = [line.split() for line in shown.splitlines() if line.split()[:1] == ["All"]]
    assert list(map(float, overall[1][2:5])) == [3, 3, 1.2]
