"""What every method's stages share: the config, the checked cohort and the run's folder."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from medpriv._progress import Progress
from medpriv._spec import digest
from medpriv.segmentation.model import Model, ModelSpec
from medpriv.segmentation.network import build_network
from medpriv.segmentation.training import train_network
from medpriv.study.config import StudyConfig
from medpriv.study.ledgers import Ledgers
from medpriv.study.run_folder import RunFolder
from medpriv.volumes.manifest import Case, Manifest
from medpriv.volumes.scans import Task
from medpriv.volumes.store import StoredScan, store_case


@dataclass(frozen=True)
class Context:
    config: StudyConfig
    manifest: Manifest
    task: Task
    folder: RunFolder
    #: Emptied when the command ends. A dry run's lies outside the run's folder.
    scratch: Path
    progress: Progress

    @cached_property
    def seed(self) -> int:
        """Seeds what is public. It never reaches noise, sampling or teachers."""
        return secrets.randbits(63) if self.config.seed is None else self.config.seed

    def store(self, cases: Sequence[Case]) -> list[StoredScan]:
        return [store_case(case, self.task, self.scratch) for case in cases]

    def pins(self) -> dict[str, str]:
        """Return digests of what must not change between a run's start and its resumption."""
        people = sorted((c.site, c.patient, c.fingerprint()) for c in self.manifest.split("train"))
        return {
            "method": self.config.method,
            "control": str(self.config.control),
            "privacy": self.config.privacy.digest(),
            "classes, channels or spacing": self.task.digest(),
            "the patient list or their files": digest(people),
        }

    @cached_property
    def ledgers(self) -> Ledgers:
        return Ledgers(self.config, self.folder)

    def new_model(self) -> Model:
        settings = self.config.model
        spec = ModelSpec(
            task=self.task, network=settings.network, largest_component=settings.largest_component
        )
        return Model(spec, build_network(settings.network, self.task, self.seed))

    def train_model(self, scans: Sequence[StoredScan], stage: str, checkpoint: Path) -> Model:
        """Train the released network on ``scans``, without noise."""
        model, settings = self.new_model(), self.config.model
        train_network(
            model.network,
            scans,
            settings.training,
            patch=settings.network.patch,
            classes=len(self.task.classes),
            seed=self.seed,
            accelerator=self.config.runtime.accelerator,
            checkpoint=checkpoint,
            on_step=partial(self.progress, stage),
        )
        return model

    def checkpoint(self, *inputs: str) -> Path:
        """Name a checkpoint by all that went into it, so that no other training resumes it."""
        recipe = [self.config.model.network.digest(), self.config.model.training.digest()]
        run = [self.folder.study, self.config.method, self.config.seed, *recipe]
        return self.folder.private / "checkpoints" / f"{digest([*run, *inputs])[:16]}.ckpt"
