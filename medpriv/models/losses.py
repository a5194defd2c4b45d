"""The training losses. Each leaves out the voxels that were not annotated."""

import torch
from monai.losses import DiceLoss, TverskyLoss
from torch.nn import functional

from medpriv.models.inference import class_probabilities
from medpriv.models.settings import LossName
from medpriv.volumes.preparing import one_hot
from medpriv.volumes.scans import IGNORED, Task


class Loss(torch.nn.Module):
    """Maps a batch's logits and labels to a measure of overlap, a mean over voxels, or both."""

    def __init__(self, task: Task, name: LossName = "dice_ce") -> None:
        super().__init__()
        self.task, self.name = task, name
        # Over the whole batch, since most slices hold no lesion and have no Dice of their own.
        self.overlap: torch.nn.Module = DiceLoss(batch=True, smooth_nr=1.0, smooth_dr=1.0)
        if name == "tversky":
            self.overlap = TverskyLoss(alpha=0.3, beta=0.7, batch=True, smooth_nr=1, smooth_dr=1)

    def forward(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits, truth = logits.float(), one_hot(labels[:, 0], self.task, 1)
        known = None if self.task.ignore is None else labels != IGNORED
        if self.name == "cross_entropy":
            return self._over_voxels(logits, labels, truth, known)
        found = class_probabilities(logits, self.task)
        overlap = self.overlap(found if known is None else found * known, truth)
        if self.name in ("dice", "tversky"):
            return overlap
        return overlap + self._over_voxels(logits, labels, truth, known)

    def _over_voxels(
        self,
        logits: torch.Tensor,
        labels: torch.Tensor,
        truth: torch.Tensor,
        known: torch.Tensor | None,
    ) -> torch.Tensor:
        if self.task.uses_sigmoid:
            each = functional.binary_cross_entropy_with_logits(logits, truth, reduction="none")
        else:
            each = functional.cross_entropy(
                logits, labels[:, 0].long(), ignore_index=IGNORED, reduction="none"
            )[:, None]
        if self.name == "dice_focal":
            each = each * torch.expm1(-each) ** 2
        if known is None:
            return each.mean()
        return (each.mean(1, keepdim=True) * known).sum() / known.sum().clamp(min=1)
