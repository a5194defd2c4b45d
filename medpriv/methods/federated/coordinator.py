"""The coordinator's side of federated training: a step along each round's mean gradient."""

from functools import partial
from typing import Any

import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from medpriv.coordinator.method import Product, RoundsCoordinator
from medpriv.methods.federated.proximal import ProximalStep
from medpriv.methods.federated.request import CHOOSE, FederatedRequest
from medpriv.models.network import build_network, freeze
from medpriv.models.smooth_kernels import smooth_flat_weights
from medpriv.rounds.choosing import is_better
from medpriv.rounds.halves import NoisySum
from medpriv.rounds.messages import Tensors
from medpriv.rounds.plan import Stage

_UNCHECKED = (
    "The round that compares the trained model with its start was lost. This is the trained model, "
    "and it may be the worse of the two."
)


class Federated(RoundsCoordinator[FederatedRequest]):
    """Its state is all the weights at the ``start``, and the trained ones with Adam's moments."""

    def settings(self) -> dict[str, Any]:
        return self.maker.training_terms() | {"rounds": self.recipe.own.federated.rounds}

    def stages(self) -> list[str]:
        rounds, noise = self.recipe.model.training.steps, self.study.who_adds_noise
        stage = f"Train for {rounds} rounds; in each, {noise}"
        return [*self.maker.pretraining_stage(), stage, *self.maker.choice_stage()]

    def pins(self) -> dict[str, str]:
        own = {"federated": self.recipe.own.federated.digest()}
        return own | self.maker.training_pin() | super().pins()

    def begin(self, stage: Stage, state: Tensors) -> tuple[Tensors, Tensors]:
        network = self.maker.new_model().network
        weights = _flat(freeze(network, self.request.training.freeze))
        first = torch.stack([weights, 0 * weights, 0 * weights])
        return {"start": _flat(network.parameters()), "state": first} | state, self.maker.tensors

    def ask(self, stage: Stage, step: int, state: Tensors) -> Tensors:
        weights = {"weights": _flat(self._network(state).parameters())}
        return weights | {"start": state["start"]} if stage.name == CHOOSE else weights

    def update(self, stage: Stage, step: int, state: Tensors, answer: NoisySum) -> Tensors:
        if stage.name == CHOOSE:
            is_kept = is_better(float(answer.mean), answer.noise_on_mean)
            return state | {"is_better": torch.tensor(is_kept)}
        training, own = self.request.training, self.recipe.own.federated
        moved = ProximalStep(own, training.learning_rate, training.steps, state["state"].clone())
        if training.smooth_kernels:
            moved.project = partial(smooth_flat_weights, self._network(state))
        moved.take(answer.mean[0], step + 1)
        return state | {"state": moved.state}

    def finish(self, state: Tensors) -> Product:
        model = self.maker.new_model()
        taught = bool(state["is_better"]) if "is_better" in state else None
        if taught is not False:
            self._put_trained(model.network, state)
        is_unchecked = taught is None and self.request.choice_share
        return Product(
            model, stated={"limits": (_UNCHECKED,)} if is_unchecked else {"taught": taught}
        )

    def _network(self, state: Tensors) -> torch.nn.Module:
        network = build_network(self.request.network, self.request.task)
        vector_to_parameters(state["start"].clone(), network.parameters())
        return self._put_trained(network, state)

    def _put_trained(self, network: torch.nn.Module, state: Tensors) -> torch.nn.Module:
        trained = freeze(network, self.request.training.freeze)
        vector_to_parameters(state["state"][0].clone(), trained)
        return network


def _flat(weights: Any) -> torch.Tensor:
    return parameters_to_vector(weights).detach()
