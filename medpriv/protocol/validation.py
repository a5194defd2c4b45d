"""The messages of a validation: models out, and one noisy sum of Dice scores a site back.

A patient's vote has one number for each model and class: 2 Dice - 1, over the square root of how
many numbers there are. So it is at most 1 long, and an empty record votes zero.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import torch
from pydantic import Field

from medpriv.ensemble.voting import VotePlan
from medpriv.features.tokens import Features
from medpriv.models.model import AveragedModel, HeadModel, Model, ModelSpec, Segmenter
from medpriv.models.network import build_network
from medpriv.models.settings import FeatureSpec, NetworkSpec, TrainingSpec
from medpriv.privacy.statement import Trust
from medpriv.protocol.probe import probe_plan
from medpriv.protocol.settings import MOST_CANDIDATES
from medpriv.protocol.sums import SumRequest
from medpriv.protocol.wire import Message, pack
from medpriv.support.errors import MedprivError
from medpriv.support.spec import Positive, Spec
from medpriv.volumes.scans import Task

VALIDATION = "validation request"
#: Returns the features that a head names, given its tensors.
FindFeatures = Callable[[FeatureSpec, Mapping[str, torch.Tensor]], Features]


class Member(Spec):
    """One network of a candidate. Its weights come with the request."""

    spec: ModelSpec
    weight: Positive
    sha256: str


class Candidate(Spec):
    """A model to be scored: one network, or the weighted mean of several."""

    members: tuple[Member, ...] = Field(min_length=1, max_length=256)

    @classmethod
    def of(cls, model: Segmenter) -> Self:
        parts = model.networks()
        return cls(members=[Member(spec=m.spec, weight=w, sha256=m.digest()) for m, w in parts])


class ValidationRequest(SumRequest):
    """Asks the named sites to score models on their validation patients."""

    method = "validation"
    split = "validation"

    study: str
    task: Task
    sites: tuple[str, ...]
    candidates: tuple[Candidate, ...] = Field(min_length=1, max_length=MOST_CANDIDATES)
    epsilon: Positive
    delta: Positive
    trust: Trust

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self.candidates) * len(self.task.classes)

    @property
    def specs(self) -> list[ModelSpec]:
        return [member.spec for candidate in self.candidates for member in candidate.members]

    @property
    def vote_scale(self) -> float:
        """What multiplies Dice less one half, in a vote."""
        return 2 / math.sqrt(self.shape[1])

    def plan(self, patients: int) -> VotePlan:
        return probe_plan(patients, self.epsilon, self.delta)

    def networks(self) -> list[tuple[NetworkSpec, TrainingSpec | None, FeatureSpec | None]]:
        return [(spec.network, None, spec.features) for spec in self.specs]

    def pack(self, models: Sequence[Segmenter]) -> bytes:
        tensors: dict[str, torch.Tensor] = {}
        for number, (part, _) in enumerate(each for model in models for each in model.networks()):
            own = part.network.state_dict() | (part.features.whitening if part.features else {})
            tensors |= {f"{number}/{name}": value.cpu().clone() for name, value in own.items()}
        return pack(VALIDATION, self, tensors)

    def models_in(self, message: Message, find_features: FindFeatures) -> list[Segmenter]:
        models: list[Segmenter] = []
        numbers = iter(range(len(self.specs)))
        for candidate in self.candidates:
            parts = [_member(m, next(numbers), message, find_features) for m in candidate.members]
            weights = [member.weight for member in candidate.members]
            averaged = AveragedModel(parts, weights, [f"network {n}" for n in range(len(parts))])
            models.append(averaged if len(parts) > 1 else parts[0])
        return models


def _member(member: Member, number: int, message: Message, find_features: FindFeatures) -> Model:
    spec, prefix = member.spec, f"{number}/"
    network = build_network(spec.network, spec.task)
    shapes = {name: own.shape for name, own in network.state_dict().items()}
    network.load_state_dict({name: message.tensor(prefix + name, shapes[name]) for name in shapes})
    model = Model(spec, network)
    if spec.features:
        own = {
            n.removeprefix(prefix): t for n, t in message.tensors.items() if n.startswith(prefix)
        }
        model = HeadModel(spec, network, find_features(spec.features, own))
    if model.digest() != member.sha256:
        raise MedprivError("its weights are not those of the model that it names")
    return model
