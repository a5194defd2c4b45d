"""Quicker ways on a CPU to compute convolutions that have very few channels."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

_FEW_OUTPUTS = 2


def convolve(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    """Apply a convolution layer whose padding is a number of zeros to a batch."""
    if inputs.is_cpu and layer.groups == 1 and inputs.shape[1] == layer.in_channels:
        if type(layer) is nn.Conv2d and layer.weight.shape[:2] == (1, 1):
            return _one_channel_convolution(layer, inputs)
        if type(layer) is nn.Conv3d and layer.weight.shape[:2] == (1, 1):
            return _convolution_by_planes(layer, inputs)
        thin = type(layer) is nn.ConvTranspose2d and layer.out_channels <= _FEW_OUTPUTS
        # Output padding of a stride or more would be taken for a further window.
        if thin and max(layer.output_padding) < min(layer.stride):
            return _thin_transposed_convolution(layer, inputs)
    return type(layer).forward(layer, inputs)


def _thin_transposed_convolution(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    """Work out each input pixel's window, and add the windows up. oneDNN would pad the outputs."""
    kernel, dilation, padding, stride = (
        layer.kernel_size,
        layer.dilation,
        layer.padding,
        layer.stride,
    )
    axes = zip(
        inputs.shape[2:], kernel, dilation, padding, stride, layer.output_padding, strict=True
    )
    size = [(n - 1) * s - 2 * p + d * (k - 1) + 1 + extra for n, k, d, p, s, extra in axes]
    windows = layer.weight.flatten(1).T.expand(len(inputs), -1, -1) @ inputs.flatten(2)
    output = functional.fold(windows, tuple(size), kernel, dilation, padding, stride)
    return output if layer.bias is None else output + layer.bias[:, None, None]


def _one_channel_convolution(layer: nn.Conv2d, inputs: torch.Tensor) -> torch.Tensor:
    """Treat the items as channels: oneDNN would pad each item's one channel to sixteen."""
    items = len(inputs)
    bias = None if layer.bias is None else layer.bias.expand(items)
    weight = layer.weight.expand(items, -1, -1, -1)
    geometry: tuple[Any, ...] = (layer.stride, layer.padding, layer.dilation, items)
    return functional.conv2d(inputs.transpose(0, 1), weight, bias, *geometry).transpose(0, 1)


def _convolution_by_planes(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    """The same in 3D, where it is quicker to treat a volume's planes as channels."""
    axes = zip(layer.stride, layer.padding, layer.dilation, strict=True)
    (stride, padding, dilation), *others = axes
    planes = functional.pad(inputs[:, 0], (0, 0, 0, 0, padding, padding))
    length = planes.shape[1] - dilation * (layer.kernel_size[0] - 1)
    output: Any = 0 if layer.bias is None else layer.bias
    for index, weight in enumerate(layer.weight.unbind(2)):
        own = planes.narrow(1, index * dilation, length)[:, ::stride]
        geometry: tuple[Any, ...] = (*zip(*others, strict=True), own.shape[1])
        output = output + functional.conv2d(
            own, weight.expand(own.shape[1], -1, -1, -1), None, *geometry
        )
    return output[:, None]
