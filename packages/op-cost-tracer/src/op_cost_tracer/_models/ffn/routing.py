"""Send each token to its experts, and bring the results back.

As in production code, the choice of experts is one kernel, and so is each plan of where rows go.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from op_cost_tracer._graph.regions import kernel, region, with_role
from op_cost_tracer._graph.work import KernelRole
from op_cost_tracer._jax.traced_once import traced_once
from op_cost_tracer._models.kernels import fused
from op_cost_tracer._models.parallelism import Parallelism
from op_cost_tracer._models.parts import Groups

RunExperts = Callable[[Array, Groups], Array]


def mix(x: Array, logits: Array, run: RunExperts, chosen: int, parallelism: Parallelism) -> Array:
    """The weighted sum of the `chosen` best experts for each row of `x`."""
    count = logits.shape[-1] // parallelism.size(parallelism.expert_axes)
    with region("router"), kernel():
        best, ids = lax.top_k(logits.astype(jnp.float32), chosen)
        weights = jax.nn.softmax(best).astype(x.dtype)
    if parallelism.expert_axes:
        results, places = _remote(x, ids, run, count, parallelism)
    else:
        results, places = _local(x, ids, run, count)
    with region("combine"):
        return fused(_combine, results, places, weights)


def _combine(results: Array, places: Array, weights: Array) -> Array:
    rows = results.at[places].get(mode="fill", fill_value=0)
    return (rows * weights[..., None]).sum(1)


def _local(x: Array, ids: Array, run: RunExperts, count: int) -> tuple[Array, Array]:
    """The experts' results, sorted by expert, and where among them each of `ids` has its own."""
    with region("dispatch"):
        with kernel():
            groups, sources, places = traced_once(_sorted_by_expert, ids, count=count)
        rows = x[sources]
    with with_role(KernelRole.EXPERTS):
        return run(rows, groups), places


def _sorted_by_expert(ids: Array, count: int) -> tuple[Groups, Array, Array]:
    """The sorted rows' experts, the token that each comes from, and the place of each id."""
    order = jnp.argsort(ids.ravel())
    groups = Groups(jnp.bincount(ids.ravel(), length=count), ids.ravel()[order])
    return groups, order // ids.shape[1], jnp.argsort(order).reshape(ids.shape)


def _remote(
    x: Array, ids: Array, run: RunExperts, count: int, parallelism: Parallelism
) -> tuple[Array, Array]:
    """The same across devices. Each gets room for an even share of the rows, and drops any more."""
    axes = parallelism.expert_axes
    room = -(-ids.size // parallelism.size(axes))
    # All of a `tp` group may have these rows. Then each takes its own, and they sum afterwards.
    shared = parallelism.splits_experts_over_tp and not parallelism.splits_sequence
    axes = tuple(axis for axis in axes if not (shared and axis in parallelism.tp_axes))
    devices = parallelism.size(axes)
    # Where `tp` slices each expert, its devices pool the rows that reached them.
    pooled = parallelism.splits_sequence and not parallelism.splits_experts_over_tp

    def exchange(array: Array) -> Array:
        return lax.all_to_all(array, axes, 0, 0, tiled=True) if axes else array

    with region("dispatch"):
        with kernel():
            column = parallelism.tp_index() if shared else None
            slots, owners, local_ids = traced_once(
                _dealt_out, ids, column, count=count, devices=devices, room=room, tp=parallelism.tp
            )
        rows, local_ids = exchange(x[owners]), exchange(local_ids)
        if pooled:
            rows, local_ids = (
                lax.all_gather(y, parallelism.tp_axes, tiled=True) for y in (rows, local_ids)
            )
    results, order = _local(rows, local_ids[:, None], run, count)
    with region("combine"):
        results = results[order[:, 0]]
        if pooled:
            results = lax.psum_scatter(results, parallelism.tp_axes, tiled=True)
        return exchange(results), slots.reshape(ids.shape)


def _dealt_out(
    ids: Array, column: Array | None, count: int, devices: int, room: int, tp: int
) -> tuple[Array, Array, Array]:
    """The slot of each id in what is sent, and for each slot its token and its expert there.

    With a `column`, only ids for the devices at that place in their `tp` group get a slot.
    """
    flat, places = ids.ravel(), devices * room
    device, wanted = flat // count, jnp.ones(flat.shape, bool)
    if column is not None:
        device, own_column = divmod(device, tp)
        wanted = own_column == column
    arrives = (device[:, None] == jnp.arange(devices)) & wanted[:, None]
    ranks = jnp.take_along_axis(jnp.cumsum(arrives, axis=0), device[:, None], axis=1)[:, 0] - 1
    slots = jnp.where(wanted & (ranks < room), device * room + ranks, places)
    sources = jnp.zeros(places, int).at[slots].set(jnp.arange(ids.size), mode="drop")
    return slots, sources // ids.shape[1], flat[sources] % count
