"""Canaries for a validation.

The models are replaced by the worst possible ones, which score each patient far outside 0 to 1 in
one class of their own. The site's sum, the clipping, the noise, the ledger and the merge are real.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from medpriv.audit.gradients import Trial
from medpriv.audit.sites import TARGET, AuditSites
from medpriv.models.model import ModelSpec
from medpriv.models.settings import NetworkSpec
from medpriv.protocol.validation import Candidate, Member, ValidationRequest
from medpriv.site.validation import Validator
from medpriv.study.config import StudyConfig
from medpriv.volumes.scans import Task

_STRENGTH, _MOST_CLASSES = 10**5, 250


class _CanaryValidator(Validator):
    """Takes a model's number for the model, and a canary's number for their scans."""

    def scores(self, model: Any, cases: Sequence[Any]) -> list[float]:
        classes = len(self.request.task.classes)
        return [0.5 + _STRENGTH * (model * classes + n in cases) for n in range(classes)]


def validation_trial(config: StudyConfig, present: torch.Tensor, folder: Path) -> Trial:
    count, sites = len(present), AuditSites(config, folder)
    models: list[Any] = list(range(-(-count // _MOST_CLASSES)))
    task = Task(channels=("any",), classes=list(map(str, range(min(count, _MOST_CLASSES)))))
    member = Member(spec=ModelSpec(task=task, network=NetworkSpec()), weight=1, sha256="")
    candidates = [Candidate(members=[member])] * len(models)
    request = ValidationRequest(task=task, sites=[TARGET], candidates=candidates, **sites.terms)
    patients = {str(number): [number] if there else [] for number, there in enumerate(present)}
    site = _CanaryValidator(sites.target(patients), request)
    answer = site.summed(site.votes(models))
    return sites.merged(request, answer).codes[0, :count], answer.statement
