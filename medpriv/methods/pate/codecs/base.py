"""What every codec offers."""

import hashlib
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
from safetensors.torch import save

from medpriv.methods.pate.codecs.settings import CodecSettings
from medpriv.support.spec import digest

Weights = dict[str, torch.Tensor]
# A vote fainter than this stays faint instead of being scaled up, so empty scans get empty labels.
_FAINTEST_NORM = 0.5


@dataclass(frozen=True)
class Codec(ABC):
    """Maps masks to vectors in the unit ball, and the noisy mean of such vectors back.

    The guarantee does not rest on a codec: the site clips whatever it returns.
    """

    settings: CodecSettings
    weights: Weights = field(default_factory=dict)

    def sha256(self) -> str:
        """Identify the code. Votes can be added only if their codecs' hashes are equal."""
        weights = hashlib.sha256(save(self.weights)).hexdigest() if self.weights else ""
        return digest([self.settings.digest(), weights])

    @abstractmethod
    def size(self, shape: tuple[int, ...]) -> int:
        """Return the length of the code of (classes, x, y, z) probabilities."""

    @abstractmethod
    def encode(self, probabilities: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def decode(self, code: torch.Tensor, shape: tuple[int, ...], noise: float) -> torch.Tensor:
        """Return a map of ``shape`` from a mean code with this noise per coordinate.

        It lies between 0 and 1, and above one half inside a lesion.
        """

    def describe(self, noise: float, classes: int) -> list[str]:
        """Return what a user should know of this codec at the planned noise."""
        return []


def unit_rows(rows: torch.Tensor) -> torch.Tensor:
    """Scale vectors to length 1, so that small lesions stand as far above the noise as large."""
    return rows / rows.norm(dim=-1, keepdim=True).clamp(min=_FAINTEST_NORM)


def join_classes(rows: torch.Tensor) -> torch.Tensor:
    """Give each class's unit vector an equal part of the code."""
    return rows.flatten() / math.sqrt(len(rows))


def split_classes(code: torch.Tensor, classes: int, noise: float) -> tuple[torch.Tensor, float]:
    """Undo ``join_classes``, returning the rows and the noise on them."""
    return code.view(classes, -1) * math.sqrt(classes), noise * math.sqrt(classes)
