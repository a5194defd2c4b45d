"""One ``fit`` under the callback, from finding its cohort to its last step."""

import secrets
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer

from medpriv._errors import MedprivError
from medpriv._spec import digest
from medpriv.dpsgd import refusals
from medpriv.dpsgd._lightning import Takeover
from medpriv.dpsgd.cohort import find_cohort
from medpriv.dpsgd.history import SharedNote, locate_ledgers, read_runs
from medpriv.dpsgd.lots import Lots
from medpriv.dpsgd.ranks import Ranks
from medpriv.dpsgd.run import PrivateRun
from medpriv.dpsgd.schedules import Schedule, make_schedule
from medpriv.dpsgd.settings import Settings
from medpriv.dpsgd.stepper import Stepper
from medpriv.privacy.accounting import check_target
from medpriv.privacy.ledger import Account, Ledger
from medpriv.privacy.randomness import Randomness

#: The module remembers its ledgers, so that a new callback on the same weights counts them.
MODULE_TAG = "_medpriv_ledgers"
PURPOSE = "DP-SGD"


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
            trainer, module, start=self._start, private_step=self._step, validate=options.validate
        )

    def resume_from(self, saved: dict[str, Any], global_step: int) -> None:
        self._saved, self._steps_before = saved, global_step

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

    def _start(self, loader: object) -> int:
        """Fix the plan from public numbers, and return the steps in an epoch."""
        options, ranks, settings = self._options, self._ranks, self._options.settings
        cohort = find_cohort(loader, options.patient_ids)
        patients = len(cohort.patients)
        check_target(settings.epsilon, settings.delta, patients)
        rate = settings.sampling_rate or min(1.0, cohort.batch_size / patients)
        epoch = round(1 / rate)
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
        setattr(self._module, MODULE_TAG, tuple(note["ledgers"]))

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
        return epoch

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
        earlier = [*getattr(self._module, MODULE_TAG, ()), *options.note.read().get("ledgers", ())]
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
        spent = sum(other.budget.epsilon for other in read_runs(ledgers) if other.id != run)
        if spent and not options.standing:
            warnings.warn(
                f"This is a new run on weights that have already cost epsilon {spent:g}. With it, "
                f"statement() will give {spent + options.settings.epsilon:g}.",
                stacklevel=2,
            )
        return {"ledgers": ledgers, "run": run, "plan": plan, "steps": steps}

    def _open_account(self, note: dict[str, Any], schedule: Schedule) -> Account:
        return Ledger(Path(note["ledgers"][-1])).account(note["run"], schedule.budget, PURPOSE)
