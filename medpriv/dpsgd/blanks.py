"""Zeroed stand-ins for what ``training_step`` collects in lists and metrics.

Hooks that average step outputs at the end of an epoch would fail on finding none. Whether a step
collects may depend on a patient, so only hooks see the stand-ins, and no other patient's step does.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from monai.metrics import Cumulative

#: A module's ID, and the attribute and dict keys that lead from it to a value.
Place = tuple[Hashable, ...]
_MOST_CHANNELS = 16  # A longer second axis is taken for an image's height.


@dataclass
class Blanks:
    """One module's stand-ins. Each is told from other entries by its identity."""

    _entries: dict[Place, Any] = field(default_factory=dict)
    _hidden: dict[Place, Any] = field(default_factory=dict)

    def hide_in_list(self, place: Place, items: list[Any]) -> None:
        if place in self._entries:
            self._hidden[place] = list(items)
            items[:] = [item for item in items if item is not self._entries[place]]

    def note_list(self, place: Place, items: list[Any], before: list[Any]) -> None:
        if len(items) > len(before) and place not in self._entries:
            entry = _zeros_like(items[-1])
            if entry is not _zeros_like(items[-1]):
                self._entries[place] = entry
            elif isinstance(entry, int | np.bool_):  # Like None and "", these zeros are shared.
                self._entries[place] = _zeros_like(0.0)

    def show_in_list(self, place: Place, items: list[Any]) -> None:
        if place in self._entries:
            items[:] = [*self._hidden.pop(place, items), self._entries[place]]

    def hide_in_metric(self, place: Place, metric: Cumulative) -> None:
        self._hidden[place], blank = metric._buffers, [*map(id, self._entries.get(place, ()))]
        kept = [[row for row in rows if id(row) not in blank] for rows in metric._buffers or ()]
        _fill(metric, kept if any(kept) else None)

    def note_metric(self, place: Place, metric: Cumulative) -> None:
        known = self._hidden[place] or [[]]
        if (
            place not in self._entries
            and metric._buffers
            and len(metric._buffers[0]) > len(known[0])
        ):
            last = (rows[-1] for rows in metric._buffers)
            self._entries[place] = [torch.zeros(row.shape, device=row.device) for row in last]

    def show_in_metric(self, place: Place, metric: Cumulative) -> None:
        buffers = self._hidden.pop(place)
        if blank := self._entries.get(place):
            pairs = zip(buffers or [[] for _ in blank], blank, strict=False)
            buffers = [[*rows, row] for rows, row in pairs]
        _fill(metric, buffers)


_KNOWN: WeakKeyDictionary[torch.nn.Module, Blanks] = WeakKeyDictionary()


def blanks_of(module: torch.nn.Module) -> Blanks:
    """Stand-ins stay in the module after a fit, so the next fit must know them too."""
    return _KNOWN.setdefault(module, Blanks())


def _fill(metric: Cumulative, buffers: Any) -> None:
    """Go round ``append``, in which a subclass might count."""
    Cumulative.reset(metric)
    metric._buffers = buffers


def _zeros_like(item: Any) -> Any:
    """Keep the form and the channels, but no count of scans and no size of an image."""
    if isinstance(item, dict):
        return {key: _zeros_like(value) for key, value in item.items()}
    if type(item) in (list, tuple):
        return type(item)(map(_zeros_like, item[:1] if isinstance(item, list) else item))
    if isinstance(item, tuple) and hasattr(item, "_make"):
        return item._make(map(_zeros_like, item))
    if isinstance(item, torch.Tensor | np.ndarray):
        shape = [n if axis == 1 and n <= _MOST_CHANNELS else 1 for axis, n in enumerate(item.shape)]
        if isinstance(item, np.ndarray):
            return np.zeros(shape, item.dtype)
        return torch.zeros(shape, dtype=item.dtype, device=item.device)
    plain = isinstance(item, np.generic) or type(item) in (bool, int, float, str)
    return type(item)() if plain else None
