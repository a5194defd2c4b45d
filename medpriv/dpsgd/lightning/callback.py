"""The Lightning callback."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Mapping
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from lightning import LightningModule, Trainer
from lightning_utilities import apply_to_collection
from monai.data import MetaTensor

from medpriv.dpsgd.given_noise import NoiseSettings
from medpriv.dpsgd.gradients import plain
from medpriv.dpsgd.ids import PatientIds, Withheld, parse_ids, person_of
from medpriv.dpsgd.lightning import refusals
from medpriv.dpsgd.lightning.fit import Options, UsersFit
from medpriv.dpsgd.lightning.history import Record, origins_of, tag_as_loaded
from medpriv.dpsgd.lightning.hyperparameters import WITHHELD, withhold_ids
from medpriv.dpsgd.lightning.inputs import network_inputs
from medpriv.dpsgd.lightning.release import FinalWeights, checkpoint_weights, write_release
from medpriv.dpsgd.lightning.steps import CHECKPOINT_FORMAT, CHECKPOINT_KEY, PrivateSteps
from medpriv.dpsgd.lightning.takeover import callbacks_of
from medpriv.dpsgd.lightning.validation import ValidationSettings, about_validation
from medpriv.dpsgd.settings import Clipping, Sampling, ScheduleName, Settings
from medpriv.privacy.ledger import Ledger
from medpriv.privacy.records import Cap
from medpriv.privacy.statement import Statement
from medpriv.report.wording import BY_GRADIENTS
from medpriv.support.errors import MedprivError
from medpriv.support.spec import Positive, Spec

if TYPE_CHECKING:
    from medpriv.preprocessing import Preprocessing

_IDS = ("patient_ids", "validation_ids")
_STARTING_POINT = (
    "All preprocessing is assumed to be public, and so are starting weights that medpriv did not "
    "make."
)
_PRIVATE_LOGS = (
    "The Trainer's logs and checkpoints are not covered. The logs' timestamps follow how many "
    "patients each step drew, so keep them as private as the scans."
)


class _Lifetime(Spec):
    """The callback's arguments for the standing record."""

    lifetime_epsilon: Positive | None
    lifetime_delta: Positive | None
    cohort: str


class DifferentialPrivacy(PrivateSteps):
    """Make a Trainer's ``fit`` (epsilon, delta)-differentially private for each patient.

    The LightningModule and the DataLoader stay as they are. docs/callback.md has the details.

    Args:
        epsilon: The budget of one ``fit``. Its length is the Trainer's ``max_steps`` or
            ``max_epochs``.
        delta: Must be below 1 / patients.
        noise_multiplier: In place of ``epsilon``: the noise's standard deviation in clip norms, at
            every step. The epsilon that it costs is worked out before the first one.
        schedule: ``pur``, the default, adapts the noise to a private estimate of the gradient norm.
            ``geometric`` and ``constant`` are fixed in advance. ``pur_literal`` is for
            full-batch smooth problems, and needs ``smoothness``.
        max_grad_norm: The length to which each patient's whole gradient is clipped.
        clipping: ``normalised`` also scales short gradients up to that length.
        sampling_rate: Each patient's chance to be in a step. By default, the loader's batch size
            over the number of patients.
        sampling: ``importance`` computes patients less often while their gradients are shorter
            than ``max_grad_norm``.
        patient_ids: One ID per item of the training dataset, or a key or function that gives
            an item's ID. A key or function is checked at every step.
        cohort: A name for these patients, if other people have had the same IDs on this machine.
        ledger: The ledger to charge, in place of the one under ``MEDPRIV_HOME``.
        weights_are_public: Declare that starting weights which medpriv trained without noise saw
            only public data.
        lifetime_epsilon: The most that a patient may spend in all their runs. It is fixed when
            the ledger is created.
        lifetime_delta: The same for delta.
        validation_ids: As ``patient_ids``, for the validation dataset. Every validation then
            scores each of these patients alone, whatever ``limit_val_batches`` is.
        validation_metrics: The logged names whose noisy means are logged, each with the range to
            which a patient's score is clamped: ``{"val_dice": (0, 1)}``.
        validation_epsilon: What all the fit's validations cost those patients. By default, as much
            as training costs its patients.
        validation_is_public: Declare that the validation patients need no protection. Without this
            or ``validation_ids``, validation is skipped.
        items_per_patient: Use at most this many of a patient's items in a step, drawn at random.
        noise_decay: For ``geometric``, the last step's noise over the first's.
        smoothness: For ``pur_literal``, a public bound on the loss's curvature.
        fast: Batch patients through known convolutional networks. The result is the same.
    """

    def __init__(
        self,
        epsilon: float | None = None,
        delta: float | None = None,
        *,
        noise_multiplier: float | None = None,
        schedule: ScheduleName | None = None,
        max_grad_norm: float = 1.0,
        clipping: Clipping = "flat",
        sampling_rate: float | None = None,
        sampling: Sampling = "uniform",
        patient_ids: Iterable[Any] | str | int | Callable[[Any], Any] | None = None,
        cohort: str = "",
        ledger: str | os.PathLike[str] | None = None,
        weights_are_public: bool = False,
        lifetime_epsilon: float | None = None,
        lifetime_delta: float | None = None,
        validation_ids: Iterable[Any] | str | int | Callable[[Any], Any] | None = None,
        validation_metrics: Mapping[str, tuple[float, float]] | None = None,
        validation_epsilon: float | None = None,
        validation_is_public: bool = False,
        items_per_patient: int | None = None,
        noise_decay: float = 0.5,
        smoothness: float | None = None,
        fast: bool = True,
    ) -> None:
        if (epsilon is None) == (noise_multiplier is None):
            raise MedprivError("DifferentialPrivacy takes either epsilon or noise_multiplier.")
        schedule = schedule or ("pur" if noise_multiplier is None else "constant")
        kind = Settings if noise_multiplier is None else NoiseSettings
        settings = kind.from_arguments(locals(), "DifferentialPrivacy")
        lifetime = _Lifetime.from_arguments(locals(), "DifferentialPrivacy")
        if patient_ids is None:
            raise MedprivError(
                "DifferentialPrivacy needs patient_ids, or a patient with several items would "
                "count several times. If each item is one whole patient, pass range(len(dataset))."
            )
        cap = Cap.given(lifetime.lifetime_epsilon, lifetime.lifetime_delta)
        standing = None if ledger is None else Path(ledger).expanduser().absolute()
        record = Record(standing, cap, lifetime.cohort, weights_are_public)
        self._options = Options(settings, _parsed(patient_ids), record, validation_is_public, fast)
        if any(x is not None for x in (validation_ids, validation_metrics, validation_epsilon)):
            if validation_ids is None or validation_metrics is None or validation_is_public:
                raise MedprivError(
                    "Private validation needs both validation_ids and validation_metrics, as in "
                    "{'val_dice': (0, 1)}, and does not go with validation_is_public."
                )
            validation = ValidationSettings.from_arguments(locals(), "DifferentialPrivacy")
            with about_validation():
                self._options.validation_ids = _parsed(validation_ids)
            self._options.validation = validation
        self._weights = FinalWeights()

    def __getstate__(self) -> dict[str, Any]:
        options = copy(self._options)
        # The callback may be saved as a hyperparameter. Only a training process gets the real IDs.
        is_spawning = multiprocessing.context.get_spawning_popen()
        for name in _IDS:
            ids = getattr(options, name)
            if isinstance(ids, list) and ids != list(range(len(ids))) and not is_spawning:
                marks = (person_of(patient, options.record.cohort).marks for patient in ids)
                setattr(options, name, list(map(Withheld, marks)))
        return vars(self) | {"_options": options, "_fit": None, "_weights": FinalWeights()}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy(self)
        twin._options = deepcopy(self._options, memo)
        return twin

    def statement(self) -> dict[str, Any]:
        """Return all that the last fit's patients have spent, as in privacy.json."""
        return self._statement().to_json()

    def write_release(
        self,
        folder: str | os.PathLike[str],
        name: str = "",
        purpose: str = "",
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        preprocessing: "Preprocessing | None" = None,
    ) -> None:
        """Write what may be shared: ``weights.safetensors``, ``privacy.json`` and ``report.html``.

        The weights are the module's ``state_dict`` as the last private ``fit`` left it, or one of
        that fit's checkpoints if the module now holds it. The study's ``name`` and ``purpose`` head
        the report.

        Args:
            checkpoint: Release the weights in this checkpoint of the run, such as a
                ``ModelCheckpoint``'s ``best_model_path``. The statement counts the whole plan.
            preprocessing: The one that read the training scans. The release then also holds
                ``model``, for ``medpriv label`` and ``medpriv export``.
        """
        statement = replace(self._statement(), method="dpsgd", how=BY_GRADIENTS)
        note, register = self._options.note.read(), self._options.record.register
        if checkpoint is None:
            weights = self._weights.read(note, register)
        else:
            weights = checkpoint_weights(Path(checkpoint).expanduser(), note, register)
        save_model = None
        if preprocessing is not None:
            if not isinstance(fit := self._fit, UsersFit):
                raise MedprivError(
                    "The fit ran in another process, so its inputs cannot be checked against "
                    "preprocessing. Use strategy='ddp', and write the release on the first rank."
                )
            inputs = partial(network_inputs, fit)
            save_model = preprocessing.model_of(fit.module, weights, inputs).save
        place = Path(folder).expanduser().resolve()
        write_release(place, weights, statement, name, purpose, save_model)

    def _statement(self) -> Statement:
        if not (note := self._options.note.read()):
            raise MedprivError("There is no statement before the Trainer's fit has started.")
        trained = self._options.record.statement(note)
        scored = self._options.record.validation_statement(note)
        epsilons = note["epsilons"] if scored else note["epsilons"][:1]
        return Statement(
            {"local": trained},
            (_STARTING_POINT, _PRIVATE_LOGS),
            study=note["run"],
            run_budget=(max(epsilons), self._options.settings.delta),
            validation={"local": scored} if scored else {},
            origins=origins_of(note),
        )

    def _new_fit(self, trainer: Trainer, module: LightningModule) -> UsersFit:
        if sum(isinstance(c, DifferentialPrivacy) for c in callbacks_of(trainer)) > 1:
            raise MedprivError("A Trainer takes only one DifferentialPrivacy callback.")
        refusals.check_trainer(trainer, module)
        if not hasattr(self._options, "record"):
            raise MedprivError("An earlier release saved this callback. Create a new one.")
        for name in _IDS:
            if isinstance(ids := getattr(self._options, name), list):
                withhold_ids(ids, trainer, module)
            elif ids == WITHHELD:
                raise MedprivError(
                    f"{name} was left out of the saved settings. Give the IDs again, or give the "
                    "key under which each item holds its ID."
                )
        return UsersFit(self._options, trainer, module)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._weights = FinalWeights(self._options.note.read(), pl_module)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if isinstance(self._fit, UsersFit) and trainer.global_step == self._fit.steps_before:
            self._fit.check_start()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        if trainer.state.fn != "fit" and CHECKPOINT_KEY in checkpoint:
            tag_as_loaded(pl_module, checkpoint[CHECKPOINT_KEY])

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # A MetaTensor, such as a logged score, carries its scan's path and header.
        for part in ("callbacks", "loops"):
            checkpoint[part] = apply_to_collection(checkpoint[part], MetaTensor, plain)
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        if CHECKPOINT_KEY not in checkpoint and (note := self._options.note.read()):
            # The fit ran in another process.
            run, ledger = note["run"], Path(note["ledgers"][-1])
            releases = {run: Ledger(ledger).position(run).released} if ledger.exists() else {}
            own = {"format": CHECKPOINT_FORMAT, "releases": releases, "schedule": {}}
            checkpoint[CHECKPOINT_KEY] = note | own

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        if stage == "fit":
            self._weights.keep(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if trainer.state.fn == "fit":
            self._weights.forget_if_unfinished()
        super().on_exception(trainer, pl_module, exception)


def _parsed(ids: Any) -> PatientIds:
    """A module must still load from a checkpoint that its IDs were left out of."""
    return parse_ids(WITHHELD if isinstance(ids, bytes) and ids == WITHHELD.encode() else ids)
