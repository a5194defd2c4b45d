"""One ``fit`` of a user's own module: its cohort, its run, and the checks on their code."""

import logging
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer

from medpriv.dpsgd.cohort import Cohort, find_cohort
from medpriv.dpsgd.given_noise import GivenNoise, NoiseSettings
from medpriv.dpsgd.ids import PatientIds, person_of
from medpriv.dpsgd.item_checks import CaseOrder, check_items, cohort_digest
from medpriv.dpsgd.lightning import history, refusals
from medpriv.dpsgd.lightning.pipeline import Pipeline
from medpriv.dpsgd.lightning.release import state_mark
from medpriv.dpsgd.lightning.scoring import Scorer
from medpriv.dpsgd.lightning.stepper import IsolatedStepper
from medpriv.dpsgd.lightning.steps import Fit
from medpriv.dpsgd.lightning.validation import (
    PrivateValidation,
    ValidationSettings,
    about_validation,
    planned_validations,
    require_other_items,
)
from medpriv.dpsgd.patching import patched
from medpriv.dpsgd.run import PrivateRun
from medpriv.dpsgd.schedules import Schedule, make_schedule
from medpriv.dpsgd.settings import Plan, Settings
from medpriv.privacy.account import Account
from medpriv.privacy.accounting import check_target
from medpriv.privacy.people import Person
from medpriv.privacy.provenance import Provenance, refuse_adapted, weight_marks
from medpriv.privacy.randomness import Randomness
from medpriv.support.errors import MedprivError
from medpriv.support.spec import digest

_log = logging.getLogger("medpriv")


@dataclass
class Options:
    """All that outlasts one ``fit``."""

    settings: Settings
    patient_ids: PatientIds
    record: history.Record
    validate: bool
    fast: bool
    insecure_seed: int | None = None
    note: history.SharedNote = field(default_factory=history.SharedNote)
    #: Both are set for private validation. ``validate`` declares that it is public.
    validation_ids: PatientIds | None = None
    validation: ValidationSettings | None = None


class UsersFit(Fit):
    """Takes nothing about the module or the dataset on trust."""

    def __init__(self, options: Options, trainer: Trainer, module: LightningModule) -> None:
        if options.validation and not trainer.enable_validation:
            raise MedprivError(
                "validation_ids is given, but the Trainer would not validate. It needs a "
                "validation_step, a validation DataLoader, and limit_val_batches above 0."
            )
        if trainer.enable_validation and not (options.validate or options.validation):
            warnings.warn(
                "Validation is skipped, because its scores would reveal patients. Pass "
                "validation_ids and validation_metrics for noisy scores, or "
                "validation_is_public=True if those patients need no protection.",
                stacklevel=2,
            )
        super().__init__(trainer, module, validate=options.validate)
        self._options, self._patches = options, ExitStack()
        self._validation: PrivateValidation | None = None

    @cached_property
    def cohort(self) -> Cohort:
        return self._found(self.takeover.their_loader(), self._options.patient_ids, self.saved)

    @property
    def rate(self) -> float:
        by_batch = min(1.0, self.cohort.batch_size / self.cohort.count)
        return self._options.settings.sampling_rate or by_batch

    def open_run(self) -> PrivateRun:
        options, ranks, settings = self._options, self.ranks, self._options.settings
        self._refuse_unsound()
        cohort, patients, scored = self.cohort, self.cohort.count, self._validation_cohort()
        most = max(patients, scored.count if scored else 0)
        check_target(settings.epsilon or 1, settings.delta, most)  # Given noise has no epsilon yet.
        parts = [settings.digest(), self.rate, patients, self.total_steps]
        if options.validation:
            parts += [options.validation.digest(), self._validations(self.total_steps)]
        plan = digest(parts)
        people = self._tried(cohort, plan)
        with about_validation():
            others = self._tried(scored, plan) if scored else []
        self._order = CaseOrder(cohort)
        self._first_marks = weight_marks(self.module.state_dict().values())
        note = {**ranks.from_first(lambda: self._choose_run(plan)), "patients": patients}
        schedules = [self._schedule(note)]
        if options.validation and scored:
            validations, own = self._validations(note["steps"]), schedules[0].plan.settings
            schedules.append(make_schedule(options.validation.plan(own, validations, scored.count)))
            note["validation_patients"] = scored.count
        note["epsilons"] = [schedule.budget.epsilon for schedule in schedules]
        record, accounts = options.record, list[Account]()

        def admit() -> dict[str, Any]:
            accounts.append(record.account(note, schedules[0].budget, people))
            if scored:
                record.require_apart(people, others, note)
                accounts.append(record.account(note, schedules[1].budget, others, validating=True))
            return history.provenance_of(note, *accounts).model_dump(mode="json")

        options.note.write(note | {"made": ranks.from_first(admit)})
        self._note_checkpoints()
        if scored:
            self._validate_privately(self._run(schedules[1], scored, accounts[1:], ranks.count))
        return self._run(schedules[0], cohort, accounts, 0)

    def new_stepper(self, run: PrivateRun) -> IsolatedStepper:
        if smoothness := self._options.settings.smoothness:
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = 1 / (2 * smoothness)
        pipeline = Pipeline(self.trainer, self.module, self.takeover.muted)
        pipeline.check_weights = self._refuse_uncounted
        if self._validation:
            pipeline.keep_from(self._validation.run.lots.cohort)
        return IsolatedStepper(run, pipeline, fast=self._options.fast)

    @property
    def rescue_checkpoint(self) -> Path:
        folder = getattr(self.trainer.checkpoint_callback, "dirpath", None)
        # Lightning's ckpt_path="last" finds a name that starts like this.
        name = f"last-interrupted-{self._options.note.read()['run'][:8]}.ckpt"
        return Path(folder or Path(self.trainer.default_root_dir, "checkpoints"), name)

    def record(self) -> dict[str, Any]:
        assert self.run is not None
        note = self._options.note.read()
        counts = {note["run"]: self.run.position.released}
        if self._validation:
            counts[history.validation_run(note)] = self._validation.run.position.released
        return note | super().record() | {"releases": {run: n for run, n in counts.items() if n}}

    def check_start(self) -> None:
        """Refuse weights with a cost that a hook has loaded since the run was admitted."""
        late = weight_marks(self.module.state_dict().values()) - self._first_marks
        self._first_marks |= late
        if self.ranks.from_first(lambda: self._options.record.register.recognise(late)):
            raise MedprivError(
                "Weights that medpriv trained were loaded after the fit had started, too late to "
                "count their cost. Load them before fit, or in the module's setup."
            )

    def check_step(self) -> None:
        refusals.check_step(self.trainer, self.module)

    def check_lot(self) -> None:
        self._order.require_unchanged()
        refusals.check_steering(refusals.monitored_metrics(self.trainer), self.takeover.muted)

    def close(self) -> None:
        super().close()
        self._patches.close()
        if self._validation:
            self._validation.run.lots.close()

    def _refuse_unsound(self) -> None:
        options, trainer = self._options, self.trainer
        refusals.check_without_opacus(*self.module.modules(), *trainer.optimizers)
        refusals.check_layers(self.module)
        refusals.check_optimizer(trainer, literal_rule=options.settings.schedule == "pur_literal")
        if not options.validate:
            monitored = refusals.monitored_metrics(trainer)
            noisy = options.validation.validation_metrics if options.validation else ()
            private = {name: reader for name, reader in monitored.items() if name not in noisy}
            refusals.check_steering(private, private)

    def _refuse_uncounted(self, weights: list[torch.Tensor]) -> None:
        """A teacher in a global or a list is a starting point too, but no state_dict shows it."""
        own = set(map(id, self.module.parameters()))
        marks = weight_marks(each for each in weights if id(each) not in own) - self._first_marks
        if makers := marks and self._options.record.register.recognise(marks):
            refuse_adapted("A network that a step uses", makers)
            raise MedprivError(
                "A step uses weights that medpriv trained, but they lie outside the module, so "
                "their cost cannot be counted. Make their network an attribute of the module."
            )

    def _found(self, loader: object, ids: PatientIds | None, saved: history.Note) -> Cohort:
        """Those who have withdrawn are left out. A resumed run goes on counting them."""
        refusals.check_without_opacus(loader)
        record, cohort = self._options.record, find_cohort(loader, ids)
        people = [person_of(each, record.cohort) for each in cohort.ids]
        gone, empty = self.ranks.from_first(lambda: record.withdrawn(people, saved))
        if gone:
            names = ", ".join(sorted(person.name or "a patient" for person in gone))
            warnings.warn(f"Left out, as they have withdrawn: {names}.", stacklevel=2)
        return cohort.without({at for at, each in enumerate(people) if each in gone}, empty)

    def _tried(self, cohort: Cohort, plan: str) -> list[Person]:
        """Check a cohort's items and IDs, and return its patients."""
        ranks = self.ranks
        ranks.from_all(lambda: check_items(cohort))
        if ranks.count > 1 and len(set(ranks.from_all(lambda: (plan, cohort_digest(cohort))))) > 1:
            raise MedprivError(
                "The processes differ in their training data, patient_ids or settings, so one "
                "patient could count in several of them. Give each the same whole dataset: seed "
                "any random split, as with seed_everything, and sort lists of files."
            )
        people = [person_of(each, self._options.record.cohort) for each in cohort.ids]
        if len({person.marks for person in people}) < len(people):
            raise MedprivError("Some patient_ids differ only in case, spaces or type. Unify them.")
        return people

    def _schedule(self, note: history.Note) -> Schedule:
        settings = self._options.settings
        plan = Plan(settings, self.rate, note["steps"], note["patients"])
        if isinstance(settings, NoiseSettings):
            given = GivenNoise(plan, settings.noise_multiplier)
            if self.trainer.is_global_zero:
                _log.warning("These %d steps cost epsilon %g.", plan.steps, given.budget.epsilon)
            return given
        schedule = make_schedule(plan)
        if note["run"] == self.saved.get("run"):
            schedule.state |= self.saved["schedule"]
        return schedule

    def _run(
        self, schedule: Schedule, cohort: Cohort, accounts: list[Account], stream: int
    ) -> PrivateRun:
        seed, ranks = self._options.insecure_seed, self.ranks
        randomness = Randomness(insecure_seed=None if seed is None else seed + stream + ranks.rank)
        return PrivateRun(schedule, cohort, next(iter(accounts), None), ranks, randomness)

    def _validation_cohort(self) -> Cohort | None:
        if not self._options.validation:
            return None
        loader, ids = self.takeover.their_validation_loader(), self._options.validation_ids
        run, count = history.validation_run(self.saved), self.saved.get("validation_patients")
        with about_validation():
            cohort = self._found(loader, ids, {"run": run, "patients": count})
        require_other_items(self.cohort, cohort)
        return cohort

    def _validations(self, last_steps: int) -> int:
        end = max(1, self.total_steps)
        steps = range(end - max(1, last_steps), end)
        return planned_validations(self.trainer, max(1, self.limited_epoch), steps)

    def _validate_privately(self, run: PrivateRun) -> None:
        settings, pipeline = self._options.validation, Pipeline(self.trainer, self.module, set())
        assert settings is not None
        pipeline.check_weights = self._refuse_uncounted
        for cohort in (self.cohort, run.lots.cohort):
            pipeline.keep_from(cohort)
        scorer = Scorer(pipeline, settings.validation_metrics)
        self._validation = own = PrivateValidation(settings, run, scorer, self.interrupts)
        self.takeover.validate_privately(run.lots.cohort.loader, own.has_room, own.means)

    def _note_checkpoints(self) -> None:
        """A checkpoint of the weights alone calls no hook, but every one is saved this way."""
        strategy, save = self.trainer.strategy, self.trainer.strategy.save_checkpoint

        def noting(checkpoint: dict[str, Any], *places: Any, **options: Any) -> None:
            self._note_weights(checkpoint["state_dict"])
            save(checkpoint, *places, **options)

        self._patches.callback(lambda: self._note_weights(self.module.state_dict()))
        self._patches.enter_context(patched(strategy, "save_checkpoint", noting))

    def _note_weights(self, state: Mapping[str, Any]) -> None:
        """Layers that still hold their starting values are no patient's."""
        if self.trainer.is_global_zero and self.trainer.global_step > self.steps_before:
            marks = {*weight_marks(state.values()), state_mark(state)}
            made = Provenance(**self._options.note.read()["made"])
            self._options.record.register.note_product(marks - self._first_marks, made)

    def _choose_run(self, plan: str) -> history.Note:
        """Resume the checkpoint's run if its plan is unchanged, or else start a new one."""
        record, saved = self._options.record, self.saved
        if saved and (resumed := record.resumed(saved, plan)):
            return resumed
        loaded = [saved] if saved else history.loaded_notes(self.module)
        steps = max(1, self.total_steps - self.steps_before)
        return record.begun(plan, steps, self._first_marks, loaded)
