"""Building a network of any kind, and reading its output."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any, NamedTuple

import torch

from medpriv.models.inference import predict
from medpriv.models.settings import NetworkSpec
from medpriv.support.errors import MedprivError
from medpriv.volumes.scans import Task


class Kind(NamedTuple):
    """A kind of network: a module in ``networks``, which needs only the first two of these."""

    build: Callable[[NetworkSpec, Task], torch.nn.Module]
    describe: Callable[[NetworkSpec, Task], dict[str, Any]]
    #: The number of channels that it reads.
    inputs: Callable[[NetworkSpec, Task], int] = lambda spec, task: len(task.channels)
    #: Maps the network, one whole input, its patch and the task to class probabilities.
    predict: Callable[..., torch.Tensor] = predict


def kind_of(spec: NetworkSpec) -> Kind:
    module = vars(import_module(f"medpriv.models.networks.{spec.kind}"))
    return Kind(**{name: module[name] for name in Kind._fields if name in module})


def build_network(spec: NetworkSpec, task: Task, seed: int = 0) -> torch.nn.Module:
    kind = kind_of(spec)  # Imported first, because an import may draw random numbers.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return kind.build(spec, task)


def count_weights(spec: NetworkSpec, task: Task, frozen: Sequence[str] = ()) -> int:
    """Count the weights that a network trains, without allocating them."""
    kind = kind_of(spec)
    with torch.device("meta"):
        return sum(weight.numel() for weight in freeze(kind.build(spec, task), frozen))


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
