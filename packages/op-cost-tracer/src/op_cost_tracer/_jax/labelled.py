"""A call as a program that runs, and whose ops say in a profile which layer they belong to.

Each equation gets a numbered scope, which XLA carries through to the kernels' names. The layers
are then named by the same walk as in `trace`, so a profile and its report agree on them.
"""

from __future__ import annotations

import itertools
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from op_cost_tracer._graph.nodes import TOP, Block, Op, Value
from op_cost_tracer._graph.registry import RuleSet
from op_cost_tracer._jax._compat import open_jaxpr, plain_jaxpr, stack_entries
from op_cost_tracer._jax.arguments import FlatCall
from op_cost_tracer._jax.builder import GraphBuilder
from op_cost_tracer._jax.control_flow import HANDLERS
from op_cost_tracer._jax.loops import StatedTrips
from op_cost_tracer._jax.program import build_program, donated_leaves, mesh_of, without_dead_code
from op_cost_tracer._jax.scopes import TAG
from op_cost_tracer._jax.sharding.automatic import map_equations


class LabelledCall:
    """`program` is the op graph of the same equations that `run` executes."""

    def __init__(self, call: FlatCall, rules: RuleSet) -> None:
        if any(isinstance(leaf.given, jax.ShapeDtypeStruct) for leaf in call.leaves):
            raise TypeError("measure runs the step, so it needs arrays, not ShapeDtypeStructs.")
        numbers, nodes = itertools.count(), dict[str, Op | Block]()

        def numbered(eqn: JaxprEqn) -> JaxprEqn:
            if eqn.primitive.name in HANDLERS:
                return eqn
            stack = eqn.source_info.name_stack.extend(f"{TAG}{next(numbers)}")
            return eqn.replace(source_info=eqn.source_info.replace(name_stack=stack))

        class NotingBuilder(GraphBuilder):
            def _equation(self, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
                before, outputs = len(self.graph.nodes), super()._equation(eqn, inputs)
                for name, _ in stack_entries(eqn.source_info.name_stack):
                    if name.startswith(TAG) and len(self.graph.nodes) > before:
                        nodes[name] = self.graph.nodes[-1]
                return outputs

        specs = [leaf.spec for leaf in call.leaves]
        with mesh_of(specs):
            closed = without_dead_code(plain_jaxpr(jax.jit(call.flat).trace(*specs)))
            closed = map_equations(closed, numbered)
            self.program = build_program(
                call, closed, rules, StatedTrips(None), False, NotingBuilder
            )
        self._nodes = nodes
        self._successors = _successors(call, open_jaxpr(closed)[0])

        def measured_step(*arrays: Any) -> list[Any]:
            return jaxpr_as_fun(closed)(*arrays)

        self._step = jax.jit(measured_step, donate_argnums=tuple(self._successors))
        self._arrays = [
            _on_device(leaf.given, donated=index in self._successors)
            for index, leaf in enumerate(call.leaves)
        ]

    def labels(self) -> dict[str, tuple[str, str]]:
        """The layer and the phase of each numbered scope."""
        return {tag: (node.layer or TOP, node.phase) for tag, node in self._nodes.items()}

    def run(self) -> None:
        """Take one step. The caller's arrays are never donated: copies are, and then results."""
        results = jax.block_until_ready(self._step(*self._arrays))
        for index, result in self._successors.items():
            self._arrays[index] = results[result]


def _on_device(given: Any, *, donated: bool) -> Any:
    """What the step would change is copied."""
    if isinstance(given, jax.Ref):
        return jax.new_ref(given[...])
    return jax.device_put(given, may_alias=not donated)


def _successors(call: FlatCall, jaxpr: Any) -> dict[int, int]:
    """For each donated argument, the position of the result that takes its place."""
    free = {n: (var.aval.shape, var.aval.dtype) for n, var in enumerate(jaxpr.outvars)}
    found = {}
    for index in donated_leaves(call, jaxpr):
        aval = jaxpr.invars[index].aval
        result = next((n for n, own in free.items() if own == (aval.shape, aval.dtype)), None)
        if result is not None:
            found[index] = result
            del free[result]
    return found
