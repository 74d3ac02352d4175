"""`jgo_quantized_gather`: `jgo_gather` for a quantised table, whose rows it decodes to float32.

It takes `(data, ids, [weights], [offsets])`, where `data` holds the table's bytes. It exists so
that decoding and pooling happen in one pass. Its transforms fall back on `_in_steps`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from .._backends import library, portable
from .._backends.machine import Machine
from .._backends.portable import Pool, split_extras
from .._compat import Aval, AxisData, Value
from .._types import Fill, in_range, mesh_of, reshard, spec_of, trailing, vary_together
from .define import batch_in_front, define
from .gather import bag_of_each_id, gather, scatter


def quantized_gather(
    data: Array,
    ids: Array,
    *,
    bits: int,
    width: int,
    weights: Array | None = None,
    offsets: Array | None = None,
    pool: Pool = "none",
    fill: Fill = "zero",
) -> Array:
    """Read, decode and pool the rows at `ids`."""
    operands = vary_together(data, ids, *(x for x in (weights, offsets) if x is not None))
    params: dict[str, Any] = {"bits": bits, "width": width, "pool": pool, "fill": fill}
    params["weighted"] = weights is not None
    if mesh_of(map(jax.typeof, operands)).explicit_axes:
        # Devices then exchange the rows while they are still small.
        return _in_steps(*operands, **params)
    return quantized_gather_p.bind(*operands, **params, kernels=library.wanted())


def _in_steps(
    data: Array,
    ids: Array,
    *extras: Array,
    bits: int,
    width: int,
    weighted: bool,
    pool: Pool,
    fill: Fill,
) -> Array:
    """The same result from a gather of bytes. A row of zero bytes decodes to zeros."""
    weights, offsets = split_extras(extras, weighted, pool)
    rows = portable.dequantize(gather(data, ids), bits, width)
    if weights is not None:
        rows = rows * trailing(jnp.where(in_range(ids, len(data)), weights, 0), rows.ndim)
    if fill in ("nan", "nan_above"):
        bad = ids >= len(data) if fill == "nan_above" else ~in_range(ids, len(data))
        rows = jnp.where(trailing(bad, rows.ndim), jnp.nan, rows)
    if offsets is None:
        return rows if pool == "none" else rows.sum(-2)
    bags = reshard(bag_of_each_id(offsets, ids.shape[-1]), spec_of(ids))
    return scatter(rows, bags, offsets.shape[-1], batch_dims=ids.ndim - 1)


def _type(*avals: Aval, width: int, pool: Pool, **_: Any) -> ShapedArray:
    data, ids = avals[:2]
    lead = {"none": ids.shape, "last": ids.shape[:-1], "offsets": avals[-1].shape}[pool]
    sharding = data.sharding.update(spec=jax.P())
    return data.update(shape=(*lead, width), dtype=jnp.dtype(jnp.float32), sharding=sharding)


def _batch(axis: AxisData, args: Sequence[Value], dims: Sequence[int | None], **params: Any) -> Any:
    if dims[0] is None:
        rest = batch_in_front(axis, args[1:], dims[1:])
        return quantized_gather_p.bind(args[0], *rest, **params), 0
    del params["kernels"]
    return jax.vmap(functools.partial(_in_steps, **params), tuple(dims))(*args), 0


def _jvp(primals: Sequence[Value], tangents: Sequence[Value], **params: Any) -> Any:
    """Only the weights can have a tangent, and the result is linear in them."""
    out = quantized_gather_p.bind(*primals, **params)
    if not params["weighted"] or type(tangents[2]) is ad.Zero:
        return out, ad.Zero(jax.typeof(out).to_tangent_aval())
    del params["kernels"]
    params["fill"] = "zero"
    return out, _in_steps(*primals[:2], tangents[2], *primals[3:], **params)


quantized_gather_p = define(
    "jgo_quantized_gather",
    _type,
    batch=_batch,
    lower=Machine.quantized_gather,
)
ad.primitive_jvps[quantized_gather_p] = _jvp
