"""MONAI's U-Net."""

from typing import Any

from monai.networks.nets import UNet

from medpriv.models.networks import FOREGROUND_LOGIT
from medpriv.models.settings import NetworkSpec
from medpriv.volumes.scans import Task

_NORMS = {"instance": "instance", "group": ["group", {"num_groups": 1}], "none": None}


def build(spec: NetworkSpec, task: Task) -> UNet:
    network = UNet(**describe(spec, task)["monai_unet"])
    last_bias = [p for name, p in network.named_parameters() if name.endswith("conv.bias")][-1]
    last_bias.data[-len(task.classes) :] = FOREGROUND_LOGIT
    return network


def describe(spec: NetworkSpec, task: Task) -> dict[str, Any]:
    """Return the entry of ``model.json`` from which plain MONAI can build the network."""
    arguments = {
        "spatial_dims": len(spec.patch),
        "in_channels": len(task.channels),
        "out_channels": task.outputs,
        "channels": list(spec.channels),
        "strides": [2] * (len(spec.channels) - 1),
        "num_res_units": spec.residual_units,
        "norm": _NORMS[spec.norm],
    }
    return {"monai_unet": arguments}
