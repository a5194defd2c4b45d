"""Asking Lightning for a device, without its chatter."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning import Trainer
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.warnings import PossibleUserWarning

_LIGHTNING_LOGS = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]


def has_quick_bfloat16() -> bool:
    """It is twice as fast on a processor that has it, and far slower on one that has not."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def pick_device(accelerator: str = "auto", devices: int = 1) -> torch.device:
    """Return the device that Lightning would train on."""
    with quiet_lightning():
        trainer = Trainer(
            accelerator=accelerator, devices=devices, logger=False, plugins=[LightningEnvironment()]
        )
    first = trainer.accelerator.get_parallel_devices(trainer.accelerator.parse_devices(1))[0]
    return torch.device(first)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    levels = [logger.level for logger in _LIGHTNING_LOGS]
    try:
        with warnings.catch_warnings():
            silence_lightning()
            yield
    finally:
        for logger, level in zip(_LIGHTNING_LOGS, levels, strict=True):
            logger.setLevel(level)


def silence_lightning() -> None:
    for logger in _LIGHTNING_LOGS:
        logger.setLevel(logging.ERROR)
    warnings.simplefilter("ignore", PossibleUserWarning)
    warnings.filterwarnings("ignore", ".*(LeafSpec|Grad strides).*")
