"""Training on the pooled patients without noise."""

import torch

from medpriv.models.cost import Cost, SiteSizes, training
from medpriv.models.training import train_network
from medpriv.rounds.messages import Tensors
from medpriv.rounds.plan import Stage, TrainingRequest
from medpriv.site.local import LocalSite


class PlainSite(LocalSite[TrainingRequest]):
    """It has no ledger to charge. The study records that its patients were exposed."""

    @staticmethod
    def cost(request: TrainingRequest, stage: Stage, site: SiteSizes) -> tuple[Cost, Cost]:
        steps = training(request.network, request.training, request.task, site.threads)
        return site.reading(request.task, request.features), steps

    def train(self, network: torch.nn.Module, setup: Tensors, recipe: str, seed: int) -> None:
        request, data = self.request, self.data
        scans = data.training_scans(request, setup, data.cache).values()
        train_network(
            network,
            [scan for own in scans for scan in own],
            request.training,
            patch=request.network.patch,
            task=request.task,
            seed=seed,
            precision=data.precision,
            **self.fit_options("nonprivate", recipe),
        )
