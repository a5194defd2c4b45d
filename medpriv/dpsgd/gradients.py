"""Each patient's whole gradient. Several patients may share one pass through a known network.

A known network treats the items of a batch separately, and each patient's loss is computed from
their own part of its output. So the result is that of one patient at a time, but faster.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import torch

from medpriv.dpsgd.layer_gradients import BatchedPass
from medpriv.dpsgd.lots import Patient
from medpriv.dpsgd.passes import keep_freed_memory, pass_size, places_for
from medpriv.support.errors import MedprivError

_MOST_IN_TURN = 16


class Block(NamedTuple):
    """Some patients' flat gradients, valid until the next block is asked for."""

    rows: torch.Tensor
    patients: list[int]


class FlatLayout:
    """Where each trainable parameter lies in a flat gradient."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self.parameters = [p for p in parameters if p.requires_grad]
        if not self.parameters:
            raise MedprivError("The module has no trainable parameters.")
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self.size = sum(self.sizes)
        self.device = self.parameters[0].device
        self._rows = torch.empty(0, self.size, device=self.device)

    def zeros(self, patients: int) -> torch.Tensor:
        """Return one row per patient. The memory is reused by the next call."""
        if len(self._rows) < patients:
            self._rows = self._rows.new_empty(patients, self.size)
        return self._rows[:patients].zero_()

    def split(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """View the last axis as the parameters' shapes."""
        parts = zip(flat.split(self.sizes, -1), self.parameters, strict=True)
        return [part.view(flat.shape[:-1] + parameter.shape) for part, parameter in parts]

    def add(self, gradients: Mapping[int, torch.Tensor | None], row: torch.Tensor) -> None:
        """Add gradients, given by their parameters' positions, to a flat one."""
        found = {at: plain(g).to_dense() for at, g in gradients.items() if g is not None}
        if found:
            parts = row.split_with_sizes(self.sizes)
            torch._foreach_add_([parts[at] for at in found], [g.flatten() for g in found.values()])


class _Waiting(NamedTuple):
    """A patient whose input to the network is known, and who waits for a pass to fill."""

    patient: Patient
    inputs: torch.Tensor


class Objective(ABC):
    """A loss whose value for one patient depends on that patient and the weights alone."""

    layout: FlatLayout
    #: A known network that patients may pass through together.
    network: torch.nn.Module | None
    #: For each parameter in ``layout``, the one that ``network`` computes with.
    network_parameters: Sequence[torch.Tensor | None]

    @abstractmethod
    def add_gradient(self, patient: Patient, row: torch.Tensor) -> None:
        """Compute the patient alone, and add their flat gradient to ``row``."""

    @abstractmethod
    def network_input(self, patient: Patient) -> torch.Tensor | None:
        """Return what the patient's loss feeds to ``network``, or ``None`` to compute it alone."""

    @abstractmethod
    def output_gradient(
        self, patient: Patient, inputs: torch.Tensor, output: torch.Tensor, row: torch.Tensor
    ) -> torch.Tensor | None:
        """Return the loss's gradient at the network's output, and add any other to ``row``."""

    def kept(self, patient: Patient) -> Patient:
        """Return the patient in memory that loading the next one cannot overwrite."""
        return patient

    def correct_pass(self) -> None:  # noqa: B027
        """Compute again any rows for which the pass that has just ended was not valid."""

    def gradients(self, lot: Iterable[Patient]) -> Iterator[Block]:
        keep_freed_memory()
        return self._in_turn(iter(lot)) if self.network is None else self._in_passes(lot)

    def _in_turn(self, lot: Iterator[Patient]) -> Iterator[Block]:
        """Compute each patient alone. Short gradients are quicker to clip several at a time."""
        most = max(1, min(_MOST_IN_TURN, pass_size(self.layout.device).weights // self.layout.size))
        for first in lot:
            rows, done = self.layout.zeros(most), []
            for row, patient in zip(rows, chain([first], lot), strict=False):
                self.add_gradient(patient, row)
                done.append(patient.index)
            yield Block(rows[: len(done)], done)

    def _in_passes(self, lot: Iterable[Patient]) -> Iterator[Block]:
        waiting: dict[torch.Size, list[_Waiting]] = {}
        for patient in lot:
            inputs = self.network_input(patient) if len(patient.batches) == 1 else None
            if inputs is None:
                yield self.alone(patient)
                continue
            waiting.setdefault(inputs.shape, []).append(_Waiting(self.kept(patient), inputs))
            if self._is_full(waiting):
                fullest = max(waiting, key=lambda shape: len(waiting[shape]) * shape.numel())
                yield self._together(waiting.pop(fullest))
        for group in waiting.values():
            yield self._together(group)

    def alone(self, patient: Patient) -> Block:
        rows = self.layout.zeros(1)
        self.add_gradient(patient, rows[0])
        return Block(rows, [patient.index])

    def _is_full(self, waiting: dict[torch.Size, list[_Waiting]]) -> bool:
        items = sum(len(group) * shape[0] for shape, group in waiting.items())
        if items == 1 and self.layout.device.type == "cpu":
            return False  # PyTorch convolves a lone item with a far slower kernel.
        voxels = sum(len(group) * shape.numel() // shape[1] for shape, group in waiting.items())
        weights = sum(map(len, waiting.values())) * self.layout.size
        most = pass_size(self.layout.device)
        return voxels >= most.voxels or weights >= most.weights

    def _together(self, group: list[_Waiting]) -> Block:
        assert self.network is not None
        rows = self.layout.zeros(places := places_for(len(group), group[0].inputs))
        pairs = zip(self.network_parameters, self.layout.split(rows), strict=True)
        slots = {id(parameter): slot for parameter, slot in pairs if parameter is not None}
        blanks = [torch.zeros_like(group[0].inputs)] * (places - len(group))
        inputs = torch.cat([*(entry.inputs for entry in group), *blanks])
        batched = BatchedPass(self.network, inputs, places, slots)
        at_outputs = torch.zeros_like(batched.output)
        outputs, slices = batched.output.detach().chunk(places), at_outputs.chunk(places)
        for entry, output, at_output, row in zip(group, outputs, slices, rows, strict=False):
            own = output.clone().requires_grad_()  # A view would expose the others' outputs.
            if (gradient := self.output_gradient(*entry, own, row)) is not None:
                at_output.copy_(plain(gradient))
        batched.backward(at_outputs)
        self.correct_pass()
        return Block(rows[: len(group)], [entry.patient.index for entry in group])


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Drop a MetaTensor's paths and headers."""
    return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)
