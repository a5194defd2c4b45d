"""MONAI's DynUNet, the network of nnU-Net, without deep supervision."""

from typing import Any

from monai.networks.nets import DynUNet

from medpriv.models.networks import FOREGROUND_LOGIT
from medpriv.models.settings import NetworkSpec
from medpriv.volumes.scans import Task

_NORMS = {
    "instance": ["instance", {"affine": True}],
    "group": ["group", {"num_groups": 1}],
    "none": "",
}


def build(spec: NetworkSpec, task: Task) -> DynUNet:
    network = DynUNet(**describe(spec, task)["monai_dynunet"])
    bias = network.get_parameter("output_block.conv.conv.bias")
    bias.data[-len(task.classes) :] = FOREGROUND_LOGIT
    return network


def describe(spec: NetworkSpec, task: Task) -> dict[str, Any]:
    halvings = [2] * (len(spec.channels) - 1)
    arguments = {
        "spatial_dims": len(spec.patch),
        "in_channels": len(task.channels),
        "out_channels": task.outputs,
        "kernel_size": [3] * len(spec.channels),
        "strides": [1, *halvings],
        "upsample_kernel_size": halvings,
        "filters": list(spec.channels),
        "norm_name": _NORMS[spec.norm],
        "res_block": spec.residual_units > 0,
    }
    return {"monai_dynunet": arguments}
