"""A copy of a backbone that is quicker on an x86 processor."""

import copy
from typing import Any

import torch
from torch import nn


def has_onednn() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and bool(torch.backends.mkldnn.is_available())


class _Linear(nn.Module):
    """On AMD's processors, oneDNN is twice as fast as the library that PyTorch would use."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.to(dtype))
        self.bias = None if layer.bias is None else layer.bias.detach().to(dtype)

    def forward(self, rows: torch.Tensor) -> Any:
        rows = rows.to(self.weight.dtype)
        return torch.ops.mkldnn._linear_pointwise(rows, self.weight, self.bias, "none", [], "")


def quick_copy(network: Any, *, in_bfloat16: bool) -> Any:
    quick = copy.deepcopy(network, {id(weight): weight for weight in network.parameters()})
    if in_bfloat16:
        quick.set_attn_implementation("eager")  # The fused kind is slow in bfloat16 on a CPU.
    for name, layer in list(quick.named_modules()):
        if type(layer) is nn.Linear:
            own = _Linear(layer, torch.bfloat16 if in_bfloat16 else torch.float32)
            quick.set_submodule(name, own)
    return quick
