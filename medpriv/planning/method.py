"""A method's forecast, from the same plan and the same costs that its run and its sites use."""

import math
from functools import cached_property
from typing import Any, NamedTuple

from medpriv.models.cost import Cost
from medpriv.planning.sizes import SizedStudy
from medpriv.privacy.budget import Budget
from medpriv.rounds.messages import answer_bytes
from medpriv.rounds.plan import Plan, TrainingRequest

_ENVELOPE = 1500  # A message's settings or statement.


class Noise(NamedTuple):
    """How much noise there is, and how far the patients stand above it."""

    #: Of the first noisy sum.
    multiplier: float
    #: Signal to noise: the length of the mean contribution if all patients agreed, over the noise
    #: on each of its numbers. The rounds of a stage are averaged.
    ratio: float


class Forecast:
    """A method overrides what is its own."""

    def __init__(self, study: SizedStudy) -> None:
        self.study, self.method = study, study.recipe.method

    def settings(self) -> dict[str, Any]:
        """Return the request's own fields, as far as sizes tell them."""
        if self.method.by_rounds:
            return self.method.settings_in(self.study.recipe.own)
        return self.study.training_terms

    @cached_property
    def request(self) -> Any:
        kind, fields = self.method.load("request", TrainingRequest), self.settings()
        return kind.checked(self.study.terms | fields, f"method: {self.method.name}")

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.request)

    @property
    def budget(self) -> Budget:
        return self.plan.budget

    @property
    def parts(self) -> float:
        """How many things share the length of a contribution."""
        return 1

    def noise(self) -> Noise:
        """Take the stage that stands highest above its noise."""
        plan, sizes, precisions = self.plan, self.study.sites.values(), dict[str, float]()
        for round_ in plan.rounds:
            stage = round_.stage
            signal = stage.radius * stage.rate * sum(map(stage.contributors, sizes))
            precision = (signal / plan.noise_on_sum(round_, sizes)) ** 2
            precisions[stage.name] = precisions.get(stage.name, 0) + precision
        ratio = math.sqrt(max(precisions.values()) / self.parts)
        return Noise(plan.rounds[0].event.noise_multiplier, ratio)

    def stages(self) -> list[str]:
        """Describe the stages, if the budget is shared among several."""
        return []

    def at_coordinator(self) -> Cost:
        """Return the coordinator's work beyond making a start and scoring the model."""
        return Cost()

    def sent(self) -> float:
        """Return the bytes that go to a site."""
        return _ENVELOPE * len(self.plan.rounds) + self.study.whitening_bytes

    def received(self) -> float:
        """Return the bytes that a site sends."""
        sums = sum(answer_bytes(self.request, each.stage) for each in self.plan.rounds)
        return sums + _ENVELOPE * (0.5 + len(self.plan.rounds) / 5)

    def kept_at_site(self, patients: int) -> float:
        """Return the bytes that stay in a site's folder, beside its ledger."""
        return 0


def forecast_of(study: SizedStudy) -> Forecast:
    forecast: Forecast = study.recipe.method.load("forecast", Forecast)(study)
    return forecast
