"""What a method does in a round: at a site, and at the coordinator."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

import torch

from medpriv.models.cost import ROUND_SECONDS, Cost, SiteSizes
from medpriv.rounds.messages import Tensors, below
from medpriv.rounds.method import Method
from medpriv.rounds.plan import Request, Stage
from medpriv.volumes.geometry import Array, Grid
from medpriv.volumes.scans import read_image

if TYPE_CHECKING:
    from medpriv.site.data import SiteData
    from medpriv.volumes.manifest import Case

_Request = TypeVar("_Request", bound=Request)


class Drawn(NamedTuple):
    """A patient in a round's lot."""

    name: str
    cases: Sequence["Case"]
    #: For whatever is random in their contribution. No other patient's depends on it.
    seed: int


@dataclass
class SiteHalf(ABC, Generic[_Request]):
    """Turns patients into contributions. It never sees the noise or the ledger.

    The guarantee needs one thing of it: a patient affects at most one contribution.
    """

    request: _Request
    data: "SiteData"

    @staticmethod
    def cost(request: Any, stage: Stage, site: SiteSizes) -> tuple[Cost, Cost]:
        """Forecast a stage's preparation, and each of its rounds. By default, scans are read."""
        return Cost(), replace(site.reading(request.task, None), disk=0)

    def check(self, stage: Stage, setup: Tensors) -> None:
        """Refuse what cannot be answered, before the operator is asked."""

    def prepare(self, stage: Stage, setup: Tensors, cache: Path) -> None:
        """Get ready for a stage, once in each process. ``cache`` lasts until the plan ends."""

    @abstractmethod
    def contribute(self, stage: Stage, sent: Tensors, lot: list[Drawn]) -> Iterator[torch.Tensor]:
        """Yield at most one contribution a patient, of ``stage.shape``, or stacks of them.

        Leading axes of length 1 may be left out. The lot holds no empty records.
        """

    def read(self, case: "Case") -> tuple[Array, Array, Grid]:
        """Return a case's (x, y, z, channels) scan, its labels and their grid."""
        assert case.mask is not None
        values, grid = read_image(case.images, len(self.request.task.channels))
        return values, self.request.task.read_mask(case.mask, grid), grid


def cost_at_site(method: Method, request: Request, site: SiteSizes) -> Cost:
    """A site's policy and every forecast go by this."""
    whole = Cost()
    for stage in request.stages():
        once, each = method.load("site").cost(request, stage, site)
        whole += once + (each + Cost(ROUND_SECONDS)).times(stage.rounds)
    return whole


@dataclass(frozen=True)
class NoisySum:
    """What a round gave."""

    total: torch.Tensor
    #: The standard deviation of the noise on each number of ``total``.
    noise_sd: float
    #: The expected number of contributions.
    count: float
    #: Only under ``trust: site``.
    by_site: Mapping[str, "NoisySum"] = field(default_factory=dict)
    #: What was sent with the round.
    sent: Tensors = field(default_factory=dict)

    @property
    def mean(self) -> torch.Tensor:
        return self.total / self.count

    @property
    def noise_on_mean(self) -> float:
        return self.noise_sd / self.count

    def as_state(self) -> Tensors:
        sizes = torch.tensor([self.noise_sd, self.count], dtype=torch.float64)
        state = {"total": self.total, "sizes": sizes}
        for site, own in self.by_site.items():
            state |= {f"sites/{part}/{site}": t for part, t in own.as_state().items()}
        return state

    @classmethod
    def from_state(cls, state: Tensors) -> Self:
        totals, sizes = (below(f"sites/{part}", state) for part in ("total", "sizes"))
        sites = {site: cls(totals[site], *sizes[site].tolist()) for site in sorted(totals)}
        noise_sd, count = state["sizes"].tolist()
        return cls(state["total"], noise_sd, count, sites)


class CoordinatorHalf(ABC, Generic[_Request]):
    """Decides what each round asks. Its state is named tensors, all public, and is saved for it."""

    @property
    @abstractmethod
    def request(self) -> _Request: ...

    def begin(self, stage: Stage, state: Tensors) -> tuple[Tensors, Tensors]:
        """Return the state, and the setup that is sent once for a stage."""
        return state, {}

    def ask(self, stage: Stage, step: int, state: Tensors) -> Tensors:
        """Return what is sent with one round."""
        return {}

    def update(self, stage: Stage, step: int, state: Tensors, answer: NoisySum) -> Tensors:
        """Return the new state. It is not called for a round whose sum could not be opened.

        By default the state keeps the latest answer, for ``NoisySum.from_state``.
        """
        return {n: t for n, t in state.items() if not n.startswith("sites/")} | answer.as_state()
