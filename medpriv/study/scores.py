"""Scoring a finished model and its labels. Scores steer nothing."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from medpriv.segmentation.metrics import dice_by_patient
from medpriv.segmentation.model import Segmenter
from medpriv.study.context import Context
from medpriv.study.styles import Styles
from medpriv.volumes.geometry import Array
from medpriv.volumes.manifest import mask_names
from medpriv.volumes.scans import read_image


def score_study(
    context: Context, model: Segmenter, styles: Styles | None = None
) -> dict[str, dict[str, Any]]:
    """Score the model on ``test``, and released labels against public masks, where they exist."""
    classes = len(context.task.classes)
    scores = {"test": dice_by_patient(_test_masks(context, model, {}), classes)}
    scores["labels"] = score_labels(context)
    if styles and styles.students:
        own = {site: styles.students[style] for site, style in styles.of_site.items()}
        scores["styles"] = dice_by_patient(_test_masks(context, model, own), classes)
    return {
        name: {"dice": fmean(patients.values()), "patients": patients}
        for name, patients in scores.items()
        if patients
    }


def score_labels(context: Context) -> dict[str, float]:
    return dice_by_patient(_released_labels(context), len(context.task.classes))


def _test_masks(
    context: Context, model: Segmenter, of_site: Mapping[str, Segmenter]
) -> Iterator[tuple[str, Array, Array]]:
    cases = context.manifest.split("test")
    for done, case in enumerate(cases, 1):
        assert case.mask is not None
        values, grid = read_image(case.images)
        truth = context.task.read_mask(case.mask, grid)
        yield case.patient, of_site.get(case.site, model).segment(values, grid), truth
        context.progress("Scoring", done, len(cases))


def _released_labels(context: Context) -> Iterator[tuple[str, Array, Array]]:
    folder, cases = context.folder.draft / "labels", context.manifest.split("public")
    if not folder.exists():
        return
    for case, name in zip(cases, mask_names([case.images[0] for case in cases]), strict=True):
        if case.mask and (folder / name).exists():
            _, grid = read_image(case.images)
            masks = (context.task.read_mask(p, grid) for p in (folder / name, case.mask))
            yield case.patient, next(masks), next(masks)
