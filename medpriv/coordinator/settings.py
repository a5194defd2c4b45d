"""The settings that a coordinator works from. Reading them needs no PyTorch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt

from medpriv.features.settings import BackboneSpec
from medpriv.models.settings import Accelerator, NetworkSpec, OutlineSpec, Precision, TrainingSpec
from medpriv.privacy.accounting import calibrate
from medpriv.privacy.events import Event
from medpriv.privacy.statement import Trust
from medpriv.protocol.cover import About
from medpriv.rounds.choosing import choice_share
from medpriv.rounds.method import Method
from medpriv.support.limits import MOST_MODELS, MOST_STEPS
from medpriv.support.spec import Location, Millimetres, Patients, Spec, within
from medpriv.volumes.scans import Task

#: The name of the one site that holds all patients in a pooled study.
POOLED_SITE = "pooled"
_Brightness = Annotated[float, within(1e6, -1e6)]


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
    #: After training by gradients from a start, let the patients say which of the two is better.
    keep_better: bool = True


class PaintingConfig(Spec):
    """Artificial lesions in public scans. Nothing here may be measured on private ones."""

    pretraining_steps: Annotated[NonNegativeInt, within(MOST_STEPS)] = 600
    contrast: dict[str, tuple[_Brightness, _Brightness]] = Field(default_factory=dict)
    radius_mm: tuple[Millimetres, Millimetres] = (8.0, 38.0)


class ValidationConfig(Spec):
    """Scoring models on patients who were not trained on."""

    #: Each site's number of validation patients, for a coordinator who has no such rows.
    sites: dict[str, Patients] = Field(default_factory=dict)
    #: The model folders to compare under ``method: validation``.
    models: tuple[Location, ...] = Field((), max_length=MOST_MODELS)


@dataclass(frozen=True)
class Recipe:
    """The part of a study's config that the coordinator may know. It names no private file."""

    method: Method
    #: The method's own groups.
    own: Any
    seed: int | None
    epsilon: float
    delta: float
    trust: Trust
    colluders: int
    study: About
    validation: ValidationConfig
    styles: int | None
    painting: PaintingConfig | None
    model: ModelConfig
    accelerator: Accelerator
    precision: Precision

    @property
    def is_pooled(self) -> bool:
        return bool(self.own.is_pooled)

    def trained_at(self, sizes: Mapping[str, int]) -> Mapping[str, int]:
        return {POOLED_SITE: sum(sizes.values())} if self.is_pooled else sizes

    def parties(
        self, sizes: Mapping[str, int], keys: Callable[[list[str]], str]
    ) -> dict[str, Any] | None:
        """Return who is in the secure sums. With too few sites, each adds all the noise."""
        if self.trust != "secure_sum":
            return None
        colluders = min(self.colluders, len(sites := sorted(sizes)) - 1)
        return {"sites": sites, "colluders": colluders, "keys_sha256": keys(sites)}

    def terms(self, study: str, task: Task, parties: object) -> dict[str, Any]:
        """Return the fields that every request has."""
        budget = {"epsilon": self.epsilon, "delta": self.delta, "trust": self.trust}
        return {"study": study, "task": task, "parties": parties, **budget}

    def noise_on_mean(self, sizes: Mapping[str, int]) -> float:
        """Return the noise on each number of a mean, if the whole budget bought one round."""
        (event,) = calibrate([Event(1.0, 1.0)], self.epsilon, self.delta)
        noises = 1.0 if self.is_pooled or self.trust == "aggregator" else len(sizes)
        noises /= max(1, len(sizes) - self.colluders) if self.trust == "secure_sum" else 1
        return event.noise_multiplier * math.sqrt(noises) / sum(sizes.values())

    def choice_share(self, sizes: Mapping[str, int], *, has_public_masks: bool) -> float:
        """Return the part of the budget that compares a trained model with its start, if any."""
        model, painting = self.model, self.painting
        is_painted = painting and (painting.pretraining_steps or model.backbone)
        if not (model.keep_better and (model.weights or is_painted or has_public_masks)):
            return 0.0
        return choice_share(self.noise_on_mean(sizes))
