"""The Lightning callback."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning_utilities import apply_to_collection
from monai.data import MetaTensor
from pydantic import ValidationError

from medpriv._errors import MedprivError
from medpriv._spec import explain
from medpriv.dpsgd import refusals
from medpriv.dpsgd._lightning import callbacks_of
from medpriv.dpsgd.cohort import plain_ids
from medpriv.dpsgd.fit import PURPOSE_WITHOUT_IDS, Fit, Options
from medpriv.dpsgd.gradients import plain
from medpriv.dpsgd.history import count_releases, module_ledgers, read_runs, tag_module
from medpriv.dpsgd.settings import Clipping, Sampling, ScheduleName, Settings
from medpriv.privacy.statement import site_statement, study_statement

CHECKPOINT_FORMAT = 1
_CHECKPOINT_KEY = "medpriv"
_ONE_ITEM_ASSUMED = (
    "No patient_ids were given, so one dataset item per patient was assumed. If a patient has "
    "several items, the stated epsilon does not hold for them."
)
_STARTING_POINT = "The starting weights and all preprocessing are assumed to be public."


class DifferentialPrivacy(Callback):
    """Make a Trainer's ``fit`` (epsilon, delta)-differentially private for each patient.

    The LightningModule and the DataLoader stay as they are. docs/callback.md has the details.

    Args:
        epsilon: The budget of one ``fit``. Its length is the Trainer's ``max_steps`` or
            ``max_epochs``.
        delta: Must be below 1 / patients.
        schedule: ``pur`` adapts the noise to a private estimate of the gradient norm.
            ``geometric`` and ``constant`` are fixed in advance. ``pur_literal`` is for
            full-batch smooth problems, and needs ``smoothness``.
        max_grad_norm: The length to which each patient's whole gradient is clipped.
        clipping: ``normalised`` also scales short gradients up to that length.
        sampling_rate: Each patient's chance to be in a step. By default, the loader's batch size
            over the number of patients.
        sampling: ``importance`` computes patients less often while their gradients are shorter
            than ``max_grad_norm``.
        patient_ids: One ID per item of the training dataset.
        ledger: A standing ledger, which adds up every run that names it.
        validation_is_public: Declare that the validation patients need no protection. Otherwise
            validation is skipped.
        items_per_patient: Use at most this many of a patient's items in a step, drawn at random.
        noise_decay: For ``geometric``, the last step's noise over the first's.
        smoothness: For ``pur_literal``, a public bound on the loss's curvature.
        fast: Batch patients through known convolutional networks. The result is the same.
    """

    def __init__(
        self,
        epsilon: float,
        delta: float,
        *,
        schedule: ScheduleName = "pur",
        max_grad_norm: float = 1.0,
        clipping: Clipping = "flat",
        sampling_rate: float | None = None,
        sampling: Sampling = "uniform",
        patient_ids: Iterable[Any] | None = None,
        ledger: str | os.PathLike[str] | None = None,
        validation_is_public: bool = False,
        items_per_patient: int | None = None,
        noise_decay: float = 0.5,
        smoothness: float | None = None,
        fast: bool = True,
    ) -> None:
        try:
            settings = Settings(
                epsilon=epsilon,
                delta=delta,
                schedule=schedule,
                max_grad_norm=max_grad_norm,
                clipping=clipping,
                sampling_rate=sampling_rate,
                sampling=sampling,
                items_per_patient=items_per_patient,
                noise_decay=noise_decay,
                smoothness=smoothness,
            )
        except ValidationError as error:
            raise MedprivError(f"DifferentialPrivacy: {explain(error)}.") from None
        ids = None if patient_ids is None else plain_ids(patient_ids)
        standing = None if ledger is None else Path(ledger).expanduser().absolute()
        self._options = Options(settings, ids, standing, validation_is_public, fast)
        self._fit: Fit | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None}

    def statement(self) -> dict[str, Any]:
        """Return the guarantee of everything in this callback's ledgers, as in privacy.json."""
        note = self._options.note.read()
        if not note:
            raise MedprivError("There is no statement before the Trainer's fit has started.")
        runs = read_runs(note["ledgers"])
        assumed = any(run.purpose == PURPOSE_WITHOUT_IDS for run in runs)
        limits = [*[_ONE_ITEM_ASSUMED] * assumed, _STARTING_POINT]
        statement = study_statement(
            {"local": site_statement(runs, note["patients"])}, limits=limits
        )
        return statement | {"one_item_per_patient_assumed": assumed}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if sum(isinstance(c, DifferentialPrivacy) for c in callbacks_of(trainer)) > 1:
            raise MedprivError("A Trainer takes only one DifferentialPrivacy callback.")
        refusals.check_trainer(trainer, pl_module)
        if self._options.patient_ids is None:
            warnings.warn(_ONE_ITEM_ASSUMED, stacklevel=2)
        self._fit = Fit(self._options, trainer, pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        refusals.check_layers(pl_module)
        refusals.check_optimizer(
            trainer, literal_rule=self._options.settings.schedule == "pur_literal"
        )
        if not self._options.validate:
            monitored = refusals.monitored_metrics(trainer)
            refusals.check_steering(monitored, private=monitored)
        assert self._fit is not None
        self._fit.open()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._fit is not None
        self._fit.begin()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        saved = checkpoint.get(_CHECKPOINT_KEY, {})
        if saved.get("format", CHECKPOINT_FORMAT) != CHECKPOINT_FORMAT:
            raise MedprivError("The checkpoint's privacy record is too new. Upgrade medpriv.")
        if self._fit and trainer.state.fn == "fit":
            self._fit.resume_from(saved, checkpoint.get("global_step", 0))
        elif saved:  # Loaded for validation or prediction; a later fit would start from these.
            tag_module(pl_module, [*module_ledgers(pl_module), *saved["ledgers"]])

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # A MetaTensor, such as a logged score, carries its scan's path and header.
        for part in ("callbacks", "loops"):
            checkpoint[part] = apply_to_collection(checkpoint[part], MetaTensor, plain)
        if trainer.is_global_zero and (note := self._options.note.read()):
            checkpoint[_CHECKPOINT_KEY] = note | {
                "format": CHECKPOINT_FORMAT,
                "releases": {run.id: count_releases(run) for run in read_runs(note["ledgers"])},
                "schedule": dict(self._fit.run.schedule.state)
                if self._fit and self._fit.run
                else {},
            }

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._fit:
            self._fit.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.teardown(trainer, pl_module, "fit")
