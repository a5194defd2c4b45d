"""A hospital's side of a probe: each patient votes for the direction in which their lesions lie.

A vote is computed from one patient's scans and public values alone.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch.nn import functional

from medpriv.methods.probe.request import ProbeRequest
from medpriv.models.cost import LESION_SLICES, Cost, SiteSizes
from medpriv.rounds.halves import Drawn, SiteHalf
from medpriv.rounds.messages import Tensors
from medpriv.rounds.plan import Stage
from medpriv.support.threads import map_ahead
from medpriv.volumes.store import prepare_case


class ProbeSite(SiteHalf[ProbeRequest]):
    """Gives one vote a patient."""

    @staticmethod
    def cost(request: ProbeRequest, stage: Stage, site: SiteSizes) -> tuple[Cost, Cost]:
        whole = site.reading(request.task, request.features, LESION_SLICES)
        return Cost(), replace(whole, disk=0)

    def check(self, stage: Stage, setup: Tensors) -> None:
        self.request.features.require_channels(len(self.request.task.channels))
        self.data.features(self.request.features, setup)

    def prepare(self, stage: Stage, setup: Tensors, cache: Path) -> None:
        self._features = self.data.features(self.request.features, setup)

    def contribute(self, stage: Stage, sent: Tensors, lot: list[Drawn]) -> Iterator[torch.Tensor]:
        task = self.request.task
        scans = map_ahead(partial(prepare_case, task=task), (c for own in lot for c in own.cases))
        for patient in self.data.counting(lot, len(lot)):
            rows = self._features.vote(islice(scans, len(patient.cases)), task)
            # The classes that a patient has share the vote's length.
            yield functional.normalize(rows.flatten(), dim=0)
