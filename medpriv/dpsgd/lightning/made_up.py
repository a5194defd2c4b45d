"""A batch that a step accepts, and that keeps no number or size of the patient it imitates.

Every length that the step lets us change gets a fixed value. A length that it does not, such as
the channels that its network takes, follows from the code and is the same for every patient.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from copy import copy
from itertools import combinations
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from monai.data import MetaTensor

#: A longer axis is taken for an image's side, or for one of our fixed lengths.
MOST_CHANNELS = 16
_FIXED_LENGTHS = (MOST_CHANNELS + 1, 32, 64, 128, 256)
_MOST_TIED = 3
_ALWAYS_FITS = 2**20  # Numbers in a batch.
#: The keys that lead to an array or a list, and one of its axes.
_Axis = tuple[tuple[Hashable, ...], int]


def made_up(batch: Any, value: int) -> Any:
    """Return a batch of the same form, in which every number is ``value`` and all text is empty."""

    def fill(item: Any) -> Any:
        if isinstance(item, torch.Tensor | np.ndarray):
            return _full(item, item.shape, value)
        return "" if isinstance(item, str) else type(item)(value)

    kinds = (torch.Tensor, np.ndarray, np.number, np.bool_, str, int, float)
    return apply_to_collection(batch, kinds, fill)


def with_fixed_lengths(batch: Any, value: int, accepts: Callable[[Any], bool]) -> Any:
    """Change a made-up batch's lengths, the longest first: that makes the later tries cheap."""
    lengths, fixed = dict(_axes(batch, ())), dict[_Axis, int]()
    most = max(2 * _size(lengths), _ALWAYS_FITS)
    for length in sorted(set(lengths.values()), reverse=True):
        # A first axis of 1 counts the one item that was loaded.
        equal = [axis for axis, n in lengths.items() if n == length and (n, axis[1]) != (1, 0)]
        for group in _groups(equal, is_side=length > MOST_CHANNELS):
            if fixed.keys().isdisjoint(group):
                tries = (fixed | dict.fromkeys(group, new) for new in _FIXED_LENGTHS)
                fitting = [each for each in tries if _size(lengths | each) <= most]
                for each in fitting or [fixed | dict.fromkeys(group, 2)]:
                    if accepts(_resized(batch, (), each, value)):
                        fixed = each
                        break
    return _resized(batch, (), fixed, value)


def _groups(axes: list[_Axis], *, is_side: bool) -> list[tuple[_Axis, ...]]:
    """Axes of equal length may have to change together, or be equal only by chance."""
    counts = (len(axes), 1) if is_side else (*range(1, _MOST_TIED + 1), len(axes))
    return [group for n in dict.fromkeys(counts) if n for group in combinations(axes, n)]


def _size(lengths: dict[_Axis, int]) -> int:
    sizes: dict[Hashable, int] = {}
    for (path, _), length in lengths.items():
        sizes[path] = sizes.get(path, 1) * length
    return sum(sizes.values())


def _parts(item: Any) -> Iterator[tuple[Hashable, Any]]:
    """Entries of a list that are all alike share a key, so that they stay alike."""
    if isinstance(item, Mapping):
        return iter(item.items())
    are_alike = type(item) is list and len({tuple(_axes(part, ())) for part in item}) == 1
    return ((0 if are_alike else at, part) for at, part in enumerate(item))


def _axes(item: Any, path: tuple[Hashable, ...]) -> Iterator[tuple[_Axis, int]]:
    if isinstance(item, torch.Tensor | np.ndarray):
        yield from (((path, axis), length) for axis, length in enumerate(item.shape))
    elif isinstance(item, Mapping | list | tuple):
        if type(item) is list and item:
            yield (path, -1), len(item)
        for key, part in _parts(item):
            yield from _axes(part, (*path, key))


def _resized(item: Any, path: tuple[Hashable, ...], lengths: dict[_Axis, int], value: int) -> Any:
    if isinstance(item, torch.Tensor | np.ndarray):
        shape = [lengths.get((path, axis), length) for axis, length in enumerate(item.shape)]
        return _full(item, shape, value)
    if not isinstance(item, Mapping | list | tuple):
        return item
    parts = [_resized(part, (*path, key), lengths, value) for key, part in _parts(item)]
    if isinstance(item, Mapping):
        entries = dict(zip(item, parts, strict=True))
        if not isinstance(item, MutableMapping):
            return entries
        (twin := copy(item)).update(entries)
        return twin
    if (path, -1) in lengths:
        return [parts[at % len(parts)] for at in range(lengths[path, -1])]
    return getattr(item, "_make", type(item))(parts)


def _full(item: Any, shape: Any, value: int) -> Any:
    if isinstance(item, np.ndarray):
        return np.full(shape, value, item.dtype)
    filled = torch.full(shape, value, dtype=item.dtype)
    if isinstance(item, MetaTensor):
        filled = filled.as_subclass(MetaTensor)
        filled.meta, filled.is_batch = made_up(item.meta, value), item.is_batch
        filled.applied_operations, filled._pending_operations = [], []
    return filled
