"""A job from its config to its release."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from medpriv._errors import MedprivError
from medpriv._files import write_atomically
from medpriv._progress import Progress, no_progress
from medpriv.study.config import DataConfig, StudyConfig
from medpriv.study.config_file import dump_config
from medpriv.study.context import Context, check_device
from medpriv.study.dpsgd import Dpsgd
from medpriv.study.federated import Federated
from medpriv.study.method import Method, Preview
from medpriv.study.nonprivate import NonPrivate
from medpriv.study.pate import Pate
from medpriv.study.release import Summary, publish
from medpriv.study.run_folder import RunFolder
from medpriv.volumes.manifest import Manifest, parse_manifest
from medpriv.volumes.phantoms import write_phantoms
from medpriv.volumes.scans import Task
from medpriv.volumes.sequences import unnamed_channels

METHODS: dict[str, Callable[[Context], Method]] = {
    "pate": Pate,
    "dpsgd": Dpsgd,
    "federated": Federated,
    "nonprivate": NonPrivate,
}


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
        return publish(context, method.run())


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
