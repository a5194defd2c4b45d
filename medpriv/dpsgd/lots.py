"""Poisson samples of patients, loaded one patient at a time with the user's own pipeline."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from monai.data import ThreadDataLoader
from torch.utils.data import DataLoader, Dataset, get_worker_info

from medpriv.dpsgd.cohort import Cohort
from medpriv.dpsgd.seeding import find_generators, reseed
from medpriv.privacy.randomness import Randomness


@dataclass(frozen=True)
class Patient:
    """One patient's items, collated, and the seed for their forward pass."""

    batches: list[Any]
    seed: int
    index: int


@dataclass(frozen=True)
class _Order:
    patient: int
    indices: list[int]
    loading_seed: int
    seed: int
    ends_lot: bool = False


class Lots:
    """An endless series of lots. Workers may load ahead: no lot depends on what came before."""

    def __init__(
        self,
        cohort: Cohort,
        rate: float,
        randomness: Randomness,
        *,
        shard: slice = slice(None),
        items_per_patient: int | None = None,
    ) -> None:
        self._cohort, self._patients, self._rate = cohort, cohort.patients[shard], rate
        self._randomness, self._most_items = randomness, items_per_patient
        self._stream: Iterator[Any] | None = None

    def everyone(self) -> Iterator[Patient]:
        """Yield every shard's patients in order. This is no sample: release nothing of it."""
        patients = enumerate(self._cohort.patients)
        orders = (_Order(index, items[: self._most_items], 0, 0) for index, items in patients)
        # The dataset may open its files in the workers, so it is never read directly.
        return (Patient(batches, seed, index) for batches, seed, index, _ in self._loader(orders))

    def draw(self) -> Iterator[Patient]:
        """Yield the next lot's patients. It must be read to its end."""
        if self._stream is None:
            self._stream = iter(self._loader(self._orders()))
        for batches, seed, index, ends_lot in self._stream:
            if batches:
                yield Patient(batches, seed, index)
            if ends_lot:
                return

    def close(self) -> None:
        self._stream = None

    def _orders(self) -> Iterator[_Order]:
        while True:
            lot = self._randomness.poisson_sample(len(self._patients), self._rate)
            seeds = self._randomness.seeds((len(self._patients), 3))
            for patient in lot:
                choice, loading_seed, seed = seeds[patient].tolist()
                items = self._patients[patient]
                if self._most_items and len(items) > self._most_items:
                    items = random.Random(choice).sample(items, self._most_items)
                yield _Order(patient, items, loading_seed, seed)
            # This reseeds the dataset's generators, which would recall who was loaded last.
            (afterwards,) = self._randomness.seeds((1,)).tolist()
            yield _Order(0, [], afterwards, 0, ends_lot=True)

    def _loader(self, orders: Iterator[_Order]) -> DataLoader[Any]:
        theirs = self._cohort.loader
        if isinstance(theirs, ThreadDataLoader):
            # Threads would race to reseed the generators that they share.
            return DataLoader(
                _PatientDataset(self._cohort), None, sampler=orders, collate_fn=_unchanged
            )
        return DataLoader(
            _PatientDataset(self._cohort),
            batch_size=None,
            sampler=orders,
            collate_fn=_unchanged,
            num_workers=theirs.num_workers,
            pin_memory=theirs.pin_memory,
            timeout=theirs.timeout,
            worker_init_fn=_WorkerStart(theirs) if theirs.worker_init_fn else None,
            multiprocessing_context=theirs.multiprocessing_context,
            prefetch_factor=theirs.prefetch_factor,
        )


class _PatientDataset(Dataset[Any]):
    def __init__(self, cohort: Cohort) -> None:
        self.dataset, self._collate = cohort.loader.dataset, cohort.loader.collate_fn
        self._batched = cohort.loader.batch_sampler is not None
        # Items that the user never put in one batch may differ in shape.
        self._together = cohort.batch_size > 1
        self._generators: list[Any] | None = None

    def __getitem__(self, order: _Order) -> tuple[list[Any], int, int, bool]:
        if self._generators is None:
            self._generators = find_generators([self.dataset, self._collate])
        reseed(order.loading_seed, self._generators)
        items = [self.dataset[index] for index in order.indices]
        groups = [items] if items and self._together else [[item] for item in items]
        batches = [self._collate(group if self._batched else group[0]) for group in groups]
        return batches, order.seed, order.patient, order.ends_lot


class _WorkerStart:
    """Runs the user's ``worker_init_fn``, which expects to find their dataset in the worker."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._start: Any = loader.worker_init_fn

    def __call__(self, worker: int) -> None:
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)
        self._start(worker)


def _unchanged(item: Any) -> Any:
    return item
