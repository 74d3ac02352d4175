"""Find where the values of two arrays differ, on the host.

The rule is `|x - y| <= atol + rtol * |y|`, in 64 bits. That is slow to apply, so the arrays are read
in blocks that fit the cache, and a block that a quick test finds close is passed over.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ._leaves import same_static

_BLOCK = 1 << 16  # elements


class Mismatch(NamedTuple):
    """How many elements differ, and the worst of them: the first with the largest error."""

    total: int
    position: int  # in the flattened array
    x: Any
    y: Any
    error: float | None  # None if the elements are not numbers


@functools.cache
def is_numeric(dtype: np.dtype) -> bool:
    if jax.dtypes.issubdtype(dtype, jax.dtypes.extended) or dtype.kind in "mM":
        return False
    return bool(dtype.kind == "b" or jnp.issubdtype(dtype, jnp.number))


@np.errstate(all="ignore")
def find_mismatch(x: np.ndarray, y: np.ndarray, rtol: float, atol: float) -> Mismatch | None:
    """Compare arrays of one shape. If their dtypes differ, the exact values are compared."""
    x, y = x.reshape(-1), y.reshape(-1)
    total, worst = 0, None
    for start in range(0, x.size, _BLOCK):
        blocks = x[start : start + _BLOCK], y[start : start + _BLOCK]
        if _is_surely_close(*blocks, rtol, atol):
            continue
        found = _compare_exactly(*blocks, rtol, atol)
        if found is not None:
            total += found.total
            if worst is None or _severity(found.error) > _severity(worst.error):
                worst = found._replace(position=start + found.position)
    return None if worst is None else worst._replace(total=total)


def _severity(error: float | None) -> tuple[bool, float]:
    """Orders errors as `np.argmax` does, with NaN above all others."""
    return error != error, error or 0


def _is_surely_close(x: np.ndarray, y: np.ndarray, rtol: float, atol: float) -> bool:
    if x.dtype == y.dtype and not x.dtype.hasobject and x.tobytes() == y.tobytes():
        return True
    dtype = _quick_dtype(x.dtype, y.dtype)
    if dtype is None:
        return False
    x, y = x.astype(dtype, copy=False), y.astype(dtype, copy=False)
    return bool(((np.abs(x - y) < short_bound(np.abs(y), rtol, atol)) | (x == y)).all())


def short_bound(size: Any, rtol: Any, atol: Any) -> Any:
    """The tolerance, less a margin for all that float32 can round or flush to zero."""
    return size * (rtol * 0.99999) + (atol * 0.99999 - 1e-37)


@functools.cache
def _quick_dtype(*dtypes: np.dtype) -> np.dtype | None:
    """A dtype with fast arithmetic that holds these exactly, if they are floats."""
    if not all(is_numeric(dtype) and jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes):
        return None
    return np.result_type(np.float32, *(dtype for dtype in dtypes if dtype.itemsize > 4))


def _compare_exactly(x: np.ndarray, y: np.ndarray, rtol: float, atol: float) -> Mismatch | None:
    if x.dtype != y.dtype:
        x, y = _widened(x), _widened(y)
    wrong = _unequal(x, y)
    error = _absolute_error(x, y)
    if error is not None:
        size = np.abs(y.astype(np.complex128 if y.dtype.kind == "c" else np.float64)) if rtol else 0
        wrong &= ~((error <= atol + rtol * size) & (error < np.inf))
    total = int(np.count_nonzero(wrong))
    if not total:
        return None
    at = int(np.argmax(wrong if error is None else np.where(wrong, error, -1)))
    return Mismatch(total, at, x[at], y[at], None if error is None else float(error[at]))


def _widened(x: np.ndarray) -> np.ndarray:
    """The same values in a dtype that NumPy can compare with any other without rounding."""
    if (x.dtype.kind in "iufc" and x.itemsize >= 8) or not is_numeric(x.dtype):
        return x
    return x.astype(np.float64 if jnp.issubdtype(x.dtype, jnp.inexact) else np.int64)


def _unequal(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.names is not None:
        fields = (_unequal(x[name], y[name]) for name in x.dtype.names)
        by_record = (wrong.any(axis=tuple(range(x.ndim, wrong.ndim))) for wrong in fields)
        return functools.reduce(np.logical_or, by_record, np.zeros(x.shape, bool))
    if x.dtype == y.dtype == object:
        same = [same_static(p, q) for p, q in zip(x.flat, y.flat, strict=True)]
        return np.logical_not(same).reshape(x.shape)
    return (x != y) & ((x == x) | (y == y))


def _absolute_error(x: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    if not (_holds_numbers(x) and _holds_numbers(y)):
        return None
    if x.dtype.kind in "iu" and x.dtype == y.dtype:
        # Unsigned subtraction is exact, where a cast to float would lose the low bits.
        high, low = np.maximum(x, y).astype(np.uint64), np.minimum(x, y).astype(np.uint64)
        return (high - low).astype(np.float64)
    wide: Any = x.dtype if x.itemsize > 8 else np.float64
    if "c" in (x.dtype.kind, y.dtype.kind):
        wide = np.result_type(wide, np.complex128)
    if x.dtype.kind in "iuO" and y.dtype.kind in "iuO":  # Python ints of any size
        x, y, wide = x.astype(object), y.astype(object), object
    return np.abs(x.astype(wide) - y.astype(wide)).astype(np.float64)


def _holds_numbers(x: np.ndarray) -> bool:
    if x.dtype == object:
        return all(type(item) is int for item in x)
    return x.dtype != bool and is_numeric(x.dtype)
