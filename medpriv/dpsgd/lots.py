"""Poisson samples of patients, loaded one patient at a time with the user's own pipeline."""

import random
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from medpriv.dpsgd.cohort import Cohort
from medpriv.dpsgd.ids import IdReader, read_id
from medpriv.dpsgd.loading import Source, load
from medpriv.privacy.randomness import Randomness
from medpriv.support.errors import MedprivError


@dataclass(frozen=True)
class Patient:
    """One patient's items, collated, and the seed for their forward pass."""

    batches: list[Any]
    seed: int
    index: int


@dataclass(frozen=True)
class _Order:
    """What a worker should load. An order without indices marks the start or end of a lot."""

    indices: list[int]
    loading_seed: int
    seed: int = 0
    patient: int = 0
    id: Hashable = None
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
        self.cohort, self._rate = cohort, rate
        self._patients = range(len(cohort.patients))[shard]
        self._randomness, self._most_items = randomness, items_per_patient
        self._stream: Iterator[Any] | None = None

    def everyone(self, most_items: int | None = None) -> Iterator[Patient]:
        """Yield every shard's patients in order. This is no sample: nothing of it may leave."""
        cohort, most = self.cohort, most_items or self._most_items
        orders = (
            _Order(items[:most], 0, 0, patient, cohort.ids[patient])
            for patient, items in enumerate(cohort.patients)
        )
        return (Patient(batches, seed, index) for batches, seed, index, _ in self._load(orders))

    def draw(self) -> Iterator[Patient]:
        """Yield the next lot's patients. It must be read to its end."""
        if self._stream is None:
            self._stream = self._load(self._orders())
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
            before, afterwards = self._randomness.seeds((2,)).tolist()
            yield _Order([], before)
            for drawn in lot:
                choice, loading_seed, seed = seeds[drawn].tolist()
                patient = self._patients[drawn]
                items = self.cohort.patients[patient]
                if self._most_items and len(items) > self._most_items:
                    items = random.Random(choice).sample(items, self._most_items)
                yield _Order(items, loading_seed, seed, patient, self.cohort.ids[patient])
            # This reseeds the dataset's generators, which would recall who was loaded last.
            yield _Order([], afterwards, ends_lot=True)

    def _load(self, orders: Iterator[_Order]) -> Iterator[tuple[list[Any], int, int, bool]]:
        return load(self.cohort.loader, partial(_fill, self.cohort.reader), orders)


def _fill(
    reader: IdReader | None, source: Source, order: _Order
) -> tuple[list[Any], int, int, bool]:
    if not order.indices and not order.ends_lot:
        source.look_again()
    items = source.items(order.indices, order.loading_seed)
    for index, item in zip(order.indices, items, strict=True):
        if reader is not None and read_id(reader, item, index) != order.id:
            raise MedprivError(
                f"Item {index} now belongs to another patient than when the fit began, so one "
                "patient could count several times. Keep each patient's items at fixed indices."
            )
    return source.batches(items), order.seed, order.patient, order.ends_lot
