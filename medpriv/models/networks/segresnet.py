"""MONAI's SegResNet."""

import math
from typing import Any

from monai.networks.nets import SegResNet

from medpriv.models.networks import FOREGROUND_LOGIT
from medpriv.models.settings import NetworkSpec
from medpriv.volumes.scans import Task

# MONAI's own defaults, with which published weights were trained.
_BLOCKS, _GROUPS = (1, 2, 2, 4), 8


def build(spec: NetworkSpec, task: Task) -> SegResNet:
    network = SegResNet(**describe(spec, task)["monai_segresnet"])
    network.get_parameter("conv_final.2.conv.bias").data[-len(task.classes) :] = FOREGROUND_LOGIT
    return network


def describe(spec: NetworkSpec, task: Task) -> dict[str, Any]:
    levels, groups = len(spec.channels), math.gcd(_GROUPS, spec.channels[0])
    norms = {"instance": "instance", "group": ["group", {"num_groups": groups}], "none": ""}
    arguments = {
        "spatial_dims": len(spec.patch),
        "in_channels": len(task.channels),
        "out_channels": task.outputs,
        "init_filters": spec.channels[0],
        "blocks_down": list(spec.blocks or (_BLOCKS + _BLOCKS[-1:] * levels)[:levels]),
        "blocks_up": [1] * (levels - 1),
        "norm": norms[spec.norm],
    }
    return {"monai_segresnet": arguments}
