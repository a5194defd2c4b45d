"""A site's reply to a request: the answer, or the operator's signed refusal."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from medpriv.protocol.cover import REFUSAL, Refusal
from medpriv.protocol.roster import COORDINATOR
from medpriv.protocol.signatures import issued, open_request, sign_answer
from medpriv.protocol.wire import pack, require_size, unpack
from medpriv.rounds.messages import Question
from medpriv.rounds.site import SiteRun
from medpriv.site.consent import Decision, Terms, decide, standing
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
    terms = read_terms(service, content)[1]
    return _as_decided(service, content, standing(service.ledger.open(), terms))


def _as_decided(service: SiteService, content: bytes, decision: Decision | None) -> bytes:
    if not decision:
        raise MedprivError("nobody has approved it")
    if decision.is_approved:
        return service.respond(content)
    question, terms = read_terms(service, content)
    whose = {"request": terms.id, "site": service.config.name, "round": question.round}
    refusal = pack(REFUSAL, Refusal(**whose, reason=decision.reason))
    return sign_answer(service.party, refusal) if service.party else refusal


def reply_live(service: SiteService, content: bytes) -> bytes:
    """A live site approves whatever its policy allows, unless the operator has declined it."""
    return reply_on_time(service, content, approver="The site's policy, on NVFlare")


def reply_on_time(
    service: SiteService,
    content: bytes,
    tell: Callable[[float], None] = lambda seconds: None,
    working: Callable[[], AbstractContextManager[None]] = nullcontext,
    approver: str = "",
) -> bytes:
    """Reply at a time that says nothing of the patients.

    If one of them withdraws or the operator decides anew while it is held, it is made and held
    again, since that may mean opening their files.
    """
    while True:
        with on_time(service, tell) as admit, working():
            terms, run = read_terms(service, content)[1], None
            decision = standing(ledger := service.ledger.open(), terms)
            if not decision or decision.is_approved:
                run = admit(content)[1]
            if approver and not decision:
                decision = decide(ledger, terms, True, approver, overrules=False)
            made = _as_decided(service, content, decision)
        is_outdated = run and run.account.binding.withdrawn()
        if not is_outdated and standing(ledger, terms) == decision:
            return made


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
        allowed = service.seconds_for(question, run)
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
