"""Equations that hold jaxprs: calls, loops and branches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from op_cost_tracer._graph.nodes import Block, Graph, Value
from op_cost_tracer._graph.op import TensorInfo
from op_cost_tracer._graph.tables import Dim, Table, combine
from op_cost_tracer._jax._compat import expanded, open_jaxpr, scan_split
from op_cost_tracer._jax.builder import GraphBuilder, Handler, goes_to_host
from op_cost_tracer._jax.loops import (
    counter_steps,
    define_counter,
    define_slice,
    define_stack,
    follow_carries,
    known_trips,
)
from op_cost_tracer._jax.pipelines import allow_for_bubble
from op_cost_tracer._jax.scalars import select
from op_cost_tracer._jax.static_values import StaticValues

# The parameter that holds the body, for each primitive that is just a call.
CALLS = {
    **dict.fromkeys(("jit", "pjit", "remat2", "checkpoint", "run_state"), "jaxpr"),
    **dict.fromkeys(("call", "closed_call", "core_call", "eval_jaxpr", "composite"), "call_jaxpr"),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
    **dict.fromkeys(("custom_vmap_call", "custom_partitioning"), "call"),
    "linear_call": "callee",
    "remat_opt": "fwd_jaxpr",
}


def _call(builder: GraphBuilder, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    body = eqn.params.get(CALLS[eqn.primitive.name]) or next(iter(jaxprs_in_params(eqn.params)))
    if eqn.params.get("differentiated") and eqn.params["prevent_cse"]:
        for value in inputs:  # JAX puts a barrier before the recomputation
            value.stored = True
    if eqn.primitive.name != "jit":
        return builder.call(body, inputs)
    outputs = (
        builder.placement.jit(eqn, inputs) if builder.placement else builder.call(body, inputs)
    )
    # `out_shardings` can also ask for a result in the other memory.
    return [
        builder.move(value, goes_to_host(var.aval, sharding))
        if getattr(sharding, "memory_kind", None)
        else value
        for value, var, sharding in zip(
            outputs, eqn.outvars, eqn.params["out_shardings"], strict=True
        )
    ]


def _linear_solve(builder: GraphBuilder, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    """Only the solver runs; the other three jaxprs serve derivatives."""
    lengths = eqn.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    operands = inputs[start : start + lengths.solve] + inputs[sum(lengths) :]
    return builder.call(eqn.params["jaxprs"].solve, operands)


def build_body(
    builder: GraphBuilder,
    outer: Sequence[Value],
    whole: int,
    fill: Callable[[list[Value]], list[Value]],
    consts: int = 0,
) -> Graph:
    """Build a body with `fill`. Its first `whole` inputs match `outer`, and the rest are slices."""
    graph, anywhere = Graph(), builder.varying_axes(outer)
    for index, value in enumerate(outer):
        if index < whole:
            inner = Value(value.type, value.size, value.bytes, on_host=value.on_host)
        else:
            inner = _value_like(builder, value, value.type.shape[1:])
        if index < consts and value in builder.known:
            builder.known[inner] = builder.known[value]
        elif index < consts:
            builder.static.define(inner, functools.partial(builder.static.get, value))
        # After one trip, a carry may differ between devices wherever any input does.
        carried = consts <= index < whole
        builder.varies[inner] = anywhere if carried else builder.varying_axes([value])
        graph.inputs.append(inner)
    parent, builder.graph = builder.graph, graph
    graph.outputs = fill(graph.inputs)
    builder.graph = parent
    return graph


def _value_like(builder: GraphBuilder, value: Value, shape: tuple[int, ...]) -> Value:
    """A new array like `value` but for its shape. It is in host memory if `value` is."""
    new = builder.value(TensorInfo(shape, value.type.dtype))
    if value.size > 1 and not value.bytes:
        new.on_host, new.bytes = value.on_host, 0
    return new


def _block(
    builder: GraphBuilder,
    name: str,
    bodies: list[Graph],
    inputs: list[Value],
    count: int,
    consts: int,
    carries: int,
) -> Block:
    loop, results = name != "cond", bodies[0].outputs
    outputs = [
        _value_like(builder, value, (count,) * (loop and index >= carries) + value.type.shape)
        for index, value in enumerate(results)
    ]
    for result, output in zip(results, outputs, strict=True):
        builder.varies[output] = builder.varying_axes([result])
    scope = builder.scope
    where = scope.layer, scope.phase, builder.line, scope.context
    block = Block(name, bodies, inputs, outputs, count, consts, carries, loop, *where)
    builder.graph.nodes.append(block)
    return block


def _scan(builder: GraphBuilder, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    consts, carries = scan_split(eqn.params)
    jaxpr, static, reverse = eqn.params["jaxpr"], builder.static, eqn.params["reverse"]
    trip = Dim(int(eqn.params["length"]))
    _undo_hoisting(builder, inputs[:consts])

    def fill(values: list[Value]) -> list[Value]:
        for index, step in counter_steps(open_jaxpr(jaxpr)[0], consts, carries).items():
            define_counter(static, values[index], inputs[index], step, trip)
        for index in range(consts + carries, len(inputs)):
            define_slice(static, values[index], inputs[index], trip, reverse)
        return builder.call(jaxpr, values)

    earlier = len(builder.undecided)
    body = build_body(builder, inputs, consts + carries, fill, consts)
    block = _block(builder, "scan", [body], inputs, trip.size, consts, carries)
    block.trip = trip
    if (undecided := builder.undecided[earlier:]) and follow_carries(static, block, trip):
        builder.undecided[earlier:] = [cond for cond in undecided if not _decide(static, cond)]
    for whole, inner in zip(block.outputs[carries:], body.outputs[carries:], strict=True):
        define_stack(static, whole, inner, trip, reverse)
    allow_for_bubble(builder, block, open_jaxpr(jaxpr)[0])
    return block.outputs


def _undo_hoisting(builder: GraphBuilder, consts: list[Value]) -> None:
    """Drop the ops that JAX hoisted out of a scan, if a fused region made them from constants.

    A causal mask is the usual case. A real kernel computes it on chip, so it takes no memory.
    """
    for value in consts:
        op = builder.generated.pop(value, None)
        if op is not None and op in builder.graph.nodes:
            value.bytes = 0
            builder.graph.nodes.remove(op)
            _undo_hoisting(builder, op.inputs)


def _while(builder: GraphBuilder, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    params = eqn.params
    tested = params["cond_nconsts"]
    consts = tested + params["body_nconsts"]
    builder.while_lines[builder.line] = None
    known = known_trips(builder.static, eqn, inputs)
    trips = _stated_trips(builder) if known is None else int(known.values.max())
    varying = known if known is not None and known.dims else None
    counted = Dim(trips)

    test = params["cond_jaxpr"]
    step, live = _live_body(eqn, builder.jaxpr)
    if builder.placement is not None:  # XLA's partitioner was shown the equations as they are
        step, live = params["body_jaxpr"], [True] * len(live)

    def trip(values: list[Value]) -> list[Value]:
        steps = counter_steps(open_jaxpr(params["body_jaxpr"])[0], consts - tested, len(live))
        for index, size in steps.items() if varying is None else ():
            define_counter(
                builder.static, values[tested + index], inputs[tested + index], size, counted
            )
        results = iter(builder.call(step, values[tested:]))
        state = [
            next(results) if kept else old for kept, old in zip(live, values[consts:], strict=True)
        ]
        builder.call(test, values[:tested] + state)
        return state

    builder.call(test, inputs[:tested] + inputs[consts:])
    body = build_body(builder, inputs, len(inputs), trip, consts)
    block = _block(builder, "while", [body], inputs, trips, consts, len(inputs) - consts)
    block.trip, block.runs = counted, None if varying is None else [varying]
    allow_for_bubble(builder, block, open_jaxpr(params["body_jaxpr"])[0])
    return block.outputs


def _stated_trips(builder: GraphBuilder) -> int:
    """The trips of a loop that depends on data: as the user says, or else a guess of one."""
    line = builder.line
    text = f"The while loop at {line} depends on data, and counts as"
    if (trips := builder.while_trips.at(line)) is not None:
        builder.assume(f"{text} while_trips={trips}.")
        return trips
    advice = f"{{{line!r}: N}}" if ":" in line else "N"
    text += f" 1 trip. Pass while_trips={advice} to say how many it makes."
    # A loop inside a function of JAX's own, such as a rejection sampler, changes no verdict.
    (builder.assume if builder.in_library else builder.rules.doubt)(text)
    return 1


def _live_body(eqn: JaxprEqn, holder: Jaxpr) -> tuple[Any, list[bool]]:
    """A while loop's body with only the carries that matter: JAX 0.10 leaves dead ones in."""
    (body, consts), (test, _) = (
        open_jaxpr(eqn.params[key]) for key in ("body_jaxpr", "cond_jaxpr")
    )
    count = len(eqn.outvars)
    read = variables_read(holder) | variables_read(test)
    live = [
        a in read or b in read
        for a, b in zip(eqn.outvars, test.invars[len(test.invars) - count :], strict=True)
    ]
    while True:
        _, used = dce_jaxpr(body, live)
        grown = [a or b for a, b in zip(live, used[len(used) - count :], strict=True)]
        if grown == live:
            return ClosedJaxpr(dce_jaxpr(body, live, instantiate=True)[0], consts), live
        live = grown


def variables_read(jaxpr: Jaxpr) -> set[Any]:
    read = [*jaxpr.outvars, *(var for eqn in jaxpr.eqns for var in eqn.invars)]
    return {var for var in read if not isinstance(var, Literal)}


def _cond(builder: GraphBuilder, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    def branch(jaxpr: Jaxpr) -> Graph:
        def fill(values: list[Value]) -> list[Value]:
            # Devices that choose their own branch do their own work, even on the same arrays.
            for value in values:
                builder.varies[value] = builder.varying_axes([inputs[0], value])
            return builder.call(jaxpr, values[1:])

        return build_body(builder, inputs, len(inputs), fill, len(inputs))

    bodies = [branch(jaxpr) for jaxpr in eqn.params["branches"]]
    block = _block(builder, "cond", bodies, inputs, 1, len(inputs), 0)
    if not _decide(builder.static, block):
        builder.undecided.append(block)
    for index, value in enumerate(block.outputs):
        if not value.type.shape:
            cases = [inputs[0], *(body.outputs[index] for body in bodies)]
            builder.static.define(value, functools.partial(_chosen, builder.static, cases))
    return block.outputs


def _decide(static: StaticValues, cond: Block) -> bool:
    """Record where and when each branch is taken, and return whether that is known."""
    choice = static.get(cond.inputs[0])
    if choice is None and len(cond.bodies) == 2 and cond.costliest() is cond.bodies[1]:
        # Data may call for the costly branch, but only on the devices that the rest allows.
        bound = static.at_most(cond.inputs[0])
        if bound is not None and any(dim.mesh_axis is not None for dim in bound.dims):
            choice = bound
    if choice is not None:
        taken = np.clip(choice.values.astype(int), 0, len(cond.bodies) - 1)
        cond.runs = [Table(choice.dims, taken == index) for index in range(len(cond.bodies))]
    return choice is not None


def _chosen(static: StaticValues, cases: list[Value]) -> Table | None:
    tables = [table for value in cases if (table := static.get(value)) is not None]
    return combine(select, *tables) if len(tables) == len(cases) else None


def _run_scoped(builder: GraphBuilder, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    jaxpr = eqn.params["jaxpr"]
    scratch = [builder.value(builder.type_of(var.aval)) for var in jaxpr.invars]
    return builder.call(
        jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars]), inputs + scratch
    )


def _shard_map(builder: GraphBuilder, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    assert builder.placement is not None
    return builder.placement.shard_map(eqn, inputs)


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(CALLS, _call),
    "call_hi_primitive": lambda builder, eqn, inputs: builder.call(expanded(eqn), inputs),
    "custom_linear_solve": _linear_solve,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "run_scoped": _run_scoped,
    "shard_map": _shard_map,
}
