"""Measuring and picturing the masks that are on disk, whoever wrote them."""

import hashlib
import threading
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from scipy import ndimage

from medpriv.labelling.folder import SUFFIXES, Folder
from medpriv.labelling.records import Record, listed_in_table
from medpriv.models.model import ModelSpec
from medpriv.support.errors import MedprivError
from medpriv.support.files import file_sha256, write_atomically
from medpriv.support.spec import digest
from medpriv.volumes.formats import read_volume
from medpriv.volumes.frames import read_frames, require_content
from medpriv.volumes.geometry import Array, Grid, marked
from medpriv.volumes.pictures import clearest_channel, encoded
from medpriv.volumes.remembered import remembered
from medpriv.volumes.sheets import sheet

_UNRECORDED = "There is no record of which scan this mask was made from."


class _LastCine:
    """Holds the cine that was read last, since each of its frames would read it again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read = lru_cache(2)(read_frames)  # Threads may already be at the next one.

    def read(self, images: Sequence[Path]) -> tuple[list[Array], Grid]:
        with self._lock:
            return self._read(tuple(images), 1)


@dataclass
class Source:
    """A scan, which is read at most once, and only if it is needed."""

    images: Sequence[Path]
    channels: int
    #: A DICOM mask refers to its series, so it does not fit a copy with other UIDs.
    is_referred_to: bool
    #: As in ``Record``.
    frame: int
    cines: _LastCine

    @cached_property
    def volume(self) -> tuple[Array, Grid]:
        if not self.frame:
            frames, grid = read_frames(self.images, self.channels)
            has_changed = len(frames) > 1
        else:
            frames, grid = self.cines.read(self.images)
            has_changed = len(frames) < self.frame
        if has_changed:
            raise MedprivError(f"{self.images[0]}: its number of frames has changed.")
        if self.frame:
            require_content(self.images[0], self.frame, frames[self.frame - 1])
        return frames[max(self.frame - 1, 0)], grid

    @cached_property
    def content(self) -> str:
        """A hash of the voxels and their places, which a new name or compression leaves alone."""

        def work_out() -> str:
            values, grid = self.volume
            voxels = hashlib.sha256(np.ascontiguousarray(values.T).data).hexdigest()
            affine = (grid.affine.round(3) + 0.0).tolist()
            return digest([voxels, values.shape, affine, grid.series * self.is_referred_to])

        question = ["content", self.channels, self.is_referred_to, self.frame]
        return str(remembered(question, self.images, work_out))


@dataclass(frozen=True)
class Inspector:
    """Keeps a folder's records and pictures true to its masks."""

    folder: Folder
    spec: ModelSpec
    #: The model's hash.
    model: str
    overlays: bool
    _cines: _LastCine = field(default_factory=_LastCine)

    def source(self, images: Iterable[Path], record: Record) -> Source:
        is_nifti, channels = record.name.endswith(SUFFIXES["nifti"]), len(self.spec.task.channels)
        return Source(list(images), channels, not is_nifti, record.frame, self._cines)

    def adopt(self, scans: Container[Path]) -> None:
        """Give a record to each mask that has none, before the table that lists it is replaced."""
        folder, known = self.folder, {r.name for r in self.folder.records() if r.has_mask}
        masks = [mask for mask in folder.masks() if folder.name_of(mask) not in known]
        masks = [mask for mask in masks if mask.resolve() not in scans]
        listed: dict[str, Record] = {}
        with suppress(MedprivError):  # Without a table, each row says that its scan is not known.
            listed = listed_in_table(folder.path, self.spec.task.classes) if masks else {}
        for mask in masks:
            record = listed.get(name := folder.name_of(mask)) or Record(name=name)
            record.model, record.warnings = folder.earlier_model, [_UNRECORDED]
            record.date = f"{datetime.fromtimestamp(mask.stat().st_mtime, UTC):%Y-%m-%dT%H:%M:%SZ}"
            folder.keep(record)

    def labels(self, name: str, grid: Grid) -> Array:
        return self.spec.task.read_mask_quietly(self.folder.path / name, grid)[0]

    def millilitres(self, labels: Array, grid: Grid) -> dict[str, float]:
        task, voxel = self.spec.task, abs(np.linalg.det(grid.affine)) / 1000
        counts = (own.sum() for own in task.class_masks(marked(labels)))
        return {n: round(float(c * voxel), 3) for n, c in zip(task.classes, counts, strict=True)}

    def measure(self, record: Record, labels: Array, grid: Grid, file: Path) -> None:
        drawn = labels > 0
        boxes = ndimage.find_objects(drawn.view(np.uint8))
        record.pieces = ndimage.label(drawn[boxes[0]], np.ones((3, 3, 3)))[1] if boxes else 0
        record.millilitres, record.measured = self.millilitres(labels, grid), file_sha256(file)
        record.fault = ""

    def has_picture(self, record: Record) -> bool:
        is_current = record.pictured == record.content + record.measured
        return bool(record.content) and is_current and self.folder.picture(record.name).exists()

    def draw(self, record: Record, source: Source) -> None:
        """Bring a scan's pictures up to date. One that no longer shows the mask is deleted."""
        overlay, picture = self.folder.overlay(record.name), self.folder.picture(record.name)
        self._erase_outdated(record)
        if not self.overlays or (record.pictured and overlay.exists() == record.has_mask):
            return
        (values, grid), task = source.volume, self.spec.task
        labels = self.labels(record.name, grid) if record.has_mask else np.zeros(grid.shape, "u1")
        read = self.spec.features.channels if self.spec.features else range(len(task.channels))
        channel = clearest_channel(values, labels, read)
        drawn = sheet(values[..., channel], labels, grid, task.members, task.channels[channel])
        write_atomically(picture, encoded(drawn, "WEBP", quality=85, method=1))
        if record.has_mask:
            write_atomically(overlay, encoded(drawn, "PNG", compress_level=1))
        record.pictured, record.shown = record.content + record.measured, task.channels[channel]

    def refresh(self, record: Record) -> Record | None:
        """Update the record of a scan that this job was not given, or drop it if it is obsolete."""
        before, mask = record.model_copy(), self.folder.path / record.name
        if not (mask.exists() if record.has_mask else Path(record.places[0]).exists()):
            self.folder.forget(record)
            return None
        if record.status == "failed":
            return record
        source = self.source(map(Path, record.places), record)
        is_own = record.model in ("", self.model)  # Another model may number its classes otherwise.
        if record.has_mask and (found := file_sha256(mask)) != record.measured:
            record.millilitres, record.pieces, record.measured = {}, None, found
            try:
                if is_own:
                    is_referring = source.is_referred_to and source.images
                    grid = read_volume(source.images[0] if is_referring else mask)[1]
                    self.measure(record, self.labels(record.name, grid), grid, mask)
            except MedprivError as error:
                record.fault = str(error)
        self._erase_outdated(record)
        with suppress(MedprivError):  # The page says so where a scan is gone or has changed.
            can_draw = self.overlays and is_own and record.content and not record.fault
            if can_draw and source.content == record.content:
                self.draw(record, source)
        if record != before:
            self.folder.keep(record)
        return record.model_copy(update={"status": "kept"}) if record.has_mask else record

    def _erase_outdated(self, record: Record) -> None:
        if record.pictured and not self.has_picture(record):
            self.folder.overlay(record.name).unlink(missing_ok=True)
            self.folder.picture(record.name).unlink(missing_ok=True)
            record.pictured = ""
