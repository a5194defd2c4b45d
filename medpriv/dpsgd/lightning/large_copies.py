"""Copies of large tables, which cost a patient only the parts that their step touches."""

import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partialmethod
from typing import Any, BinaryIO

import numpy as np
from torch.utils._pytree import tree_map_only

#: A list or dict with more entries is copied an entry at a time.
LONG = 256
_LARGE_BYTES = 2**22
_MOST_SNAPSHOTS = 64  # Each keeps a file open.


class Snapshots:
    """Large arrays as they are at one step. A page is copied when a patient writes to it."""

    def __init__(self) -> None:
        #: By its owner's ID: a file in memory, and the call that closes it when the owner goes.
        self._files: dict[int, tuple[BinaryIO, weakref.finalize[[], Any]]] = {}
        self._filled: set[int] = set()

    def expire(self) -> None:
        """Hooks may have changed the arrays. Those that the last step did not read are let go."""
        for key in self._files.keys() - self._filled:
            self._files.pop(key)[1]()
        self._filled.clear()

    def __del__(self) -> None:
        for _, close in self._files.values():
            close()

    def takes(self, owner: object, size: int) -> bool:
        has_room = id(owner) in self._files or len(self._files) < _MOST_SNAPSHOTS
        return size >= _LARGE_BYTES and has_room and hasattr(os, "memfd_create")

    def copy(self, owner: object, array: np.ndarray) -> np.ndarray:
        if (key := id(owner)) not in self._files or not self._files[key][1].alive:
            file: BinaryIO = os.fdopen(os.memfd_create("medpriv"), "r+b")
            self._files[key] = file, weakref.finalize(owner, file.close)
            self._filled.discard(key)
        file = self._files[key][0]
        if key not in self._filled:
            file.seek(0)
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            file.flush()
            self._filled.add(key)
        pages = mmap.mmap(file.fileno(), array.nbytes, access=mmap.ACCESS_COPY)
        return np.ndarray(array.shape, array.dtype, pages)


def _whole(self: Any, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    for each in (self, *arguments):
        if isinstance(each, LazyDict | LazyList):
            each._fill()
    return method(self, *arguments, **keywords)


def _filled_by(names: str) -> Callable[[type], type]:
    """Let the named methods of a lazy container copy all that is left before they run."""

    def decorate(kind: type) -> type:
        for name in names.split():
            setattr(kind, name, partialmethod(_whole, getattr(kind.__base__, name)))
        return kind

    return decorate


@_filled_by("""__iter__ __reversed__ __len__ __eq__ __ne__ __repr__ __or__ __ror__ __delitem__
    __reduce_ex__ keys values items copy pop popitem clear""")
class LazyDict(dict[Any, Any]):
    """A dict whose values are copied when they are first read."""

    _real: Mapping[Any, Any] = {}
    _copy: Callable[[Any, Any], Any]

    @classmethod
    def of(cls, real: Mapping[Any, Any], copy: Callable[[Any, Any], Any]) -> "LazyDict":
        lazy = cls()
        lazy._real, lazy._copy = real, copy
        return lazy

    def __missing__(self, key: Any) -> Any:
        self[key] = value = self._copy(key, self._real[key])
        return value

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._real

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else super().setdefault(key, default)

    def discard(self) -> None:
        """Drop the copies, and make no more."""
        vars(self).clear()
        dict.clear(self)

    def _fill(self) -> None:
        if self._real:
            entries = {key: self[key] for key in list(self._real)} | dict(dict.items(self))
            self.discard()
            self.update(entries)


class _Unread:
    """Holds an entry's place. PyTorch reads lists directly, and is sent back to fill them."""

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, arguments: Iterable[Any] = (), keywords: Any = None
    ) -> Any:
        arguments, keywords = tree_map_only(LazyList, list, (arguments, keywords or {}))
        return function(*arguments, **keywords)


_UNREAD = _Unread()


@_filled_by("""__iter__ __reversed__ __contains__ __eq__ __ne__ __lt__ __gt__ __le__ __ge__ __repr__
    __add__ __mul__ __rmul__ __imul__ __setitem__ __delitem__ __reduce_ex__
    copy count index insert pop remove reverse sort""")
class LazyList(list[Any]):
    """A list whose entries are copied when they are first read."""

    _real: list[Any] | None = None
    _copy: Callable[[Any], Any]

    @classmethod
    def of(cls, real: list[Any], copy: Callable[[Any], Any]) -> "LazyList":
        lazy = cls([_UNREAD] * len(real))
        lazy._real, lazy._copy = real, copy
        return lazy

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        if (entry := super().__getitem__(index)) is _UNREAD and self._real:
            at = range(len(self))[index]
            list.__setitem__(self, at, entry := self._copy(self._real[at]))
        return entry

    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + self[:]

    def _fill(self) -> None:
        if self._real:
            self[:]
            self._real = None
