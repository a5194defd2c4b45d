"""How much better one network does than another on a patient's prepared scans."""

from collections.abc import Sequence

import torch

from medpriv.models.metrics import dice_by_patient
from medpriv.models.network import kind_of
from medpriv.models.settings import NetworkSpec
from medpriv.volumes.preparing import to_labels
from medpriv.volumes.scans import Task
from medpriv.volumes.store import StoredScan


def dice_gain(
    start: torch.nn.Module,
    trained: torch.nn.Module,
    spec: NetworkSpec,
    task: Task,
    scans: Sequence[StoredScan],
) -> float:
    def dice(network: torch.nn.Module) -> float:
        maps = (kind_of(spec).predict(network, scan.image(), spec.patch, task) for scan in scans)
        pairs = zip(maps, scans, strict=True)
        masks = (("", to_labels(own, task).numpy(), scan.mask().numpy()) for own, scan in pairs)
        return dice_by_patient(masks, task)[""]

    return dice(trained) - dice(start)
