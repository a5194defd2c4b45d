"""Keeping Lightning's advice and announcements from the user."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.fabric.utilities.warnings import PossibleUserWarning

_LIGHTNING_LOGS = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]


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
