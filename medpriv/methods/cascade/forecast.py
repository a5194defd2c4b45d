"""What a cascade would take."""

from typing import Any

import torch

from medpriv.methods.cascade.costs import STUDENT
from medpriv.methods.cascade.request import CORRECT, CORRECT_AGAIN, OUTLINE, SHARES
from medpriv.models import cost
from medpriv.models.cascade import building, sizing
from medpriv.models.cascade.layers import COMPONENTS, correction_sizes, outline_sizes
from medpriv.models.cost import Cost
from medpriv.planning.method import Forecast

_STUDENT_BYTES = 3.5e6


class CascadeForecast(Forecast):
    """The classes share a contribution's length."""

    def settings(self) -> dict[str, Any]:
        study, recipe = self.study, self.study.recipe
        assert recipe.model.backbone
        noise, classes = recipe.noise_on_mean(study.sites), len(study.task.classes)
        most = min(recipe.model.backbone.components, study.hollow.width)
        return {
            "backbone_sha256": "",
            "slice_mm": recipe.model.backbone.slice_mm,
            "components": sizing.components_for(noise, classes, most),
        }

    @property
    def parts(self) -> float:
        return len(self.study.task.classes)

    def stages(self) -> list[str]:
        return [
            f"{name.capitalize()}: {rounds} round(s), for {share:.0%} of the budget"
            for name, (share, rounds) in SHARES.items()
        ]

    def at_coordinator(self) -> Cost:
        study = self.study
        lessons = cost.training(STUDENT, building.FLAT_LESSONS, study.task, torch.get_num_threads())
        scans = min(study.public.count, building.MOST_SCANS)
        return (
            lessons.times(2)
            + study.labelling(study.public).times(2 * scans)
            + study.labelling(study.scored).times(study.scored.count)
        )

    def sent(self) -> float:
        """Five setups hold the model so far, and a head's round has a basis for each class."""
        task = self.study.task
        outline, correction = (
            sum(own(task).values()) ** 2 for own in (outline_sizes, correction_sizes)
        )
        bases = (
            SHARES[OUTLINE][1] * outline
            + (SHARES[CORRECT][1] + SHARES[CORRECT_AGAIN][1]) * correction
        )
        whitening = 4 * self.study.token_width * (5 * self.request.components + 4 * COMPONENTS)
        return (
            super().sent()
            + (whitening - self.study.whitening_bytes)
            + 3 * _STUDENT_BYTES
            + 4 * len(task.classes) * bases
        )
