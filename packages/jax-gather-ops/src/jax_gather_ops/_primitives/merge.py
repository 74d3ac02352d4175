"""`jgo_merge`, which sorts ids and sums the rows of equal ones.

Unused places get the id `num_rows` and zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from .._backends import library, portable
from .._backends.rows import Rows
from .._compat import AxisData, Value
from .._types import in_range, reshard, spec_of, vary_together
from .define import batch_in_front, define
from .gather import scatter


def merge(ids: Array, rows: Array, num_rows: int) -> list[Array]:
    """Sorted, distinct ids and their summed rows. Every device gets the whole list."""
    listed = (*spec_of(ids)[:-1], None)
    ids, rows = reshard(ids, listed), reshard(rows, listed + spec_of(rows)[ids.ndim :])
    return merge_p.bind(*vary_together(ids, rows), num_rows=num_rows, kernels=library.wanted())


def _places(ordered: Array, ids: Array, num_rows: int) -> Array:
    """Where each id is among the sorted ones, or -1 if it is outside the table."""
    ids = reshard(ids, spec_of(ordered))
    places = portable.over_leading(jnp.searchsorted, ids.ndim - 1)(ordered, ids)
    return jnp.where(in_range(ids, num_rows), places.astype(jnp.int32), -1)


def _jvp(primals: Sequence[Value], tangents: Sequence[Value], **params: Any) -> Any:
    ids = primals[0]
    unique, summed = merge_p.bind(*primals, **params)
    places = _places(unique, ids, params["num_rows"])
    rows = ad.instantiate_zeros(tangents[1])
    tangent = scatter(rows, places, ids.shape[-1], batch_dims=ids.ndim - 1)
    return (unique, summed), (ad.Zero(jax.typeof(unique).to_tangent_aval()), tangent)


def _batch(axis: AxisData, args: Sequence[Value], dims: Sequence[int | None], **params: Any) -> Any:
    return merge_p.bind(*batch_in_front(axis, args, dims), **params), (0, 0)


merge_p = define(
    "jgo_merge",
    lambda ids, rows, **_: (ids, rows),
    batch=_batch,
    lower=lambda machine, ids, rows, num_rows: machine.merge(Rows(ids, rows), num_rows),
    multiple_results=True,
)
ad.primitive_jvps[merge_p] = _jvp
