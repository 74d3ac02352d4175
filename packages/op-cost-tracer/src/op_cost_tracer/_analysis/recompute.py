"""Whether XLA stores an elementwise result that several kernels need, or lets each compute it.

It does whichever moves fewer bytes. To store costs one read of the operands, one write, and a read
by each kernel. To recompute costs each kernel a read of the operands that it does not read anyway.
So an activation is recomputed from the matmul before it, but the sum of many arrays is stored.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from op_cost_tracer._graph.nodes import Block, Graph, Op, Value
from op_cost_tracer._graph.work import Kind

_FLOPS_PER_BYTE = 10  # what a GPU's vector units do while it moves one byte
_VIEW, _SLICE = Kind.VIEW, Kind.SLICE
_FUSIBLE = (Kind.CHEAP, _VIEW, Kind.COSTLY, _SLICE)


class Recomputation:
    def __init__(self, graph: Graph) -> None:
        self._makers: dict[Value, Op] = {}  # of the values that could be fused into their readers
        self._readers: dict[Value, list[Op | Block]] = defaultdict(list)
        products, slices = [], []
        for node in graph.nodes:
            for value in node.inputs:
                self._readers[value].append(node)
            if isinstance(node, Op) and node.work.kind in _FUSIBLE and node.outputs:
                self._makers[node.outputs[0]] = node
                if node.work.kind is _SLICE:
                    slices.append(node)
            elif node.name == "dot_general":
                products += node.outputs
        self._products = {value for value in products if len(self._readers[value]) == 1}
        self._sliced = {self._viewed(op.inputs[0]) for op in slices}
        # The ops whose results are stored, whatever needs them.
        self.stored = {op for value, op in self._makers.items() if value.stored}
        self.stored.update(filter(self._is_saved_part, slices))

    def _viewed(self, value: Value) -> Value:
        while (maker := self._makers.get(value)) and maker.work.kind is _VIEW:
            value = maker.inputs[0]
        return value

    def _is_saved_part(self, op: Op) -> bool:
        """Whether a small slice is all that the backward pass needs of an array."""
        whole, part = op.inputs[0], op.outputs[0]
        small = 4 * part.size <= whole.size and len(self._readers[whole]) == 1
        saved = any(reader.phase == "backward" for reader in self._real_readers(part))
        return op.name == "slice" and op.phase == "forward" and small and saved

    def pays(self, op: Op, users: Mapping[Value, Mapping[Any, int]]) -> bool:
        """Whether to recompute an op. `users` has the kernels that need each value so far."""
        result = op.outputs[0]
        kernels = users[result]
        passes = max(len(kernels), self._passes(result) if result in self._sliced else 1)
        if passes <= 1:
            return True
        operands, flops = self._operands(op)
        if op.name in ("add", "add_any") and not self._products.isdisjoint(operands):
            return False  # a matmul adds its result to an array as it writes it
        once, shared = flops / _FLOPS_PER_BYTE, 0.0
        for value in operands:
            size = value.bytes * min(1, result.size / max(value.size, 1))
            once += size
            if size and value in users:
                shared += size * len(kernels.keys() & users[value].keys())
        return passes * once - shared < once + (1 + passes) * result.bytes

    def _real_readers(self, value: Value) -> Iterator[Op | Block]:
        """The nodes that read a value or a view of it."""
        for reader in self._readers[value]:
            if isinstance(reader, Op) and reader.work.kind is _VIEW:
                yield from self._real_readers(reader.outputs[0])
            else:
                yield reader

    def _passes(self, value: Value) -> float:
        """How often a value's elements are read: a stencil reads them through several slices."""
        parts, whole = 0.0, 0
        for reader in self._real_readers(value):
            sliced = isinstance(reader, Op) and reader.work.kind is _SLICE
            if sliced and value.size > 1:  # a scalar is only the slice's position
                parts += self._passes(reader.outputs[0]) * reader.outputs[0].size / value.size
            else:
                whole = 1
        return parts + whole

    def _operands(self, op: Op) -> tuple[set[Value], int]:
        """What an op reads, and its FLOPs, once the ops that serve it alone are fused into it."""
        operands, flops, ops = set(), 0, [op]
        for inner in ops:  # the list grows during the loop
            flops += inner.work.other_flops
            for value in dict.fromkeys(inner.inputs):
                maker = None if value.stored else self._makers.get(value)
                alone = maker and len(self._readers[value]) == inner.inputs.count(value)
                if maker and (alone or maker.name == "broadcast_in_dim"):
                    ops.append(maker)
                else:
                    operands.add(value)
        return operands, flops
