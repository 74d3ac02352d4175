"""Turn a call of a JAX function into the op graph, or compile it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr
from pytree_types import count_params

from op_cost_tracer._graph.nodes import every_node
from op_cost_tracer._graph.program import Program
from op_cost_tracer._graph.regions import REPEATS
from op_cost_tracer._graph.registry import RuleSet, declare_built_in
from op_cost_tracer._jax._compat import devices_assumed, is_pmap, open_jaxpr, plain_jaxpr
from op_cost_tracer._jax.arguments import ArgNums, FlatCall, Leaf
from op_cost_tracer._jax.builder import KERNELS, GraphBuilder, goes_to_host
from op_cost_tracer._jax.control_flow import HANDLERS
from op_cost_tracer._jax.gpu_compiler import GpuCompiler, total_bytes
from op_cost_tracer._jax.layers import Parameters, is_narrow, is_quantised, name_layers
from op_cost_tracer._jax.loops import StatedTrips
from op_cost_tracer._jax.pallas import kernel_work
from op_cost_tracer._jax.pipelines import doubt_if_unrolled
from op_cost_tracer._jax.repeated_indices import merge_repeated_indices
from op_cost_tracer._jax.rules.collectives import COLLECTIVES
from op_cost_tracer._jax.rules.primitives import IDENTITIES, RULES
from op_cost_tracer._jax.sharding.meshes import choose_placement
from op_cost_tracer._jax.static_values import INTEGERS
from op_cost_tracer._util.garbage import gc_paused

KNOWN = frozenset({*RULES, *IDENTITIES, *HANDLERS, *COLLECTIVES, *KERNELS})
declare_built_in(KNOWN)


def program_of(
    call: FlatCall, rules: RuleSet, while_trips: StatedTrips, *, tuned: bool = False
) -> Program:
    specs = [leaf.spec for leaf in call.leaves]
    with mesh_of(specs), gc_paused(), devices_assumed():
        closed = without_dead_code(plain_jaxpr(jax.jit(call.flat).trace(*specs)))
        return build_program(call, closed, rules, while_trips, tuned)


def plain_program(fn: Callable[..., Any], args: tuple[Any, ...], donated: ArgNums = ()) -> Program:
    """The program of one of this package's own functions, which needs no guess."""
    call = FlatCall("trace", fn, args, {}, donated, ())
    return program_of(call, RuleSet(strict=False), StatedTrips(None), tuned=True)


def build_program(
    call: FlatCall,
    closed: ClosedJaxpr,
    rules: RuleSet,
    while_trips: StatedTrips,
    tuned: bool,
    walker: type[GraphBuilder] = GraphBuilder,
) -> Program:
    specs = [leaf.spec for leaf in call.leaves]
    builder = walker(rules, HANDLERS, call.class_names(), kernel_work, while_trips, tuned)
    placement, closed = choose_placement(builder, closed, specs)
    builder.placement = placement
    jaxpr, _ = open_jaxpr(closed)
    types = [builder.type_of(var.aval) for var in jaxpr.invars]
    inputs = [builder.value(t, leaf.name) for t, leaf in zip(types, call.leaves, strict=True)]
    if placement is not None:
        placement.start(jaxpr.invars, inputs, specs)
    for var, value, leaf in zip(jaxpr.invars, inputs, call.leaves, strict=True):
        if goes_to_host(var.aval, getattr(leaf.spec, "sharding", None)):
            value.on_host, value.bytes = True, 0
        if isinstance(leaf.given, np.ndarray | jax.Array) and value.type.dtype.startswith(INTEGERS):
            builder.static.arguments[value] = leaf.given
    graph = builder.graph
    graph.inputs += inputs
    graph.outputs = builder.inline(closed, inputs)
    if not tuned:
        doubt_if_unrolled(builder, graph, jaxpr)
    while_trips.check_all_used(builder.while_lines)

    trees, leaves, values = dict(call.arguments), list(call.leaves), list(inputs)
    if constants := builder.constant_arrays():
        for name, tree in call.captured().items():
            for path, array in _leaves_of(tree):
                if id(array) in constants:
                    value = constants.pop(id(array))
                    trees.setdefault(name, tree)
                    leaves.append(Leaf(name, path, None, False, array))
                    values.append(value)
                    value.name = leaves[-1].name
    parameters = Parameters(leaves, values)
    params = 0
    if parameters.model:
        own = [
            leaf for leaf, value in zip(leaves, values, strict=True) if value in parameters.of_model
        ]
        positions = {i for i, x in enumerate(inputs) if x in parameters.of_model}
        replicas = _pmap_replicas(jaxpr, positions) if placement else 1
        params = (count_params(trees[parameters.model]) + _count_quantised(own)) // replicas
    name_layers(graph, parameters, call.output_paths)
    if not any(node.phase == "backward" for node in every_node(graph)):
        for node in every_node(graph):
            node.phase = "forward"
    merge_repeated_indices(graph, builder.known)
    if builder.reader.repeats:
        builder.assume(REPEATS)
    return Program(
        name=call.name,
        graph=graph,
        donated={inputs[index] for index in donated_leaves(call, jaxpr)},
        mesh=dict(builder.placement.mesh) if builder.placement else {},
        params=params,
        unknown_ops=rules.unknown,
        assumptions=list(builder.assumptions),
        doubts=rules.doubts,
        tuned=tuned,
    )


def compiled_bytes(call: FlatCall, gpu: GpuCompiler | None) -> int:
    """XLA's figure for the memory of a call on a GPU, or else on the local device."""
    specs = [leaf.spec for leaf in call.leaves]
    with mesh_of(specs), devices_assumed() if gpu else contextlib.nullcontext():
        # An outer jit would drop the donation of an inner one.
        jaxpr, _ = open_jaxpr(jax.jit(call.flat).trace(*specs).jaxpr)
        traced = jax.jit(call.flat, donate_argnums=donated_leaves(call, jaxpr)).trace(*specs)
        if gpu is not None:
            return gpu.memory(traced)
        return total_bytes(traced.lower().compile().memory_analysis())


def _leaves_of(tree: object) -> list[tuple[Any, Any]]:
    try:
        return jax.tree.leaves_with_path(tree)
    except (TypeError, ValueError):  # any variable may come here, such as a dict of mixed keys
        return []


def mesh_of(specs: list[Any]) -> contextlib.AbstractContextManager[Any]:
    """Explicit shardings need their mesh to be the current one."""
    if jax.sharding.get_abstract_mesh().empty:
        for spec in specs:
            mesh = getattr(getattr(spec, "sharding", None), "mesh", None)
            if isinstance(mesh, jax.sharding.AbstractMesh) and not mesh.empty:
                return jax.sharding.use_abstract_mesh(mesh)
    return contextlib.nullcontext()


def without_dead_code(closed: ClosedJaxpr) -> Any:
    jaxpr, consts = open_jaxpr(closed)
    pruned, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return jax.extend.core.ClosedJaxpr(pruned, consts)


def donated_leaves(call: FlatCall, jaxpr: Jaxpr) -> list[int]:
    """The leaves that the caller donates, or that a jitted function does."""
    by_jit = {
        var
        for eqn in jaxpr.eqns
        if eqn.primitive.name == "jit"
        for var, donated in zip(eqn.invars, eqn.params["donated_invars"], strict=True)
        if donated and isinstance(var, jax.extend.core.Var)
    }
    pairs = enumerate(zip(call.leaves, jaxpr.invars, strict=True))
    return [index for index, (leaf, var) in pairs if leaf.donated or var in by_jit]


def _count_quantised(leaves: list[Leaf]) -> int:
    """The narrow integers of a model: its matrices, and the vectors that are their biases."""
    arrays = [
        (leaf.path[:-1], tuple(leaf.given.shape), str(leaf.given.dtype))
        for leaf in leaves
        if hasattr(leaf.given, "shape") and hasattr(leaf.given, "dtype")
    ]
    # A bias lies beside its matrix and is as long as one of its axes. A mask or a count is not.
    widths = {(at, n) for at, shape, dtype in arrays if is_quantised(shape, dtype) for n in shape}
    return sum(
        math.prod(shape)
        for at, shape, dtype in arrays
        if is_quantised(shape, dtype) or (shape and is_narrow(dtype) and (at, shape[0]) in widths)
    )


def _pmap_replicas(jaxpr: Jaxpr, positions: set[int]) -> int:
    """How many copies of the inputs at these positions `jax.pmap` deals out to its devices."""
    tracked = {id(jaxpr.invars[index]) for index in positions}
    for eqn in jaxpr.eqns:
        passed = {index for index, var in enumerate(eqn.invars) if id(var) in tracked}
        if passed and eqn.primitive.name == "jit":
            if (replicas := _pmap_replicas(open_jaxpr(eqn.params["jaxpr"])[0], passed)) > 1:
                return replicas
        elif passed and eqn.primitive.name == "shard_map" and is_pmap(eqn):
            mapped = all(any(eqn.params["in_specs"][index]) for index in passed)
            return eqn.params["mesh"].size if mapped else 1
    return 1
