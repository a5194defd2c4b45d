"""A fresh random stream for each patient.

With one shared stream, a patient's presence shifts the dropout and augmentation of everyone after
them, and so moves the sum by more than one clip norm.
"""

import random
import types
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable

_GENERATORS = (np.random.RandomState, np.random.Generator, torch.Generator, random.Random)
_OPAQUE = (str, bytes, int, float, np.ndarray, torch.Tensor, type, types.ModuleType)


def find_generators(root: object) -> list[Any]:
    """Return the generators that an object holds, however deep, such as a dataset's transforms."""
    # MONAI transforms share this class attribute until they are given their own.
    found, seen, pending = [], set(), [root, Randomizable.R]
    while pending:
        item = pending.pop()
        if isinstance(item, _OPAQUE) or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, _GENERATORS):
            found.append(item)
        elif isinstance(item, dict | list | tuple):
            pending.extend(item.values() if isinstance(item, Mapping) else item)
        else:
            pending.extend(v for k, v in getattr(item, "__dict__", {}).items() if k != "_trainer")
    return found


def reseed(seed: int, generators: Sequence[Any] = (), device: torch.device | None = None) -> None:
    """Seed the global generators and the given ones."""
    torch.default_generator.manual_seed(seed)
    if device and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    random.seed(seed)
    np.random.seed(random.getrandbits(32))
    for generator in generators:
        own = random.getrandbits(32)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(own)


@contextmanager
def global_streams_kept(device: torch.device) -> Iterator[None]:
    """Put the global generators back, so that their state says nothing about a lot."""
    python, numpy = random.getstate(), np.random.get_state()
    accelerated = device.type != "cpu"
    try:
        with torch.random.fork_rng([device] * accelerated, device_type=device.type):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
