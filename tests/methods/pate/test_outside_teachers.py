import math
import re
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from medpriv.methods.pate.teachers import Teacher
from medpriv.privacy.randomness import Randomness
from medpriv.rounds.loop import Loop
from medpriv.volumes.formats import read_volume
from medpriv.volumes.formats.nifti import write_nifti
from tests.helpers import masks_below, medpriv, read_rows, read_statement, train, write_rows


@pytest.fixture
def outside(cohort, tmp_path):
    """Two teachers at each site, who draw the public scans' true masks."""
    rows = read_rows(cohort)
    for site in ("SiteA", "SiteB"):
        own = sorted({r["patient"] for r in rows if (r["site"], r["split"]) == (site, "train")})
        for teacher in ("fold 0", "fold 1"):
            shutil.copytree(cohort.parent / "masks/public", tmp_path / "own" / site / teacher)
        table = [{"patient": name, "teacher": f"fold {n % 2}"} for n, name in enumerate(own)]
        write_rows(tmp_path / "own" / site / "teachers.csv", table)
    return ["--teachers.outside", tmp_path / "own", "--teachers.per_site", 2]


@pytest.mark.parametrize("confidence", [1, 0.75])
def test_the_same_votes_give_the_same_release(
    confidence, outside, config, cohort, tmp_path, monkeypatch
):
    def predict(self, scans):
        for path in sorted(cohort.parent.glob("masks/public/*")):
            values, grid = read_volume(path)
            yield torch.from_numpy(confidence * grid.to_ras(values)).movedim(3, 0)

    for path in tmp_path.glob("own/*/*/*.nii.gz"):
        values, grid = read_volume(path)
        write_nifti(path, confidence * values[..., 0], grid)
    noise = lambda _, shape: torch.from_numpy(np.random.default_rng(0).normal(0, 0.02, shape))  # noqa: E731
    monkeypatch.setattr(Randomness, "normal", noise)
    monkeypatch.setattr(Teacher, "predict", predict)
    votes, merge = [], Loop._open
    monkeypatch.setattr(Loop, "_open", lambda *given: votes.append(merge(*given)) or votes[-1])
    ours, theirs, common = tmp_path / "a", tmp_path / "b", ["--seed", 1, "--privacy.epsilon", 900]
    assert train(config, ours, *common, *outside[2:]) == 0
    monkeypatch.setenv("MEDPRIV_HOME", str(tmp_path / "other"))
    assert train(config, theirs, *common, *outside) == 0

    assert torch.equal(votes[0].total, votes[1].total)
    for name in masks_below(ours / "release"):
        first, second = (nib.load(run / "release" / name).get_fdata() for run in (ours, theirs))
        assert first.any() and np.array_equal(first, second)
    weights = (load_file(run / "release/model/weights.safetensors") for run in (ours, theirs))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    built_in, stated = read_statement(ours), read_statement(theirs)
    assert built_in["sites"] == stated["sites"] and "outside_teachers" not in built_in
    assert stated["outside_teachers"] and len(stated["limits"]) == len(built_in["limits"]) + 1
    assert not list(theirs.rglob("deal.json"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("PHANTOM0000,fold 1", "trained both fold 0 and fold 1"),
        ("phantom0004,fold 1", "not one of this site's train patients"),
        ("twin", "one folder"),
        ("missing", "holds 0 masks for phantom0006_0.nii.gz"),
        ("moved", "position differs"),
        ("count", "lists 2 teacher(s)"),
    ],
)
def test_faults_are_refused_before_any_spending(
    change, cause, outside, config, tmp_path, home, capsys
):
    table, mask = (
        tmp_path / "own/SiteA/teachers.csv",
        tmp_path / "own/SiteB/fold 1/phantom0006_0.nii.gz",
    )
    if "," in change:
        table.write_text(table.read_text() + change)
    elif change == "twin":
        table.write_text(table.read_text().replace("fold 1", "fold 0/"))
    elif change == "missing":
        mask.unlink()
    elif change == "moved":
        image = nib.load(mask)
        nib.save(nib.Nifti1Image(image.get_fdata(), image.affine + 3 * np.eye(4, k=3)), mask)
    else:
        outside[-1] = 3
    assert train(config, tmp_path / "run", *outside) == 2
    assert cause in capsys.readouterr().err and not list(home.rglob("*.ledger"))


def test_the_dry_run_says_how_many_teachers_would_be_enough(outside, config, tmp_path, capsys):
    assert train(config, tmp_path / "run", *outside, "--dry-run") == 0
    # Two scans, two sites and shared teachers each make the noise √2 times 0.603.
    enough = math.ceil(0.603 * 2**1.5 / 0.13)
    assert re.search(rf"\b{enough} teachers\D+4\b", capsys.readouterr().out)


def test_sites_elsewhere_answer_with_their_own_teachers(outside, apart, tmp_path):
    apart(**{"teachers.outside": outside[1], "teachers.per_site": 2})
    command = ["coordinate", "--config", "coordinator.yaml", "--teachers.outside", "true"]
    assert medpriv(*command) == 0
    for site in ("SiteA", "SiteB"):
        own = ["--config", f"sites/{site}/site.yaml", "--output", f"answers/{site}.medpriv"]
        assert medpriv("site", "run/request.medpriv", *own, "--yes") == 0
    assert medpriv(*command, "--answers", "answers") == 0
    assert read_statement(tmp_path / "run")["outside_teachers"]
