"""A hospital's side of a probe: each patient votes for the direction in which their lesions lie.

A vote is computed from one patient's scans and public values alone, and has length at most 1.
Emptying a patient therefore moves the sum by at most 1.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.nn import functional

from medpriv.features.tokens import Features
from medpriv.models.cost import Cost, ScanSizes
from medpriv.privacy.account import Account
from medpriv.privacy.statement import Purpose
from medpriv.protocol.probe import PROBE, ProbeRequest
from medpriv.protocol.wire import Message
from medpriv.site.config import Policy
from medpriv.site.sums import Summer
from medpriv.volumes.store import prepare_case


class Prober(Summer[ProbeRequest]):
    """Sends the sum of its patients' votes."""

    purpose, raw_purpose = Purpose.PROBE, Purpose.AGGREGATED_PROBE

    @staticmethod
    def read(message: Message, policy: Policy) -> ProbeRequest:
        return message.read(PROBE, ProbeRequest)

    def quote(self, message: Message) -> Account:
        self.premises.features(self.request.features, message.tensors)
        return self.account

    def cost(self, sizes: ScanSizes) -> Cost:
        whole = self.premises.reading_cost(sizes, self.request.task, self.request.features)
        return replace(whole, disk=0)

    def respond(self, message: Message) -> bytes:
        features = self.premises.features(self.request.features, message.tensors)
        return self.summed(self.votes(features)).pack()

    def votes(self, features: Features) -> Iterator[torch.Tensor]:
        task, premises = self.request.task, self.premises
        for done, cases in enumerate(premises.patients.values(), 1):
            rows = features.vote((prepare_case(case, task) for case in cases), task)
            # The classes that a patient has share the vote's length.
            yield functional.normalize(rows.flatten(), dim=0)[None, None]
            premises.progress(f"Patients at {premises.name}", done, len(premises.patients))
