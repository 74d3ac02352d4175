"""Fuse compiled ops into kernels, and give their buffers the lifetimes that follow.

First each pointwise result is inlined into its users, unless it has to be stored. Then neighbours
that loop over the same elements join into one kernel, which runs when its last op would have.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from op_cost_tracer._graph.nodes import Op, Value
from op_cost_tracer.torch._tape import Allocation, Loop, Tape, TracedOp
from op_cost_tracer.torch.inductor.nodes import Node, Version, nodes_of
from op_cost_tracer.torch.inductor.saving import saved_results
from op_cost_tracer.torch.rules.methods import compiled_method

_MOST_READS = 4  # Inductor's realize_reads_threshold, for a result that has several users


@dataclass(slots=True, eq=False)
class FusedKernel:
    nodes: list[Node]
    loop: Loop | None
    open: bool  # no other kernel needs its results yet, so it can still wait for more ops
    reads: dict[Value, int] = field(default_factory=dict)
    writes: list[Value] = field(default_factory=list)

    @property
    def position(self) -> int:
        return self.nodes[-1].position

    def ops(self) -> list[Op]:
        """Its ops as a fused region, in which the last one does all the reading and writing."""
        last = self.nodes[-1].op
        if self.loop is None:
            return [_library_call(last) if last.graph else last]
        idle = dataclasses.replace(last, work=dataclasses.replace(last.work, other_flops=0))
        *others, main = [op for node in self.nodes for op in node.charged] or [idle]
        return [
            *(self._member(op, {}, []) for op in others),
            self._member(main, self.reads, self.writes),
        ]

    def _member(self, op: TracedOp, reads: dict[Value, int], writes: list[Value]) -> Op:
        work = dataclasses.replace(op.work, reads=tuple(reads.values()), traffic=None)
        region, phase = op.region._replace(fused=self), self.nodes[-1].op.phase
        return Op(op.name, work, list(reads), writes, op.layer, phase, op.line, region, op.shards)


def _library_call(op: TracedOp) -> Op:
    work = dataclasses.replace(op.work, method=compiled_method(op.work.method))
    return dataclasses.replace(op, work=work)


def fuse_compiled(tape: Tape) -> list[FusedKernel]:
    """The kernels of a whole tape. This changes the lifetimes of its allocations to suit them."""
    nodes = nodes_of(tape)
    kernel_of = _join(_inline(nodes, saved_results(nodes)))
    kernels = sorted(dict.fromkeys(kernel_of.values()), key=lambda kernel: kernel.position)
    _find_traffic(kernel_of)
    _set_lifetimes(tape.allocations, nodes, kernels)
    return kernels


def _inline(nodes: list[Node], saved: set[Version]) -> list[Node]:
    """The nodes that are not inlined. Each now reads what those inlined into it did."""
    inlined: dict[Version, Node] = {}
    kept = []
    for node in nodes:
        reads: dict[Version, int] = defaultdict(int)
        for version, count in node.reads.items():
            if (inner := inlined.get(version)) is None:
                reads[version] += count
                continue
            node.charged, inner.charged = inner.charged + node.charged, []
            for operand, own in inner.reads.items():
                reads[operand] += -(-own * count // version.value.size)
        node.reads = {version: min(count, version.value.size) for version, count in reads.items()}
        if node.can_be_inlined and node.results[0] not in saved and not _is_too_dear(node):
            inlined[node.results[0]] = node
        else:
            kept.append(node)
    return kept


def _is_too_dear(node: Node) -> bool:
    users = {user.op for user in node.results[0].users if user.unit == node.unit}
    return len(node.reads) > _MOST_READS and len(users) > 1


def _join(nodes: list[Node]) -> dict[Node, FusedKernel]:
    """Join each node to the kernels that make its operands, and to those that read the same."""
    kernel_of: dict[Node, FusedKernel] = {}
    last_reader: dict[Version, Node] = {}
    for node in nodes:
        kernel = kernel_of[node] = FusedKernel([node], node.loop, open=node.loop is not None)
        makers = [version.maker for version in node.reads if version.maker]
        size = node.loop.size if node.loop else -1
        alike = [
            last_reader[v] for v, count in node.reads.items() if count == size and v in last_reader
        ]
        for neighbour in (*makers, *alike):
            other = kernel_of[neighbour]
            if other is kernel or not (other.open and kernel.open and neighbour.unit == node.unit):
                continue
            assert other.loop and kernel.loop
            needs = any(kernel_of[maker] is other for maker in makers)
            if loop := _shared_loop(other.loop, kernel.loop, needs):
                kernel.nodes, kernel.loop = other.nodes + kernel.nodes, loop
                kernel_of.update(dict.fromkeys(other.nodes, kernel))
        for maker in makers:
            if kernel_of[maker] is not kernel:
                kernel_of[maker].open = False
        last_reader.update(dict.fromkeys(node.reads, node))
    return kernel_of


def _shared_loop(first: Loop, second: Loop, needs: bool) -> Loop | None:
    """The loop of one kernel for both, if there is one. `needs` says that the second reads the first."""
    if not first.rows:
        return second if first.size == second.size else None
    if second == Loop(first.rows):  # a step on each row's result
        return first
    if second not in (first, Loop(first.size)):
        return None
    # Only a kernel that holds a whole row can go over it again with that row's result.
    return first if not needs or (first.inner and first.rows > 1) else None


def _find_traffic(kernel_of: dict[Node, FusedKernel]) -> None:
    crossing = set()
    for node, kernel in kernel_of.items():
        for version, count in node.reads.items():
            if version.maker is None or kernel_of[version.maker] is not kernel:
                crossing.add(version)
                if (value := version.value).bytes:
                    kernel.reads[value] = min(value.size, kernel.reads.get(value, 0) + count)
    for node, kernel in kernel_of.items():
        for version in node.results:
            stored = version in crossing or version.held or not version.users
            if stored and version.value.bytes and version.value not in kernel.writes:
                kernel.writes.append(version.value)


def _set_lifetimes(
    allocations: list[Allocation], nodes: list[Node], kernels: list[FusedKernel]
) -> None:
    """A buffer that only compiled code sees lives from its first kernel to its last."""
    touching: dict[Value, list[FusedKernel]] = defaultdict(list)
    for kernel in kernels:
        for value in (*kernel.reads, *kernel.writes):
            touching[value].append(kernel)
    seen_outside = {v.value for node in nodes if node.unit.graph is None for v in node.reads}
    seen_outside |= {v.value for node in nodes for v in node.results if v.held or not v.users}
    own: dict[Value, Allocation] = {}
    for allocation in allocations:
        users, producer = touching.get(allocation.value), allocation.producer
        if isinstance(producer, TracedOp) and producer.graph:
            if allocation.value not in seen_outside:
                own[allocation.value] = allocation
                allocation.last, allocation.freed_in_backward = -1, False
            if users:
                allocation.first = users[0].position
        if users and users[-1].position > allocation.last:
            allocation.last = users[-1].position
            allocation.freed_in_backward = users[-1].nodes[-1].unit.phase == "backward"
    for previous, kernel in itertools.pairwise(kernels):
        # What a fused region has just written would seem never to leave it, if it ended there.
        fresh = previous.writes if previous.loop or previous.nodes[0].op.region.fused else []
        if kernel.loop is not None:
            spare = [own[value] for value in kernel.reads if value in own and value not in fresh]
            _write_in_place(kernel, spare, touching)


def _write_in_place(
    kernel: FusedKernel, operands: list[Allocation], touching: dict[Value, list[FusedKernel]]
) -> None:
    """A kernel writes a new result over an operand of its size that nothing else needs."""
    sizes = [value.bytes for value in kernel.writes if touching[value][0] is kernel]
    for operand in operands:
        if touching[operand.value][-1] is kernel and operand.bytes in sizes:
            sizes.remove(operand.bytes)
            operand.last = kernel.position - 1
