"""All that a forecast is made from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from medpriv.coordinator.heads import affordable_components, head_spec
from medpriv.coordinator.settings import Recipe
from medpriv.features.backbone import Backbone
from medpriv.features.settings import BackboneSpec, FeatureSpec
from medpriv.models import cost
from medpriv.models.cost import Cost, ScanSizes
from medpriv.models.settings import NetworkSpec
from medpriv.planning.backbones import hollow_backbone
from medpriv.privacy.accounting import check_target
from medpriv.support.errors import MedprivError
from medpriv.volumes.scans import Task


@dataclass(frozen=True)
class SizedStudy:
    """A study's settings, and the numbers and sizes of its scans."""

    recipe: Recipe
    task: Task
    #: Each site's number of patients.
    sites: Mapping[str, int]
    train: ScanSizes
    public: ScanSizes
    #: The test and validation scans.
    scored: ScanSizes
    #: Set if it is loaded anyway.
    backbone: Backbone | None = None
    workers: int | None = None
    #: How many public scans have masks that are trained on.
    labelled: int = 0
    #: Whether the run makes the scans, and keeps them in its folder.
    generated: bool = False

    def require_possible(self) -> None:
        """Refuse what a run would refuse from these numbers alone."""
        recipe = self.recipe
        if recipe.method.is_private:
            check_target(recipe.epsilon, recipe.delta, self.patients)
        if self.reads_public_scans and not self.public.count:
            raise MedprivError("The study needs public scans. Give their number with --public.")

    @property
    def reads_public_scans(self) -> bool:
        recipe = self.recipe
        uses = recipe.method.labels_public_scans, recipe.painting, recipe.model.backbone
        return any((*uses, self.labelled))

    @property
    def patients(self) -> int:
        return sum(self.sites.values())

    @property
    def trained_at(self) -> Mapping[str, int]:
        return self.recipe.trained_at(self.sites)

    @property
    def models(self) -> int:
        """How many networks the released model averages."""
        return 1 if self.recipe.method.by_rounds else len(self.trained_at)

    @property
    def terms(self) -> dict[str, Any]:
        return self.recipe.terms("", self.task, self.recipe.parties(self.sites, lambda _: ""))

    @property
    def training_terms(self) -> dict[str, Any]:
        recipe = self.recipe
        share = recipe.choice_share(self.sites, has_public_masks=bool(self.labelled))
        own = {"network": self.network, "features": self.features, "choice_share": share}
        return own | {"training": recipe.model.training}

    @cached_property
    def hollow(self) -> Backbone:
        """Only its sizes are read, so it need not hold weights."""
        return self.backbone or hollow_backbone((self.recipe.model.backbone or BackboneSpec()).name)

    @cached_property
    def features(self) -> FeatureSpec | None:
        """What a head would read. The hashes are not known yet."""
        if not (settings := self.recipe.model.backbone):
            return None
        channels = len(settings.channels or self.task.channels)
        most = min(settings.components, channels * self.hollow.width)
        return FeatureSpec(
            backbone_sha256="",
            whitening_sha256="",
            channels=range(channels),
            slice_mm=settings.slice_mm,
            components=affordable_components(self.recipe, self.sites, len(self.task.classes), most),
        )

    @property
    def token_width(self) -> int:
        return self.hollow.width * len(self.features.channels) if self.features else 0

    @property
    def whitening_bytes(self) -> float:
        return 4 * self.token_width * (self.features.components + 1) if self.features else 0

    @property
    def network(self) -> NetworkSpec:
        """The network that is released."""
        own = self.features
        return head_spec(self.hollow, own.components) if own else self.recipe.model.network

    def describing(self, sizes: ScanSizes) -> Cost:
        if not self.features:
            return Cost()
        return cost.describing(
            self.hollow, self.features, sizes, self.task, torch.get_num_threads()
        )

    def labelling(self, sizes: ScanSizes) -> Cost:
        """Reading a scan, applying the model, and bringing its mask back to the scan's grid."""
        prepared, applied = cost.preparing(sizes, self.task), self.describing(sizes)
        if not self.features:
            shape, threads = sizes.working_shape(self.task), torch.get_num_threads()
            applied = cost.inference(self.network, shape, self.task, threads).times(self.models)
        # The raw scan is held meanwhile.
        return Cost(2 * prepared.seconds + applied.seconds, 1.5 * prepared.memory + applied.memory)

    def training_in_public(self, steps: int, batch_size: int) -> Cost:
        """Training on public scans, into which lesions may be painted."""
        spec = self.recipe.model.training.model_copy(
            update={"steps": steps, "batch_size": batch_size}
        )
        painted = steps * batch_size * math.prod(self.network.patch) * bool(self.recipe.painting)
        whole = cost.training(self.network, spec, self.task, torch.get_num_threads())
        return whole + Cost(3 * painted * cost.ACTIVATION)
