"""The networks that are known to treat the items of a batch separately."""

from collections.abc import Iterable
from typing import cast

import torch
from monai.networks import blocks, layers, nets
from monai.networks.blocks import dynunet_block, segresnet_block
from monai.networks.nets import attentionunet, basic_unet, dynunet
from torch import nn

CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
NORMS = (nn.InstanceNorm2d, nn.InstanceNorm3d, nn.GroupNorm)
_DROPOUTS = (nn.Dropout, nn.Dropout2d, nn.Dropout3d)
_WEIGHTED = (*CONVOLUTIONS, *NORMS, nn.PReLU)
_KNOWN = frozenset(
    {
        *_WEIGHTED,
        *_DROPOUTS,
        *(nn.Sequential, nn.ModuleList, nn.Identity, nn.Upsample),
        *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh, nn.Sigmoid),
        *(nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool2d, nn.AvgPool3d),
        *(blocks.ADN, blocks.Convolution, blocks.ResidualUnit, blocks.UpSample),
        *(nets.UNet, layers.SkipConnection, nets.SegResNet, segresnet_block.ResBlock),
        *(nets.BasicUNet, basic_unet.Down, basic_unet.TwoConv, basic_unet.UpCat),
        *(nets.DynUNet, dynunet.DynUNetSkipLayer, dynunet_block.UnetBasicBlock),
        *(dynunet_block.UnetOutBlock, dynunet_block.UnetResBlock, dynunet_block.UnetUpBlock),
        *(nets.AttentionUnet, attentionunet.AttentionBlock, attentionunet.AttentionLayer),
        *(attentionunet.ConvBlock, attentionunet.UpConv),
    }
)
_USUAL = frozenset(vars(nn.Module()))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def find_known_network(module: nn.Module, trained: Iterable[torch.Tensor]) -> nn.Module | None:
    """Return the known convolutional network that does most of the module's work, if any."""
    ids = set(map(id, trained))

    def trained_size(part: nn.Module) -> int:
        return sum(parameter.numel() for parameter in parameters_of(part) if id(parameter) in ids)

    whole, pending = trained_size(module), [module]
    while pending:
        part = pending.pop()
        if not isinstance(part, nn.ModuleList) and is_known(part):
            # A small head is not worth batching: what comes before it would be computed twice.
            return part if batch_axes(part) and 3 * _size(part) > _size(module) else None
        pending += [child for child in part.children() if 2 * trained_size(child) > whole]
    return None


def is_known(network: nn.Module) -> bool:
    return not has_global_hooks() and all(map(_is_known, layers_of(network)))


def layers_of(module: nn.Module) -> list[nn.Module]:
    """Return ``module.modules()`` in another order. Each step needs it often, and this is quick."""
    found, seen = [module], {id(module), id(None)}
    for layer in found:
        for child in layer._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(cast(nn.Module, child))
    return found


def parameters_of(module: nn.Module) -> list[nn.Parameter]:
    """The same for ``module.parameters()``."""
    found = {id(p): p for layer in layers_of(module) for p in layer._parameters.values()}
    return [parameter for parameter in found.values() if parameter is not None]


def has_global_hooks() -> bool:
    return any(getattr(torch.nn.modules.module, f"_global{hooks}") for hooks in _HOOKS)


def batch_axes(network: nn.Module) -> int | None:
    """Return how many axes a batch has. With one fewer, the first would be taken for channels."""
    axes = {layer.weight.ndim for layer in layers_of(network) if isinstance(layer, CONVOLUTIONS)}
    return axes.pop() if len(axes) == 1 else None


def _is_known(part: nn.Module) -> bool:
    own = part._parameters
    return (
        type(part) in _KNOWN  # A subclass may do anything.
        and not any(callable(vars(part)[name]) for name in vars(part).keys() - _USUAL)
        and not any(getattr(part, hooks) for hooks in _HOOKS)
        and own.keys() <= ({"weight", "bias"} if isinstance(part, _WEIGHTED) else set())
        and all(weight is None or weight.dtype == torch.float32 for weight in own.values())
        and not (isinstance(part, _DROPOUTS) and part.p)
        and not vars(part).get("track_running_stats")
        # With deep supervision, DynUNet passes outputs on through a list that it keeps.
        and not (vars(part).get("deep_supervision") or "super_head" in part._modules)
        and vars(part).get("padding_mode", "zeros") == "zeros"
        and not isinstance(vars(part).get("padding"), str)
    )


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in parameters_of(module))
