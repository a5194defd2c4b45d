"""All that a coordinator is told. None of it is about a protected patient."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from medpriv.coordinator.links import Link
from medpriv.coordinator.settings import Recipe
from medpriv.coordinator.starting import StartingWeights, stated_beside
from medpriv.ensemble.voting import VotePlan, noise_on_mean
from medpriv.features.backbone import load_backbone
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.provenance import Inherited, Origin, Provenance, distinct, weight_marks
from medpriv.privacy.register import Register
from medpriv.protocol.messages import Parties
from medpriv.protocol.pate import PublicScan
from medpriv.protocol.roster import Roster
from medpriv.support.progress import Progress
from medpriv.support.spec import digest
from medpriv.volumes.formats import file_hash, read_volume
from medpriv.volumes.geometry import Grid
from medpriv.volumes.identities import telling_marks
from medpriv.volumes.preparing import prepare_image, prepare_mask
from medpriv.volumes.scans import Task, read_image, voxel_hash
from medpriv.volumes.store import StoredScan


@dataclass(frozen=True)
class Public:
    """A public scan, prepared once."""

    images: tuple[Path, ...]
    grid: Grid
    #: Its mask is blank.
    scan: StoredScan
    identity: PublicScan


@dataclass(frozen=True)
class Brief:
    """A study's public facts, the link to its sites, and the folders to work in."""

    study: str
    recipe: Recipe
    task: Task
    #: Each site's number of patients.
    sizes: Mapping[str, int]
    #: Each public scan's files, and where its label goes below a folder of labels.
    images: Sequence[tuple[Path, ...]]
    label_names: Sequence[Path]
    codec_masks: Sequence[Path]
    link: Link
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
    roster: Roster | None = None
    #: Each public scan's mask, if it has one and the config declares it usable.
    public_masks: Sequence[Path | None] = ()
    #: In a later vote, what the study started from.
    study_origins: tuple[Origin, ...] | None = None

    @cached_property
    def starts(self) -> dict[str, StartingWeights]:
        """The weights that the model and the teachers start from, where the config names any."""
        model, teachers, starts = self.recipe.model.weights, self.recipe.teachers.weights, {}
        if model and self.recipe.method != "validation":
            starts["model"] = StartingWeights.read(model, "model", self.register)
        if teachers and self.recipe.method == "pate":
            starts["teachers"] = StartingWeights.read(teachers, "teachers", self.register)
        return starts

    @cached_property
    def labelled(self) -> list[StoredScan]:
        """The public scans whose own masks may be trained on, with those masks."""
        scans = []
        for at, path in enumerate(self.public_masks):
            if path:
                grid, scan = self.public[at].grid, self.public[at].scan
                mask = prepare_mask(self.task.read_mask(path, grid), grid, self.task)
                scans.append(StoredScan.create(self.scratch, scan.image(), mask, scan.spacing))
        return scans

    @cached_property
    def origins(self) -> tuple[Origin, ...]:
        if self.study_origins is not None:
            return self.study_origins
        origins = [origin for start in self.starts.values() for origin in start.origins]
        if self.labelled:
            pairs = zip(self.public, self.public_masks, strict=True)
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
        marks, found = set[bytes](), []
        for path in (masks := [*filter(None, self.public_masks), *self.codec_masks]):
            at = self.public_masks.index(path) if path in self.public_masks else None
            grid = read_volume(path)[1] if at is None else self.public[at].grid
            marks |= telling_marks(self.task.read_mask_quietly(path, grid)[0], grid)
            found += stated_beside(
                up.parent for up in path.absolute().parents if up.name == "labels"
            )
        borrowed = {}
        if made_by := distinct([*found, *self.register.recognise(marks)]):
            borrowed["labels that medpriv made"] = digest(list(map(file_hash, masks))), made_by
        if (named := self.recipe.model.backbone) and self.recipe.method != "validation":
            backbone = load_backbone(named.name)
            marks = weight_marks(backbone.network.state_dict().values())
            if made_by := self.register.recognise(marks):
                borrowed["a backbone that medpriv trained"] = backbone.sha256, made_by
        return borrowed

    @property
    def inherited(self) -> Inherited | None:
        return Inherited.of(self.origins)

    @cached_property
    def parties(self) -> Parties | None:
        """Who takes part in the study's secure sums, if it has them."""
        if self.recipe.trust != "secure_sum":
            return None
        assert self.roster is not None
        sites = sorted(self.sizes)
        colluders = min(self.recipe.colluders, len(sites) - 1)  # Then each adds all the noise.
        return Parties(sites=sites, colluders=colluders, keys_sha256=self.roster.digest(sites))

    def noise_on_mean(self, plans: list[VotePlan]) -> float:
        return noise_on_mean(plans, self.recipe.trust, self.recipe.colluders)

    @property
    def who_adds_noise(self) -> str:
        if parties := self.parties:
            return f"each site adds 1/{parties.honest} of the noise's variance and masks its sum"
        return (
            "each site adds noise" if self.recipe.trust == "site" else "one aggregator adds noise"
        )

    @cached_property
    def public(self) -> list[Public]:
        return [self._prepare(images) for images in self.images]

    def _prepare(self, images: tuple[Path, ...]) -> Public:
        values, grid = read_image(images)
        image = prepare_image(values, grid, self.task)
        blank = torch.zeros(image.shape[1:], dtype=torch.uint8)
        scan = StoredScan.create(self.scratch, image, blank, grid.spacing_at(image.shape[1:]))
        identity = PublicScan(sha256=voxel_hash(values, grid), shape=scan.shape)
        return Public(images, grid, scan, identity)
