"""What every method's stages share: the config, the checked cohort and the run's folder."""

import hashlib
import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from medpriv._errors import MedprivError
from medpriv._progress import Progress
from medpriv.privacy.budget import Budget
from medpriv.privacy.ledger import Ledger
from medpriv.segmentation.model import Model, ModelSpec
from medpriv.segmentation.network import build_network
from medpriv.segmentation.training import train_network
from medpriv.study.config import StudyConfig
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
        people = sorted({(c.site, c.patient) for c in self.manifest.split("train")})
        return {
            "method": self.config.method,
            "control": str(self.config.control),
            "privacy": self.config.privacy.digest(),
            "classes, channels or spacing": self.task.digest(),
            "the patient list": digest(people),
        }

    def ledger(self, site: str) -> Ledger:
        path = self._ledger_path(site)
        if self.folder.started:
            return Ledger(path)  # A ledger that has vanished must not be replaced by a blank one.
        return Ledger.open_or_create(path, self.config.privacy.cap() if self._standing else None)

    def check_room(self, site: str, run: str, budget: Budget) -> None:
        """Refuse a budget that the site's ledger would refuse, without creating anything."""
        path, cap = self._ledger_path(site), self.config.privacy.cap()
        if path.exists() or self.folder.started:
            ledger = Ledger(path)
            ledger.require_cap(cap if self._standing else None)
            ledger.account(run, budget, "")
        elif cap and (budget.epsilon > (cap.epsilon or 1e9) or budget.delta > (cap.delta or 1)):
            raise MedprivError("privacy.epsilon or privacy.delta is above its lifetime cap.")

    def new_model(self) -> Model:
        settings = self.config.model
        spec = ModelSpec(
            task=self.task, network=settings.network, largest_component=settings.largest_component
        )
        return Model(spec, build_network(settings.network, self.task, self.seed))

    def train_model(self, scans: Sequence[StoredScan], stage: str) -> Model:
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
            checkpoint=self.folder.private / "checkpoints" / f"{settings.digest()[:16]}.ckpt",
            on_step=partial(self.progress, stage),
        )
        return model

    @property
    def _standing(self) -> Path | None:
        # A control reads no patient, so it is not charged to their standing ledgers.
        return None if self.config.control else self.config.privacy.ledgers

    def _ledger_path(self, site: str) -> Path:
        folder = self._standing or self.folder.private / "ledgers"
        return folder / f"{file_name(site)}.ledger"


def file_name(site: str) -> str:
    """Make a site's name safe as one part of a path. Letter case is not a new site."""
    return quote(site.casefold(), safe="").replace(".", "%2E")


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
