"""Labelling many scans. Files are read and written in threads while the network works."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from medpriv.labelling.files import ScanToLabel
from medpriv.labelling.folder import SUFFIXES, claimed
from medpriv.labelling.inspection import Inspector, Source
from medpriv.labelling.page import PAGE, write_page
from medpriv.labelling.records import TABLE, Record, write_rows
from medpriv.models.model import Segmenter, scan_warnings
from medpriv.support.errors import MedprivError
from medpriv.support.files import file_sha256, rename_durably
from medpriv.support.progress import Progress, no_progress
from medpriv.support.threads import map_ahead
from medpriv.volumes.formats import naming
from medpriv.volumes.formats.nifti import write_nifti
from medpriv.volumes.geometry import Array, Grid, align
from medpriv.volumes.identities import telling_marks
from medpriv.volumes.preparing import prepare_image, resize

__all__ = ["TABLE", "Labeller", "Outcome"]
# Of a mask's voxels. Another processor rounds a few at the edge the other way.
_MOST_ROUNDED = 0.01


@dataclass
class Outcome:
    """What became of one scan in this job."""

    scan: ScanToLabel
    record: Record
    marks: set[bytes] = field(default_factory=set)

    @property
    def status(self) -> str:
        return self.record.status

    @property
    def message(self) -> str:
        return " ".join(self.record.notes)

    @property
    def told(self) -> str:
        """The message, with the scan's name."""
        path = str(self.scan.images[0])
        return self.message if self.message.startswith(path) else f"{path}: {self.message}"


@dataclass
class _Work:
    """One scan on its way from reading, through the network, to writing."""

    outcome: Outcome
    source: Source
    #: The record of the mask that is already there, and why that mask cannot stay.
    earlier: Record | None = None
    objection: str = ""
    image: torch.Tensor | None = None
    grid: Grid = field(init=False)
    probabilities: torch.Tensor | None = None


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
    #: Whether to label a scan that the model refuses.
    anyway: bool = False

    def run(self, scans: Sequence[ScanToLabel], progress: Progress = no_progress) -> list[Outcome]:
        """Label every scan that can be read, and list all the folder's masks in its table."""
        scans, model = [self._in_format(scan) for scan in scans], self.model.digest()
        outcomes = []
        with claimed(self.output, model, overwrite=self.overwrite) as folder:
            job = _Job(self, inspector := Inspector(folder, self.model.spec, model, self.overlays))
            inspector.adopt({image.resolve() for scan in scans for image in scan.images})
            progress("Labelling", 0, len(scans))
            for outcome in map_ahead(job.write, map(job.infer, map_ahead(job.read, scans))):
                outcomes.append(outcome)
                progress("Labelling", len(outcomes), len(scans))
            records = [outcome.record for outcome in outcomes]
            done = {(record.name, record.status == "failed") for record in records}
            others = (r for r in folder.records() if (r.name, r.status == "failed") not in done)
            records += filter(None, map(inspector.refresh, others))
            records.sort(key=lambda record: record.name)
            write_rows(self.output, records, self.model.spec.task.classes)
            if self.overlays:
                write_page(inspector, records)
            else:  # It would show masks that are no longer there.
                (self.output / PAGE).unlink(missing_ok=True)
        return outcomes

    def _in_format(self, scan: ScanToLabel) -> ScanToLabel:
        if self.format != "nifti" and not scan.fault and not scan.is_dicom:
            raise MedprivError(
                f"{scan.images[0]}: this is not a DICOM series, and --format {self.format} must "
                "refer to one. Give only DICOM scans, or use --format nifti."
            )
        name = scan.mask.name.removesuffix(SUFFIXES["nifti"]) + SUFFIXES[self.format]
        return replace(scan, mask=scan.mask.with_name(name))


class _Job:
    """The three steps that each scan goes through."""

    def __init__(self, options: Labeller, inspector: Inspector) -> None:
        self.options, self.inspector, self.folder = options, inspector, inspector.folder
        self.model, self.task = options.model, options.model.spec.task

    def read(self, scan: ScanToLabel) -> _Work:
        record = self._new_record(scan)
        work = _Work(Outcome(scan, record), self.inspector.source(scan.images, record))
        with self._recording_faults(work):
            if scan.fault:
                raise MedprivError(scan.fault)
            record.content = work.source.content
            if scan.is_dicom and not record.patient:
                record.patient = _patient_of(scan.images[0])
            if scan.mask.exists():
                work.earlier = self.folder.record(record.name)
                self._judge(work)
            maps = self.folder.probabilities(record.name)
            if work.outcome.status == "kept" and (maps.exists() or not self.options.probabilities):
                return work
            values, grid = work.source.volume
            record.warnings += scan_warnings(values, grid, scan.images)
            work.image, work.grid = prepare_image(values, grid, self.task), grid
            if not self.options.overlays:  # Fresh memory is slow, and the next scan can have this.
                del work.source.volume
        return work

    def infer(self, work: _Work) -> _Work:
        if work.image is not None:
            record = work.outcome.record
            spacing = work.grid.spacing_at(work.image.shape[1:])
            anyway = self.options.anyway or record.status == "kept"
            work.probabilities, review = self.model.examine(work.image, spacing, anyway=anyway)
            record.refusal = review.refusal or ""
            if work.probabilities is None:
                record.status = "refused"
            else:
                record.review, record.signs = round(review.score, 3), list(review.signs)
        return work

    def write(self, work: _Work) -> Outcome:
        if (record := work.outcome.record).status == "failed":
            return work.outcome
        with self._recording_faults(work):
            if record.status == "refused":
                work.objection = work.objection or "the model refuses this scan"
                self._vacate(work)
            elif work.image is not None and work.probabilities is not None:
                grid = work.grid
                if record.status == "labelled":
                    self._place(work, self.model.labels(work.probabilities, work.image, grid), grid)
                if self.options.probabilities:
                    maps = resize(work.probabilities, grid.ras_shape).permute(1, 2, 3, 0).squeeze(3)
                    path = self.folder.probabilities(record.name)
                    write_nifti(path, grid.from_ras(maps.numpy()), grid)
            self.inspector.draw(record, work.source)
            self.folder.keep(record)
        return work.outcome

    def _new_record(self, scan: ScanToLabel) -> Record:
        has_each = not scan.fault and len(scan.images) == len(self.task.channels) > 1
        return Record(
            name=self.folder.name_of(scan.mask),
            images=list(map(str, scan.images)),
            places=[str(image.resolve()) for image in scan.images],
            sequences=list(self.task.channels) if has_each else [],
            frame=scan.frame,
            patient=scan.patient,
            model=self.inspector.model,
            warnings=[scan.warning] if scan.warning else [],
        )

    def _judge(self, work: _Work) -> None:
        """Keep the mask that is there if its record shows it to be this scan's, and it is whole."""
        record, earlier, mask = work.outcome.record, work.earlier, work.outcome.scan.mask
        if self.options.overwrite:
            work.objection = "it may have been edited"
        elif not (earlier and earlier.content):
            work.objection = "it is not what the model draws, and may be edited or another scan's"
        elif earlier.content != record.content:
            if earlier.places[0] not in record.places and Path(earlier.places[0]).exists():
                raise MedprivError(
                    f"{record.images[0]}: its mask would replace that of another scan, "
                    f"{earlier.places[0]}. Use another --output, or --overwrite."
                )
            work.objection = "it is another scan's"
        elif earlier.model != record.model:
            work.objection = "it is another model's"
        elif (
            (found := file_sha256(mask)) == earlier.written
            and earlier.refusal
            and not self.options.anyway
        ):
            work.objection = "it was made with --anyway"
        else:
            own = record.model_dump(include={"images", "places", "sequences", "frame"})
            kept = earlier.model_copy(update=own | {"status": "kept", "moved": ""})
            kept.patient = record.patient or kept.patient
            try:
                if found != kept.measured or kept.fault:
                    grid = work.source.volume[1]
                    self.inspector.measure(kept, self.inspector.labels(kept.name, grid), grid, mask)
                work.outcome.record = kept
            except MedprivError as error:
                work.objection = f"it cannot be read ({str(error).rstrip('.')})"

    def _place(self, work: _Work, labels: Array, grid: Grid) -> None:
        """Whenever the job dies, a mask under this name is the one that the record describes."""
        scan, record = work.outcome.scan, work.outcome.record
        if self._is_confirmed(work, labels, grid):
            return
        staged = scan.mask.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            self._write_mask(staged, scan, labels, grid)
            self.inspector.measure(record, labels, grid, staged)
            record.written = record.measured
            self._vacate(work)
            self.folder.keep(record)
            rename_durably(staged, scan.mask)
        finally:
            staged.unlink(missing_ok=True)
        self.folder.written.add(scan.mask)
        work.outcome.marks = telling_marks(labels, grid)

    def _is_confirmed(self, work: _Work, drawn: Array, grid: Grid) -> bool:
        """Keep a mask that has no record if the model draws it again, or has its listed volumes."""
        record, earlier, mask = work.outcome.record, work.earlier, work.outcome.scan.mask
        if self.options.overwrite or not earlier or earlier.content:
            return False
        try:
            found = self.inspector.labels(record.name, grid)
        except MedprivError:  # It is set aside, with a message.
            return False
        changed = np.count_nonzero(found != drawn)
        is_listed = drawn.any() and earlier.listed == self.inspector.millilitres(drawn, grid)
        if changed > _MOST_ROUNDED * np.count_nonzero(drawn) and not is_listed:
            return False
        self.inspector.measure(record, found, grid, mask)
        record.status, record.date = "kept", earlier.date
        record.written = "" if changed else record.measured
        return True

    def _vacate(self, work: _Work) -> None:
        """Only a mask that can be drawn again, or that the user gave up, is ever deleted."""
        record, earlier = work.outcome.record, work.earlier
        if earlier and not (earlier.model or self.options.overwrite):
            raise MedprivError(
                f"{work.outcome.scan.mask}: no model is known to have made this file. Use another "
                "--output, or --overwrite."
            )
        disposable = [record.written]
        if earlier and (self.options.overwrite or earlier.content == record.content):
            disposable.append(earlier.written)
        if saved := self.folder.vacate(record.name, disposable=disposable):
            record.moved = f"The earlier mask was moved to {saved}: {work.objection}."

    def _write_mask(self, path: Path, scan: ScanToLabel, labels: Array, grid: Grid) -> None:
        task, model = self.task, self.inspector.model
        if self.options.format == "nifti":
            task.write_mask(path, labels, grid)
            return
        # highdicom is slow to import.
        from medpriv.volumes.dicom_masks import drawing, rtstruct, seg, source

        write = seg.write if self.options.format == "seg" else rtstruct.write
        with naming(scan.images[0]):
            series = source.SourceSeries.read(scan.images[0], max(scan.frame - 1, 0))
            labels = align(labels, grid, series.grid)
        write(path, drawing.Drawing(labels, task.classes, model, task.regions), series)

    @contextmanager
    def _recording_faults(self, work: _Work) -> Iterator[None]:
        scan = work.outcome.scan
        try:
            yield
            return
        except MedprivError as error:
            fault = str(error)
        except (OSError, MemoryError) as error:
            fault = f"{scan.mask}: {getattr(error, 'strerror', 'not enough memory')}."
        work.outcome.record = record = self._new_record(scan)
        record.status, record.fault, record.warnings = "failed", fault, []
        if scan.mask.exists() and scan.mask not in self.folder.written:
            record.warnings.append(f"{scan.mask} was left as it is, and may be another scan's.")
        self.folder.keep(record)


def _patient_of(series: Path) -> str:
    from medpriv.volumes.formats.dicom import named_series  # It loads pydicom.

    with naming(series):
        return named_series(series).patient_id
