"""Scoring a folder of predicted masks against a manifest's masks."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from monai.metrics.utils import get_edge_surface_distance
from nibabel.affines import voxel_sizes

from medpriv._errors import MedprivError
from medpriv._progress import Progress, no_progress
from medpriv.volumes.geometry import Array
from medpriv.volumes.label_map import LabelMap
from medpriv.volumes.manifest import Case, raise_faults
from medpriv.volumes.nifti import find_nifti_files, nifti_stem, read_nifti
from medpriv.volumes.scans import read_numbers, to_classes
from medpriv.volumes.sequences import split_name


@dataclass
class Score:
    """One class of one patient, pooled over their scans."""

    site: str
    patient: str
    label: str
    shared: int = 0
    sizes: int = 0
    #: For each scan where both masks hold the class: its HD95 and mean surface distance in mm.
    distances: list[tuple[float, float]] = field(default_factory=list)

    @property
    def numbers(self) -> list[float | None]:
        dice = 2 * self.shared / self.sizes if self.sizes else 1.0
        return [dice, *(mean_of(scan[kind] for scan in self.distances) for kind in (0, 1))]

    def add(self, predicted: Array, true: Array, spacing: Sequence[float]) -> None:
        self.shared += int((predicted & true).sum())
        self.sizes += int(predicted.sum() + true.sum())
        if predicted.any() and true.any():
            self.distances.append(_surface_distances(predicted, true, spacing))


def evaluate(
    cases: Sequence[Case],
    folder: Path,
    named: tuple[Sequence[str], LabelMap] | None = None,
    progress: Progress = no_progress,
) -> list[Score]:
    """Without ``named`` classes, each number found in any mask is a class."""
    files = defaultdict(list)
    for file in find_nifti_files(folder):
        files[nifti_stem(file.name)].append(file)
    scores: dict[tuple[str, str], Score] = {}
    faults = []
    for done, case in enumerate(cases, 1):
        try:
            for label, predicted, true, spacing in _class_masks(
                case, _prediction(case, folder, files), named
            ):
                key = (case.patient, label)
                scores.setdefault(key, Score(case.site, *key)).add(predicted, true, spacing)
        except MedprivError as error:
            faults.append(str(error))
        progress("Scoring", done, len(cases))
    raise_faults(faults)
    labels = named[0] if named else sorted({label for _, label in scores}, key=int) or ["1"]
    people = {case.patient: case.site for case in cases}
    return [
        scores.get((patient, label), Score(site, patient, label))
        for patient, site in people.items()
        for label in labels
    ]


def mean_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _prediction(case: Case, folder: Path, files: dict[str, list[Path]]) -> Path:
    """Find the file named as the scan, its case or its mask, in the most alike folder."""
    image = case.images[0].absolute()
    assert case.mask is not None
    whole = split_name(image, ["first"])
    names = [
        nifti_stem(image.name),
        *([whole[0] or image.parent.name] if whole else []),
        nifti_stem(case.mask.name),
    ]
    for name in names:
        depths = {}
        for file in files.get(name, ()):
            below = file.parent.relative_to(folder).parts
            pairs = zip(reversed(below), reversed(image.parent.parts), strict=False)
            if all(ours == theirs for ours, theirs in pairs):
                depths[file] = len(below)
        if depths:
            return max(depths, key=depths.__getitem__)
    raise MedprivError(
        f"{folder}: no prediction named {names[0]}.nii.gz for patient {case.patient}."
    )


def _class_masks(
    case: Case, prediction: Path, named: tuple[Sequence[str], LabelMap] | None
) -> Iterator[tuple[str, Array, Array, Sequence[float]]]:
    assert case.mask is not None
    _, grid = read_nifti(prediction)
    masks = [read_numbers(path, grid) for path in (prediction, case.mask)]
    if named:
        masks = [
            to_classes(p, m, named[1]) for p, m in zip((prediction, case.mask), masks, strict=True)
        ]
        labels = dict(enumerate(named[0], 1))
    else:
        masks = [mask if (mask % 255).any() else mask // 255 for mask in masks]
        labels = {int(n): str(n) for mask in masks for n in np.unique(mask[mask > 0])}
    for number, name in labels.items():
        yield name, masks[0] == number, masks[1] == number, voxel_sizes(grid.affine).tolist()


def _surface_distances(
    first: Array, second: Array, spacing: Sequence[float]
) -> tuple[float, float]:
    # In a single slice every voxel would count as surface.
    sizes = [size for size, length in zip(spacing, first.shape, strict=True) if length > 1]
    one, other = (torch.from_numpy(mask.squeeze().copy()) for mask in (first, second))
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        _, both, _ = get_edge_surface_distance(one, other, spacing=sizes, symmetric=True)
    return max(float(np.percentile(way, 95)) for way in both), float(torch.cat(both).mean())
