"""Short measurements of this machine's processor. Together they take about a tenth of a second."""

import time
import zlib
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from medpriv.models.network import channels_last

_TRIES = 4


class Pace(NamedTuple):
    """The seconds that one unit of each kind of work takes."""

    #: An arithmetic operation in a product of large matrices.
    operation: float
    #: A value through a narrow convolution, a norm and an activation, forwards and backwards.
    activation: float
    #: Calling those layers on next to nothing.
    call: float
    #: Inflating and normalising a value of a scan.
    value: float


@cache
def measure_pace(threads: int) -> Pace:
    """On a busy machine threads wait for each other, so more never count as slower than one."""
    own = _measure(threads)
    return own if threads == 1 else Pace(*map(min, own, measure_pace(1)))


def _measure(threads: int) -> Pace:
    square, kernel = torch.ones(384, 384), torch.ones(8, 8, 3, 3, requires_grad=True)
    large, small = (channels_last(torch.ones(4, 8, side, side)) for side in (96, 4))
    scan = np.random.default_rng(0).integers(256, size=2**17, dtype=np.int16)
    deflated = zlib.compress(scan.tobytes(), 1)

    def layers(batch: torch.Tensor) -> None:
        normed = functional.instance_norm(functional.conv2d(batch, kernel, padding=1))
        functional.conv2d(functional.leaky_relu(normed), kernel).sum().backward()

    def read() -> None:
        np.median(np.frombuffer(zlib.decompress(deflated), np.int16).astype(np.float32))

    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.enable_grad():
            return Pace(
                _fastest(lambda: square @ square) / (2 * len(square) ** 3),
                _fastest(lambda: layers(large)) / large.numel(),
                _fastest(lambda: layers(small)),
                _fastest(read) / scan.size,
            )
    finally:
        torch.set_num_threads(usual)


def _fastest(work: Callable[[], object]) -> float:
    """The first try warms up, and other programs may interrupt any."""
    taken = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        work()
        taken.append(time.perf_counter() - started)
    return min(taken)
