"""Throwaway copies of everything that one patient's step can reach.

The step starts from a copy of the module, and each object that it can get to from there is a copy
too, so whatever it leaves behind is dropped with them. ``copy.deepcopy`` would not do: it shares
closures and weak references, trusts a class to copy itself, and would copy whole datasets.
"""

import gc
import logging
import random
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, partial
from pathlib import PurePath
from typing import Any, Self

import numpy as np
import torch
from lightning import LightningDataModule, LightningModule
from lightning.pytorch.loggers.logger import DummyLogger, Logger
from monai.metrics import Cumulative
from torch import nn
from torch.utils.data import Dataset

from medpriv.dpsgd.cohort import datasets_in
from medpriv.dpsgd.lightning.code_copies import CACHED_FUNCTION, CodeCopier, Uncopyable
from medpriv.dpsgd.lightning.hyperparameters import UnsavedList
from medpriv.dpsgd.lightning.large_copies import LONG, LazyDict, LazyList, Snapshots
from medpriv.dpsgd.lightning.lazy_copies import (
    Muted,
    View,
    is_muted,
    is_viewed,
    lazy_class,
    postpone,
)
from medpriv.dpsgd.lightning.quick_layers import quicken
from medpriv.dpsgd.lightning.recipes import rebuilt
from medpriv.dpsgd.seeding import GENERATORS, seed_generator
from medpriv.privacy.provenance import ADAPTED_BY, Provenance, refuse_adapted
from medpriv.support.errors import MedprivError

#: Values of these exact types cannot change, so they are shared.
ATOMS = frozenset({type(None), bool, int, float, str, bytes, object, torch.dtype, torch.device})
_holds_atoms = ATOMS.issuperset
# So are constants, and code without variables.
_SHARED = (
    *(types.CodeType, types.MemberDescriptorType, logging.Logger, random.SystemRandom),
    *(PurePath, np.number, np.bool_, np.dtype),
    *(torch.jit.ScriptFunction, torch._ops.OperatorBase, torch._ops.OpOverloadPacket),
)
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_COMPILED = ("_compiled_call_impl", "_compiler_ctx")


@dataclass
class Surroundings:
    """What all the copies of one fit have in common."""

    #: List entries with these IDs are left out.
    hidden: Container[int] = ()
    #: These packages count as the user's own code, wherever they are installed.
    packages: Container[str] = ()
    #: The IDs of the datasets that hold the patients.
    cohort: Container[int] = ()
    #: What loading a patient changes, as ``Cohort.changed_by_loading``.
    changed_by_loading: Mapping[Hashable, str] = field(default_factory=dict)
    snapshots: Snapshots = field(default_factory=Snapshots)
    #: Also copy the globals on branches that this patient does not take.
    every_branch: bool = False


class Copier:
    """Makes one patient's copies. An object that is reached twice is copied once.

    ``stand_ins`` replaces objects by their ID.
    """

    def __init__(
        self, seed: int, around: Surroundings, stand_ins: Mapping[int, Any] | None = None
    ) -> None:
        self._copies: dict[int, Any] = dict(stand_ins or {})
        self._around, self._seed, self._sparing = around, seed, True
        self.hidden, self._changed = around.hidden, around.changed_by_loading
        self._is_entered = False
        self._seeds: random.Random | None = None
        self._originals: list[Any] = []  # Kept alive, so that no ID is used twice.
        self._holders: list[Any] = []
        self._readable: set[int] = set()
        self.code = CodeCopier(self, around.packages, every_branch=around.every_branch)
        #: Each parameter that was copied, with its copy.
        self.parameters: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __enter__(self) -> Self:
        # Copies that outlive a collection count towards a full one, which takes half a second.
        self._is_entered, self._was_collecting = True, gc.isenabled()
        gc.disable()
        return self

    def __exit__(self, *_: object) -> None:
        was_collecting = self._was_collecting
        self.code.close()
        # Copies refer to each other, and would hold their weights until a garbage collection.
        for holder in self._holders:
            vars(holder).clear()
        vars(self).clear()
        if was_collecting:
            gc.enable()

    def __call__(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in ATOMS:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if id(value) in self._changed:
            raise _from_loading(self._changed[id(value)])
        return _way_to_copy(kind)(self, value)

    def named(self, name: str, value: Any) -> Any:
        """Copy a value, and say where it is if that fails."""
        try:
            if type(value) in (list, dict) and len(value) > LONG and self._sparing:
                return self._long(name, value)
            return self(value)
        except Uncopyable as error:
            raise Uncopyable(f"{name}.{error}") from error.__cause__

    def variable(self, owner: object, name: str, value: Any) -> Any:
        """Copy what a module's globals, a closure, a function or a class holds under ``name``."""
        if issubclass(type(value), Dataset):
            parts = set(map(id, datasets_in(value)))
            if not any(part in self._around.cohort for part in parts):
                self._readable |= parts
        return self._attribute(owner, name, value)

    def batch(self, batch: Any) -> Any:
        """A batch is read whole and only once, so nothing is gained by putting its copy off."""
        self._sparing = False
        try:
            return self.named("batch", batch)
        finally:
            self._sparing = True

    def is_shared(self, owner: object, name: str, value: Any) -> bool:
        is_constant = type(value) in ATOMS or issubclass(type(value), _SHARED)
        return is_constant and (id(owner), name) not in self._changed

    def copy_of(self, value: Any) -> Any:
        """Return the copy that was made of ``value``, if any."""
        return self._copies.get(id(value))

    def keep(self, value: Any, copy: Any) -> Any:
        self._copies[id(value)] = copy
        self._originals.append(value)
        return copy

    def _attribute(self, owner: object, name: str, value: Any) -> Any:
        if (id(owner), name) in self._changed:
            raise _from_loading(name)
        return self.named(name, value)

    def _long(self, name: str, value: Any) -> Any:
        first = next(iter(value))
        if id(value) in self._copies or id(value) in self._changed:
            return self(value)
        if type(value) is dict and (type(first) in ATOMS or isinstance(first, PurePath | tuple)):
            return self.keep(value, LazyDict.of(value, lambda _, item: self.named(name, item)))
        if type(value) is list and type(first) not in ATOMS:
            return self.keep(value, LazyList.of(self._shown(value), partial(self.named, name)))
        return self(value)

    def _shown(self, entries: Any) -> list[Any]:
        hidden = self.hidden
        return [entry for entry in entries if id(entry) not in hidden] if hidden else [*entries]

    def _shared(self, value: Any) -> Any:
        return value

    def _list(self, value: list[Any]) -> Any:
        copy = self.keep(value, [])
        entries = self._shown(value)
        copy.extend(entries if ATOMS.issuperset(map(type, entries)) else map(self, entries))
        return copy

    def _dict(self, value: dict[Any, Any]) -> Any:
        copy = self.keep(value, type(value)())
        for key, item in value.items():
            if type(key) is str:
                copy[key] = self.named(key, item)
            else:
                copy[self(key)] = self(item)
        return copy

    def _collection(self, value: Any) -> Any:
        copy = type(value)(value if ATOMS.issuperset(map(type, value)) else map(self, value))
        return self._copies.get(id(value)) or self.keep(value, copy)

    def _array(self, value: Any) -> Any:
        if value.dtype.hasobject or type(value) not in (np.ndarray, np.memmap):
            return rebuilt(self, value)
        if not value.flags.writeable:
            return value
        if self._sparing and self._around.snapshots.takes(value, value.nbytes):
            return self.keep(value, self._around.snapshots.copy(value, value))
        return self.keep(value, np.array(value))

    def _values(self, value: torch.Tensor) -> torch.Tensor:
        snapshots = self._around.snapshots
        is_table = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
        if is_table and self._sparing and snapshots.takes(value, value.nbytes):
            with suppress(TypeError, RuntimeError):  # NumPy lacks its type, or it is being trained.
                return torch.from_numpy(snapshots.copy(value, value.numpy()))
        return value.detach().clone()

    def _tensor(self, value: torch.Tensor) -> Any:
        if nn.parameter.is_lazy(value):
            raise MedprivError(
                "The module has a lazy layer, which a patient would shape and initialise. "
                "Run it once on random numbers before fit."
            )
        if value.grad_fn and isinstance(base := value._base, nn.Parameter):  # A tied weight.
            offset = int(value.storage_offset()) - int(base.storage_offset())
            return self.keep(value, self(base).as_strided(value.shape, value.stride(), offset))
        # The copy has no hooks, so those on a real parameter see only noisy gradients.
        with torch._C.DisableTorchFunctionSubclass():
            copy = self._values(value)
            if type(value) is not torch.Tensor:
                copy = copy.as_subclass(type(value))
            copy.requires_grad_(value.requires_grad)
        if isinstance(value, nn.Parameter) or (value.requires_grad and value.is_leaf):
            self.parameters.append((value, copy))
        return self._with_attributes(value, copy)

    def _parameter(self, value: nn.Parameter) -> Any:
        """The usual tensor, without the checks that the others need."""
        copy = torch.Tensor._make_subclass(nn.Parameter, value.data.clone(), value.requires_grad)
        self.parameters.append((value, copy))
        return self._with_attributes(value, copy) if vars(value) else self.keep(value, copy)

    def _module(self, value: nn.Module) -> Any:
        if made_by := vars(value).get(ADAPTED_BY):
            refuse_adapted(
                "A network that the step uses", [Provenance.model_validate_json(made_by)]
            )
        if "_orig_mod" in value._modules:  # Compiled code is tied to the real network.
            return self.keep(value, self(value._orig_mod))
        self._holders.append(copy := object.__new__(type(value)))
        self._with_attributes(value, copy)
        if self._is_entered:  # A quickened layer refers to itself, and only leaving frees it.
            quicken(copy)
        return copy

    def _script(self, value: torch.jit.ScriptModule) -> Any:
        with torch.no_grad():
            copy = deepcopy(value)
        for real, own in zip(value.parameters(), copy.parameters(), strict=True):
            self.parameters.append((real, own.requires_grad_(real.requires_grad)))
        return self.keep(value, copy)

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
        self.keep(value, copy)
        self.code.isolate(type(copy))
        attributes = vars(copy)
        for name, item in vars(value).items():
            if (kind := type(item)) in ATOMS or (kind is tuple and _holds_atoms(map(type, item))):
                attributes[name] = item
            elif name in _MODULE_ATTRIBUTES and not item:
                attributes[name] = kind()  # Most are empty tables of hooks.
            elif name not in skipped and name not in _COMPILED:
                attributes[name] = self(item) if name == "_modules" else self.named(name, item)
        return copy

    def _member(self, value: Enum) -> Any:
        self.code.isolate(type(value))
        return value

    def _property(self, value: property) -> Any:
        return self.keep(value, type(value)(*map(self, (value.fget, value.fset, value.fdel))))

    def _decorated(self, value: Any) -> Any:
        return self.keep(value, type(value)(self(value.__func__)))

    def _method(self, value: types.MethodType) -> Any:
        return types.MethodType(self(value.__func__), self(value.__self__))

    def _reference(self, value: weakref.ref[Any]) -> Any:
        return value if (target := value()) is None else type(value)(self(target))

    def _proxy(self, value: Any) -> Any:
        return self(value.__repr__.__self__)

    def _view(self, value: Any) -> Any:
        self.code.isolate(type(value))
        copy, is_readable = partial(self._attribute, value), id(value) in self._readable
        self._holders.append(view := View(value, copy, is_readable=is_readable))
        return self.keep(value, view)

    def _metric(self, value: Cumulative) -> Any:
        """With its hidden entries gone, a metric must count again, and may be empty."""
        copy = rebuilt(self, value)
        rows = copy._buffers
        Cumulative.reset(copy)
        copy._buffers = rows if rows and any(rows) else None
        return copy

    def _logger(self, value: Logger) -> Any:
        return DummyLogger()

    def _lock(self, value: Any) -> Any:
        return self.keep(value, threading.RLock())

    def _generator(self, value: Any) -> Any:
        """Unseeded, every patient's copy would draw the same numbers at every step."""
        self._seeds = self._seeds or random.Random(f"copies {self._seed}")
        seed_generator(copy := rebuilt(self, value), self._seeds.getrandbits(32))
        return copy


class DataCopier(Copier):
    """Copies data that must outlast the copier. Code and views could not, so they are shared."""

    def __call__(self, value: Any) -> Any:
        if type(value) in ATOMS or callable(value) or type(value) is types.ModuleType:
            return value
        return value if is_viewed(type(value)) else super().__call__(value)


def _from_loading(name: str) -> MedprivError:
    return MedprivError(
        f"training_step reads {name}, which changes as the dataset loads patients, so one patient "
        "could affect another. Return the value with each item, and read it from the batch."
    )


_EXACT_TYPES: dict[type, Callable[[Copier, Any], Any]] = {
    **dict.fromkeys([list, UnsavedList, *_DICT_VIEWS], Copier._list),
    **dict.fromkeys([dict, OrderedDict], Copier._dict),
    **dict.fromkeys([tuple, set, frozenset], Copier._collection),
    **dict.fromkeys(weakref.ProxyTypes, Copier._proxy),
    **dict.fromkeys([type(threading.Lock()), type(threading.RLock())], Copier._lock),
    **dict.fromkeys([staticmethod, classmethod], Copier._decorated),
    types.FunctionType: lambda copier, value: copier.code.function(value),
    types.MethodType: Copier._method,
    nn.Parameter: Copier._parameter,
    CACHED_FUNCTION: lambda copier, value: copier.code.cached_function(value),
    types.MappingProxyType: lambda copier, value: types.MappingProxyType(copier(dict(value))),
}
_FAMILIES: list[tuple[Any, Callable[[Copier, Any], Any]]] = [
    (_SHARED, Copier._shared),
    (type, lambda copier, value: copier.code.isolate(value)),
    (types.ModuleType, lambda copier, value: copier.code.module(value)),
    (Enum, Copier._member),
    (property, Copier._property),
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
    if is_muted(kind):
        return lambda *_: Muted()
    other = Copier._view if is_viewed(kind) else rebuilt
    return _EXACT_TYPES.get(kind) or next(ways, other)
