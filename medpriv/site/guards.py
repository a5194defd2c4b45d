"""Refusing a protected patient's data among what is given as public."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats import find_volumes, read_named_segments, read_volume
from medpriv.volumes.geometry import Grid
from medpriv.volumes.identities import outline_mark
from medpriv.volumes.manifest import PRIVATE_SPLITS, Case, Manifest, read_manifest
from medpriv.volumes.scans import Task, read_image


@dataclass(frozen=True)
class Protected:
    """The rows of a study that must not reach the coordinator."""

    manifest: Manifest
    test_is_public: bool

    @property
    def splits(self) -> tuple[str, ...]:
        return PRIVATE_SPLITS if self.test_is_public else (*PRIVATE_SPLITS, "test")

    @property
    def cases(self) -> list[Case]:
        return [case for split in self.splits for case in self.manifest.split(split)]

    def require_public(self, source: Path, cases: Sequence[Case]) -> None:
        """Refuse another manifest's rows if they, or their patients, are protected."""
        splits = {case.patient.casefold(): case.split for case in self.cases}
        for case in cases:
            split = splits.get(case.patient.casefold(), case.split)
            if split in self.splits or split not in ("", "public", "test"):
                raise MedprivError(
                    f"{source}: {case.patient or case.images[0]} has a {split} row, and only "
                    "public data may be used here. Remove that row."
                )

    def public_masks(self, source: Path, task: Task) -> list[Path]:
        """Return the masks in a folder or manifest that are not blank, if all are public."""
        if source.suffix.lower() == ".csv":
            self.require_public(source, cases := read_manifest(source, study=False).cases)
            paths = [case.mask for case in cases if case.mask]
        else:
            paths = find_volumes(source) if source.is_dir() else [source]
        hashes = [(path, _outline_hash(path, read_volume(path)[1], task)) for path in paths]
        self._require_not_theirs(hashes, task)
        if not (drawn := [path for path, outline in hashes if outline]):
            raise MedprivError(f"{source}: no mask here has any labelled voxel.")
        return drawn

    def require_own_masks(self, public: Sequence[Case], task: Task) -> None:
        """Refuse a public row that names a protected patient's mask."""
        hashes = [(c.mask, outline) for c in public if c.mask for outline in _own_hashes(c, task)]
        self._require_not_theirs(hashes, task)

    def _require_not_theirs(self, hashes: Iterable[tuple[Path, bytes | None]], task: Task) -> None:
        owners = {outline: case for case in self.cases for outline in _own_hashes(case, task)}
        for path, outline in hashes:
            if outline and (owner := owners.get(outline)):
                raise MedprivError(
                    f"{path}: this is the mask of a {owner.split} row ({owner.patient}). What is "
                    "learned from it here gets no noise, so give only public masks."
                )


def _own_hashes(case: Case, task: Task) -> list[bytes | None]:
    """Named segments are filled on each sequence's grid, as a copy may have been made on any."""
    if not case.mask:
        return []
    if not read_named_segments(case.mask):
        return [_outline_hash(case.mask, read_volume(case.mask)[1], task)]
    _, grid = read_image(case.images)
    grids = (grid, *grid.others)
    return [_outline_hash(case.mask, replace(own, others=grids), task) for own in grids]


def _outline_hash(path: Path, grid: Grid, task: Task) -> bytes | None:
    return outline_mark(task.read_mask_quietly(path, grid)[0], grid)
