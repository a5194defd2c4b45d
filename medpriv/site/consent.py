"""What an operator is asked to agree to, and what they decided. The site's ledger keeps both."""

import getpass
from typing import TYPE_CHECKING, Self

from pydantic import ValidationError

from medpriv.privacy.ledger import Ledger
from medpriv.privacy.records import now
from medpriv.privacy.statement import Trust
from medpriv.privacy.tables import Tables
from medpriv.protocol.cover import Cover, Refusal
from medpriv.support.errors import MedprivError
from medpriv.support.spec import Stored, explain

if TYPE_CHECKING:  # Reading a ledger needs no PyTorch.
    from medpriv.rounds.messages import Question

FORMAT = 1


class Terms(Stored):
    """What a request says of itself. None of it comes from a patient."""

    #: The request's digest, which is also its run's name in the ledger.
    id: str
    method: str
    cover: Cover
    #: The start of the key that signed it, and when, in seconds since 1970. Unsigned, it has none.
    sender: str = ""
    issued: float | None = None
    classes: tuple[str, ...]
    channels: tuple[str, ...]
    epsilon: float
    delta: float
    trust: Trust
    rounds: int

    @classmethod
    def of(cls, question: "Question", sender: str = "", issued: float | None = None) -> Self:
        request, method = question.request, question.method
        return cls(
            id=request.digest(),
            method=method.purpose or method.name,
            cover=question.cover,
            sender=sender,
            issued=issued,
            classes=request.task.classes,
            channels=request.task.channels,
            epsilon=request.epsilon,
            delta=request.delta,
            trust=request.trust,
            rounds=sum(stage.rounds for stage in request.stages()),
        )


class Decision(Stored):
    """An operator's yes or no to a whole plan."""

    terms: Terms
    is_approved: bool
    by: str
    date: str
    #: For a no, it is sent to the coordinator.
    reason: str = ""

    def covers(self, terms: Terms) -> bool:
        """A no stands whatever the request says later. A yes holds only for the same study."""
        return not self.is_approved or self.terms.cover.study == terms.cover.study

    def __str__(self) -> str:
        said = f"{'Approved' if self.is_approved else 'Declined'} by {self.by} on {self.date[:16]}"
        return f"{said} UTC" + f": {self.reason}" * bool(self.reason)


def decide(
    ledger: Ledger,
    terms: Terms,
    is_approved: bool,
    by: str | None = None,
    reason: str = "",
    *,
    overrules: bool = True,
) -> Decision:
    """Record a decision, and return the one that now holds.

    It is that of the user who is logged in, unless ``by`` names another. Without ``overrules``, it
    gives way to one that holds already, which may have come while the site's files were checked.
    """
    if not (by := (getpass.getuser() if by is None else by).strip()):
        raise MedprivError("Name who decides.")
    if not is_approved:
        try:
            Refusal(request=terms.id, site="", reason=reason)
        except ValidationError as error:
            raise MedprivError(f"The refusal could not be sent: {explain(error)}") from None
    decision = Decision(terms=terms, is_approved=is_approved, by=by, date=now(), reason=reason)
    with ledger.tables(write=True) as tables:
        if not overrules and (earlier := _standing(_read(tables, ledger), terms)):
            return earlier
        tables.add_note({"decision": decision.model_dump(mode="json"), "format": FORMAT})
    return decision


def decisions(ledger: Ledger) -> list[Decision]:
    """Return every decision, oldest first."""
    with ledger.tables() as tables:
        return _read(tables, ledger)


def standing(ledger: Ledger, terms: Terms) -> Decision | None:
    """Return the decision that holds for a request, if there is one."""
    return _standing(decisions(ledger), terms)


def _read(tables: Tables, ledger: Ledger) -> list[Decision]:
    notes = [note for note in tables.notes() if "decision" in note]
    if any(note["format"] != FORMAT for note in notes):
        raise MedprivError(f"{ledger.path}: a later release wrote in it. Upgrade medpriv.")
    return [Decision.model_validate(note["decision"]) for note in notes]


def _standing(decided: list[Decision], terms: Terms) -> Decision | None:
    latest = {each.terms.id: each for each in decided}.get(terms.id)
    return latest if latest and latest.covers(terms) else None
