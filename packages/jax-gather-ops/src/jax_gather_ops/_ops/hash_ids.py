"""`hash_ids`: map raw ids of up to 64 bits to the rows of a table."""

from __future__ import annotations

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Int32, Integer

from .._hashing import mix
from .ids import check_policy, integers
from .lookup import row_count


def hash_ids(
    ids: Integer[ArrayLike, "*ids"],
    rows: int,
    *,
    high: Integer[ArrayLike, "*ids"] | None = None,
    seed: int = 0,
    pad_id: int | None = None,
) -> Int32[Array, "*ids"]:
    """Hash ids of up to 64 bits to rows in `[0, rows)`.

    An id's row depends only on its value, `rows` and `seed`: not on its dtype, the device or the
    release. With x64 off, `jax.jit` cuts a 64-bit argument to 32 bits before any function sees it,
    so traced 32-bit ids need `high`. Or hash NumPy ids before the jitted step.

    Args:
        ids: Integers of any shape. NumPy arrays and Python ints keep all their 64 bits.
        rows: The number of rows of the table.
        high: The upper 32 bits of each id, if `ids` holds only the lower 32. Pass 0 if all ids are
            in `[0, 2**32)`.
        seed: Chooses one of 2**32 hash functions.
        pad_id: A raw id that is padding. It gives -1, for `lookup` or `bag` with `pad_id=-1`.

    Returns:
        int32 rows, with the shape of `ids`.

    Raises:
        TypeError: If the ids are not integers, or `rows` or `seed` is not an int.
        ValueError: If `rows` or `seed` is out of range, or `high` does not match `ids`, or traced
            ids need it.

    >>> rows = hash_ids(np.array([7, 2**32 + 7, 0]), 1000, pad_id=0)
    >>> bool(rows[0] != rows[1]), int(rows[2])
    (True, -1)
    """
    if isinstance(rows, int | np.integer) and rows < 1:
        raise ValueError(f"hash_ids: rows must be at least 1, but is {rows}.")
    rows = row_count("hash_ids", rows, name="rows")
    check_policy("hash_ids", "nan", pad_id)
    if not isinstance(seed, int | np.integer):
        raise TypeError(f"hash_ids: seed must be a Python int, but is {seed!r}.")
    if not 0 <= seed < 2**32:
        raise ValueError(f"hash_ids: seed must be in [0, 2**32), but is {seed}.")
    numbers = integers("hash_ids", "ids", _as_64_bits(ids))
    lower, upper = _halves(numbers)
    if high is None:
        _check_not_cut(numbers)
    else:
        given = integers("hash_ids", "high", high)
        if given.shape not in ((), numbers.shape):
            raise ValueError(
                f"hash_ids: high has shape {given.shape}, but ids has {numbers.shape}. "
                "Pass the upper 32 bits of each id."
            )
        upper = _halves(given)[0]

    # Wrapping is intended, and NumPy would warn of it for a scalar.
    with np.errstate(over="ignore"):
        salt = mix(np.asarray(seed, np.uint32) + np.uint32(0x9E3779B9))
        hashed = (mix(mix(lower ^ mix(upper ^ salt)) + upper) % np.uint32(rows)).astype(np.int32)
    if pad_id is not None:
        pad = operator.index(pad_id)
        is_pad = (lower == np.uint32(pad % 2**32)) & (upper == np.uint32((pad >> 32) % 2**32))
        hashed = jnp.where(is_pad, np.int32(-1), hashed)
    return jnp.asarray(hashed)


def _check_not_cut(ids: Array | np.ndarray) -> None:
    """Raise if the ids may be what a transform left of 64-bit ones. No trace of that remains."""
    is_traced = isinstance(ids, jax.core.Tracer)
    if (
        is_traced
        and ids.dtype.itemsize == 4
        and jax.dtypes.canonicalize_dtype(np.int64) != np.int64
    ):
        raise ValueError(
            f"hash_ids: ids is a traced {ids.dtype} array. With x64 off, JAX cuts 64-bit arguments "
            "to that, and they would hash to other rows. Hash them before the jitted function, or "
            "pass their upper 32 bits as high. That is high=0 for ids in [0, 2**32), and "
            "high=ids >> 31 for int32 ids that may be negative."
        )


def _as_64_bits(ids: ArrayLike) -> ArrayLike:
    """A list with its ints as uint64. NumPy makes floats of ints on both sides of 2**63."""
    if not isinstance(ids, list | tuple):
        return ids
    leaves = jax.tree.leaves(ids)
    if not all(type(x) is int or isinstance(x, np.integer) for x in leaves):
        return ids
    if not all(-(2**63) <= int(x) < 2**64 for x in leaves):
        return ids
    return jax.tree.map(lambda x: np.uint64(int(x) % 2**64), ids)


def _halves(ids: Any) -> tuple[Any, Any]:
    """The lower and upper 32 bits of each id's 64-bit two's complement, as uint32."""
    if not isinstance(ids, jax.Array):
        wide = ids.astype(np.uint64)
        return wide.astype(np.uint32), (wide >> np.uint64(32)).astype(np.uint32)
    if ids.dtype.itemsize == 8:
        halves = lax.bitcast_convert_type(ids, jnp.uint32)
        return halves[..., 0], halves[..., 1]
    if jnp.issubdtype(ids.dtype, jnp.unsignedinteger):
        return ids.astype(jnp.uint32), jnp.zeros_like(ids, jnp.uint32)
    ids = ids.astype(jnp.int32)
    lower, sign = (lax.bitcast_convert_type(x, jnp.uint32) for x in (ids, ids >> 31))
    return lower, sign
