"""Running Lightning quietly, with progress reports and a checkpoint to resume from."""

import io
import logging
import math
import time
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import distributed

from medpriv.models.losses import Loss
from medpriv.models.module import SegmentationModule
from medpriv.models.network import freeze
from medpriv.models.patches import Augment, Batch, PatchSampler
from medpriv.models.settings import TrainingSpec
from medpriv.models.spawning import spawned
from medpriv.models.warping import vary_strongly
from medpriv.support.chatter import quiet_lightning, silence_lightning
from medpriv.support.devices import has_quick_bfloat16, pick_device
from medpriv.support.files import write_atomically
from medpriv.support.progress import OnStep
from medpriv.volumes.scans import Task
from medpriv.volumes.store import StoredScan

_CHECKPOINT_SECONDS = 5  # Short, since a crash loses later steps but not their privacy cost.
_log = logging.getLogger("medpriv")


def training_module(spec: TrainingSpec, network: torch.nn.Module, task: Task) -> SegmentationModule:
    freeze(network, spec.freeze)
    return SegmentationModule(
        network, Loss(task, spec.loss), learning_rate=spec.learning_rate, smooth=spec.smooth_kernels
    )


def train_network(
    network: torch.nn.Module,
    scans: Sequence[StoredScan],
    spec: TrainingSpec,
    *,
    patch: tuple[int, ...],
    task: Task,
    seed: int,
    augment: Augment | None = None,
    **options: Any,
) -> None:
    """Train ``network`` in place, without noise. ``options`` go to ``fit``."""
    batches = _Batches(PatchSampler(patch, spec), scans, seed, augment)
    fit(training_module(spec, network, task), batches, spec.steps, **options)


def train_student(
    network: torch.nn.Module,
    scans: Sequence[StoredScan],
    spec: TrainingSpec,
    *,
    painter: Augment | None = None,
    accelerator: str = "auto",
    precision: Any = "32-true",
    **options: Any,
) -> None:
    """As ``train_network``, under the strong variations that let a few scans suffice."""

    def vary(batch: Batch, rng: np.random.Generator) -> Batch:
        return vary_strongly(painter(batch, rng) if painter else batch, rng)

    if has_quick_bfloat16() and pick_device(accelerator).type == "cpu":
        precision = "bf16-mixed"
    options |= {"accelerator": accelerator, "precision": precision}
    train_network(network, scans, spec, augment=vary, **options)


class _Batches:
    """Endless training batches. Under DDP, each process draws its share of every batch.

    It is no dataclass, because Lightning would rebuild its frozen fields in each process.
    """

    def __init__(
        self, sampler: PatchSampler, scans: Sequence[StoredScan], seed: int, augment: Augment | None
    ) -> None:
        self.sampler, self.scans, self.seed, self.augment = sampler, scans, seed, augment

    def __iter__(self) -> Iterator[Batch]:
        rank, ranks = 0, 1
        if distributed.is_available() and distributed.is_initialized():
            rank, ranks = distributed.get_rank(), distributed.get_world_size()
        rng, count = np.random.default_rng(self.seed + rank), self.sampler.spec.batch_size
        while True:
            batch = self.sampler.batch(self.scans, math.ceil(count / ranks), rng)
            yield self.augment(batch, rng) if self.augment else batch


def fit(
    module: LightningModule,
    loader: Iterable[Any],
    steps: int,
    *,
    accelerator: str = "auto",
    precision: Any = "32-true",
    devices: int = 1,
    checkpoint: Path | None = None,
    on_step: OnStep | None = None,
    callbacks: Sequence[Callback] = (),
) -> int:
    """Train up to ``steps``, going on from an intact ``checkpoint``. Return the step reached."""
    resume = checkpoint if checkpoint and _is_intact(checkpoint) else None
    with quiet_lightning(), spawned(on_step) if devices > 1 else nullcontext() as children:
        bookkeeping = _Bookkeeping(checkpoint, children or on_step)
        trainer = Trainer(
            max_steps=steps,
            accelerator=accelerator,
            precision=precision,
            devices=devices,
            strategy="ddp_spawn" if children else "auto",
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            # Otherwise a cluster's variables would turn this into one rank of many.
            plugins=[LightningEnvironment(), _AtomicCheckpoints()],
            callbacks=[*callbacks, bookkeeping],
        )
        try:
            trainer.fit(module, loader, ckpt_path=resume, weights_only=True)
        except SystemExit as stop:  # Lightning turns Ctrl-C and SIGTERM into a silent exit.
            raise KeyboardInterrupt from stop
    return children.reached if children else trainer.global_step


class _Bookkeeping(Callback):
    """Reports each step, and saves a checkpoint every few seconds."""

    def __init__(self, checkpoint: Path | None, on_step: OnStep | None) -> None:
        self.checkpoint, self.on_step = checkpoint, on_step
        self.saved_at = time.monotonic()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.world_size > 1:  # This is a new process, which ends with the fit.
            silence_lightning()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._report(trainer)
        # All processes must save together, so the first one's clock decides.
        if trainer.strategy.broadcast(time.monotonic() - self.saved_at > _CHECKPOINT_SECONDS):
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.world_size > 1:  # A checkpoint may have left no step to report.
            self._report(trainer)

    def _report(self, trainer: Trainer) -> None:
        if self.on_step and trainer.is_global_zero:
            self.on_step(trainer.global_step, trainer.max_steps)

    def _save(self, trainer: Trainer) -> None:
        if self.checkpoint:
            trainer.save_checkpoint(self.checkpoint)
        self.saved_at = time.monotonic()


class _AtomicCheckpoints(TorchCheckpointIO):
    """Writes in place; Lightning would pass private weights through the temporary folder."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        write_atomically(Path(path), buffer.getvalue())


def _is_intact(checkpoint: Path) -> bool:
    if not checkpoint.exists():
        return False
    damage = zipfile.BadZipFile, ValueError, EOFError, NotImplementedError
    with suppress(*damage), zipfile.ZipFile(checkpoint) as archive:
        if archive.testzip() is None:
            return True
    _log.warning("%s is damaged, so its training starts again.", checkpoint)
    return False
