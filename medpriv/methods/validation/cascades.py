"""What a cascade's layers add to the size and the cost of scoring its finder."""

import math
from functools import cache

import torch
from torch.utils.flop_counter import FlopCounterMode

from medpriv.features.settings import FeatureSpec
from medpriv.models import cost
from medpriv.models.cascade.layers import Layers, correction_sizes, outline_sizes
from medpriv.models.cascade.student import Student
from medpriv.models.cascade.windows import MOST_WINDOWS
from medpriv.models.cost import Cost, SiteSizes
from medpriv.models.settings import CascadeSpec, WindowSpec
from medpriv.volumes.scans import Task


def count_layers(spec: CascadeSpec, task: Task) -> int:
    """Count the weights beyond the finder's, without allocating them."""
    with torch.device("meta"):
        return sum(own.numel() for own in Layers(torch.nn.Identity(), spec, task).parameters())


def redrawing_cost(spec: CascadeSpec, features: FeatureSpec, task: Task, site: SiteSizes) -> Cost:
    """Redrawing all of a site's scans, if each has as many windows as it may."""
    window, scans, backbone = spec.window, site.scans, site.backbone(features.backbone_sha256)
    depth = window.shape[2]
    if window.is_flat:
        depth = min(depth, math.ceil(scans.working_shape(task)[2]))
    zoomed = len(window.shown(depth)) * window.cells**2
    whole = cost.shown_slices(features, scans, task) * backbone.cells**2
    one = cost.describing(backbone, features, scans, task, site.threads).times(zoomed / whole)
    voxels, sizes = math.prod(window.shape[:2]) * depth, outline_sizes(task)
    maps, arithmetic = sizes["guides"] + sizes["local"], 0.0
    if spec.is_corrected:
        maps += sum(correction_sizes(task).values())
        arithmetic = voxels * _student_operations(window, task)
    one += Cost(voxels * maps * cost.ACTIVATION + arithmetic * cost.OPERATION, 16 * voxels * maps)
    return one.times(MOST_WINDOWS * scans.count)


@cache
def _student_operations(window: WindowSpec, task: Task) -> float:
    """For one voxel."""
    with torch.device("meta"), torch.no_grad():
        student = Student(window, task).eval()
        with FlopCounterMode(display=False) as counter:
            student(torch.empty(1, len(task.channels), *window.patch))
    return counter.get_total_flops() / math.prod(window.patch)
