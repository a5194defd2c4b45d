"""Private validation: noisy means of the validation patients' scores, in a run of their own.

A patient's scores are clamped, and scaled so that each range becomes -1 to 1. They are then one
contribution, like a gradient. The noise is fixed beforehand, so the means may steer training.
"""

import logging
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np
import torch
from lightning import Trainer
from lightning.pytorch.trainer.states import RunningStage
from pydantic import Field, model_validator

from medpriv.dpsgd.cohort import Cohort
from medpriv.dpsgd.item_checks import CaseOrder
from medpriv.dpsgd.lightning.interrupts import Interrupts
from medpriv.dpsgd.lightning.scoring import Scorer
from medpriv.dpsgd.patching import patched
from medpriv.dpsgd.run import PrivateRun
from medpriv.dpsgd.seeding import global_streams_kept
from medpriv.dpsgd.settings import Plan, Settings
from medpriv.support.errors import MedprivError
from medpriv.support.spec import Epsilon, Spec

_log = logging.getLogger("medpriv")


class ValidationSettings(Spec):
    """The callback's arguments for private validation."""

    #: The least and the most that a patient's score counts as, by its logged name.
    validation_metrics: dict[str, tuple[float, float]] = Field(min_length=1)
    validation_epsilon: Epsilon | None

    @model_validator(mode="after")
    def _ranges_rise(self) -> Self:
        for name, (low, high) in self.validation_metrics.items():
            if not low < high:
                raise ValueError(f"the range of '{name}' must be (lowest, highest), as in (0, 1)")
        return self

    def plan(self, training: Settings, validations: int, patients: int) -> Plan:
        settings = Settings(
            epsilon=self.validation_epsilon or training.epsilon,
            delta=training.delta,
            schedule="constant",
            max_grad_norm=math.sqrt(len(self.validation_metrics)),
        )
        return Plan(settings, 1.0, validations, patients)


def planned_validations(trainer: Trainer, epoch: int, steps: range) -> int:
    """Count the steps after which Lightning will validate. The first step of a fit is 0."""
    if vars(trainer).get("_val_check_time_interval") is not None:
        raise MedprivError(
            "A val_check_interval in time would let private timings decide when to validate. Give "
            "it in steps."
        )
    interval, epochs = vars(trainer)["val_check_interval"], trainer.check_val_every_n_epoch
    every = interval if isinstance(interval, int) else max(1, int(epoch * interval))
    step = np.arange(steps.start, steps.stop)
    is_due = ((step % epoch if epochs else step) + 1) % every == 0
    is_due[-1] = True  # The spent budget stops the fit, and Lightning validates before it stops.
    return max(1, int((is_due & ((step // epoch + 1) % (epochs or 1) == 0)).sum()))


@contextmanager
def about_validation() -> Iterator[None]:
    """Reword a refusal from the checks that validation shares with training."""
    try:
        yield
    except MedprivError as error:
        text = re.sub(r"\btraining(?=_step\b| [dD]ata)", "validation", str(error))
        error.args = (re.sub(r"\bpatient_ids\b", "validation_ids", text),)
        raise


def require_other_items(training: Cohort, validation: Cohort) -> None:
    """IDs are the user's word, but one item of one dataset is surely one patient's."""
    indices = {index for patient in training.patients for index in patient}
    if training.loader.dataset is validation.loader.dataset and not all(
        map(indices.isdisjoint, validation.patients)
    ):
        raise MedprivError("The validation DataLoader has training items. Split them by patient.")


class PrivateValidation:
    """Scores every validation patient alone, and returns noisy means until the plan is spent."""

    def __init__(
        self, settings: ValidationSettings, run: PrivateRun, scorer: Scorer, interrupts: Interrupts
    ) -> None:
        self.run, self._scorer, self._interrupts = run, scorer, interrupts
        self._names = list(settings.validation_metrics)
        low, high = torch.tensor([*settings.validation_metrics.values()], dtype=torch.float64).T
        self._middle, self._reach = low / 2 + high / 2, high / 2 - low / 2
        self._order, self._is_rehearsed = CaseOrder(run.lots.cohort), False
        run.plan_next(len(self._names))
        if run.multiplier and scorer.pipeline.trainer.is_global_zero:
            plan = run.schedule.plan
            noise = self._named(self._reach * run.multiplier * plan.settings.max_grad_norm)
            _log.warning(
                "%d private validation(s) are planned. The noise on each has the standard "
                "deviation %s.",
                plan.steps,
                ", ".join(f"{sd / plan.patients:.2g} for {n}" for n, sd in [*noise.items()][:5]),
            )

    def has_room(self) -> bool:
        if self.run.multiplier is None:
            warnings.warn("The planned validations are spent, so this is skipped.", stacklevel=2)
        return self.run.multiplier is not None

    def means(self) -> dict[str, float]:
        """A sanity check only rehearses, at no cost, and gets the middle of each range."""
        pipeline, size = self._scorer.pipeline, len(self._names)
        pipeline.around.snapshots.expire()
        if not self._is_rehearsed:
            with self._isolated():
                self._rehearse()
        if pipeline.trainer.sanity_checking:
            return self._named(self._middle)
        noisy = self.run.noisy_gradient(self._contributions(), size)
        self.run.plan_next(size)
        return self._named(self._middle + self._reach * noisy.cpu())

    def _contributions(self) -> Iterator[torch.Tensor]:
        with self._isolated():
            for patient in self.run.lots.draw():
                scores = self._scorer.scores(patient)
                own = self._middle.new_tensor([scores.get(n, math.nan) for n in self._names])
                scaled = ((own - self._middle) / self._reach).clamp(-1, 1)
                yield scaled.where(own.isfinite(), 0)[None]
            self._order.require_unchanged()

    def _rehearse(self) -> None:
        """Score patients until every metric was logged, and discard it."""
        scorer = self._scorer
        # A module may log nothing in a sanity check, so it is not told that this is one.
        in_earnest = patched(scorer.pipeline.trainer.state, "stage", RunningStage.VALIDATING)
        with in_earnest, patched(scorer.pipeline.around, "every_branch", True):
            for patient in self.run.lots.everyone():
                scorer.scores(patient)
                if scorer.logged.issuperset(self._names):
                    self._is_rehearsed = True
                    return
        raise MedprivError(
            f"validation_metrics names {sorted({*self._names} - scorer.logged)}, but the module's "
            f"validation logs only {sorted(scorer.logged)}. Log each with self.log, in "
            "a validation step or in on_validation_epoch_end."
        )

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        pipeline = self._scorer.pipeline
        before, (afterwards,) = pipeline.versions(), self.run.randomness.seeds((1,)).tolist()
        streams = global_streams_kept(pipeline.module.device)
        with streams, self._interrupts.allowed(), about_validation():
            try:
                yield
            finally:
                pipeline.reseed(afterwards)  # No generator may recall the last patient.
        if pipeline.versions() != before:
            raise MedprivError(
                "validation_step changed the real module through a library's variable, so it now "
                "holds private data without noise. Discard it, and reach the network through self."
            )

    def _named(self, values: torch.Tensor) -> dict[str, float]:
        return dict(zip(self._names, values.tolist(), strict=True))
