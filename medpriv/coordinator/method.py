"""What every method does at the coordinator."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from medpriv.coordinator.heads import HeadMaker
from medpriv.coordinator.maker import ModelMaker
from medpriv.coordinator.public import PublicStudy
from medpriv.coordinator.styles import Styles
from medpriv.models.model import Segmenter
from medpriv.privacy.statement import Statement
from medpriv.protocol.cover import Cover
from medpriv.report.scores import NoisyScore
from medpriv.rounds.halves import CoordinatorHalf
from medpriv.rounds.loop import Loop
from medpriv.rounds.messages import Tensors
from medpriv.rounds.plan import Request

_Request = TypeVar("_Request", bound=Request)


@dataclass(frozen=True)
class Product:
    """What a method has made."""

    model: Segmenter | None = None
    styles: Styles = field(default_factory=Styles)
    #: The noisy scores on validation patients, one for each model.
    validated: Sequence[NoisyScore] = ()
    #: What the method adds to the ``Statement``, by field.
    stated: Mapping[str, Any] = field(default_factory=dict)


class Coordinator(ABC):
    """Makes a release from public scans and from what the sites give."""

    def __init__(self, study: PublicStudy) -> None:
        self.study, self.recipe = study, study.recipe
        #: The forecast's, which the sites' operators are shown too.
        self.warnings: Sequence[str] = ()

    @cached_property
    def maker(self) -> ModelMaker:
        is_head = self.recipe.model.backbone and self.recipe.method.split == "train"
        return HeadMaker(self.study) if is_head else ModelMaker(self.study)

    def stages(self) -> list[str]:
        """Describe the run, or refuse one that cannot finish. Nothing is spent or stored."""
        return [self.recipe.method.how]

    def notes(self) -> list[str]:
        """Return what else a user should know before spending."""
        return self.maker.notes()

    @property
    def run_id(self) -> str:
        """The run's name in the sites' ledgers."""
        return self.study.id

    @abstractmethod
    def pins(self) -> dict[str, str]:
        """Return digests of the method's own settings that a resumed run must keep."""

    @abstractmethod
    def run(self) -> tuple[Product, Statement]:
        """Train, putting any files other than the model in the release's draft."""


class RoundsCoordinator(Coordinator, CoordinatorHalf[_Request]):
    """The coordinator's half of a plan of rounds."""

    @cached_property
    def request(self) -> _Request:
        request: _Request = self.recipe.method.load("request")(
            **self.study.terms, **self.settings()
        )
        return request

    def settings(self) -> dict[str, Any]:
        """Return the request's own fields."""
        return self.recipe.method.settings_in(self.recipe.own)

    @abstractmethod
    def finish(self, state: Tensors) -> Product: ...

    @property
    def run_id(self) -> str:
        return self.request.digest()

    def pins(self) -> dict[str, str]:
        return {"the request to the sites": self.request.digest()}

    def run(self) -> tuple[Product, Statement]:
        study, method = self.study, self.recipe.method
        checkpoint = self.maker.checkpoint("rounds").with_suffix(".medpriv")
        places = study.link, study.sizes, study.aggregator, checkpoint, study.progress
        if study.parties:
            study.first_roster.save(study.first_roster_path)
        cover = Cover(study=self.recipe.study, warnings=self.warnings)
        state, statement = Loop(
            method, self, *places, cover, study.first_roster, study.rekeyed
        ).run()
        if method.split == "validation":
            statement = replace(statement, sites={}, validation=statement.sites)
        study.draft.mkdir(parents=True, exist_ok=True)
        return self.finish(state), statement
