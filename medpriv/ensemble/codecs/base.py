"""What every codec offers."""

from typing import Protocol

import torch


class Codec(Protocol):
    """Maps masks to vectors in the unit ball, and the noisy mean of such vectors back.

    The guarantee does not rest on a codec: the site clips whatever it returns.
    """

    @property
    def nonnegative(self) -> bool:
        """Whether codes lose nothing when the site clamps them at zero."""

    def size(self, shape: tuple[int, ...]) -> int:
        """Return the length of the code of (classes, x, y, z) probabilities."""

    def encode(self, probabilities: torch.Tensor) -> torch.Tensor: ...

    def decode(self, code: torch.Tensor, shape: tuple[int, ...], noise: float) -> torch.Tensor:
        """Return probabilities of ``shape`` from a mean code with this noise per coordinate."""
