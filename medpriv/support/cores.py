"""Sharing PyTorch's work among a processor's cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MOST_WORKERS = 4  # More would wait for Python's lock.


def workers_on(device: torch.device | str) -> int:
    is_shared = torch.device(device).type == "cpu" and not torch.compiler.is_exporting()
    return min(torch.get_num_threads(), _MOST_WORKERS) if is_shared else 1


def map_on_cores(
    work: Callable[[_Item], _Result], items: Sequence[_Item], workers: int
) -> list[_Result]:
    """Give each worker its own items and cores, without gradients.

    PyTorch would split each operation among all cores, and wait whenever one is reading a file.
    """
    work, workers = torch.no_grad()(work), min(workers, len(items))
    if workers < 2:
        return [work(item) for item in items]
    cores = torch.get_num_threads()
    pool = ThreadPoolExecutor(workers, "", torch.set_num_threads, (max(1, cores // workers),))
    try:
        with pool:
            return list(pool.map(work, items))
    finally:
        torch.set_num_threads(cores)  # Later threads start with the last number that was set.
