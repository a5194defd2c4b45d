"""Each patient's whole gradient, one patient at a time. This works for any network and loss."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from medpriv.dpsgd.lots import Patient


@dataclass(frozen=True)
class Objective:
    """The user's loss, and how to keep one patient's evaluation of it apart from the others'."""

    #: Moves a batch to the device and through the user's transfer hooks.
    transfer: Callable[[Any], Any]
    training_step: Callable[[Any], Any]
    #: Restores the module's state and seeds every generator.
    reset: Callable[[int], None]

    def on_device(self, patient: Patient) -> Patient:
        self.reset(patient.seed)
        return Patient(
            [self.transfer(batch) for batch in patient.batches], patient.seed ^ 1, patient.index
        )

    def losses(self, patient: Patient) -> Iterator[torch.Tensor]:
        """Yield the parts of the patient's mean loss over their batches. ``reset`` first."""
        for batch in patient.batches:
            output = self.training_step(batch)
            loss = output["loss"] if isinstance(output, Mapping) else output
            if loss is not None and loss.requires_grad:
                yield loss if len(patient.batches) == 1 else loss / len(patient.batches)


class Block(NamedTuple):
    """Some patients' flat gradients, valid until the next block is asked for."""

    rows: torch.Tensor
    patients: list[int]


class FlatLayout:
    """Where each parameter lies in a flat gradient."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self.parameters = list(parameters)
        self.sizes = [parameter.numel() for parameter in parameters]
        self.size = sum(self.sizes)
        self._rows = torch.empty(0, self.size, device=parameters[0].device)

    def zeros(self, patients: int) -> torch.Tensor:
        """Return one row per patient. The memory is reused by the next call."""
        if len(self._rows) < patients:
            self._rows = self._rows.new_empty(patients, self.size)
        return self._rows[:patients].zero_()

    def split(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """View the last axis as the parameters' shapes."""
        parts = zip(flat.split(self.sizes, -1), self.parameters, strict=True)
        return [part.view(flat.shape[:-1] + parameter.shape) for part, parameter in parts]

    def add(self, row: torch.Tensor, gradients: Sequence[torch.Tensor | None]) -> None:
        if any(gradient is not None for gradient in gradients):
            for part, gradient in zip(self.split(row), gradients, strict=True):
                if gradient is not None:
                    part.add_(plain(gradient).to_dense())


class PatientLoop:
    def __init__(self, layout: FlatLayout) -> None:
        self.layout = layout

    def gradients(self, objective: Objective, lot: Iterable[Patient]) -> Iterator[Block]:
        for patient in lot:
            yield self.alone(objective, objective.on_device(patient))

    def alone(self, objective: Objective, patient: Patient) -> Block:
        rows = self.layout.zeros(1)
        objective.reset(patient.seed)
        for loss in objective.losses(patient):
            gradients = torch.autograd.grad(loss, self.layout.parameters, allow_unused=True)
            self.layout.add(rows[0], gradients)
        return Block(rows, [patient.index])


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Drop a MetaTensor's paths and headers."""
    return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)
