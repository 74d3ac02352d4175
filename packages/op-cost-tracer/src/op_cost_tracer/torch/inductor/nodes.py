"""The tape as a graph in which each value is written once, as Inductor gets it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from op_cost_tracer._graph.nodes import Value
from op_cost_tracer.torch._tape import CompiledGraph, Loop, Tape, TracedOp

_RANDOM = ("aten.bernoulli", "aten.rand", "aten.normal", "aten.uniform")


class Unit(NamedTuple):
    """Ops that may share a kernel."""

    graph: CompiledGraph | None
    phase: str  # a recomputation is a part of the backward pass
    repeat: int

    def is_backward_of(self, other: Unit) -> bool:
        return other.phase == "forward" and self == other._replace(phase="backward")


@dataclass(slots=True, eq=False)
class Version:
    """What a buffer holds between one write and the next."""

    value: Value
    maker: Node | None = None
    users: list[Node] = field(default_factory=list)
    held: bool = False  # the program keeps it after the compiled code returns


@dataclass(slots=True, eq=False)
class Node:
    op: TracedOp
    position: int
    unit: Unit
    loop: Loop | None  # None for a call of a kernel that cannot be fused
    reads: dict[Version, int]  # elements
    charged: list[TracedOp]  # the ops whose FLOPs it does
    results: list[Version] = field(default_factory=list)

    @property
    def can_be_inlined(self) -> bool:
        """Whether each user can compute the result for itself, so that it is never stored."""
        if self.loop is None or self.loop.rows or len(self.results) != 1:
            return False
        (result,) = self.results
        if result.held or not result.users or self.op.name.startswith(_RANDOM):
            return False
        return all(
            user.loop and (user.unit == self.unit or user.unit.is_backward_of(self.unit))
            for user in result.users
        )


def nodes_of(tape: Tape) -> list[Node]:
    nodes: list[Node] = []
    current: dict[Value, Version] = {}

    def add(node: Node, outputs: list[Value]) -> Node:
        for version in node.reads:
            version.users.append(node)
        node.results = [Version(value, node) for value in outputs]
        current.update(zip(outputs, node.results, strict=True))
        nodes.append(node)
        return node

    for position, op in enumerate(tape.ops):
        unit = Unit(op.graph, "backward" if op.phase == "recompute" else op.phase, op.region.repeat)
        loop, outputs = _loop(op), [value for value in dict.fromkeys(op.outputs) if value.size]
        reads: dict[Version, int] = {}
        for value, count in _reads(op, overwrites=loop is not None):
            version = current.get(value) or current.setdefault(value, Version(value))
            reads[version] = reads.get(version, 0) + count
        whole = [value for value in outputs if loop and loop.rows and value.size == loop.size]
        if loop is None or not whole:
            add(Node(op, position, unit, loop, reads, [op]), outputs)
            continue
        # A norm or a softmax finds the statistics of each row, and is then pointwise.
        small = [value for value in outputs if value not in whole]
        small = small or [Value(whole[0].type, loop.rows, 0)]
        first = add(Node(op, position, unit, loop, reads, [op]), small)
        statistics = {version: version.value.size for version in first.results}
        add(Node(op, position, unit, Loop(loop.size), reads | statistics, []), whole)

    ends = {node.unit[:2]: node.position for node in nodes}
    for allocation in tape.allocations:
        final = current.get(allocation.value)
        if final and final.maker and not allocation.freed_in_backward:
            final.held = allocation.last > ends[final.maker.unit[:2]] or not allocation.producer
    return nodes


def _loop(op: TracedOp) -> Loop | None:
    if op.loop is None or op.graph is None or op.region.fused:
        return None
    changed = sum(value.size for value in set(op.outputs).intersection(op.inputs))
    return op.loop if changed <= op.loop.size else None  # or else it writes a part of a buffer


def _reads(op: TracedOp, *, overwrites: bool) -> list[tuple[Value, int]]:
    """An op lists what it changes among its inputs, with a count of 0."""
    assert op.work.reads is not None and op.work.traffic is not None
    pairs = list(zip(op.inputs, op.work.reads, strict=True))
    if not overwrites:
        return pairs
    if op.work.traffic.bytes_updated:
        return [(value, count or value.size) for value, count in pairs]
    return [(value, count) for value, count in pairs if count]
