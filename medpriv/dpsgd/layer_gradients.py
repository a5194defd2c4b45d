"""One batched pass through a known network that keeps each patient's weight gradients apart."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional

from medpriv.dpsgd.known_networks import CONVOLUTIONS, NORMS, layers_of
from medpriv.dpsgd.patching import patched
from medpriv.support.convolutions import convolve

_THIN, _LARGE = 16, 2**15
_CACHED = 2**19  # More weight gradients at once would leave a CPU's cache.


class BatchedPass:
    """Fills ``slots``, which hold each trainable parameter's (patients, ...) gradient by its ID."""

    def __init__(
        self,
        network: nn.Module,
        inputs: torch.Tensor,
        patients: int,
        slots: Mapping[int, torch.Tensor],
    ) -> None:
        self._patients, self._slots = patients, slots
        self._first_layers: list[GradientEdge] = []
        with ExitStack() as stack:
            for layer in layers_of(network):
                if any(id(weight) in slots for weight in layer._parameters.values()):
                    stack.enter_context(patched(layer, "forward", partial(self._tapped, layer)))
                elif isinstance(layer, NORMS):
                    stack.enter_context(patched(layer, "forward", partial(_normalise, layer)))
            self.output = network.forward(inputs)

    def backward(self, output_gradient: torch.Tensor) -> None:
        # The graph's hooks refer to this object. Letting go of the graph here is what frees it.
        output, first_layers = vars(self).pop("output"), vars(self).pop("_first_layers")
        # Asking for no weight's gradient makes autograd skip them; the hooks fill the slots.
        torch.autograd.grad(output, first_layers, output_gradient, allow_unused=True)

    def _tapped(self, layer: Any, inputs: torch.Tensor) -> torch.Tensor:
        record: Callable[[Any, torch.Tensor, torch.Tensor], None]
        if isinstance(layer, CONVOLUTIONS):
            output, record = convolve(layer, inputs), self._convolution
        elif isinstance(layer, NORMS):
            output, record = _normalise(layer, inputs), self._norm
        elif inputs.is_cpu and layer.weight.numel() == 1 and inputs.requires_grad:
            # The same function as PReLU, without a summed weight gradient that nobody wants.
            output, record = functional.leaky_relu(inputs, layer.weight.item()), self._prelu
        else:
            output, record = functional.prelu(inputs, layer.weight), self._prelu
        if output._is_view():  # An in-place activation would drop a view's hook.
            output = output.clone()
        if not inputs.requires_grad:
            self._first_layers.append(get_gradient_edge(output))
        output.register_hook(partial(record, layer, inputs.detach()))
        return output

    def _convolution(self, layer: Any, inputs: torch.Tensor, gradient: torch.Tensor) -> None:
        self._add_channel_sums(layer.bias, gradient)
        if (slot := self._slots.get(id(layer.weight))) is None:
            return
        lone = len(inputs) == self._patients
        thin = inputs.is_cpu and 1 < layer.in_channels < _THIN
        if lone and thin and inputs[0, 0].numel() >= _LARGE:
            # oneDNN is slow on thin groups and is not used for one item: count each item twice.
            for row, own_inputs, own_gradient in zip(slot, inputs, gradient, strict=True):
                twice = (t.expand(2, *t.shape) for t in (own_inputs, own_gradient))
                row.add_(_weight_gradient(layer, next(twice), next(twice), 1), alpha=0.5)
            return
        if lone and thin and type(layer) is nn.Conv2d and layer.groups == 1:
            # In 2D the windows are few enough to be written out, and a matrix product is quicker.
            slot += (gradient.flatten(2) @ _windows(layer, inputs).mT).view(slot.shape)
            return
        if lone:
            # With one item each, the patients can be the groups of a single convolution.
            most = max(2, _CACHED // slot[0].numel()) if inputs.is_cpu else self._patients
            for rows, *own in zip(*(t.split(most) for t in (slot, inputs, gradient)), strict=True):
                own_inputs, own_gradient = (t.flatten(0, 1)[None] for t in own)
                rows += _weight_gradient(layer, own_inputs, own_gradient, len(rows)).view_as(rows)
            return
        parts = zip(slot, inputs.chunk(self._patients), gradient.chunk(self._patients), strict=True)
        for row, own_inputs, own_gradient in parts:
            row += _weight_gradient(layer, own_inputs, own_gradient, 1)

    def _norm(self, layer: Any, inputs: torch.Tensor, gradient: torch.Tensor) -> None:
        self._add_channel_sums(layer.bias, gradient)
        if id(layer.weight) in self._slots:
            normalised = functional.group_norm(inputs, _groups(layer, inputs), eps=layer.eps)
            self._add_channel_sums(layer.weight, normalised.mul_(gradient))

    def _prelu(self, layer: Any, inputs: torch.Tensor, gradient: torch.Tensor) -> None:
        self._add_channel_sums(layer.weight, inputs.clamp(max=0).mul_(gradient))

    def _add_channel_sums(self, parameter: torch.Tensor | None, values: torch.Tensor) -> None:
        if (slot := self._slots.get(id(parameter))) is not None:
            sums = values.sum(list(range(2, values.ndim)))
            slot += sums.reshape(self._patients, -1, slot.shape[1]).sum(1)


def _normalise(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    """Instance norm is group norm with a group for each channel, and that kernel is faster."""
    return torch.group_norm(inputs, _groups(layer, inputs), layer.weight, layer.bias, layer.eps)


def _groups(layer: nn.Module, inputs: torch.Tensor) -> int:
    return layer.num_groups if isinstance(layer, nn.GroupNorm) else inputs.shape[1]


def _windows(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    """The same as ``functional.unfold``, in half the time."""
    windows = functional.pad(inputs, [layer.padding[1]] * 2 + [layer.padding[0]] * 2)
    geometry = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(geometry, 2):
        windows = windows.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    return windows.permute(0, 1, 4, 5, 2, 3).reshape(len(inputs), layer.weight[0].numel(), -1)


def _weight_gradient(
    layer: Any, inputs: torch.Tensor, gradient: torch.Tensor, copies: int
) -> torch.Tensor:
    # Only the weight's shape is read.
    weight = inputs.new_empty(copies * len(layer.weight), *layer.weight.shape[1:])
    geometry = (layer.stride, layer.padding, layer.dilation, layer.transposed, layer.output_padding)
    return torch.ops.aten.convolution_backward(
        gradient, inputs, weight, None, *geometry, copies * layer.groups, (False, True, False)
    )[1]
