"""The settings of a MONAI U-Net, and building one."""

from typing import Any, Literal, Self

import torch
from monai.networks.nets import UNet
from pydantic import Field, NonNegativeInt, model_validator

from medpriv._spec import Count, Spec
from medpriv.volumes.scans import Task

_FOREGROUND_LOGIT = -3.0


class NetworkSpec(Spec):
    #: Two lengths train on axial slices, three on 3D patches.
    patch: tuple[Count, ...] = Field((96, 96), min_length=2, max_length=3)
    channels: tuple[Count, ...] = Field((16, 32, 64, 128), min_length=2)
    residual_units: NonNegativeInt = 1
    #: BatchNorm is not offered: it mixes patients and stores their raw statistics.
    norm: Literal["instance", "group", "none"] = "instance"

    @model_validator(mode="after")
    def _patch_fits_levels(self) -> Self:
        stride = 2 ** (len(self.channels) - 1)
        if any(length % stride or length == stride for length in self.patch):
            raise ValueError(
                f"with {len(self.channels)} levels of channels, each patch length must be a "
                f"multiple of {stride}, and at least {2 * stride}"
            )
        return self

    def monai_arguments(self, task: Task) -> dict[str, Any]:
        norms = {"instance": "instance", "group": ["group", {"num_groups": 1}], "none": None}
        return {
            "spatial_dims": len(self.patch),
            "in_channels": len(task.channels),
            "out_channels": 1 if len(task.classes) == 1 else len(task.classes) + 1,
            "channels": list(self.channels),
            "strides": [2] * (len(self.channels) - 1),
            "num_res_units": self.residual_units,
            "norm": norms[self.norm],
        }


def build_network(spec: NetworkSpec, task: Task, seed: int = 0) -> UNet:
    """Return a U-Net that starts out predicting background, as most voxels are."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = UNet(**spec.monai_arguments(task))
    last_bias = [p for name, p in network.named_parameters() if name.endswith("conv.bias")][-1]
    last_bias.data[-len(task.classes) :] = _FOREGROUND_LOGIT
    return network


def class_probabilities(logits: torch.Tensor) -> torch.Tensor:
    """Return a batch's probabilities without the background's channel."""
    return logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1)[:, 1:]


def channels_last(batch: torch.Tensor) -> torch.Tensor:
    """Use the memory layout in which convolutions are fastest."""
    layout = torch.channels_last if batch.ndim == 4 else torch.channels_last_3d
    return batch.contiguous(memory_format=layout)
