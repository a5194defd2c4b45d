"""How much one pass through a network may hold. Memory then stays flat as lots grow."""

import math
from functools import cache
from typing import NamedTuple

import torch

_GPU_BYTES_PER_VOXEL = 2**14  # A wide network keeps a few kB for its backward pass.
_GPU_BYTES_PER_WEIGHT = 64  # The gradients take a sixteenth, and clipping copies them once.
_FEW_VOXELS = 2**13
_LARGEST_REUSED_BYTES = 31 * 2**20


class PassSize(NamedTuple):
    """A pass starts once its inputs have this many voxels, or its gradients this many values."""

    voxels: int
    weights: int


@cache
def pass_size(device: torch.device) -> PassSize:
    """A CPU is fastest while the work stays in its cache, and a GPU when it gets much at once."""
    if device.type != "cuda":
        return PassSize(2**17, 2**23)
    memory = torch.cuda.get_device_properties(device).total_memory
    return PassSize(memory // _GPU_BYTES_PER_VOXEL, memory // _GPU_BYTES_PER_WEIGHT)


def places_for(patients: int, inputs: torch.Tensor) -> int:
    """Round small patients up to fours. A CPU's kernels are compiled anew for each batch size."""
    is_small = inputs.is_cpu and inputs[:, 0].numel() <= _FEW_VOXELS
    return 4 * math.ceil(patients / 4) if is_small and patients > 4 else patients


def keep_freed_memory() -> None:
    """Let each pass reuse the last one's memory. Fresh pages can add a third to a step's time.

    glibc returns freed memory to the system beyond twice the largest block that it has freed,
    counting blocks under 32 MiB (M_MMAP_THRESHOLD in mallopt(3)). So free such a block, untouched.
    """
    torch.empty(_LARGEST_REUSED_BYTES, dtype=torch.uint8, device="cpu")
