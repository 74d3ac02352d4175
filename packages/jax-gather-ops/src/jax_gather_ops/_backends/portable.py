"""Gather, bag, scatter and merge in plain JAX: the path for GPU and TPU, and the fallback."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import PyTree

from .._compat import Value
from .._types import Fill, fill_value, in_range, is_inexact, or_sentinel, sum_dtype, trailing

# Which ids share an output row: none, those along the last axis, or runs that start at offsets.
Pool = Literal["none", "last", "offsets"]

# Gathers that are summed in one fused pass over the output.
_UNROLL = 16
# Outputs smaller than this take more ids of a bag at once, so that a pass is worth its launch.
_MIN_PASS = 2**15


def split_extras(extras: Sequence[Value], weighted: bool, pool: Pool) -> tuple[Any, Any]:
    """The optional operands: weights, then offsets."""
    return extras[0] if weighted else None, extras[-1] if pool == "offsets" else None


def over_leading(fn: Callable[..., Any], count: int) -> Callable[..., Any]:
    """`fn`, mapped over the first `count` axes of its arguments."""
    for _ in range(count):
        fn = jax.vmap(fn)
    return fn


def replicate_leading(x: Array) -> Array:
    """In a lowering, have every device hold all of axis 0. Columns may stay sharded."""
    if not jax.sharding.get_abstract_mesh().auto_axes:
        return x
    free = [PartitionSpec.UNCONSTRAINED] * (x.ndim - 1)
    return lax.with_sharding_constraint(x, PartitionSpec(None, *free))


def bag_of_each_id(offsets: Array, count: int) -> Array:
    """For each of `count` ids, the index of the ragged bag that it is in."""

    def one(offsets: Array) -> Array:
        starts = jnp.zeros(count, jnp.int32).at[offsets].add(1, mode="drop")
        return jnp.cumsum(starts, dtype=jnp.int32) - 1

    return over_leading(one, offsets.ndim - 1)(offsets)


def take(table: Array, ids: Array) -> Array:
    """Rows of `table`. An id outside it gives one of its rows."""
    if table.shape[0] == 0:
        return jnp.zeros(ids.shape + table.shape[1:], table.dtype)
    numbers = lax.GatherDimensionNumbers(
        tuple(range(ids.ndim, ids.ndim + table.ndim - 1)), (0,), (0,)
    )
    return lax.gather(table, ids[..., None], numbers, (1, *table.shape[1:]), mode="clip")


def put(tables: Sequence[Array], ids: Array, rows: Sequence[Array]) -> list[Array]:
    """Each table with its `rows` at distinct ids. Ids past the last row are dropped."""
    # `unique_indices` covers the dropped ids too, so each of them gets a different negative id.
    ids = jnp.where(ids < tables[0].shape[0], ids, -1 - lax.iota(jnp.int32, ids.shape[0]))
    options: Any = {"mode": "drop", "unique_indices": True, "wrap_negative_indices": False}
    return [
        x.at[ids].set(replicate_leading(part), **options)
        for x, part in zip(tables, rows, strict=True)
    ]


def _take_or_zero(table: Array, ids: Array) -> Array:
    rows = take(table, ids)
    valid = trailing(in_range(ids, table.shape[0]), rows.ndim)
    return jnp.where(valid, rows, np.zeros((), rows.dtype))


def gather(
    table: Array, ids: Array, *extras: Array, batch_dims: int, dtype: DTypeLike, **params: Any
) -> Array:
    """`jgo_gather`: read rows, and pool them as `params` say."""
    one = functools.partial(_gather, dtype=dtype, **params)
    return over_leading(one, batch_dims)(table, ids, *extras).astype(dtype)


def _gather(
    table: Array,
    ids: Array,
    *extras: Array,
    weighted: bool,
    pool: Pool,
    fill: Fill,
    dtype: DTypeLike,
    decode: Callable[[Array], Array] = lambda rows: rows,
    on_cpu: bool = False,
) -> Array:
    weights, offsets = split_extras(extras, weighted, pool)
    num_rows = table.shape[0]

    def is_bad(ids: Array) -> Array:
        return ids >= num_rows if fill == "nan_above" else ~in_range(ids, num_rows)

    # A NaN term makes its whole bag NaN, which spares an accelerator a second pass over the ids.
    marks_bad = fill in ("nan", "nan_above")
    marks_terms = marks_bad and pool == "last" and is_inexact(dtype) and not on_cpu

    def terms(ids: Array, weights: Array | None) -> Array:
        rows = decode(take(table, ids)).astype(sum_dtype(dtype))
        if weights is not None:
            rows = rows * trailing(weights, rows.ndim).astype(rows.dtype)
        if fill in ("zero", "nan_above"):
            valid = trailing(in_range(ids, num_rows), rows.ndim)
            rows = jnp.where(valid, rows, np.zeros((), rows.dtype))
        if marks_terms:
            # From a table of two rows, since XLA would compute a mask in a kernel of its own.
            pair = np.array([0, np.nan], rows.dtype).reshape(2, *[1] * (rows.ndim - ids.ndim))
            marks = jnp.broadcast_to(pair, (2, *rows.shape[ids.ndim :]))
            rows = rows + take(marks, is_bad(ids).astype(jnp.int32))
        return rows

    bad = is_bad(ids)
    if pool == "none":
        out = decode((_take_or_zero if fill in ("zero", "nan_above") else take)(table, ids))
    elif pool == "last":
        bad = bad.any(-1)
        if on_cpu:
            row = jax.eval_shape(decode, table).shape[1:]
            out = _sum_last(terms, ids, weights, row, sum_dtype(dtype))
        else:
            # An accelerator's compiler fuses the gather into the sum, but only for a flat list.
            rows = terms(*jax.tree.map(jnp.ravel, (ids, weights)))
            out = rows.reshape(*ids.shape, *rows.shape[1:]).sum(ids.ndim - 1, dtype=rows.dtype)
    else:
        add = over_leading(functools.partial(_add_rows, num_rows=offsets.shape[-1]), ids.ndim - 1)
        bags = bag_of_each_id(offsets, ids.shape[-1])
        out, bad = add(terms(ids, weights), bags), add(bad.astype(jnp.int32), bags) > 0
    if marks_bad and not marks_terms:
        out = jnp.where(trailing(bad, out.ndim), fill_value(out.dtype), out)
    return out


def dequantize(data: Array, bits: int, width: int) -> Array:
    """Decode rows of a quantised table to float32. `QuantizedTable` describes their bytes."""
    codes, tail = data[..., :-8], data[..., -8:]
    # With shifts, since `jax.export` cannot bitcast four bytes to a float under a symbolic shape.
    shifted = [tail[..., i::4].astype(jnp.uint32) << 8 * i for i in range(4)]
    floats = lax.bitcast_convert_type(functools.reduce(operator.or_, shifted), jnp.float32)
    if bits == 4:
        codes = jnp.concatenate([codes & 15, codes >> 4], -1)[..., :width]
    return codes.astype(jnp.float32) * floats[..., :1] + floats[..., 1:]


def quantized_gather(*operands: Array, bits: int, width: int, **params: Any) -> Array:
    """`jgo_quantized_gather`: as `gather`, decoding each row as it is read."""
    decode = functools.partial(dequantize, bits=bits, width=width)
    return _gather(*operands, dtype=jnp.float32, decode=decode, **params)


def _sum_last(
    terms: Callable[..., Array],
    ids: Array,
    weights: Array | None,
    row: tuple[int, ...],
    dtype: DTypeLike,
) -> Array:
    """Sum over the last axis of the ids a few at a time, never holding all the gathered rows."""
    *lead, length = ids.shape
    if not all(isinstance(size, int) for size in (*ids.shape, *row)) or length == 0:
        return terms(ids, weights).sum(len(lead), dtype=dtype)
    lanes = max(1, min(length, _MIN_PASS // max(1, math.prod([*lead, *row]))))
    steps = length // lanes
    whole = steps // _UNROLL * _UNROLL

    def by_step(x: Array) -> Array:
        return jnp.moveaxis(x[..., : steps * lanes].reshape(*lead, steps, lanes), -2, 0)

    def add_steps(total: Array, parts: PyTree) -> tuple[Array, None]:
        for i in range(len(parts[0])):
            total += terms(*jax.tree.map(operator.itemgetter(i), parts))
        return total, None

    parts = jax.tree.map(by_step, (ids, weights))
    passes = jax.tree.map(
        lambda x: x[:whole].reshape(whole // _UNROLL, _UNROLL, *x.shape[1:]), parts
    )
    total = jnp.zeros((*lead, lanes, *row), dtype)
    if whole:
        total, _ = lax.scan(add_steps, total, passes)
    total, _ = add_steps(total, jax.tree.map(lambda x: x[whole:], parts))
    rest = terms(*jax.tree.map(lambda x: x[..., steps * lanes :], (ids, weights)))
    return total.sum(len(lead), dtype=dtype) + rest.sum(len(lead), dtype=dtype)


def _add_rows(rows: Array, ids: Array, num_rows: int) -> Array:
    out = jnp.zeros((num_rows, *rows.shape[ids.ndim :]), rows.dtype)
    return out.at[ids].add(rows, mode="drop", wrap_negative_indices=False) if num_rows else out


def row_of_each_id(
    rows: Array, ids: Array, weights: Array | None, offsets: Array | None, pool: Pool
) -> Array:
    """The transpose of pooling: each id gets the row of its bag, times its weight."""
    if pool == "last":
        shape = ids.shape + rows.shape[ids.ndim - 1 :]
        rows = jnp.broadcast_to(jnp.expand_dims(rows, ids.ndim - 1), shape)
    elif offsets is not None:
        bags = bag_of_each_id(offsets, ids.shape[-1])
        rows = over_leading(_take_or_zero, ids.ndim - 1)(rows, bags)
    if weights is not None:
        rows = rows * trailing(weights, rows.ndim).astype(rows.dtype)
    return rows


def scatter(
    rows: Array,
    ids: Array,
    *extras: Array,
    batch_dims: int,
    weighted: bool,
    pool: Pool,
    num_rows: int,
    dtype: DTypeLike,
    transposed: bool,
) -> Array:
    """`jgo_scatter`: add rows to a table of zeros."""
    rows = row_of_each_id(
        rows.astype(sum_dtype(dtype)), ids, *split_extras(extras, weighted, pool), pool
    )
    add = functools.partial(_add_rows, num_rows=num_rows)
    return over_leading(add, batch_dims)(rows, ids).astype(dtype)


def distinct(ids: Array, num_rows: int) -> tuple[Array, Array]:
    """The sorted distinct ids, padded with `num_rows`, and the place of each id among them.

    `ids` is a list in which every id outside the table is `num_rows`. Their place is `len(ids)`.
    """
    count = ids.shape[0]
    ordered, order = lax.sort((ids, lax.iota(jnp.int32, count)), num_keys=1, is_stable=False)
    is_first = (ordered != jnp.roll(ordered, 1)) & (lax.iota(jnp.int32, count) > 0)
    slots = jnp.where(ordered < num_rows, jnp.cumsum(is_first, dtype=jnp.int32), count)
    unique = jnp.full_like(ids, num_rows).at[slots].set(ordered, mode="drop")
    slots = jnp.zeros_like(ids).at[order].set(slots, unique_indices=True)
    return unique, slots


def merge(ids: Array, rows: Array, *, num_rows: int) -> tuple[Array, Array]:
    """`jgo_merge`: sort the ids, and sum the rows of equal ones."""

    def one(ids: Array, rows: Array) -> tuple[Array, Array]:
        # Without this, XLA scatters each device's rows into a table and all-reduces the tables.
        ids, rows = replicate_leading(or_sentinel(ids, num_rows)), replicate_leading(rows)
        unique, slots = distinct(ids, num_rows)
        return replicate_leading(unique), replicate_leading(_add_rows(rows, slots, ids.shape[0]))

    return over_leading(one, ids.ndim - 1)(ids, rows) if ids.size else (ids, rows)
