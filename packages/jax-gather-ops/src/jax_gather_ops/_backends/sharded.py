"""Decide from the operands' types whether a primitive runs on each device, in a `shard_map`.

It runs through the all-to-all exchange when an explicit mesh splits the table's rows over some
axes, and the ids over at least those. For a replicated table, each device runs the C++ kernel on
its own copy. Each function takes the types of a primitive's operands and results, and returns
either its lowering or None, which leaves the partitioning to XLA.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from .._compat import Aval
from .._types import Spec, axes_in, axis_names, mesh_of, spec_of_type, sum_dtype
from . import portable
from .exchange import Exchange
from .job import Job, Reduction, Rule
from .machine import Machine
from .portable import Pool
from .rows import Rows

Lowering = Callable[..., Any]


def gather(
    ins: Sequence[Aval], outs: Sequence[Aval], machine: Machine, *, batch_dims: int, **params: Any
) -> Lowering | None:
    table, ids, *extras = ins
    lead = _lead(ids, params["pool"])
    if batch_dims or lead is None:
        return None
    specs = [spec_of_type(table), *[spec_of_type(ids)] * (1 + len(extras))]
    if axes := _owners(specs[0], [*ins, *outs], ids):
        read = functools.partial(Exchange(axes, table.shape[0], machine).gather, **params)
    elif machine.kernels and _is_explicit([*ins, *outs]) and not any(specs[0]):
        read = functools.partial(machine.gather, **params)
    else:
        return None
    return _on_each_device(read, specs, lead + specs[0][1:])


def scatter(
    ins: Sequence[Aval],
    outs: Sequence[Aval],
    machine: Machine,
    *,
    batch_dims: int,
    weighted: bool,
    pool: Pool,
    num_rows: int,
    dtype: DTypeLike,
    transposed: bool,
) -> Lowering | None:
    _, ids, *extras = ins
    lead, spec = _lead(ids, pool), spec_of_type(outs[0])
    if batch_dims or lead is None or not (axes := _owners(spec, [*ins, *outs], ids)):
        return None

    def add(rows: Array, local_ids: Array, *extras: Array) -> Array:
        weights, offsets = portable.split_extras(extras, weighted, pool)
        rows = portable.row_of_each_id(
            rows.astype(sum_dtype(dtype)), local_ids, weights, offsets, pool
        )
        rows = rows.reshape(local_ids.size, *rows.shape[local_ids.ndim :])
        shard = Exchange(axes, num_rows, machine).scatter(local_ids.ravel(), rows)
        replicas = _replicas(ids, axes)
        return (lax.psum(shard, replicas) if replicas else shard).astype(dtype)

    return _on_each_device(add, [lead + spec[1:], *[spec_of_type(ids)] * (1 + len(extras))], spec)


def update(
    ins: Sequence[Aval], outs: Sequence[Aval], machine: Machine, *, layout: Any, rule: Rule
) -> Lowering | None:
    types: Job = layout.unflatten(ins)
    spec, listed = spec_of_type(types.arrays[0]), spec_of_type(types.ids)
    # A row's random numbers, like its norm, need the whole row.
    if not _is_explicit(ins) or (any(spec[1:]) and (rule.whole_rows or rule.rounds)):
        return None
    exchange = Exchange(axis_names(spec[0]), types.arrays[0].shape[0], machine)

    def apply(*operands: Array) -> list[Array]:
        job = layout.unflatten(operands)
        if not any(listed):
            return exchange.update_alike(job, rule) if spec[0] else machine.update(job, rule)
        grad = _own_part(job.grad)
        if replicas := _replicas(types.ids, exchange.axes):
            # Every copy of the table applies the rows of all copies.
            grad = _all_gather(grad, replicas)
        return exchange.update(job.with_grad(grad), rule)

    if any(listed) and not _owners(spec, ins, types.ids):
        return None
    by_row = lambda x: spec[:1] if x.shape != types.arrays[0].shape else spec
    specs = _specs(types, spec[1:])._replace(
        arrays=tuple(map(by_row, types.arrays)),
        constants=tuple(map(by_row, types.constants)),
        stamps=None if types.stamps is None else spec[:1],
    )
    return _on_each_device(apply, layout.flatten_up_to(specs), specs.written)


def reduce(
    ins: Sequence[Aval],
    outs: Sequence[Aval],
    machine: Machine,
    *,
    layout: Any,
    rule: Rule,
    reduction: Reduction,
) -> Lowering | None:
    types: Job = layout.unflatten(ins)
    listed, columns = spec_of_type(types.ids), spec_of_type(types.rows)[1:]
    if not _is_explicit(ins) or (any(columns) and (rule.whole_rows or outs[0].ndim)):
        return None
    # The devices that hold the list share the table's rows out, whoever stores them.
    owners = _owners(listed + columns, ins, types.ids)
    if any(listed) and not (owners and reduction.num_rows):
        return None

    def apply(*operands: Array) -> list[Array]:
        job = layout.unflatten(operands)
        if owners:
            exchange = Exchange(owners, reduction.num_rows, machine)
            value, count = exchange.reduce(job.with_grad(_own_part(job.grad)), rule, reduction)
            count = lax.psum(count, owners)
        else:
            value, count = machine.reduce(job, rule, reduction)
        if axes := (*owners, *axes_in(columns)):
            value = reduction.join(lax.all_gather(value, axes))
        return [value, count]

    return _on_each_device(apply, layout.flatten_up_to(_specs(types, columns)), [(), ()])


def _specs(types: Job, columns: Spec) -> Any:
    """A job of specs, in which the gradient is split as its ids are and the rest is replicated."""
    listed = spec_of_type(types.ids)
    grad = jax.tree.map(lambda _: listed, types.grad)._replace(rows=listed + columns)
    return jax.tree.map(lambda _: (), types).with_grad(grad)


def _own_part(grad: Rows) -> Rows:
    """One device's part of a list. Its sources name only its own rows, but count from the first."""
    return grad if grad.sources is None else grad._replace(sources=grad.sources % len(grad.rows))


def _all_gather(grad: Rows, axes: tuple[Hashable, ...]) -> Rows:
    if grad.sources is not None:
        grad = grad._replace(sources=grad.sources + lax.axis_index(axes) * len(grad.rows))
    return lax.all_gather(grad, axes, tiled=True)


def _owners(table: Spec, avals: Sequence[Aval], ids: Aval) -> tuple[Hashable, ...]:
    """The mesh axes that split the table's rows, or none if the exchange does not apply."""
    mesh = mesh_of(avals)
    rows, columns, of_ids = axis_names(table[0]), axes_in(table[1:]), axes_in(spec_of_type(ids))
    usable = set(rows) <= set(of_ids) and not set(columns) & set(of_ids) and _is_explicit(avals)
    return rows if usable and any(mesh.shape[axis] > 1 for axis in rows) else ()


def _is_explicit(avals: Sequence[Aval]) -> bool:
    """Whether these types say exactly what each of several devices holds, and none is empty."""
    mesh = mesh_of(avals)
    return (
        mesh.are_all_axes_explicit
        and mesh.size > 1
        and any(not aval.sharding.mesh.empty for aval in avals)
        and all(isinstance(size, int) for aval in avals for size in aval.shape)
        and all(aval.size for aval in avals)
        and not any(aval.sharding.spec.unreduced for aval in avals)
    )


def _lead(ids: Aval, pool: Pool) -> Spec | None:
    """The sharding of the pooled rows' leading axes, or None if one bag spans several devices."""
    spec = spec_of_type(ids)
    if pool == "none":
        return spec
    return None if spec[-1] else spec[:-1] if pool == "last" else spec


def _replicas(ids: Aval, owners: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
    """The mesh axes along which the table is replicated but the ids differ."""
    return tuple(axis for axis in axes_in(spec_of_type(ids)) if axis not in owners)


def _on_each_device(fn: Lowering, ins: Sequence[Spec], outs: Spec | list[Spec]) -> Lowering:
    in_specs = tuple(PartitionSpec(*spec) for spec in ins)
    out_specs = (
        [PartitionSpec(*s) for s in outs] if isinstance(outs, list) else PartitionSpec(*outs)
    )
    return lambda *args, **_: jax.shard_map(
        fn, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )(*args)
