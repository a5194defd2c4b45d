"""DP-SGD under DDP: each process clips its own patients, and only the first adds noise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import distributed

from medpriv.support.errors import MedprivError

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that train together."""

    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def shard(self) -> slice:
        return slice(self.rank, None, self.count)

    def from_all(self, work: Callable[[], _Result]) -> list[_Result]:
        """Run ``work`` in every process, and give each all the results or the first refusal."""
        if self.count == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.count
        try:
            distributed.all_gather_object(outcomes, work())
        except MedprivError as error:
            distributed.all_gather_object(outcomes, error)
        for outcome in outcomes:
            if isinstance(outcome, MedprivError):
                raise outcome
        return outcomes

    def from_first(self, work: Callable[[], _Result]) -> _Result:
        """Run ``work`` in the first process, and give all of them its result or its refusal."""
        return cast(_Result, self.from_all(lambda: None if self.rank else work())[0])

    def add_to_first(self, total: torch.Tensor) -> None:
        if self.count > 1:
            on_device = total.to(self.device)
            distributed.reduce(on_device, 0)
            total.copy_(on_device)

    def copy_from_first(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.to(self.device)
        if self.count > 1:
            distributed.broadcast(tensor, 0)
        return tensor
