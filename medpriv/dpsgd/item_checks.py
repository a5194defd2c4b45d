"""Trying a dataset out, to refuse one whose items are not the patient's that was asked for.

A dataset is too large to copy for each patient, and its caches must last. So a few patients are
loaded under a few seeds, once forwards and once backwards, and three things must hold:

1. An item follows from its index and the seed alone. Queues and other memories fail this.
2. The index matters. A dataset that always draws its own case fails this.
3. No two patients read one entry of a list that has an entry for each patient or item. A dataset
   that only sometimes draws another case fails this.

A memory may be written for a rare patient only. So if the user's code has anywhere to keep one,
every item is loaded once. The first items must then be unchanged, and those that wrote last are
tried too.

``CaseOrder`` then watches that the items keep their places during the fit.
"""

import hashlib
import os
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, suppress
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional
from torch.utils.data import Dataset

from medpriv.dpsgd.cohort import Cohort
from medpriv.dpsgd.loading import Source, load, loads_in_workers
from medpriv.dpsgd.memories import Memories
from medpriv.dpsgd.patching import patched
from medpriv.dpsgd.seeding import global_streams_kept, is_users
from medpriv.support.errors import MedprivError

_PATIENTS, _REPEATED_PATIENTS, _SEEDS = 16, 2, 12
_SUMS = 257
_FEWEST_ENTRIES = 5  # A shorter list of the cohort's length may well be something else.
_REMEDY = (
    "Let __getitem__(i) read only case i, and crop or augment it there. In place of a patch queue, "
    "use a transform such as MONAI's RandCropByPosNegLabeld."
)
#: A dataset index and a seed.
_Trial = tuple[int, int]


class _Entry(NamedTuple):
    """One entry of a watched list. A wrapped dataset's entry may itself be any case."""

    cases: int
    key: int | str
    wrapped: bool


class _Outcome(NamedTuple):
    """A sketch of the numbers that a trial loaded, and the list entries that it read."""

    sketch: torch.Tensor
    read: frozenset[_Entry] = frozenset()

    def equals(self, other: "_Outcome") -> bool:
        """Allow for round-off, as when a scan in memory is normalised again in place."""
        if self.sketch.shape != other.sketch.shape:
            return False
        return bool(((self.sketch - other.sketch).abs() <= 1e-4 * self.sketch[1]).all())


def check_items(cohort: Cohort) -> None:
    count = len(cohort.patients)
    chosen = np.linspace(0, count - 1, min(count, _PATIENTS)).round().astype(int)
    indices = [cohort.patients[patient][0] for patient in chosen]
    repeated = [*indices[: _REPEATED_PATIENTS - 1], indices[-1]]
    with global_streams_kept():
        rounds = [_with_writers(cohort, indices), *(repeated for _ in range(1, _SEEDS))]
        work = partial(_try_both_ways, count)
        ((forwards, backwards, changed),) = load(cohort.loader, work, [rounds], one_process=True)
    if not loads_in_workers(cohort.loader):
        cohort.changed_by_loading.update(changed)
    name = type(cohort.loader.dataset).__name__
    if any(not forwards[trial].equals(backwards[trial]) for trial in forwards):
        raise _remembering(cohort, changed.values())
    readers, by_seed = defaultdict(set), defaultdict(set)
    for (index, seed), outcome in forwards.items():
        by_seed[seed].add(outcome.sketch.numpy().tobytes())
        for entry in outcome.read:
            readers[entry].add(index)
    # Patients may have equal items, as generated ones do, if each is seen to read their own.
    identified = cohort.reader is not None or count == 1 or any(not e.wrapped for e in readers)
    ignores_index = all(len(digests) == 1 for digests in by_seed.values())
    is_random = len(set().union(*by_seed.values())) > 1
    shares_a_case = any(len(who) > 1 for who in readers.values())
    if shares_a_case or (ignores_index and is_random and not identified):
        raise MedprivError(
            f"{name} reads other cases than the one at the index it is given, so one patient "
            f"could count several times in a step. {_REMEDY}"
        )


def _with_writers(cohort: Cohort, indices: list[int]) -> list[int]:
    """Add, for each of the user's variables that loading changes, the item that did so last."""
    loader = cohort.loader
    cohort.watched.append(memories := Memories([loader.dataset, loader.collate_fn]))
    if not memories:
        return indices
    owners = {index: at for at, items in enumerate(cohort.patients) for index in items}
    writers: dict[tuple[int, str], int] = {}
    # Workers take orders in turn, so each gets one of the last.
    orders = [*owners, *[None] * max(1, loader.num_workers)]
    for index, (process, names, same) in zip(orders, load(loader, _Writes(), orders), strict=True):
        if not same:
            raise _remembering(cohort, (name for _, name in writers))
        if index is not None:
            writers |= {(process, name): index for name in names}
    memories.put_back()
    # Items of one patient may read the same case, so each patient is tried with one.
    return sorted({owners[index]: index for index in (*indices, *writers.values())}.values())


class _Writes:
    """Loads an item, and names the variables that this changed in its process.

    Without an index, it tells whether its first items are still as they were.
    """

    def __init__(self) -> None:
        self._memories: Memories | None = None
        self._first: dict[int, _Outcome] = {}

    def __call__(self, source: Source, index: int | None) -> tuple[int, list[str], bool]:
        if self._memories is None:
            self._memories = Memories([source.dataset, source.collate])
        same = True
        if index is None:
            same = all(was.equals(_Outcome(_sketch(source, i))) for i, was in self._first.items())
        elif len(self._first) < _REPEATED_PATIENTS:
            self._first[index] = _Outcome(_sketch(source, index))
        else:
            source.batches(source.items([index], seed=0))
        return os.getpid(), list(self._memories.changes().values()), same


def _remembering(cohort: Cohort, changed: Iterable[str]) -> MedprivError:
    names = ", ".join(sorted(set(changed)))
    return MedprivError(
        f"{type(cohort.loader.dataset).__name__} gave different items for the same index and the "
        "same random seed, so an item may belong to another patient or depend on who was loaded "
        f"before. {f'Loading changes {names}. ' if names else ''}{_REMEDY} Draw random numbers "
        "from NumPy, torch or the random module, and do not change stored scans in place (for "
        "CacheDataset, keep copy_cache=True)."
    )


def cohort_digest(cohort: Cohort) -> bytes:
    """Identify who is at each index, so that processes can compare their cohorts."""
    whole = hashlib.sha256(repr([cohort.patients, cohort.ids]).encode())
    if cohort.reader is None:  # IDs such as range(n) say nothing about the items.
        indices = [index for patient in cohort.patients for index in patient]
        with global_streams_kept():
            for sketch in load(cohort.loader, _sketch, indices):
                whole.update(sketch.numpy().tobytes())
    return whole.digest()


def _sketch(source: Source, index: int, seed: int = 0) -> torch.Tensor:
    """Return interleaved sums of an item's numbers, and of their sizes."""
    # NumPy takes an unseeded generator's seed from here. Such a generator is fresh for each item,
    # which is sound, and this makes it repeat.
    with patched(np.random.bit_generator, "randbits", random.getrandbits):
        batches = source.batches(source.items([index], seed))
    sums = [torch.zeros(2, 1, dtype=torch.float64)]
    for numbers in _numbers(batches):
        padded = functional.pad(numbers.flatten(), (0, -numbers.numel() % _SUMS))
        rows = padded.double().nan_to_num(0, 0, 0).view(-1, _SUMS)
        sums.append(torch.stack([rows.sum(0), rows.abs().sum(0)]))
    return torch.cat(sums, 1)


def _numbers(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        values = value.as_subclass(torch.Tensor).detach().cpu().to_dense()
        yield values.abs() if values.is_complex() else values
    elif isinstance(value, np.ndarray | Number):
        if (array := np.asarray(value)).dtype.kind in "biufc":
            yield torch.from_numpy(array.real.astype(np.float64))
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _numbers(part)
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _numbers([v for v in vars(value).values() if not hasattr(v, "__dict__")])
        yield from _numbers([v for v in vars(value).values() if isinstance(v, torch.Tensor)])


def _try_both_ways(
    patients: int, source: Source, rounds: list[list[int]]
) -> tuple[dict[_Trial, _Outcome], dict[_Trial, _Outcome], dict[Hashable, str]]:
    """Also return what loading changed. The first item may set things up, and does not count."""
    parts = list(_dataset_parts([source.dataset, source.collate], set()))
    fresh = [(vars(part), dict(vars(part))) for part in parts if is_users(type(part).__module__)]
    sizes = {patients, *(len(part) for part in parts if _is_sized_dataset(part))}
    memories = Memories([source.dataset, source.collate])
    changed: dict[Hashable, str] = {}
    outcomes: list[dict[_Trial, _Outcome]] = []
    for direction in (1, -1):
        # Start again from the first state, or a memory of the first case would go unnoticed.
        for attributes, before in fresh:
            attributes.update(before)
        memories.put_back()
        source.forget_generators()
        trials = [(i, seed) for seed, indices in enumerate(rounds) for i in indices[::direction]]
        outcomes.append({})
        for at, trial in enumerate(trials):
            outcomes[-1][trial] = _try(source, *trial, parts, sizes)
            if (changes := memories.changes()) and at:
                changed |= changes
    return outcomes[0], outcomes[1], changed


def _try(source: Source, index: int, seed: int, parts: list[Any], sizes: set[int]) -> _Outcome:
    read: set[_Entry] = set()
    with suppress(Exception), ExitStack() as watchers:  # Not all code accepts a watcher.
        for part in parts:
            for name, value in list(vars(part).items()):
                if _lists_cases(value, sizes):
                    watchers.enter_context(patched(part, name, _Watcher(value, read)))
        return _Outcome(_sketch(source, index, seed), frozenset(read))
    return _Outcome(_sketch(source, index, seed))


def _dataset_parts(values: Any, seen: set[int]) -> Iterator[Any]:
    """Yield the datasets and transforms among ``values``, and those that they wrap."""
    for value in values:
        if id(value) in seen or isinstance(value, type | torch.Tensor | torch.nn.Module):
            continue
        if type(value) in (list, tuple):
            yield from _dataset_parts(value[:_PATIENTS], seen)
        elif hasattr(value, "__dict__") and (callable(value) or hasattr(value, "__getitem__")):
            seen.add(id(value))
            yield value
            yield from _dataset_parts(list(vars(value).values()), seen)


def _is_sized_dataset(value: Any) -> bool:
    return isinstance(value, Dataset) and hasattr(value, "__len__")


def _lists_cases(value: Any, sizes: set[int]) -> bool:
    if _is_sized_dataset(value) or isinstance(value, dict):
        records = True
    elif isinstance(value, torch.Tensor | np.ndarray):
        records = value.ndim > 1 or (value.ndim == 1 and str(value.dtype).startswith(("<U", "o")))
    elif isinstance(value, list | tuple) and value:
        records = not (isinstance(value[0], Number) or callable(value[0]))
    else:
        return False
    return records and len(value) in sizes and len(value) >= _FEWEST_ENTRIES


class _Watcher:
    """Stands for a list of cases, and notes which of them are read."""

    def __init__(self, cases: Any, read: set[_Entry]) -> None:
        self._cases, self._read = cases, read

    def __getitem__(self, key: Any) -> Any:
        entry = key[0] if isinstance(key, tuple) and not isinstance(self._cases, dict) else key
        entry = entry.tolist() if hasattr(entry, "tolist") else entry
        if isinstance(entry, int | str):
            self._read.add(_Entry(id(self._cases), entry, isinstance(self._cases, Dataset)))
        return self._cases[key]

    def __len__(self) -> int:
        return len(self._cases)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._cases)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cases, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._cases)


class CaseOrder:
    """Notices when the dataset's lists are shuffled, after which its IDs would be wrong."""

    def __init__(self, cohort: Cohort) -> None:
        # IDs that are read from the items are checked at every step anyway.
        self._roots = [cohort.loader.dataset] if cohort.reader is None else []
        parts = _dataset_parts(self._roots, set())
        self._sizes = {len(cohort.patients), *(len(p) for p in parts if _is_sized_dataset(p))}
        self._sizes.add(len(cohort.loader.dataset))  # type: ignore[arg-type]
        self._first = {place: _marks(cases) for place, cases in self._lists()}

    def require_unchanged(self) -> None:
        for place, cases in self._lists():
            if (before := self._first.get(place, [])) == (marks := _marks(cases)):
                continue
            unique = {mark for mark, count in Counter(before).items() if count == 1}
            pairs = zip(before, marks, strict=False)
            # A list of counts or losses changes too, but its entries do not change places.
            if sum(now != then and {now, then} <= unique for then, now in pairs) > 1:
                raise MedprivError(
                    "The training dataset was reordered during the fit, so its items no longer "
                    "match their patients. Do not shuffle it: the callback samples at random."
                )

    def _lists(self) -> Iterator[tuple[Hashable, Any]]:
        owners = [{"": root} for root in self._roots]
        owners += map(vars, _dataset_parts(self._roots, set()))
        for at, owner in enumerate(owners):
            for name, value in owner.items():
                for index, part in enumerate(value if type(value) is tuple else [value]):
                    is_list = isinstance(part, list) or bool(getattr(part, "ndim", False))
                    if is_list and isinstance(part, Sized) and len(part) in self._sizes:
                        yield (at, name, index), part


def _marks(cases: Any) -> list[Hashable]:
    """Return something quick to compare for each entry: its identity, or a few of its values."""
    if isinstance(cases, list):
        return [entry if isinstance(entry, int | str) else id(entry) for entry in cases]
    if not isinstance(cases, np.ndarray | torch.Tensor):
        return []
    steps = [1 + length // 8 if cases.ndim > 2 else 1 + length // 64 for length in cases.shape[1:]]
    sample = cases[(slice(None), *(slice(step // 2, None, step) for step in steps))]
    if cases.dtype == object:
        return _marks(list(cases))
    return list(map(tuple, sample.reshape(len(cases), -1).tolist()))
