"""A release's guarantee and its limits, in privacy.json and in words."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from types import MappingProxyType
from typing import Any, Self

from medpriv.privacy.provenance import Origin, Provenance
from medpriv.privacy.site_statement import (
    COLLUSION_KEYS,
    SiteStatement,
    Trust,
    colluders_in,
    trust_in,
    without_none,
)

FORMAT = 1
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


@dataclass(frozen=True)
class Span:
    """Neighbouring rounds of one stage, in which the same sites sent their sums."""

    stage: str
    first: int
    last: int
    sites: tuple[str, ...]
    #: If not, the rounds were paid for, but nothing was learned from them.
    opened: bool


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
    #: In a plan of several rounds: who took part in which, and when each lost site was lost.
    participation: tuple[Span, ...] = ()
    lost_sites: Mapping[str, int] = field(default_factory=dict)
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
    #: Each stage's share of this run's budget, and which of the models was chosen.
    stages: Mapping[str, float] | None = None
    chosen: str | None = None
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
        """A start may have cost others, such as its validation patients, more than these."""
        return max([site.epsilon for site in self.groups] + [o.epsilon or 0 for o in self.origins])

    @property
    def delta(self) -> float:
        return max([site.delta for site in self.groups] + [o.delta or 0 for o in self.origins])

    @property
    def trust(self) -> Trust:
        return trust_in(self.groups)

    @property
    def collusion(self) -> dict[str, float] | None:
        """For secure sums: the colluders allowed for, and the epsilon that is left with more."""
        fewest = (
            n for site in self.groups for n in (colluders_in(site.runs), site.fewest_colluders)
        )
        allowed = [count for count in fewest if count is not None]
        if not allowed or math.isinf(self.epsilon):
            return None
        left = {
            key: max(self.epsilon, *(getattr(site, key) or 0 for site in self.groups))
            for key in COLLUSION_KEYS
        }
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
            "started_from": [without_none(asdict(origin)) for origin in self.origins] or None,
            "outside_teachers": self.outside_teachers or None,
            "voted_on": self.voted_on,
            "study": self.study,
            "includes": self.provenance.includes or None,
            "taught": self.taught,
            "stages": self.stages,
            "chosen": self.chosen,
            "method": self.method,
            "control": self.control if self.method else None,
            "one_machine": self.one_machine,
            "missing_sites": self.missing_sites,
            "lost_sites": dict(self.lost_sites) or None,
            "participation": [without_none(asdict(span)) for span in self.participation] or None,
        }
        return content | without_none(rest)
