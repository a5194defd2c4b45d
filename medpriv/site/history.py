"""All that a site's ledger says happened, for its operator and their privacy officer."""

from dataclasses import astuple, dataclass, fields

from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.records import Withdrawn
from medpriv.protocol.cover import About
from medpriv.site.consent import decisions
from medpriv.site.withdrawal import study_of

SPENT = "spent"


@dataclass(frozen=True)
class Happening:
    """A decision, a run or a withdrawal. It names no patient."""

    date_utc: str
    event: str
    request: str = ""
    study: str = ""
    purpose: str = ""
    approval: str = ""
    recipients: str = ""
    method: str = ""
    epsilon: float | None = None
    delta: float | None = None
    patients: int | None = None
    by: str = ""
    reason: str = ""


def history(binding: LedgerBinding) -> list[Happening]:
    """Return it oldest first."""
    ledger, found = binding.open(), []
    for each in decisions(ledger):
        event, terms = "approved" if each.is_approved else "declined", each.terms
        what = *_told(terms.cover.study), terms.method, terms.epsilon, terms.delta
        found.append(Happening(each.date, event, terms.id, *what, None, each.by, each.reason))
    entries = binding.entries()
    with ledger.tables() as tables:
        for entry in entries:
            what = *_told(study_of(entry)), entry.run.purpose, entry.epsilon, entry.delta
            patients = len(tables.patients(entry.id)) or None
            found.append(Happening(entry.started, SPENT, entry.id, *what, patients))
        for gone in (Withdrawn.read(note) for note in tables.notes() if "withdrawn" in note):
            found.append(Happening(gone.date, "withdrawal", by=gone.by, reason=gone.reason))
    return sorted(found, key=lambda each: each.date_utc)


def as_rows(happenings: list[Happening]) -> list[tuple[object, ...]]:
    rows = (astuple(each) for each in happenings)
    dated = ((f"{date[:10]}T{date[11:19]}Z", *rest) for date, *rest in rows)
    return [tuple(each.name for each in fields(Happening)), *dated]


def _told(study: About) -> tuple[str, str, str, str]:
    return study.name, study.purpose, study.approval, "; ".join(study.recipients)
