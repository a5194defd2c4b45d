"""Quicker ways on a CPU to compute some of PyTorch's own layers, for one patient's copy of them."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from medpriv.support.convolutions import convolve


def quicken(layer: nn.Module) -> None:
    """Let a copied layer compute the same function by a quicker way, if there is one."""
    if type(layer) in _WAYS and "forward" not in vars(layer):
        vars(layer)["forward"] = MethodType(forward, layer)


def forward(layer: Any, input: Any, *arguments: Any, **keywords: Any) -> Any:
    is_usual = type(input) is torch.Tensor and input.is_cpu and input.dtype == torch.float32
    if is_usual and not (arguments or keywords or torch.is_autocast_enabled("cpu")):
        way, axes = _WAYS[type(layer)]
        if input.ndim == axes and (output := way(layer, input)) is not None:
            return output
    return type(layer).forward(layer, input, *arguments, **keywords)


def _instance_norm(layer: Any, inputs: torch.Tensor) -> torch.Tensor | None:
    if layer.track_running_stats or inputs.shape[1] != layer.num_features:
        return None
    return torch.group_norm(
        inputs.contiguous(), inputs.shape[1], layer.weight, layer.bias, layer.eps
    )


def _convolution(layer: Any, inputs: torch.Tensor) -> torch.Tensor | None:
    if layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return None
    return convolve(layer, inputs)


_WAYS: dict[type, tuple[Callable[[Any, torch.Tensor], torch.Tensor | None], int]] = {
    nn.InstanceNorm2d: (_instance_norm, 4),
    nn.InstanceNorm3d: (_instance_norm, 5),
    nn.ConvTranspose2d: (_convolution, 4),
}
