"""The request for a validation: models out, and one noisy sum of Dice scores a site back.

A patient's vote has one number for each model and class: 2 Dice - 1, over the square root of how
many numbers there are. So it is at most 1 long, and an empty record votes zero.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import torch
from pydantic import Field

from medpriv.features.settings import FeatureSpec
from medpriv.features.tokens import Features
from medpriv.methods.validation.cascades import count_layers
from medpriv.models.model import AveragedModel, HeadModel, Model, ModelSpec, Segmenter, new_network
from medpriv.models.settings import NetworkSpec, TrainingSpec
from medpriv.rounds.messages import Tensors, below, weights_for
from medpriv.rounds.plan import Request, Stage
from medpriv.support.errors import MedprivError
from medpriv.support.limits import MOST_MODELS
from medpriv.support.spec import Positive, Spec

#: Returns the features that a head names, given its tensors.
FindFeatures = Callable[[FeatureSpec, Tensors], Features]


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


class ValidationRequest(Request):
    """Asks the named sites to score models on their validation patients."""

    says_all = True

    sites: tuple[str, ...]
    candidates: tuple[Candidate, ...] = Field(min_length=1, max_length=MOST_MODELS)

    def stages(self) -> list[Stage]:
        return [Stage("score", (1, len(self.candidates) * len(self.task.classes)))]

    @property
    def specs(self) -> list[ModelSpec]:
        return [member.spec for candidate in self.candidates for member in candidate.members]

    @property
    def vote_scale(self) -> float:
        """What multiplies Dice less one half, in a vote."""
        return 2 / math.sqrt(len(self.candidates) * len(self.task.classes))

    def networks(self) -> list[tuple[NetworkSpec, TrainingSpec | None, FeatureSpec | None]]:
        return [(spec.network, None, spec.features) for spec in self.specs]

    def further_weights(self) -> Iterator[int]:
        return (count_layers(spec.cascade, self.task) for spec in self.specs if spec.cascade)

    @staticmethod
    def setup_of(models: Sequence[Segmenter]) -> Tensors:
        tensors: dict[str, torch.Tensor] = {}
        for number, (part, _) in enumerate(each for model in models for each in model.networks()):
            own = part.network.state_dict() | (part.features.whitening if part.features else {})
            tensors |= {f"{number}/{name}": value.cpu().clone() for name, value in own.items()}
        return tensors

    def models_in(self, setup: Tensors, find_features: FindFeatures) -> list[Segmenter]:
        models: list[Segmenter] = []
        numbers = iter(range(len(self.specs)))
        for candidate in self.candidates:
            parts = [
                _member(m, below(str(next(numbers)), setup), find_features)
                for m in candidate.members
            ]
            weights = [member.weight for member in candidate.members]
            averaged = AveragedModel(parts, weights, [f"network {n}" for n in range(len(parts))])
            models.append(averaged if len(parts) > 1 else parts[0])
        return models


def _member(member: Member, own: Tensors, find_features: FindFeatures) -> Model:
    spec = member.spec
    features = find_features(spec.features, own) if spec.features else None
    (network := new_network(spec, features)).load_state_dict(weights_for(network, own))
    model = HeadModel(spec, network, features) if features else Model(spec, network)
    if model.digest() != member.sha256:
        raise MedprivError("its weights are not those of the model that it names")
    return model
