"""The fast path: several patients share one pass through a known convolutional network.

The user's ``training_step`` still sees one patient at a time. It runs once up to its call of the
network, which reveals the input. The network then runs on many inputs together, and the step runs
again, being handed its own part of the output. So no loss can mix patients. Any call of the
network that is not that same one is computed for real, and autograd gives its gradient.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from monai.data import MetaTensor

from medpriv.dpsgd._patching import patched
from medpriv.dpsgd.gradients import Block, FlatLayout, Objective, PatientLoop, plain
from medpriv.dpsgd.known_networks import HOOKS, batch_axes
from medpriv.dpsgd.layer_gradients import BatchedPass
from medpriv.dpsgd.lots import Patient

# What one pass may hold. Memory then stays flat as lots grow, and the work stays in the cache.
_VOXELS_PER_PASS = 2**17
_WEIGHTS_PER_PASS = 3 * 2**20


class _InputSeen(BaseException):
    """Leaves ``training_step`` early, past any ``except Exception`` in it."""


@dataclass(frozen=True)
class _Waiting:
    patient: Patient
    inputs: torch.Tensor


class BatchedPatients(PatientLoop):
    def __init__(self, layout: FlatLayout, network: torch.nn.Module) -> None:
        super().__init__(layout)
        self.network, self._axes = network, batch_axes(network)
        self._hooks: list[dict[int, Any]] = []

    def gradients(self, objective: Objective, lot: Iterable[Patient]) -> Iterator[Block]:
        self._hooks = [vars(part)[name] for part in self.network.modules() for name in HOOKS]
        waiting: dict[torch.Size, list[_Waiting]] = {}
        for patient in map(objective.on_device, lot):
            inputs = self._network_input(objective, patient)
            if inputs is None:
                yield self.alone(objective, patient)
                continue
            waiting.setdefault(inputs.shape, []).append(_Waiting(patient, inputs))
            if self._is_full([entry for group in waiting.values() for entry in group]):
                fullest = max(waiting, key=lambda shape: len(waiting[shape]) * shape.numel())
                yield self._together(objective, waiting.pop(fullest))
        for group in waiting.values():
            yield self._together(objective, group)

    def _is_full(self, entries: list[_Waiting]) -> bool:
        if len(entries) == 1 and len(entries[0].inputs) == 1:
            return False  # PyTorch convolves a lone item with a far slower kernel.
        voxels = sum(entry.inputs.numel() // entry.inputs.shape[1] for entry in entries)
        return voxels >= _VOXELS_PER_PASS or len(entries) * self.layout.size >= _WEIGHTS_PER_PASS

    def _network_input(self, objective: Objective, patient: Patient) -> torch.Tensor | None:
        def intercept(*arguments: Any, **keywords: Any) -> None:
            inputs = self._batchable(arguments, keywords)
            raise _InputSeen(None if inputs is None else plain(inputs))

        if len(patient.batches) > 1:
            return None
        # The step may change its batch, and will need it again.
        copy = apply_to_collection(patient.batches, torch.Tensor, _copy)
        objective.reset(patient.seed)
        try:
            with patched(self.network, "forward", intercept):
                next(objective.losses(Patient(copy, patient.seed, patient.index)), None)
        except _InputSeen as seen:
            return seen.args[0]
        return None

    def _batchable(self, arguments: tuple[Any, ...], keywords: Any) -> torch.Tensor | None:
        if keywords or len(arguments) != 1 or type(arguments[0]) not in (torch.Tensor, MetaTensor):
            return None
        if any(self._hooks):  # The step has just added one, so the layers must run for it.
            return None
        inputs = plain(arguments[0])
        usual = inputs.dtype == torch.float32 and inputs.ndim == self._axes and inputs.numel()
        special = inputs.requires_grad or torch.is_autocast_enabled(inputs.device.type)
        return arguments[0] if usual and not special and torch.is_grad_enabled() else None

    def _together(self, objective: Objective, group: list[_Waiting]) -> Block:
        rows = self.layout.zeros(len(group))
        slots = dict(zip(map(id, self.layout.parameters), self.layout.split(rows), strict=True))
        inputs = torch.cat([entry.inputs for entry in group])
        objective.reset(group[0].patient.seed)  # The last step may have changed the network.
        batched = BatchedPass(self.network, inputs, len(group), slots)
        outputs = batched.output.detach().chunk(len(group))
        gradients = [
            self._loss_gradient(objective, *parts)
            for parts in zip(group, outputs, rows, strict=True)
        ]
        batched.backward(torch.cat(gradients))
        return Block(rows, [entry.patient.index for entry in group])

    def _loss_gradient(
        self, objective: Objective, entry: _Waiting, output: torch.Tensor, row: torch.Tensor
    ) -> torch.Tensor:
        """Return the gradient at the network's output, adding any other gradient to ``row``."""
        output = output.detach().requires_grad_()

        def answer(*arguments: Any, **keywords: Any) -> Any:
            inputs = self._batchable(arguments, keywords)
            if inputs is None or not torch.equal(plain(inputs), entry.inputs):
                return type(self.network).forward(self.network, *arguments, **keywords)
            own = output.clone()  # A view would expose the other patients' outputs.
            if isinstance(inputs, MetaTensor):
                return own.as_subclass(MetaTensor).copy_meta_from(inputs, copy_attr=False)
            return own

        objective.reset(entry.patient.seed)
        with patched(self.network, "forward", answer):
            for loss in objective.losses(entry.patient):
                sources = [output, *self.layout.parameters]
                at_output, *direct = torch.autograd.grad(loss, sources, allow_unused=True)
                self.layout.add(row, direct)
                if at_output is not None:
                    return plain(at_output)
        return torch.zeros_like(output)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, MetaTensor):  # Its own clone would copy every header too.
        return plain(tensor).clone().as_subclass(MetaTensor).copy_meta_from(tensor, copy_attr=False)
    return tensor.clone()
