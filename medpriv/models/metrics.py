"""Dice, with each patient's scans pooled as if they were one volume."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy import ndimage

from medpriv.report.scores import ClassScore
from medpriv.volumes.geometry import Array
from medpriv.volumes.scans import IGNORED, Task


@dataclass(kw_only=True)
class Overlap:
    """The voxel counts behind one class's Dice, which is 1 if neither mask holds the class."""

    shared: int = 0
    sizes: int = 0
    #: The true mask's connected pieces, and how many of them the prediction touches.
    lesions: int = 0
    found: int = 0

    @property
    def dice(self) -> float:
        return 2 * self.shared / self.sizes if self.sizes else 1.0

    def add(self, predicted: Array, true: Array) -> None:
        self.shared += int((predicted & true).sum())
        self.sizes += int(predicted.sum() + true.sum())
        pieces, count = ndimage.label(true, np.ones((3,) * true.ndim))
        self.lesions += count
        self.found += len(np.unique(pieces[predicted & true]))


def masks_to_score(predicted: Array, true: Array, task: Task) -> tuple[list[Array], list[Array]]:
    """Return each class's mask in both. Where nothing was annotated, no prediction counts."""
    if task.ignore is not None:
        predicted = predicted * (true != IGNORED)
    return task.class_masks(predicted), task.class_masks(true)


def overlaps_by_patient(
    scans: Iterable[tuple[str, Array, Array]], task: Task
) -> dict[str, list[Overlap]]:
    """Pool (patient, prediction, truth) triples into each patient's counts for each class."""
    overlaps: dict[str, list[Overlap]] = defaultdict(lambda: [Overlap() for _ in task.classes])
    for patient, predicted, true in scans:
        for overlap, *masks in zip(
            overlaps[patient], *masks_to_score(predicted, true, task), strict=True
        ):
            overlap.add(*masks)
    return dict(overlaps)


def mean_dice(by_class: Iterable[Overlap]) -> float:
    """A patient's score: the mean over the classes that either mask holds."""
    return fmean([overlap.dice for overlap in by_class if overlap.sizes] or [1.0])


def class_score(patients: Sequence[Overlap]) -> ClassScore:
    """Average one class over the patients in whom either mask holds it."""
    held = [overlap.dice for overlap in patients if overlap.sizes]
    found, lesions = sum(o.found for o in patients), sum(o.lesions for o in patients)
    return ClassScore(fmean(held or [1.0]), len(held), found, lesions - found)


def dice_by_patient(scans: Iterable[tuple[str, Array, Array]], task: Task) -> dict[str, float]:
    return {name: mean_dice(own) for name, own in overlaps_by_patient(scans, task).items()}
