"""The small U-Net that learns from labelled public windows, and what it sees in a window."""

import torch
from monai.networks.nets import DynUNet
from torch import nn

from medpriv.models.networks import FOREGROUND_LOGIT
from medpriv.models.settings import WindowSpec
from medpriv.volumes.scans import Task

#: How many components of its decoder's features a head is shown.
COMPONENTS = 32
_LEVELS = 1, 2, 4, 6


class Student(nn.Module):
    """MONAI's DynUNet. BatchNorm is safe in it, because a study trains it on public scans alone."""

    mean: torch.Tensor
    matrix: torch.Tensor

    def __init__(self, window: WindowSpec, task: Task) -> None:
        super().__init__()
        widths = [level * (16 if window.is_flat else 8) for level in _LEVELS]
        sizes = len(window.patch), len(task.channels), task.outputs
        self.unet = DynUNet(*sizes, [3] * 4, [1, 2, 2, 2], [2] * 3, widths, norm_name="batch")
        bias = self.unet.get_parameter("output_block.conv.conv.bias")
        bias.data[-len(task.classes) :] = FOREGROUND_LOGIT
        layout = torch.channels_last if window.is_flat else torch.channels_last_3d
        self.unet.to(memory_format=layout)  # type: ignore[call-overload]
        self.uses_sigmoid = task.uses_sigmoid
        self.register_buffer("mean", torch.zeros(sum(widths[:-1])))
        self.register_buffer("matrix", torch.zeros(sum(widths[:-1]), COMPONENTS))

    def decode(self, patches: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each class's log-odds, and the decoder's features at half the size."""
        unet, features, values = self.unet, [], patches
        skips = [values := block(values) for block in (unet.input_block, *unet.downsamples)]
        values = unet.bottleneck(values)
        for block, skip in zip(unet.upsamples, reversed(skips), strict=True):
            features.append(values := block(values, skip))
        logits = unet.output_block(values)
        mode = "bilinear" if patches.ndim == 4 else "trilinear"
        halved = [nn.functional.interpolate(own, skips[1].shape[2:], mode=mode) for own in features]
        return logits if self.uses_sigmoid else logits[:, 1:] - logits[:, :1], torch.cat(halved, 1)

    def forward(self, patches: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        odds, features = self.decode(patches)
        return odds, ((features.movedim(1, -1) - self.mean) @ self.matrix).movedim(-1, 1)
