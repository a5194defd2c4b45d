"""A hospital's side of a validation: each patient's Dice is a vote, and only the sum leaves."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from medpriv.models import cost
from medpriv.models.cost import Cost, ScanSizes
from medpriv.models.metrics import mean_dice, overlaps_by_patient
from medpriv.models.model import Segmenter
from medpriv.models.training import pick_device
from medpriv.privacy.account import Account
from medpriv.privacy.statement import Purpose
from medpriv.protocol.validation import VALIDATION, ValidationRequest
from medpriv.protocol.wire import Message
from medpriv.site.config import Policy
from medpriv.site.sums import Summer
from medpriv.support.errors import MedprivError
from medpriv.volumes.geometry import Array
from medpriv.volumes.manifest import Case
from medpriv.volumes.scans import read_image


class Validator(Summer[ValidationRequest]):
    """Scores the models that it is sent on patients whom they were not trained on."""

    purpose, raw_purpose = Purpose.VALIDATION, Purpose.AGGREGATED_VALIDATION

    @staticmethod
    def read(message: Message, policy: Policy) -> ValidationRequest:
        request = message.read(VALIDATION, ValidationRequest)
        if not all(request.task.is_like(spec.task) for spec in request.specs):
            raise MedprivError("its models differ from it in their channels or classes")
        return request

    def quote(self, message: Message) -> Account:
        self._models(message)
        return self.account

    def cost(self, sizes: ScanSizes) -> Cost:
        whole = Cost()
        for spec in self.request.specs:
            whole += self.premises.reading_cost(sizes, spec.task, spec.features)
            if not spec.features:
                one = cost.inference(spec.network, sizes.working_shape(spec.task), spec.task)
                whole += one.times(sizes.count)
        return replace(whole, disk=0)

    def respond(self, message: Message) -> bytes:
        return self.summed(self.votes(self._models(message))).pack()

    def votes(self, models: Sequence[Segmenter]) -> Iterator[torch.Tensor]:
        premises = self.premises
        for done, cases in enumerate(premises.patients.values(), 1):
            if cases:
                scores = torch.tensor([self.scores(model, cases) for model in models])
                yield ((scores.flatten() - 0.5) * self.request.vote_scale)[None, None]
            premises.progress(f"Validation at {premises.name}", done, len(premises.patients))

    def scores(self, model: Segmenter, cases: Sequence[Case]) -> list[float]:
        """Return one patient's Dice by class. A class that neither mask holds gets their mean."""
        task = self.request.task

        def masks(case: Case) -> tuple[str, Array, Array]:
            assert case.mask is not None
            values, grid = read_image(case.images, len(task.channels))
            return "", model.segment(values, grid), task.read_mask(case.mask, grid)

        (by_class,) = overlaps_by_patient(map(masks, cases), task).values()
        return [overlap.dice if overlap.sizes else mean_dice(by_class) for overlap in by_class]

    def _models(self, message: Message) -> list[Segmenter]:
        if self.premises.name not in self.request.sites:
            raise MedprivError("it does not ask this site")
        models = self.request.models_in(message, self.premises.features)
        for model in models:
            model.to(pick_device(self.premises.accelerator))
        return models
