"""All that a forecast is made from."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from medpriv.coordinator.heads import affordable_components, head_spec, probe_noise
from medpriv.coordinator.settings import Recipe
from medpriv.coordinator.vote import vote_plans
from medpriv.ensemble.voting import VotePlan
from medpriv.features.backbone import Backbone
from medpriv.models.cost import ScanSizes
from medpriv.models.settings import FeatureSpec, NetworkSpec
from medpriv.privacy.accounting import check_target
from medpriv.support.errors import MedprivError
from medpriv.volumes.scans import Task


@dataclass(frozen=True)
class Outline:
    """A study's settings, and the numbers and sizes of its scans."""

    recipe: Recipe
    task: Task
    #: Each site's number of patients.
    sites: Mapping[str, int]
    train: ScanSizes
    public: ScanSizes
    #: The test and validation scans.
    scored: ScanSizes
    #: Only its sizes are read, so it need not hold weights.
    backbone: Backbone | None = None
    workers: int | None = None
    #: How many public scans have masks that are trained on.
    labelled: int = 0
    #: Whether the run makes the scans, and keeps them in its folder.
    generated: bool = False

    def require_possible(self) -> None:
        """Refuse what a run would refuse from these numbers alone."""
        recipe = self.recipe
        if recipe.method != "nonprivate":
            check_target(recipe.epsilon, recipe.delta, self.patients)
        if self.reads_public_scans and not self.public.count:
            raise MedprivError("The study needs public scans. Give their number with --public.")

    @property
    def reads_public_scans(self) -> bool:
        recipe = self.recipe
        return any((recipe.method == "pate", recipe.painting, recipe.model.backbone, self.labelled))

    @property
    def patients(self) -> int:
        return sum(self.sites.values())

    @cached_property
    def votes(self) -> dict[str, VotePlan]:
        return vote_plans(self.recipe, self.sites, self.public.count)

    @property
    def voted_scans(self) -> int:
        return next(iter(self.votes.values())).event.count

    @cached_property
    def features(self) -> FeatureSpec | None:
        """What a head would read. The hashes are not known yet."""
        if not (settings := self.recipe.model.backbone):
            return None
        assert self.backbone is not None
        channels = len(settings.channels or self.task.channels)
        most = min(settings.components, channels * self.backbone.width)
        noise = probe_noise(self.recipe, self.sites)
        return FeatureSpec(
            backbone_sha256="",
            whitening_sha256="",
            channels=range(channels),
            slice_mm=settings.slice_mm,
            components=affordable_components(self.recipe, noise, len(self.task.classes), most),
        )

    @property
    def token_width(self) -> int:
        return (
            self.backbone.width * len(self.features.channels)
            if self.backbone and self.features
            else 0
        )

    @property
    def network(self) -> NetworkSpec:
        """The network that is released."""
        if not (self.backbone and self.features):
            return self.recipe.model.network
        return head_spec(self.backbone, self.features.components)
