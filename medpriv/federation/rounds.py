"""The coordinator's side of federated training. It sees noisy updates, and nothing else."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat

from medpriv._errors import MedprivError
from medpriv._files import write_atomically
from medpriv._progress import Progress, no_progress
from medpriv._spec import Positive, Spec
from medpriv.federation.replies import STATEMENT_BYTES, Declaration, Link, gather
from medpriv.federation.round_messages import (
    ACCEPTANCE,
    PLAN,
    ROUND,
    RoundRequest,
    TrainingPlan,
    Update,
)
from medpriv.federation.wire import Message, checksum, pack, unpack
from medpriv.privacy.statement import study_statement
from medpriv.segmentation.module import learning_rate_share

_MEMORIES = (0.9, 0.999)  # Adam's.


class StepSettings(Spec):
    """What the coordinator does with the sites' mean update."""

    #: ``adam`` warms up and decays. ``sgd`` takes steps of one size.
    optimiser: Literal["adam", "sgd"] = "adam"
    l1: NonNegativeFloat = 0.0
    #: Project each weight onto this public range, which undoes very large early noise.
    max_weight: Positive | None = None


@dataclass
class ProximalStep:
    settings: StepSettings
    learning_rate: float
    rounds: int
    #: The weights, and Adam's two moments.
    state: torch.Tensor
    #: Maps weights to the nearest allowed ones, before the l1 term and the range apply.
    project: Callable[[torch.Tensor], torch.Tensor] | None = None

    @property
    def weights(self) -> torch.Tensor:
        return self.state[0]

    def take(self, gradient: torch.Tensor, number: int) -> None:
        direction, sizes = gradient, torch.tensor(self.learning_rate)
        if self.settings.optimiser == "adam":
            direction, power = (
                moment.lerp_(gradient**order, 1 - memory) / (1 - memory**number)
                for order, moment, memory in zip((1, 2), self.state[1:], _MEMORIES, strict=True)
            )
            sizes = sizes * learning_rate_share(number - 1, self.rounds) / (power.sqrt() + 1e-8)
        moved, bound = self.weights - sizes * direction, self.settings.max_weight or math.inf
        if self.project:
            moved = self.project(moved)
        self.state[0] = moved.sign() * (moved.abs() - sizes * self.settings.l1).clamp(0, bound)


class _Record(Spec):
    """What the coordinator keeps between rounds, beside the weights."""

    done: int = 0
    statements: dict[str, dict[str, Any]]


@dataclass
class Rounds:
    plan: TrainingPlan
    link: Link
    sites: Collection[str]
    step: ProximalStep
    checkpoint: Path
    progress: Progress = no_progress
    #: Of every site that ever took part, with the bytes and rounds that it sent.
    statements: dict[str, dict[str, Any]] = field(default_factory=dict)

    def run(self) -> dict[str, Any]:
        """Train, going on from the checkpoint. Return the study's statement."""
        done, total = self._resume(), self.plan.training.steps
        active = self._open() if done < total else []
        for number in range(done + 1, total + 1):
            self._round(number, active)
            record = _Record(done=number, statements=self.statements)
            write_atomically(self.checkpoint, pack("rounds", record, {"state": self.step.state}))
            self.progress("Rounds", number, total)
        return study_statement(self.statements)

    def _resume(self) -> int:
        if not self.checkpoint.exists():
            return 0
        try:
            message = unpack(self.checkpoint.read_bytes())
            record = message.read("rounds", _Record)
            self.step.state = message.tensor("state", tuple(self.step.state.shape))
        except MedprivError as error:
            raise MedprivError(
                f"{self.checkpoint}: {error}. Or delete this checkpoint: if the same sites "
                "answer each round, they repeat their stored updates at no cost."
            ) from error
        self.statements = record.statements
        return record.done

    def _open(self) -> list[str]:
        def read(message: Message) -> Declaration:
            answer = message.read(ACCEPTANCE, Declaration)
            answer.require(self.plan.digest(), self.plan.epsilon, self.plan.delta)
            return answer

        accepted = gather(self.link, pack(PLAN, self.plan), self.sites, read, STATEMENT_BYTES)
        if not accepted:
            raise MedprivError("No site accepted the plan. Each site's own log says why.")
        for answer, length in accepted:
            earlier = self.statements.get(answer.site, {})
            self.statements[answer.site] = answer.statement | {
                "bytes_sent": earlier.get("bytes_sent", 0) + length,
                "rounds": earlier.get("rounds", 0),
            }
        return [answer.site for answer, _ in accepted]

    def _round(self, number: int, active: Collection[str]) -> None:
        weights = self.step.weights
        request = pack(ROUND, RoundRequest(plan=self.plan, number=number), {"weights": weights})
        read = partial(Update.read, request=checksum(request), size=len(weights))
        updates = gather(self.link, request, active, read, 4 * len(weights) + 2**12)
        if not updates and number < 0.9 * self.plan.training.steps:
            raise MedprivError(f"No site answered round {number}. Run the study again to go on.")
        total, patients = torch.zeros_like(weights), 0
        for update, length in updates:
            site = self.statements[update.site]
            total, patients = (
                total + site["patients"] * update.gradient,
                patients + site["patients"],
            )
            site["bytes_sent"], site["rounds"] = site["bytes_sent"] + length, site["rounds"] + 1
        if updates:  # Steps that a crash lost stay charged, so sites may end a little early.
            self.step.take(total / patients, number)
