"""Keeping a U-Net's kernels to a few smooth patterns, so that noise has fewer ways to harm it.

Noise falls on every weight alike, but a scan's useful gradient lies mostly in these patterns.
Only weights are read here, so this is post-processing and costs no privacy.
"""

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@torch.no_grad()
def smooth_kernels(network: nn.Module) -> None:
    """Replace each kernel of width 3, in place, by the nearest smooth one."""
    for layer in network.modules():
        if isinstance(layer, _CONVOLUTIONS) and set(layer.kernel_size) == {3}:
            if not layer.weight.requires_grad:
                continue
            patterns = _patterns(len(layer.kernel_size), layer.transposed).to(layer.weight)
            nearest = layer.weight.flatten(2) @ patterns.T @ patterns
            layer.weight.copy_(nearest.view(layer.weight.shape))


def smooth_flat_weights(network: nn.Module, weights: torch.Tensor) -> torch.Tensor:
    """Smooth weights that are laid out as ``network``'s trained ones, which are overwritten."""
    trained = [weight for weight in network.parameters() if weight.requires_grad]
    vector_to_parameters(weights.clone(), trained)
    smooth_kernels(network)
    return parameters_to_vector(trained).detach()


def _patterns(axes: int, upsampling: bool) -> torch.Tensor:
    """Return orthonormal rows: linear interpolation, or a constant and a slope along each axis."""
    offsets = torch.cartesian_prod(*[torch.tensor([-1.0, 0.0, 1.0])] * axes).T
    if upsampling:
        rows = (1 - offsets.abs() / 2).prod(0, keepdim=True)
    else:
        rows = torch.cat([torch.ones_like(offsets[:1]), offsets])
    return nn.functional.normalize(rows, dim=1)
