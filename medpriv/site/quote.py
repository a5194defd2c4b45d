"""What an operator reads before deciding: who asks, why, and what it costs the patients."""

import shutil
from dataclasses import dataclass
from datetime import UTC, datetime

from medpriv.privacy.budget import SharedPlan
from medpriv.rounds.messages import Question
from medpriv.rounds.site import SiteRun
from medpriv.site.config import Policy
from medpriv.site.consent import Terms
from medpriv.site.service import SiteService

_DAY, _UNSAID = 24 * 3600, "Not stated"


@dataclass(frozen=True)
class Quote:
    """Facts by their headings, and what should give an operator pause."""

    facts: dict[str, str]
    warnings: list[str]


def expiry(terms: Terms, policy: Policy) -> float | None:
    return terms.issued and terms.issued + policy.max_age_days * _DAY


def in_utc(seconds: float | None) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC" if seconds else ""


def stated(terms: Terms, policy: Policy) -> Quote:
    """Return what the request itself says. No patient's file is opened."""
    study, sender = terms.cover.study, f"The coordinator on your roster (key {terms.sender})"
    facts = {
        "Study": study.name or _UNSAID,
        "Purpose": study.purpose or _UNSAID,
        "Approval": study.approval or _UNSAID,
        "The model goes to": "; ".join(study.recipients) or _UNSAID,
        "From": sender if terms.sender else "Unsigned, so anybody could have written it",
        "Signed": in_utc(terms.issued) or "Never",
        "Expires": in_utc(expiry(terms, policy)) or "Never",
        "Outlines": f"{', '.join(terms.classes)}, on {', '.join(terms.channels)}",
        "Method": f"{terms.method}, in {terms.rounds} round(s)",
        "Cost": f"Epsilon {terms.epsilon:g} and delta {terms.delta:g} for each patient",
    }
    warnings = [f"From the coordinator's forecast. {each}" for each in terms.cover.warnings]
    if terms.trust == "aggregator":
        warnings.append("The answer will hold your votes WITHOUT NOISE. Guard it as patient data.")
    return Quote(facts, warnings)


def quote(service: SiteService, terms: Terms, question: Question, run: SiteRun) -> Quote:
    """Add what an admitted request means for this site's patients."""
    own, budget = stated(terms, service.policy), run.account.budget
    most = max(run.account.histories, key=lambda history: (history.spent, history.added))
    left, facts = most.room(), own.facts
    facts["Patients"] = str(run.patients)
    facts["Spent with it"] = f"Up to epsilon {most.spent.epsilon:g} in all"
    room = f"Epsilon {left:g} for one more study. Studies together reveal less than their sum"
    facts["Left after it"] = room if left < float("inf") else "There is no cap"
    facts["Work"] = f"About {service.cost}"
    if (parties := run.request.parties) and isinstance(budget, SharedPlan):
        facts["Trust"] = (
            f"It is a secure sum of {', '.join(parties.sites)}, so you add only a share of "
            f"the noise. That epsilon holds if at most {budget.colluders} of them collude with the "
            f"coordinator. With one more it is {budget.epsilon_if_one_more_colludes:g}, and with "
            f"all the others {budget.epsilon_if_all_others_collude:g}"
        )
    facts["Also sent"] = "This site's name, its number of patients and their runs so far"
    if run.is_paid(question):
        facts["Already paid"] = "The stored answer costs nothing more"
    if shutil.disk_usage(service.cache).free < service.cost.disk:
        own.warnings.append(
            f"Warning: {service.cache} may be too full. scratch names another disk."
        )
    return own
