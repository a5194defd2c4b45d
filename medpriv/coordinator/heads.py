"""Making heads on a frozen backbone: the whitening, the painted prior, and students."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch.nn import functional

from medpriv.coordinator.maker import ModelMaker
from medpriv.coordinator.settings import Recipe
from medpriv.features.backbone import Backbone, load_backbone
from medpriv.features.directions import absent_classes, kept_share, towards_prior
from medpriv.features.settings import BackboneSpec, FeatureSpec
from medpriv.features.tokens import TOO_LITTLE_TISSUE, Features, Reader
from medpriv.models.model import WHITENING_FILE, HeadModel
from medpriv.models.network import build_network
from medpriv.models.networks.head import point
from medpriv.models.settings import NetworkSpec, TrainingSpec
from medpriv.rounds.halves import NoisySum
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically
from medpriv.volumes.preparing import BACKGROUND, one_hot
from medpriv.volumes.store import StoredScan

_FEWEST_COMPONENTS = 64
_NOISE_LENGTH = 0.6  # Of the noise on the mean vote, at the chosen number of components.
_USUALLY_TRUSTED = 0.75  # For a head whose method does not measure how much of it is noise.
PAINTED_SLICES, _PAINTED_SCANS = 80, 10
WHITENED_SLICES = 400  # More public slices than this would change the whitening very little.


def affordable_components(recipe: Recipe, sizes: Mapping[str, int], classes: int, most: int) -> int:
    """Each component adds noise, so take only as many as the noise allows."""
    noise = recipe.method.noises_heads and recipe.noise_on_mean(sizes)
    affordable = (_NOISE_LENGTH / noise) ** 2 / classes if noise else most
    return int(min(most, max(_FEWEST_COMPONENTS, 2 ** math.floor(math.log2(affordable)))))


def head_spec(backbone: Backbone, components: int) -> NetworkSpec:
    side = backbone.cells // 2 * 2
    return NetworkSpec(kind="head", patch=(side, side), channels=(components, components))


class HeadMaker(ModelMaker):
    """Makes models whose network is a linear head on a backbone's whitened tokens."""

    @cached_property
    def reader(self) -> Reader:
        settings, task = self._settings, self.study.task
        if not self.study.images:
            raise MedprivError("model.backbone needs rows with split 'public'; they need no masks.")
        if unknown := {*settings.channels} - {*task.channels}:
            raise MedprivError(
                f"model.backbone.channels names {min(unknown)}, which is no channel."
            )
        channels = [task.channels.index(name) for name in settings.channels or task.channels]
        backbone = load_backbone(settings.name).on(self.study.recipe.accelerator)
        # A run that an earlier release began knows the backbone by another hash, and saw the air.
        skips_air = backbone.can_skip_air and self.study.backbone_sha256 == backbone.sha256
        return Reader(backbone, channels, settings.slice_mm, skips_air=skips_air)

    @property
    def components(self) -> int:
        recipe, classes = self.study.recipe, len(self.study.task.classes)
        return affordable_components(recipe, self.study.sizes, classes, self._most_components)

    def require_enough_tissue(self, components: int) -> None:
        """Refuse public scans that cannot be whitened, without running the backbone."""
        reader, count = self.reader, 0
        for public in self.study.scans:
            image = public.scan.image()
            count += int(
                reader.frame(image, public.scan.spacing).tissue(image, reader.backbone.cells).sum()
            )
            if count > components:
                return
        raise MedprivError(TOO_LITTLE_TISSUE)

    @cached_property
    def features(self) -> Features:
        """A resumed run takes its stored whitening, since round-off would make it another one."""
        study, reader, path = self.study, self.reader, self.study.folder / WHITENING_FILE
        if study.is_resumed:
            with suppress(OSError, SafetensorError):  # The run's pins notice a different one.
                return Features(reader, load_file(path), study.backbone_sha256)
        scans, slices = [], 0
        for public in study.scans:
            if slices < WHITENED_SLICES:
                scans.append(public.scan)
                slices += len(reader.frame(public.scan.image(), public.scan.spacing).slices)
        whitening = reader.whitening(scans, self.components, study.progress)
        write_atomically(path, save(whitening))
        return Features(reader, whitening, study.backbone_sha256)

    @cached_property
    def prior(self) -> torch.Tensor | None:
        """Each class's direction according to the public masks, or else to painted lesions."""
        task = self.study.task
        if labelled := self.study.labelled:
            votes = [self.features.vote([scan.load()], task) for scan in labelled]
            return functional.normalize(torch.stack(votes).sum(0), dim=1)
        if not self.painter:
            return None
        classes, rng = len(task.classes), np.random.default_rng(self.seed)
        total = torch.zeros(classes, self.features.spec.components)
        scans = [public.scan for public in self.study.scans]
        scans = scans[: PAINTED_SLICES if scans[0].shape[2] == 1 else _PAINTED_SCANS]
        for done, scan in enumerate(scans, 1):
            image = scan.image()
            slices = self.reader.frame(image, scan.spacing).cut(image, BACKGROUND).transpose(0, 1)
            # The half of the slices that shows most of the head.
            fullest = slices.sum((1, 2, 3)).argsort(descending=True)[: len(slices) // 2 + 1]
            drawn = slices[rng.choice(fullest, PAINTED_SLICES // len(scans))]
            painted = self.painter({"image": drawn, "label": torch.zeros_like(drawn[:, :1])}, rng)
            masks = one_hot(painted["label"][:, 0], task)
            vote = self.features.contrast(painted["image"].transpose(0, 1), masks)
            total += functional.normalize(vote, dim=1)
            self.study.progress("Painted lesions", done, len(scans))
        return functional.normalize(total, dim=1)

    @property
    def network(self) -> NetworkSpec:
        return head_spec(self.reader.backbone, self.features.spec.components)

    @property
    def training(self) -> TrainingSpec:
        """Tokens have no brightness to vary, and a linear head does not see a flip."""
        return self.study.recipe.model.training.model_copy(update={"mirror": False, "jitter": 0})

    @property
    def feature_spec(self) -> FeatureSpec:
        return self.features.spec

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return self.features.whitening

    def pretraining_stage(self) -> list[str]:
        name, size = self.reader.backbone.name, self.components
        stage = f"Fit {size} components of {name} on the public scans"
        if self.study.labelled:
            return [f"{stage}, and a prior on their masks"]
        return [f"{stage}, and a prior on lesions painted into them" if self.painter else stage]

    def notes(self) -> list[str]:
        return []

    def pins(self) -> dict[str, str]:
        made_of = self.study.backbone_sha256, self.features.spec.digest(), self.components
        return {"the backbone or its whitening": " ".join(map(str, made_of))}

    @cached_property
    def starting_weights(self) -> dict[str, torch.Tensor]:
        head = build_network(self.network, self.study.task)
        if self.prior is not None:
            point(head, self.prior)
        return head.state_dict()

    def new_model(self, trusted: float = _USUALLY_TRUSTED) -> HeadModel:
        """``trusted`` is how much of the direction beyond the prior stood out from the noise.

        With a rougher direction or fewer components, lesions score lower, so the floor falls too.
        A prior from real masks is not rough, whatever the noise.
        """
        trusted = 1.0 if self.study.labelled else trusted
        outline, most = self.study.recipe.model.outline, self._most_components
        floor = outline.least_score * (0.6 + 0.4 * trusted * self.components / most)
        outline = outline.model_copy(update={"least_score": floor})
        (head := build_network(self.network, self.study.task)).load_state_dict(
            self.starting_weights
        )
        own = {"features": self.features.spec, "outline": outline}
        return HeadModel(self.model_spec().model_copy(update=own), head, self.features)

    @property
    def is_trained(self) -> bool:
        return False  # More labelled scans add to a prior, and do not replace it.

    def start(self) -> HeadModel | None:
        return None if self.prior is None else self.new_model()

    def pointed(self, directions: torch.Tensor, trusted: float = _USUALLY_TRUSTED) -> HeadModel:
        point((model := self.new_model(trusted)).network, directions)
        return model

    def taught_by(self, votes: NoisySum) -> tuple[HeadModel, bool]:
        """Return the head for the patients' mean vote, and whether that has moved it."""
        means, noise = votes.mean.view(len(self.study.task.classes), -1), votes.noise_on_mean
        drawn = self._drawn(absent_classes(means, noise))
        if (prior := self.prior) is None:  # Even a faint vote is then the best guess.
            return self.pointed(means * drawn), bool(kept_share(means, 0 * means, noise).any())
        if not (kept := kept_share(means, prior, noise)).any():
            return self.new_model(trusted=0), False
        return self.pointed(
            towards_prior(means, prior, noise) * drawn, float(kept[drawn].mean())
        ), True

    def train_student(self, scans: Sequence[StoredScan], stage: str, *inputs: str) -> HeadModel:
        """Each labelled scan votes, as a patient does in a probe.

        The prior has a vote for each public mask, or one if it is painted. A wrong label points
        anywhere, so its vote counts only as far as the others agree with it.
        """
        if not scans:
            return self.new_model()
        votes = torch.stack([self.features.vote([scan.load()], self.study.task) for scan in scans])
        self.study.progress(stage, len(scans), len(scans))
        if self.prior is None:
            return self.pointed(votes.sum(0))
        prior = self.prior * max(1, len(self.study.labelled))
        drawn = self._drawn(absent_classes(votes.sum(0), 0))
        others = votes.sum(0) - votes + prior
        agreement = functional.cosine_similarity(votes, others, 2).clamp(min=0)[..., None]
        return self.pointed(((2 * agreement**2 * votes).sum(0) + prior) * drawn)

    def _drawn(self, absent: torch.Tensor) -> torch.Tensor:
        """Return a column that is false for a class that neither votes nor public masks show."""
        if self.study.labelled and self.prior is not None:
            absent = absent & ~self.prior.any(1)
        return ~absent[:, None]

    @property
    def _most_components(self) -> int:
        return min(self._settings.components, self.reader.width)

    @property
    def _settings(self) -> BackboneSpec:
        assert self.study.recipe.model.backbone is not None
        return self.study.recipe.model.backbone
