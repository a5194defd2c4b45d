"""The places in which the user's loading code could remember a patient."""

import gc
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from medpriv.dpsgd.own_code import is_own, names_in, namespace_of
from medpriv.dpsgd.seeding import GENERATORS, OPAQUE, codes_in, reachable

_CONTAINERS = (dict, list, set, deque)
_ARRAYS = (np.ndarray, torch.Tensor)
_CACHED_FUNCTION = type(cache(print))
_LONG, _LARGE = 64, 2**14  # Beyond these, entries are records and arrays are scans.
_FEW = 4  # A running statistic starts with no more entries than this.
_UNSET = object()


class _Place(NamedTuple):
    """Something that can change. ``look`` gives a value that is quick to compare."""

    name: str
    look: Callable[[], Any]
    put_back: Callable[[], Any]
    #: The object whose change this is, if its parts cannot be told apart.
    whole: Any = None


class Memories:
    """The variables that a dataset's code assigns to, and the mutable objects that it names.

    A place's key is its ID, or its owner's ID with its name.
    """

    def __init__(self, roots: list[Any]) -> None:
        self._places: dict[Hashable, _Place] = {}
        self._seen: dict[int, Any] = {}
        self._owners: list[tuple[Any, Any]] = []
        self._stored: set[str] = set()
        self._records: set[Hashable] = set()
        pending: list[tuple[str, Any]] = [("", root) for root in roots]
        while pending:
            name, item = pending.pop()
            if id(item) not in self._seen:
                self._seen[id(item)] = item
                pending += self._visit(name, item)
        for owner, whole in self._owners:
            for name in self._stored:
                self._places[id(owner), name] = _variable(owner, name, whole)
        self._last = self._looks()

    def __bool__(self) -> bool:
        """Tell whether there is any place besides the dataset's own lists of cases."""
        return bool(self._places.keys() - self._records)

    def changes(self) -> dict[Hashable, str]:
        """Return the names of the places that have changed since this was last asked."""
        before, self._last = self._last, self._looks()
        changed = {}
        for key, place in self._places.items():
            if before[key] != self._last[key]:
                changed[key] = place.name
                if place.whole is not None:
                    changed[id(place.whole)] = place.name
        return changed

    def put_back(self) -> None:
        for place in self._places.values():
            place.put_back()
        self._last = self._looks()

    def _looks(self) -> dict[Hashable, Any]:
        return {key: place.look() for key, place in self._places.items()}

    def _visit(self, name: str, item: Any) -> Iterator[tuple[str, Any]]:
        """Note the item's places and yield its parts. Only what their code names has a name."""
        kind = type(item)
        if name and issubclass(kind, _CONTAINERS + _ARRAYS):
            self._note_contents(name, item)
        if issubclass(kind, OPAQUE + GENERATORS):
            return
        if kind is types.FunctionType and is_own(item.__globals__):
            yield from self._visit_function(item)
        elif issubclass(kind, type | types.ModuleType):
            for base in item.__mro__ if issubclass(kind, type) else ():
                if is_own(namespace_of(base)):
                    self._owners.append((base, None))
                    yield from (
                        (n, v) for n, v in vars(base).items() if callable(v) or n[:2] != "__"
                    )
        elif kind is _CACHED_FUNCTION and is_own(namespace_of(item)):
            self._places[id(item), "cache"] = _cache(item)
            yield from ((name, part) for part in gc.get_referents(item))
        elif issubclass(kind, staticmethod | classmethod | property):
            yield name, item.fget if issubclass(kind, property) else item.__func__
        elif not (issubclass(kind, (*_CONTAINERS, tuple)) and len(item) > _LONG):
            if kind is types.SimpleNamespace or is_own(namespace_of(kind)):
                yield from self._visit_object(name, item)
            elif not issubclass(kind, (*_CONTAINERS, tuple, partial)):
                name = ""  # A library's transform notes what it drew, at every item.
            yield from ((name, part) for part in reachable(item))

    def _visit_object(self, name: str, item: Any) -> Iterator[tuple[str, Any]]:
        self._owners.append((item, None if isinstance(item, Dataset) else item))
        table = getattr(item, "__dict__", {})
        self._seen[id(table)] = table
        for key, part in table.items():
            if not name and issubclass(type(part), _CONTAINERS + _ARRAYS):
                self._note_contents(key, part)
                if getattr(part, "ndim", 1) and len(part) > _FEW:
                    self._records.add(id(part))
            yield key if name else "", part

    def _note_contents(self, name: str, item: Any) -> None:
        if not issubclass(type(item), _ARRAYS):
            self._places[id(item)] = _container(name, item)
        elif _is_small(item):
            self._places[id(item)] = _array(name, item)

    def _visit_function(self, function: Any) -> Iterator[tuple[str, Any]]:
        code, home = function.__code__, function.__globals__
        if code.co_name not in ("__init__", "__post_init__"):
            self._stored.update(names_in(code, "STORE_ATTR"))
        for name in names_in(code, "STORE_GLOBAL"):
            self._places[id(home), name] = _entry(home, name)
        self._owners.append((function, None))
        yield from vars(function).items()
        yield from (function.__kwdefaults__ or {}).items()
        arguments = reversed(code.co_varnames[: code.co_argcount])
        yield from zip(arguments, reversed(function.__defaults__ or ()), strict=False)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is still empty.
                yield name, cell.cell_contents
                if name in names_in(code, "STORE_DEREF"):
                    place = _variable(cell, "cell_contents")._replace(name=name)
                    self._places[id(cell), name] = place
        names = sorted({name for inner in codes_in(code) for name in inner.co_names})
        homes = [home]
        for namespace in homes:
            for name in filter(namespace.__contains__, names):
                yield name, (value := namespace[name])
                is_module = issubclass(type(value), types.ModuleType)
                if is_module and is_own(vars(value)) and all(vars(value) is not h for h in homes):
                    homes.append(vars(value))
                    self._owners.append((vars(value), None))


def _mark(value: Any) -> Any:
    if isinstance(value, int | float | str | np.number):
        return repr(value)
    return _values(value) if _is_small(value) else id(value)


def _is_small(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        is_usual = value.layout is torch.strided and not (value.requires_grad or value.is_meta)
        return is_usual and value.numel() <= _LARGE
    return isinstance(value, np.ndarray) and value.size <= _LARGE and value.flags.writeable


def _values(array: Any) -> bytes:
    if isinstance(array, torch.Tensor):
        array = array.as_subclass(torch.Tensor).to("cpu", torch.complex128).numpy()
    return array.tobytes()


def _entry(table: dict[str, Any], name: str) -> _Place:
    first = table.get(name, _UNSET)
    back = (
        partial(table.pop, name, None) if first is _UNSET else partial(table.update, {name: first})
    )
    return _Place(name, lambda: _mark(table.get(name, _UNSET)), back)


def _variable(owner: Any, name: str, whole: Any = None) -> _Place:
    table = owner if type(owner) is dict else getattr(owner, "__dict__", None)
    if type(table) is dict:
        return _entry(table, name)._replace(whole=whole)

    def read() -> Any:
        return getattr(owner, name, _UNSET) if table is None else table.get(name, _UNSET)

    def put_back() -> None:
        if read() is not first:
            delattr(owner, name) if first is _UNSET else setattr(owner, name, first)

    first = read()
    return _Place(name, lambda: _mark(read()), put_back, whole)


def _array(name: str, item: Any) -> _Place:
    def put_back() -> None:
        if _values(item) != _values(first):
            item[...] = first

    first = item.clone() if isinstance(item, torch.Tensor) else item.copy()
    return _Place(name, partial(_values, item), put_back)


def _container(name: str, item: Any) -> _Place:
    def entries() -> list[Any]:
        return [*item, *item.values()] if isinstance(item, dict) else [*item]

    def put_back() -> None:
        if [*map(id, entries())] != [*map(id, before)]:
            item.clear()
            if isinstance(item, dict):
                for key, value in zip(before, before[len(before) // 2 :], strict=False):
                    item[key] = value
            else:
                (item.update if isinstance(item, set) else item.extend)(before)

    before = entries()
    return _Place(
        name, lambda: len(item) if len(item) > _LONG else [*map(_mark, entries())], put_back
    )


def _cache(function: Any) -> _Place:
    was_empty = not function.cache_info().currsize
    clear = function.cache_clear if was_empty else lambda: None
    return _Place(function.__name__, lambda: function.cache_info().currsize, clear)
