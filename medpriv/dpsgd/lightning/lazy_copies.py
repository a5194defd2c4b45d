"""Copies of large objects, whose attributes are copied only when a step reads them."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, Self

import torch
from lightning import Callback
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, Dataset

from medpriv.dpsgd.seeding import is_users
from medpriv.support.errors import MedprivError

#: Copies an attribute, given its name and its real value.
CopyAttribute = Callable[[str, Any], Any]
_LATER = "_medpriv_later"
_VIEWED = (
    *(Callback, DataLoader, Dataset, torch.fx.Graph),
    *(torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
)
_VIEWED_PACKAGES = tuple(
    f"lightning.pytorch.{name}." for name in ("trainer", "loops", "strategies", "plugins")
)
_LOGGING_PACKAGES = (
    *("loguru.", "structlog.", "tqdm.", "rich.console", "rich.progress"),
    *("torch.utils.tensorboard.", "tensorboardX.", "wandb.sdk.wandb_run", "mlflow.tracking."),
)
_COLLECTIVES = ("all_gather", "barrier", "broadcast", "reduce", "reduce_boolean_decision")


@cache
def lazy_class(kind: type) -> type:
    """Return a subclass whose instances can be given attributes with ``postpone``."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind)(kind.__name__, (kind,), {"__getattr__": _read, **names})


def _read(instance: Any, name: str) -> Any:
    later, copy = vars(instance).get(_LATER, ({}, None))
    if name in later:
        vars(instance)[name] = copy(name, later[name])
        del later[name]
        return vars(instance)[name]
    return getattr(type(instance).__base__, "__getattr__", object.__getattribute__)(instance, name)


def postpone(instance: Any, attributes: dict[str, Any], copy: CopyAttribute) -> None:
    vars(instance)[_LATER] = attributes, copy


def is_viewed(kind: type) -> bool:
    return issubclass(kind, _VIEWED) or kind.__module__.startswith(_VIEWED_PACKAGES)


def is_muted(kind: type) -> bool:
    return kind.__module__.startswith(_LOGGING_PACKAGES)


class Muted:
    """Stands for a logger, a progress bar or the like, and passes nothing on."""

    def __getattr__(self, name: str) -> Self:
        return self

    def __call__(self, *arguments: Any, **keywords: Any) -> Self:
        return self


class View:
    """Stands for the Trainer, a dataset or the like. What is written to it stays in the view."""

    def __init__(self, real: Any, copy: CopyAttribute, *, is_readable: bool) -> None:
        self.__real, self.__copy, self.__is_readable = real, copy, is_readable

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_View__"):  # The step has ended.
            raise AttributeError(name)
        if name in _COLLECTIVES and isinstance(self.__real, DDPStrategy):
            raise MedprivError(
                f"training_step calls {name}, which would mix the patients of several processes. "
                "Compute the loss from the batch alone."
            )
        home = next((base for base in type(self.__real).__mro__ if name in vars(base)), object)
        own = getattr(home, name, None) if is_users(home.__module__) else None
        # The user's own property may keep something, so it runs on the view.
        if isinstance(own, property | cached_property) and name not in vars(self.__real):
            return own.__get__(self)
        vars(self)[name] = self.__copy(name, getattr(self.__real, name))
        return vars(self)[name]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__real)

    def __bool__(self) -> bool:
        return bool(self.__real)

    def __len__(self) -> int:
        return len(self.__real)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return type(self.__real).__call__(self, *arguments, **keywords)

    def __getitem__(self, index: Any) -> Any:
        if self.__is_readable:
            return type(self.__real).__getitem__(self, index)
        raise MedprivError(
            f"training_step reads from a {type(self.__real).__name__}, which could mix patients. "
            "Compute the loss from the batch alone, and add public data in the dataset."
        )
