"""What privacy.json says: each site's part, derived from its ledger, and the whole study's."""

import json
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from types import MappingProxyType
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config

from medpriv.privacy.budget import FixedPlan
from medpriv.privacy.events import AnyEvent, Event
from medpriv.privacy.lifetime import Entry, History
from medpriv.privacy.provenance import Origin, Provenance
from medpriv.privacy.tables import Run
from medpriv.support.spec import explain

FORMAT = 1
#: Who adds the noise, from the least trust to the most: each site all of it, each site a share of
#: it, or one aggregator who sees the raw sums.
Trust = Literal["site", "secure_sum", "aggregator"]
_RANK = get_args(Trust).index
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_RUN_KEYS = {"purpose", "epsilon", "delta", "accounting", "events", "planned"}
_COLLUSION_KEYS = ("epsilon_if_one_more_colludes", "epsilon_if_all_others_collude")
_SITE_KEYS = (
    *("patients", "private", "epsilon", "delta", "bytes_sent", "rounds", *_COLLUSION_KEYS),
    *("most_trust", "fewest_colluders", "set_aside"),
)
_LIMITS = (
    "Sites are assumed to hold different people. On one machine, a person is known by their ID, "
    "their DICOM PatientID and their scans. Someone who is filed twice with none of these in "
    "common, or at two hospitals, is protected less.",
    "The guarantee compares a patient's data with an empty record. Swapping one patient for "
    "another costs more.",
    "The number of patients at each site is public.",
    "Whether a site's files pass their checks is not protected.",
    "Only patients in the {} are protected. Public scans and published {} are not.",
    "Runs outside medpriv are not counted, nor are those in ledgers that this machine never saw.",
)
_AGGREGATOR_LIMIT = (
    "One aggregator was trusted: it saw each site's votes without noise. Messages to it are not "
    "covered."
)
_SECURE_SUM_LIMIT = (
    "The sites added the noise in shares. The guarantee trusts that, besides the coordinator, at "
    "most {} of them passed on their keys or left out their noise. If one more did, epsilon is at "
    "most {:g}. If all but a patient's own site did, it is at most {:g}."
)
_TIMING_LIMIT = (
    "The coordinator sees whether and when each site answers. A site that answers on its own does "
    "so at times that follow from public numbers, unless the work takes longer than it allowed."
)
_BACKBONE_KEYS = ("name", "sha256", "whitening_sha256")
_BACKBONE_LIMIT = (
    "The model is built on the pretrained backbone {} (SHA-256 {}), whitened on the public scans "
    "(SHA-256 {}). The data that the backbone was trained on is not covered."
)
_OUTSIDE_LIMIT = (
    "The sites trained the teachers themselves. Each site checked that its table puts no patient "
    "in two teachers, and clipped every vote. The rest was taken on trust: that each teacher "
    "depends on no protected patient beyond those that the table gives it, also through shared "
    "preprocessing, settings or starting weights; that patients were not assigned by their scans; "
    "and that the masks are that teacher's predictions for the public scans."
)
_NO_NOISE_LIMIT = "The model was trained on patients' data without noise, and may reveal it."


class Purpose(StrEnum):
    """What a run without rounds was for. Ledgers store these words, so they must never change."""

    DPSGD = "DP-SGD"
    POOLED_DPSGD = "Pooled DP-SGD"
    KMEANS = "Private k-means"
    START = "Starting weights from an earlier release"
    PUBLIC = "Taken as public"
    NO_NOISE = "Training without noise"


#: Ends the purpose of a run whose sums leave a site without noise.
THROUGH_AN_AGGREGATOR = " through an aggregator"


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
        content = _without_none(asdict(self))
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
            "fewest_colluders": _fewest(others) if _fewest(others) != _fewest(listed) else None,
            "set_aside": tuple(SetAside.of(aside[s], notes[s]) for s in sorted(aside)) or None,
        }
        for key in _COLLUSION_KEYS if _fewest(others) is not None else ():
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
        own = _without_none(
            {k: v for k, v in asdict(replace(self, runs=())).items() if k in _SITE_KEYS}
        )
        runs = [run.to_json() for run in self.runs]
        if len(runs) == 1:
            return runs[0] | own
        rule = "cap" if self.is_cap else "sum"
        return own | {"accounting": rule, "events": list(map(asdict, self.events)), "runs": runs}


_SITE_READER = TypeAdapter(SiteStatement)


@dataclass(frozen=True)
class Statement:
    """A release's guarantee. Each patient is at one site, so the costliest site sets it."""

    sites: Mapping[str, SiteStatement]
    #: Further limits of the guarantee. They are listed before the usual ones.
    limits: tuple[str, ...] = ()
    method: str | None = None
    control: bool = False
    one_machine: bool | None = None
    missing_sites: tuple[str, ...] | None = None
    #: The codec's kind and SHA-256.
    codec: tuple[str, str] | None = None
    #: The backbone's name and SHA-256, and the SHA-256 of its whitening.
    backbone: tuple[str, str, str] | None = None
    voted_on: tuple[str, ...] | None = None
    #: Whether the aggregator's noise was seeded.
    insecure_noise: bool = False
    #: The study's id, unless it had no patients, and its own epsilon and delta.
    study: str | None = None
    run_budget: tuple[float, float] | None = None
    #: Whether what the patients gave stood out from the noise, if the method can tell.
    taught: bool | None = None
    #: For the report: how the release was made, and what each site sent.
    how: str = ""
    sent: tuple[str, ...] = ()
    #: What each site's validation patients have spent. ``sites`` is about its training patients.
    validation: Mapping[str, SiteStatement] = field(default_factory=dict)
    origins: tuple[Origin, ...] = ()
    outside_teachers: bool = False

    def __post_init__(self) -> None:
        for name in ("sites", "validation"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))

    @property
    def groups(self) -> list[SiteStatement]:
        """Each patient is in exactly one of these."""
        return [*self.sites.values(), *self.validation.values()]

    @classmethod
    def without_privacy(cls, patients: Mapping[str, int]) -> Self:
        """Describe training without noise, whose epsilon is infinite."""
        return cls(
            {site: SiteStatement(n, False, math.inf, 1, "site", ()) for site, n in patients.items()}
        )

    @property
    def private(self) -> bool:
        return not self.insecure_noise and all(site.private for site in self.groups)

    @property
    def epsilon(self) -> float:
        return max(site.epsilon for site in self.groups)

    @property
    def delta(self) -> float:
        return max(site.delta for site in self.groups)

    @property
    def trust(self) -> Trust:
        return trust_in(self.groups)

    @property
    def collusion(self) -> dict[str, float] | None:
        """For secure sums: the colluders allowed for, and the epsilon that is left with more."""
        fewest = (n for site in self.groups for n in (_fewest(site.runs), site.fewest_colluders))
        allowed = [count for count in fewest if count is not None]
        if not allowed or math.isinf(self.epsilon):
            return None
        left = {k: max(getattr(s, k) or s.epsilon for s in self.groups) for k in _COLLUSION_KEYS}
        return {"colluders": min(allowed), **left}

    @property
    def provenance(self) -> Provenance:
        figures = {"epsilon": self.epsilon, "delta": self.delta} if self.private else {}
        includes = sorted({study for origin in self.origins for study in origin.studies or ()})
        return Provenance(
            private=self.private, study=self.study or "", includes=includes, **figures
        )

    def trust_limits(self) -> list[str]:
        """Say who, besides a patient's own site, had to be honest, and what was not checked."""
        limits = [_AGGREGATOR_LIMIT] if self.trust == "aggregator" else []
        if collusion := self.collusion:
            limits.append(_SECURE_SUM_LIMIT.format(*collusion.values()))
        if self.outside_teachers:
            limits.append(_OUTSIDE_LIMIT)
        return limits

    def all_limits(self) -> list[str]:
        covered = "train split", "scores"
        if self.validation:
            covered = "train and validation splits", "test scores"
        limits = [limit.format(*covered) for limit in _LIMITS]
        usual = [_NO_NOISE_LIMIT] if math.isinf(self.epsilon) else limits
        timing = [_TIMING_LIMIT] if self.one_machine is False else []
        backbone = [_BACKBONE_LIMIT.format(*self.backbone)] if self.backbone else []
        origins = [origin.limit() for origin in self.origins]
        aside = {run.run: run.limit() for site in self.groups for run in site.set_aside or ()}
        own = [*self.limits, *aside.values(), *self.trust_limits()]
        return [*own, *backbone, *origins, *usual, *timing]

    def sentence(self) -> str:
        if not self.private:
            return (
                "NOT PRIVATE: this release carries no privacy guarantee. Guard it as you would the "
                "patients' scans."
            )
        patients = " and ".join(
            f"{sum(site.patients for site in sites.values())} {kind}"
            for kind, sites in (("training", self.sites), ("validation", self.validation))
            if sites
        )
        sentence = (
            f"This release is differentially private with epsilon {self.epsilon:g} and delta "
            f"{self.delta:g} for each of the {patients} patients, covering all their "
            "scans: those two numbers limit how much anyone can learn from it that they could not "
            "have learned had that patient's record been empty."
        )
        if any(len(site.runs) != 1 for site in self.groups):
            sentence += " The figures are the total of all the runs that these patients were in."
            if self.run_budget:
                sentence += " This run alone cost epsilon {:g} and delta {:g}.".format(
                    *self.run_budget
                )
        if any(site.set_aside for site in self.groups):
            sentence += " Runs that were said never to have left the hospital are not counted."
        if self.taught is False:
            sentence += (
                " The patients taught the model nothing: what they gave did not stand out from the "
                "noise, so the model is no better than one made without them."
            )
        if not self.sites:
            sentence += " It does not cover the patients on whom the models were trained."
        return " ".join([sentence, *self.trust_limits()])

    def to_json(self) -> dict[str, Any]:
        content: dict[str, Any] = {"format": FORMAT, "private": self.private, "unit": "patient"}
        if math.isinf(self.epsilon):
            content |= {"epsilon": None, "delta": None}
        else:
            content |= {"epsilon": self.epsilon, "delta": self.delta, "trust": self.trust}
            content |= dict(zip(("run_epsilon", "run_delta"), self.run_budget or (), strict=False))
        rest = {
            "sites": {name: site.to_json() for name, site in self.sites.items()},
            "validation": {name: site.to_json() for name, site in self.validation.items()} or None,
            "secure_sum": self.collusion,
            "limits": self.all_limits(),
            "codec": self.codec and {"kind": self.codec[0], "sha256": self.codec[1]},
            "backbone": self.backbone and dict(zip(_BACKBONE_KEYS, self.backbone, strict=True)),
            "started_from": [_without_none(asdict(origin)) for origin in self.origins] or None,
            "outside_teachers": self.outside_teachers or None,
            "voted_on": self.voted_on,
            "study": self.study,
            "includes": self.provenance.includes or None,
            "taught": self.taught,
            "method": self.method,
            "control": self.control if self.method else None,
            "one_machine": self.one_machine,
            "missing_sites": self.missing_sites,
        }
        return content | _without_none(rest)


def trust_in(parts: Iterable[RunStatement | SiteStatement]) -> Trust:
    """Return the most that any of these trusted."""
    return max((part.trust for part in parts), key=_RANK, default="site")


def _fewest(runs: Iterable[RunStatement]) -> int | None:
    return min((run.colluders for run in runs if run.colluders is not None), default=None)


def _run_fields(content: Mapping[str, Any]) -> dict[str, Any]:
    settings = tuple((key, content[key]) for key in sorted({*content} - {*_RUN_KEYS, *_SITE_KEYS}))
    known = {key: value for key, value in content.items() if key in _RUN_KEYS}
    return known | {"settings": settings}


def _without_none(content: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out what is not set, and turn tuples into JSON's lists."""
    return {k: list(v) if isinstance(v, tuple) else v for k, v in content.items() if v is not None}
