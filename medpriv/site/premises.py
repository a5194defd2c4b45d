"""What a site has at hand for one request, and what a method does there."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import torch

from medpriv.dpsgd.pure import PureObjective
from medpriv.features.backbone import find_backbone
from medpriv.features.tokens import Features
from medpriv.models import cost
from medpriv.models.cost import Cost, ScanSizes
from medpriv.models.module import SegmentationModule
from medpriv.models.settings import NO_LOSS_SCALER, FeatureSpec
from medpriv.privacy.account import Account, LedgerBinding
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.secure_sum import Share
from medpriv.protocol.messages import Request, TrainingRequest
from medpriv.protocol.roster import Party
from medpriv.protocol.wire import Message
from medpriv.site.config import Policy
from medpriv.site.workers import Workers
from medpriv.support.errors import MedprivError
from medpriv.support.progress import Progress, no_progress
from medpriv.volumes.manifest import Case
from medpriv.volumes.scans import Task
from medpriv.volumes.store import StoredScan, prepare_case, store_case

_Request = TypeVar("_Request", bound=Request)


@dataclass(frozen=True)
class Premises:
    """A site's patients, ledger and folders."""

    name: str
    #: Each patient's scans. A patient without any is an empty record.
    patients: Mapping[str, Sequence[Case]]
    ledger: LedgerBinding
    #: Keeps work for a repeated or resumed request.
    folder: Path
    checkpoints: Path
    scratch: Path
    #: For a pooled site, the standing ledgers of the hospitals whose patients it holds.
    members: Sequence[LedgerBinding] = ()
    #: The backbones that this site's own settings allow.
    backbones: Sequence[str] = ()
    workers: Workers = field(default_factory=lambda: Workers(1))
    accelerator: str = "auto"
    progress: Progress = no_progress
    randomness: Randomness = field(default_factory=Randomness)
    #: The site's keys and roster, if it has them.
    party: Party | None = None
    #: Set if the site limits what a request may cost it.
    sizes: ScanSizes | None = None
    precision: str = "32-true"
    #: How many devices share the training of a whole model.
    devices: int = 1
    #: Holds the votes of teachers that the site trained itself.
    outside: Path | None = None

    def objective(self, module: SegmentationModule) -> Callable[[], PureObjective]:
        """Return what makes the private step's objective, once the module is on its device."""
        if self.precision == "16-mixed":
            raise MedprivError(NO_LOSS_SCALER)
        bfloat16 = self.precision == "bf16-mixed"
        return partial(PureObjective, module.network, module.loss, bfloat16=bfloat16)

    def share(self, request: Request, *round_: str) -> Share | None:
        """Return this site's part in a request's secure sum, or in that of one of its rounds."""
        if not (parties := request.parties):
            return None
        assert self.party is not None
        label = " ".join([self.party.roster.digest(parties.sites), request.digest(), *round_])
        return Share(self.party.name, parties.honest, self.party.secrets_with(parties.sites), label)

    def reading_cost(self, sizes: ScanSizes, task: Task, features: FeatureSpec | None) -> Cost:
        """Forecast preparing every scan and storing it or, for a head, its tokens."""
        one = cost.preparing(sizes, task, stored=not features)
        if features:
            backbone = find_backbone(self.backbones, features.backbone_sha256)
            one += cost.describing(backbone, features, sizes, task)
        return one.times(sizes.count)

    def features(self, spec: FeatureSpec, tensors: Mapping[str, torch.Tensor]) -> Features:
        backbone = find_backbone(self.backbones, spec.backbone_sha256).on(self.accelerator)
        return Features.checked(spec, backbone, tensors)

    def stored_scans(
        self, request: TrainingRequest, tensors: Mapping[str, torch.Tensor]
    ) -> list[list[StoredScan]]:
        """Prepare each patient's scans for training. For a head, the backbone sees each once."""
        task, patients, stored = request.task, self.patients.values(), []
        if not request.features:
            return [[store_case(case, task, self.scratch) for case in cases] for cases in patients]
        features = self.features(request.features, tensors)
        for cases in patients:
            scans = (prepare_case(case, task) for case in cases)
            stored.append([features.stored(scan, task, self.scratch) for scan in scans])
            self.progress(f"Patients at {self.name}", len(stored), len(patients))
        return stored


@dataclass
class Responder(ABC, Generic[_Request]):
    """A method's work at one site, for one request."""

    premises: Premises
    request: _Request

    @staticmethod
    @abstractmethod
    def read(message: Message, policy: Policy) -> _Request:
        """Return the request in a message, refusing what only this method can ask too much of."""

    @abstractmethod
    def quote(self, message: Message) -> Account:
        """Run every check, and spend nothing. Return the account that answering would charge."""

    @abstractmethod
    def cost(self, sizes: ScanSizes) -> Cost:
        """Forecast the work on scans of these sizes."""

    @abstractmethod
    def respond(self, message: Message) -> bytes:
        """Return the answer, once it is paid for. A repeated request costs nothing."""
