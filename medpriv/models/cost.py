"""Forecasts of the time, memory and disk that work on scans takes on a typical processor.

A network is run on PyTorch's meta device, which has shapes and no values, to count its arithmetic
and its activations. Times follow from those and from fixed rates, so that what a site accepts does
not vary with its load. The rates were fitted to timed runs; benchmarks/plan.py checks the result.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from medpriv.features.backbone import Backbone
from medpriv.features.settings import FeatureSpec
from medpriv.models.inference import OVERLAP, windows_a_pass
from medpriv.models.network import kind_of
from medpriv.models.settings import NetworkSpec, TrainingSpec
from medpriv.volumes.geometry import Grid
from medpriv.volumes.scans import Task
from medpriv.volumes.store import stored_bytes

#: What a process holds once PyTorch is loaded.
PROCESS_BYTES = 6.5e8
#: Seconds of one core for an operation in a product of large matrices, for a value through a narrow
#: convolution and back, for a few calls on next to nothing, and for reading a value of a scan.
OPERATION, ACTIVATION, CALL, _VALUE = 1.5e-11, 2e-8, 4e-4, 2e-8
#: Loading PyTorch, and one charged, noisy sum.
START_SECONDS, ROUND_SECONDS = 6.0, 0.015
#: The share of a scan's slices that hold a lesion.
LESION_SLICES = 0.4


@dataclass(frozen=True)
class Cost:
    """Seconds, bytes of memory at the peak, and bytes of scratch files.

    The seconds are those of one core, unless the forecast was given more ``threads``.
    """

    seconds: float = 0.0
    memory: float = 0.0
    disk: float = 0.0

    def __add__(self, then: "Cost") -> "Cost":
        memory = max(self.memory, then.memory)
        return Cost(self.seconds + then.seconds, memory, self.disk + then.disk)

    def times(self, count: float, at_once: int = 1) -> "Cost":
        """``at_once`` is how many worker processes share the repeats."""
        memory = self.memory if at_once == 1 else at_once * (self.memory + PROCESS_BYTES)
        return Cost(self.seconds * count, memory, self.disk * count)

    @property
    def hours(self) -> float:
        return self.seconds / 3600

    @property
    def gigabytes(self) -> float:
        return (PROCESS_BYTES + self.memory) / 1e9

    def __str__(self) -> str:
        return (
            f"{in_time(self.seconds)} of one core, {self.gigabytes:,.1f} GB of memory and "
            f"{self.disk / 1e9:,.1f} GB of disk"
        )


def in_time(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.2g} minutes" if seconds < 5400 else f"{seconds / 3600:,.1f} hours"


def in_bytes(count: float) -> str:
    unit, size = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6) if count >= 1e6 else ("kB", 1e3)
    return f"{count / size:,.{int(0 < count < 10 * size)}f} {unit}"


@dataclass(frozen=True)
class ScanSizes:
    """How many scans there are, and how large one may be along right, anterior and superior."""

    count: int
    shape: tuple[int, ...]
    extent_mm: tuple[float, ...]

    @classmethod
    def mean(cls, grids: Sequence[Grid]) -> Self:
        sizes = [(grid.ras_shape, grid.ras_spacing) for grid in grids] or np.ones((1, 2, 3))
        shape, extent = np.cumprod(sizes, 1).mean(0).tolist()
        return cls(len(grids), tuple(map(round, shape)), tuple(extent))

    def working_shape(self, task: Task) -> list[float]:
        axes = zip(self.shape, self.extent_mm, task.spacing, strict=True)
        return [length if mm is None else max(1, extent / mm) for length, extent, mm in axes]


class SiteSizes(NamedTuple):
    """A site as a forecast sees it."""

    patients: int
    scans: ScanSizes
    #: Finds a backbone by its hash.
    backbone: Callable[[str], Backbone]
    workers: int = 1
    threads: int = 1
    #: Whether to expect usual work, and not the most that a request could cause.
    is_usual: bool = False

    def reading(self, task: Task, features: FeatureSpec | None, shown: float = 1) -> Cost:
        """Preparing every scan and storing it or, for a head, the tokens of some of its slices."""
        one = preparing(self.scans, task, stored=not features)
        if features:
            backbone = self.backbone(features.backbone_sha256)
            one += describing(backbone, features, self.scans, task, self.threads).times(shown)
        return one.times(self.scans.count)


class _Pass(NamedTuple):
    """One patch through a network."""

    arithmetic: float
    voxels: int
    activations: float
    largest_activation: float
    layers: int
    weights: int


def preparing(sizes: ScanSizes, task: Task, *, stored: bool = False) -> Cost:
    """Reading, normalising and resampling one scan."""
    own, working = math.prod(sizes.shape), math.prod(shape := sizes.working_shape(task))
    channels, classes = len(task.channels), len(task.classes)
    seconds = _VALUE * (channels + 1) * (0.6 * own + 0.4 * working)
    memory = 4 * (2 * channels + 2 * classes + 1) * max(own, working)
    return Cost(seconds + 8 * CALL, memory, stored * stored_bytes(shape, channels))


def training(
    network: NetworkSpec, spec: TrainingSpec, task: Task, threads: int = 1, lot: float = 1
) -> Cost:
    """All the steps of one training. In DP-SGD, a ``lot`` of patients shares each step."""
    one, batch = _count(network, task), spec.batch_size
    passes = max(1, lot / windows_a_pass((*network.patch, batch)))
    step = 3 * lot * batch * _forwards(one, threads) + 0.6 * one.layers * passes * CALL
    step += lot * ((1 + batch / 8) * CALL + 100 * one.weights * OPERATION / _speed(threads))
    held = one.activations + 2 * one.largest_activation
    return Cost(spec.steps * step, 4 * (batch * held + 5 * one.weights))


def gradient_cost(request: Any, site: SiteSizes, rate: float | None) -> tuple[Cost, Cost]:
    """Preparing for private steps, and one of them. With no ``rate``, comparing two networks."""
    network, task = request.network, request.task
    if rate is None:
        shape = [*network.patch, 1] if request.features else site.scans.working_shape(task)
        return Cost(), inference(network, shape, task, site.threads).times(2 * site.scans.count)
    step = request.training.model_copy(update={"steps": 1})
    one = training(network, step, task, site.threads, rate * site.patients)
    return site.reading(task, request.features), one


def inference(network: NetworkSpec, shape: Sequence[float], task: Task, threads: int = 1) -> Cost:
    """A sliding window over one prepared scan."""
    one, patch = _count(network, task), (*network.patch, 1)[:3]
    windows = math.prod(
        1 + math.ceil(max(0, length - side) / max(1, side * (1 - OVERLAP)))
        for length, side in zip(shape, patch, strict=True)
    )
    whole = math.prod(map(max, shape, patch)) * (len(task.channels) + 3 * len(task.classes) + 1)
    batch = 4 * windows_a_pass(network.patch) * one.largest_activation
    return Cost(windows * _forwards(one, threads), 4 * (whole + batch + one.weights))


def shown_slices(spec: FeatureSpec, sizes: ScanSizes, task: Task) -> float:
    """How many slices of a scan a backbone is shown, at most."""
    return min(sizes.working_shape(task)[2], max(1, sizes.extent_mm[2] / spec.slice_mm))


def describing(
    backbone: Backbone, spec: FeatureSpec, sizes: ScanSizes, task: Task, threads: int = 1
) -> Cost:
    """All the slices of one scan through a backbone."""
    tokens = shown_slices(spec, sizes, task) * backbone.cells**2
    width, weights = backbone.width * len(spec.channels), backbone.network.num_parameters()
    operations = 2 * tokens * (weights * len(spec.channels) + width * spec.components)
    seconds = operations * OPERATION / _speed(threads)
    return Cost(seconds, 8 * weights + 10 * tokens * width, 4 * tokens * spec.components)


def _speed(threads: int) -> float:
    return float(threads**0.7)


def _forwards(one: _Pass, threads: int) -> float:
    moved = 0.037 * one.activations + 0.4 * one.voxels
    return (0.7 * one.arithmetic * OPERATION + moved * ACTIVATION) / _speed(threads)


@cache
def _count(spec: NetworkSpec, task: Task) -> _Pass:
    kind, sizes = kind_of(spec), list[int]()
    with torch.device("meta"), torch.no_grad():
        network = kind.build(spec, task)
        for layer in network.modules():
            if not any(layer.children()):
                layer.register_forward_hook(lambda _, __, output: sizes.append(output.numel()))
        channels = kind.inputs(spec, task)
        with FlopCounterMode(display=False) as counter:
            network(patch := torch.empty(1, channels, *spec.patch))
    sizes.append(patch.numel())
    weights = sum(weight.numel() for weight in network.parameters())
    arithmetic, voxels = counter.get_total_flops(), math.prod(spec.patch)
    return _Pass(arithmetic, voxels, sum(sizes), max(sizes), len(sizes), weights)
