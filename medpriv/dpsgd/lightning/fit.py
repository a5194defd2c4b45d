"""One ``fit`` of a user's own module: its cohort, its run, and the checks on their code."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer

from medpriv.dpsgd.cohort import Cohort, find_cohort
from medpriv.dpsgd.ids import PatientIds, person_of
from medpriv.dpsgd.item_checks import CaseOrder, check_items, cohort_digest
from medpriv.dpsgd.lightning import history, refusals
from medpriv.dpsgd.lightning.pipeline import Pipeline
from medpriv.dpsgd.lightning.release import state_digest
from medpriv.dpsgd.lightning.stepper import IsolatedStepper
from medpriv.dpsgd.lightning.steps import Fit
from medpriv.dpsgd.patching import patched
from medpriv.dpsgd.run import PrivateRun
from medpriv.dpsgd.schedules import make_schedule
from medpriv.dpsgd.settings import Plan, Settings
from medpriv.privacy.accounting import check_target
from medpriv.privacy.provenance import Provenance, weight_marks
from medpriv.privacy.randomness import Randomness
from medpriv.support.errors import MedprivError
from medpriv.support.spec import digest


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


class UsersFit(Fit):
    """Takes nothing about the module or the dataset on trust."""

    def __init__(self, options: Options, trainer: Trainer, module: LightningModule) -> None:
        if trainer.enable_validation and not options.validate:
            warnings.warn(
                "Validation is skipped, because its scores would reveal patients. If those "
                "patients need no protection, pass validation_is_public=True.",
                stacklevel=2,
            )
        super().__init__(trainer, module, validate=options.validate)
        self._options, self._patches = options, ExitStack()
        #: The digests of the weights that it has saved.
        self.checkpoints: set[str] = set()

    @cached_property
    def cohort(self) -> Cohort:
        """Those who have withdrawn are left out. A resumed run goes on counting them."""
        record = self._options.record
        cohort = find_cohort(self.takeover.their_loader(), self._options.patient_ids)
        people = [person_of(each, record.cohort) for each in cohort.ids]
        gone, empty = self.ranks.from_first(lambda: record.withdrawn(people, self.saved))
        if gone:
            names = ", ".join(sorted(person.name or "a patient" for person in gone))
            warnings.warn(f"Left out, as they have withdrawn: {names}.", stacklevel=2)
        return cohort.without({at for at, each in enumerate(people) if each in gone}, empty)

    @property
    def rate(self) -> float:
        by_batch = min(1.0, self.cohort.batch_size / self.cohort.count)
        return self._options.settings.sampling_rate or by_batch

    def open_run(self) -> PrivateRun:
        options, ranks, settings = self._options, self.ranks, self._options.settings
        refusals.check_layers(self.module)
        refusals.check_optimizer(self.trainer, literal_rule=settings.schedule == "pur_literal")
        if not options.validate:
            monitored = refusals.monitored_metrics(self.trainer)
            refusals.check_steering(monitored, private=monitored)
        cohort, patients = self.cohort, self.cohort.count
        check_target(settings.epsilon, settings.delta, patients)
        plan = digest([settings.digest(), self.rate, patients, self.total_steps])
        ranks.from_all(lambda: check_items(cohort))
        self._order = CaseOrder(cohort)
        if ranks.count > 1 and len(set(ranks.from_all(lambda: (plan, cohort_digest(cohort))))) > 1:
            raise MedprivError(
                "The processes differ in their training items, patient_ids or settings, so one "
                "patient could count in several of them. Give each the same whole dataset: seed "
                "any random split, as with seed_everything, and sort lists of files."
            )
        self._first_marks = weight_marks(self.module.state_dict().values())
        note = {**ranks.from_first(lambda: self._choose_run(plan)), "patients": patients}
        schedule = make_schedule(Plan(settings, self.rate, note["steps"], patients))
        if note["run"] == self.saved.get("run"):
            schedule.state |= self.saved["schedule"]
        people, accounts = [person_of(each, options.record.cohort) for each in cohort.ids], []
        if len({person.marks for person in people}) < len(people):
            raise MedprivError("Some patient_ids differ only in case, spaces or type. Unify them.")

        def admit() -> dict[str, Any]:
            accounts.append(account := options.record.account(note, schedule.budget, people))
            return history.provenance_of(account).model_dump(mode="json")

        options.note.write(note | {"made": ranks.from_first(admit)})
        self._note_checkpoints()
        seed = options.insecure_seed
        randomness = Randomness(insecure_seed=None if seed is None else seed + ranks.rank)
        return PrivateRun(schedule, cohort, next(iter(accounts), None), ranks, randomness)

    def new_stepper(self, run: PrivateRun) -> IsolatedStepper:
        if smoothness := self._options.settings.smoothness:
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = 1 / (2 * smoothness)
        pipeline = Pipeline(self.trainer, self.module, self.takeover.muted)
        return IsolatedStepper(run, pipeline, fast=self._options.fast)

    @property
    def rescue_checkpoint(self) -> Path:
        folder = getattr(self.trainer.checkpoint_callback, "dirpath", None)
        # Lightning's ckpt_path="last" finds a name that starts like this.
        name = f"last-interrupted-{self._options.note.read()['run'][:8]}.ckpt"
        return Path(folder or Path(self.trainer.default_root_dir, "checkpoints"), name)

    def record(self) -> dict[str, Any]:
        assert self.run is not None
        note, released = self._options.note.read(), self.run.position.released
        return note | super().record() | {"releases": {note["run"]: released} if released else {}}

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
            self.checkpoints.add(state_digest(state))
            marks = weight_marks(state.values())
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
