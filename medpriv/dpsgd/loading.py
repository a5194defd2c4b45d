"""Reading the user's dataset with their own workers, from a random stream that we choose."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

from monai.data import ThreadDataLoader
from torch.utils.data import DataLoader, Dataset, get_worker_info

from medpriv.dpsgd.seeding import find_generators, reseed

_Order = TypeVar("_Order")
_Result = TypeVar("_Result")


class Source:
    """A loader's dataset and collate function, in the process that reads them."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset, self.collate = loader.dataset, loader.collate_fn
        self._batched = loader.batch_sampler is not None
        # Items that the user never put in one batch may differ in shape.
        self._together = getattr(loader.batch_sampler, "batch_size", 1) > 1
        self._generators: dict[int, Any] = {}

    def items(self, indices: list[int], seed: int) -> list[Any]:
        if not self._generators:
            self._note_generators(thorough=True)
            if indices:  # A dataset may make its generator when it is first read.
                reseed(seed, self._generators.values())
                self.dataset[indices[0]]
                self.look_again()
        reseed(seed, self._generators.values())
        return [self.dataset[index] for index in indices]

    def batches(self, items: list[Any]) -> list[Any]:
        groups = [items] if items and self._together else [[item] for item in items]
        return [self.collate(group if self._batched else group[0]) for group in groups]

    def look_again(self) -> None:
        """Find generators that the dataset was given since, as by a ``set_epoch``."""
        self._note_generators(thorough=not self._generators)

    def forget_generators(self) -> None:
        self._generators = {}

    def _note_generators(self, *, thorough: bool) -> None:
        found = find_generators([self.dataset, self.collate], thorough=thorough)
        self._generators |= {id(generator): generator for generator in found}


def load(
    loader: DataLoader[Any],
    work: Callable[[Source, _Order], _Result],
    orders: Iterable[_Order],
    *,
    one_process: bool = False,
) -> Iterator[_Result]:
    """Do the work where ``loader`` would read its dataset, which may open its files only there."""
    options: dict[str, Any] = {}
    start = loader.worker_init_fn
    if not isinstance(loader, ThreadDataLoader):  # Threads would race to reseed their generators.
        options = {
            "num_workers": min(loader.num_workers, 1) if one_process else loader.num_workers,
            "pin_memory": loader.pin_memory,
            "timeout": 0 if one_process else loader.timeout,
            "worker_init_fn": partial(_start_worker, start) if start else None,
            "multiprocessing_context": loader.multiprocessing_context,
            "prefetch_factor": loader.prefetch_factor,
        }
    worker = _Worker(Source(loader), work)
    return iter(DataLoader(worker, None, sampler=orders, collate_fn=_unchanged, **options))


def loads_in_workers(loader: DataLoader[Any]) -> bool:
    return loader.num_workers > 0 and not isinstance(loader, ThreadDataLoader)


class _Worker(Dataset[Any]):
    """Lets a DataLoader hand out orders as if they were indices."""

    def __init__(self, source: Source, work: Callable[[Source, Any], Any]) -> None:
        self.source, self._work = source, work

    def __getitem__(self, order: Any) -> Any:
        return self._work(self.source, order)


def _start_worker(start: Callable[[int], None], worker: int) -> None:
    """Run the user's ``worker_init_fn``, which expects to find their dataset in the worker."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.source.dataset)
    start(worker)


def _unchanged(item: Any) -> Any:
    return item
