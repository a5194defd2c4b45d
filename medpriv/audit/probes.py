"""Canaries for the probe.

The backbone is replaced by the worst possible one, which gives each patient a direction of their
own. The site's sum, the clipping, the noise, the ledger, the messages and the merge are real.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from medpriv.audit.gradients import Trial
from medpriv.audit.sites import AuditSites
from medpriv.models.settings import FeatureSpec
from medpriv.protocol.probe import PROBE, ProbeRequest
from medpriv.protocol.sums import VoteAnswer
from medpriv.protocol.wire import pack, unpack
from medpriv.site.premises import Premises
from medpriv.site.probe import Prober
from medpriv.study.config import StudyConfig
from medpriv.volumes.scans import Task

_STRENGTH = 1000
# Each canary votes in two classes, which must share its bound. Two pairs make room for them all.
_TASK = Task(channels=("any",), classes=("a", "b", "c", "d"))


@dataclass(frozen=True, kw_only=True)
class _CanaryPremises(Premises):
    """A site that stands in for its own features, and so loads no backbone."""

    votes: Iterator[torch.Tensor]

    def features(self, spec: FeatureSpec, tensors: object) -> Any:
        return self

    def vote(self, scans: Iterable[object], task: Task) -> torch.Tensor:
        return next(self.votes).view(len(task.classes), -1)


def probe_trial(config: StudyConfig, present: torch.Tensor, folder: Path) -> Trial:
    count, components = len(present), (len(present) + 1) // 2
    unnamed = {"backbone_sha256": "", "whitening_sha256": ""}
    features = FeatureSpec(**unnamed, channels=(0,), slice_mm=1, components=components)
    sites = AuditSites(config, folder)
    request = ProbeRequest(task=_TASK, features=features, **sites.terms)
    directions = torch.eye(count, 2 * components).repeat(1, 2)
    votes = iter(_STRENGTH * present[:, None] * directions)
    premises = sites.target(dict.fromkeys(map(str, range(count)), ()))
    site = Prober(_CanaryPremises(**vars(premises), votes=votes), request)
    answer = VoteAnswer.read(unpack(site.respond(unpack(pack(PROBE, request)))), request)
    return directions @ sites.merged(request, answer).codes[0], answer.statement
