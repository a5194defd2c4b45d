"""Scoring a folder of predicted masks against a manifest's masks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import numpy as np
from nibabel.affines import voxel_sizes
from scipy import ndimage
from scipy.spatial import KDTree

from medpriv.labelling.folder import SUFFIXES
from medpriv.models.metrics import Overlap, masks_to_score
from medpriv.support.errors import MedprivError
from medpriv.support.progress import Progress
from medpriv.volumes.formats import (
    find_volumes,
    format_of,
    naming,
    read_named_segments,
    read_volume,
    volume_stem,
)
from medpriv.volumes.geometry import Array, Grid
from medpriv.volumes.manifest import Case, raise_faults
from medpriv.volumes.scans import Task, log_warnings, read_255_as_1, read_image, read_numbers
from medpriv.volumes.segments import listed, plain_name, voxels_by_name
from medpriv.volumes.sequences import split_name

#: A class, its predicted mask and its true one.
_Pair = tuple[str, Array, Array]


@dataclass
class Score(Overlap):
    """One class of one patient, pooled over their scans."""

    site: str
    patient: str
    label: str
    #: For each scan where either mask holds the class: its HD95 and mean surface distance in mm.
    distances: list[tuple[float, float]] = field(default_factory=list)
    #: The scans in which only one of the masks holds it.
    one_sided: int = 0
    #: For each scan where either mask holds the class: its true and predicted volume in ml.
    volumes: list[tuple[float, float]] = field(default_factory=list)

    @property
    def numbers(self) -> list[float | None]:
        return [self.dice, *(mean_of(scan[kind] for scan in self.distances) for kind in (0, 1))]

    @property
    def millilitres(self) -> list[float | None]:
        """The means over the scans of the true volume, the predicted one, and the error's size."""
        rows = [(true, drawn, abs(drawn - true)) for true, drawn in self.volumes]
        return [mean_of(row[kind] for row in rows) for kind in range(3)]


def evaluate(
    cases: Sequence[Case], folder: Path, task: Task | None, progress: Progress
) -> list[Score]:
    """Without a ``task`` to name the classes, each name or number in any mask is a class."""
    files = defaultdict(list)
    for file in find_volumes(folder):
        ending = next((end for end in SUFFIXES.values() if file.name.endswith(end)), None)
        files[file.name.removesuffix(ending) if ending else volume_stem(file.name)].append(file)
    scores: dict[tuple[str, str], Score] = {}
    faults = []
    for done, case in enumerate(cases, 1):
        try:
            _add_scan(scores, case, _prediction(case, folder, files), task)
        except MedprivError as error:
            faults.append(str(error))
        progress("Scoring", done, len(cases))
    raise_faults(faults)
    labels = task.classes if task else sorted({label for _, label in scores}, key=_order) or ["1"]
    people = {case.patient: case.site for case in cases}
    blanks = (Score(site, patient, label) for patient, site in people.items() for label in labels)
    return [scores.get((blank.patient, blank.label), blank) for blank in blanks]


def mean_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _order(label: str) -> tuple[int, str]:
    return int(label) if label.isdecimal() else 0, label


def _prediction(case: Case, folder: Path, files: dict[str, list[Path]]) -> Path:
    """Find the file named after the scan, its case or its mask, in subfolders like the scan's."""
    image = case.images[0].absolute()
    assert case.mask is not None
    whole = split_name(image, ["first"])
    of_case = [whole[0] or image.parent.name] if whole else []
    names = [volume_stem(image.name), *of_case, volume_stem(case.mask.name)]
    places = [(name, image.parent) for name in names]
    if format_of(image) == "dicom":  # A series with a folder of its own is named after that.
        places.insert(1, (image.parent.name, image.parent.parent))
    for name, above in places:
        depths = {}
        for file in files.get(name, ()):
            below = file.parent.relative_to(folder).parts
            pairs = zip(reversed(below), reversed(above.parts), strict=False)
            if all(ours == theirs for ours, theirs in pairs):
                depths[file] = len(below)
        if depths:
            return max(depths, key=depths.__getitem__)
    raise MedprivError(
        f"{folder}: no prediction named {names[0]}.nii.gz for patient {case.patient}."
    )


def _add_scan(
    scores: dict[tuple[str, str], Score], case: Case, prediction: Path, task: Task | None
) -> None:
    assert case.mask is not None
    # The scan decides which of two masks is misplaced, but scoring can do without it.
    paths, scan = (prediction, case.mask), case.images[0]
    if format_of(scan) == "dicom" and all(image.exists() for image in case.images):
        grid = read_image(case.images)[1]  # A mask may be drawn on any of its series.
    else:
        grid = read_volume(scan if scan.exists() else prediction)[1]
    if task:
        drawn, truth = (task.read_mask(path, grid) for path in paths)
        classes: Iterable[_Pair] = zip(
            task.classes, *masks_to_score(drawn, truth, task), strict=True
        )
    else:
        classes = _pairs(paths, grid, {plain_name(label): label for _, label in scores})
    for label, *masks in classes:
        predicted, true = _cropped(*masks)
        score = scores.setdefault((case.patient, label), Score(case.site, case.patient, label))
        score.add(predicted, true)
        if predicted.any() or true.any():
            voxel = abs(np.linalg.det(grid.affine)) / 1000
            score.volumes.append((float(true.sum() * voxel), float(predicted.sum() * voxel)))
        if predicted.any() and true.any():
            score.distances.append(_surface_distances(predicted, true, grid))
        elif predicted.any() or true.any():  # No outline, however poor, is further off than this.
            diagonal = float(np.linalg.norm(np.multiply(grid.ras_shape, grid.ras_spacing)))
            score.distances.append((diagonal, diagonal))
            score.one_sided += 1


def _pairs(paths: Sequence[Path], grid: Grid, spellings: dict[str, str]) -> Iterator[_Pair]:
    """Match two masks' segments by name, or by number if one of them has no names."""
    files = {path: named for path in paths if (named := read_named_segments(path))}
    if files.keys() != set(paths):
        for path, named in files.items():
            numbered = {each.number: each.name for each in named.segments}
            if numbered.keys() - {1}:
                key = ", ".join(f"{number} for '{name}'" for number, name in numbered.items())
                log_warnings([f"{path}: it is compared by number: {key}. --model matches by name."])
        drawn, truth = (read_255_as_1(read_numbers(path, grid)) for path in paths)
        for number in np.union1d(drawn[drawn > 0], truth[truth > 0]):
            yield str(number), drawn == number, truth == number
        return
    voxels: dict[str, list[tuple[int, Array]]] = defaultdict(list)
    for side, path in enumerate(paths):
        with naming(path):
            found, notes = voxels_by_name(files[path], grid)
        log_warnings([f"{path}: {note}" for note in notes])
        for name, own in found.items():
            voxels[spellings.setdefault(plain_name(name), name)].append((side, own))
    known = [
        {plain_name(each.name or str(each.number)) for each in files[p].segments} for p in paths
    ]
    for path, own_names in zip(paths, known, strict=True):
        if lacking := [name for name in voxels if plain_name(name) not in own_names]:
            log_warnings([f"{path}: no segment is named {listed(lacking)}, so that scores 0."])
    for name, parts in voxels.items():
        masks = np.zeros((2, *grid.shape), bool)
        for side, own in parts:
            masks[side].flat[own] = True
        yield name, masks[0], masks[1]


def _cropped(first: Array, second: Array) -> tuple[Array, Array]:
    """Keep the box that holds both masks, which is usually a small part of the scan."""
    either, box = first | second, []
    for axis in range(3):
        held = np.flatnonzero(either.any(tuple({0, 1, 2} - {axis})))
        box.append(slice(held[0], held[-1] + 1) if held.size else slice(1))
    return first[tuple(box)], second[tuple(box)]


def _surface_distances(first: Array, second: Array, grid: Grid) -> tuple[float, float]:
    """A mask's surface is its voxels with a face on the outside, as in MONAI."""
    # An axis of length 1 is ignored, or every voxel of a single slice would count as surface.
    within = tuple(slice(None) if length > 1 else slice(1, 2) for length in grid.shape)
    faces, sizes = ndimage.generate_binary_structure(3, 1)[within], voxel_sizes(grid.affine)
    one, other = (
        np.argwhere(mask & ~ndimage.binary_erosion(mask, faces)) * sizes for mask in (first, second)
    )
    both = KDTree(other).query(one)[0], KDTree(one).query(other)[0]
    return max(float(np.percentile(way, 95)) for way in both), float(np.concatenate(both).mean())
