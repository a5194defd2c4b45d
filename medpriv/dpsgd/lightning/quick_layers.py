"""Quicker ways on a CPU to compute some of PyTorch's own layers, for one patient's copy of them.

Each is made of ordinary operations, so it can be differentiated as often as the layer can.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from medpriv.support.convolutions import convolve

#: PyTorch leaves oneDNN out for one item whose first four axes hold no more than this.
_TOO_SMALL_FOR_ONEDNN = 20480


def quicken(layer: nn.Module) -> None:
    """Let a copied layer compute the same function in a quicker way, if there is one."""
    if type(layer) in _WAYS and "forward" not in vars(layer):
        vars(layer)["forward"] = MethodType(forward, layer)


def forward(layer: Any, *arguments: Any, **keywords: Any) -> Any:
    way, axes = _WAYS.get(type(layer), (None, ()))
    if (
        way
        and len(arguments) == 1
        and not keywords
        and type(inputs := arguments[0]) is torch.Tensor
    ):
        is_usual = inputs.is_cpu and inputs.dtype == torch.float32 and inputs.ndim in axes
        if is_usual and inputs.numel() and not torch.is_autocast_enabled("cpu"):
            return way(layer, inputs)
    return type(layer).forward(layer, *arguments, **keywords)


def _instance_norm(layer: Any, inputs: torch.Tensor) -> Any:
    """This is group norm with a group for each channel, and that kernel is quicker."""
    channels = inputs.shape[1]
    if layer.track_running_stats or channels != layer.num_features or inputs.shape[2:].numel() < 2:
        return type(layer).forward(layer, inputs)
    return torch.group_norm(inputs.contiguous(), channels, layer.weight, layer.bias, layer.eps)


def _prelu(layer: Any, inputs: torch.Tensor) -> Any:
    """PReLU's own backward pass is not vectorised."""
    if layer.weight.numel() > 1:
        return type(layer).forward(layer, inputs)
    return torch.addcmul(positive := inputs.relu(), inputs - positive, layer.weight)


def _convolution(layer: Any, inputs: torch.Tensor) -> Any:
    if layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return type(layer).forward(layer, inputs)
    is_lone_volume = inputs.ndim == 5 and len(inputs) == 1 and layer.groups == 1
    is_slow = is_lone_volume and inputs.shape[:4].numel() <= _TOO_SMALL_FOR_ONEDNN
    if is_slow and layer.kernel_size[-1] > 1 and layer.weight.shape[:2] != (1, 1):
        # oneDNN computes a volume twice in a third of the time that it otherwise takes once.
        return convolve(layer, inputs.expand(2, -1, -1, -1, -1))[:1]
    return convolve(layer, inputs)


#: For each kind of layer, the way and how many axes its batch may have.
_WAYS: dict[type, tuple[Callable[[Any, torch.Tensor], Any], tuple[int, ...]]] = {
    nn.InstanceNorm2d: (_instance_norm, (4,)),
    nn.InstanceNorm3d: (_instance_norm, (5,)),
    nn.PReLU: (_prelu, (4, 5)),
    nn.ConvTranspose2d: (_convolution, (4,)),
    nn.Conv3d: (_convolution, (5,)),
    nn.ConvTranspose3d: (_convolution, (5,)),
}
