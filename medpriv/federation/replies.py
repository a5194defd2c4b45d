"""What all answers share, and how they reach the coordinator."""

from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any, NamedTuple, Protocol, TypeVar

from pydantic import AfterValidator, BaseModel, Field, StrictBool, StrictInt

from medpriv._errors import MedprivError
from medpriv._spec import Spec
from medpriv.federation.wire import Message, require_size, unpack

#: Room in an answer for the site's statement, which lists its earlier runs.
STATEMENT_BYTES = 2**23
_Amount = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]


class _EventOutline(BaseModel):
    noise_multiplier: float = Field(strict=True, gt=0, allow_inf_nan=False)
    count: StrictInt = Field(gt=0, le=10**9)
    sampling_rate: _Amount = Field(1, le=1)


class _RunOutline(BaseModel):
    purpose: str = ""
    epsilon: _Amount
    delta: _Amount
    events: list[_EventOutline]


class _StatementOutline(_RunOutline):
    patients: StrictInt = Field(gt=0)
    private: StrictBool
    runs: list[_RunOutline] = Field([], min_length=1)


def _well_formed(statement: dict[str, Any]) -> dict[str, Any]:
    _StatementOutline.model_validate(statement)
    return statement


class Answer(Spec):
    #: The digest of what was asked.
    request: str
    site: str

    def require_request(self, request: str) -> None:
        if self.request != request:
            raise MedprivError("it answers another study's request")


class Declaration(Answer):
    """An answer with all that the site's ledger holds."""

    statement: Annotated[dict[str, Any], AfterValidator(_well_formed)]

    def require(self, request: str, epsilon: float, delta: float) -> None:
        self.require_request(request)
        if self.statement["epsilon"] < epsilon or self.statement["delta"] < delta:
            raise MedprivError("it declares less than the request costs")


class Reply(NamedTuple):
    #: A file or a site, for messages.
    source: str
    content: bytes
    #: The sender, if the link has proved who it is.
    sender: str | None = None


class Link(Protocol):
    def exchange(self, request: bytes, limit: int) -> list[Reply]:
        """Return the sites' replies. A longer one than ``limit`` may be cut one byte past it."""

    def reject(self, faults: Sequence[str]) -> None:
        """Raise if a person can mend these replies; otherwise note them."""


class _FromSite(Protocol):
    @property
    def site(self) -> str: ...


_Read = TypeVar("_Read", bound=_FromSite)


def gather(
    link: Link, request: bytes, sites: Collection[str], read: Callable[[Message], _Read], limit: int
) -> list[tuple[_Read, int]]:
    """Return each sound answer with its length, in the order of the sites' names."""
    answers: dict[str, tuple[_Read, int]] = {}
    sources: dict[str, str] = {}
    faults = []
    for source, content, sender in link.exchange(request, limit):
        try:
            require_size(content, limit)
            answer = read(unpack(content))
            if answer.site not in sites or sender not in (None, answer.site):
                raise MedprivError(f"it is from {answer.site[:80]!r}, which was not asked")
            if answer.site in answers:
                raise MedprivError(
                    f"it is a duplicate: {sources[answer.site]} is also from {answer.site}"
                )
            answers[answer.site], sources[answer.site] = (answer, len(content)), source
        except MedprivError as error:
            faults.append(f"{source}: {str(error).rstrip('.')}.")
    if faults:
        link.reject(faults)
    return [answers[site] for site in sorted(answers)]
