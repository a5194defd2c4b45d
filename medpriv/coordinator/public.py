"""All that a coordinator is told. None of it is about a protected patient."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from medpriv.coordinator.settings import ModelConfig, Recipe
from medpriv.coordinator.starting import StartingWeights, stated_beside
from medpriv.features.backbone import load_backbone
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.provenance import Inherited, Origin, Provenance, distinct, weight_marks
from medpriv.privacy.register import Register
from medpriv.protocol.links import Link
from medpriv.protocol.roster import Roster
from medpriv.rounds.plan import Parties, TrainingRequest
from medpriv.support.progress import Progress
from medpriv.support.spec import digest
from medpriv.volumes.formats import file_hash, read_volume
from medpriv.volumes.geometry import Grid
from medpriv.volumes.identities import telling_marks
from medpriv.volumes.preparing import prepare_image, prepare_mask
from medpriv.volumes.scans import Task, read_image, voxel_hash
from medpriv.volumes.store import ScanIdentity, StoredScan


@dataclass(frozen=True)
class PublicScan:
    """A public scan, prepared once."""

    images: tuple[Path, ...]
    grid: Grid
    #: Its mask is blank.
    scan: StoredScan
    identity: ScanIdentity


@dataclass(frozen=True)
class PublicStudy:
    """A study's public facts, the link to its sites, and the folders to work in."""

    id: str
    recipe: Recipe
    task: Task
    #: Each site's number of patients.
    sizes: Mapping[str, int]
    #: Each public scan's files, and where its label goes below a folder of labels.
    images: Sequence[tuple[Path, ...]]
    label_names: Sequence[Path]
    #: Masks that the method's own settings name.
    other_masks: Sequence[Path]
    link: Link
    #: Gives a method without rounds its site on this machine, by name.
    local_site: Callable[[str, TrainingRequest], Any]
    #: Keeps the noisy votes under ``trust: aggregator``.
    aggregator: LedgerBinding
    #: Knows the weights and labels that were made on this machine.
    register: Register
    is_resumed: bool
    #: Keeps the fitted codec and checkpoints.
    folder: Path
    #: Becomes the release.
    draft: Path
    scratch: Path
    progress: Progress
    #: Every party's public keys, if messages are signed.
    roster: Roster = field(default_factory=lambda: Roster({}))
    #: Each public scan's mask, if it has one and the config declares it usable.
    public_masks: Sequence[Path | None] = ()
    #: In a later vote, what the study started from.
    study_origins: tuple[Origin, ...] | None = None
    #: A run that an earlier release began goes on with that release's hash of its backbone.
    keeps_earlier_hash: bool = False

    def with_model(self, model: ModelConfig) -> "PublicStudy":
        """Return the study with other settings for its model. No scan is prepared again.

        It has a folder of its own, so that nothing stored for other settings is taken for its.
        """
        folder = self.folder / model.digest()[:16]
        changed = replace(self, recipe=replace(self.recipe, model=model), folder=folder)
        vars(changed).update(scans=self.scans, labelled=self.labelled)
        return changed

    @cached_property
    def backbone_sha256(self) -> str | None:
        """The hash of the backbone, if the study trains a head on one."""
        named, is_later_vote = self.recipe.model.backbone, self.study_origins is not None
        if not named or is_later_vote or self.recipe.method.split != "train":
            return None
        backbone = load_backbone(named.name)
        return backbone.earlier_sha256 if self.keeps_earlier_hash else backbone.sha256

    @cached_property
    def starts(self) -> dict[str, StartingWeights]:
        """The weights that the model and the teachers start from, where the config names any."""
        model = self.recipe.model.weights if self.recipe.method.split == "train" else None
        paths = ({"model": model} if model else {}) | self.recipe.own.starts
        return {of: StartingWeights.read(path, of, self.register) for of, path in paths.items()}

    @cached_property
    def labelled(self) -> list[StoredScan]:
        """The public scans whose own masks may be trained on, with those masks."""
        scans = []
        for at, path in enumerate(self.public_masks):
            if path:
                grid, scan = self.scans[at].grid, self.scans[at].scan
                mask = prepare_mask(self.task.read_mask(path, grid), grid, self.task)
                scans.append(StoredScan.create(self.scratch, scan.image(), mask, scan.spacing))
        return scans

    @cached_property
    def origins(self) -> tuple[Origin, ...]:
        if self.study_origins is not None:
            return self.study_origins
        origins = [origin for start in self.starts.values() for origin in start.origins]
        if self.labelled:
            pairs = zip(self.scans, self.public_masks, strict=True)
            hashes = [(public.identity.sha256, file_hash(mask)) for public, mask in pairs if mask]
            origins.append(
                Origin("model", f"{len(hashes)} public scans with masks", digest(hashes))
            )
        for name, (sha256, made_by) in self.borrowed.items():
            origins += [each.origin("model", name, sha256) for each in made_by]
        return tuple(origins)

    @cached_property
    def borrowed(self) -> dict[str, tuple[str, list[Provenance]]]:
        """The hash and the makers of what is given as public, although medpriv made it."""
        if self.study_origins is not None:  # They are named there, and may be gone by now.
            return {}
        marks, found = set[bytes](), []
        for path in (masks := [*filter(None, self.public_masks), *self.other_masks]):
            at = self.public_masks.index(path) if path in self.public_masks else None
            grid = read_volume(path)[1] if at is None else self.scans[at].grid
            marks |= telling_marks(self.task.read_mask_quietly(path, grid)[0], grid)
            found += stated_beside(
                up.parent for up in path.absolute().parents if up.name == "labels"
            )
        borrowed = {}
        if made_by := distinct([*found, *self.register.recognise(marks)]):
            borrowed["labels that medpriv made"] = digest(list(map(file_hash, masks))), made_by
        if (named := self.recipe.model.backbone) and self.backbone_sha256:
            backbone = load_backbone(named.name)
            marks = weight_marks(backbone.network.state_dict().values())
            if made_by := self.register.recognise(marks):
                borrowed["a backbone that medpriv trained"] = self.backbone_sha256, made_by
        return borrowed

    @property
    def inherited(self) -> Inherited | None:
        return Inherited.of(self.origins)

    @cached_property
    def parties(self) -> Parties | None:
        """Who takes part in the study's secure sums, if it has them."""
        own = self.recipe.parties(self.sizes, self.first_roster.digest)
        return Parties(**own) if own else None

    @cached_property
    def first_roster(self) -> Roster:
        """The keys that the request names. It stays the same request if a site replaces its own."""
        first = Roster.load(self.first_roster_path).keys if self.first_roster_path.exists() else {}
        return Roster({**self.roster.keys, **first})

    @property
    def first_roster_path(self) -> Path:
        return self.folder / f"{self.recipe.method.split}-roster.yaml"

    @property
    def rekeyed(self) -> list[str]:
        """The sites in a secure sum whose keys have changed since it began."""
        sites = self.parties.sites if self.parties else ()
        return [site for site in sites if self.roster.keys[site] != self.first_roster.keys[site]]

    @property
    def terms(self) -> dict[str, Any]:
        """The fields that every request has."""
        return self.recipe.terms(self.id, self.task, self.parties) | {"inherited": self.inherited}

    @property
    def who_adds_noise(self) -> str:
        if parties := self.parties:
            return f"each site adds 1/{parties.honest} of the noise's variance and masks its sum"
        return (
            "each site adds noise" if self.recipe.trust == "site" else "one aggregator adds noise"
        )

    @cached_property
    def scans(self) -> list[PublicScan]:
        return [self._prepare(images) for images in self.images]

    def _prepare(self, images: tuple[Path, ...]) -> PublicScan:
        values, grid = read_image(images)
        image = prepare_image(values, grid, self.task)
        blank = torch.zeros(image.shape[1:], dtype=torch.uint8)
        scan = StoredScan.create(self.scratch, image, blank, grid.spacing_at(image.shape[1:]))
        identity = ScanIdentity(sha256=voxel_hash(values, grid), shape=scan.shape)
        return PublicScan(images, grid, scan, identity)
