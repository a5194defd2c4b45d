"""A job from its config to its release."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from medpriv._errors import MedprivError
from medpriv._files import write_atomically, write_json
from medpriv._progress import Progress, no_progress
from medpriv.report.page import render_report
from medpriv.segmentation.training import pick_device
from medpriv.study.config import DataConfig, StudyConfig
from medpriv.study.config_file import dump_config
from medpriv.study.context import Context, check_device
from medpriv.study.dpsgd import Dpsgd
from medpriv.study.federated import Federated
from medpriv.study.method import Method, Preview, Product
from medpriv.study.nonprivate import NonPrivate
from medpriv.study.pate import Pate
from medpriv.study.run_folder import RunFolder
from medpriv.study.scores import score_study
from medpriv.study.styles import style_folder
from medpriv.volumes.manifest import Manifest, parse_manifest
from medpriv.volumes.nifti import nifti_stem
from medpriv.volumes.phantoms import write_phantoms
from medpriv.volumes.pictures import overlay
from medpriv.volumes.scans import Task, read_image
from medpriv.volumes.sequences import unnamed_channels

METHODS: dict[str, Callable[[Context], Method]] = {
    "pate": Pate,
    "dpsgd": Dpsgd,
    "federated": Federated,
    "nonprivate": NonPrivate,
}
_SCORES_FORMAT = 1
_OVERLAYS = 6
_TIMING_LIMIT = (
    "The coordinator sees whether and when each site answers. A site hides how long a training "
    "round took only if it needs less than its round_seconds; other timings are not protected."
)


class Job(Protocol):
    @property
    def config(self) -> StudyConfig: ...

    def prepare(
        self, folder: RunFolder, scratch: Path, progress: Progress
    ) -> tuple[Context, Method]:
        """Check the device, the manifest and every file."""


@dataclass(frozen=True)
class Study:
    config: StudyConfig

    def prepare(
        self, folder: RunFolder, scratch: Path, progress: Progress
    ) -> tuple[Context, Method]:
        config, data = self.config, self.config.data
        check_device(config)
        if (path := data.cases) is None:
            if data.phantoms is None:
                raise MedprivError("Name your manifest with --data.cases FILE.")
            # A real run keeps its phantoms; a dry run's go with its scratch folder.
            place = folder.private if scratch == folder.scratch else scratch
            path = write_phantoms(data.phantoms, place / "phantoms")
        manifest, faults = parse_manifest(path, sequences=data.channels)
        task = checked_task(data, manifest, faults, progress)
        if not manifest.split("train"):
            raise MedprivError(f"{path}: no row has split 'train', so there is nothing to learn.")
        context = Context(config, manifest, task, folder, scratch, progress, home=folder)
        return context, METHODS[config.method](context)


def checked_task(
    data: DataConfig, manifest: Manifest, faults: list[str], progress: Progress
) -> Task:
    """Open every file, and refuse the cohort with all its faults at once."""
    survey = data.survey(manifest, progress).require_sound(faults)
    survey.warn()
    return data.task(data.channels or manifest.sequences or unnamed_channels(survey.channels))


@dataclass(frozen=True)
class Summary:
    folder: RunFolder
    statement: dict[str, Any]
    #: Mean Dice by what was scored; empty unless the config declares the test split public.
    public_scores: dict[str, float]
    has_private_scores: bool


def preview_job(job: Job, progress: Progress = no_progress) -> Preview:
    """Run every check, and describe the job. Nothing is spent, and no run folder is made."""
    with tempfile.TemporaryDirectory() as scratch:
        return _preview(*job.prepare(RunFolder(job.config.output), Path(scratch), progress))


def run_job(
    job: Job,
    progress: Progress = no_progress,
    announce: Callable[[Preview], None] = lambda preview: None,
) -> Summary:
    """Start or resume a job. ``announce`` is called when all checks have passed."""
    folder = RunFolder(job.config.output)
    with folder.locked():
        context, method = job.prepare(folder, folder.scratch, progress)
        announce(_preview(context, method))
        pins = context.pins() | method.pins()
        ledger_ids = {name: context.ledgers.open(name).id for name in method.ledger_names()}
        write_atomically(folder.private / "config.yaml", dump_config(job.config))
        folder.start(pins, ledger_ids)
        return _publish(context, method.run())


def _preview(context: Context, method: Method) -> Preview:
    if context.folder.started:
        context.folder.check_pins(context.pins() | method.pins())
    preview = method.preview()
    if context.config.control:
        preview.notes.append("This is a control: every patient's record is treated as empty.")
    if context.config.data.test_is_public and context.manifest.split("test"):
        preview.notes.append(
            "data.test_is_public is on: the test rows' mean score will be released without noise."
        )
    if context.folder.started:
        preview.notes.append("This resumes an unfinished run. Nothing is spent twice.")
    return preview


def _publish(context: Context, product: Product) -> Summary:
    config, folder = context.config, context.folder
    statement: dict[str, Any] = product.statement | {
        "method": config.method,
        "control": config.control,
    }
    statement["one_machine"] = context.one_machine
    if context.link:
        statement["missing_sites"] = sorted(
            context.sizes.keys() - product.statement["sites"].keys()
        )
    if not context.one_machine:
        statement["limits"] = [*product.statement["limits"], _TIMING_LIMIT]
    scores = {}
    if product.model:
        product.model.save(folder.draft / "model", statement)
        product.model.to(pick_device(config.runtime.accelerator))
        for style, student in enumerate(product.styles.students):
            student.save(style_folder(context, style) / "model", statement)
        scores = score_study(context, product.model, product.styles)
        write_json(folder.private / "scores.json", {"format": _SCORES_FORMAT, **scores})
    public = {n: score["dice"] for n, score in scores.items() if config.data.test_is_public}
    write_json(folder.draft / "privacy.json", statement)
    write_atomically(
        folder.draft / "report.html", render_report(statement, public, _overlays(context, product))
    )
    folder.publish()
    return Summary(folder, statement, public, bool(scores) and not public)


def _overlays(context: Context, product: Product) -> dict[str, bytes]:
    """Picture the released model's masks on the first public scans."""
    pictures: dict[str, bytes] = {}
    for case in context.manifest.split("public")[:_OVERLAYS] if product.model else ():
        assert product.model is not None
        values, grid = read_image(case.images)
        caption = f"{len(pictures) + 1}. {nifti_stem(case.images[0].name)}"
        pictures[caption] = overlay(values, product.model.segment(values, grid), grid)
    return pictures
