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


@dataclass
class Blanks:
    """Kept from one lot to the next."""

    entries: dict[Place, Any] = field(default_factory=dict)
    #: What each list held before it had any stand-in.
    _starts: dict[Place, list[Any]] = field(default_factory=dict)
    _hidden: dict[Place, Any] = field(default_factory=dict)

    def hide(self, place: Place, holder: list[Any] | Cumulative) -> None:
        if isinstance(holder, Cumulative):
            self._hidden[place] = dict(vars(holder))
            Cumulative.reset(holder)
        elif place in self._starts:
            self._hidden[place] = list(holder)
            holder[:] = self._starts[place]

    def note_list(self, place: Place, items: list[Any], before: list[Any]) -> None:
        if len(items) > len(before) and place not in self.entries:
            self.entries[place], self._starts[place] = _zeros_like(items[-1]), before

    def note_metric(self, place: Place, metric: Cumulative) -> None:
        if metric._buffers and place not in self.entries:
            self.entries[place] = [torch.zeros(buffer[-1].shape) for buffer in metric._buffers]

    def show(self, place: Place, holder: list[Any] | Cumulative, device: torch.device) -> None:
        """Undo ``hide``, and add this step's stand-in."""
        if isinstance(holder, Cumulative):
            vars(holder).update(self._hidden.pop(place))
            if place in self.entries:
                holder.append(*(part.to(device) for part in self.entries[place]))
        elif place in self._starts:
            holder[:] = [*self._hidden.pop(place, holder), self.entries[place]]


def _zeros_like(item: Any) -> Any:
    """Keep the form and the channels, but no count of scans and no size of an image."""
    if isinstance(item, dict):
        return {key: _zeros_like(value) for key, value in item.items()}
    if type(item) in (list, tuple):
        return type(item)(map(_zeros_like, item[:1] if isinstance(item, list) else item))
    if isinstance(item, torch.Tensor | np.ndarray):
        shape = [length if axis == 1 else 1 for axis, length in enumerate(item.shape)]
        if isinstance(item, np.ndarray):
            return np.zeros(shape, item.dtype)
        return torch.zeros(shape, dtype=item.dtype, device=item.device)
    return type(item)() if isinstance(item, np.generic | float | int | str) else None
