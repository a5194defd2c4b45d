"""Scoring a finished model and its labels. Scores steer nothing."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from statistics import fmean

from medpriv.coordinator.method import Product
from medpriv.models.metrics import class_score, mean_dice, overlaps_by_patient
from medpriv.models.model import Segmenter
from medpriv.report.scores import Score
from medpriv.study.wiring import Wiring
from medpriv.support.files import write_json
from medpriv.volumes.geometry import Array
from medpriv.volumes.scans import read_image

_FORMAT = 1


def write_scores(wiring: Wiring, product: Product) -> dict[str, Score]:
    """Score the model on ``test``, and released labels against public masks, where they exist.

    Each patient's Dice stays in ``private/``. The means are returned.
    """
    if (model := product.model) is None:
        return {}
    masks = {"test": _test_masks(wiring, model, {}), "labels": _released_labels(wiring)}
    if (styles := product.styles).students:
        own = {site: styles.students[style] for site, style in styles.of_site.items()}
        masks["styles"] = _test_masks(wiring, model, own)
    scores, content, classes = {}, {}, wiring.task.classes
    for name, scans in masks.items():
        if overlaps := overlaps_by_patient(scans, wiring.task):
            patients = {patient: mean_dice(own) for patient, own in overlaps.items()}
            by_class = map(class_score, zip(*overlaps.values(), strict=True))
            scores[name] = Score(
                fmean(patients.values()), dict(zip(classes, by_class, strict=True))
            )
            content[name] = asdict(scores[name]) | {"patients": patients}
    write_json(wiring.folder.private / "scores.json", {"format": _FORMAT, **content})
    return scores


def _test_masks(
    wiring: Wiring, model: Segmenter, of_site: Mapping[str, Segmenter]
) -> Iterator[tuple[str, Array, Array]]:
    cases = wiring.manifest.split("test")
    for done, case in enumerate(cases, 1):
        assert case.mask is not None
        values, grid = read_image(case.images)
        truth = wiring.task.read_mask(case.mask, grid)
        yield case.patient, of_site.get(case.site, model).segment(values, grid), truth
        wiring.progress("Scoring", done, len(cases))


def _released_labels(wiring: Wiring) -> Iterator[tuple[str, Array, Array]]:
    folder, cases = wiring.folder.draft / "labels", wiring.manifest.split("public")
    # Labels that a model drew after it was pretrained on these very masks would score too well.
    if not folder.exists() or wiring.config.data.public_masks_are_usable:
        return
    for case, name in zip(cases, wiring.public.label_names, strict=True):
        if case.mask and (folder / name).exists():
            _, grid = read_image(case.images)
            masks = (wiring.task.read_mask(p, grid) for p in (folder / name, case.mask))
            yield case.patient, next(masks), next(masks)
