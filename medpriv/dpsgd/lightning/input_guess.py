"""A guess at what a step feeds its network, which saves running the step to find out.

Most steps pass on one tensor of the batch as it is. A wrong guess costs only time: the step is
handed its output only for the input that it gives, and is otherwise computed alone.
"""

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from monai.data import MetaTensor

from medpriv.dpsgd.gradients import plain


class InputGuess:
    """Remembers where in a batch one fit's input lay, until that proves wrong once."""

    def __init__(self) -> None:
        #: For each shape of input that the network has been given, its keys in the batch.
        self._places: dict[torch.Size, tuple[Hashable, ...]] = {}
        self._is_trusted = True

    def of(self, batch: Any) -> torch.Tensor | None:
        places = self._places
        return next((t for keys, t in _tensors(batch) if places.get(t.shape) == keys), None)

    def learn(self, batch: Any, inputs: torch.Tensor) -> None:
        if not self._is_trusted:
            return
        for keys, tensor in _tensors(batch):
            if tensor.shape == inputs.shape and tensor.to(inputs.device).equal(inputs):
                self._places[inputs.shape] = keys
                return
        self.give_up()

    def give_up(self) -> None:
        self._places, self._is_trusted = {}, False


def _tensors(
    batch: Any, keys: tuple[Hashable, ...] = ()
) -> Iterator[tuple[tuple[Hashable, ...], torch.Tensor]]:
    """Only built-in containers are opened, since others would run the user's code uncopied."""
    if type(batch) in (dict, list, tuple):
        for key, part in batch.items() if type(batch) is dict else enumerate(batch):
            if type(key) in (str, int):
                yield from _tensors(part, (*keys, key))
    elif type(batch) in (torch.Tensor, MetaTensor):
        tensor = plain(batch)
        if tensor.dtype == torch.float32 and tensor.layout is torch.strided:
            yield keys, tensor.detach()
