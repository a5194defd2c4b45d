"""What a method's site half has at hand: patients, folders and the machine. It has no ledger."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from medpriv.features.backbone import Backbone, find_backbone
from medpriv.features.settings import FeatureSpec
from medpriv.features.tokens import Features
from medpriv.rounds.messages import Tensors
from medpriv.rounds.plan import TrainingRequest
from medpriv.site.forgetting import cache_name
from medpriv.site.workers import Workers
from medpriv.support.files import write_atomically
from medpriv.support.progress import Progress, no_progress
from medpriv.support.spec import digest
from medpriv.volumes.manifest import Case
from medpriv.volumes.store import StoredScan, prepare_case, store_case

_Item = TypeVar("_Item")
_SCANS = TypeAdapter(list[StoredScan])


@dataclass(frozen=True)
class SiteData:
    """A site's patients, and the places and devices for work on them."""

    name: str
    #: Each patient's scans. A patient without any is an empty record.
    patients: Mapping[str, Sequence[Case]]
    #: Keeps work for a repeated or resumed request.
    folder: Path
    #: Keeps prepared scans until a plan ends.
    cache: Path
    #: The backbones that this site's own settings allow.
    backbones: Sequence[str] = ()
    workers: Workers = field(default_factory=lambda: Workers(1))
    accelerator: str = "auto"
    precision: str = "32-true"
    #: How many devices share the training of a whole model.
    devices: int = 1
    #: Holds what the site's own models have predicted.
    outside: Path | None = None
    progress: Progress = no_progress

    def features(self, spec: FeatureSpec, tensors: Tensors) -> Features:
        return Features.checked(spec, self.backbone(spec.backbone_sha256), tensors)

    def backbone(self, sha256: str) -> Backbone:
        return find_backbone(self.backbones, sha256).on(self.accelerator)

    def patient_cache(self, cache: Path, patient: str) -> Path:
        """Return the folder for all that is kept of one patient during a plan."""
        return cache / cache_name(patient)

    def counting(
        self, items: Iterable[_Item], total: int, what: str = "Patients"
    ) -> Iterator[_Item]:
        if total:  # So that the first item counts for the pace.
            self.progress(f"{what} at {self.name}", 0, total)
        for done, item in enumerate(items, 1):
            yield item
            self.progress(f"{what} at {self.name}", done, total)

    def cached(
        self, cache: Path, what: str, make: Callable[[Case, Path], list[StoredScan]]
    ) -> dict[str, list[StoredScan]]:
        """Return what ``make`` stores of each patient's cases. Unchanged ones are made once."""
        stored = {}
        for name, cases in self.counting(self.patients.items(), len(self.patients)):
            content = digest([what, [case.fingerprint() for case in cases]])[:16]
            folder = self.patient_cache(cache, name) / content
            if not (index := folder / "scans.json").exists():
                shutil.rmtree(folder, ignore_errors=True)
                scans = [scan for case in cases for scan in make(case, folder)]
                write_atomically(index, _SCANS.dump_json(scans))
            listed = _SCANS.validate_json(index.read_bytes())  # The folder may have been moved.
            stored[name] = [replace(scan, stem=folder / scan.stem.name) for scan in listed]
        return stored

    def training_scans(
        self, request: TrainingRequest, setup: Tensors, cache: Path
    ) -> dict[str, list[StoredScan]]:
        """Prepare each patient's scans for training. For a head, the backbone sees each once."""
        task, features = request.task, request.features and self.features(request.features, setup)

        def store(case: Case, folder: Path) -> list[StoredScan]:
            if features:
                return [features.stored(prepare_case(case, task), task, folder)]
            return [store_case(case, task, folder)]

        return self.cached(cache, "training", store)
