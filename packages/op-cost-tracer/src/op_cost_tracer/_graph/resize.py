"""A traced program at another batch size, with no new trace.

The program is traced with a batch that is a multiple of a prime, the marker, which divides no other
size in it. So an array grows with the batch just if the marker divides one of its dimensions.
"""

from __future__ import annotations

import dataclasses
import functools
from fractions import Fraction

from op_cost_tracer._graph.cost import COUNTS, Cost
from op_cost_tracer._graph.formulas import grouped
from op_cost_tracer._graph.nodes import Block, Graph, Op, Value
from op_cost_tracer._graph.program import Program
from op_cost_tracer._graph.work import Work


def resized(program: Program, marker: int, factor: Fraction) -> Program:
    """The program with `factor` times its batch. That need not be a whole number of sequences."""
    resizer = _Resizer(marker, factor)
    donated = {resizer.value(value) for value in program.donated}
    return dataclasses.replace(program, graph=resizer.graph(program.graph), donated=donated)


class _Resizer:
    def __init__(self, marker: int, factor: Fraction) -> None:
        self._marker, self._factor = marker, factor
        self.value = functools.cache(self._value)

    def _scaled(self, number: int) -> int:
        return -(-number * self._factor.numerator // self._factor.denominator)

    def _if_marked(self, number: int) -> int:
        return number if number % self._marker else self._scaled(number)

    def _grows(self, value: Value) -> bool:
        return value.size % self._marker == 0

    def graph(self, graph: Graph) -> Graph:
        return Graph(
            list(map(self.value, graph.inputs)),
            list(map(self._node, graph.nodes)),
            list(map(self.value, graph.outputs)),
        )

    def _value(self, old: Value) -> Value:
        new = Value(old.type, old.size, old.bytes, old.name)
        new.on_host, new.role = old.on_host, old.role
        if self._grows(old):
            new.type = old.type._replace(shape=tuple(map(self._if_marked, old.type.shape)))
            new.size, new.bytes = self._scaled(old.size), self._scaled(old.bytes)
        return new

    def _node(self, old: Op | Block) -> Op | Block:
        inputs, outputs = list(map(self.value, old.inputs)), list(map(self.value, old.outputs))
        if isinstance(old, Block):
            bodies = list(map(self.graph, old.bodies))
            return dataclasses.replace(old, inputs=inputs, outputs=outputs, bodies=bodies)
        work = self._work(old) if any(map(self._grows, old.inputs + old.outputs)) else old.work
        return Op(
            old.name, work, inputs, outputs, old.layer, old.phase, old.line, old.region, old.shards
        )

    def _work(self, op: Op) -> Work:
        old = op.work
        work = dataclasses.replace(
            old,
            matmul_flops=self._scaled(old.matmul_flops),
            other_flops=self._scaled(old.other_flops),
            traffic=old.traffic and self._cost(old.traffic),
            written=self._if_marked(old.written),
            updated=self._if_marked(old.updated),
            reads=old.reads and tuple(map(self._if_marked, old.reads)),
            dims=old.dims and tuple(map(self._if_marked, old.dims)),  # type: ignore[arg-type]
            method=old.method
            and old.method._replace(elements=self._if_marked(old.method.elements)),
            transfer=old.transfer
            and dataclasses.replace(old.transfer, payload=self._if_marked(old.transfer.payload)),
        )
        return self._regrouped(op, work) if old.kernel_class == "grouped_matmul" else work

    def _cost(self, cost: Cost) -> Cost:
        return Cost(**{name: self._if_marked(getattr(cost, name)) for name in COUNTS})

    def _regrouped(self, op: Op, work: Work) -> Work:
        """A grouped matmul is not linear in its rows: it reads only the experts that they chose."""
        assert work.dims is not None
        (m, n, k), (lhs, rhs, sizes) = work.dims, op.inputs
        if self._grows(rhs):  # the gradient of the weights, which sums over each expert's rows
            rows = work.matmul_flops // (2 * m * n)
            return dataclasses.replace(work, dims=(m, n, -(-rows // sizes.size)))
        rows = max(1, -(-work.matmul_flops // (2 * n * k)))
        whole = dataclasses.replace(work, matmul_flops=2 * rows * n * k, dims=(rows, n, k))
        work, used = grouped(whole, sizes.size)
        reads = self._scaled(lhs.size), rhs.size * used // sizes.size, sizes.size
        return dataclasses.replace(work, reads=reads)
