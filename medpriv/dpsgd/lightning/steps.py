"""The inner callback, which makes a Trainer take the steps of one private run."""

import logging
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from medpriv.dpsgd.cohort import Cohort
from medpriv.dpsgd.lightning.interrupts import Interrupts
from medpriv.dpsgd.lightning.stepper import Stepper
from medpriv.dpsgd.lightning.takeover import Takeover
from medpriv.dpsgd.ranks import Ranks
from medpriv.dpsgd.run import PrivateRun
from medpriv.support.errors import MedprivError, WithdrawnError

#: Where a checkpoint keeps its privacy record.
CHECKPOINT_KEY, CHECKPOINT_FORMAT = "medpriv", 1
_log = logging.getLogger("medpriv")


class Fit(ABC):
    """Holds a Trainer's loop for one ``fit``, and feeds it private steps."""

    def __init__(self, trainer: Trainer, module: LightningModule, *, validate: bool) -> None:
        self.trainer, self.module = trainer, module
        self.ranks = Ranks(trainer.strategy.root_device, trainer.global_rank, trainer.world_size)
        #: The privacy record of the checkpoint that it resumes.
        self.saved: dict[str, Any] = {}
        self.steps_before = trainer.global_step
        self.run: PrivateRun | None = None
        self.stepper: Stepper | None = None
        self.interrupts = Interrupts()
        self.takeover = Takeover(
            trainer,
            module,
            epoch=lambda: (self.epoch, self.cohort.loader),
            private_step=self._step,
            validate=validate,
        )

    @cached_property
    @abstractmethod
    def cohort(self) -> Cohort: ...

    @property
    @abstractmethod
    def rate(self) -> float:
        """Each patient's chance to be in a step."""

    @abstractmethod
    def open_run(self) -> PrivateRun:
        """Fix the plan from public numbers. Any checkpoint has been loaded by now."""

    @abstractmethod
    def new_stepper(self, run: PrivateRun) -> Stepper: ...

    @property
    @abstractmethod
    def rescue_checkpoint(self) -> Path:
        """Where the last whole step goes on Ctrl-C or SIGTERM."""

    def record(self) -> dict[str, Any]:
        """Return what a checkpoint keeps. It opens no ledger, which a charge may be holding."""
        assert self.run is not None
        return {"format": CHECKPOINT_FORMAT, "schedule": dict(self.run.schedule.state)}

    def check_step(self) -> None:  # noqa: B027
        """Refuse a step before its lot is drawn."""

    def check_lot(self) -> None:  # noqa: B027
        """Refuse a step after its lot is computed, while that is still free."""

    @property
    def epoch(self) -> int:
        return round(1 / self.rate)

    @property
    def limited_epoch(self) -> int:
        limit = self.trainer.limit_train_batches
        return min(self.epoch, limit) if isinstance(limit, int) else int(self.epoch * limit)

    @property
    def total_steps(self) -> int:
        trainer, epoch = self.trainer, self.limited_epoch
        epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
        lengths = [n * each for n, each in ((trainer.max_steps, 1), (epochs, epoch)) if n >= 0]
        if not lengths:
            raise MedprivError(
                "The noise depends on the run's length: set max_steps or max_epochs."
            )
        return min(lengths)

    def begin(self) -> None:
        assert self.run is not None
        run, self.stepper = self.run, self.new_stepper(self.run)
        run.plan_next(self.stepper.objective.layout.size)
        last = self.trainer.global_step + run.schedule.plan.steps - run.position.released
        if run.multiplier is None:
            warnings.warn("This run's privacy budget is spent, so no step is taken.", stacklevel=2)
            self.takeover.stop()
        elif (lost := self.total_steps - last) > 0:
            _log.warning(
                "%d step(s) were charged but are in no checkpoint. They stay charged, so this run "
                "ends after step %d instead of %d.",
                *(lost, last, last + lost),
            )
        self.interrupts.start()

    def save_if_stopped(self, exception: BaseException) -> None:
        """Keep the steps that are paid for, if Ctrl-C, SIGTERM or a withdrawal ended the fit."""
        trainer = self.trainer
        signalled = self.interrupts.held or trainer.received_sigterm
        stopped = signalled or isinstance(
            exception, KeyboardInterrupt | SIGTERMException | WithdrawnError
        )
        if stopped and self.stepper and trainer.is_global_zero:
            self.takeover.save_checkpoint(path := self.rescue_checkpoint)
            _log.warning("Stopped after step %d, which is saved in %s.", trainer.global_step, path)

    def close(self) -> None:
        self.interrupts.stop()
        self.takeover.close()
        if self.run:
            self.run.lots.close()

    def _step(self, batch_index: int) -> torch.Tensor:
        assert self.run is not None and self.stepper is not None
        multiplier = self.run.multiplier
        with self.interrupts.allowed():
            self.check_step()
            self.stepper.prepare(batch_index)
        loss = self.stepper.noisy_loss(self._gradients(self.stepper))
        assert multiplier is not None
        self.takeover.log("privacy/budget_used", self.run.position.used, prog_bar=True)
        self.takeover.log("privacy/noise_multiplier", multiplier)
        if self.run.multiplier is None:
            self.takeover.stop()
        return loss

    def _gradients(self, stepper: Stepper) -> Iterator[torch.Tensor]:
        """The mechanism charges when this has ended, so until then a stop or refusal is free."""
        with self.interrupts.allowed():
            yield from stepper.gradients()
        self.check_lot()


class PrivateSteps(Callback, ABC):
    """Passes Lightning's hooks on to a ``Fit``."""

    _fit: Fit | None = None

    @abstractmethod
    def _new_fit(self, trainer: Trainer, module: LightningModule) -> Fit: ...

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._fit = self._new_fit(trainer, pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._fit is not None
        self._fit.run = self._fit.open_run()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._fit is not None
        self._fit.begin()

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        if self._fit:
            self._fit.interrupts.deliver()

    on_train_end = on_validation_batch_start

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        saved = checkpoint.get(CHECKPOINT_KEY, {})
        if saved.get("format", CHECKPOINT_FORMAT) != CHECKPOINT_FORMAT:
            raise MedprivError("The checkpoint's privacy record is too new. Upgrade medpriv.")
        if self._fit and trainer.state.fn == "fit":
            self._fit.saved, self._fit.steps_before = saved, checkpoint.get("global_step", 0)
            if self._fit.steps_before and not saved:
                raise MedprivError(
                    "This checkpoint was trained without DifferentialPrivacy, so its weights are "
                    "not private. If it saw only public data, load its state_dict and start a new "
                    "fit."
                )

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.is_global_zero and self._fit and self._fit.run:
            checkpoint[CHECKPOINT_KEY] = self._fit.record()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._fit and stage == "fit":
            self._fit.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._fit and trainer.state.fn == "fit":
            try:
                self._fit.save_if_stopped(exception)
            finally:
                self._fit.close()
