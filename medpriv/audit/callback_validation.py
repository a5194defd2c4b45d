"""Canaries for the callback's private validation.

There is a metric for each canary, and every canary scores far outside the range of all of them. The
signs are a row of a Hadamard matrix, so each uses the whole sensitivity in a direction of its own.
"""

import logging
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from scipy.linalg import hadamard
from torch.utils.data import DataLoader

from medpriv.dpsgd.lightning.callback import DifferentialPrivacy
from medpriv.dpsgd.patching import patched
from medpriv.planning.method import Forecast
from medpriv.privacy.register import Register
from medpriv.privacy.site_statement import SiteStatement
from medpriv.support.chatter import quiet_lightning

CANARIES = 500
_SCANS, _STRENGTH, _VALIDATIONS = 2, 1000.0, 3


class _Scored(LightningModule):
    """Logs the sums of the scores that it is handed, and keeps the noisy means."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.names, self.scores, self.noisy = names, list[torch.Tensor](), list[torch.Tensor]()

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return (self.weight * batch).sum()

    def validation_step(self, scores: torch.Tensor) -> None:
        self.scores += scores

    def on_validation_epoch_end(self) -> None:
        for name, score in zip(self.names, torch.stack(self.scores).sum(0).tolist(), strict=True):
            self.log(name, score)

    def on_validation_end(self) -> None:
        logged = self.trainer.callback_metrics
        if not self.trainer.sanity_checking:
            self.noisy.append(torch.stack([logged[name] for name in self.names]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.0)


def validation_trial(
    forecast: Forecast, present: torch.Tensor, folder: Path
) -> tuple[torch.Tensor, SiteStatement]:
    count, request = len(present), forecast.request
    signs = torch.from_numpy(hadamard(1 << (count - 1).bit_length()))[:count].float()
    names = [f"score {number}" for number in range(signs.shape[1])]
    ids = torch.arange(count).repeat_interleave(_SCANS)
    callback = DifferentialPrivacy(
        request.epsilon,
        request.delta,
        patient_ids=["trained"],
        validation_ids=ids,
        validation_metrics=dict.fromkeys(names, (-1, 1)),
    )
    callback._options.record.throwaway = Register(folder)
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    quiet: dict[str, Any] = dict.fromkeys(off, False)
    quiet["plugins"] = [LightningEnvironment()]  # Not one rank of a cluster's many.
    # An empty record scores the middle of each range.
    scans: Any = (signs * present[:, None] * _STRENGTH)[ids]
    trained: Any = torch.ones(1)
    with quiet_lightning(), patched(logging.getLogger("medpriv"), "disabled", True):
        trainer = Trainer(accelerator="cpu", max_steps=_VALIDATIONS, callbacks=[callback], **quiet)
        trainer.fit(module := _Scored(names), DataLoader(trained), DataLoader(scans))
    statement = SiteStatement.from_json(callback.statement()["validation"]["local"])
    return signs @ torch.stack(module.noisy).mean(0), statement
