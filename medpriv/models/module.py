"""The LightningModule that trains every network."""

import math
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch.optim.lr_scheduler import LambdaLR

from medpriv.models.losses import Loss
from medpriv.models.patches import Batch
from medpriv.models.smooth_kernels import smooth_kernels

_WARM_UP_SHARE = 0.1


class SegmentationModule(LightningModule):
    """Adam on a warm-up and cosine schedule."""

    def __init__(
        self, network: torch.nn.Module, loss: Loss, *, learning_rate: float, smooth: bool = False
    ) -> None:
        super().__init__()
        self.network, self.loss = network, loss
        self.learning_rate, self.smooth = learning_rate, smooth

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images)

    def training_step(self, batch: Batch, batch_index: int) -> torch.Tensor | None:
        # An empty record gives an empty batch, and contributes nothing.
        return self.loss(self(batch["image"]), batch["label"]) if batch else None

    def optimizer_step(self, *arguments: Any, **options: Any) -> None:
        super().optimizer_step(*arguments, **options)
        if self.smooth:
            smooth_kernels(self.network)

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        return adam_with_cosine(self, self.learning_rate, self.trainer.max_steps)


def adam_with_cosine(
    module: torch.nn.Module, peak: float, steps: int
) -> OptimizerLRSchedulerConfig:
    optimizer = torch.optim.Adam(module.parameters(), peak, foreach=True)
    schedule = LambdaLR(optimizer, lambda step: learning_rate_share(step, steps))
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def learning_rate_share(step: int, steps: int) -> float:
    warm_up = min(1.0, (step + 1) / (_WARM_UP_SHARE * steps))
    return warm_up * (1 + math.cos(math.pi * step / steps)) / 2
