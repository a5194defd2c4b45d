"""Prepared scans kept on disk, so that memory does not grow with the cohort."""

import io
import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch

from medpriv.support.spec import Count, Spec
from medpriv.volumes.compact import Box, Cropped
from medpriv.volumes.geometry import Array
from medpriv.volumes.manifest import Case
from medpriv.volumes.preparing import prepare_image, prepare_mask
from medpriv.volumes.scans import IGNORED, Task, read_image

#: The share of a scan that the box around a head fills: about 0.4 for a stripped brain, and 0.7
#: with the skull.
HEAD_SHARE = 0.5
_LARGE = 2**20  # Voxels. A smaller scan is kept exactly.
_FOREGROUND_POINTS = 4096
_UNKNOWN_SPACING = (1.0, 1.0, 1.0)


class ScanIdentity(Spec):
    """Names a public scan by the hash of its voxels."""

    sha256: str
    shape: tuple[Count, Count, Count]


class PreparedScan(NamedTuple):
    """A normalised image and its mask, with their voxel size in mm."""

    image: torch.Tensor
    mask: torch.Tensor | None
    spacing: tuple[float, ...]


@dataclass(frozen=True)
class StoredScan:
    """A prepared scan in temporary files; only their path is sent to a worker process."""

    stem: Path
    shape: tuple[int, ...]
    spacing: tuple[float, ...] = _UNKNOWN_SPACING
    #: For a large scan, which is kept compact: where its image and its mask begin.
    corners: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def create(
        cls,
        folder: Path,
        image: torch.Tensor,
        mask: torch.Tensor | None = None,
        spacing: tuple[float, ...] = _UNKNOWN_SPACING,
    ) -> Self:
        folder.mkdir(parents=True, exist_ok=True)
        scan = cls(folder / secrets.token_hex(8), tuple(image.shape[1:]), spacing)
        is_large = math.prod(scan.shape) >= _LARGE
        scan._save("image", Cropped.of_image(image) if is_large else image.numpy())
        if mask is not None:
            labelled = Cropped.of_mask(mask.numpy())
            points = (np.argwhere(labelled.values % IGNORED) + labelled.corner).astype(np.int32)
            scan._save("mask", labelled if is_large else mask.numpy())
            scan._save("points", points[:: len(points) // _FOREGROUND_POINTS + 1])
        return scan

    def load(self) -> PreparedScan:
        return PreparedScan(self.image(), self.mask(), self.spacing)

    def image(self, box: Box = ()) -> torch.Tensor:
        if self.corners:
            return Cropped(self._open("image"), self.corners["image"]).image(self.shape, box)
        return torch.from_numpy(np.array(self._open("image")[(slice(None), *box)]))

    def mask(self, box: Box = ()) -> torch.Tensor:
        if self.corners:
            cropped = Cropped(self._open("mask"), self.corners["mask"])
            return torch.from_numpy(cropped.read(self.shape, box))
        return torch.from_numpy(np.array(self._open("mask")[box]))

    def foreground_points(self) -> Array:
        """Return an even sample of the labelled voxels' indices."""
        return np.array(self._open("points"))

    def _save(self, part: str, values: Array | Cropped) -> None:
        if isinstance(values, Cropped):
            values, self.corners[part] = values
        # Fortran order keeps each axial slice in one piece.
        np.save(content := io.BytesIO(), np.asfortranarray(values))
        path = Path(f"{self.stem}.{part}.npy")
        try:
            path.write_bytes(content.getbuffer())
        except OSError as error:  # A failed write, as on a full disk, names no file.
            raise OSError(error.errno, error.strerror, str(path)) from error

    def _open(self, part: str) -> Array:
        return np.asarray(np.load(f"{self.stem}.{part}.npy", mmap_mode="r"))


def stored_bytes(shape: Sequence[float], channels: int) -> float:
    """Estimate the room that a prepared scan and its mask take."""
    voxels = math.prod(shape)
    return voxels * (channels * HEAD_SHARE if voxels >= _LARGE else 4 * channels + 1)


def store_case(case: Case, task: Task, folder: Path) -> StoredScan:
    return StoredScan.create(folder, *prepare_case(case, task))


def prepare_case(case: Case, task: Task) -> PreparedScan:
    """Prepare a case for training. A public row's mask is left out."""
    values, grid = read_image(case.images, len(task.channels))
    mask = None
    if case.mask and case.split != "public":
        # The cohort's check has shown the warnings.
        mask = prepare_mask(task.read_mask_quietly(case.mask, grid)[0], grid, task)
    image = prepare_image(values, grid, task)
    return PreparedScan(image, mask, grid.spacing_at(image.shape[1:]))
