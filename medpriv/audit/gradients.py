"""Canaries for the callback and for federated rounds.

Each has several crops, whose gradients are far above the clip norm and lie along a weight that is
that canary's alone. One run is therefore a separate trial for each.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule
from torch.utils.data import DataLoader

from medpriv.audit.sites import AuditSites
from medpriv.coordinator.federated import training_plan
from medpriv.dpsgd.lightning.callback import DifferentialPrivacy
from medpriv.dpsgd.pure import PureObjective
from medpriv.models.training import fit, pick_device
from medpriv.privacy.register import Register
from medpriv.privacy.secure_sum import open_sum
from medpriv.privacy.statement import SiteStatement
from medpriv.protocol.federated import ACCEPTANCE, PLAN, ROUND, RoundRequest, Update
from medpriv.protocol.messages import Declaration
from medpriv.protocol.wire import pack, unpack
from medpriv.site.federated import RoundTaker
from medpriv.study.config import StudyConfig

_CROPS, _STRENGTH = 4, 1000

#: Each canary's score, and the site's statement.
Trial = tuple[torch.Tensor, SiteStatement]


class _Linear(LightningModule):
    """Has one weight for each canary, and keeps the noisy gradients."""

    def __init__(self, canaries: int) -> None:
        super().__init__()
        self.network = torch.nn.Linear(canaries, 1, bias=False)
        self.noisy: list[torch.Tensor] = []

    def loss(self, output: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return output.mean()

    def training_step(self, crops: torch.Tensor, batch_index: int) -> torch.Tensor:
        return self.loss(self.network(crops), crops)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        assert self.network.weight.grad is not None
        self.noisy.append(self.network.weight.grad[0].cpu().clone())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.0)


def callback_trial(config: StudyConfig, present: torch.Tensor, folder: Path) -> Trial:
    steps, privacy = config.model.training.steps, config.privacy
    settings = config.dpsgd.plan(privacy.epsilon, privacy.delta, steps, len(present)).settings
    ids, ledger = torch.arange(len(present)).repeat_interleave(_CROPS), folder / "ledger"
    callback = DifferentialPrivacy(**settings.model_dump(), patient_ids=ids, ledger=ledger)
    callback._options.record.throwaway = Register(folder)
    module, crops = _Linear(len(present)), _crops(present, settings.max_grad_norm).flatten(0, 1)
    loader: DataLoader[Any] = DataLoader(crops, batch_size=_CROPS)  # type: ignore[arg-type]
    fit(module, loader, steps, accelerator=config.runtime.accelerator, callbacks=[callback])
    return _scored(module.noisy, SiteStatement.from_json(callback.statement()["sites"]["local"]))


@dataclass
class _CanaryRounds(RoundTaker):
    """Takes its rounds on the canaries' crops."""

    crops: torch.Tensor

    def training_data(self) -> tuple[PureObjective, DataLoader[Any]]:
        module = _Linear(self.crops.shape[-1]).to(pick_device(self.premises.accelerator))
        batches: Any = [{"image": crops, "label": crops} for crops in self.crops]
        return PureObjective(module.network, module.loss), DataLoader(batches, batch_size=None)


def rounds_trial(config: StudyConfig, present: torch.Tensor, folder: Path) -> Trial:
    plan, size = training_plan(config.recipe(), "audit", config.data.task(("any",))), len(present)
    sites = AuditSites(config, folder)
    plan = plan.model_copy(update={"parties": sites.parties})
    premises = sites.target(dict.fromkeys(map(str, range(size)), ()))
    site, noisy = _CanaryRounds(premises, plan, _crops(present, plan.rounds.max_grad_norm)), []
    others = [_CanaryRounds(each, plan, torch.zeros(1, _CROPS, size)) for each in sites.others]
    accepted = unpack(site.respond(unpack(pack(PLAN, plan)))).read(ACCEPTANCE, Declaration)
    for number in range(1, plan.training.steps + 1):
        body = RoundRequest(plan=plan, number=number)
        request = unpack(pack(ROUND, body, {"weights": torch.zeros(size)}))
        answers = [unpack(each.respond(request)) for each in (site, *others)]
        if plan.parties:
            noisy.append(open_sum(each.masked("values", (size,)) for each in answers).float())
        else:
            noisy.append(Update.read(answers[0], request.checksum, size).gradient)
    return _scored(noisy, accepted.statement)


def _crops(present: torch.Tensor, clip_norm: float) -> torch.Tensor:
    """An empty record's crops are zero, and so is their gradient."""
    return torch.diag(present * _STRENGTH * clip_norm)[:, None].expand(-1, _CROPS, -1)


def _scored(noisy: list[torch.Tensor], statement: SiteStatement) -> Trial:
    """Average the steps, giving more weight to those that declare less noise."""
    trust = [e.noise_multiplier**-2 for e in statement.runs[0].events for _ in range(e.count)]
    return torch.tensor(trust) / sum(trust) @ torch.stack(noisy), statement
