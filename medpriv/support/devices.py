"""Choosing a device as Lightning does, without the seconds that it takes to import."""

import platform

import torch

from medpriv.support.errors import MedprivError

_KINDS = {"auto": ("mps", "cuda", "cpu"), "gpu": ("mps", "cuda")}


def has_quick_bfloat16() -> bool:
    """It is twice as fast on a processor that has it, and far slower on one that has not."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def pick_device(accelerator: str = "auto", devices: int = 1) -> torch.device:
    """Return the first device that Lightning would train on."""
    for kind in _KINDS.get(accelerator, (accelerator,)):
        if kind == "cpu":
            return torch.device(kind)
        if (count := _count(kind)) >= devices:
            return torch.device(kind, 0)
        if count:
            raise MedprivError(f"{devices} devices are asked for, but this machine has {count}.")
    raise MedprivError(f"The accelerator is '{accelerator}', but PyTorch finds no such device.")


def _count(kind: str) -> int:
    if kind == "mps":  # Lightning takes it only on Apple silicon.
        return int(torch.backends.mps.is_available() and platform.processor() in ("arm", "arm64"))
    return torch.cuda.device_count()
