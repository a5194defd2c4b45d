"""Generated head MRI with lesions, from sites that differ in scanner and in drawing."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from nibabel.affines import from_matvec
from pydantic import Field, NonNegativeInt, model_validator
from scipy import ndimage

from medpriv.support.limits import require_within
from medpriv.support.spec import Count, Spec, within
from medpriv.volumes.formats.nifti import write_nifti
from medpriv.volumes.geometry import Array, Grid
from medpriv.volumes.table import write_table

_EXTENT_MM = np.array([192.0, 192.0, 128.0])
_MOST_PATIENTS, _MOST_VOXELS = 100_000, 2 * 10**11
_CORE = 0.6  # Of the lesion's radius.
# T1 and FLAIR brightness of air, scalp, skull, grey matter, white matter, fluid, oedema, core.
_TISSUES = np.array(
    [[0, 0], [1.4, 1.3], [0.2, 0.2], [0.8, 1.1], [1, 0.9], [0.3, 0.3], [0.8, 1.45], [0.55, 1.7]]
)


class PhantomSpec(Spec):
    """The size and makeup of a generated cohort."""

    sites: Count = Field(4, le=26)
    patients_per_site: Count = 12
    public: NonNegativeInt = 8
    test: NonNegativeInt = 8
    #: Voxels across an axial slice.
    size: Annotated[Count, Field(ge=16), within(800)] = 48
    #: 1 labels the whole lesion; 2 labels its oedema and its core apart.
    classes: Count = Field(1, le=2)
    #: The last this many sites outline only the core, without the oedema.
    core_only_sites: NonNegativeInt = 0
    seed: NonNegativeInt = 0
    validation: NonNegativeInt = 0

    @model_validator(mode="after")
    def _is_within_limits(self) -> Self:
        patients = self.sites * self.patients_per_site + self.public + self.test + self.validation
        require_within("the number of patients", patients, _MOST_PATIENTS)
        require_within("the patients times size cubed", patients * self.size**3, _MOST_VOXELS)
        return self


@dataclass(frozen=True)
class _SiteHabits:
    """How one site scans and outlines."""

    gain: float
    noise: float
    gamma: float
    slices_per_row: float
    directions: tuple[int, int, int]
    #: Where the outline is drawn, as a multiple of the lesion's radius.
    outline: float


_HABITS = (
    _SiteHabits(300, 0.04, 1.0, 1 / 3, (-1, -1, 1), 1.0),
    _SiteHabits(900, 0.07, 0.85, 1 / 2, (1, 1, 1), 1.1),
    _SiteHabits(150, 0.05, 1.15, 5 / 12, (-1, 1, 1), 0.9),
    _SiteHabits(2000, 0.09, 0.95, 1 / 3, (-1, -1, 1), 1.0),
)


def write_phantoms(spec: PhantomSpec, folder: Path) -> Path:
    """Write a cohort and return its manifest. The same spec always gives the same files."""
    people = [("train", s) for s in range(spec.sites) for _ in range(spec.patients_per_site)]
    people += [("public", index % spec.sites) for index in range(spec.public)]
    people += [("test", index % spec.sites) for index in range(spec.test)]
    people += [("validation", index % spec.sites) for index in range(spec.validation)]
    rows = [["patient", "site", "split", "image", "mask"]]
    for number, (split, site) in enumerate(people):
        patient, rng = f"phantom{number:04d}", np.random.default_rng([spec.seed, number])
        habits = _HABITS[site % len(_HABITS)]
        if site >= spec.sites - spec.core_only_sites:
            habits = replace(habits, outline=_CORE)
        for visit in range(2 if split == "train" and number % 6 == 5 else 1):
            image, mask, grid = _scan(spec, habits, rng)
            paths = [f"{kind}/{split}/{patient}_{visit}.nii.gz" for kind in ("images", "masks")]
            write_nifti(folder / paths[0], image, grid)
            write_nifti(folder / paths[1], mask, grid)
            rows.append([patient, f"Site{chr(ord('A') + site)}", split, *paths])
    write_table(folder / "cases.csv", rows, for_people=False)
    return folder / "cases.csv"


def smooth_noise(shape: tuple[int, ...], cells: int, rng: np.random.Generator) -> Array:
    """Return a random field of unit variance that changes about ``cells`` times along an axis."""
    coarse = rng.standard_normal((cells,) * 3, dtype=np.float32)
    field = ndimage.zoom(coarse, np.array(shape) / cells, order=1)
    return np.asarray(field / field.std())


def _scan(
    spec: PhantomSpec, habits: _SiteHabits, rng: np.random.Generator
) -> tuple[Array, Array, Grid]:
    shape = (spec.size, spec.size, round(spec.size * habits.slices_per_row))
    steps = _EXTENT_MM / shape * habits.directions
    grid = Grid(shape, from_matvec(np.diag(steps), -steps * (np.array(shape) - 1) / 2))
    position = np.moveaxis(np.indices(shape), 0, -1) * steps + grid.affine[:3, 3]

    def distance(centre: Array | float, radii: Array) -> Array:
        return np.asarray(np.linalg.norm((position - centre) / radii, axis=-1))

    head = distance(rng.normal(0, 2, 3), np.array([74, 88, 64]) * rng.uniform(0.92, 1.04, 3))
    folds = head + 0.07 * smooth_noise(shape, 12, rng)
    left, right = (distance(np.array([x, 0, 0]), np.array([6, 24, 12])) for x in (-9, 9))
    lesion = distance(rng.uniform(-1, 1, 3) * [30, 38, 16], rng.uniform(16, 28, 3))
    lesion = np.where(head < 0.84, lesion + 0.1 * smooth_noise(shape, 8, rng), np.inf)
    tissue = np.zeros(shape, int)
    healthy = (head < 1, head < 0.92, head < 0.84, folds < 0.64, (left < 1) | (right < 1))
    for index, layer in enumerate((*healthy, lesion < 1, lesion < _CORE), 1):
        tissue[layer] = index
    image = ndimage.gaussian_filter(_TISSUES[tissue] ** habits.gamma, (0.5, 0.5, 0.2, 0))
    image *= np.exp(0.06 * smooth_noise(shape, 3, rng))[..., None]
    image = np.abs(image + rng.normal(0, habits.noise, image.shape)) * habits.gain
    mask = (lesion < habits.outline).astype(np.uint8)
    if spec.classes == 2:
        mask[lesion < _CORE] = 2
    return image.astype(np.int16), mask, grid
