"""Working in other threads and processes."""

import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from types import ModuleType
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map_ahead(
    work: Callable[[_Item], _Result], items: Iterable[_Item], ahead: int = 1
) -> Iterator[_Result]:
    """Work in other threads on the next items while the caller uses this result."""
    with ThreadPoolExecutor(ahead + 1) as pool:
        yield from map_in_order(pool, work, items, ahead)


def map_in_order(
    pool: Executor, work: Callable[[_Item], _Result], items: Iterable[_Item], ahead: int
) -> Iterator[_Result]:
    """Unlike ``Executor.map``, hold only a few items and results at a time."""
    pending: deque[Future[_Result]] = deque()
    for item in items:
        pending.append(pool.submit(work, item))
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def exit_with_parent() -> None:
    """An orphan would go on writing into a folder that another process has taken over."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


@contextmanager
def without_main_script() -> Iterator[None]:
    """A process started now does not import the user's script, which would run it again."""
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script
