"""Undoing what a private forward pass leaves behind in a module.

A running mean that one patient updates would be saved raw, and would change the next patient's
gradient. So buffers, metrics and plain attributes are put back after every patient.
"""

from collections import deque
from typing import Any

import numpy as np
import torch
from monai.metrics import Cumulative

from medpriv._errors import MedprivError
from medpriv.dpsgd.known_networks import is_stateless

_BUILT_IN = frozenset(vars(torch.nn.Module())) - {"_buffers", "_parameters", "_modules"}

#: By an attribute's owner and name, the zeroed entry that stands in for what a step collects there.
Blanks = dict[tuple[int, Any], Any]


class ModuleState:
    """A module as it was before a lot. ``blanks`` is kept from one lot to the next."""

    def __init__(self, module: torch.nn.Module, blanks: Blanks) -> None:
        self._module, self._blanks = module, blanks
        self._parameters = [(p, p.detach().clone()) for p in module.parameters()]
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._collections: dict[tuple[int, Any], tuple[Any, list[Any]]] = {}
        self._metrics: dict[tuple[int, Any], Cumulative] = {}
        self._arrays: list[tuple[Any, Any]] = []
        self._seen: set[int] = set()
        for part in module.modules():
            if not is_stateless(part):
                attributes = vars(part)
                self._dicts.append((attributes, dict(attributes)))
                for name in attributes.keys() - _BUILT_IN:
                    self._watch(attributes[name], (id(part), name))
            elif part._buffers:
                self._watch(part._buffers, (id(part), "_buffers"))

    def restore(self) -> None:
        for place, metric in self._metrics.items():
            if place not in self._blanks and metric._buffers:
                self._blanks[place] = [torch.zeros(buffer[-1].shape) for buffer in metric._buffers]
        for current, saved in self._dicts:
            current.update(saved)
            if len(current) > len(saved):
                for name in current.keys() - saved.keys():
                    del current[name]
        for place, (items, before) in self._collections.items():
            if isinstance(items, list) and len(items) > len(before) and place not in self._blanks:
                self._blanks[place] = _blank(items[-1])
            items.clear()
            (items.update if isinstance(items, set) else items.extend)(before)
        for array, value in self._arrays:
            if isinstance(array, np.ndarray):
                array[...] = value
            elif not torch.equal(array, value):
                array.data = value.clone()

    def finish(self) -> None:
        """End the lot, refusing a module that wrote to its own weights."""
        self.restore()
        changed = [(p, value) for p, value in self._parameters if not _same(p, value)]
        for parameter, value in changed:
            parameter.data.copy_(value)
        if changed or [*map(id, self._module.parameters())] != [id(p) for p, _ in self._parameters]:
            raise MedprivError(
                "training_step changed the module's parameters, which would store private data "
                "without noise. Leave all updates to the optimizer."
            )
        device = self._parameters[0][0].device
        # Hooks that average step outputs at the end of an epoch would fail on finding none.
        for place, blank in self._blanks.items():
            if place in self._metrics:
                self._metrics[place].append(*(part.to(device) for part in blank))
            elif place in self._collections and place[1] is not None:
                self._collections[place][0].append(blank)

    def _watch(self, value: Any, place: tuple[int, Any]) -> None:
        if id(value) in self._seen or isinstance(value, torch.nn.Parameter):
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor):
            self._arrays.append((value, value.detach().clone()))
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self._arrays.append((value, value.copy()))
        elif isinstance(value, Cumulative):
            self._metrics[place] = value
            self._watch(vars(value), place)
        elif isinstance(value, dict):
            self._dicts.append((value, dict(value)))
            for name, item in value.items():
                self._watch(item, (id(value), name))
        elif isinstance(value, list | tuple | deque | set):
            if not isinstance(value, tuple):
                self._collections[place] = (value, list(value))
            for item in value:
                self._watch(item, (id(item), None))


def _same(parameter: torch.Tensor, value: torch.Tensor) -> bool:
    return torch.equal(parameter, value) or torch.allclose(parameter, value, 0, 0, equal_nan=True)


def _blank(item: Any) -> Any:
    """Return zeros like ``item``, for a batch of one: its length would count a patient's scans."""
    if isinstance(item, dict):
        return {key: _blank(value) for key, value in item.items()}
    if type(item) in (list, tuple):
        return type(item)(map(_blank, item))
    if isinstance(item, torch.Tensor | np.ndarray):
        shape = (1, *item.shape[1:])[: item.ndim]
        if isinstance(item, np.ndarray):
            return np.zeros(shape, item.dtype)
        return torch.zeros(shape, dtype=item.dtype, device=item.device)
    return type(item)() if isinstance(item, np.generic | float | int | str) else None
