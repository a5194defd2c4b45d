"""The two messages of a round. They are data, never code."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Self

import torch
from pydantic import PlainSerializer, PlainValidator

from medpriv.models.weights import tensors_sha256
from medpriv.privacy.site_statement import SiteStatement
from medpriv.protocol.cover import Cover
from medpriv.protocol.wire import Message, pack
from medpriv.rounds.method import Method, find_method, methods
from medpriv.rounds.plan import Group, Request, Stage
from medpriv.support.errors import MedprivError
from medpriv.support.spec import Count, Spec, digest

Tensors = dict[str, torch.Tensor]
QUESTION = "request"
#: The second is what the first releases called an answer.
ANSWERS = ("answer", "vote answer")
#: Room in an answer for the site's statement, which lists its earlier runs.
_STATEMENT_BYTES = 2**25


def _statement(content: Any) -> SiteStatement:
    return content if isinstance(content, SiteStatement) else SiteStatement.from_json(content)


#: A site's statement as a field of a message.
Stated = Annotated[
    SiteStatement, PlainValidator(_statement), PlainSerializer(SiteStatement.to_json)
]


class _Heading(Spec):
    """The JSON of a question."""

    method: str
    request: dict[str, Any]
    round: Count
    setup_sha256: str
    wants_statement: bool
    cover: Cover = Cover()
    remaining: Group | None = None


@dataclass(frozen=True)
class Question:
    """What the coordinator asks in one round. Each repeats the request."""

    method: Method
    request: Request
    round: int = 1
    #: What the stage needs throughout. It is left out once every site has it.
    setup: Tensors = field(default_factory=dict)
    #: Empty if the request says all.
    setup_sha256: str = ""
    sent: Tensors = field(default_factory=dict)
    wants_statement: bool = True
    cover: Cover = field(default_factory=Cover)
    #: Set once a secure sum has lost a site.
    remaining: Group | None = None

    def __post_init__(self) -> None:
        if not self.remaining:
            return
        parties, sites = self.request.parties, self.remaining.sites
        is_smaller = parties and {*sites} < {*parties.sites}
        if not (is_smaller and list(sites) == sorted({*sites}) and self.round > 1):
            raise MedprivError("only a secure sum's later rounds may go to fewer of its own sites")

    @property
    def group(self) -> Group | None:
        """Who is in this round's secure sum, if it is one."""
        if self.remaining or not (parties := self.request.parties):
            return self.remaining
        return Group(sites=parties.sites, keys_sha256=parties.keys_sha256)

    @cached_property
    def asked(self) -> str:
        """Identify the round's content. A site answers a round for one content only."""
        group = [self.remaining.digest()] if self.remaining else []
        if not (self.setup_sha256 or self.sent or group):
            return ""
        return digest([self.round, self.setup_sha256, tensors_sha256(self.sent), *group])

    def pack(self) -> bytes:
        own = {name: getattr(self, name) for name in _Heading.model_fields}
        own |= {"method": self.method.name, "request": self.request.model_dump(mode="json")}
        return pack(QUESTION, _Heading(**own), prefixed(setup=self.setup, sent=self.sent))

    @classmethod
    def read(cls, message: Message, find: Callable[[str], Method] = find_method) -> Self:
        for method in methods().values():
            if message.kind == method.first_kind:
                request = message.read(message.kind, method.load("request"))
                return cls(method, request, setup=message.tensors)
        heading = message.read(QUESTION, _Heading)
        if not (method := find(heading.method)).by_rounds:
            raise MedprivError(f"no site answers {method.name}, which runs on one machine")
        request = message._replace(body=heading.request).read(QUESTION, method.load("request"))
        tensors = {part: below(part, message.tensors) for part in ("setup", "sent")}
        own: dict[str, Any] = vars(heading) | tensors | {"method": method, "request": request}
        return cls(**own)


class Answer(Spec):
    """Comes with a site's sums. By the request's ``trust``, they are noisy, masked or raw."""

    #: The request's digest.
    request: str
    site: str
    round: Count = 1
    asked: str = ""
    #: All that the site's patients have spent, with this whole plan.
    statement: Stated | None = None
    #: Multiplies sums that are sent as bytes.
    scale: float = 1.0
    #: In a secure sum, the fewest sites with which this one would go on.
    min_sites: Count | None = None

    def pack(self, sums: torch.Tensor | None, *, compress: bool = False) -> bytes:
        """There are no ``sums`` if the round was paid for but its values are lost."""
        if sums is None or not compress:
            return pack(ANSWERS[0], self, {} if sums is None else {"sums": sums})
        scale = float(sums.abs().max()) / 127 or 1.0
        return self.model_copy(update={"scale": scale}).pack((sums / scale).round().to(torch.int8))

    @classmethod
    def read(
        cls, message: Message, question: Question, stage: Stage
    ) -> tuple[Self, torch.Tensor | None]:
        request = question.request
        answer = message.read(message.kind if message.kind in ANSWERS else ANSWERS[0], cls)
        if answer.request != request.digest():
            raise MedprivError("it answers another study's request")
        if (answer.round, answer.asked) != (question.round, question.asked):
            raise MedprivError("it answers another round")
        own = answer.statement
        # A cap may state a smaller epsilon, at its own larger delta.
        covers = own and (own.epsilon >= request.epsilon or own.delta > request.delta)
        if question.wants_statement and not covers:
            raise MedprivError("it declares less than the request costs")
        if not message.tensors:
            return answer, None
        if request.parties:
            return answer, take(message.tensors, "sums", stage.shape, torch.int64)
        return answer, take(message.tensors, "sums", stage.shape) * answer.scale


def answer_bytes(request: Request, stage: Stage) -> int:
    each = {"site": 1 if stage.compress else 4, "secure_sum": 8, "aggregator": 4}
    return each[request.trust] * math.prod(stage.shape)


def answer_limit(stage: Stage) -> int:
    return 8 * math.prod(stage.shape) + _STATEMENT_BYTES


def as_planned(statement: SiteStatement) -> SiteStatement:
    """State each run's whole plan, for a site may not be there at its end."""
    runs = (replace(run, events=run.planned or run.events, planned=None) for run in statement.runs)
    return replace(statement, runs=tuple(runs))


def take(
    tensors: Tensors, name: str, shape: tuple[int, ...], kind: torch.dtype = torch.float32
) -> torch.Tensor:
    """Return a tensor from another party, if it is what was expected."""
    values = tensors.get(name)
    if values is not None and kind.is_floating_point and not values.is_complex():
        values = values.to(kind)
    if values is None or values.shape != shape or values.dtype != kind:
        raise MedprivError(f"its {name} are missing or have the wrong size")
    if not values.isfinite().all():
        raise MedprivError(f"its {name} are not finite")
    return values


def weights_for(network: torch.nn.Module, tensors: Tensors) -> Tensors:
    return {
        name: take(tensors, name, own.shape, own.dtype)
        for name, own in network.state_dict().items()
    }


def prefixed(**groups: Tensors) -> Tensors:
    return {f"{group}/{name}": t for group, own in groups.items() for name, t in own.items()}


def below(group: str, tensors: Tensors, gap: str = "/") -> Tensors:
    start = group + gap
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}
