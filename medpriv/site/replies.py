"""A site's reply to a request: the answer, or the operator's signed refusal."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from medpriv.protocol.cover import REFUSAL, Refusal
from medpriv.protocol.roster import COORDINATOR
from medpriv.protocol.signatures import issued, open_request, sign_answer
from medpriv.protocol.wire import pack, require_size, unpack
from medpriv.rounds.messages import Question
from medpriv.rounds.site import SiteRun
from medpriv.site.consent import Terms, decide, standing
from medpriv.site.service import LEAST_SECONDS, SiteService
from medpriv.support.errors import MedprivError

_SLOW_ROUND = (
    "Warning: a round took %.3g seconds, but was allowed %.3g, so its timing may say something "
    "about your patients. Set round_seconds higher."
)


def read_terms(service: SiteService, content: bytes) -> tuple[Question, Terms]:
    """Read a request for its operator, even one that has expired."""
    require_size(content, service.policy.max_bytes)
    if not (party := service.party):
        return (question := Question.read(unpack(content))), Terms.of(question)
    question = Question.read(unpack(open_request(party, content, math.inf)))
    sender = party.roster.keys[COORDINATOR].split("-")[1][:8]
    return question, Terms.of(question, sender, issued(party, content))


def reply(service: SiteService, content: bytes) -> bytes:
    """Do as the operator has decided."""
    question, terms = read_terms(service, content)
    if not (decision := standing(service.ledger.open(), terms)):
        raise MedprivError("nobody has approved it")
    if decision.is_approved:
        return service.respond(content)
    whose = {"request": terms.id, "site": service.config.name, "round": question.round}
    refusal = pack(REFUSAL, Refusal(**whose, reason=decision.reason))
    return sign_answer(service.party, refusal) if service.party else refusal


def reply_live(service: SiteService, content: bytes) -> bytes:
    """A live site approves whatever its policy allows, unless the operator has declined it."""
    with on_time(service) as admit:
        terms = read_terms(service, content)[1]
        decision = standing(ledger := service.ledger.open(), terms)
        if not decision or decision.is_approved:
            admit(content)
        if not decision:
            decide(ledger, terms, True, "The site's policy, on NVFlare", overrules=False)
        return reply(service, content)


@contextmanager
def on_time(
    service: SiteService, tell: Callable[[float], None] = lambda seconds: None
) -> Iterator[Callable[[bytes], tuple[Question, SiteRun]]]:
    """End at a time that follows from public numbers and the config alone, also on a fault.

    It gives a function that admits a request, and allows the time for that one's round.
    """
    started, allowed = time.monotonic(), service.config.round_seconds or LEAST_SECONDS

    def admit(content: bytes) -> tuple[Question, SiteRun]:
        nonlocal allowed
        run = service.admit(question := service.read(content))
        allowed = service.seconds_for(question, run.plan)
        return question, run

    try:
        yield admit
    except Exception:
        _wait(time.monotonic() - started, allowed, tell)
        raise
    _wait(time.monotonic() - started, allowed, tell)


def _wait(taken: float, allowed: float, tell: Callable[[float], None]) -> None:
    if taken > allowed:
        logging.getLogger("medpriv").warning(_SLOW_ROUND, taken, allowed)
    tell(left := -taken % allowed)
    time.sleep(left)
