"""Zeroed entries in the lists and metrics that ``training_step`` would have filled.

A hook that averages step outputs would fail on an empty list, so each step adds one blank entry.
What such an entry looks like is learned by running the step on a made-up batch. It therefore says
nothing about what any patient's step collected.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from monai.metrics import Cumulative

from medpriv.dpsgd.lightning.made_up import MOST_CHANNELS

#: Every blank by its ID. Steps never see them, even in a later fit or another module.
BLANKS: dict[int, Any] = {}
#: The attribute names and keys that lead from the module to a list or metric.
_Path = tuple[Hashable, ...]
_BUILT_IN = frozenset(vars(LightningModule()))
_HOLDERS = (torch.nn.Module, Cumulative, dict, list, tuple)


class Blanks:
    """One fit's blank entries, for each place in the module that a step adds to."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._entries: dict[_Path, Any] = {}
        self._tried: set[_Path] = set()

    def unknown(self) -> list[_Path]:
        """Return the places to try. An empty one is tried again, as a step may fill it later."""
        return [
            path
            for path, place in _places(self._module, (), set())
            if path not in self._entries and not (path in self._tried and len(place))
        ]

    def learn(self, paths: list[_Path], copy: torch.nn.Module, step: Callable[[], Any]) -> bool:
        """Run ``step`` on a copy of the module, and note what it adds. Tell whether it ran."""
        self._tried.update(paths)
        before = {path: _length(_follow(self._module, path)) for path in paths}
        has_run = False
        with suppress(Exception):  # A step need not accept a made-up batch.
            step()
            has_run = True
        for path in paths:
            with suppress(Exception):  # The step has removed the place, or it cannot be copied.
                if _length(place := _follow(copy, path)) > before[path]:
                    self._note(path, place)
        return has_run

    def add(self) -> None:
        for path, entry in self._entries.items():
            with suppress(LookupError, AttributeError):  # A hook has removed the place.
                place = _follow(self._module, path)
                if isinstance(place, list):
                    place.append(entry)
                elif isinstance(place, Cumulative):
                    # This goes round ``append``, in which a subclass might count.
                    pairs = zip(place._buffers or [[] for _ in entry], entry, strict=False)
                    Cumulative.reset(place)
                    place._buffers = [[*rows, row] for rows, row in pairs]

    def _note(self, path: _Path, place: Any) -> None:
        if isinstance(place, Cumulative):
            last = (rows[-1] for rows in place._buffers or ())
            self._entries[path] = [_remember(torch.zeros(r.shape, device=r.device)) for r in last]
        elif (entry := _zeros_like(place[-1])) is not _zeros_like(place[-1]):
            self._entries[path] = _remember(entry)
        elif isinstance(entry, int | np.bool_):
            # Python has only one integer zero, which could not be told from the user's own.
            self._entries[path] = _remember(_zeros_like(0.0))


def _places(value: Any, path: _Path, seen: set[int]) -> Iterator[tuple[_Path, Any]]:
    if not isinstance(value, _HOLDERS) or id(value) in seen:
        return
    seen.add(id(value))
    parts: Mapping[Any, Any] = {}
    if isinstance(value, list | Cumulative):
        yield path, value
    if isinstance(value, torch.nn.Module):
        own = {name: part for name, part in vars(value).items() if name not in _BUILT_IN}
        parts = own | dict(value.named_children())
    elif isinstance(value, dict):
        parts = value
    elif isinstance(value, list | tuple):
        parts = {at: item for at, item in enumerate(value) if isinstance(item, Cumulative)}
    for key, part in parts.items():
        yield from _places(part, (*path, key), seen)


def _follow(module: torch.nn.Module, path: _Path) -> Any:
    def step(owner: Any, key: Any) -> Any:
        return getattr(owner, key) if isinstance(owner, torch.nn.Module) else owner[key]

    return reduce(step, path, module)


def _length(place: Any) -> int:
    entries = (place._buffers or [[]])[0] if isinstance(place, Cumulative) else place
    return sum(id(entry) not in BLANKS for entry in entries)


def _remember(entry: Any) -> Any:
    BLANKS[id(entry)] = entry
    return entry


def _zeros_like(item: Any) -> Any:
    """Keep the form and the channels, but no count of scans and no size of an image."""
    if isinstance(item, dict):
        return {key: _zeros_like(value) for key, value in item.items()}
    if type(item) in (list, tuple):
        return type(item)(map(_zeros_like, item[:1] if isinstance(item, list) else item))
    if isinstance(item, tuple) and hasattr(item, "_make"):
        return item._make(map(_zeros_like, item))
    if isinstance(item, torch.Tensor | np.ndarray):
        shape = [n if axis == 1 and n <= MOST_CHANNELS else 1 for axis, n in enumerate(item.shape)]
        if isinstance(item, np.ndarray):
            return np.zeros(shape, item.dtype)
        return torch.zeros(shape, dtype=item.dtype, device=item.device)
    plain = isinstance(item, np.generic) or type(item) in (bool, int, float, str)
    return type(item)() if plain else None
