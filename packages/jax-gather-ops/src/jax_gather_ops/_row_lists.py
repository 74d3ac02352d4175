"""Reshape, join and gather `Rows`, plain or factored, on any mesh."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ._backends.rows import Rows
from ._primitives.gather import gather
from ._types import (
    axis_names,
    device_count,
    reshard,
    sharding_for,
    spec_of,
    trailing,
    vary_together,
)


def expand(part: Rows) -> Rows:
    """The same gradient with a row for each id. The ids keep their shape."""
    if part.sources is None:
        return part
    ids, axis = part.ids, part.line_axes
    if part.rows.shape[axis] == 1:
        rows = jnp.broadcast_to(part.rows, ids.shape + part.rows.shape[ids.ndim :])
    else:
        rows = gather(part.rows, part.sources, batch_dims=axis)
    if part.weights is not None:
        weights = reshard(part.weights, spec_of(rows)[: ids.ndim], rows)
        rows = rows * trailing(weights, rows.ndim).astype(rows.dtype)
    return Rows(*vary_together(ids, rows))


def plain(part: Rows) -> Rows:
    """A list as a plain one. Its last axis of lines is the list, and any others are batch axes."""
    if part.sources is None:
        return part
    axis = part.line_axes - 1
    return jax.tree.map(lambda x: _merge_axes(x, axis, axis + 2), expand(part))


def plain_ids(part: Rows) -> Array:
    """The ids of `plain(part)`."""
    if part.sources is None:
        return part.ids
    return _merge_axes(part.ids, part.line_axes - 1, part.ids.ndim)


def one_line(part: Rows) -> Rows:
    """A list with no batch axes as the primitives take it: with ids of one axis."""
    if part.sources is None:
        return part
    return _merge_lines(part, 0)


def on_rows(fn: Callable[[Array], Array], part: Rows) -> Rows:
    """Apply a linear function of an array of rows to a list with no batch axes."""
    return part._replace(rows=(fn if part.sources is None else jax.vmap(fn))(part.rows))


def flatten(part: Rows, row_spec: Sequence[Any], *, keep_sharded: bool = False) -> Rows:
    """A gradient with any number of axes of lines, as a list with one.

    On an explicit mesh, every device gets the whole list. With `keep_sharded`, if just one axis of
    the lines is sharded, each device keeps its own part.
    """
    axes = part.line_axes
    spec: list[Any] = [None] * part.ids.ndim
    sharded = [axis for axis, entry in enumerate(spec_of(part.ids)) if entry]
    if keep_sharded and len(sharded) == 1:
        part = jax.tree.map(lambda x: jnp.moveaxis(x, sharded[0], 0), part)
        spec[0] = spec_of(part.ids)[0]
    rows = reshard(part.rows, [*spec, *row_spec], part.ids)
    for_each_id = part.ids, part.sources, part.weights
    ids, sources, weights = jax.tree.map(lambda x: reshard(x, spec, rows), for_each_id)
    return jax.tree.map(lambda x: _merge_axes(x, 0, axes), Rows(ids, rows, sources, weights))


def concatenate(parts: Sequence[Rows]) -> Rows:
    """The sum of several lists. If one is sharded or factored, so is the result."""
    if len(parts) == 1:
        return parts[0]
    axis = parts[0].line_axes - 1
    is_factored = any(part.sources is not None for part in parts)
    if is_factored:
        is_weighted = any(part.weights is not None for part in parts)
        parts = [_as_factored(part, is_weighted) for part in parts]
    first = next((part for part in parts if spec_of(part.ids)[axis]), parts[0])

    # Each list is split into one part for each device, so that joining them sends nothing.
    padding = -1, 0, 0, 0
    by_device = [
        Rows(*(_by_device(*arrays, axis) for arrays in zip(part, first, padding, strict=True)))
        for part in parts
    ]
    if is_factored:
        by_device, earlier = [_merge_lines(part, axis + 1) for part in by_device], 0
        for i, part in enumerate(by_device):
            by_device[i] = part._replace(sources=part.sources + earlier)
            earlier += part.rows.shape[axis + 1]
    joined = jax.tree.map(lambda *xs: jnp.concatenate(vary_together(*xs), axis + 1), *by_device)
    if is_factored:
        return joined
    return jax.tree.map(lambda x: _merge_axes(x, axis, axis + 2), joined)


def all_gather(part: Rows, axis_name: Hashable) -> Rows:
    """The sum over a named axis: everyone's lists, end to end."""
    on_mesh = set(axis_names(axis_name)) <= set(jax.sharding.get_abstract_mesh().manual_axes)
    to = "invarying" if on_mesh else "varying"
    part = jax.tree.unflatten(jax.tree.structure(part), vary_together(*jax.tree.leaves(part)))
    return lax.all_gather(part, axis_name, axis=part.line_axes - 1, tiled=True, to=to)


def _as_factored(part: Rows, weighted: bool) -> Rows:
    if part.sources is None:
        ids, rows = (jnp.expand_dims(x, part.ids.ndim) for x in (part.ids, part.rows))
        part = Rows(ids, rows, jnp.zeros_like(ids))
    if weighted and part.weights is None:
        part = part._replace(weights=jnp.ones_like(part.ids, part.rows.dtype))
    return part


def _by_device(x: Any, like: Any, padding: Any, axis: int) -> Any:
    """`x`, placed as `like` is, with `axis` split into the devices and the part of each."""
    if x is None:
        return None
    spec = list(spec_of(like))
    devices = device_count(spec[axis], like)
    x = x.astype(like.dtype)
    if devices == 1:
        return jnp.expand_dims(reshard(x, [*spec[:axis], None, *spec[axis + 1 :]], like), axis)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if missing := -length % devices:
        widths = [(0, missing * (i == axis)) for i in range(x.ndim)]
        x = jnp.pad(reshard(x, [None] * x.ndim), widths, constant_values=padding)
    x = reshard(x, spec, like)
    spec.insert(axis + 1, None)
    shape = (*before, devices, (length + missing) // devices, *after)
    return jnp.reshape(x, shape, out_sharding=sharding_for(spec, like))


def _merge_lines(part: Rows, axis: int) -> Rows:
    """Make one line of the factored lines along `axis`, which is their last."""
    sources = part.sources
    sharding = sharding_for(spec_of(sources), sources)
    line = lax.broadcasted_iota(jnp.int32, sources.shape, axis, out_sharding=sharding)
    part = part._replace(sources=sources + line * part.rows.shape[axis + 1])
    return jax.tree.map(lambda x: _merge_axes(x, axis, axis + 2), part)


def _merge_axes(x: Array, start: int, stop: int) -> Array:
    """Reshape the axes from `start` up to `stop` into one. Only the first may be sharded."""
    shape = (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])
    spec = spec_of(x)
    merged = (*spec[:start], spec[start] if stop > start else None, *spec[stop:])
    return jnp.reshape(x, shape, out_sharding=sharding_for(merged, x))
