"""A class that no patient has: the operator hears of it, and nobody else; no model draws it."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from torch.nn import functional

from medpriv import load_model
from medpriv.features.directions import absent_classes
from medpriv.methods.pate.evidence import weigh
from medpriv.models.painting import Painter
from medpriv.volumes.store import StoredScan
from tests.helpers import on_backbone, read_rows, task_of, train
from tests.methods.cascade.support import phantoms, run_cascade, settings
from tests.rounds.support import coordinate, site, spent

CLASSES = "--data.classes", "{lesion: 1, necrosis: 2}"


def drawn(run, cohort):
    model = load_model(run / "release/model")
    rows = (row for row in read_rows(cohort) if row["split"] == "test")
    return {int(n) for row in rows for n in np.unique(model.label(row["image"]).dataobj)}


def test_a_dry_run_names_the_class(config, tmp_path, capsys):
    for _ in range(2):  # The second time, the files' checks are remembered.
        assert train(config, tmp_path / "run", *CLASSES, "--dry-run") == 0
        assert "necrosis" in (shown := capsys.readouterr().err) and "lesion" not in shown


def test_a_site_hears_of_its_empty_masks_and_answers_like_any_other(apart, caplog):
    apart()
    rows = read_rows(manifest := Path("sites/SiteA/cases.csv").absolute())
    text = manifest.read_text()
    for number, row in enumerate(rows):
        mask = nib.load(row["mask"])
        nib.Nifti1Image(np.zeros(mask.shape, "u1"), mask.affine).to_filename(f"{number}.nii")
        text = text.replace(row["mask"], str(Path(f"{number}.nii").absolute()))
    manifest.write_text(text)
    assert coordinate() == site("SiteB", "--dry-run") == 0 and "empty" not in caplog.text
    assert site("SiteA", "--dry-run") == 0 and "empty" in caplog.text and not spent("SiteA")
    assert site("SiteA") == 0 and b"empty" not in Path("answers/SiteA.medpriv").read_bytes()


@pytest.mark.parametrize("painting", [[], ["--painting.pretraining_steps", 0]])
def test_a_probe_does_not_draw_it(config, cohort, backbone, tmp_path, repeatable_keys, painting):
    options = *on_backbone(backbone), *CLASSES, "--privacy.epsilon", 200, *painting
    assert train(config, tmp_path / "run", *options) == 0
    assert drawn(tmp_path / "run", cohort) == {0, 1}


@pytest.mark.parametrize(("noise", "least"), [(0.005, 0.98), (0.03, 0.9), (0.2, 0)])
def test_a_faint_class_is_not_taken_for_an_absent_one(noise, least):
    generator = torch.Generator().manual_seed(0)
    true = functional.normalize(torch.randn(3, 128, generator=generator))
    true *= torch.tensor([[0.5], [0.35], [0]])
    tries = true + noise * torch.randn(300, 3, 128, generator=generator)
    rates = torch.stack([absent_classes(means, noise) for means in tries]).float().mean(0)
    assert rates[:2].max() <= 0.01 and rates[2] >= least


def test_teachers_who_draw_none_of_it_overrule_only_a_painted_start():
    votes, starts = torch.tensor([[0.8, 0.0]] * 4), torch.tensor([[0.5, 0.01]] * 4)
    for noise, trained, is_kept in ((0.05, False, False), (0.05, True, True), (2, False, True)):
        verdict = weigh(votes, starts, noise, trained=trained)
        assert verdict.from_start[:, 1].tolist() == [is_kept] * 4


def test_it_is_not_painted_for_a_student(tmp_path):
    labels, image = torch.zeros(48, 48, 1, dtype=torch.uint8), torch.zeros(1, 48, 48, 1)
    labels[20:30, 20:30] = 2
    painter = Painter.for_task(task_of(3), {}, (15, 25), (2, 2))
    painter = painter.taught_by([StoredScan.create(tmp_path, image, labels)])
    batch = {"image": torch.zeros(8, 1, 48, 48), "label": torch.zeros(8, 1, 48, 48)}
    assert painter(batch, np.random.default_rng(0))["label"].unique().tolist() == [0, 2]


@pytest.mark.slow
def test_a_cascade_does_not_draw_it(config, backbone, tmp_path):
    cohort = phantoms(tmp_path)
    own = {"data.cases": cohort, "data.classes": CLASSES[1], "privacy.epsilon": 200}
    run_cascade(config, tmp_path / "run", settings(backbone, **own), choice=1)
    assert drawn(tmp_path / "run", cohort) == {0, 1}
