"""Training the released network on public scans: its starting point, and students."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from medpriv.coordinator.public import PublicStudy
from medpriv.features.settings import FeatureSpec
from medpriv.models.model import Model, ModelSpec
from medpriv.models.network import build_network, freeze
from medpriv.models.painting import Painter
from medpriv.models.settings import NetworkSpec, TrainingSpec
from medpriv.support.errors import MedprivError
from medpriv.support.spec import Spec, digest
from medpriv.volumes.store import StoredScan


@dataclass(frozen=True)
class ModelMaker:
    """Makes a study's models from what is public or already noised."""

    study: PublicStudy

    @property
    def seed(self) -> int:
        """Seeds what is public. It survives a resume, and never reaches noise or teachers."""
        seed = self.study.recipe.seed
        return int(self.study.id[:15], 16) if seed is None else seed

    @property
    def network(self) -> NetworkSpec:
        return self.study.recipe.model.network

    @property
    def training(self) -> TrainingSpec:
        return self.study.recipe.model.training

    @property
    def feature_spec(self) -> FeatureSpec | None:
        return None

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """What a site needs beside a request, to compute the network's input."""
        return {}

    @cached_property
    def painter(self) -> Painter | None:
        if (painting := self.study.recipe.painting) is None:
            return None
        if not self.study.scans:
            raise MedprivError("painting needs rows with split 'public'. Add some, or unset it.")
        if unknown := painting.contrast.keys() - set(self.study.task.channels):
            raise MedprivError(f"painting.contrast names {min(unknown)}, which is not a channel.")
        spacing = np.median([public.scan.spacing for public in self.study.scans], axis=0).tolist()
        model = self.study.recipe.model
        spacing = spacing[: 2 if model.backbone else len(model.network.patch)]
        return Painter.for_task(self.study.task, painting.contrast, painting.radius_mm, spacing)

    def pretraining_stage(self) -> list[str]:
        study, stages = self.study, []
        if start := study.starts.get("model"):
            stages.append(f"Start from the weights of {start.origin.name}")
        if self.painter and (painting := study.recipe.painting) and painting.pretraining_steps:
            steps = painting.pretraining_steps
            stages.append(f"Pretrain for {steps} steps on lesions painted into public scans")
        if count := len(study.labelled):
            steps = study.recipe.model.pretraining.steps
            stages.append(f"Pretrain for {steps} steps on {count} public scans with their masks")
        return stages

    def notes(self) -> list[str]:
        """Refuse weights or frozen layers that do not fit the network, or remark on them."""
        model = self.study.recipe.model
        network, notes = self.started("model", model.network)
        for training in (model.pretraining, model.training):
            freeze(network, training.freeze)
        return notes

    def started(self, of: str, spec: NetworkSpec) -> tuple[torch.nn.Module, list[str]]:
        """Return the model's or the teachers' network with the config's weights, and any notes."""
        # A later vote has another seed, and must find the same teachers.
        network = build_network(spec, self.study.task, self.seed if of == "model" else 0)
        start = self.study.starts.get(of)
        return network, start.load_into(network, spec, self.study.task) if start else []

    @cached_property
    def starting_weights(self) -> dict[str, torch.Tensor]:
        """The starting point of the released network. No protected patient is read for it."""
        study, model = self.study, self.study.recipe.model
        network, _ = self.started("model", model.network)
        if (painting := study.recipe.painting) and (steps := painting.pretraining_steps):
            own = {"steps": steps, "batch_size": 12, "learning_rate": 0.01, "jitter": 0.1}
            frozen = {"freeze": model.training.freeze if model.weights else ()}
            scans = [public.scan for public in study.scans]
            train = self._trainer("Pretraining", self.checkpoint("pretraining"))
            train(
                network, scans, model.training.model_copy(update=own | frozen), augment=self.painter
            )
        if study.labelled:
            train = self._trainer("Pretraining on public masks", self.checkpoint("public masks"))
            train(network, study.labelled, model.pretraining)
        return network.state_dict()

    def model_spec(self) -> ModelSpec:
        model = self.study.recipe.model
        snap = bool(model.backbone) if model.snap is None else model.snap
        single = model.largest_component
        return ModelSpec(
            task=self.study.task, network=self.network, largest_component=single, snap=snap
        )

    def new_model(self) -> Model:
        network = build_network(self.network, self.study.task)
        network.load_state_dict(self.starting_weights)
        return Model(self.model_spec(), network)

    @property
    def is_trained(self) -> bool:
        """Whether the starting point has seen real masks, and not just painted lesions."""
        return bool("model" in self.study.starts or self.study.labelled)

    def start(self) -> Model | None:
        """Return the model that needs no patient, unless its weights are only random."""
        painting = self.study.recipe.painting
        is_painted = painting and painting.pretraining_steps
        return self.new_model() if self.is_trained or is_painted else None

    def training_terms(self) -> dict[str, Any]:
        """Return the fields of a request to train this network by gradients."""
        own = {"network": self.network, "training": self.training, "features": self.feature_spec}
        return own | {"choice_share": self._choice_share}

    def choice_stage(self) -> list[str]:
        stage = "Let the patients choose the trained model or its start, for {:.0%} of the budget"
        return [stage.format(self._choice_share)] if self._choice_share else []

    @property
    def _choice_share(self) -> float:
        study = self.study
        return study.recipe.choice_share(study.sizes, has_public_masks=bool(study.labelled))

    def train_student(self, scans: Sequence[StoredScan], stage: str, *inputs: str) -> Model:
        """Train the released network on labelled public scans, which ``inputs`` identify."""
        model, training = self.new_model(), self.study.recipe.model.training
        if not scans:
            return model
        painter = self.painter.taught_by(scans) if self.painter else None
        scans, patch = [*scans, *self.study.labelled], self.network.patch
        self.teach(model.network, scans, training, patch, stage, *inputs, painter=painter)
        return model

    def teach(
        self,
        student: torch.nn.Module,
        scans: Sequence[StoredScan],
        training: TrainingSpec,
        patch: tuple[int, ...],
        stage: str,
        *inputs: str,
        painter: Painter | None = None,
    ) -> None:
        """Train any student on a few labelled public scans, under strong variations."""
        train = self._trainer(stage, self.checkpoint(*inputs), is_student=True)
        train(student, scans, training, patch=patch, painter=painter)

    def checkpoint(self, *inputs: str) -> Path:
        """Name a checkpoint by all that went into it, so that no other training resumes it."""
        run = [self.study.id, self.study.recipe.method.name, self.digest(), *inputs]
        return self.study.folder / "checkpoints" / f"{digest(run)[:16]}.ckpt"

    def pins(self) -> dict[str, str]:
        """Return digests of what a resumed run must keep under every method."""
        return {}

    def training_pin(self) -> dict[str, str]:
        return {"model, painting or seed": self.digest()}

    def digest(self) -> str:
        """Identify the released network's starting point and training."""
        recipe = self.study.recipe
        parts: list[Spec] = [recipe.model.network, recipe.model.training]
        if recipe.painting:
            parts += [recipe.painting, *(public.identity for public in self.study.scans)]
        if features := self.feature_spec:
            parts.append(features)
        if self.study.labelled:
            parts.append(recipe.model.pretraining)
        origins = [origin.sha256 for origin in self.study.origins if origin.of == "model"]
        return digest([recipe.seed, *(part.digest() for part in parts), *origins])

    def _trainer(
        self, stage: str, checkpoint: Path, *, is_student: bool = False
    ) -> Callable[..., None]:
        from medpriv.models import training  # Lightning is slow to import, and often not needed.

        return partial(
            training.train_student if is_student else training.train_network,
            patch=self.study.recipe.model.network.patch,
            task=self.study.task,
            seed=self.seed,
            accelerator=self.study.recipe.accelerator,
            precision=self.study.recipe.precision,
            checkpoint=checkpoint,
            on_step=partial(self.study.progress, stage),
        )
