"""A site: requests come in as bytes, and only answers go out."""

import shutil
from collections.abc import Callable
from typing import Any

from medpriv.protocol.federated import PLAN, ROUND
from medpriv.protocol.messages import Request
from medpriv.protocol.pate import VOTE
from medpriv.protocol.pooled import MODEL_REQUEST
from medpriv.protocol.probe import PROBE
from medpriv.protocol.roster import Party
from medpriv.protocol.signatures import open_request, sign_answer, without_signature
from medpriv.protocol.validation import VALIDATION
from medpriv.protocol.wire import Message, require_size, unpack
from medpriv.site.config import Policy
from medpriv.site.federated import RoundTaker
from medpriv.site.pate import Voter
from medpriv.site.policy import check_cost, check_request
from medpriv.site.pooled import ModelTrainer
from medpriv.site.premises import Premises, Responder
from medpriv.site.probe import Prober
from medpriv.site.validation import Validator
from medpriv.support.errors import MedprivError

#: Who answers each kind of message.
RESPONDERS: dict[str, type[Responder[Any]]] = {
    VOTE: Voter,
    PROBE: Prober,
    PLAN: RoundTaker,
    ROUND: RoundTaker,
    MODEL_REQUEST: ModelTrainer,
    VALIDATION: Validator,
}


class Site:
    """Applies its policy to every request, before ``premises`` opens any patient's file for it."""

    def __init__(
        self, policy: Policy, premises: Callable[[Request], Premises], party: Party | None = None
    ) -> None:
        self.policy, self._premises, self.party = policy, premises, party
        self._responder: Responder[Any] | None = None

    def respond(self, content: bytes) -> bytes:
        return self.answer(*self.admit(content), content)

    def answer(self, responder: Responder[Any], message: Message, content: bytes) -> bytes:
        answer = responder.respond(message)
        return sign_answer(self.party, answer, without_signature(content)) if self.party else answer

    def admit(self, content: bytes) -> tuple[Responder[Any], Message]:
        require_size(content, self.policy.max_bytes)
        if self.party:
            content = open_request(self.party, content, self.policy.max_age_days)
        if (message := unpack(content)).kind not in RESPONDERS:
            raise MedprivError(f"this is a message of kind {message.kind[:40]!r}, not a request")
        kind = RESPONDERS[message.kind]
        request = kind.read(message, self.policy)
        # The rounds of one plan share their prepared scans.
        if not (self._responder and self._responder.request == request):
            check_request(request, self.policy, self.party)
            self._responder, responder = None, kind(premises := self._premises(request), request)
            if sizes := premises.sizes:
                workers, room = premises.workers, self.policy.max_memory_gigabytes
                while workers.count > 1 and responder.cost(sizes).gigabytes > room:
                    workers.count -= 1
                check_cost(responder.cost(sizes), self.policy)
            shutil.rmtree(premises.scratch, ignore_errors=True)
            self._responder = responder
        return self._responder, message
