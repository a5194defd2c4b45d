"""Training a whole model at one site by DP-SGD: a local loop on the shared mechanism."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from lightning import LightningModule, Trainer
from torch.utils.data import DataLoader, Dataset

from medpriv.dpsgd.cohort import Cohort, find_cohort
from medpriv.dpsgd.gradients import Objective
from medpriv.dpsgd.lightning.stepper import Stepper
from medpriv.dpsgd.lightning.steps import Fit, PrivateSteps
from medpriv.dpsgd.pure import PureObjective
from medpriv.dpsgd.run import PrivateRun
from medpriv.dpsgd.schedules import make_schedule
from medpriv.dpsgd.settings import Plan
from medpriv.methods.dpsgd.request import DpsgdRequest
from medpriv.models.comparing import dice_gain
from medpriv.models.cost import Cost, SiteSizes, gradient_cost
from medpriv.models.patches import Batch, PatchSampler
from medpriv.models.training import fit, training_module
from medpriv.privacy.account import Account
from medpriv.privacy.mechanism import Bound, Gaussian, noisy_sum
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.records import Purpose
from medpriv.privacy.site_statement import SiteStatement
from medpriv.rounds.choosing import CLAMP, is_better
from medpriv.rounds.messages import Tensors
from medpriv.rounds.plan import Stage
from medpriv.site.local import LocalSite
from medpriv.support.errors import MedprivError
from medpriv.volumes.store import StoredScan


class DpsgdSite(LocalSite[DpsgdRequest]):
    """Goes on from what its ledger holds of the study."""

    @staticmethod
    def cost(request: DpsgdRequest, stage: Stage, site: SiteSizes) -> tuple[Cost, Cost]:
        return gradient_cost(request, site, stage.rate)

    def train(
        self, network: torch.nn.Module, setup: Tensors, recipe: str
    ) -> tuple[SiteStatement, bool]:
        """Train in place. If the patients do not find that better, the start is put back."""
        request, data, start = self.request, self.data, copy.deepcopy(network)
        scans = list(data.training_scans(request, setup, data.cache).values())
        module = training_module(request.training, network, request.task)
        objective = partial(
            PureObjective, network, module.loss, bfloat16=data.precision != "32-true"
        )
        schedule = make_schedule(plan := request.plan(len(scans)))
        # What can fail went first, at no cost.
        terms = request.study, schedule.budget
        members = [each.account(*terms, Purpose.POOLED_DPSGD) for each in self.members]
        for each in (*members, account := self.ledger.account(*terms, Purpose.DPSGD)):
            each.reserve()
        options = self.fit_options("dpsgd", recipe, account.ledger.path.stem)
        steps = _OwnSteps(plan, account, objective, options["checkpoint"])
        sampler = PatchSampler(request.network.patch, request.training)
        loader = DataLoader(PatientPatches(scans, sampler, request.training.batch_size), None)
        if not fit(module, loader, plan.steps, callbacks=[steps], **options):
            raise MedprivError(
                f"{account.ledger.path}: this run's budget is spent, but its checkpoint is lost. "
                "Restore the checkpoint, or start a new run with --output."
            )
        if not all(weight.isfinite().all() for weight in network.cpu().parameters()):
            raise MedprivError("Training diverged. Lower model.training.learning_rate.")
        is_kept = True
        if plan.last_share:
            gain = partial(dice_gain, start, network, request.network, request.task)
            gains = (torch.tensor([[[gain(own) / CLAMP]]]) for own in scans if own)
            event, noise = schedule.last_sum(), Gaussian(Randomness())
            after = min(account.position().released, plan.steps)
            total = noisy_sum(gains, (1, 1), Bound(), noise, event, account, (after, ""))
            if not (is_kept := is_better(total / len(scans), event.noise_multiplier / len(scans))):
                network.load_state_dict(start.state_dict())
        first, *others = members or [account]
        return first.statement(len(scans), *others), bool(is_kept)


class PatientPatches(Dataset[Batch]):
    """One item per patient: a batch of patches from their scans, or nothing for an empty record."""

    def __init__(
        self, patients: Sequence[Sequence[StoredScan]], sampler: PatchSampler, count: int
    ) -> None:
        self.patients, self.sampler, self.count = patients, sampler, count
        self.rng = np.random.default_rng()  # The private step reseeds it for every patient.

    def __len__(self) -> int:
        return len(self.patients)

    def __getitem__(self, index: int) -> Batch:
        scans = self.patients[index]
        return self.sampler.batch(scans, self.count, self.rng) if scans else {}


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
