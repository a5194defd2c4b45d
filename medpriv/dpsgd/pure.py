"""The objective of the built-in methods. It keeps no state, so it needs no isolation."""

from collections.abc import Callable

import torch

from medpriv.dpsgd.gradients import FlatLayout, Objective
from medpriv.dpsgd.known_networks import find_known_network
from medpriv.dpsgd.lots import Patient

#: Maps a network's output and the labels to a number.
Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class PureObjective(Objective):
    """``loss(model(image), label)`` on each patient's one batch. An empty record's is empty."""

    def __init__(self, model: torch.nn.Module, loss: Loss, *, bfloat16: bool = False) -> None:
        """With ``bfloat16`` only the network's pass is rounded. Clipping sees float32 values."""
        self.model, self._loss, self._bfloat16 = model, loss, bfloat16
        self.layout = FlatLayout(model.parameters())
        is_known = find_known_network(model, self.layout.parameters) is model
        self.network = model if is_known and not bfloat16 else None
        self.network_parameters = self.layout.parameters

    def add_gradient(self, patient: Patient, row: torch.Tensor) -> None:
        if (image := self.network_input(patient)) is not None:
            with torch.autocast(image.device.type, torch.bfloat16, self._bfloat16):
                output = self.model(image)
            loss = self._loss(output, self._label(patient))
            gradients = torch.autograd.grad(loss, self.layout.parameters, allow_unused=True)
            self.layout.add(dict(enumerate(gradients)), row)

    def network_input(self, patient: Patient) -> torch.Tensor | None:
        (batch,) = patient.batches
        return self._on_device(batch["image"]) if batch else None

    def output_gradient(
        self, patient: Patient, inputs: torch.Tensor, output: torch.Tensor, row: torch.Tensor
    ) -> torch.Tensor:
        return torch.autograd.grad(self._loss(output, self._label(patient)), output)[0]

    def _label(self, patient: Patient) -> torch.Tensor:
        return self._on_device(patient.batches[0]["label"])

    def _on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        # A blocking copy would wait for the GPU. Only CUDA makes the other kind safe.
        return tensor.to(self.layout.device, non_blocking=self.layout.device.type == "cuda")
