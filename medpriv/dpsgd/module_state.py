"""Undoing what a private forward pass leaves behind in a module.

A running mean that one patient updates would be saved raw, and would change the next patient's
gradient. So buffers and plain attributes are put back after every patient.
"""

from collections import deque
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection

from medpriv._errors import MedprivError
from medpriv.dpsgd.known_networks import is_stateless

_BUILT_IN = frozenset(vars(torch.nn.Module())) - {"_buffers"}


class ModuleState:
    """A module as it was before a lot."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._parameters = [(p, p.detach().clone()) for p in module.parameters()]
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._lists: list[tuple[Any, list[Any]]] = []
        self._tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._appended: dict[int, Any] = {}
        self._seen: set[int] = set()
        for part in module.modules():
            attributes = vars(part)
            if is_stateless(part):
                if attributes["_buffers"]:
                    self._watch(attributes["_buffers"])
                continue
            self._dicts.append((attributes, dict(attributes)))
            for name in attributes.keys() - _BUILT_IN:
                self._watch(attributes[name])

    def restore(self) -> None:
        for current, saved in self._dicts:
            current.update(saved)
            if len(current) > len(saved):
                for name in current.keys() - saved.keys():
                    del current[name]
        for items, before in self._lists:
            if len(items) > len(before):
                self._appended[id(items)] = _blank(items[-1])
            items.clear()
            items.extend(before)
        for tensor, value in self._tensors:
            tensor.data = value.clone() if tensor.shape != value.shape else tensor.data.copy_(value)

    def finish(self) -> None:
        """End the lot, refusing a module that wrote to its own weights."""
        self.restore()
        changed = [(p, value) for p, value in self._parameters if not _same(p, value)]
        for parameter, value in changed:
            parameter.data.copy_(value)
        if changed:
            raise MedprivError(
                "training_step changed the module's parameters, which would store private data "
                "without noise. Leave all updates to the optimizer."
            )
        # Hooks that average a list of step outputs at the end of an epoch fail on an empty one.
        for items, _ in self._lists:
            if id(items) in self._appended:
                items.append(self._appended[id(items)])

    def _watch(self, value: object) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor):
            if not isinstance(value, torch.nn.Parameter):
                self._tensors.append((value, value.detach().clone()))
        elif isinstance(value, dict):
            self._dicts.append((value, dict(value)))
            for item in value.values():
                self._watch(item)
        elif isinstance(value, list | deque):
            self._lists.append((value, list(value)))


def _same(parameter: torch.Tensor, value: torch.Tensor) -> bool:
    return torch.equal(parameter, value) or torch.allclose(parameter, value, 0, 0, equal_nan=True)


def _blank(item: Any) -> Any:
    def zero(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.zeros(value.shape, dtype=value.dtype, device=value.device)
        return np.zeros_like(value) if isinstance(value, np.ndarray) else type(value)()

    return apply_to_collection(item, (torch.Tensor, np.ndarray, np.generic, float, int, str), zero)
