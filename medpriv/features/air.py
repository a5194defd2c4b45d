"""Leaving the air around a body out of a vision transformer's work."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.nn import functional

#: These kinds note a square's place once, in its embedding, so any squares can go on alone.
KINDS = ("deit", "dinov2", "dinov2_with_registers", "vit")
_LEAST_GREY = 1 / 6  # A third of typical tissue's.
_SHOWN: ContextVar[torch.Tensor | None] = ContextVar("shown", default=None)


def body_squares(pictures: torch.Tensor, patch: int) -> torch.Tensor:
    """Tell which (n, cells, cells) squares hold tissue, or have some on all four sides.

    So dark parts within the body stay.
    """
    tissue = (functional.max_pool2d(pictures[:, None], patch)[:, 0] > _LEAST_GREY).long()

    def is_between(axis: int) -> torch.Tensor:
        so_far = tissue.cumsum(axis)
        return (so_far > 0) & (tissue.sum(axis, keepdim=True) - so_far + tissue > 0)

    return is_between(1) & is_between(2)


def allow_showing(network: Any) -> None:
    if network.config.model_type in KINDS:
        network.embeddings.register_forward_hook(_keep_shown)


@contextmanager
def showing(squares: torch.Tensor | None) -> Iterator[None]:
    """In this thread, a network sees only the squares that a flat mask picks, or else all."""
    earlier = _SHOWN.set(squares)
    try:
        yield
    finally:
        _SHOWN.reset(earlier)


def _keep_shown(layer: object, given: object, embedded: torch.Tensor) -> torch.Tensor:
    if (squares := _SHOWN.get()) is None:
        return embedded
    # Any tokens that describe the whole picture come first.
    whole = squares.new_ones(embedded.shape[1] - len(squares))
    places = torch.cat([whole, squares]).nonzero()[:, 0]
    torch._check(places.shape[0] > 1)  # An export cannot see that for itself.
    return embedded.index_select(1, places)
