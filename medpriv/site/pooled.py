"""Training a whole model at one site, by DP-SGD or without privacy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer

from medpriv.dpsgd.cohort import Cohort, find_cohort
from medpriv.dpsgd.gradients import Objective
from medpriv.dpsgd.lightning.stepper import Stepper
from medpriv.dpsgd.lightning.steps import Fit, PrivateSteps
from medpriv.dpsgd.run import PrivateRun
from medpriv.dpsgd.schedules import make_schedule
from medpriv.dpsgd.settings import Plan
from medpriv.models import cost
from medpriv.models.cost import Cost, ScanSizes
from medpriv.models.network import build_network
from medpriv.models.training import fit, train_network, training_module
from medpriv.privacy.account import Account
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.statement import Purpose, SiteStatement
from medpriv.protocol.pooled import MODEL, MODEL_REQUEST, ModelAnswer, ModelRequest, weights_in
from medpriv.protocol.wire import Message, pack
from medpriv.site.config import Policy
from medpriv.site.patches import patient_loader
from medpriv.site.premises import Responder
from medpriv.support.errors import MedprivError
from medpriv.support.spec import digest
from medpriv.volumes.store import StoredScan


@dataclass(eq=False)
class _OwnSteps(PrivateSteps):
    """Takes a study's private steps, going on from the ledger even without a checkpoint."""

    plan: Plan
    account: Account
    objective: Callable[[], Objective]
    checkpoint: Path

    def _new_fit(self, trainer: Trainer, module: LightningModule) -> Fit:
        return _OwnFit(self, trainer, module)


class _OwnFit(Fit):
    """The built-in networks and dataset keep no state, so they need no copies and no trial."""

    def __init__(self, steps: _OwnSteps, trainer: Trainer, module: LightningModule) -> None:
        super().__init__(trainer, module, validate=False)
        self._own = steps

    @cached_property
    def cohort(self) -> Cohort:
        return find_cohort(self.takeover.their_loader(), None)

    @property
    def rate(self) -> float:
        return self._own.plan.rate

    @property
    def rescue_checkpoint(self) -> Path:
        return self._own.checkpoint

    def open_run(self) -> PrivateRun:
        schedule, account = make_schedule(self._own.plan), self._own.account
        schedule.state |= self.saved.get("schedule", {})
        self.ranks.from_first(lambda: account.require_at_least(self.steps_before))
        first = None if self.ranks.rank else account
        return PrivateRun(schedule, self.cohort, first, self.ranks, Randomness())

    def new_stepper(self, run: PrivateRun) -> Stepper:
        return Stepper(run, self._own.objective())


class ModelTrainer(Responder[ModelRequest]):
    """Trains the weights that it is sent. Only a study on one machine may ask for this."""

    @staticmethod
    def read(message: Message, policy: Policy) -> ModelRequest:
        return message.read(MODEL_REQUEST, ModelRequest)

    def quote(self, message: Message) -> Account:
        raise MedprivError("a whole model is not trained for a coordinator elsewhere")

    def cost(self, sizes: ScanSizes) -> Cost:
        request, patients = self.request, len(self.premises.patients)
        lot = request.dpsgd.sampling_rate * patients if request.dpsgd else 1
        steps = cost.training(request.network, request.training, request.task, lot=lot)
        return self.premises.reading_cost(sizes, request.task, request.features) + steps

    def respond(self, message: Message) -> bytes:
        request, premises, statement = self.request, self.premises, None
        network = build_network(request.network, request.task)
        network.load_state_dict(weights_in(message, network))
        scans = premises.stored_scans(request, message.tensors)
        if request.dpsgd:
            sizes = request.training.steps, len(premises.patients)
            plan = request.dpsgd.plan(request.epsilon, request.delta, *sizes)
            statement = self._train_privately(network, scans, plan)
        else:
            train_network(
                network,
                [scan for own in scans for scan in own],
                request.training,
                patch=request.network.patch,
                task=request.task,
                seed=request.seed,
                precision=premises.precision,
                **self._options(self._checkpoint("nonprivate")),
            )
        if not all(weight.isfinite().all() for weight in network.parameters()):
            raise MedprivError("Training diverged. Lower model.training.learning_rate.")
        answer = ModelAnswer(request=request.digest(), site=premises.name, statement=statement)
        return pack(MODEL, answer, network.cpu().state_dict())

    def _train_privately(
        self, network: torch.nn.Module, scans: list[list[StoredScan]], plan: Plan
    ) -> SiteStatement:
        """Go on from what the ledger holds of the study."""
        request, premises = self.request, self.premises
        module = training_module(request.training, network, request.task)
        objective, budget = premises.objective(module), make_schedule(plan).budget
        # What can fail went first, at no cost.
        purpose = Purpose.POOLED_DPSGD if premises.members else Purpose.DPSGD
        members = [each.account(request.study, budget, purpose) for each in premises.members]
        account = premises.ledger.account(request.study, budget, Purpose.DPSGD)
        for each in (*members, account):
            each.reserve()
        checkpoint = self._checkpoint("dpsgd", account.ledger.path.stem)
        steps = _OwnSteps(plan, account, objective, checkpoint)
        loader = patient_loader(scans, request.network, request.training)
        if not fit(module, loader, plan.steps, callbacks=[steps], **self._options(checkpoint)):
            raise MedprivError(
                f"{account.ledger.path}: this run's budget is spent, but its checkpoint is lost. "
                "Restore the checkpoint, or start a new run with --output."
            )
        first, *others = members or [account]
        return first.statement(len(scans), *others)

    def _checkpoint(self, method: str, *more: str) -> Path:
        name = digest([self.request.study, method, self.request.recipe, *more])[:16]
        return self.premises.checkpoints / f"{name}.ckpt"

    def _options(self, checkpoint: Path) -> dict[str, Any]:
        premises, dpsgd = self.premises, self.request.dpsgd
        stage = f"Training at {premises.name}" if dpsgd and dpsgd.per_site else "Training"
        on_step = partial(premises.progress, stage)
        machine = {"accelerator": premises.accelerator, "devices": premises.devices}
        return machine | {"checkpoint": checkpoint, "on_step": on_step}
