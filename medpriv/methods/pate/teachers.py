"""Training one teacher and collecting its votes. A teacher sees only its own patients."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from medpriv.methods.pate.codecs.base import Codec
from medpriv.methods.pate.settings import TeacherSpec
from medpriv.models.inference import predict
from medpriv.models.network import build_network
from medpriv.models.training import train_network
from medpriv.models.weights import load_weights, save_weights
from medpriv.privacy.provenance import Provenance
from medpriv.support.devices import pick_device
from medpriv.support.errors import MedprivError
from medpriv.support.spec import digest
from medpriv.volumes.geometry import Array
from medpriv.volumes.manifest import Case
from medpriv.volumes.scans import Task
from medpriv.volumes.store import StoredScan, store_case


@dataclass(frozen=True)
class Voting(ABC):
    """All that a worker process needs."""

    task: Task
    cases: tuple[Case, ...]

    @abstractmethod
    def predict(self, scans: Sequence[StoredScan]) -> Iterator[torch.Tensor]:
        """Yield class probabilities for each of the request's scans."""

    def vote(self, scans: Sequence[StoredScan], codec: Codec, shape: tuple[int, int]) -> Array:
        """Return one unclipped code per scan, padded with zeros."""
        codes = torch.zeros(shape)
        for row, probabilities in zip(codes, self.predict(scans), strict=True):
            code = codec.encode(probabilities)
            row[: len(code)] = code
        return codes.numpy()


@dataclass(frozen=True)
class Teacher(Voting):
    """A teacher that the site trains as the request says."""

    spec: TeacherSpec
    seed: int
    folder: Path
    scratch: Path
    accelerator: str = "auto"
    precision: str = "32-true"
    #: The file of its starting weights, which is named by their hash.
    start: Path | None = None

    @cached_property
    def weights(self) -> Path:
        """Named by all that went into it, so that a teacher of refiled scans is never reused."""
        scans = sorted(case.fingerprint() for case in self.cases)
        start = [self.start.name] if self.start else []
        name = digest([self.spec.digest(), self.task.digest(), self.seed, scans, *start])
        return self.folder / f"{name[:32]}.safetensors"

    def is_ready(self) -> bool:
        if not self.cases:
            return True
        try:
            self._load()
        except MedprivError:
            return False
        return True

    def train(self) -> None:
        network = build_network(self.spec.network, self.task, self.seed)
        if self.start:
            load_weights(network, self.start)
        self.scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.scratch) as own:
            train_network(
                network,
                [store_case(case, self.task, Path(own)) for case in self.cases],
                self.spec.training,
                patch=self.spec.network.patch,
                task=self.task,
                seed=self.seed,
                accelerator=self.accelerator,
                precision=self.precision,
            )
        save_weights(network, self.weights, Provenance(private=False).metadata())

    def predict(self, scans: Sequence[StoredScan]) -> Iterator[torch.Tensor]:
        network = self._load().to(pick_device(self.accelerator))
        patch = self.spec.network.patch
        # A code is too coarse to show the seams between windows.
        return (predict(network, scan.image(), patch, self.task, overlap=0) for scan in scans)

    def _load(self) -> torch.nn.Module:
        network = build_network(self.spec.network, self.task)
        load_weights(network, self.weights)
        return network
