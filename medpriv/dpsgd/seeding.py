"""A fresh random stream for each patient.

With one shared stream, a patient's presence shifts the dropout and augmentation of everyone after
them, and so moves the sum by more than one clip norm.
"""

import logging
import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from monai.transforms import Randomizable

from medpriv.privacy.randomness import Randomness

_GENERATORS = (np.random.RandomState, np.random.Generator, torch.Generator, random.Random)
_OPAQUE = (str, bytes, int, float, np.ndarray, torch.Tensor, Trainer, Randomness, logging.Logger)
_LIBRARIES = {
    *sys.stdlib_module_names,
    "torch",
    "numpy",
    "scipy",
    "monai",
    "lightning",
    "medpriv",
    "pydantic",
}


def find_generators(root: object) -> list[Any]:
    """Return the generators that an object holds or its code names, such as in transforms."""
    # MONAI transforms share this class attribute until they are given their own.
    found, seen, pending = [], {}, [root, Randomizable.R]
    while pending:
        item = pending.pop()
        if isinstance(item, _OPAQUE) or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, _GENERATORS):
            found.append(item)
        else:
            pending.extend(_reachable(item))
    return found


def _reachable(item: Any) -> Iterable[Any]:
    if isinstance(item, dict):
        return *item.values(), *_attributes(item)
    if isinstance(item, list | tuple | set | frozenset | deque):
        return *item, *_attributes(item)
    if isinstance(item, partial):
        return item.func, item.args, item.keywords
    if isinstance(item, types.MethodType):
        return item.__self__, item.__func__
    if isinstance(item, types.FunctionType):
        return _named_by(item) if _is_users(item.__module__) else [getattr(item, "__wrapped__", 0)]
    if isinstance(item, type):
        return [vars(base).copy() for base in item.__mro__ if _is_users(base.__module__)]
    if isinstance(item, types.ModuleType):
        return ()
    return _attributes(item)


def _attributes(item: Any) -> Iterator[Any]:
    yield type(item)
    # Proxies and mocks may raise anything from their own attribute lookup.
    with suppress(AttributeError):
        yield object.__getattribute__(item, "__dict__")
    for base in type(item).__mro__:
        for slot in vars(base).values() if "__slots__" in vars(base) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with suppress(AttributeError):  # The slot is still empty.
                    yield slot.__get__(item)


def _named_by(function: types.FunctionType) -> Iterator[Any]:
    yield function.__defaults__, function.__kwdefaults__
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is still empty.
            yield cell.cell_contents
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    names = {name for code in codes for name in code.co_names}
    for value in map(function.__globals__.get, names):
        if isinstance(value, types.ModuleType) and _is_users(value.__name__):
            yield [vars(value).get(name) for name in names]
        yield value


def _is_users(module: object) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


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
