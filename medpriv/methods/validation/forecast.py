"""The noise that a validation would have."""

from typing import Any

from medpriv.methods.validation.request import Candidate, Member
from medpriv.models.model import ModelSpec
from medpriv.models.settings import NetworkSpec
from medpriv.planning.method import Forecast


class ValidationForecast(Forecast):
    """A study's own model, which is yet to be trained, counts as one."""

    def settings(self) -> dict[str, Any]:
        spec = ModelSpec(task=self.study.task, network=NetworkSpec())
        one = Candidate(members=[Member(spec=spec, weight=1, sha256="")])
        count = len(self.study.recipe.validation.models) or 1
        return {"sites": sorted(self.study.sites), "candidates": [one] * count}
