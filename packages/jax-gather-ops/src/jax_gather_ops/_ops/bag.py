"""`bag`: look rows up and pool them."""

from __future__ import annotations

import functools
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Integer, Real, Shaped

from .._backends.portable import over_leading
from .._primitives.gather import bag_of_each_id, scatter
from .._types import OutSharding, fill_value, is_inexact, reshard, spec_of, sum_dtype, trailing
from .ids import Ids, Mode, integers, prepare
from .lookup import as_table, holds_nan, placed, read_rows, stored, within_reach
from .quantize import QuantizedTable
from .ragged import from_lengths, from_offsets

Combiner = Literal["sum", "mean", "sqrtn", "max"]


def bag(
    table: Shaped[ArrayLike, "rows *row"] | QuantizedTable,
    ids: Integer[ArrayLike, "*bags length"],
    *,
    weights: Real[ArrayLike, "*bags length"] | None = None,
    offsets: Integer[ArrayLike, " bags"] | None = None,
    lengths: Integer[ArrayLike, "*lines bags"] | None = None,
    combiner: Combiner = "sum",
    mode: Mode = "nan",
    pad_id: int | None = None,
    dtype: DTypeLike | None = None,
    out_sharding: OutSharding = None,
) -> Shaped[Array, "..."]:
    """Read rows of `table` and pool them: over the last axis of `ids`, or over ragged bags.

    An empty bag gives zeros. Padding is left out of every combiner.

    Args:
        table: An array whose first axis is its rows, or the result of `quantize`.
        ids: Integers. Each line along the last axis is one bag, unless the bags are ragged.
        weights: A factor for each id.
        offsets: Where each bag starts in one-dimensional `ids`. They begin at 0 and never
            decrease, and the last bag runs to the end, as in `torch.nn.EmbeddingBag`.
        lengths: In place of `offsets`, the number of ids in each bag, as TorchRec gives it. Ids
            after the last bag are padding. With leading axes, each line of `ids` has its own bags.
        combiner: `"sum"`; `"mean"`, the sum over the sum of the weights; `"sqrtn"`, the sum over
            the root of the sum of their squares; or `"max"`, which takes no weights.
        mode: What an id outside the table gets, as in `lookup`. With `"nan"` its whole bag is NaN.
        pad_id: An id that is left out of its bag. It may lie outside the table.
        dtype: The result's dtype. Sums run in at least float32.
        out_sharding: The result's sharding. By default it follows the ids and the table's columns.

    Returns:
        One pooled row for each bag.

    Raises:
        TypeError: If the ids are not integers, or the table does not hold numbers.
        ValueError: If an option is unknown, shapes disagree, or the bags do not fit the ids.
        IndexError: With `mode="error"`, if a concrete id is outside the table.

    >>> table = jnp.array([[1.0], [2.0], [4.0]])
    >>> bag(table, [[0, 1], [2, -1]], combiner="mean", pad_id=-1).tolist()
    [[1.5], [4.0]]
    >>> bag(table, [0, 1, 2], offsets=[0, 2, 2]).tolist()
    [[3.0], [0.0], [4.0]]
    >>> bag(table, [0, 1, 2, 0], lengths=[2, 0, 1]).tolist()
    [[3.0], [0.0], [4.0]]
    """
    check_combiner("bag", combiner)
    array = as_table("bag", table)
    numbers = integers("bag", "ids", ids)
    ragged, shows_nan = None, holds_nan(array.dtype, dtype)
    if offsets is not None and lengths is not None:
        raise ValueError("bag: offsets and lengths both describe the bags. Pass only one of them.")
    if offsets is not None:
        ragged = from_offsets(offsets, numbers.shape, mode)
    elif lengths is not None:
        ragged = from_lengths("bag", lengths, numbers, mode)
    starts, unused, invalid = ragged or (None, None, None)
    ready = prepare("bag", numbers, array.shape[0], mode, pad_id, unused, shows_nan=shows_nan)
    if ready.ids.ndim == 0:
        raise ValueError("bag: ids must have an axis to pool, but is a scalar. Use lookup.")
    array, ready = within_reach("bag", array, ready)

    natural = _result_dtype(array.dtype, combiner, weights is not None)
    factors = None
    if weights is not None:
        factors = checked_weights("bag", weights, ready.ids, combiner, sum_dtype(natural))

    def pool(sharding: NamedSharding | None) -> Array:
        if combiner == "max":
            out = _max(array, ready, starts)
            return out if sharding is None else reshard(out, sharding.spec.partitions)
        out = read_rows(
            array,
            ready.ids,
            weights=factors,
            offsets=starts,
            pool="last" if starts is None else "offsets",
            fill=ready.fill,
            dtype=sum_dtype(natural),
            out_sharding=sharding,
        )
        return out if combiner == "sum" else normalise(out, ready, factors, starts, combiner)

    out = placed(pool, out_sharding, stored(array), ready.ids)
    if invalid is not None:
        invalid = reshard(invalid, spec_of(out)[: invalid.ndim])
        out = jnp.where(trailing(invalid, out.ndim), fill_value(out.dtype), out)
    return out.astype(natural if dtype is None else dtype)


def check_combiner(where: str, combiner: str) -> None:
    if combiner not in get_args(Combiner):
        raise ValueError(
            f"{where}: combiner must be one of {get_args(Combiner)}, but is {combiner!r}."
        )


def _result_dtype(of_table: np.dtype, combiner: str, weighted: bool) -> np.dtype:
    if is_inexact(of_table) or combiner == "max":
        return of_table
    if weighted or combiner != "sum":
        return np.dtype(np.float32)
    # As in `jnp.sum`, narrow integers are widened so that they do not wrap.
    return jax.eval_shape(jnp.sum, jax.ShapeDtypeStruct((1,), sum_dtype(of_table))).dtype


def checked_weights(
    where: str, weights: ArrayLike, ids: Array, combiner: str, dtype: np.dtype
) -> Array:
    """`weights` in `dtype`, sharded as the ids are."""
    weights = jnp.asarray(weights)
    if jnp.iscomplexobj(weights) and dtype.kind != "c":
        raise TypeError(f"{where}: weights are complex, but the table is not. Cast the table.")
    if combiner == "max":
        raise ValueError(f"{where}: combiner='max' takes no weights. Leave them out, or use 'sum'.")
    if weights.shape != ids.shape:
        raise ValueError(
            f"{where}: weights has shape {weights.shape}, but ids has {ids.shape}. "
            "Pass one weight for each id."
        )
    return reshard(weights.astype(dtype), spec_of(ids), ids)


def _sum_by_bag(values: Array, starts: Array | None) -> Array:
    if starts is None:
        return values.sum(-1)
    bags = bag_of_each_id(starts, values.shape[-1])
    return scatter(values, bags, starts.shape[-1], batch_dims=starts.ndim - 1)


def normalise(
    sums: Array, ready: Ids, weights: Array | None, starts: Array | None, combiner: str
) -> Array:
    """Divide the bags' weighted `sums` as the combiner `"mean"` or `"sqrtn"` does."""
    mass = jnp.ones_like(ready.ids, sums.dtype) if weights is None else weights
    if ready.is_pad is not None:
        mass = jnp.where(ready.is_pad, 0, mass)
    total = _sum_by_bag(mass if combiner == "mean" else mass * mass, starts)
    total = trailing(reshard(total, spec_of(sums)[: total.ndim], sums), sums.ndim)
    safe = jnp.where(total == 0, 1, total)
    # Multiplying by zero keeps the NaN of a bad id, which `where` would hide.
    return sums * (total != 0).astype(sums.dtype) / (safe if combiner == "mean" else jnp.sqrt(safe))


def _max(table: Array | QuantizedTable, ready: Ids, starts: Array | None) -> Array:
    ids = ready.ids if starts is None else reshard(ready.ids, (*spec_of(ready.ids)[:-1], None))
    if table.dtype == np.bool_:
        raise TypeError("bag: combiner='max' needs a table of numbers, but it has dtype bool.")
    # The gradient divides by the number of ties, which a 16-bit float cannot count past 256.
    rows = read_rows(table, ids, dtype=sum_dtype(table.dtype))
    lowest = np.array(-np.inf if is_inexact(rows.dtype) else jnp.iinfo(rows.dtype).min, rows.dtype)
    counted = jnp.ones_like(ids)
    if ready.is_pad is not None:
        counted = (ids >= 0).astype(jnp.int32)
        rows = jnp.where(trailing(ids < 0, rows.ndim), lowest, rows)
    if starts is None:
        out = rows.max(ids.ndim - 1, initial=lowest)
    else:
        rows = reshard(rows, [None] * rows.ndim)
        bags = reshard(bag_of_each_id(starts, ids.shape[-1]), [None] * ids.ndim)
        largest = functools.partial(jax.ops.segment_max, num_segments=starts.shape[-1])
        out = over_leading(largest, ids.ndim - 1)(rows, bags)
    if ready.fill in ("nan", "nan_above"):
        # Filled afterwards: a NaN in the maximum would reach the gradient of the bag's good rows.
        bad = counted * ((ids < 0) | (ids >= table.shape[0])).astype(jnp.int32)
        out = jnp.where(
            trailing(_sum_by_bag(bad, starts) > 0, out.ndim), fill_value(out.dtype), out
        )
    empty = trailing(_sum_by_bag(counted, starts) == 0, out.ndim)
    return jnp.where(empty, np.zeros((), out.dtype), out)
