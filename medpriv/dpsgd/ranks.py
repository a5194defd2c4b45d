"""DP-SGD under DDP: each process clips its own patients, and only the first adds noise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from lightning.pytorch.strategies import Strategy
from torch import distributed

from medpriv._errors import MedprivError

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Ranks:
    strategy: Strategy
    rank: int
    count: int

    @property
    def shard(self) -> slice:
        return slice(self.rank, None, self.count)

    def from_first(self, work: Callable[[], _Result]) -> _Result:
        """Run ``work`` in the first process, and give all of them its result or its refusal."""
        if self.count == 1:
            return work()
        outcome: _Result | MedprivError | None = None
        if self.rank == 0:
            try:
                outcome = work()
            except MedprivError as error:
                outcome = error
        outcome = self.strategy.broadcast(outcome)
        if isinstance(outcome, MedprivError):
            raise outcome
        return outcome  # type: ignore[return-value]

    def require_equal(self, value: str, what: str) -> None:
        if self.count > 1:
            values = [""] * self.count
            distributed.all_gather_object(values, value)
            if len(set(values)) > 1:
                raise MedprivError(f"Every process must have the same {what}.")

    def add_to_first(self, total: torch.Tensor) -> None:
        if self.count > 1:
            on_device = total.to(self.strategy.root_device)
            distributed.reduce(on_device, 0)
            total.copy_(on_device)

    def copy_from_first(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.to(self.strategy.root_device)
        if self.count > 1:
            distributed.broadcast(tensor, 0)
        return tensor
