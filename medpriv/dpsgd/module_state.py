"""Undoing what a private forward pass leaves behind in a module.

A running mean that one patient updates would be saved raw, and would change the next patient's
gradient. So buffers, hooks, metrics and plain attributes are put back after every patient.
"""

from collections import deque
from operator import is_not
from typing import Any

import numpy as np
import torch
from monai.metrics import Cumulative, CumulativeAverage

from medpriv._errors import MedprivError
from medpriv.dpsgd.blanks import Blanks, Place
from medpriv.dpsgd.known_networks import HOOKS

_BUILT_IN = frozenset(vars(torch.nn.Module())) - {"_buffers", "_parameters", "_modules", *HOOKS}
_IMMUTABLE = frozenset({bool, int, float, str, type(None)})


class ModuleState:
    """A module as it was before a lot."""

    def __init__(self, module: torch.nn.Module, blanks: Blanks) -> None:
        self._module, self._blanks = module, blanks
        self._parameters: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._empty_dicts: list[dict[Any, Any]] = []  # Most are, and these are quick to restore.
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._collections: list[tuple[Any, list[Any]]] = []
        self._lists: dict[Place, tuple[list[Any], list[Any]]] = {}
        self._metrics: dict[Place, Cumulative] = {}
        self._arrays: list[tuple[Any, Any]] = []
        self._seen: set[int] = set()
        self._watch(module)
        self._outline = _outline(module)

    def restore(self) -> None:
        for place, metric in self._metrics.items():
            self._blanks.note_metric(place, metric)
        for place, (items, before) in self._lists.items():
            self._blanks.note_list(place, items, before)
        for filled in filter(None, self._empty_dicts):
            filled.clear()
        for current, saved in self._dicts:
            _restore_dict(current, saved)
        for items, before in self._collections:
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
        if changed or _outline(self._module) != self._outline:
            raise MedprivError(
                "training_step changed the module's parameters or their hooks, which would store "
                "private data without noise. Leave all updates to the optimizer, and update an "
                "averaged copy of the weights in on_train_batch_end."
            )
        for place, metric in self._metrics.items():
            self._blanks.show_in_metric(place, metric)
        for place, (items, _) in self._lists.items():
            self._blanks.show_in_list(place, items)

    def _watch(self, value: Any, place: Place = ()) -> None:
        """Only what has a ``place`` gets stand-ins."""
        if type(value) in _IMMUTABLE or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if torch.nn.parameter.is_lazy(value):
            raise MedprivError(
                "The module has a lazy layer, which a patient would shape and initialise. "
                "Run it once on random numbers before fit."
            )
        if isinstance(value, torch.nn.Parameter):
            self._parameters.append((value, value.detach().clone()))
        elif isinstance(value, torch.Tensor):
            self._arrays.append((value, value.detach().clone()))
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self._arrays.append((value, value.copy()))
        elif isinstance(value, torch.nn.Module):
            attributes = vars(value)
            self._dicts.append((attributes, dict(attributes)))
            for name in attributes.keys() - _BUILT_IN:
                self._watch(attributes[name], (id(value), name))
            if isinstance(value, torch.jit.ScriptModule):  # Its tensors are not in its attributes.
                self._parameters += [(p, p.detach().clone()) for p in value.parameters()]
                self._watch(tuple(value.buffers()))
        elif isinstance(value, Cumulative | CumulativeAverage):
            if place and isinstance(value, Cumulative):
                self._blanks.hide_in_metric(place, value)
                self._metrics[place] = value
            self._watch(vars(value))
        elif isinstance(value, dict) and not value:
            self._empty_dicts.append(value)
        elif isinstance(value, dict):
            self._dicts.append((value, dict(value)))
            for name, item in value.items():
                self._watch(item, place and (*place, name))
        elif isinstance(value, list | tuple | deque | set):
            if place and isinstance(value, list):
                self._blanks.hide_in_list(place, value)
                self._lists[place] = (value, list(value))
            if not isinstance(value, tuple):
                self._collections.append((value, list(value)))
            for index, item in enumerate(value):
                self._watch(item, (*place, index) if place and isinstance(item, Cumulative) else ())


def _restore_dict(current: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if type(current) is dict:
        current.update(saved)
    else:  # A Counter's update would add, and a frozen dict's would fail.
        for name, value in saved.items():
            if name not in current or dict.__getitem__(current, name) is not value:
                current[name] = value
    if len(current) > len(saved):
        for name in current.keys() - saved.keys():
            del current[name]
    if any(map(is_not, current, saved)):  # A cache's order can recall a patient.
        for name, value in saved.items():
            del current[name]
            current[name] = value


def _outline(module: torch.nn.Module) -> list[tuple[int, int]]:
    return [(id(p), len(p._backward_hooks or ())) for p in module.parameters()]


def _same(parameter: torch.Tensor, value: torch.Tensor) -> bool:
    value = value.to(parameter)  # A step may move a frozen teacher to its device.
    return torch.equal(parameter, value) or torch.allclose(parameter, value, 0, 0, equal_nan=True)
