"""What one run may release, decided before it starts."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from medpriv._errors import BudgetError
from medpriv.privacy.accounting import check_target, plan_epsilon
from medpriv.privacy.events import Event


@dataclass(frozen=True)
class FixedPlan:
    """Releases listed in advance, which makes tight accounting valid. Only they are admitted."""

    epsilon: float
    delta: float
    events: tuple[Event, ...]
    accounting: Literal["pld"] = "pld"

    def verify(self) -> None:
        check_target(self.epsilon, self.delta)
        if plan_epsilon(self.events, self.delta) > self.epsilon:
            raise BudgetError(f"The planned noise is too little for epsilon {self.epsilon:g}.")

    def admits(self, event: Event, released: int) -> bool:
        """Tell whether ``event`` is what the plan holds after ``released`` releases."""
        for planned in self.events:
            if released < planned.count:
                return planned.same_mechanism(event) and released + event.count <= planned.count
            released -= planned.count
        return False


Budget = FixedPlan


def budget_to_dict(budget: Budget) -> dict[str, Any]:
    return asdict(budget)


def budget_from_dict(content: dict[str, Any]) -> Budget:
    events = tuple(Event(**event) for event in content["events"])
    return FixedPlan(content["epsilon"], content["delta"], events)
