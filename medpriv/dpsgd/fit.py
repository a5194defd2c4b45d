"""One ``fit`` under the callback, from finding its cohort to its last step."""

import secrets
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer

from medpriv._errors import MedprivError
from medpriv._spec import digest
from medpriv.dpsgd import refusals
from medpriv.dpsgd._lightning import Takeover
from medpriv.dpsgd.cohort import Cohort, find_cohort
from medpriv.dpsgd.history import (
    SharedNote,
    locate_ledgers,
    module_ledgers,
    read_runs,
    require_latest,
    tag_module,
)
from medpriv.dpsgd.lots import Lots
from medpriv.dpsgd.ranks import Ranks
from medpriv.dpsgd.run import PrivateRun
from medpriv.dpsgd.schedules import Schedule, make_schedule
from medpriv.dpsgd.settings import Settings
from medpriv.dpsgd.stepper import Stepper
from medpriv.privacy.accounting import check_target
from medpriv.privacy.ledger import Account, Ledger
from medpriv.privacy.randomness import Randomness

PURPOSE = "DP-SGD"
PURPOSE_WITHOUT_IDS = "DP-SGD, assuming one item per patient"


@dataclass
class Options:
    settings: Settings
    patient_ids: Sequence[Hashable] | None
    standing: Path | None
    validate: bool
    fast: bool
    #: A study names its run, so that it goes on from the ledger even without a checkpoint.
    run_id: str | None = None
    insecure_seed: int | None = None
    note: SharedNote = field(default_factory=SharedNote)


class Fit:
    def __init__(self, options: Options, trainer: Trainer, module: LightningModule) -> None:
        self._options, self._trainer, self._module = options, trainer, module
        self._ranks = Ranks(trainer.strategy, trainer.global_rank, trainer.world_size)
        self._steps_before = trainer.global_step
        self._saved: dict[str, Any] = {}
        self._lots: Lots | None = None
        self.run: PrivateRun | None = None
        if trainer.enable_validation and not options.validate:
            warnings.warn(
                "Validation is skipped, because its scores would reveal patients. If those "
                "patients need no protection, pass validation_is_public=True.",
                stacklevel=2,
            )
        self._takeover = Takeover(
            trainer,
            module,
            epoch=lambda: (self._epoch, self._cohort.loader),
            private_step=self._step,
            validate=options.validate,
        )

    def resume_from(self, saved: dict[str, Any], global_step: int) -> None:
        self._saved, self._steps_before = saved, global_step
        if global_step and not saved:
            raise MedprivError(
                "This checkpoint was trained without DifferentialPrivacy, so its weights are not "
                "private. If it saw only public data, load its state_dict and start a new fit."
            )

    def begin(self) -> None:
        assert self.run is not None and self._lots is not None
        monitored = refusals.monitored_metrics(self._trainer)
        self.stepper = Stepper(
            self._module,
            self._takeover,
            self._lots,
            self.run,
            fast=self._options.fast,
            before_release=lambda: refusals.check_steering(monitored, self._takeover.muted),
            rehearse=True,
        )
        self.run.plan_next(self.stepper.engine.layout.size)
        if smoothness := self._options.settings.smoothness:
            for group in self._trainer.optimizers[0].param_groups:
                group["lr"] = 1 / (2 * smoothness)
        if self.run.multiplier is None:
            warnings.warn("This run's privacy budget is spent, so no step is taken.", stacklevel=2)
            self._takeover.stop()

    def close(self) -> None:
        self._takeover.close()
        if self._lots:
            self._lots.close()

    def _step(self, batch_index: int) -> torch.Tensor:
        assert self.run is not None
        multiplier = self.run.multiplier
        loss = self.stepper.step(batch_index)
        assert multiplier is not None
        self._takeover.log("privacy/budget_used", self.run.position.used, prog_bar=True)
        self._takeover.log("privacy/noise_multiplier", multiplier)
        if self.run.multiplier is None:
            self._takeover.stop()
        return loss

    @cached_property
    def _cohort(self) -> Cohort:
        return find_cohort(self._takeover.their_loader(), self._options.patient_ids)

    @property
    def _rate(self) -> float:
        by_batch = min(1.0, self._cohort.batch_size / len(self._cohort.patients))
        return self._options.settings.sampling_rate or by_batch

    @property
    def _epoch(self) -> int:
        return round(1 / self._rate)

    def open(self) -> None:
        """Fix the plan from public numbers. Any checkpoint must have been loaded by now."""
        options, ranks, settings = self._options, self._ranks, self._options.settings
        cohort, rate, epoch = self._cohort, self._rate, self._epoch
        patients = len(cohort.patients)
        check_target(settings.epsilon, settings.delta, patients)
        plan = digest([settings.digest(), rate, patients, self._total_steps(epoch)])
        identities = [repr(patient) for patient in options.patient_ids or ()]
        ranks.require_equal(digest([plan, cohort.patients, identities]), "dataset and patient_ids")

        note = ranks.from_first(lambda: self._choose_run(plan, epoch))
        note["patients"] = patients
        schedule = make_schedule(settings, rate, note["steps"], patients)
        if note["run"] == self._saved.get("run"):
            schedule.state |= self._saved["schedule"]
        ranks.from_first(lambda: bool(self._open_account(note, schedule)))
        account = self._open_account(note, schedule) if ranks.rank == 0 else None
        options.note.write(note)
        tag_module(self._module, note["ledgers"])

        seed = options.insecure_seed
        randomness = Randomness(insecure_seed=None if seed is None else seed + ranks.rank)
        self.run = PrivateRun(schedule, account, ranks, randomness)
        self._lots = Lots(
            cohort,
            rate,
            randomness,
            shard=ranks.shard,
            items_per_patient=settings.items_per_patient,
        )

    def _total_steps(self, epoch: int) -> int:
        trainer, limit = self._trainer, self._trainer.limit_train_batches
        epoch = min(epoch, limit) if isinstance(limit, int) else int(epoch * limit)
        epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
        lengths = [trainer.max_steps] * (trainer.max_steps >= 0) + [epochs * epoch] * (epochs >= 0)
        if not lengths:
            raise MedprivError(
                "The noise depends on the run's length: set max_steps or max_epochs."
            )
        return min(lengths)

    def _choose_run(self, plan: str, epoch: int) -> dict[str, Any]:
        """Resume the checkpoint's run if its plan is unchanged, or else start a new one."""
        options, saved = self._options, self._saved
        earlier = [*module_ledgers(self._module), *options.note.read().get("ledgers", ())]
        earlier += locate_ledgers(saved, options.standing) if saved else []
        run = options.run_id or secrets.token_hex(16)
        fresh = Path(self._trainer.default_root_dir, "privacy", f"{run}.ledger").absolute()
        own = str(options.standing or (earlier[-1] if earlier else fresh))
        if own not in earlier:
            Ledger.open_or_create(Path(own))
        ledgers = [*(path for path in dict.fromkeys(earlier) if path != own), own]
        steps = max(1, self._total_steps(epoch) - self._steps_before)
        if saved.get("plan") == plan and saved["run"] in {r.id for r in read_runs([own])}:
            run, steps = saved["run"], saved["steps"]
            require_latest(own, ledgers, run)
        spent = sum(other.budget.epsilon for other in read_runs(ledgers) if other.id != run)
        if spent and not options.standing:
            warnings.warn(
                f"This is a new run on weights that have already cost epsilon {spent:g}. With it, "
                f"statement() will give {spent + options.settings.epsilon:g}.",
                stacklevel=2,
            )
        return {"ledgers": ledgers, "run": run, "plan": plan, "steps": steps}

    def _open_account(self, note: dict[str, Any], schedule: Schedule) -> Account:
        purpose = PURPOSE_WITHOUT_IDS if self._options.patient_ids is None else PURPOSE
        return Ledger(Path(note["ledgers"][-1])).account(note["run"], schedule.budget, purpose)
