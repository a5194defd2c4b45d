"""A study from its config to its release."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException

from medpriv._errors import MedprivError
from medpriv._files import write_atomically, write_json
from medpriv._progress import Progress, no_progress
from medpriv.report.page import render_report
from medpriv.segmentation.training import pick_device
from medpriv.study.config import StudyConfig
from medpriv.study.config_file import dump_config
from medpriv.study.context import Context
from medpriv.study.dpsgd import Dpsgd
from medpriv.study.method import Method, Preview, Product
from medpriv.study.nonprivate import NonPrivate
from medpriv.study.pate import Pate
from medpriv.study.run_folder import RunFolder
from medpriv.study.scores import score_study
from medpriv.volumes.checks import check_cases
from medpriv.volumes.manifest import read_manifest
from medpriv.volumes.phantoms import write_phantoms
from medpriv.volumes.scans import Task

_METHODS: dict[str, Callable[[Context], Method]] = {
    "pate": Pate,
    "dpsgd": Dpsgd,
    "nonprivate": NonPrivate,
}
_SCORES_FORMAT = 1


@dataclass(frozen=True)
class Summary:
    folder: RunFolder
    statement: dict[str, Any]
    #: Mean Dice by what was scored; empty unless the config declares the test split public.
    public_scores: dict[str, float]
    has_private_scores: bool


def preview_study(config: StudyConfig, progress: Progress = no_progress) -> Preview:
    """Run every check, and describe the study. Nothing is spent, and no run folder is made."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(config.output)
        context = prepare(config, folder, Path(scratch), Path(scratch), progress)
        return _checked_method(context)[1]


def run_study(
    config: StudyConfig,
    progress: Progress = no_progress,
    announce: Callable[[Preview], None] = lambda preview: None,
) -> Summary:
    """Start or resume a study. ``announce`` is called when all checks have passed."""
    folder = RunFolder(config.output)
    with folder.locked():
        context = prepare(config, folder, folder.scratch, folder.private / "phantoms", progress)
        method, preview, pins = _checked_method(context)
        announce(preview)
        ledger_ids = {name: context.ledgers.open(name).id for name in method.ledger_names()}
        write_atomically(folder.private / "config.yaml", dump_config(config))
        folder.start(pins, ledger_ids)
        return _publish(context, method.run())


def prepare(
    config: StudyConfig, folder: RunFolder, scratch: Path, phantoms: Path, progress: Progress
) -> Context:
    """Check the device, the manifest and every file."""
    try:
        pick_device(config.runtime.accelerator)
    except (MisconfigurationException, RuntimeError) as error:
        raise MedprivError(f"runtime.accelerator: {error}") from error
    data = config.data
    if data.cases is None:
        assert data.phantoms is not None
        path = write_phantoms(data.phantoms, phantoms)
    else:
        path = data.cases
    manifest = read_manifest(path, sequences=data.channels)
    if not manifest.split("train"):
        raise MedprivError(f"{path}: no row has split 'train', so there is nothing to learn from.")
    names = data.channels or manifest.sequences
    count = check_cases(manifest.cases, len(names) or None, len(data.classes), progress)
    channels = names or tuple(f"channel{index}" for index in range(count))
    task = Task(channels=channels, classes=data.classes, spacing=data.spacing)
    return Context(config, manifest, task, folder, scratch, progress)


def _checked_method(context: Context) -> tuple[Method, Preview, dict[str, str]]:
    method = _METHODS[context.config.method](context)
    context.folder.check_pins(pins := context.pins() | method.pins())
    preview = method.preview()
    if context.config.control:
        preview.notes.append("This is a control: every patient's record is treated as empty.")
    if context.config.data.test_is_public:
        preview.notes.append(
            "data.test_is_public is on: the test rows' mean score will be released without noise."
        )
    if context.folder.started:
        preview.notes.append("This resumes an unfinished run. Nothing is spent twice.")
    return method, preview, pins


def _publish(context: Context, product: Product) -> Summary:
    config, folder = context.config, context.folder
    statement = product.statement | {"method": config.method, "control": config.control}
    product.model.save(folder.draft / "model", statement)
    product.model.to(pick_device(config.runtime.accelerator))
    scores = score_study(context, product.model)
    write_json(folder.private / "scores.json", {"format": _SCORES_FORMAT, **scores})
    public = {n: score["dice"] for n, score in scores.items() if config.data.test_is_public}
    write_json(folder.draft / "privacy.json", statement)
    write_atomically(folder.draft / "report.html", render_report(statement, public))
    folder.publish()
    return Summary(folder, statement, public, bool(scores) and not public)
