"""Canaries for the callback.

Each has several crops, whose gradients are far above the clip norm and lie along a weight that is
that canary's alone. One run is therefore a separate trial for each.
"""

from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule
from torch.utils.data import DataLoader

from medpriv.dpsgd.lightning.callback import DifferentialPrivacy
from medpriv.models.training import fit
from medpriv.planning.method import Forecast
from medpriv.privacy.register import Register
from medpriv.privacy.site_statement import SiteStatement

_CROPS, _STRENGTH = 4, 1000

Trial = tuple[torch.Tensor, SiteStatement]


class _Linear(LightningModule):
    """Has one weight for each canary, and keeps the noisy gradients."""

    def __init__(self, canaries: int) -> None:
        super().__init__()
        self.network = torch.nn.Linear(canaries, 1, bias=False)
        self.noisy: list[torch.Tensor] = []

    def training_step(self, crops: torch.Tensor, batch_index: int) -> torch.Tensor:
        return self.network(crops).mean()

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        assert self.network.weight.grad is not None
        self.noisy.append(self.network.weight.grad[0].cpu().clone())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.0)


def callback_trial(forecast: Forecast, present: torch.Tensor, folder: Path) -> Trial:
    plan = forecast.request.plan(len(present))
    ids = torch.arange(len(present)).repeat_interleave(_CROPS)
    callback = DifferentialPrivacy(**plan.settings.model_dump(), patient_ids=ids)
    callback._options.record.throwaway = Register(folder)
    module = _Linear(len(present))
    # An empty record's crops are zero, and so is their gradient.
    crops: Any = torch.diag(present * _STRENGTH * plan.settings.max_grad_norm)[ids]
    loader, device = DataLoader(crops, batch_size=_CROPS), forecast.study.recipe.accelerator
    fit(module, loader, plan.steps, accelerator=device, callbacks=[callback])
    statement = SiteStatement.from_json(callback.statement()["sites"]["local"])
    # Steps that declare less noise get more weight.
    trust = [e.noise_multiplier**-2 for e in statement.runs[0].events for _ in range(e.count)]
    return torch.tensor(trust) / sum(trust) @ torch.stack(module.noisy), statement
