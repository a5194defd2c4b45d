"""Labelling many scans. Files are read and written in threads while the network works."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from medpriv.labelling.files import ScanToLabel
from medpriv.labelling.folder import SUFFIXES, claimed
from medpriv.models.model import Segmenter, scan_warnings
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically
from medpriv.support.progress import Progress, no_progress
from medpriv.support.threads import map_ahead
from medpriv.volumes.formats import naming, read_volume
from medpriv.volumes.formats.nifti import write_nifti
from medpriv.volumes.geometry import Array, Grid, align
from medpriv.volumes.identities import telling_marks
from medpriv.volumes.pictures import overlay
from medpriv.volumes.preparing import prepare_image, resize
from medpriv.volumes.scans import read_image
from medpriv.volumes.table import write_table

TABLE = "labelling.csv"


@dataclass
class Outcome:
    """What became of one scan: a row of the folder's table."""

    scan: ScanToLabel
    #: ``labelled``, ``kept`` or ``failed``.
    status: str = "labelled"
    millilitres: list[float] = field(default_factory=list)
    message: str = ""
    marks: set[bytes] = field(default_factory=set)

    def warn(self, *warnings: str) -> None:
        self.message = " ".join(filter(None, (self.message, *warnings)))


@dataclass
class _Work:
    """One scan on its way from reading, through the network, to writing."""

    outcome: Outcome
    grid: Grid | None = None
    image: torch.Tensor | None = None
    probabilities: torch.Tensor | None = None
    raw: Array | None = None


@dataclass(frozen=True)
class Labeller:
    """Writes one model's masks into one folder."""

    model: Segmenter
    output: Path
    overwrite: bool = False
    probabilities: bool = False
    overlays: bool = False
    #: A key of ``SUFFIXES``.
    format: str = "nifti"

    def run(self, scans: Sequence[ScanToLabel], progress: Progress = no_progress) -> list[Outcome]:
        """Label every scan that can be read, and list them all in the folder's table."""
        scans = [self._in_format(scan) for scan in scans]
        outcomes = []
        with claimed(self.output, self._model_hash, overwrite=self.overwrite) as written:
            progress("Labelling", 0, len(scans))
            for outcome in map_ahead(self._write, map(self._infer, map_ahead(self._read, scans))):
                outcomes.append(outcome)
                progress("Labelling", len(outcomes), len(scans))
            self._write_table(outcomes)
            written.update(each.scan.mask for each in outcomes if each.status == "labelled")
        return outcomes

    @cached_property
    def _model_hash(self) -> str:
        return self.model.digest()

    def _in_format(self, scan: ScanToLabel) -> ScanToLabel:
        if self.format != "nifti" and not scan.fault and not scan.is_dicom:
            raise MedprivError(
                f"{scan.images[0]}: this is not a DICOM series, and --format {self.format} must "
                "refer to one. Give only DICOM scans, or use --format nifti."
            )
        name = scan.mask.name.removesuffix(SUFFIXES["nifti"]) + SUFFIXES[self.format]
        return replace(scan, mask=scan.mask.with_name(name))

    def _read(self, scan: ScanToLabel) -> _Work:
        work, task = _Work(Outcome(scan, message=scan.warning)), self.model.spec.task
        with _recording_faults(work.outcome):
            if scan.fault:
                raise MedprivError(scan.fault)
            if scan.mask.exists() and not self.overwrite:
                work.outcome.status = "kept"
                self._measure_kept(work.outcome)
                if all(path.exists() for path in self._extras(scan).values()):
                    return work
            values, work.grid = read_image(scan.images, len(task.channels))
            work.outcome.warn(*scan_warnings(values, work.grid, scan.images))
            work.raw = values if self.overlays else None
            work.image = prepare_image(values, work.grid, task)
        return work

    def _infer(self, work: _Work) -> _Work:
        if work.grid and work.image is not None:
            spacing = work.grid.spacing_at(work.image.shape[1:])
            work.probabilities = self.model.probabilities(work.image, spacing)
        return work

    def _write(self, work: _Work) -> Outcome:
        outcome, grid, extras = work.outcome, work.grid, self._extras(work.outcome.scan)
        if grid is None or work.image is None or work.probabilities is None:
            return outcome
        with _recording_faults(outcome):
            labels = self.model.labels(work.probabilities, work.image, grid)
            if self.probabilities:
                chances = resize(work.probabilities, grid.ras_shape).permute(1, 2, 3, 0).squeeze(3)
                write_nifti(extras["probabilities"], grid.from_ras(chances.numpy()), grid)
            if work.raw is not None:
                write_atomically(extras["overlay"], overlay(work.raw, labels, grid))
            if outcome.status != "kept":
                self._write_mask(outcome.scan, labels, grid)
                outcome.millilitres = self._millilitres(labels, grid)
                outcome.marks = telling_marks(labels, grid)
        return outcome

    def _write_mask(self, scan: ScanToLabel, labels: Array, grid: Grid) -> None:
        task = self.model.spec.task
        if self.format == "nifti":
            task.write_mask(scan.mask, labels, grid)
            return
        # highdicom is slow to import.
        from medpriv.volumes.dicom_masks import drawing, rtstruct, seg, source

        write = seg.write if self.format == "seg" else rtstruct.write
        with naming(scan.images[0]):
            series = source.SourceSeries.read(scan.images[0])
            labels = align(labels, grid, series.grid)
        write(
            scan.mask, drawing.Drawing(labels, task.classes, self._model_hash, task.regions), series
        )

    def _extras(self, scan: ScanToLabel) -> dict[str, Path]:
        stem = scan.mask.name.removesuffix(SUFFIXES[self.format])
        names = {"probabilities": f"{stem}.probabilities.nii.gz"} if self.probabilities else {}
        names |= {"overlay": f"{stem}.png"} if self.overlays else {}
        return {kind: scan.mask.with_name(name) for kind, name in names.items()}

    def _measure_kept(self, outcome: Outcome) -> None:
        scan = outcome.scan
        try:
            _, grid = read_volume(scan.mask if self.format == "nifti" else scan.images[0])
            labels = self.model.spec.task.read_mask(scan.mask, grid)
            outcome.millilitres = self._millilitres(labels, grid)
        except MedprivError as error:
            outcome.warn(str(error))

    def _millilitres(self, labels: Array, grid: Grid) -> list[float]:
        counts = np.array(
            [own.sum() for own in self.model.spec.task.class_masks(labels[labels > 0])]
        )
        return list((counts * abs(np.linalg.det(grid.affine)) / 1000).round(3).tolist())

    def _write_table(self, outcomes: Sequence[Outcome]) -> None:
        classes, channels = self.model.spec.task.classes, self.model.spec.task.channels
        # With one file or series for each sequence, show which was taken for which.
        shown = channels if any(len(each.scan.images) > 1 for each in outcomes) else ()
        header = ["scan", "mask", "status", *(f"{name}_ml" for name in classes), "message"]
        rows: list[Sequence[object]] = [[*header, *(f"image_{name}" for name in shown)]]
        for each in outcomes:
            mask = "" if each.status == "failed" else str(each.scan.mask.relative_to(self.output))
            volumes: Sequence[object] = each.millilitres or [""] * len(classes)
            images = list(map(str, each.scan.images))
            taken = (
                images if len(images) == len(shown) and not each.scan.fault else [""] * len(shown)
            )
            rows.append([images[0], mask, each.status, *volumes, each.message, *taken])
        write_table(self.output / TABLE, rows)


@contextmanager
def _recording_faults(outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except MedprivError as error:
        outcome.status, outcome.message = "failed", str(error)
    except (OSError, MemoryError) as error:
        cause = getattr(error, "strerror", "not enough memory")
        outcome.status, outcome.message = "failed", f"{outcome.scan.mask}: {cause}."
