"""One site's part of a statement: what its patients have spent, derived from their histories."""

import json
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from types import MappingProxyType
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config

from medpriv.privacy.budget import FixedPlan
from medpriv.privacy.events import AnyEvent, Event
from medpriv.privacy.lifetime import Entry, History
from medpriv.privacy.records import THROUGH_AN_AGGREGATOR, Run
from medpriv.support.spec import explain

#: Who adds the noise, from the least trust to the most: each site all of it, each site a share of
#: it, or one aggregator who sees the raw sums.
Trust = Literal["site", "secure_sum", "aggregator"]
_RANK = get_args(Trust).index
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_RUN_KEYS = {"purpose", "epsilon", "delta", "accounting", "events", "planned"}
COLLUSION_KEYS = ("epsilon_if_one_more_colludes", "epsilon_if_all_others_collude")
_SITE_KEYS = (
    *("patients", "private", "epsilon", "delta", "bytes_sent", "rounds", *COLLUSION_KEYS),
    *("most_trust", "fewest_colluders", "set_aside"),
)


@dataclass(frozen=True)
class RunStatement:
    """One run's budget, and the noisy sums that were charged to it."""

    epsilon: _Amount
    delta: _Amount
    events: tuple[AnyEvent, ...]
    purpose: str = ""
    accounting: str = ""
    #: The whole plan of a run that stopped early.
    planned: tuple[Event, ...] | None = None
    #: The budget's other values by name, such as a Rényi filter's order.
    settings: tuple[tuple[str, int | float | str], ...] = ()

    @classmethod
    def of(cls, run: Run) -> Self:
        if isinstance(run.budget, FixedPlan) and not run.events:  # Its charges are elsewhere.
            run = replace(run, events=run.budget.events)
        described = cls(**_run_fields(vars(run.budget) | {"events": run.events}))
        if isinstance(run.budget, FixedPlan) and run.budget.after(sum(e.count for e in run.events)):
            described = replace(described, planned=run.budget.events)
        return replace(described, purpose=run.purpose)

    @property
    def colluders(self) -> int | None:
        """How many sites may collude, if the run's sums were secure sums."""
        return count if isinstance(count := dict(self.settings).get("colluders"), int) else None

    @property
    def trust(self) -> Trust:
        if self.purpose.endswith(THROUGH_AN_AGGREGATOR):
            return "aggregator"
        return "site" if self.colluders is None else "secure_sum"

    def to_json(self) -> dict[str, Any]:
        content = without_none(asdict(self))
        settings = dict(content.pop("settings"))
        return content | settings


@dataclass(frozen=True)
class SetAside:
    """A run that is not counted, because an operator said that it never left the hospital."""

    run: str
    purpose: str
    by: str
    date: str

    @classmethod
    def of(cls, run: Run, note: Mapping[str, Any]) -> Self:
        return cls(run.study, run.purpose, note["by"], note["date"][:10])

    def limit(self) -> str:
        return (
            f"Run {self.run[:8]} ({self.purpose}) used some of these patients and is not counted. "
            f"On {self.date}, {self.by} stated that nothing of it ever left the hospital."
        )


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class SiteStatement:
    """All that a site's patients have spent, since a run can build on earlier runs' results."""

    patients: Annotated[int, Field(gt=0)]
    private: bool
    epsilon: _Amount
    delta: _Amount
    trust: Trust
    runs: Annotated[tuple[RunStatement, ...], Field(min_length=1)]
    bytes_sent: int | None = None
    rounds: int | None = None
    #: Set if any of the runs were secure sums.
    epsilon_if_one_more_colludes: _Amount | None = None
    epsilon_if_all_others_collude: _Amount | None = None
    #: The figures are a lifetime cap's, whose filters admitted these runs.
    is_cap: bool = False
    #: Set if other patients' runs trusted more than those that are listed.
    most_trust: Trust | None = None
    fewest_colluders: int | None = None
    set_aside: tuple[SetAside, ...] | None = None

    @classmethod
    def of(
        cls,
        histories: Sequence[History],
        patients: int,
        charged: Callable[[Entry], Run] = lambda entry: entry.run,
        insecure: Container[str] = (),
        notes: Mapping[str, Mapping[str, Any]] = MappingProxyType({}),
    ) -> Self:
        """List the runs of the patients who spent most, with whatever is worse for any others."""
        worst = max(histories, key=lambda history: history.spent)
        delta = max(history.spent.delta for history in histories)
        listed = tuple(RunStatement.of(charged(entry)) for entry in worst.entries)
        if len(listed) == 1:  # In privacy.json, a site and its only run share one delta.
            listed = (replace(listed[0], delta=delta),)
        every = {entry.run.id: entry.run for entry in set().union(*(h.entries for h in histories))}
        others = list(map(RunStatement.of, every.values()))
        aside = {e.run.study: e.run for history in histories for e in history.set_aside}
        own: dict[str, Any] = {
            "most_trust": trust_in(others) if trust_in(others) != trust_in(listed) else None,
            "fewest_colluders": colluders_in(others)
            if colluders_in(others) != colluders_in(listed)
            else None,
            "set_aside": tuple(SetAside.of(aside[s], notes[s]) for s in sorted(aside)) or None,
        }
        for key in COLLUSION_KEYS if colluders_in(others) is not None else ():
            own[key] = max(
                math.fsum(getattr(e.run.budget, key, e.run.budget.epsilon) for e in h.entries)
                for h in histories
            )
        private = all(run.secure and name not in insecure for name, run in every.items())
        figures = worst.spent.epsilon, delta, trust_in(others)
        return cls(patients, private, *figures, listed, is_cap=worst.spent.is_cap, **own)

    @classmethod
    def from_json(cls, content: Any) -> "SiteStatement":
        """Read what another party may have written. Raise ValueError if it is malformed."""
        try:
            runs = [_run_fields(run) for run in content.get("runs", [content])]
            fields = {key: content[key] for key in _SITE_KEYS if key in content}
            is_cap = content.get("accounting") == "cap"
            text = json.dumps(fields | {"trust": "site", "runs": runs, "is_cap": is_cap})
            site = _SITE_READER.validate_json(text, strict=True)
        except ValidationError as error:
            raise ValueError(explain(error)) from None
        except (AttributeError, TypeError, RecursionError):
            raise ValueError("the statement and each of its runs must be a JSON object") from None
        written = site.to_json()
        if any(written.get(key) != value for key, value in content.items()):
            raise ValueError("the statement's parts do not agree")
        if any(event.count > 10**9 for event in site.events):
            raise ValueError("an event's count is too large")
        return replace(site, trust=max(trust_in(site.runs), site.most_trust or "site", key=_RANK))

    @property
    def events(self) -> tuple[AnyEvent, ...]:
        return tuple(event for run in self.runs for event in run.events)

    def to_json(self) -> dict[str, Any]:
        if math.isinf(self.epsilon):
            return {"patients": self.patients}
        own = without_none(
            {k: v for k, v in asdict(replace(self, runs=())).items() if k in _SITE_KEYS}
        )
        runs = [run.to_json() for run in self.runs]
        if len(runs) == 1:
            return runs[0] | own
        rule = "cap" if self.is_cap else "sum"
        return own | {"accounting": rule, "events": list(map(asdict, self.events)), "runs": runs}


_SITE_READER = TypeAdapter(SiteStatement)


def trust_in(parts: Iterable[RunStatement | SiteStatement]) -> Trust:
    """Return the most that any of these trusted."""
    return max((part.trust for part in parts), key=_RANK, default="site")


def colluders_in(runs: Iterable[RunStatement]) -> int | None:
    return min((run.colluders for run in runs if run.colluders is not None), default=None)


def _run_fields(content: Mapping[str, Any]) -> dict[str, Any]:
    settings = tuple((key, content[key]) for key in sorted({*content} - {*_RUN_KEYS, *_SITE_KEYS}))
    known = {key: value for key, value in content.items() if key in _RUN_KEYS}
    return known | {"settings": settings}


def without_none(content: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out what is not set, and turn tuples into JSON's lists."""
    return {k: list(v) if isinstance(v, tuple) else v for k, v in content.items() if v is not None}
