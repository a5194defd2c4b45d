"""Scoring a finished model and its labels. Scores steer nothing."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from medpriv.segmentation.metrics import dice_by_patient
from medpriv.segmentation.model import Segmenter
from medpriv.study.context import Context
from medpriv.volumes.geometry import Array
from medpriv.volumes.manifest import mask_names
from medpriv.volumes.scans import read_image, read_mask


def score_study(context: Context, model: Segmenter) -> dict[str, dict[str, Any]]:
    """Score the model on ``test``, and released labels against public masks, where they exist."""
    test = dice_by_patient(_test_masks(context, model), len(context.task.classes))
    scores = {"test": test, "labels": score_labels(context)}
    return {
        name: {"dice": fmean(patients.values()), "patients": patients}
        for name, patients in scores.items()
        if patients
    }


def score_labels(context: Context) -> dict[str, float]:
    return dice_by_patient(_released_labels(context), len(context.task.classes))


def _test_masks(context: Context, model: Segmenter) -> Iterator[tuple[str, Array, Array]]:
    cases = context.manifest.split("test")
    for done, case in enumerate(cases, 1):
        assert case.mask is not None
        values, grid = read_image(case.images)
        truth = read_mask(case.mask, grid, len(context.task.classes))
        yield case.patient, model.segment(values, grid), truth
        context.progress("Scoring", done, len(cases))


def _released_labels(context: Context) -> Iterator[tuple[str, Array, Array]]:
    folder, cases = context.folder.draft / "labels", context.manifest.split("public")
    if not folder.exists():
        return
    for case, name in zip(cases, mask_names([case.images[0] for case in cases]), strict=True):
        if case.mask and (folder / name).exists():
            _, grid = read_image(case.images)
            masks = (
                read_mask(p, grid, len(context.task.classes)) for p in (folder / name, case.mask)
            )
            yield case.patient, next(masks), next(masks)
