"""Calls into the C++ kernels. Each returns NotImplemented for what its kernel does not cover."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from .._types import MAX_ROWS, Fill, fill_value, in_range, sum_dtype, trailing
from .formula import Unsupported, to_formula
from .job import Job, Rule
from .portable import Pool, split_extras
from .rows import Rows

_FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.float64, jnp.bfloat16, jnp.float16)))


def gather(
    table: Array,
    ids: Array,
    *extras: Array,
    batch_dims: int,
    weighted: bool,
    pool: Pool,
    fill: Fill,
    dtype: DTypeLike,
) -> Any:
    weights, offsets = split_extras(extras, weighted, pool)
    batch, (num_rows, *row) = table.shape[:batch_dims], table.shape[batch_dims:]
    stacked = math.prod(batch) * num_rows
    packed = table.dtype != np.bool_ and jax.dtypes.itemsize_bits(table.dtype) < 8
    if not table.size or not ids.size or stacked > MAX_ROWS or packed:
        return NotImplemented
    if batch:
        # A batch of tables is read as one long table.
        first = jnp.arange(0, stacked, num_rows, dtype=jnp.int32).reshape(batch)
        outside = jnp.where(ids < 0, np.int32(-1), np.int32(stacked))
        ids = jnp.where(in_range(ids, num_rows), ids + trailing(first, ids.ndim), outside)
    table = table.reshape(stacked, -1)
    fills = _fills(fill)

    if pool == "none":
        call = jax.ffi.ffi_call("jgo_gather", ShapeDtypeStruct((*ids.shape, *row), table.dtype))
        pattern = fill_value(table.dtype).reshape(1).view(np.uint8)
        return call(table, ids, pattern, **fills).astype(dtype)

    total = sum_dtype(table.dtype)
    if table.dtype not in _FLOATS or sum_dtype(dtype) != total:
        return NotImplemented
    out = _bag(table, ids, weights, offsets, tuple(row), total, fills, bits=0)
    return out if out is NotImplemented else out.astype(dtype)


def quantized_gather(
    data: Array,
    ids: Array,
    *extras: Array,
    bits: int,
    width: int,
    weighted: bool,
    pool: Pool,
    fill: Fill,
) -> Any:
    if not data.size or not ids.size or not width:
        return NotImplemented
    # A lookup is a bag of one id. With 4 bits, the kernel also decodes an odd row's unused code.
    out = _bag(
        data,
        ids[..., None] if pool == "none" else ids,
        *split_extras(extras, weighted, pool),
        row=(width + width % (8 // bits),),
        total=np.dtype(np.float32),
        fills=_fills(fill),
        bits=bits,
    )
    return out if out is NotImplemented else out[..., :width]


def _fills(fill: Fill) -> dict[str, bool]:
    return {"fill_below": fill == "nan", "fill_above": fill in ("nan", "nan_above")}


def _bag(
    table: Array,
    ids: Array,
    weights: Array | None,
    offsets: Array | None,
    row: tuple[int, ...],
    total: np.dtype,
    fills: dict[str, bool],
    bits: int,
) -> Any:
    bags = ids.shape[:-1] if offsets is None else offsets.shape
    if 0 in bags:
        return NotImplemented
    return jax.ffi.ffi_call("jgo_bag", ShapeDtypeStruct((*bags, *row), total))(
        table,
        ids.reshape(-1, ids.shape[-1]),
        np.zeros(0, total) if weights is None else weights.astype(total),
        np.zeros(0, np.int32) if offsets is None else offsets,
        bits=np.int64(bits),
        **fills,
    )


def merge(grad: Rows, num_rows: int) -> Any:
    ids, rows = grad.ids, grad.rows
    if rows.dtype not in _FLOATS[:2] or not rows.size or ids.ndim > 1 or ids.size > MAX_ROWS:
        return NotImplemented
    sums = ShapeDtypeStruct((len(ids), *rows.shape[1:]), rows.dtype)
    call = jax.ffi.ffi_call("jgo_merge", (ShapeDtypeStruct(ids.shape, ids.dtype), sums))
    return call(*_operands(grad), num_rows=np.int64(num_rows))


def update(job: Job, rule: Rule) -> Any:
    dtype, table = job.rows.dtype, job.arrays[0]

    def is_covered(x: Array) -> bool:
        has_shape = x.shape == table.shape or x.size == len(table)
        return has_shape and x.dtype in _FLOATS and sum_dtype(x.dtype) == dtype

    if not all(map(is_covered, job.arrays)) or job.ids.size > MAX_ROWS:
        return NotImplemented
    try:
        formula = to_formula(job, rule)
    except Unsupported:
        return NotImplemented
    clock = (np.zeros(0, dtype), np.int32(0)) if job.stamps is None else (job.factors, job.now)
    read = *_operands(job.grad), formula.scalars, job.seed, *clock
    call = jax.ffi.ffi_call(
        "jgo_update",
        [ShapeDtypeStruct(x.shape, x.dtype) for x in job.written],
        input_output_aliases={len(read) + i: i for i in range(len(job.written))},
    )
    return call(
        *read,
        *job.written,
        steps=formula.steps,
        results=formula.results,
        num_values=np.int64(formula.num_values),
        rounds=rule.rounds,
    )


def _operands(grad: Rows) -> tuple[Any, ...]:
    """A gradient as the kernels take it, with an empty array for what it lacks."""
    sources = np.zeros(0, np.int32) if grad.sources is None else grad.sources
    weights = np.zeros(0, grad.rows.dtype) if grad.weights is None else grad.weights
    return grad.ids, grad.rows, sources, weights
