"""Throwaway copies of everything that one patient's step can reach.

The step starts from a copy of the module, and each object that it can get to from there is a copy
too, so whatever it leaves behind is dropped with them. ``copy.deepcopy`` would not do: it shares
closures and weak references, trusts a class to copy itself, and would copy whole datasets.
"""

import copyreg
import logging
import random
import sys
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from copy import deepcopy
from enum import Enum
from functools import cache, lru_cache, reduce
from pathlib import PurePath
from typing import Any, Self

import numpy as np
import torch
from lightning import LightningDataModule, LightningModule
from lightning.pytorch.loggers.logger import DummyLogger, Logger
from monai.metrics import Cumulative
from torch import nn

from medpriv._errors import MedprivError
from medpriv.dpsgd.lightning.hyperparameters import UnsavedList
from medpriv.dpsgd.lightning.lazy_copies import View, is_viewed, lazy_class, postpone
from medpriv.dpsgd.seeding import GENERATORS, is_users, seed_generator

#: Values of these exact types cannot change, so they are shared.
ATOMS = frozenset({type(None), bool, int, float, str, bytes, object, torch.dtype, torch.device})
# So are code and constants.
_SHARED = (
    *(type, types.ModuleType, types.CodeType, property, logging.Logger),
    *(Enum, PurePath, np.number, np.bool_, np.dtype),
    *(torch.jit.ScriptFunction, torch._ops.OperatorBase, torch._ops.OpOverloadPacket),
)
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_COMPILED = ("_compiled_call_impl", "_compiler_ctx")


class Uncopyable(MedprivError):
    """Something that a step uses would have to be shared between patients."""


class Copier:
    """Makes one patient's copies. An object that is reached twice is copied once.

    ``stand_ins`` replaces objects by their ID, and list entries with a ``hidden`` ID are left out.
    """

    def __init__(
        self, seed: int, stand_ins: Mapping[int, Any] | None = None, hidden: Container[int] = ()
    ) -> None:
        self._copies: dict[int, Any] = dict(stand_ins or {})
        self._hidden, self._seed = hidden, seed
        self._seeds: random.Random | None = None
        self._originals: list[Any] = []  # Kept alive, so that no ID is used twice.
        self._holders: list[Any] = []
        self._classes: dict[type, dict[str, Any]] = {}
        #: Each parameter that was copied, with its copy.
        self.parameters: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for kind, attributes in self._classes.items():
            for name in vars(kind).keys() - attributes.keys() - {"__slotnames__"}:
                delattr(kind, name)
            for name, value in attributes.items():
                if vars(kind).get(name) is not value:
                    setattr(kind, name, value)
        # Copies refer to each other, and would hold their weights until a garbage collection.
        for holder in self._holders:
            vars(holder).clear()
        vars(self).clear()

    def __call__(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in ATOMS:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        return _way_to_copy(kind)(self, value)

    def named(self, name: str, value: Any) -> Any:
        """Copy a value, and say where it is if that fails."""
        try:
            return self(value)
        except Uncopyable as error:
            raise Uncopyable(f"{name}.{error}") from error.__cause__

    def copy_of(self, value: Any) -> Any:
        """Return the copy that was made of ``value``, if any."""
        return self._copies.get(id(value))

    def _keep(self, value: Any, copy: Any) -> Any:
        self._copies[id(value)] = copy
        self._originals.append(value)
        return copy

    def _shared(self, value: Any) -> Any:
        return value

    def _list(self, value: list[Any]) -> Any:
        copy = self._keep(value, [])
        copy.extend([self(item) for item in value if id(item) not in self._hidden])
        return copy

    def _dict(self, value: dict[Any, Any]) -> Any:
        copy = self._keep(value, type(value)())
        for key, item in value.items():
            copy[self(key)] = self.named(key, item) if type(key) is str else self(item)
        return copy

    def _collection(self, value: Any) -> Any:
        copy = type(value)(map(self, value))
        return self._copies.get(id(value)) or self._keep(value, copy)

    def _array(self, value: Any) -> Any:
        if value.dtype.hasobject or type(value) not in (np.ndarray, np.memmap):
            return self._rebuilt(value)
        return self._keep(value, np.array(value)) if value.flags.writeable else value

    def _tensor(self, value: torch.Tensor) -> Any:
        if nn.parameter.is_lazy(value):
            raise MedprivError(
                "The module has a lazy layer, which a patient would shape and initialise. "
                "Run it once on random numbers before fit."
            )
        if value.grad_fn and isinstance(base := value._base, nn.Parameter):  # A tied weight.
            offset = int(value.storage_offset()) - int(base.storage_offset())
            return self._keep(value, self(base).as_strided(value.shape, value.stride(), offset))
        # The copy has no hooks, so those on a real parameter see only noisy gradients.
        with torch._C.DisableTorchFunctionSubclass():
            copy = value.detach().clone()
            if type(value) is not torch.Tensor:
                copy = copy.as_subclass(type(value))
            copy.requires_grad_(value.requires_grad)
        if isinstance(value, nn.Parameter) or (value.requires_grad and value.is_leaf):
            self.parameters.append((value, copy))
        return self._with_attributes(value, copy)

    def _module(self, value: nn.Module) -> Any:
        if "_orig_mod" in value._modules:  # Compiled code is tied to the real network.
            return self._keep(value, self(value._orig_mod))
        self._holders.append(copy := object.__new__(type(value)))
        return self._with_attributes(value, copy)

    def _script(self, value: torch.jit.ScriptModule) -> Any:
        with torch.no_grad():
            copy = deepcopy(value)
        for real, own in zip(value.parameters(), copy.parameters(), strict=True):
            self.parameters.append((real, own.requires_grad_(real.requires_grad)))
        return self._keep(value, copy)

    def _lazily(self, value: Any) -> Any:
        """These may hold a whole cohort, so an attribute is copied when it is first read."""
        real: Any = type(value)
        copy: Any = object.__new__(kind := lazy_class(real))
        self._holders.append(copy)
        later = {
            name: item
            for name, item in vars(value).items()
            if not (type(item) in ATOMS or name in _MODULE_ATTRIBUTES or hasattr(kind, name))
        }
        postpone(copy, later, self.named)
        return self._with_attributes(value, copy, later)

    def _with_attributes(self, value: Any, copy: Any, skipped: Container[str] = ()) -> Any:
        self._keep(value, copy)
        self._isolate_classes(type(copy))
        attributes = vars(copy)
        for name, item in vars(value).items():
            if type(item) in ATOMS:
                attributes[name] = item
            elif name in _MODULE_ATTRIBUTES and not item:
                attributes[name] = type(item)()  # Most are empty tables of hooks.
            elif name not in skipped and name not in _COMPILED:
                attributes[name] = self(item) if name == "_modules" else self.named(name, item)
        return copy

    def _isolate_classes(self, kind: type) -> None:
        """Classes are shared, so their data is swapped for copies until the step has ended."""
        for base in _users_classes(kind):
            if base not in self._classes:
                self._classes[base] = dict(vars(base))
                for name, value in self._classes[base].items():
                    if not (name.startswith("__") or hasattr(type(value), "__get__")):
                        with suppress(Uncopyable):  # It stays a global variable.
                            if (copy := self(value)) is not value:
                                setattr(base, name, copy)

    def _function(self, value: Any) -> Any:
        if original := vars(value).get("_torchdynamo_orig_callable"):
            return self(original)
        # A function that can be imported is a global, and code may compare with it.
        home = sys.modules.get(value.__module__)
        path = value.__qualname__.split(".")
        if reduce(lambda at, name: getattr(at, name, None), path, home) is value:
            return value
        cells = tuple(self._copies.get(id(c)) or types.CellType() for c in value.__closure__ or ())
        copy = types.FunctionType(value.__code__, value.__globals__, value.__name__, None, cells)
        self._with_attributes(value, copy)
        copy.__defaults__ = self(value.__defaults__)
        copy.__kwdefaults__ = self(value.__kwdefaults__)
        named = zip(value.__code__.co_freevars, value.__closure__ or (), cells, strict=True)
        new = [(n, c, self._keep(c, own)) for n, c, own in named if id(c) not in self._copies]
        for name, cell, own in new:
            if cell != types.CellType():
                own.cell_contents = self.named(name, cell.cell_contents)
        return copy

    def _method(self, value: types.MethodType) -> Any:
        return types.MethodType(self(value.__func__), self(value.__self__))

    def _cached_function(self, value: Any) -> Any:
        return self._keep(value, lru_cache(**value.cache_parameters())(self(value.__wrapped__)))

    def _reference(self, value: weakref.ref[Any]) -> Any:
        return value if (target := value()) is None else type(value)(self(target))

    def _proxy(self, value: Any) -> Any:
        return self(value.__repr__.__self__)

    def _view(self, value: Any) -> Any:
        self._holders.append(view := View(value, self.named))
        return self._keep(value, view)

    def _metric(self, value: Cumulative) -> Any:
        """With its hidden entries gone, a metric must count again, and may be empty."""
        copy = self._rebuilt(value)
        rows = copy._buffers
        Cumulative.reset(copy)
        copy._buffers = rows if rows and any(rows) else None
        return copy

    def _logger(self, value: Logger) -> Any:
        return DummyLogger()

    def _lock(self, value: Any) -> Any:
        return self._keep(value, threading.RLock())

    def _generator(self, value: Any) -> Any:
        """Unseeded, every patient's copy would draw the same numbers at every step."""
        self._seeds = self._seeds or random.Random(f"copies {self._seed}")
        seed_generator(copy := self._rebuilt(value), self._seeds.getrandbits(32))
        return copy

    def _rebuilt(self, value: Any) -> Any:
        """Follow the recipe that pickle would use, with copies of its ingredients."""
        try:
            special = copyreg.dispatch_table.get(type(value))
            recipe: Any = special(value) if special else value.__reduce_ex__(4)
        except Exception as error:
            raise Uncopyable(f"<{type(value).__name__}>") from error
        if isinstance(recipe, str):  # The name of a global, such as a built-in function.
            return value
        make, arguments, *optional = recipe
        state, items, pairs = (*optional, None, None, None)[:3]
        copy = self._keep(value, make(*map(self, arguments)))
        if copy is value:
            return value
        self._isolate_classes(type(value))
        if getattr(value, "__dict__", None) is value:  # A dict whose keys are its attributes.
            copy.__dict__ = copy
        elif state is not None and hasattr(type(copy), "__setstate__"):
            copy.__setstate__(self(state))
        elif state is not None:
            attributes, slots = self(state) if type(state) is tuple else (self(state), {})
            if attributes:
                vars(copy).update(attributes)
            for name, item in slots.items():
                object.__setattr__(copy, name, item)
        for item in items or ():
            if id(item) not in self._hidden:
                copy.append(self(item))
        for key, item in pairs or ():
            copy[self(key)] = self(item)
        return copy


_EXACT_TYPES: dict[type, Callable[[Copier, Any], Any]] = {
    **dict.fromkeys([list, UnsavedList, *_DICT_VIEWS], Copier._list),
    **dict.fromkeys([dict, OrderedDict], Copier._dict),
    **dict.fromkeys([tuple, set, frozenset], Copier._collection),
    **dict.fromkeys(weakref.ProxyTypes, Copier._proxy),
    **dict.fromkeys([type(threading.Lock()), type(threading.RLock())], Copier._lock),
    types.FunctionType: Copier._function,
    types.MethodType: Copier._method,
    type(lru_cache(print)): Copier._cached_function,
}
_FAMILIES: list[tuple[Any, Callable[[Copier, Any], Any]]] = [
    (_SHARED, Copier._shared),
    (torch.Tensor, Copier._tensor),
    (np.ndarray, Copier._array),
    (torch.jit.ScriptModule, Copier._script),
    ((LightningModule, LightningDataModule), Copier._lazily),
    (nn.Module, Copier._module),
    (weakref.ref, Copier._reference),
    (Cumulative, Copier._metric),
    (Logger, Copier._logger),
    (GENERATORS, Copier._generator),
]


@cache
def _way_to_copy(kind: type) -> Callable[[Copier, Any], Any]:
    ways = (way for family, way in _FAMILIES if issubclass(kind, family))
    other = Copier._view if is_viewed(kind) else Copier._rebuilt
    return _EXACT_TYPES.get(kind) or next(ways, other)


@cache
def _users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if is_users(base.__module__)]
