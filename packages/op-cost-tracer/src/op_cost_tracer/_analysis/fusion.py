"""Group ops into the kernels that a compiler would launch, and find what each reads and writes.

The graph is walked backwards, so that an op's consumers are known when its turn comes. An op then
either joins the kernels that use its result, or stores that result and starts a kernel.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, field

from op_cost_tracer._analysis.recompute import Recomputation
from op_cost_tracer._graph.nodes import Block, Graph, Op, Value
from op_cost_tracer._graph.program import Lifetime
from op_cost_tracer._graph.work import HOST_COPIES, Kind

# In a built-in model, the result of a cheap op is stored if more kernels than this need it. Without
# a limit, every add of a residual stream would be recomputed by the consumers of all the later ones.
MAX_RECOMPUTING_KERNELS = 6
# From this size on, any elementwise result is recomputed rather than stored. The compilers for
# accelerators do so to save memory, most visibly in the softmax over a large vocabulary.
ALWAYS_RECOMPUTED_BYTES = 2**30

# Looking up an enum's member is slow in Python 3.11, and this module does it for every op.
_VIEW, _SLICE, _CHEAP, _COSTLY = Kind.VIEW, Kind.SLICE, Kind.CHEAP, Kind.COSTLY
_REDUCE, _KERNEL, _COLLECTIVE = Kind.REDUCE, Kind.KERNEL, Kind.COLLECTIVE


@dataclass(slots=True, eq=False)
class Kernel:
    """Ops that run as one launch. `root` is the op that the others were fused into."""

    root: Op | Block
    position: int
    fusion_barrier: bool  # if so, no producer can be fused into it
    nodes: list[Op | Block]  # the ops whose FLOPs it is charged with
    reads: dict[Value, int] = field(default_factory=dict)  # bytes, by buffer
    writes: list[Value] = field(default_factory=list)
    # Each result that is written in place, with the buffer that it overwrites.
    in_place: list[tuple[Value, Value]] = field(default_factory=list)
    bodies: list[FusedGraph] = field(default_factory=list)


@dataclass(slots=True)
class FusedGraph:
    """A graph as kernels. `views` maps each value that owns no memory to the one that it views."""

    graph: Graph
    kernels: list[Kernel]
    views: dict[Value, Value]

    def buffer(self, value: Value) -> Value:
        """The value that owns the memory of `value`."""
        while value in self.views:
            value = self.views[value]
        return value


Uses = dict[Kernel, int]  # elements of a value that each kernel needs


def fuse(graph: Graph, tuned: bool) -> FusedGraph:
    return _Fuser(graph, tuned).run()


def launch_each(graph: Graph, lifetimes: list[Lifetime]) -> FusedGraph:
    """The kernels of an eager program: one for each op, or for a run of ops in one fused region."""
    kernels: list[Kernel] = []
    running = None
    for position, op in enumerate(graph.nodes):
        assert isinstance(op, Op)
        region = op.region.fused and not op.work.transfer and (op.region.fused, op.phase)
        if region and region == running:
            kernels[-1].nodes.insert(0, op)
        else:
            kernels.append(Kernel(op, position, fusion_barrier=True, nodes=[op]))
        running = region
    fused = [kernel for kernel in kernels if kernel.root.region.fused]
    lifetime_of = {lifetime.value: lifetime for lifetime in lifetimes} if fused else {}
    for kernel in fused:
        first, last = kernel.position, kernel.position + len(kernel.nodes) - 1
        for op in kernel.nodes:
            assert isinstance(op, Op) and op.work.reads is not None
            for value, count in zip(op.inputs, op.work.reads, strict=True):
                if lifetime_of[value].first < first or lifetime_of[value].producer is None:
                    size = count * value.bytes // max(value.size, 1) + kernel.reads.get(value, 0)
                    kernel.reads[value] = min(size, value.bytes)
        outputs = dict.fromkeys(value for op in kernel.nodes for value in op.outputs)
        kernel.writes = [value for value in outputs if lifetime_of[value].last > last]
        if len(kernel.nodes) == 1:
            kernel.writes = list(outputs)
    return FusedGraph(graph, kernels, {})


class _Fuser:
    def __init__(self, graph: Graph, tuned: bool) -> None:
        self.graph, self.tuned = graph, tuned
        self.recomputation = None if tuned else Recomputation(graph)
        self.kernels: list[Kernel] = []
        self.views: dict[Value, Value] = {}
        self.uses: dict[Value, Uses] = {}
        self.regions: dict[object, Kernel] = {}
        # A pretend consumer. A value that it uses needs a buffer of its own, because the value is
        # returned or is updated in place.
        self.keep = Kernel(None, sys.maxsize, fusion_barrier=True, nodes=[])  # type: ignore[arg-type]

    def run(self) -> FusedGraph:
        for value in self.graph.outputs:
            self._need(value, self.keep, 0)
        nodes = self.graph.nodes
        for position in range(len(nodes) - 1, -1, -1):
            self._place(nodes[position], position)
        for value in list(self.uses):  # arguments and constants
            self._store(value, None)
        self.kernels.reverse()
        fused_graph = FusedGraph(self.graph, self.kernels, self.views)
        for kernel in self.kernels:
            if kernel.in_place:
                kernel.in_place = [(new, fused_graph.buffer(old)) for new, old in kernel.in_place]
        return fused_graph

    def _place(self, node: Op | Block, position: int) -> None:
        if isinstance(node, Block):
            if node.region.fused is None:
                self._block(node, position)
            else:
                self._add_to_region(node, position)
            return
        kind = node.work.kind
        if self.recomputation and node in self.recomputation.stored:
            self._need(node.outputs[0], self.keep, 0)
        if kind is _VIEW or kind is _SLICE:
            uses = self.uses.get(node.outputs[0])
            if kind is _VIEW or not uses or self.keep not in uses:
                self.views[node.outputs[0]] = node.inputs[0]
                self._propagate_uses(node, self.uses.pop(node.outputs[0], {}))
                return
        if node.region.fused is not None and self._joins_region(node):
            self._add_to_region(node, position)
        elif (kind is _CHEAP or kind is _COSTLY) and self._fusible(node):
            uses = self.uses.pop(node.outputs[0])
            next(reversed(uses)).nodes.append(node)
            self._propagate_uses(node, uses)
        else:
            fusion_barrier = kind is _KERNEL or kind is _COLLECTIVE
            kernel = self._start(node, position, fusion_barrier=fusion_barrier)
            for value in node.outputs:
                self._store(value, kernel)
            self._use_operands(node, kernel, node.outputs[0].size if node.outputs else 0)

    def _joins_region(self, op: Op) -> bool:
        """Whether an op of a fused region is a part of its kernel, and no launch of its own."""
        if op.work.kind is _COLLECTIVE or op.work.kernel_class in HOST_COPIES:
            return False
        if not op.work.in_place:
            return True
        if op.region.kernel_class != "scan":
            return False
        # A scan may write its new state into a buffer that comes from outside and is handed on.
        kernel = self.regions.get((op.region.fused, op.phase))
        own = (node for node in self.graph.nodes if node.region.fused == op.region.fused)
        made_inside = {value for node in own for value in node.outputs}
        return all(
            op.inputs[old] not in made_inside
            and (uses := self.uses.get(op.outputs[new]))
            and kernel not in uses
            for new, old in op.work.in_place
        )

    def _fusible(self, op: Op) -> bool:
        uses = self.uses.get(op.outputs[0])
        if not uses or len(op.outputs) > 1:
            return False
        for kernel in uses:
            if kernel.fusion_barrier and not (op.work.dequantises and _matmul_flops(kernel.root)):
                return False
        if self.recomputation:
            return self.recomputation.pays(op, self.uses)
        return len(uses) == 1 or _framework_recomputes(op, uses)

    def _start(self, root: Op | Block, position: int, *, fusion_barrier: bool) -> Kernel:
        kernel = Kernel(root, position, fusion_barrier, [root])
        self.kernels.append(kernel)
        return kernel

    def _block(self, block: Block, position: int) -> None:
        kernel = self._start(block, position, fusion_barrier=True)
        costliest = block.costliest()
        others = [body for body in block.bodies if body is not costliest]
        kernel.bodies = [fuse(body, self.tuned) for body in (costliest, *others)]
        for value in block.outputs:
            self._store(value, kernel)
        for value in block.inputs:
            self._need(value, kernel, 0)
        for index in range(block.carries):
            self._overwrite(kernel, block.outputs[index], block.inputs[block.consts + index])

    def _add_to_region(self, node: Op | Block, position: int) -> None:
        """Add a node to the kernel of its fused region."""
        key = (node.region.fused, node.phase)
        kernel = self.regions.get(key)
        users = [user for value in node.outputs for user in self.uses.get(value, ())]
        # A result that is needed before the rest of the region has run splits it in two.
        if kernel is None or any(user.position < kernel.position for user in users):
            kernel = self.regions[key] = self._start(node, position, fusion_barrier=True)
        else:
            kernel.nodes.append(node)
            if _matmul_flops(node) > _matmul_flops(kernel.root):
                kernel.root = node
        needed = 0
        for value in node.outputs:
            uses = self.uses.get(value, {})
            needed += uses.pop(kernel, 0)
            if uses:
                needed = value.size
                self._store(value, kernel)
            else:
                self.uses.pop(value, None)
        if node.name == "broadcast_in_dim":  # a part of it needs only that part of its input
            needed = -(-needed * node.inputs[0].size // max(node.outputs[0].size, 1))
        self._use_operands(node, kernel, needed)

    def _use_operands(self, node: Op | Block, kernel: Kernel, needed: int) -> None:
        """Let `kernel` read and overwrite what a node does to make `needed` of its elements."""
        work = node.work if isinstance(node, Op) else None
        if work and work.kind in (_SLICE, _CHEAP, _COSTLY):
            self._propagate_uses(node, {kernel: needed})
        else:
            for index, value in enumerate(node.inputs):
                self._need(value, kernel, work.reads[index] if work and work.reads else value.size)
        for new, old in work.in_place if work else ():
            self._overwrite(kernel, node.outputs[new], node.inputs[old])

    def _overwrite(self, kernel: Kernel, new: Value, old: Value) -> None:
        kernel.in_place.append((new, old))
        self._need(old, kernel, 0)
        self._need(old, self.keep, 0)

    def _propagate_uses(self, op: Op | Block, uses: Uses) -> None:
        """Record that the kernels which compute an elementwise op need as much of each input."""
        for value in op.inputs:
            size = value.size
            needs = self.uses.get(value)
            if needs is None:
                needs = self.uses[value] = {}
            for kernel, count in uses.items():
                count += needs.get(kernel, 0)
                needs[kernel] = count if count < size else size

    def _need(self, value: Value, kernel: Kernel, count: int) -> None:
        needs = self.uses.setdefault(value, {})
        needs[kernel] = min(value.size, needs.get(kernel, 0) + count)

    def _store(self, value: Value, writer: Kernel | None) -> None:
        """Put a value in memory, so that `writer` writes it and all its users read it."""
        if writer is not None:
            writer.writes.append(value)
        for kernel, count in self.uses.pop(value, {}).items():
            whole = count == value.size
            kernel.reads[value] = value.bytes if whole else -(-count * value.bytes // value.size)


def _framework_recomputes(op: Op, uses: Uses) -> bool:
    """A tuned framework saves what its autograd does, but for what costs nothing or is huge."""
    if len(uses) > MAX_RECOMPUTING_KERNELS:
        return False
    if op.outputs[0].bytes >= ALWAYS_RECOMPUTED_BYTES:
        return True
    # A reduction does not repeat arithmetic that others need too.
    reduces = any(isinstance(k.root, Op) and k.root.work.kind is _REDUCE for k in uses)
    return op.work.kind is _CHEAP and not (reduces and op.work.other_flops)


def _matmul_flops(node: Op | Block) -> int:
    return node.work.matmul_flops if isinstance(node, Op) else 0
