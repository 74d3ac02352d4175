"""Find the pipelines that compute on their idle ticks, so that those FLOPs earn no MFU.

Here each stage is a device in a `shard_map`. `stage_buffers.py` finds the stages of a `vmap`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jax.extend.core import Jaxpr

from op_cost_tracer._analysis.devices import skips_idle_ticks
from op_cost_tracer._graph.nodes import Block, Graph, Op, Value, executed
from op_cost_tracer._graph.tables import Dim, Table
from op_cost_tracer._jax.builder import GraphBuilder
from op_cost_tracer._jax.stage_buffers import carried_buffer, unrolled_tick
from op_cost_tracer._jax.static_values import StaticValues


def allow_for_bubble(builder: GraphBuilder, loop: Block, body: Jaxpr) -> None:
    """If a loop is a pipeline, set the share of its trips that is useful."""
    if builder.tuned or doubt_if_unrolled(builder, loop.bodies[0], body):
        return
    stages = _stages_on_devices(builder.static, loop)
    idle, shape = stages - 1, None
    consts = len(body.invars) - len(loop.inputs) + loop.consts  # less those of a while's test
    if buffer := carried_buffer(body, consts, loop.carries):
        stages, idle, shape = buffer.shape[0], buffer.idle_ticks, buffer.shape
    if loop.phase == "backward":  # it has the forward loop's bubble, but may show no feed
        shapes = [getattr(var.aval, "shape", ()) for var in body.outvars[: loop.carries]]
        for carried in [*shapes, None] if _permuted_in(loop.bodies[0]) else shapes:
            key = builder.line, loop.count, carried
            stages, idle = builder.pipelines.get(key, (stages, idle))
    if 0 < idle < loop.count:
        builder.pipelines[builder.line, loop.count, shape] = stages, idle
        loop.useful = (loop.count - idle) / loop.count
        builder.assume(
            f"The loop at {builder.line} is a pipeline of {stages} stages. Each is idle on "
            f"{idle} of its {loop.count} ticks, whose FLOPs do not count towards MFU."
        )


def doubt_if_unrolled(builder: GraphBuilder, graph: Graph, jaxpr: Jaxpr) -> bool:
    """Raise a doubt if a graph holds several ticks of a pipeline, and return whether it does."""
    found = _unrolled_tick(builder.static, graph)
    if found is None and (tick := unrolled_tick(jaxpr)):
        found = builder.reader.line(tick[0].source_info.traceback) or builder.line, tick[1]
    if found is not None:
        builder.rules.doubt(
            f"The product at {found[0]} seems to be in a pipeline of {found[1]} stages that is "
            "unrolled in Python. Its idle ticks count as useful, so the MFU is too high. Write the "
            "ticks as a lax.scan, with unroll=True if they must be unrolled."
        )
    return found is not None


def _permuted_in(body: Graph) -> set[tuple[str, int]]:
    """The mesh axis and the size of each array that a loop passes from device to device."""
    return {
        (axis, value.size)
        for node in body.nodes
        for axis in _permuted_axes(node)
        for value in node.outputs
    }


def _stages_on_devices(static: StaticValues, loop: Block) -> int:
    """The number of stages, if a loop is a pipeline that computes on its idle ticks, or else 1.

    Such a loop passes an array along a mesh axis, and on one device of that axis swaps it for a
    fresh micro-batch. Ring attention passes arrays round too, but never swaps them. A pipeline
    that skips its idle ticks with `cond` needs no allowance, as they are not counted at all.
    """
    body = loop.bodies[0]
    permuted = _permuted_in(body)
    always = [node for node in body.nodes if not skips_idle_ticks(node)] if permuted else []
    if not any(op.work.matmul_flops for op, _ in executed(always)):
        return 1
    stages = 1
    for node in body.nodes:
        if (axis := _swapped_along(static, node, permuted)) and not _pads_an_edge(loop, node):
            stages = max(stages, axis.size)
    return stages


def _swapped_along(
    static: StaticValues, node: Op | Block, permuted: set[tuple[str, int]]
) -> Dim | None:
    """The mesh axis on one device of which a node swaps an array like those that are permuted."""
    if (choice := _choice_of(static, node)) is None:
        return None
    by_device = [dim for dim in choice.dims if dim.mesh_axis is not None]
    if len(by_device) != 1 or not any(
        (str(by_device[0].mesh_axis), value.size) in permuted for value in node.outputs
    ):
        return None
    taken = np.moveaxis(choice.values, choice.dims.index(by_device[0]), 0)
    taken = taken.reshape(len(taken), -1)
    return by_device[0] if 1 in (taken.any(1).sum(), (taken == 0).any(1).sum()) else None


class _MicroBatch(NamedTuple):
    """How far an array has come since the first stage was fed."""

    stages: int
    weights: frozenset[Value] = frozenset()  # of the first product that it met
    handed_on: bool = False


def _unrolled_tick(static: StaticValues, graph: Graph) -> tuple[str, int] | None:
    """The line of a product that repeats an earlier tick's, and the number of stages.

    An array is swapped on one device, multiplied, passed on whole and multiplied by the same
    weights again. A halo is only a slice, and what ring attention passes on meets no weights.
    """
    permuted = _permuted_in(graph)
    batches: dict[Value, _MicroBatch] = {}
    sources: dict[Value, Value] = {}  # of views, casts and slices
    slices: set[Value] = set()
    for node in graph.nodes if permuted else ():
        if node.phase == "backward" or not node.outputs:
            continue
        batch = max(
            filter(None, map(batches.get, node.inputs)),
            key=lambda batch: (batch.handed_on, bool(batch.weights)),
            default=None,
        )
        arrays = [value for value in node.inputs if value.size > 1]
        if len(arrays) == 1:
            sources.update(dict.fromkeys(node.outputs, sources.get(arrays[0], arrays[0])))
            if node.outputs[0].size < arrays[0].size or arrays[0] in slices:
                slices.update(node.outputs)
        if batch is None:
            axis = _swapped_along(static, node, permuted)
            batch = _MicroBatch(axis.size) if axis else None
        elif _permuted_axes(node):
            whole = slices.isdisjoint(node.inputs)
            batch = batch._replace(handed_on=True) if whole and batch.weights else None
        elif _always_multiplies(node):
            weights = frozenset(sources.get(x, x) for x in arrays if x not in batches)
            if batch.handed_on and weights & batch.weights:
                return node.line, batch.stages
            batch = batch._replace(weights=batch.weights or weights)
        if batch is not None:
            batches.update(dict.fromkeys(node.outputs, batch))
    return None


def _permuted_axes(node: Op | Block) -> tuple[str, ...]:
    transfer = node.work.transfer if isinstance(node, Op) else None
    return transfer.axes if transfer and transfer.op == "permute" else ()


def _always_multiplies(node: Op | Block) -> bool:
    """Whether a node holds a product that no known condition skips."""
    if isinstance(node, Block) and node.runs:
        return False
    return any(op.work.matmul_flops for op, _ in executed([node]))


def _pads_an_edge(loop: Block, swap: Op | Block) -> bool:
    """Whether a swap only fills the first device's halo, which no trip hands to the next."""
    body = loop.bodies[0]
    carried = body.inputs[loop.consts : loop.consts + loop.carries]
    if any(value.size == carry.size for value in swap.outputs for carry in carried):
        return False
    constants = set(body.inputs[: loop.consts])
    for node in body.nodes:
        if node.name == "broadcast_in_dim" and node.inputs[0].size == 1:
            constants.update(node.outputs)
    return swap.name == "mul" or not constants.isdisjoint(swap.inputs[1:])


def _choice_of(static: StaticValues, node: Op | Block) -> Table | None:
    """The known condition of a `where` or a `cond`, or the mask that an array is multiplied by."""
    if node.name in ("select_n", "cond"):
        return static.get(node.inputs[0])
    for value in node.inputs if node.name == "mul" else ():
        mask = static.get(value) if value.size == 1 else None
        if mask is not None and mask.dims and np.isin(mask.values, (0, 1)).all():
            return mask
    return None
