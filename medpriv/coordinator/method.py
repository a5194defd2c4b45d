"""What a method does at the coordinator."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from medpriv.coordinator.brief import Brief
from medpriv.coordinator.heads import HeadWorkshop
from medpriv.coordinator.styles import Styles
from medpriv.coordinator.workshop import Workshop
from medpriv.models.model import Segmenter
from medpriv.privacy.accounting import check_target
from medpriv.privacy.budget import Budget
from medpriv.privacy.statement import Statement
from medpriv.report.scores import NoisyScore


@dataclass(frozen=True)
class Preview:
    """What a run will do and cost, for people to read."""

    stages: list[str]
    #: One row per site, by column heading.
    sites: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: The run's name in each site's ledger, and its budget there.
    charge: tuple[str, Budget] | None = None


@dataclass(frozen=True)
class Product:
    """What a method has made, and the guarantee that covers it."""

    model: Segmenter | None
    statement: Statement
    styles: Styles = field(default_factory=Styles)
    #: The noisy scores on validation patients, one for each model.
    validated: Sequence[NoisyScore] = ()


class Method(ABC):
    """Asks the sites, and makes a model of their answers."""

    def __init__(self, brief: Brief) -> None:
        self.brief, self.recipe = brief, brief.recipe
        self.workshop = HeadWorkshop(brief) if self.recipe.model.backbone else Workshop(brief)
        if self.recipe.method != "nonprivate":
            check_target(self.recipe.epsilon, self.recipe.delta, sum(brief.sizes.values()))

    @abstractmethod
    def preview(self) -> Preview:
        """Refuse a run that cannot finish, or describe it. Nothing is spent or stored."""

    @abstractmethod
    def pins(self) -> dict[str, str]:
        """Return digests of the method's own settings that a resumed run must keep."""

    @abstractmethod
    def run(self) -> Product:
        """Train, putting any files other than the model in the release's draft."""

    def row(self, site: str, patients: int, columns: dict[str, str]) -> dict[str, str]:
        """Return a site's line in the preview, with the method's own columns in the middle."""
        cost = {"Epsilon": f"{self.recipe.epsilon:g}", "Delta": f"{self.recipe.delta:g}"}
        return {"Site": site, "Patients": str(patients), **columns, **cost}
