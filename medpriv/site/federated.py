"""A hospital's side of federated training: one private step for each round."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from safetensors.torch import load_file, save
from torch.nn.utils import vector_to_parameters
from torch.utils.data import DataLoader

from medpriv.dpsgd.cohort import find_cohort
from medpriv.dpsgd.pure import PureObjective
from medpriv.dpsgd.ranks import Ranks
from medpriv.dpsgd.run import PrivateRun
from medpriv.dpsgd.schedules import Fixed
from medpriv.models import cost
from medpriv.models.cost import Cost, ScanSizes
from medpriv.models.model import WHITENING_FILE
from medpriv.models.network import build_network, count_weights
from medpriv.models.settings import NO_LOSS_SCALER
from medpriv.models.training import pick_device, training_module
from medpriv.privacy.account import Account
from medpriv.privacy.statement import Purpose
from medpriv.protocol.federated import (
    ACCEPTANCE,
    PLAN,
    ROUND,
    MaskedUpdate,
    RoundRequest,
    TrainingPlan,
    Update,
)
from medpriv.protocol.messages import Declaration
from medpriv.protocol.wire import Message, pack
from medpriv.site.config import Policy
from medpriv.site.patches import patient_loader
from medpriv.site.premises import Responder
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically


class RoundTaker(Responder[TrainingPlan]):
    """Accepts a plan, and answers each of its rounds with a noisy gradient."""

    @staticmethod
    def read(message: Message, policy: Policy) -> TrainingPlan:
        if message.kind == PLAN:
            return message.read(PLAN, TrainingPlan)
        return message.read(ROUND, RoundRequest).plan

    def quote(self, message: Message) -> Account:
        if message.kind == PLAN and (spec := self.request.features):
            self.premises.features(spec, message.tensors)
        if message.kind == PLAN:
            pick_device(self.premises.accelerator)
            if self.premises.precision == "16-mixed":
                raise MedprivError(NO_LOSS_SCALER)
        return self._account

    def cost(self, sizes: ScanSizes) -> Cost:
        plan, lot = self.request, self.request.rounds.sampling_rate * len(self.premises.patients)
        steps = cost.training(plan.network, plan.training, plan.task, lot=lot)
        each = 8 if plan.parties else 1 if plan.rounds.compress else 4
        updates = Cost(disk=each * count_weights(plan.network, plan.task) * plan.training.steps)
        return self.premises.reading_cost(sizes, plan.task, plan.features) + steps + updates

    def respond(self, message: Message) -> bytes:
        if message.kind == PLAN:
            if spec := self.request.features:  # Rounds come without the whitening.
                whitening = self.premises.features(spec, message.tensors).whitening
                write_atomically(self.premises.folder / WHITENING_FILE, save(whitening))
            return self._accept()
        (run, objective), name, asked = self._training, self.premises.name, message.checksum
        if (stored := self.premises.folder / f"updates/{asked}.medpriv").exists():
            return stored.read_bytes()
        layout, every = objective.layout, list(objective.model.parameters())  # Frozen ones too.
        weights = message.tensor("weights", (sum(weight.numel() for weight in every),))
        vector_to_parameters(weights.to(layout.device, copy=True), every)
        run.plan_next(layout.size)
        number, gradients = message.read(ROUND, RoundRequest).number, run.lot_gradients(objective)
        if not (share := self.premises.share(self.request, str(number), asked)):
            update = Update(name, run.noisy_gradient(gradients, layout.size))
            write_atomically(stored, update.pack(asked, compress=self.request.rounds.compress))
        # Round n must be the ledger's step n. Then no mask is used twice, even if a stored update
        # is lost, and every site in a sum adds its share of the same noise level.
        elif number <= run.position.released:
            return MaskedUpdate(name, None).pack(asked)
        elif number > run.position.released + 1:
            raise MedprivError(f"it asks for round {number} before the earlier ones")
        else:
            values = run.masked_sum(gradients, layout.size, share)
            write_atomically(stored, MaskedUpdate(name, values).pack(asked))
        return stored.read_bytes()

    def training_data(self) -> tuple[PureObjective, DataLoader[Any]]:
        plan, device = self.request, pick_device(self.premises.accelerator)
        network = build_network(plan.network, plan.task).to(device)
        objective = self.premises.objective(training_module(plan.training, network, plan.task))()
        whitening = self.premises.folder / WHITENING_FILE
        scans = self.premises.stored_scans(plan, load_file(whitening) if whitening.exists() else {})
        return objective, patient_loader(scans, plan.network, plan.training)

    @cached_property
    def _schedule(self) -> Fixed:
        return self.request.schedule(len(self.premises.patients))

    @cached_property
    def _account(self) -> Account:
        premises, budget = self.premises, self.request.budget_of(self._schedule.budget)
        if share := premises.share(self.request):
            for event in budget.events:
                share.deviation(event.noise_multiplier)  # Refuses before the plan is accepted.
        account = premises.ledger.account(self.request.digest(), budget, Purpose.FEDERATED)
        account.require_at_least(len(list(premises.folder.glob("updates/*.medpriv"))))
        return account

    @cached_property
    def _training(self) -> tuple[PrivateRun, PureObjective]:
        account, (objective, loader) = self._account, self.training_data()
        cohort, alone = find_cohort(loader, None), Ranks(objective.layout.device)
        run = PrivateRun(self._schedule, cohort, account, alone, self.premises.randomness)
        return run, objective

    def _accept(self) -> bytes:
        """Declare the whole plan now, for this site may not be there at the end."""
        _ = self._training  # What can fail goes first.
        self._account.reserve()
        premises = self.premises
        statement = self._account.statement(len(premises.patients))
        statement = replace(statement, private=statement.private and premises.randomness.secure)
        answer = Declaration(request=self.request.digest(), site=premises.name, statement=statement)
        return pack(ACCEPTANCE, answer)
