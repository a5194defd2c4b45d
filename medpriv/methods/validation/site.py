"""A hospital's side of a validation: each patient's Dice is a vote, and only the sum leaves."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from medpriv.methods.validation.cascades import redrawing_cost
from medpriv.methods.validation.request import ValidationRequest
from medpriv.models.cost import Cost, SiteSizes, inference
from medpriv.models.metrics import mean_dice, overlaps_by_patient
from medpriv.models.model import Segmenter
from medpriv.rounds.halves import Drawn, SiteHalf
from medpriv.rounds.messages import Tensors
from medpriv.rounds.plan import Stage
from medpriv.support.devices import pick_device
from medpriv.support.errors import MedprivError
from medpriv.volumes.geometry import Array
from medpriv.volumes.manifest import Case


class ValidationSite(SiteHalf[ValidationRequest]):
    """Scores the models that it is sent on patients whom they were not trained on."""

    @staticmethod
    def cost(request: ValidationRequest, stage: Stage, site: SiteSizes) -> tuple[Cost, Cost]:
        whole = Cost()
        for spec in request.specs:
            whole += site.reading(spec.task, spec.features)
            if not spec.features:
                one = inference(spec.network, site.scans.working_shape(spec.task), spec.task)
                whole += one.times(site.scans.count)
            elif spec.cascade:
                whole += redrawing_cost(spec.cascade, spec.features, spec.task, site)
        return Cost(), replace(whole, disk=0)

    def check(self, stage: Stage, setup: Tensors) -> None:
        if self.data.name not in self.request.sites:
            raise MedprivError("it does not ask this site")
        if not all(self.request.task.is_like(spec.task) for spec in self.request.specs):
            raise MedprivError("its models differ from it in their channels or classes")
        self._models = self.request.models_in(setup, self.data.features)
        for model in self._models:
            model.to(pick_device(self.data.accelerator))

    def contribute(self, stage: Stage, sent: Tensors, lot: list[Drawn]) -> Iterator[torch.Tensor]:
        for patient in self.data.counting(lot, len(lot), "Validation"):
            scores = torch.tensor([self.scores(model, patient.cases) for model in self._models])
            yield (scores.flatten() - 0.5) * self.request.vote_scale

    def scores(self, model: Segmenter, cases: Sequence[Case]) -> list[float]:
        """Return one patient's Dice by class. A class that neither mask holds gets their mean."""

        def masks(case: Case) -> tuple[str, Array, Array]:
            values, labels, grid = self.read(case)
            return "", model.segment(values, grid), labels

        (by_class,) = overlaps_by_patient(map(masks, cases), self.request.task).values()
        return [overlap.dice if overlap.sizes else mean_dice(by_class) for overlap in by_class]
