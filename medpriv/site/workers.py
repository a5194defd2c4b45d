"""A pool of single-threaded processes for many small, independent pieces of work."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.context import SpawnContext, SpawnProcess
from multiprocessing.sharedctypes import Synchronized
from typing import Self, TypeVar

import torch

from medpriv.support.errors import MedprivError
from medpriv.support.startup import start_quickly
from medpriv.support.threads import exit_with_parent, map_in_order, without_main_script

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MOST_BY_DEFAULT = 8  # Each holds its own copy of PyTorch, about 0.5 GB.
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


class Workers:
    """With one worker, the work is done in this process. More start when they are first needed."""

    def __init__(self, count: int | None = None) -> None:
        self.count = count or min(torch.get_num_threads(), _MOST_BY_DEFAULT)
        self._pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None

    def map(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """Yield results in order, holding only a few at a time."""
        if self.count == 1:
            yield from map(work, items)
            return
        if self._pool is None:
            context = _Context()
            turns = context.Value("i", 0)
            self._pool = ProcessPoolExecutor(self.count, context, _start_worker, (_gpus(), turns))
        try:
            yield from map_in_order(self._pool, work, items, 2 * self.count)
        except BrokenProcessPool as error:
            raise MedprivError(
                "A worker process died, perhaps for lack of memory. Run the command again to "
                "resume, with fewer workers."
            ) from error


class _Process(SpawnProcess):
    """A worker that does not import the user's script, which would start their study again."""

    def start(self) -> None:
        with without_main_script():
            super().start()


class _Context(SpawnContext):
    """Makes a pool start such workers."""

    Process = _Process


def _gpus() -> list[str]:
    """Return the GPUs that this process may use, by the names that CUDA knows them under."""
    count, named = torch.cuda.device_count(), os.environ.get(_VISIBLE_GPUS)
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def _start_worker(gpus: list[str], turns: "Synchronized[int]") -> None:
    if gpus:  # Each worker sees only the next one in turn, and so takes it for the first.
        with turns.get_lock():
            os.environ[_VISIBLE_GPUS] = gpus[turns.value % len(gpus)].strip()
            turns.value += 1
    start_quickly()
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
