"""Protecting items from a source that refills one buffer or dict for each item.

The plain loop finishes an item before it asks for the next. A map reads ahead, so it has to keep
each item as it was when the source yielded it. But a copy is not always right either: on threads a
function may change the caller's own objects, as it does in the loop.
"""

from __future__ import annotations

import collections
import io
import itertools
import pathlib
import pickle
import types
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import jax
import numpy as np

from ._arrays import NUMPY_NUMBERS
from ._memmap import mapped_file

# When a backend needs copies of the items: "always" if it sends them elsewhere, "if_reused" if it
# runs them on other threads (see `_reuse.py`), and "never" if it runs each before it reads the next.
CopyPolicy = Literal["always", "if_reused", "never"]

_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes}) | NUMPY_NUMBERS
_COLLECTIONS: tuple[Any, ...] = ([], (), range(0), set(), frozenset(), collections.deque())
_COLLECTIONS += ({}.keys(), {}.values(), {}.items())
# Iterating over these runs none of the user's code, so nothing can change an earlier item.
_PASSIVE = frozenset(type(x) for c in _COLLECTIONS for x in (c, iter(c))) | {itertools.repeat}
_READ_AHEAD_BYTES = 64 << 20  # of snapshots
_SMALL_BYTES = 1 << 16


class Snapshot:
    """An item, and a record of its state from which a copy can be made."""

    def __init__(self, item: object, file: io.BytesIO | None = None) -> None:
        self.item = item
        self._state, self._kept = _record(item, file or io.BytesIO())
        self.size = len(self._state)

    def has_changed(self) -> bool:
        state, kept = _record(self.item, io.BytesIO())
        return state != self._state or list(map(id, kept)) != list(map(id, self._kept))

    def copy(self) -> Any:
        """The item as it was, or the item itself if it cannot be copied."""
        if not self._state:
            return self.item
        try:
            return _Restorer(self._state, self._kept).load()
        except Exception:
            return self.item


def is_passive(source: Iterable[Any]) -> bool:
    """Whether reading this source certainly leaves its earlier items alone."""
    return type(source) in _PASSIVE


def is_immutable(item: object) -> bool:
    """A quick test for common items that need no snapshot."""
    if type(item) in _IMMUTABLE:
        return True
    if type(item) is tuple:
        return _IMMUTABLE.issuperset(map(type, item)) or all(map(is_immutable, item))
    return isinstance(item, (jax.Array, pathlib.PurePath))


def is_too_much(size: int) -> bool:
    """Whether snapshots of this many bytes are reason to stop reading ahead."""
    return size > _READ_AHEAD_BYTES


def read_ahead(source: Iterator[Any], policy: CopyPolicy) -> Iterable[Any]:
    """All of a source's items as a list, or as an iterator if they are too large to hold.

    No item is running yet, so any change to an item is the source's doing.
    """
    if is_passive(source):
        return list(source)
    items: list[Any] = []
    snapshots: dict[int, Snapshot] = {}
    size, is_exhausted = 0, False
    for item in source:
        if not is_immutable(item):
            snapshots[len(items)] = snapshot = Snapshot(item)
            size += snapshot.size
        items.append(item)
        if is_too_much(size) and len(items) >= 4:
            break
    else:
        is_exhausted = True
    for i, snapshot in snapshots.items():
        if (policy == "always" and not is_exhausted) or snapshot.has_changed():
            items[i] = snapshot.copy()
    return items if is_exhausted else itertools.chain(items, protected(source, policy))


def protected(source: Iterable[Any], policy: CopyPolicy) -> Iterator[Any]:
    """A source's items, copied if the backend always needs that and the source may refill them."""
    yield from map(_copy, source) if policy == "always" and not is_passive(source) else source


def copy_if_small(item: object) -> Any:
    return Snapshot(item, SmallFile(_SMALL_BYTES)).copy()


class SmallFile(io.BytesIO):
    """Stops the pickling of a large value early."""

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise OverflowError
        return super().write(data)


def _copy(item: object) -> Any:
    return item if is_immutable(item) else Snapshot(item).copy()


def _record(item: object, file: io.BytesIO) -> tuple[bytes, list[object]]:
    """A pickle of the item, and the objects in it that the pickle only refers to."""
    recorder = _Recorder(file)
    try:
        recorder.dump(item)
    except Exception:
        return b"", []
    return file.getvalue(), recorder.kept


def _kept(position: int) -> None:
    """Only a name for the pickle to call. `_Restorer` puts a look-up in its place."""


class _Recorder(pickle.Pickler):
    """Pickles data, and refers to what needs no copy or allows none: code, JAX arrays, files."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.kept: list[object] = []

    def reducer_override(self, obj: object) -> Any:
        if obj is _kept:
            return NotImplemented
        if isinstance(obj, memoryview):
            return memoryview, (np.array(obj),)
        is_mapped = isinstance(obj, np.ndarray) and mapped_file(obj) is not None
        # A callable with no name is a model or the like, which holds data that can be refilled.
        is_code = (callable(obj) and hasattr(obj, "__name__")) or isinstance(obj, types.ModuleType)
        if not (is_mapped or is_code or isinstance(obj, jax.Array) or type(obj) is object):
            try:
                if not isinstance(reduced := obj.__reduce_ex__(5), str):
                    return reduced
            except Exception:  # a lock or an open file, for instance
                pass
        self.kept.append(obj)
        return _kept, (len(self.kept) - 1,)


class _Restorer(pickle.Unpickler):
    def __init__(self, state: bytes, kept: list[object]) -> None:
        super().__init__(io.BytesIO(state))
        self._kept = kept

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, "_kept"):
            return self._kept.__getitem__
        return super().find_class(module, name)
