"""Every setting of a study. docs/config.md describes them."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeInt, model_validator

from medpriv.coordinator import settings as coordinator
from medpriv.dpsgd.settings import DpsgdSpec
from medpriv.methods.pate.codecs.settings import CodecSpec, LowPassSettings
from medpriv.models.settings import NO_LOSS_SCALER, Accelerator, AugmentSpec, Precision
from medpriv.privacy.statement import Trust
from medpriv.privacy.tables import Cap
from medpriv.support.errors import MedprivError
from medpriv.support.identities import Identities
from medpriv.support.names import identity
from medpriv.support.progress import Progress
from medpriv.support.spec import (
    Count,
    Epsilon,
    Location,
    Names,
    Patients,
    Place,
    Positive,
    Processes,
    Spec,
)
from medpriv.volumes.checks import Survey, survey_cases
from medpriv.volumes.dataset_json import read_dataset_json
from medpriv.volumes.manifest import Manifest
from medpriv.volumes.phantoms import PhantomSpec
from medpriv.volumes.scans import LabelMap, Number, Numbers, Spacing, Task


class DataConfig(Identities):
    """Where the scans are, and what they and their masks hold."""

    cases: Location | None = None
    phantoms: PhantomSpec | None = None
    #: Names for the labels 1, 2, 3, or the numbers in mask files by name.
    classes: Names | dict[str, Number | Numbers] = ("lesion",)
    channels: Names = ()
    spacing: Spacing = (None, None, None)
    #: By default, only if they are phantoms or from a known public cohort.
    test_is_public: bool | None = None
    #: Instead of ``classes``: the numbers of regions that may overlap, or a dataset.json.
    regions: dict[str, Number | Numbers] | None = None
    #: The number in mask files for voxels that were not annotated.
    ignore: Number | None = Field(None, gt=0)
    public_masks_are_usable: bool = False
    #: Train patients who need no protection. Their rows count as public.
    public_patients: Names = ()

    @model_validator(mode="before")
    @classmethod
    def _read_regions(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(path := given.get("regions"), str | Path):
            return given
        read = read_dataset_json(Path(path).expanduser()).settings()
        return {
            "ignore": read["ignore"],
            **given,
            "regions": read.get("regions") or read["classes"],
        }

    @model_validator(mode="after")
    def _labels_are_distinct(self) -> Self:
        task = self.task(("any",))
        numbers = [number for group in task.label_map for number in group]
        if len(set(numbers)) < len(numbers):
            raise ValueError(
                "classes gives a number to two classes, or 0 to one that is not background. For "
                "classes that overlap, use data.regions"
            )
        if self.ignore in numbers:
            raise ValueError("ignore must be a number that no class or region has")
        if self.regions and self.classes != DataConfig.model_fields["classes"].default:
            raise ValueError("give either classes or regions, not both")
        return self

    def task(self, channels: tuple[str, ...]) -> Task:
        common: dict[str, Any] = {
            "channels": channels,
            "spacing": self.spacing,
            "ignore": self.ignore,
        }
        if not isinstance(named := self.regions or self.classes, dict):
            return Task(classes=named, **common)
        groups = {name: (n,) if isinstance(n, int) else n for name, n in named.items()}
        background = tuple(dict.fromkeys([0, *groups.pop("background", ())]))
        labels, regions = _split_regions(groups) if self.regions else (groups.values(), ())
        return Task(classes=tuple(groups), labels=(background, *labels), regions=regions, **common)

    def declared(self, manifest: Manifest) -> Manifest:
        """Give ``public_patients`` the split ``public``."""
        named = {identity(patient).casefold(): patient for patient in self.public_patients}
        if unknown := named.keys() - {case.patient.casefold() for case in manifest.split("train")}:
            raise MedprivError(
                f"data.public_patients: {named[min(unknown)]} has no train row in {manifest.path}."
            )
        cases = (
            replace(case, split="public") if case.patient.casefold() in named else case
            for case in manifest.cases
        )
        return replace(manifest, cases=tuple(cases))

    def survey(self, manifest: Manifest, progress: Progress) -> Survey:
        channels = len(self.channels or manifest.sequences)
        return survey_cases(manifest.cases, channels or None, self.task(("any",)), progress, self)


def _split_regions(regions: dict[str, Numbers]) -> tuple[LabelMap, LabelMap]:
    """Give one label to the numbers that lie in the same regions. Return those, and each region's.

    The outermost labels come first.
    """
    numbers: dict[tuple[str, ...], list[int]] = {}
    for number in sorted({number for own in regions.values() for number in own}):
        inside = tuple(name for name, own in regions.items() if number in own)
        numbers.setdefault(inside, []).append(number)
    order = sorted(numbers, key=len)
    members = [[at for at, names in enumerate(order, 1) if name in names] for name in regions]
    return [numbers[names] for names in order], members


class PrivacyConfig(Spec):
    """The budget, who adds the noise, and where spending is kept."""

    epsilon: Epsilon = 8.0
    delta: Positive = Field(1e-5, lt=1)
    trust: Trust = "site"
    ledgers: Location | None = None
    lifetime_epsilon: Positive | None = None
    lifetime_delta: Positive | None = None
    #: Under ``secure_sum``, how many sites may collude with the coordinator.
    colluders: NonNegativeInt = 1
    #: Declares that starting weights which are marked not private saw none of these patients.
    weights_are_public: bool = False

    def cap(self) -> Cap | None:
        return Cap.given(self.lifetime_epsilon, self.lifetime_delta)


class RuntimeConfig(Spec):
    """How this machine is used. It may change when a run resumes."""

    workers: Processes | None = None
    accelerator: Accelerator = "auto"
    precision: Precision = "32-true"
    #: How many devices share the training of a whole model, by DDP.
    devices: Count = Field(1, le=64)
    #: Where prepared scans are kept while the study runs. By default, in its own folder.
    scratch: Location | None = None


class StudyConfig(Spec):
    """A whole config file."""

    method: coordinator.MethodName = "pate"
    output: Place = Path("runs/study")
    control: bool = False
    seed: NonNegativeInt | None = Field(None, lt=2**63)
    #: Each site's number of patients, for a coordinator who has no train rows.
    sites: dict[str, Patients] = Field(default_factory=dict)
    data: DataConfig
    privacy: PrivacyConfig = PrivacyConfig()
    teachers: coordinator.TeacherConfig = coordinator.TeacherConfig()
    codec: CodecSpec = LowPassSettings(kind="lowpass")
    votes: coordinator.VotesConfig = coordinator.VotesConfig()
    styles: Count | None = Field(None, ge=2, le=1000)
    painting: coordinator.PaintingConfig | None = None
    dpsgd: DpsgdSpec = DpsgdSpec()
    federated: coordinator.FederatedConfig = coordinator.FederatedConfig()
    model: coordinator.ModelConfig = coordinator.ModelConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    validation: coordinator.ValidationConfig = coordinator.ValidationConfig()
    study: coordinator.About = coordinator.About()
    #: A coordinator's own copy of every party's public keys, and the file with its secret ones.
    roster: Location | None = None
    keys: Location = Field(Path("coordinator.keys"), validate_default=True)

    @property
    def site_names(self) -> list[str]:
        return sorted({*self.sites, *self.validation.sites})

    def sizes(self, split: str) -> dict[str, int]:
        """Return the numbers of patients that a coordinator is told of."""
        if split == "train":
            return self.sites
        return self.validation.sites or (self.sites if self.method == "validation" else {})

    def recipe(self) -> coordinator.Recipe:
        settings = vars(self) | vars(self.privacy) | vars(self.runtime)
        return coordinator.Recipe(
            **{name: settings[name] for name in coordinator.Recipe.model_fields}
        )

    @model_validator(mode="after")
    def _settings_fit_the_method(self) -> Self:
        if self.method == "federated" and self.privacy.trust == "aggregator":
            raise ValueError(
                "method: federated sends no raw sums: use trust: site, or secure_sum, which with "
                "colluders: 0 has an aggregator's noise"
            )
        if self.method in ("dpsgd", "nonprivate") and self.privacy.trust == "secure_sum":
            raise ValueError("trust: secure_sum applies to probe, pate, federated and validation")
        if (self.method == "validation") != bool(self.validation.models):
            raise ValueError("method: validation and validation.models go together")
        if self.method == "probe" and not self.model.backbone:
            raise ValueError("method: probe needs a model.backbone, such as facebook/dinov2-small")
        if "head" in (self.model.network.kind, self.teachers.network.kind):
            raise ValueError("a head is not chosen as a network's kind: set model.backbone")
        if self.control and self.method in ("nonprivate", "validation"):
            raise ValueError(f"control applies to private training, not to method: {self.method}")
        return self

    @model_validator(mode="after")
    def _training_choices_can_work(self) -> Self:
        model, teachers, training = self.model, self.teachers, self.model.training
        if self.runtime.precision == "16-mixed" and self.method in ("dpsgd", "federated"):
            raise ValueError(f"runtime.{NO_LOSS_SCALER}")
        if self.runtime.devices > 1 and self.method not in ("dpsgd", "nonprivate"):
            raise ValueError(
                "runtime.devices shares one model's training, under dpsgd or nonprivate. Under "
                f"{self.method}, no party has enough to share; teachers use runtime.workers"
            )
        if model.backbone and (
            model.weights or training.freeze or training.augment != AugmentSpec()
        ):
            raise ValueError(
                "a head reads tokens that are computed once, on this study's own whitening, so "
                "model.weights, freeze and augment cannot be used with model.backbone"
            )
        if teachers.outside and (self.method != "pate" or teachers.weights):
            raise ValueError("teachers.outside needs method: pate, and no teachers.weights")
        if model.pretraining != type(training)() and not self.data.public_masks_are_usable:
            raise ValueError("model.pretraining needs data.public_masks_are_usable: true")
        return self

    @model_validator(mode="after")
    def _work_is_within_limits(self) -> Self:
        trainings = [("model.training", self.model.network, self.model.training)]
        if self.data.public_masks_are_usable:
            trainings.append(("model.pretraining", self.model.network, self.model.pretraining))
        if self.method == "pate":
            trainings.append(("teachers.training", self.teachers.network, self.teachers.training))
        for group, network, training in trainings:
            network.require_trainable(training.steps, training.batch_size, group)
        return self

    @model_validator(mode="after")
    def _styles_rest_on_private_values(self) -> Self:
        by_votes = self.method in ("pate", "probe") and self.privacy.trust == "site"
        by_models = self.method == "dpsgd" and self.dpsgd.per_site
        if self.styles and not (by_votes or by_models):
            raise ValueError(
                "styles needs each site's own private result, for clustering raw votes is not "
                "private: use method pate or probe with privacy.trust site, or dpsgd with "
                "dpsgd.per_site"
            )
        return self
