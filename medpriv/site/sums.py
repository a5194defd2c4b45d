"""Sending a sum of votes that is paid for once, however often it is asked for."""

from collections.abc import Iterable
from functools import cached_property
from typing import ClassVar, TypeVar

import torch

from medpriv.privacy.account import Account
from medpriv.privacy.mechanism import clipped_sum, decode_answer, encode_answer, noisy_sum
from medpriv.privacy.statement import Purpose
from medpriv.privacy.tables import Answer
from medpriv.protocol.sums import SumRequest, VoteAnswer
from medpriv.site.premises import Responder
from medpriv.support.files import write_atomically

_Request = TypeVar("_Request", bound=SumRequest)


class Summer(Responder[_Request]):
    """Clips and sums votes, and stores the answer in the same write as its charge."""

    purpose: ClassVar[Purpose]
    #: Under ``trust: aggregator``.
    raw_purpose: ClassVar[Purpose]

    @cached_property
    def account(self) -> Account:
        request, plan = self.request, self.request.plan(len(self.premises.patients))
        purpose = self.raw_purpose if request.trust == "aggregator" else self.purpose
        if share := self.premises.share(request):
            share.deviation(plan.noise)  # Refuses before any work is done.
        budget = request.budget_of(plan.budget)
        return self.premises.ledger.account(request.digest(), budget, purpose)

    def summed(self, votes: Iterable[torch.Tensor]) -> VoteAnswer:
        """``votes`` is not read if the answer is stored, so it should be computed lazily."""
        request, premises, account = self.request, self.premises, self.account
        plan = request.plan(len(premises.patients))
        answered = premises.folder / "answered" / request.digest()[:32]
        account.require_at_least(answered.exists())
        if request.trust != "aggregator":
            sums = noisy_sum(
                votes,
                size=request.shape[1],
                bound=plan.bound,
                event=plan.event,
                account=account,
                randomness=premises.randomness,
                remember=True,
                share=premises.share(request),
            )
        else:
            # The aggregator adds the noise, but it is this site's patients who pay for it.
            stored = account.stored_answer(plan.event.count)
            if stored is None:
                raw = clipped_sum(votes, request.shape, plan.bound).float()
                stored = account.charge(
                    plan.event, secure=True, answer=Answer("", encode_answer(raw))
                )
            assert stored is not None
            sums = decode_answer(stored.values)
        write_atomically(answered, b"")
        return VoteAnswer(
            request.digest(),
            premises.name,
            sums,
            account.statement(account.listed()[1] or plan.patients),
        )
