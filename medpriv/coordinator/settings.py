"""The settings that a coordinator works from. Reading them needs no PyTorch."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from medpriv.dpsgd.settings import DpsgdSpec, RoundSettings
from medpriv.methods.pate.codecs.settings import CodecSpec
from medpriv.models.settings import (
    Accelerator,
    BackboneSpec,
    NetworkSpec,
    OutlineSpec,
    Precision,
    TrainingSpec,
)
from medpriv.privacy.statement import Trust
from medpriv.protocol.settings import MOST_CANDIDATES, TeacherSpec
from medpriv.support.limits import MOST_STEPS
from medpriv.support.spec import Location, Millimetres, Patients, Scale, Spec, within

#: The name of the one site that holds all patients in a pooled study.
POOLED_SITE = "pooled"
MethodName = Literal["pate", "dpsgd", "federated", "nonprivate", "probe", "validation"]
_Brightness = Annotated[float, within(1e6, -1e6)]


class StepSettings(Spec):
    """What the coordinator does with the sites' mean update."""

    #: ``adam`` warms up and decays. ``sgd`` takes steps of one size.
    optimiser: Literal["adam", "sgd"] = "adam"
    l1: Annotated[NonNegativeFloat, within(1e12)] = 0.0
    #: Project each weight onto this public range, which undoes very large early noise.
    max_weight: Scale | None = None


class ModelConfig(Spec):
    """The network that is released."""

    network: NetworkSpec = NetworkSpec()
    training: TrainingSpec = TrainingSpec()
    largest_component: bool = False
    #: Move outlines onto the scan's edges when labelling. By default, only with a backbone.
    snap: bool | None = None
    backbone: BackboneSpec | None = None
    outline: OutlineSpec = OutlineSpec()
    weights: Location | None = None
    #: On the public rows' masks, if ``data.public_masks_are_usable``.
    pretraining: TrainingSpec = TrainingSpec()


class TeacherConfig(TeacherSpec):
    """The teachers' settings, with the paths that no request may carry."""

    weights: Location | None = None
    #: The sites trained their teachers themselves. On one machine, this names their votes' folder.
    outside: bool | Location = False

    @property
    def spec(self) -> TeacherSpec:
        return TeacherSpec(**{name: getattr(self, name) for name in TeacherSpec.model_fields})


class VotesConfig(Spec):
    """Which public scans get a vote, and how its labels are drawn."""

    #: ``None`` votes on as many public scans as the noise allows.
    scans: Patients | None = None
    snap: bool = True


class PaintingConfig(Spec):
    """Artificial lesions in public scans. Nothing here may be measured on private ones."""

    pretraining_steps: Annotated[NonNegativeInt, within(MOST_STEPS)] = 600
    contrast: dict[str, tuple[_Brightness, _Brightness]] = Field(default_factory=dict)
    radius_mm: tuple[Millimetres, Millimetres] = (8.0, 38.0)


class About(Spec):
    """What the report calls a study. It is released as it is written."""

    name: str = ""
    purpose: str = ""


class ValidationConfig(Spec):
    """Scoring models on patients who were not trained on."""

    #: Each site's number of validation patients, for a coordinator who has no such rows.
    sites: dict[str, Patients] = Field(default_factory=dict)
    #: The model folders to compare under ``method: validation``.
    models: tuple[Location, ...] = Field((), max_length=MOST_CANDIDATES)


class FederatedConfig(RoundSettings, StepSettings):
    """The sites' part of a round, and the coordinator's."""


class Recipe(Spec):
    """The part of a study's config that the coordinator may know. It names no private file."""

    method: MethodName
    seed: int | None
    epsilon: float
    delta: float
    trust: Trust
    colluders: int
    study: About
    validation: ValidationConfig
    teachers: TeacherConfig
    codec: CodecSpec
    votes: VotesConfig
    styles: int | None
    painting: PaintingConfig | None
    dpsgd: DpsgdSpec
    federated: FederatedConfig
    model: ModelConfig
    accelerator: Accelerator
    precision: Precision

    @property
    def is_pooled(self) -> bool:
        return self.method == "nonprivate" or (self.method == "dpsgd" and not self.dpsgd.per_site)
