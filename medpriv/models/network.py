"""Building a network of any kind, and reading its output."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib import import_module
from types import ModuleType

import torch

from medpriv.models.settings import NetworkSpec
from medpriv.support.errors import MedprivError
from medpriv.volumes.scans import Task


def kind_of(spec: NetworkSpec) -> ModuleType:
    return import_module(f"medpriv.models.networks.{spec.kind}")


def build_network(spec: NetworkSpec, task: Task, seed: int = 0) -> torch.nn.Module:
    kind = kind_of(spec)  # Imported first, because an import may draw random numbers.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return kind.build(spec, task)


def count_weights(spec: NetworkSpec, task: Task) -> int:
    """Count a network's weights without allocating them."""
    kind = kind_of(spec)
    with torch.device("meta"):
        return sum(weight.numel() for weight in kind.build(spec, task).parameters())


def freeze(network: torch.nn.Module, layers: Sequence[str]) -> list[torch.nn.Parameter]:
    """Train all but the named layers from now on. Return the weights that are trained."""
    weights = dict(network.requires_grad_().named_parameters())
    for layer in layers:
        if not (named := [n for n in weights if fnmatchcase(f"{n}.", f"{layer}.*")]):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[0] for name in weights))
            raise MedprivError(f"training.freeze names {layer}, but the layers are: {known}.")
        for name in named:
            weights[name].requires_grad_(False)
    if not (trained := [weight for weight in weights.values() if weight.requires_grad]):
        raise MedprivError("training.freeze leaves no layer to train.")
    return trained


def class_probabilities(logits: torch.Tensor, task: Task) -> torch.Tensor:
    """Return a batch's probabilities without the background's channel."""
    return logits.sigmoid() if task.uses_sigmoid else logits.softmax(1)[:, 1:]


def channels_last(batch: torch.Tensor) -> torch.Tensor:
    """Use the memory layout in which convolutions are fastest."""
    layout = torch.channels_last if batch.ndim == 4 else torch.channels_last_3d
    return batch.contiguous(memory_format=layout)
