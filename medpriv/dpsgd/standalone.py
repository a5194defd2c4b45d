"""The callback's private step without a Trainer, for weights that someone else updates."""

from typing import Any

import torch
from lightning import LightningModule
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.data import DataLoader

from medpriv.dpsgd.cohort import find_cohort
from medpriv.dpsgd.lots import Lots
from medpriv.dpsgd.ranks import Ranks
from medpriv.dpsgd.run import PrivateRun
from medpriv.dpsgd.schedules import Schedule
from medpriv.dpsgd.stepper import Stepper
from medpriv.privacy.ledger import Account
from medpriv.privacy.randomness import Randomness


class PrivateGradients:
    """``loader``'s dataset holds one item per patient."""

    def __init__(
        self,
        module: LightningModule,
        loader: DataLoader[Any],
        schedule: Schedule,
        account: Account,
        randomness: Randomness,
    ) -> None:
        self._module = module
        alone = Ranks(SingleDeviceStrategy(module.device), 0, 1)
        self._run = PrivateRun(schedule, account, alone, randomness)
        lots = Lots(find_cohort(loader, None), schedule.rate, randomness)
        self._stepper = Stepper(module, self, lots, self._run, fast=True)
        self.size = self._stepper.engine.layout.size

    def at(self, weights: torch.Tensor) -> torch.Tensor:
        """Return the noisy mean gradient at these flat weights, and charge it."""
        layout = self._stepper.engine.layout
        for parameter, values in zip(layout.parameters, layout.split(weights), strict=True):
            parameter.data.copy_(values)
        self._run.plan_next(self.size)
        return self._stepper.noisy_gradient(0)

    def transfer(self, batch: Any) -> Any:
        return move_data_to_device(batch, self._module.device)

    def training_step(self, batch: Any, index: int) -> Any:
        return self._module.training_step(batch, index)
