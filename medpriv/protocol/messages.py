"""What all requests and answers share. They are data, never code."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, NonNegativeInt, PlainSerializer, PlainValidator, model_validator

from medpriv.models.settings import FeatureSpec, NetworkSpec, TrainingSpec
from medpriv.privacy.budget import FixedPlan, SharedPlan
from medpriv.privacy.provenance import Inherited
from medpriv.privacy.statement import SiteStatement
from medpriv.support.errors import MedprivError
from medpriv.support.spec import Spec
from medpriv.volumes.scans import Task

#: Room in an answer for the site's statement, which lists its earlier runs.
STATEMENT_BYTES = 2**23


def _statement(content: Any) -> SiteStatement:
    return content if isinstance(content, SiteStatement) else SiteStatement.from_json(content)


#: A site's statement as a field of a message.
Stated = Annotated[
    SiteStatement, PlainValidator(_statement), PlainSerializer(SiteStatement.to_json)
]


class Parties(Spec):
    """The sites in a secure sum. Each takes their keys from its own roster."""

    sites: tuple[str, ...] = Field(min_length=1)
    #: How many of them may collude with the coordinator.
    colluders: NonNegativeInt
    #: Only identifies their keys, so that other keys make another request.
    keys_sha256: str

    @model_validator(mode="after")
    def _one_is_honest(self) -> Self:
        if list(self.sites) != sorted({*self.sites}) or self.honest < 1:
            raise ValueError("a secure sum needs distinct sites in order, and more than collude")
        return self

    @property
    def honest(self) -> int:
        return len(self.sites) - self.colluders


class Request(Spec):
    """Names a budget and the work to be done. The site works out the noise itself."""

    #: The name under which a site's policy allows it.
    method: ClassVar[str]
    #: The rows of a site's manifest that it reads.
    split: ClassVar[str] = "train"
    #: Set under ``trust: secure_sum``.
    parties: Parties | None = None
    #: A site elsewhere enters this in its ledger before it answers.
    inherited: Inherited | None = None

    if TYPE_CHECKING:  # Each request declares these itself, as their order is part of its digest.
        study: str
        task: Task
        epsilon: float
        delta: float

    def networks(self) -> list[tuple[NetworkSpec, TrainingSpec | None, FeatureSpec | None]]:
        """Return each network that the site is to run, with its training and its features."""
        return []

    def budget_of(self, plan: FixedPlan) -> FixedPlan:
        """Return the plan as a ledger records it, with whom it trusts."""
        if not self.parties:
            return plan
        return SharedPlan.of(plan, len(self.parties.sites), self.parties.colluders)

    def work_name(self) -> str:
        """Requests with the same name share what a site has stored for them."""
        return self.digest()[:16]


class TrainingRequest(Request):
    """Asks a site to train one network."""

    study: str
    task: Task
    network: NetworkSpec
    training: TrainingSpec
    #: Set if the network is a head on a backbone. The whitening comes with the request.
    features: FeatureSpec | None = None

    def networks(self) -> list[tuple[NetworkSpec, TrainingSpec | None, FeatureSpec | None]]:
        return [(self.network, self.training, self.features)]


class Answer(Spec):
    """Says which site answers which request."""

    #: The digest of what was asked.
    request: str
    site: str

    def require_request(self, request: str) -> None:
        if self.request != request:
            raise MedprivError("it answers another study's request")


class Declaration(Answer):
    """An answer that states all that the site's patients have spent."""

    statement: Stated

    def require(self, request: Request) -> None:
        self.require_request(request.digest())
        if self.statement.epsilon < request.epsilon:
            raise MedprivError("it declares less than the request costs")
