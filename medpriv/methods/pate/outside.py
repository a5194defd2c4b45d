"""Teachers that a site trained itself: a table of their patients, and their predicted masks.

One patient must reach one teacher. The table is checked for that. Whether it is true cannot be
checked, and the statement says so. The votes are clipped like any others.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from medpriv.methods.pate.request import Original, VoteRequest
from medpriv.methods.pate.teachers import Voting
from medpriv.support.errors import MedprivError
from medpriv.support.names import identity
from medpriv.volumes.formats import find_volumes, format_of, naming, read_volume, volume_stem
from medpriv.volumes.geometry import Grid, align
from medpriv.volumes.manifest import Case, raise_faults
from medpriv.volumes.preparing import one_hot, resize
from medpriv.volumes.scans import Task
from medpriv.volumes.store import StoredScan
from medpriv.volumes.table import read_table

TABLE = "teachers.csv"
_COLUMNS = ("patient", "teacher")


@dataclass(frozen=True)
class OutsideTeacher(Voting):
    """Votes with masks that were predicted beforehand."""

    #: For each of the request's scans: the mask's file, the scan's grid, and its prepared shape.
    masks: tuple[tuple[Path, Grid, tuple[int, ...]], ...]

    def predict(self, scans: Sequence[StoredScan]) -> Iterator[torch.Tensor]:
        return (resize(_read(path, grid, self.task), shape) for path, grid, shape in self.masks)


def outside_teachers(
    folder: Path, request: VoteRequest, patients: Mapping[str, Sequence[Case]]
) -> list[OutsideTeacher]:
    hands, teachers = _hands(folder / TABLE, patients), []
    if len(hands) != (asked := request.teachers.count(len(patients))):
        raise MedprivError(
            f"{folder / TABLE}: it lists {len(hands)} teacher(s), but the noise is planned for "
            f"{asked}. The study's teachers.per_site must be every site's number of teachers."
        )
    for name, own in hands.items():
        files = _masks(folder / name, request.originals)
        rows = zip(files, request.originals, request.scans, strict=True)
        masks = tuple((file, original.grid, scan.shape) for file, original, scan in rows)
        cases = tuple(case for patient in own for case in patients[patient])
        teachers.append(OutsideTeacher(request.task, cases, masks))
    return teachers


def _hands(path: Path, patients: Mapping[str, Sequence[Case]]) -> dict[str, list[str]]:
    table, known = read_table(path, _COLUMNS), {name.casefold(): name for name in patients}
    raise_faults(list(table.faults(_COLUMNS, _COLUMNS)))
    teacher_of, hands, faults = dict[str, str](), defaultdict(list), []
    for at, row in table.rows:
        teacher = row["teacher"]
        if not (patient := known.get(identity(row["patient"]).casefold())):
            faults.append(
                f"{at}: {row['patient']} is not one of this site's train patients, so no ledger "
                "would be charged for them. Add their rows to the manifest. If they have "
                f"withdrawn, train {teacher} again without them."
            )
        elif teacher_of.setdefault(patient, teacher) != teacher:
            faults.append(
                f"{at}: {patient} trained both {teacher_of[patient]} and {teacher}, which would "
                "break the guarantee. Folds of a cross-validation cannot be teachers."
            )
    for patient, teacher in teacher_of.items():
        hands[teacher].append(patient)
    homes: dict[Path, str] = {}
    for teacher in hands:
        if (first := homes.setdefault((path.parent / teacher).resolve(), teacher)) != teacher:
            faults.append(f"{path}: {first} and {teacher} are one folder, so they are one teacher.")
    raise_faults(faults)
    return dict(sorted(hands.items()))


def _masks(folder: Path, originals: Sequence[Original]) -> list[Path]:
    """A request's names are only compared with those in the folder, never joined to its path."""
    if not folder.is_dir():
        raise MedprivError(f"{folder}: this teacher's folder of predicted masks is missing.")
    found, files = defaultdict(list), []
    for file in find_volumes(folder):
        found[_key(file.relative_to(folder).as_posix())].append(file)
    for original in originals:
        if len(own := found[_key(original.name)]) != 1:
            raise MedprivError(
                f"{folder}: it holds {len(own)} masks for {original.name}. It needs one for each "
                f"of these public scans: {', '.join(each.name for each in originals)}."
            )
        files += own
    return files


def _key(name: str) -> str:
    """nnU-Net drops a scan's channel number from the name of its prediction."""
    return volume_stem(name).removesuffix("_0000").casefold()


def _read(path: Path, grid: Grid, task: Task) -> torch.Tensor:
    """Return (classes, x, y, z) probabilities in RAS order, from those or from a label map."""
    values, own = read_volume(path) if format_of(path) == "nifti" else (np.zeros([1] * 4), grid)
    if values.shape[3] == 1 and not (values % 1).any():
        return one_hot(torch.from_numpy(grid.to_ras(task.read_mask(path, grid)).copy()), task)
    if values.shape[3] != len(task.classes) or values.min() < 0 or values.max() > 1.001:
        raise MedprivError(
            f"{path}: this is neither a label map, nor probabilities from 0 to 1 with one channel "
            f"for each of {', '.join(task.classes)} and none for the background."
        )
    with naming(path):
        return torch.from_numpy(grid.to_ras(align(values, own, grid)).copy()).movedim(3, 0)
