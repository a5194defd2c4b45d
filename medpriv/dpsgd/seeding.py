"""A fresh random stream for each patient.

With one shared stream, a patient's presence shifts the dropout and augmentation of everyone after
them, and so moves the sum by more than one clip norm.
"""

import logging
import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable

from medpriv.privacy.randomness import Randomness

GENERATORS = (np.random.RandomState, np.random.Generator, torch.Generator, random.Random)
OPAQUE = (str, bytes, int, float, np.ndarray, torch.Tensor, Randomness, logging.Logger)
_LONG = 64  # A longer collection holds records, not transforms.
_CPU = torch.device("cpu")
_TRAINER = "lightning.pytorch.trainer"  # It leads to everything, and is no part of a step.
_DEPENDENCIES = {"torch", "numpy", "scipy", "monai", "lightning", "pydantic"}
_LIBRARIES = {*sys.stdlib_module_names, *_DEPENDENCIES, "medpriv"}


def find_generators(root: object, *, thorough: bool = True) -> list[Any]:
    """Return the generators that an object holds or its code names, such as in transforms.

    Without ``thorough``, code and long collections are passed over.
    """
    # MONAI transforms share this class attribute until they are given their own.
    found, seen, pending = [], {}, [root, Randomizable.R]
    while pending:
        item = pending.pop()
        if isinstance(item, OPAQUE) or id(item) in seen:
            continue
        seen[id(item)] = item
        is_long = isinstance(item, list | tuple | dict) and len(item) > _LONG
        if isinstance(item, GENERATORS):
            found.append(item)
        elif thorough or not (is_long or isinstance(item, type | types.FunctionType)):
            pending.extend(reachable(item))
    return found


def reachable(item: Any) -> Iterable[Any]:
    """Return what an object holds, or what the user's code in it names."""
    if isinstance(item, dict):
        return *item.values(), *_attributes(item)
    if isinstance(item, list | tuple | set | frozenset | deque):
        return *item, *_attributes(item)
    if isinstance(item, partial):
        return item.func, item.args, item.keywords
    if isinstance(item, types.MethodType):
        return item.__self__, item.__func__
    if isinstance(item, types.FunctionType):
        return _named_by(item) if is_users(item.__module__) else [getattr(item, "__wrapped__", 0)]
    if isinstance(item, type):
        return [vars(base).copy() for base in item.__mro__ if is_users(base.__module__)]
    if isinstance(item, types.ModuleType) or type(item).__module__.startswith(_TRAINER):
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
    # Sorted, so that every process finds its generators in the same order.
    names = sorted({name for code in codes_in(function.__code__) for name in code.co_names})
    for value in map(function.__globals__.get, names):
        if isinstance(value, types.ModuleType) and is_users(value.__name__):
            yield [vars(value).get(name) for name in names]
        yield value


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield a function's code, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def is_users(module: object) -> bool:
    """Tell from a module's name whether its code is unknown to us."""
    return str(module).partition(".")[0] not in _LIBRARIES


def reseed(seed: int, generators: Iterable[Any] = (), device: torch.device = _CPU) -> None:
    """Seed the global generators and the given ones."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    random.seed(seed)
    np.random.seed(random.getrandbits(32))
    for generator in generators:
        seed_generator(generator, random.getrandbits(32))


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


@contextmanager
def global_streams_kept(device: torch.device = _CPU) -> Iterator[None]:
    """Put the global generators back, so that their state says nothing about a lot."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
