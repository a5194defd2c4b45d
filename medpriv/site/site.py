"""A site: requests come in as bytes, and only answers go out."""

from collections.abc import Callable

from medpriv.privacy.account import LedgerBinding
from medpriv.protocol.roster import Party
from medpriv.protocol.signatures import open_request, sign_answer
from medpriv.protocol.wire import require_size, unpack
from medpriv.rounds.messages import Question
from medpriv.rounds.site import SiteRun
from medpriv.site.config import Policy
from medpriv.site.data import SiteData
from medpriv.site.policy import check_group, check_request, fewest_sites

#: Gives a request its patients and their ledger.
Opener = Callable[[Question], tuple[SiteData, LedgerBinding]]


class Site:
    """Applies its policy to every request, before any patient's file is opened for it."""

    def __init__(self, policy: Policy, opener: Opener, party: Party | None = None) -> None:
        self.policy, self._opener, self.party = policy, opener, party
        self._run: SiteRun | None = None

    def respond(self, content: bytes) -> bytes:
        return self.answer(question := self.read(content), self.admit(question))

    def read(self, content: bytes) -> Question:
        require_size(content, self.policy.max_bytes)
        if self.party:
            content = open_request(self.party, content, self.policy.max_age_days)
        return Question.read(unpack(content))

    def admit(self, question: Question) -> SiteRun:
        """The rounds of one plan share their run, with all that it has prepared."""
        if not (self._run and self._run.request == question.request):
            self._run = None
            check_request(question.method, question.request, self.policy, self.party)
        if self.party and (group := question.group):
            is_running = question.round > 1 and self._run_of(question).account.is_begun()
            running = question.request.parties if is_running else None
            check_group(group, self.policy, self.party, running)
        return self._run_of(question)

    def answer(self, question: Question, run: SiteRun) -> bytes:
        answer = run.answer(question)
        return sign_answer(self.party, answer) if self.party else answer

    def _run_of(self, question: Question) -> SiteRun:
        if not self._run:
            self._run = SiteRun(question, *self._opener(question), self.party)
            if parties := question.request.parties:
                self._run.min_sites = fewest_sites(self.policy, parties.sites)
        return self._run
