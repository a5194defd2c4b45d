"""What federated training would take."""

from typing import Any

from medpriv.models.network import count_weights
from medpriv.planning.method import Forecast


class FederatedForecast(Forecast):
    """Every round sends all the weights."""

    def settings(self) -> dict[str, Any]:
        return self.study.training_terms | {"rounds": self.study.recipe.own.federated.rounds}

    def sent(self) -> float:
        study = self.study
        return super().sent() + 4 * count_weights(study.network, study.task) * len(self.plan.rounds)
