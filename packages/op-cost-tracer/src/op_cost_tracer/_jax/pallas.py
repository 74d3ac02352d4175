"""The cost of a Pallas kernel.

In general that is its body at each point of the grid, less the branches that it is known to
skip, and the blocks that it fetches. A kernel's own `cost_estimate` takes the place of those. For
JAX's own kernels, `rules/kernels.py` adds what the body cannot show.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from op_cost_tracer._graph.cost import Cost
from op_cost_tracer._graph.nodes import Graph, Op, Value
from op_cost_tracer._graph.op import OpInfo, TensorInfo
from op_cost_tracer._graph.tables import MAX_TABLE_SIZE, Dim, Table, combine, positions
from op_cost_tracer._graph.work import Kind, Work, main_dtype
from op_cost_tracer._jax._compat import frames, open_jaxpr, talks_to_other_devices
from op_cost_tracer._jax.builder import GraphBuilder
from op_cost_tracer._jax.control_flow import build_body, variables_read
from op_cost_tracer._jax.rules.kernels import (
    KernelCall,
    block_attention_work,
    decode_attention_work,
    is_megablox,
    megablox_arrays,
    megablox_work,
    mosaic_gpu_work,
    original_of,
)
from op_cost_tracer._jax.static_values import StaticValues


class _BodyCount(NamedTuple):
    work: Work
    products: list[Work]  # the matmuls in the body
    doubts: list[str]
    skips_on_data: bool  # whether some matmul is under a condition that could not be evaluated


def kernel_work(
    builder: GraphBuilder, eqn: JaxprEqn, inputs: list[Value], op: OpInfo
) -> Work | None:
    source, estimate = _source_files(eqn), eqn.params.get("cost_estimate")
    if eqn.primitive.name != "pallas_call":
        # A Mosaic GPU kernel moves its own data and has its own primitives, so it is not walked.
        stated = estimate and Work(
            Kind.KERNEL, main_dtype(op), estimate.flops, estimate.transcendentals
        )
        return mosaic_gpu_work(source, op) or stated or None
    mapping = eqn.params["grid_mapping"]
    first = mapping.num_dynamic_grid_bounds + mapping.num_index_operands
    body = _count_body(builder, eqn, inputs, op)
    call = KernelCall(
        source=original_of(source[0]),
        name=eqn.params["jaxpr"].debug_info.func_name,
        scalars=op.inputs[mapping.num_dynamic_grid_bounds : first],
        operands=op.inputs[first:],
        outputs=op.outputs,
        counted=body.work,
        products=body.products,
    )
    if (work := decode_attention_work(call)) is not None:
        builder.assume(f"The attention kernel at {builder.line} is taken to read its whole cache.")
        return work
    if (work := block_attention_work(call)) is not None:
        if body.skips_on_data:
            builder.rules.doubt(
                f"The mask of the attention kernel at {builder.line} is not known, so it is timed "
                "as full attention. Close over the kernel, or pass it with its real mask."
            )
        return work
    if estimate is not None:
        work = _as_estimated(body.work, estimate, op)
        if is_megablox(call):
            offsets, _, _, first_group = inputs[mapping.num_dynamic_grid_bounds : first]
            return megablox_work(call, work, _megablox_rows(builder, call, offsets, first_group))
        return work
    for text in body.doubts:
        builder.rules.doubt(text)
    return body.work


def _megablox_rows(builder: GraphBuilder, call: KernelCall, offsets: Value, first: Value) -> int:
    """The rows in a call's groups. It may have the matrices of only some, from the `first` on."""
    rows, stack = megablox_arrays(call)
    own, groups = stack.shape[0], offsets.size - 1

    def in_own_groups(offsets: np.ndarray, first: np.ndarray) -> np.ndarray:
        numbers = np.arange(groups)
        return (np.diff(offsets) * ((first <= numbers) & (numbers < first + own))).sum(-1)

    starts, start = builder.static.get(offsets), builder.static.get(first)
    if starts is not None and start is not None:
        return builder.rows_in_groups(rows.shape[0], combine(in_own_groups, starts, start))
    if own < groups:
        builder.assume(f"The grouped matmul at {builder.line} is taken to have even groups.")
    return max(1, builder.rows_in_groups(rows.shape[0], None) * own // groups)


def _source_files(eqn: JaxprEqn) -> list[str]:
    """The file that defines the kernel, and those on the stack while its body was traced."""
    body: Any = next(iter(jaxprs_in_params(eqn.params)))
    paths = [body.debug_info.func_filename or ""]
    if eqn.primitive.name != "pallas_call":
        # In a backward pass the stack is the forward call's, but inner functions keep their files.
        paths += dict.fromkeys(_defining_files(body))
    # A Mosaic GPU kernel is the innermost of some wrappers, each of which ends in a call.
    while eqn.primitive.name != "pallas_call" and body is not None and body.eqns:
        paths += [code.co_filename for code, _ in frames(body.eqns[-1].source_info.traceback)]
        body = next(iter(jaxprs_in_params(body.eqns[-1].params)), None)
    return [path.replace("\\", "/") for path in paths]


def _defining_files(jaxpr: Jaxpr) -> Iterator[str]:
    yield jaxpr.debug_info.func_filename or ""
    for eqn in jaxpr.eqns:
        for inner in jaxprs_in_params(eqn.params):
            yield from _defining_files(inner)


def _as_estimated(counted: Work, estimate: Any, op: OpInfo) -> Work:
    flops, other = int(estimate.flops), int(estimate.transcendentals)
    if not counted.matmul_flops:
        flops, other = 0, flops + other
    traffic, moved = counted.traffic, int(estimate.bytes_accessed)
    if moved:
        written = min(moved, sum(array.bytes for array in op.outputs))
        traffic = Cost(bytes_read=moved - written, bytes_written=written)
    return dataclasses.replace(counted, matmul_flops=flops, other_flops=other, traffic=traffic)


def _count_body(
    builder: GraphBuilder, eqn: JaxprEqn, inputs: list[Value], op: OpInfo
) -> _BodyCount:
    mapping, jaxpr, static = eqn.params["grid_mapping"], eqn.params["jaxpr"], builder.static
    line, bounds = builder.line, iter(inputs[: mapping.num_dynamic_grid_bounds])
    with _inside_kernel(builder) as doubts:
        sizes = [
            size if isinstance(size, int) else _known_size(static, next(bounds))
            for size in mapping.grid
        ]
        grid = [Dim(1 if size is None else size) for size in sizes]
        if None in sizes:
            doubts.append(
                f"The Pallas grid at {line} depends on data, and counts as {[d.size for d in grid]}. "
                "Give the kernel a cost_estimate, or register a rule for it."
            )
        static.grid = [dim for axis, dim in enumerate(grid) if axis not in mapping.vmapped_dims]
        refs = [builder.value(builder.type_of(var.aval)) for var in jaxpr.invars]
        scalars = inputs[mapping.num_dynamic_grid_bounds :][: mapping.num_index_operands]
        for ref, value in zip(refs, scalars, strict=False):
            if ref.type.shape == value.type.shape:
                static.define(ref, functools.partial(static.get, value))
        graph = build_body(builder, refs, len(refs), lambda xs: builder.call(jaxpr, xs), len(refs))
        fetches = [
            _fetches(builder, entry.index_map_jaxpr, grid, refs[: len(scalars)])
            for entry in mapping.block_mappings
        ]
    blocks = refs[mapping.slice_block_ops]
    moved = [block.bytes * count for block, (count, _) in zip(blocks, fetches, strict=True)]
    ops = list(_runs_of_ops(graph, Table((), np.ones(())), tuple(grid)))
    products = [op.work for op, _, _ in ops if op.work.matmul_flops]
    if talks_to_other_devices(eqn):
        doubts.append(f"The Pallas kernel at {line} sends to other devices, which is not counted.")
    # A kernel that has time to visit all of an operand, but goes by data, does so to skip parts.
    operands = inputs[mapping.num_dynamic_grid_bounds + len(scalars) :]
    skippable = sum(
        size
        for operand, size, (count, by_data) in zip(operands, moved, fetches, strict=False)
        if by_data and count > 1 and size >= operand.bytes
    )
    if products and 2 * skippable > sum(moved):
        if {"exp", "exp2"} & (names := {op.name for op, _, _ in ops}) and "reduce_max" in names:
            # With a softmax, the data are lengths, and those are taken as full for every kernel.
            builder.assume(f"The attention kernel at {line} is taken to read its whole cache.")
        else:
            doubts.append(
                f"The Pallas kernel at {line} picks its blocks by data, as one that skips unused "
                "experts does. It is timed as if it fetched them all, which is too slow for a "
                "small batch. Give the kernel a cost_estimate, or register a rule for it."
            )
    aliases = eqn.params["input_output_aliases"]
    work = Work(
        Kind.KERNEL,
        products[0].dtype if products else main_dtype(op),
        matmul_flops=sum(runs * op.work.matmul_flops for op, runs, _ in ops),
        other_flops=sum(runs * op.work.other_flops for op, runs, _ in ops),
        precision=products[0].precision if products else "",
        in_place=tuple((new, old + mapping.num_dynamic_grid_bounds) for old, new in aliases),
        traffic=Cost(
            bytes_read=sum(moved[: mapping.num_inputs]),
            bytes_written=sum(moved[mapping.num_inputs :]),
        ),
    )
    skips = any(guessed and op.work.matmul_flops for op, _, guessed in ops)
    return _BodyCount(work, products, doubts, skips or None in sizes)


@contextlib.contextmanager
def _inside_kernel(builder: GraphBuilder) -> Iterator[list[str]]:
    """Walk a kernel's body off the mesh, and hold its doubts back: a rule may make them moot."""
    outer = builder.placement, builder.static.grid
    builder.placement = None
    try:
        with builder.static.with_arguments(), builder.rules.holding_doubts() as doubts:
            yield doubts
    finally:
        builder.placement, builder.static.grid = outer


def _known_size(static: StaticValues, bound: Value) -> int | None:
    table = static.get(bound)
    return None if table is None else int(table.values.max())


def _runs_of_ops(
    graph: Graph, runs: Table, loops: tuple[Dim, ...], guessed: bool = False
) -> Iterator[tuple[Op, int, bool]]:
    """Each op, its runs on the busiest device, and whether it is under an unknown condition."""
    count = round(float(runs.sum(loops).values.max()))
    for node in graph.nodes:
        if isinstance(node, Op):
            yield node, count, guessed
        elif node.runs:
            for body, own in zip(node.bodies, node.runs, strict=True):
                yield from _runs_of_ops(body, combine(np.multiply, runs, own), loops, guessed)
        elif node.loop:
            yield from _runs_of_ops(
                node.bodies[0], runs, (*loops, node.trip or Dim(node.count)), guessed
            )
        else:
            yield from _runs_of_ops(node.costliest(), runs, loops, True)


def _fetches(
    builder: GraphBuilder, index_map: ClosedJaxpr, grid: list[Dim], scalars: list[Value]
) -> tuple[int, bool]:
    """How often a block is fetched, and whether that is only a limit because its index is data.

    A block stays on chip for as long as its index stays the same.
    """
    jaxpr, _ = open_jaxpr(index_map)
    used = variables_read(jaxpr)
    last = max((axis for axis in range(len(grid)) if jaxpr.invars[axis] in used), default=-1)
    moving = grid[: last + 1]
    most = math.prod(dim.size for dim in moving)
    if not jaxpr.eqns or most > MAX_TABLE_SIZE or len(jaxpr.invars) != len(grid) + len(scalars):
        return most, False
    ids = [builder.value(TensorInfo((), "int32")) for _ in grid]
    for value, dim in zip(ids, grid, strict=True):
        builder.static.define(value, functools.partial(positions, dim))
    operands = [*ids, *scalars]
    graph = build_body(
        builder, operands, len(operands), lambda xs: builder.call(index_map, xs), len(operands)
    )
    changed = np.zeros(max(most - 1, 0), bool)
    for value in graph.outputs:
        table = builder.static.get(value)
        if table is None or not set(table.dims) <= set(moving):
            return most, table is None and not used.isdisjoint(jaxpr.invars[len(grid) :])
        index = np.broadcast_to(table.along(moving), [dim.size for dim in moving]).ravel()
        changed |= index[1:] != index[:-1]
    return min(most, 1 + int(changed.sum())), False
