"""A hospital's side of federated training: each drawn patient's gradient at the weights sent."""

import copy
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils import vector_to_parameters

from medpriv.dpsgd.lots import Patient
from medpriv.dpsgd.pure import PureObjective
from medpriv.methods.federated.request import CHOOSE, FederatedRequest
from medpriv.models.comparing import dice_gain
from medpriv.models.cost import Cost, SiteSizes, gradient_cost
from medpriv.models.network import build_network
from medpriv.models.patches import PatchSampler
from medpriv.models.settings import NO_LOSS_SCALER
from medpriv.models.training import training_module
from medpriv.rounds.choosing import CLAMP
from medpriv.rounds.halves import Drawn, SiteHalf
from medpriv.rounds.messages import Tensors, take
from medpriv.rounds.plan import Stage
from medpriv.support.devices import pick_device
from medpriv.support.errors import MedprivError


class FederatedSite(SiteHalf[FederatedRequest]):
    """Gives one gradient a patient."""

    @staticmethod
    def cost(request: FederatedRequest, stage: Stage, site: SiteSizes) -> tuple[Cost, Cost]:
        return gradient_cost(request, site, None if stage.name == CHOOSE else stage.rate)

    def check(self, stage: Stage, setup: Tensors) -> None:
        if self.request.features:
            self.data.features(self.request.features, setup)
        pick_device(self.data.accelerator)
        if self.data.precision == "16-mixed":
            raise MedprivError(NO_LOSS_SCALER)

    def prepare(self, stage: Stage, setup: Tensors, cache: Path) -> None:
        request, is_rounded = self.request, self.data.precision == "bf16-mixed"
        network = build_network(request.network, request.task)
        network.to(pick_device(self.data.accelerator))
        loss = training_module(request.training, network, request.task).loss
        self._objective = PureObjective(network, loss, bfloat16=is_rounded)
        self._scans = self.data.training_scans(request, setup, cache)

    def contribute(self, stage: Stage, sent: Tensors, lot: list[Drawn]) -> Iterator[torch.Tensor]:
        request, network = self.request, _loaded(self._objective.model, sent, "weights")
        if stage.name == CHOOSE:
            both = _loaded(copy.deepcopy(network), sent, "start"), network
            for patient in lot:
                gain = dice_gain(*both, request.network, request.task, self._scans[patient.name])
                yield torch.tensor([[gain / CLAMP]])
            return
        sampler = PatchSampler(request.network.patch, request.training)
        count = request.training.batch_size
        drawn = ((self._scans[each.name], np.random.default_rng(each.seed)) for each in lot)
        patients = (Patient([sampler.batch(scans, count, rng)], 0, 0) for scans, rng in drawn)
        for block in self._objective.gradients(patients):
            yield block.rows[:, None]


def _loaded(network: torch.nn.Module, sent: Tensors, name: str) -> torch.nn.Module:
    every = list(network.parameters())  # Frozen ones too.
    weights = take(sent, name, (sum(weight.numel() for weight in every),))
    vector_to_parameters(weights.to(every[0].device, copy=True), every)
    return network
