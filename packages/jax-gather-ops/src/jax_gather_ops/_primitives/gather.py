"""`jgo_gather` and `jgo_scatter`, two primitives that are each other's transpose.

Both take `(data, ids, [weights], [offsets])` and are linear in the data and in the weights. The
first `batch_dims` axes of all operands pair a table with its own ids. An id outside the table
reads as `fill` says, and scatters nowhere.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from .._backends import library, portable, sharded
from .._backends.machine import Machine
from .._backends.portable import Pool, split_extras
from .._compat import Aval, AxisData, Value
from .._types import (
    Fill,
    in_range,
    is_inexact,
    mesh_of,
    reshard,
    sharding_for,
    spec_of,
    sum_dtype,
    trailing,
    vary_together,
)
from .define import batch_in_front, define


def gather(
    table: Array,
    ids: Array,
    *,
    weights: Array | None = None,
    offsets: Array | None = None,
    pool: Pool = "none",
    fill: Fill = "zero",
    dtype: DTypeLike | None = None,
    batch_dims: int = 0,
    out_sharding: NamedSharding | None = None,
) -> Array:
    """Bind `jgo_gather`. By default the result is sharded as the ids and the table's columns."""
    if out_sharding is None:
        lead = spec_of(ids) if pool == "none" else spec_of(ids)[:-1]
        lead += (None,) * (pool == "offsets")
        out_sharding = sharding_for(lead + spec_of(table)[batch_dims + 1 :], table, ids)
    return gather_p.bind(
        *vary_together(table, ids, *(x for x in (weights, offsets) if x is not None)),
        batch_dims=batch_dims,
        weighted=weights is not None,
        pool=pool,
        fill=fill,
        dtype=jnp.dtype(table.dtype if dtype is None else dtype),
        out_sharding=out_sharding,
        kernels=library.wanted(),
    )


def scatter(
    rows: Array,
    ids: Array,
    num_rows: int,
    *,
    dtype: DTypeLike | None = None,
    batch_dims: int = 0,
    out_sharding: NamedSharding | None = None,
) -> Array:
    """Bind `jgo_scatter`. By default the result's rows are replicated."""
    if out_sharding is None:
        spec = (*spec_of(rows)[:batch_dims], None, *spec_of(rows)[ids.ndim :])
        out_sharding = sharding_for(spec, rows, ids)
    return scatter_p.bind(
        *vary_together(rows, ids),
        batch_dims=batch_dims,
        weighted=False,
        pool="none",
        num_rows=num_rows,
        dtype=jnp.dtype(rows.dtype if dtype is None else dtype),
        out_sharding=out_sharding,
        transposed=False,
    )


def spread(pooled: Array, ids: Array, offsets: Array | None) -> Array:
    """Give each id the row of its bag."""
    axis = ids.ndim - 1
    if offsets is None:
        return jnp.broadcast_to(jnp.expand_dims(pooled, axis), ids.shape + pooled.shape[axis:])
    return gather(pooled, bag_of_each_id(offsets, ids.shape[-1]), batch_dims=axis)


def bag_of_each_id(offsets: Array, count: int) -> Array:
    """For each of `count` ids, the index of the ragged bag that it is in."""
    ones = jnp.ones_like(offsets)
    starts = scatter(ones, offsets, count, batch_dims=offsets.ndim - 1)
    return jnp.cumsum(starts, axis=-1, dtype=jnp.int32) - 1


def _result(
    shape: tuple[int, ...],
    avals: Sequence[Aval],
    dtype: DTypeLike,
    out_sharding: NamedSharding | None,
) -> ShapedArray:
    return ShapedArray(
        shape,
        dtype,
        sharding=out_sharding or NamedSharding(mesh_of(avals), PartitionSpec()),
        manual_axis_type=avals[0].manual_axis_type,
    )


def _gather_type(
    *avals: Aval,
    batch_dims: int,
    pool: Pool,
    dtype: DTypeLike,
    out_sharding: NamedSharding | None,
    **_: Any,
) -> ShapedArray:
    table, ids = avals[:2]
    lead = {"none": ids.shape, "last": ids.shape[:-1], "offsets": avals[-1].shape}[pool]
    return _result(lead + table.shape[batch_dims + 1 :], avals, dtype, out_sharding)


def _scatter_type(
    *avals: Aval,
    batch_dims: int,
    pool: Pool,
    num_rows: int,
    dtype: DTypeLike,
    out_sharding: NamedSharding | None,
    **_: Any,
) -> ShapedArray:
    rows, ids = avals[:2]
    row = rows.shape[ids.ndim - (pool == "last") :]
    return _result((*ids.shape[:batch_dims], num_rows, *row), avals, dtype, out_sharding)


def _jvp(
    primitive: Primitive, primals: Sequence[Value], tangents: Sequence[Value], **params: Any
) -> tuple[Array, Any]:
    out = primitive.bind(*primals, **params)
    if params.get("fill", "zero") != "zero":
        params["fill"] = "zero"
    terms = [
        primitive.bind(*primals[:i], tangents[i], *primals[i + 1 :], **params)
        for i in ((0, 2) if params["weighted"] else (0,))
        if type(tangents[i]) is not ad.Zero and tangents[i].dtype != jax.dtypes.float0
    ]
    if not terms or not is_inexact(out.dtype):
        return out, ad.Zero(jax.typeof(out).to_tangent_aval())
    return out, functools.reduce(ad.add_tangents, terms)


def _transpose(
    is_gather: bool, cotangent: Value, data: Value, ids: Array, *extras: Value, **params: Any
) -> list[Any]:
    out: list[Any] = [None] * (2 + len(extras))
    if type(cotangent) is ad.Zero:
        return out
    shared = {name: params[name] for name in ("batch_dims", "weighted", "pool")}
    if ad.is_undefined_primal(data):
        aval = data.aval
        shared["dtype"] = aval.dtype
        shared["out_sharding"] = aval.sharding if aval.sharding.mesh.explicit_axes else None
        if is_gather:
            shared |= {"num_rows": aval.shape[params["batch_dims"]], "transposed": True}
        else:
            shared |= {"fill": "zero", "kernels": library.wanted()}
        operands = vary_together(cotangent, ids, *extras)
        out[0] = (scatter_p if is_gather else gather_p).bind(*operands, **shared)
    else:
        table, pooled = (data, cotangent) if is_gather else (cotangent, data)
        weights, offsets = split_extras(extras, True, params["pool"])
        out[2] = _weights_cotangent(table, pooled, ids, offsets, weights.aval, params["batch_dims"])
    return out


def _weights_cotangent(
    table: Array, pooled: Array, ids: Array, offsets: Array | None, aval: Aval, batch_dims: int
) -> Array:
    """The gradient of each weight: its row's dot product with its bag's gradient."""
    dtype = sum_dtype(aval.dtype)
    shared = spread(pooled, ids, offsets).astype(dtype)
    sharding = sharding_for(spec_of(shared), shared)
    rows = gather(table, ids, batch_dims=batch_dims, out_sharding=sharding).astype(dtype)
    valid = reshard(in_range(ids, table.shape[batch_dims]), spec_of(rows)[: ids.ndim], rows)
    products = jnp.where(trailing(valid, rows.ndim), rows * shared, 0)
    dots = products.sum(tuple(range(ids.ndim, rows.ndim)))
    return reshard(dots.astype(aval.dtype), aval.sharding.spec)


def _with_axis(
    sharding: NamedSharding | None, position: int, axis: AxisData
) -> NamedSharding | None:
    """`sharding`, with the axis that vmap maps over inserted at `position`."""
    if sharding is None:
        return None
    spec = list(sharding.spec)
    spec += [None] * (position - len(spec))
    spec.insert(position, axis.explicit_mesh_axis)
    return sharding.update(spec=PartitionSpec(*spec))


def _batch_all(
    primitive: Primitive,
    axis: AxisData,
    args: Sequence[Value],
    dims: Sequence[int | None],
    **params: Any,
) -> Any:
    params["batch_dims"] += 1
    params["out_sharding"] = _with_axis(params["out_sharding"], 0, axis)
    return primitive.bind(*batch_in_front(axis, args, dims), **params), 0


def _batch_gather(
    axis: AxisData, args: Sequence[Value], dims: Sequence[int | None], **params: Any
) -> Any:
    if dims[0] is not None:
        return _batch_all(gather_p, axis, args, dims, **params)
    # The examples share one table, so the batch is one lookup with more ids.
    position = params["batch_dims"]
    rest = [jnp.moveaxis(x, 0, position) for x in batch_in_front(axis, args[1:], dims[1:])]
    params["out_sharding"] = _with_axis(params["out_sharding"], position, axis)
    return gather_p.bind(args[0], *rest, **params), position


gather_p = define(
    "jgo_gather",
    _gather_type,
    batch=_batch_gather,
    lower=Machine.gather,
    exchange=sharded.gather,
)
scatter_p: Primitive = define(
    "jgo_scatter",
    _scatter_type,
    batch=lambda *args, **params: _batch_all(scatter_p, *args, **params),
    lower=lambda machine, *args, **params: portable.scatter(*args, **params),
    exchange=sharded.scatter,
)
for _primitive in (gather_p, scatter_p):
    ad.primitive_jvps[_primitive] = functools.partial(_jvp, _primitive)
    ad.primitive_transposes[_primitive] = functools.partial(_transpose, _primitive is gather_p)
