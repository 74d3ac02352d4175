"""The quick way for many small values of one form to travel: as a few stacked arrays.

A cloudpickle for each number or row of an array would take far longer than most such items do.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .._arrays import NUMPY_NUMBERS, is_concrete, is_key, stack_alike
from .._memmap import writes_are_shared

# Immutable values that the standard pickler handles.
PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes}) | NUMPY_NUMBERS
_SMALL = 1 << 16  # bytes up to which it pays to stack arrays, which copies them
_DEEPEST = 3


def pack_column(values: Sequence[Any], depth: int = 0) -> Iterable[Any] | None:
    """Something that pickles quickly and gives these values when iterated, or else None."""
    kinds = set(map(type, values))
    if kinds <= PLAIN:
        stacked = stack_alike(values)
        return values if stacked is None else stacked
    if len(kinds) > 1:
        return None
    first = values[0]
    if kinds == {np.ndarray}:
        return _pack_numpy(values)
    if kinds == {np.str_}:
        return _Strings(list(map(str, values)))
    if kinds in ({tuple}, {dict}) and not any(values):
        return [type(first)() for _ in values]
    if kinds in ({tuple}, {dict}) and depth < _DEEPEST:
        return _pack_records(values, depth)
    if is_concrete(first) and not is_key(first) and first.nbytes <= _SMALL:
        if any(x.weak_type or x.dtype != first.dtype or x.shape != first.shape for x in values):
            return None
        return _JaxRows(np.array(list(map(np.asarray, values))))
    return None


def quick_copy(value: Any, depth: int = 0) -> Any:
    """A copy of a result that the standard pickler can send, or `NotImplemented`."""
    kind = type(value)
    if kind in PLAIN:
        return value
    if kind is np.ndarray and _is_small(value) and value.flags.writeable:
        return value.copy()
    if kind in (tuple, dict) and len(value) <= 32 and depth < _DEEPEST:
        parts = [quick_copy(x, depth + 1) for x in (value.values() if kind is dict else value)]
        if not any(x is NotImplemented for x in parts) and (kind is tuple or _has_str_keys(value)):
            return tuple(parts) if kind is tuple else dict(zip(value, parts, strict=True))
    return NotImplemented


def _is_small(array: np.ndarray) -> bool:
    """Whether it is a small array of numbers, and not in Fortran order, which a copy would lose."""
    return array.nbytes <= _SMALL and array.dtype.type in NUMPY_NUMBERS and not array.flags.fnc


def _has_str_keys(record: dict[Any, Any]) -> bool:
    return all(type(key) is str for key in record)


def _pack_numpy(arrays: Sequence[np.ndarray]) -> _NumpyRows | None:
    writeable = {x.flags.writeable for x in arrays}
    if len(writeable) > 1 or not all(map(_is_small, arrays)):
        return None
    if any(map(writes_are_shared, {id(x.base): x for x in arrays}.values())):
        return None
    stacked = stack_alike(arrays)
    return None if stacked is None else _NumpyRows(stacked, writeable.pop())


def _pack_records(records: Sequence[Any], depth: int) -> _Records | None:
    first = records[0]
    keys = list(first) if type(first) is dict else None
    if not 0 < len(first) <= 32 or any(len(x) != len(first) for x in records):
        return None
    if keys and not (_has_str_keys(first) and all(list(x) == keys for x in records)):
        return None
    columns = [pack_column([x[k] for x in records], depth + 1) for k in keys or range(len(first))]
    return None if any(column is None for column in columns) else _Records(keys, columns)


@dataclasses.dataclass
class _Records:
    keys: list[str] | None  # None for tuples
    columns: list[Any]

    def __iter__(self) -> Iterator[Any]:
        rows, keys = zip(*self.columns, strict=True), self.keys
        return rows if keys is None else (dict(zip(keys, row, strict=True)) for row in rows)


@dataclasses.dataclass
class _NumpyRows:
    stacked: np.ndarray
    writeable: bool

    def __iter__(self) -> Iterator[np.ndarray]:
        if self.writeable:
            return map(np.copy, self.stacked)  # a view would keep the whole stack alive
        self.stacked.flags.writeable = False
        return iter(self.stacked)


@dataclasses.dataclass
class _JaxRows:
    stacked: np.ndarray

    def __iter__(self) -> Iterator[jax.Array]:
        return iter(jax.device_put([self.stacked[i, ...] for i in range(len(self.stacked))]))


@dataclasses.dataclass
class _Strings:
    texts: list[str]

    def __iter__(self) -> Iterator[np.str_]:
        return map(np.str_, self.texts)
