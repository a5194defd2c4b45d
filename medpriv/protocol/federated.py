"""The messages of federated training: a plan, then weights out and noisy updates back."""

from dataclasses import dataclass
from typing import Self

import torch

from medpriv.dpsgd.schedules import Fixed
from medpriv.dpsgd.settings import RoundSettings
from medpriv.protocol.messages import Answer, TrainingRequest
from medpriv.protocol.wire import Message, pack
from medpriv.support.spec import Count, Positive, Spec

PLAN, ACCEPTANCE, ROUND, UPDATE = "training plan", "acceptance", "round", "update"
MASKED_UPDATE = "masked update"


class TrainingPlan(TrainingRequest):
    """Asks a site to take part in rounds of training. Every round repeats it."""

    method = "federated"

    rounds: RoundSettings
    epsilon: Positive
    delta: Positive

    def schedule(self, patients: int) -> Fixed:
        return Fixed(self.rounds.plan(self.epsilon, self.delta, self.training.steps, patients))


class RoundRequest(Spec):
    """Comes with the weights at which a gradient is wanted."""

    plan: TrainingPlan
    number: Count


class _UpdateBody(Answer):
    """Comes with the values of a gradient, which ``scale`` multiplies."""

    scale: float


@dataclass(frozen=True)
class Update:
    """A site's noisy mean gradient."""

    site: str
    gradient: torch.Tensor

    def pack(self, request: str, *, compress: bool) -> bytes:
        """Rounding comes after the noise, and so costs no privacy."""
        values, scale = self.gradient.cpu(), 1.0
        if compress:
            scale = float(values.abs().max()) / 127
            values = (values / scale).round().to(torch.int8)
        body = _UpdateBody(request=request, site=self.site, scale=scale)
        return pack(UPDATE, body, {"values": values})

    @classmethod
    def read(cls, message: Message, request: str, size: int) -> Self:
        body = message.read(UPDATE, _UpdateBody)
        body.require_request(request)
        return cls(body.site, message.tensor("values", (size,)) * body.scale)


@dataclass(frozen=True)
class MaskedUpdate:
    """A site's part of a secure sum of gradients."""

    site: str
    #: ``None`` if the site paid for this round but has lost its values. The round is then skipped.
    values: torch.Tensor | None

    def pack(self, request: str) -> bytes:
        tensors = {} if self.values is None else {"values": self.values}
        return pack(MASKED_UPDATE, Answer(request=request, site=self.site), tensors)

    @classmethod
    def read(cls, message: Message, request: str, size: int) -> Self:
        (body := message.read(MASKED_UPDATE, Answer)).require_request(request)
        return cls(body.site, message.masked("values", (size,)) if message.tensors else None)
