"""Zeroed stand-ins for what ``training_step`` collects in lists and metrics.

Hooks that average step outputs at the end of an epoch would fail on finding none. Whether a step
collects may depend on a patient, so only hooks see the stand-ins, and no other patient's step does.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from monai.metrics import Cumulative

#: A module's ID, and the attribute and dict keys that lead from it to a value.
Place = tuple[Hashable, ...]
_MOST_CHANNELS = 16  # A longer second axis is taken for an image's height.
# Every stand-in by its ID. They outlive a fit, perhaps in another module, and must stay hidden.
_MADE: dict[int, Any] = {}


@dataclass
class Blanks:
    """One fit's stand-ins. Each is told from other entries by its identity."""

    _entries: dict[Place, Any] = field(default_factory=dict)
    _hidden: dict[Place, Any] = field(default_factory=dict)

    def hide_in_list(self, place: Place, items: list[Any]) -> None:
        self._hidden[place] = list(items)
        items[:] = _without_stand_ins(items)

    def note_list(self, place: Place, items: list[Any], before: list[Any]) -> None:
        if len(items) > len(before) and place not in self._entries:
            entry = _zeros_like(items[-1])
            if entry is not _zeros_like(items[-1]):
                self._entries[place] = _remember(entry)
            elif isinstance(entry, int | np.bool_):  # Like None and "", these zeros are shared.
                self._entries[place] = _remember(_zeros_like(0.0))

    def show_in_list(self, place: Place, items: list[Any]) -> None:
        items[:] = self._hidden.pop(place)
        if place in self._entries:
            items.append(self._entries[place])

    def hide_in_metric(self, place: Place, metric: Cumulative) -> None:
        self._hidden[place] = metric._buffers
        kept = [_without_stand_ins(rows) for rows in metric._buffers or ()]
        _fill(metric, kept if any(kept) else None)

    def note_metric(self, place: Place, metric: Cumulative) -> None:
        if place in self._entries or not metric._buffers:
            return
        before = _without_stand_ins((self._hidden[place] or [[]])[0])
        if len(metric._buffers[0]) > len(before):
            last = (rows[-1] for rows in metric._buffers)
            self._entries[place] = [_remember(torch.zeros(r.shape, device=r.device)) for r in last]

    def show_in_metric(self, place: Place, metric: Cumulative) -> None:
        buffers = self._hidden.pop(place)
        if blank := self._entries.get(place):
            pairs = zip(buffers or [[] for _ in blank], blank, strict=False)
            buffers = [[*rows, row] for rows, row in pairs]
        _fill(metric, buffers)


def _remember(entry: Any) -> Any:
    _MADE[id(entry)] = entry
    return entry


def _without_stand_ins(items: list[Any]) -> list[Any]:
    return [item for item in items if id(item) not in _MADE]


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
