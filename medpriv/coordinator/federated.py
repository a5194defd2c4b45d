"""Federated training: every site takes private steps, and the coordinator merges them."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from medpriv.coordinator.brief import Brief
from medpriv.coordinator.links import gather, refusals, require_everyone
from medpriv.coordinator.method import Method, Preview, Product
from medpriv.coordinator.proximal import ProximalStep
from medpriv.coordinator.settings import Recipe
from medpriv.dpsgd.settings import RoundSettings
from medpriv.models.network import freeze
from medpriv.models.smooth_kernels import smooth_flat_weights
from medpriv.privacy.secure_sum import open_sum
from medpriv.privacy.statement import SiteStatement, Statement
from medpriv.protocol.federated import (
    ACCEPTANCE,
    PLAN,
    ROUND,
    MaskedUpdate,
    RoundRequest,
    TrainingPlan,
    Update,
)
from medpriv.protocol.messages import STATEMENT_BYTES, Declaration, Stated
from medpriv.protocol.wire import Message, checksum, pack, unpack
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically
from medpriv.support.spec import Spec
from medpriv.volumes.scans import Task


class _Record(Spec):
    """What the coordinator keeps between rounds, beside the weights."""

    done: int = 0
    statements: dict[str, Stated]


class Federated(Method):
    """Sends the weights out in each round, and steps along the mean of the noisy gradients."""

    def __init__(self, brief: Brief) -> None:
        super().__init__(brief)
        #: Of every site that ever took part, with the bytes and rounds that it sent.
        self._statements: dict[str, SiteStatement] = {}

    @cached_property
    def plan(self) -> TrainingPlan:
        workshop = self.workshop
        own = {
            "network": workshop.network,
            "training": workshop.training,
            "features": workshop.feature_spec,
            "parties": self.brief.parties,
            "inherited": self.brief.inherited,
        }
        return self._outline.model_copy(update=own)

    @property
    def _outline(self) -> TrainingPlan:
        """The plan as far as it is known before a backbone has seen the public scans."""
        return training_plan(self.recipe, self.brief.study, self.brief.task)

    def preview(self) -> Preview:
        plan, budget = self._outline, self._outline.schedule(1).budget
        first, last = (budget.events[end].noise_multiplier for end in (0, -1))
        noise, rate = {"Noise multiplier": f"{first:.3g} to {last:.3g}"}, plan.rounds.sampling_rate
        rows = [
            self.row(site, patients, {"Patients a round": f"{rate * patients:.3g}", **noise})
            for site, patients in self.brief.sizes.items()
        ]
        stage = f"Train for {plan.training.steps} rounds; in each, {self.brief.who_adds_noise}"
        stages = [*self.workshop.pretraining_stage(), stage]
        run = self.plan.digest() if self.brief.is_resumed else self.brief.study
        return Preview(stages, rows, charge=(run, budget))

    def pins(self) -> dict[str, str]:
        return {"federated": self.recipe.federated.digest(), **self.workshop.training_pin()}

    def run(self) -> Product:
        model, training = self.workshop.new_model(), self.plan.training
        weights = parameters_to_vector(trained := freeze(model.network, training.freeze)).detach()
        state = torch.stack([weights, 0 * weights, 0 * weights])
        step = ProximalStep(self.recipe.federated, training.learning_rate, training.steps, state)
        if training.smooth_kernels:
            step.project = partial(smooth_flat_weights, model.network)
        checkpoint = self.workshop.checkpoint("rounds").with_suffix(".medpriv")
        done = self._resume(checkpoint, step) if checkpoint.exists() else 0
        active = self._open() if done < training.steps else []
        for number in range(done + 1, training.steps + 1):
            vector_to_parameters(step.weights.clone(), trained)
            every = {"weights": parameters_to_vector(model.network.parameters()).detach()}
            request = pack(ROUND, RoundRequest(plan=self.plan, number=number), every)
            self._round(number, request, active, step)
            record = _Record(done=number, statements=self._statements)
            write_atomically(checkpoint, pack("rounds", record, {"state": step.state}))
            self.brief.progress("Rounds", number, training.steps)
        vector_to_parameters(step.weights.clone(), trained)
        return Product(model, Statement(self._statements))

    def _resume(self, checkpoint: Path, step: ProximalStep) -> int:
        try:
            message = unpack(checkpoint.read_bytes())
            record = message.read("rounds", _Record)
            step.state = message.tensor("state", tuple(step.state.shape)).clone()
        except MedprivError as error:
            raise MedprivError(
                f"{checkpoint}: {error}. Or delete this checkpoint: if the same sites answer "
                "each round, they repeat their stored updates at no cost."
            ) from error
        self._statements = record.statements
        return record.done

    def _open(self) -> list[str]:
        def read(message: Message) -> Declaration:
            (answer := message.read(ACCEPTANCE, Declaration)).require(self.plan)
            return answer

        link, sites = self.brief.link, self.brief.sizes
        request = pack(PLAN, self.plan, self.workshop.tensors)
        accepted = gather(link, request, sites, read, STATEMENT_BYTES)
        require_everyone(self.plan, [answer.site for answer, _ in accepted])
        if not accepted:
            raise MedprivError("No site accepted the plan. Each site's own log says why.")
        for answer, length in accepted:
            self._count(answer.site, answer.statement, length, rounds=0)
        return [answer.site for answer, _ in accepted]

    def _round(
        self, number: int, request: bytes, active: Collection[str], step: ProximalStep
    ) -> None:
        weights = step.weights
        if self.plan.parties:
            return self._secure_round(number, request, step)
        read = partial(Update.read, request=checksum(request), size=len(weights))
        updates = gather(self.brief.link, request, active, read, 4 * len(weights) + 2**12)
        if not updates and number < 0.9 * self.plan.training.steps:
            why = refusals(self.brief.link) or [
                "Each site's own log says why. Run the study again to go on."
            ]
            raise MedprivError("\n".join([f"No site answered round {number}.", *why]))
        total, patients = torch.zeros_like(weights), 0
        for update, length in updates:
            size = self._statements[update.site].patients
            total, patients = total + size * update.gradient, patients + size
            self._count(update.site, self._statements[update.site], length, rounds=1)
        if updates:  # Steps that a crash lost stay charged, so sites may end a little early.
            step.take(total / patients, number)

    def _secure_round(self, number: int, request: bytes, step: ProximalStep) -> None:
        size, rounds = len(step.weights), self.plan.rounds
        read = partial(MaskedUpdate.read, request=checksum(request), size=size)
        updates = gather(self.brief.link, request, self.brief.sizes, read, 8 * size + 2**12)
        require_everyone(
            self.plan, [update.site for update, _ in updates], refusals(self.brief.link)
        )
        parts = [update.values for update, _ in updates if update.values is not None]
        for update, length in updates:
            sent = int(update.values is not None)
            self._count(update.site, self._statements[update.site], length, rounds=sent)
        if len(parts) == len(updates):
            lot = rounds.sampling_rate * sum(site.patients for site in self._statements.values())
            step.take((open_sum(parts, rounds.max_grad_norm) / lot).float(), number)

    def _count(self, site: str, latest: SiteStatement, length: int, rounds: int) -> None:
        if earlier := self._statements.get(site):
            length, rounds = length + (earlier.bytes_sent or 0), rounds + (earlier.rounds or 0)
        self._statements[site] = replace(latest, bytes_sent=length, rounds=rounds)


def training_plan(recipe: Recipe, study: str, task: Task) -> TrainingPlan:
    return TrainingPlan(
        study=study,
        task=task,
        network=recipe.model.network,
        training=recipe.model.training,
        rounds=recipe.federated.model_dump(include=set(RoundSettings.model_fields)),
        epsilon=recipe.epsilon,
        delta=recipe.delta,
    )
