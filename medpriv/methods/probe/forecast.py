"""What a probe would take."""

from typing import Any

from medpriv.planning.method import Forecast


class ProbeForecast(Forecast):
    """The classes share a vote's length."""

    def settings(self) -> dict[str, Any]:
        return {"features": self.study.features}

    @property
    def parts(self) -> float:
        return len(self.study.task.classes)
