"""Every setting of a study. docs/config.md describes them."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    NonNegativeInt,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from medpriv.coordinator import settings as coordinator
from medpriv.features.settings import BackboneSpec
from medpriv.models.settings import Accelerator, AugmentSpec, Precision
from medpriv.privacy.records import Cap
from medpriv.privacy.statement import Trust
from medpriv.protocol.cover import About
from medpriv.rounds.method import Method, MethodConfig, find_method, methods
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
from medpriv.volumes.checks import Finding, Survey, survey_cases
from medpriv.volumes.dataset_json import read_dataset_json
from medpriv.volumes.identities import are_published
from medpriv.volumes.manifest import Manifest
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from medpriv.volumes.scans import LabelMap, Number, Spacing, Task
from medpriv.volumes.segments import plain_name

#: What stands for a structure in a mask file: its number, or its segment's name.
_Mark = Annotated[
    Number | Annotated[str, Field(strict=True, min_length=1)], Field(union_mode="left_to_right")
]
_Marks = _Mark | Annotated[tuple[_Mark, ...], Field(min_length=1)]


class DataConfig(Identities):
    """Where the scans are, and what they and their masks hold."""

    cases: Location | None = None
    phantoms: PhantomSpec | None = None
    #: Names for the labels 1, 2, 3, or each class's numbers and names in mask files.
    classes: Names | dict[str, _Marks] = ("lesion",)
    channels: Names = ()
    spacing: Spacing = (None, None, None)
    #: By default, only if they are phantoms or from a known public cohort.
    test_is_public: bool | None = None
    #: Instead of ``classes``: the numbers of regions that may overlap, or a dataset.json.
    regions: dict[str, _Marks] | None = None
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
        regions = read.get("regions") or read["classes"]
        return {"ignore": read["ignore"], **given, "regions": regions}

    @model_validator(mode="after")
    def _labels_are_distinct(self) -> Self:
        task = self.task(("any",))
        numbers = [number for group in task.label_map for number in group]
        if len(set(numbers)) < len(numbers):
            raise ValueError(
                "classes gives a number to two classes, or 0 to one that is not background. For "
                "classes that overlap, use data.regions"
            )
        names = [name for own in task.segment_names for name in set(map(plain_name, own))]
        if task.synonyms and not self.regions and len(set(names)) < len(names):
            raise ValueError("classes gives one name to two classes")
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
        marks = {name: own if isinstance(own, tuple) else (own,) for name, own in named.items()}
        marks = {"background": (), **marks}
        synonyms = [[mark for mark in own if isinstance(mark, str)] for own in marks.values()]
        groups = {name: [m for m in own if isinstance(m, int)] for name, own in marks.items()}
        background = tuple(dict.fromkeys([0, *groups.pop("background")]))
        taken = {self.ignore, *background}.union(*groups.values())
        free = (number for number in count(1) if number not in taken)
        regions: LabelMap = ()
        if not self.regions:
            labels: LabelMap = [own or [next(free)] for own in groups.values()]
        elif all(groups.values()):
            labels, regions = _split_regions(groups)
        elif any(groups.values()):
            raise ValueError("regions must give numbers for every region, or for none")
        else:
            parts, regions = _split_regions({name: marks[name] for name in groups})
            labels = [[next(free)] for _ in parts]
        common |= {"synonyms": synonyms if any(synonyms) else (), "regions": regions}
        return Task(classes=tuple(groups), labels=(background, *labels), **common)

    def manifest_path(self, folder: Path) -> Path:
        """Return ``cases``, or else write the phantoms below ``folder``."""
        if path := self.cases or (
            self.phantoms and write_phantoms(self.phantoms, folder / "phantoms")
        ):
            return path
        raise MedprivError("Name your manifest with --data.cases FILE.")

    def declared(self, manifest: Manifest) -> Manifest:
        """Give ``public_patients`` the split ``public``."""
        named = {identity(patient).casefold(): patient for patient in self.public_patients}
        known = {c.patient.casefold() for c in manifest.cases if c.split in ("train", "public")}
        if unknown := named.keys() - known:
            raise MedprivError(
                f"data.public_patients: {named[min(unknown)]} has no train row in {manifest.path}."
            )
        cases = (
            replace(case, split="public") if case.patient.casefold() in named else case
            for case in manifest.cases
        )
        return replace(manifest, cases=tuple(cases))

    def has_public_test(self, scored: Sequence[Finding]) -> bool:
        """Whether exact scores may be released, given the scans that would be scored."""
        if self.test_is_public is not None:
            return self.test_is_public
        return bool(scored) and (self.cases is None or are_published(scored))

    def survey(self, manifest: Manifest, progress: Progress) -> Survey:
        channels = len(self.channels or manifest.sequences)
        return survey_cases(manifest.cases, channels or None, self.task(("any",)), progress, self)


def _split_regions(regions: Mapping[str, Sequence[Any]]) -> tuple[list[list[Any]], LabelMap]:
    """Give one label to the marks that lie in the same regions. Return those, and each region's.

    The outermost labels come first.
    """
    numbers: dict[tuple[str, ...], list[Any]] = {}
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
    """A whole config file. ``config_class`` adds every method's own groups."""

    method: str = "pate"
    #: The folders of methods that are not built in.
    plugins: tuple[Location, ...] = ()
    output: Place = Path("runs/study")
    control: bool = False
    seed: NonNegativeInt | None = Field(None, lt=2**63)
    #: Each site's number of patients, for a coordinator who has no train rows.
    sites: dict[str, Patients] = Field(default_factory=dict)
    data: DataConfig
    privacy: PrivacyConfig = PrivacyConfig()
    styles: Count | None = Field(None, ge=2, le=1000)
    painting: coordinator.PaintingConfig | None = None
    model: coordinator.ModelConfig = Field(coordinator.ModelConfig(), validate_default=True)
    runtime: RuntimeConfig = RuntimeConfig()
    validation: coordinator.ValidationConfig = coordinator.ValidationConfig()
    study: About = About()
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
        return self.validation.sites or (self.sites if self.record.split == split else {})

    @property
    def record(self) -> Method:
        return find_method(self.method)

    @property
    def own(self) -> MethodConfig:
        groups = self.record.config
        return groups.model_construct(**{name: getattr(self, name) for name in groups.model_fields})

    def recipe(self) -> coordinator.Recipe:
        settings = vars(self) | vars(self.privacy) | vars(self.runtime)
        settings |= {"method": self.record, "own": self.own}
        return coordinator.Recipe(
            **{each.name: settings[each.name] for each in fields(coordinator.Recipe)}
        )

    @field_validator("model")
    @classmethod
    def _has_its_methods_defaults(cls, model: coordinator.ModelConfig, info: ValidationInfo) -> Any:
        if not (method := methods().get(info.data.get("method", ""))):
            return model
        if method.needs_backbone and not model.backbone:
            model = model.model_copy(update={"backbone": BackboneSpec()})
        for name, defaults in method.model_defaults.items():
            group = getattr(model, name)
            unset = {key: own for key, own in defaults.items() if key not in group.model_fields_set}
            model = model.model_copy(update={name: group.model_copy(update=unset)})
        return model

    @model_validator(mode="after")
    def _settings_fit_the_method(self) -> Self:
        method, trust = self.record, self.privacy.trust
        if reason := method.refused_trusts.get(trust):
            raise ValueError(f"method: {method.name} cannot have trust: {trust}, as {reason}")
        if (method.split == "validation") != bool(self.validation.models):
            raise ValueError("method: validation and validation.models go together")
        if self.control and not (method.is_private and method.split == "train"):
            raise ValueError(f"control applies to private training, not to method: {self.method}")
        if self.runtime.devices > 1 and method.by_rounds:
            raise ValueError(
                "runtime.devices shares one model's training on one machine. Under "
                f"{self.method}, no party has enough to share; teachers use runtime.workers"
            )
        has_own_results = trust == "site" if method.by_rounds else not self.own.is_pooled
        if self.styles and not (method.gives_styles and has_own_results):
            raise ValueError(
                "styles needs each site's own private result, for clustering raw votes is not "
                f"private. Method {method.name} gives none with these settings"
            )
        self.own.check(self)
        return self

    @model_validator(mode="after")
    def _training_choices_can_work(self) -> Self:
        model, training = self.model, self.model.training
        if model.network.kind == "head":
            raise ValueError("a head is not chosen as a network's kind: set model.backbone")
        if model.backbone and (
            model.weights or training.freeze or training.augment != AugmentSpec()
        ):
            raise ValueError(
                "a head reads tokens that are computed once, on this study's own whitening, so "
                "model.weights, freeze and augment cannot be used with model.backbone"
            )
        if model.pretraining != type(training)() and not self.data.public_masks_are_usable:
            raise ValueError("model.pretraining needs data.public_masks_are_usable: true")
        for group, own in {"training": training, "pretraining": model.pretraining}.items():
            if own is training or self.data.public_masks_are_usable:
                model.network.require_trainable(own.steps, own.batch_size, f"model.{group}")
        return self


def config_class() -> type[StudyConfig]:
    return _with_groups(*(method.config for method in methods().values()))


@cache
def _with_groups(*groups: type[MethodConfig]) -> type[StudyConfig]:
    own: dict[str, Any] = {n: (f.annotation, f) for g in groups for n, f in g.model_fields.items()}
    return create_model("StudyConfig", __base__=StudyConfig, **own)
