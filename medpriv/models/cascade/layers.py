"""All of a cascade's weights, as one network."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import nn

from medpriv.features.tokens import Features, Reader
from medpriv.models.cascade import descriptions, student
from medpriv.models.cascade.student import Student
from medpriv.models.inference import channels_last
from medpriv.models.settings import CascadeSpec
from medpriv.volumes.scans import Task

#: How many components of a window's tokens the outline sees, and how many the correction.
COMPONENTS, CORRECTING_COMPONENTS = 128, 32


def outline_sizes(task: Task) -> dict[str, int]:
    """Return how many of each kind of map the outline weighs, in their order."""
    return {
        "guides": 1 + len(task.classes) * (2 + descriptions.GUIDED),
        "local": len(task.channels) * descriptions.LOCAL,
        "tokens": COMPONENTS,
        "positions": descriptions.POSITIONS,
    }


def correction_sizes(task: Task) -> dict[str, int]:
    return {
        "guides": 1 + len(task.classes) * (2 + descriptions.GUIDED),
        "student": student.COMPONENTS,
        "tokens": CORRECTING_COMPONENTS,
    }


@dataclass(frozen=True)
class Parts:
    """What redrawing needs of a cascade, whichever library runs its networks."""

    #: Maps a window's (channels, n, x, y) slices to (n, x, y, components) tokens.
    tokens: Callable[[torch.Tensor], torch.Tensor]
    outline: torch.Tensor
    #: As ``Student.forward``.
    student: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]] | None = None
    correction: torch.Tensor | None = None


class Layers(nn.Module):
    """A finder, the windows' whitening, an outline, and perhaps a student with its correction."""

    mean: torch.Tensor
    matrix: torch.Tensor

    def __init__(self, finder: nn.Module, spec: CascadeSpec, task: Task) -> None:
        super().__init__()
        self.finder, self.spec = finder, spec
        self.register_buffer("mean", torch.zeros(spec.token_width))
        self.register_buffer("matrix", torch.zeros(spec.token_width, COMPONENTS))
        self.outline = _head(task, outline_sizes(task))
        self.student = Student(spec.window, task) if spec.is_corrected else None
        self.correction = _head(task, correction_sizes(task)) if spec.is_corrected else None

    def zoom(self, reader: Reader) -> Features:
        """Return how a window is read, given how the finder reads whole slices."""
        side = self.spec.window.cells * reader.backbone.network.config.patch_size
        whitening = {"whitening.mean": self.mean, "whitening.matrix": self.matrix}
        return Features(replace(reader, side=side, skips_air=False), whitening)

    def parts(self, reader: Reader) -> Parts:
        own = self.student and self.student.eval()
        studied = own and (lambda patches: own(channels_last(patches)))
        return Parts(self.zoom(reader).tokens, self.outline, studied, self.correction)


def _head(task: Task, sizes: dict[str, int]) -> nn.Parameter:
    return nn.Parameter(torch.zeros(len(task.classes), sum(sizes.values())), requires_grad=False)
