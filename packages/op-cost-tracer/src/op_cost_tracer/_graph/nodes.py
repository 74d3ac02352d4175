"""The op graph that front ends build and analyses read. It is the program of one device."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from op_cost_tracer._graph.op import TensorInfo
from op_cost_tracer._graph.tables import Dim, Table
from op_cost_tracer._graph.work import KernelRole, Work

TOP = "(top)"  # the layer of ops that belong to none


@dataclass(slots=True, eq=False)
class Value:
    """An array in the graph. `size` counts its elements, and `bytes` its device memory."""

    type: TensorInfo
    size: int
    bytes: int
    name: str = ""  # only arguments and constants have one
    on_host: bool = False  # if so, `bytes` is 0
    role: str = ""  # what it is for, if the front end knows: see `_analysis/roles.py`
    stored: bool = False  # if so, it meets a barrier, and no kernel may recompute it


class RegionContext(NamedTuple):
    """The combined options of all the `region`s that enclose an op."""

    fused: object = None  # identifies the fused kernel that the op belongs to, if any
    repeat: int = 1
    density: float = 1.0
    counted: bool = True  # False for work that takes time but is left out of the FLOP counts
    kernel_class: str = ""  # that of the fused kernel, if its region declares one
    role: KernelRole | None = None
    launcher: str = ""  # see `KernelRow`


@dataclass(slots=True, eq=False)
class Op:
    """One operation, with the layer, phase and source line that it is attributed to."""

    name: str
    work: Work
    inputs: list[Value]
    outputs: list[Value]
    layer: str = ""
    phase: str = "forward"
    line: str = ""
    region: RegionContext = RegionContext()  # noqa: RUF009
    shards: int = 1  # how many devices do distinct work here; the others duplicate it

    def flops_and_bytes(self) -> tuple[int, int]:
        written = sum(value.bytes for value in self.outputs)
        return self.work.matmul_flops + self.work.other_flops, written


@dataclass(slots=True, eq=False)
class Block:
    """A loop, stored once with its trip count, or a conditional with one body for each branch.

    Each body has one input for each of the block's inputs. The first `consts` of them are read
    whole on every trip, the next `carries` are replaced on every trip, and the rest are arrays
    of which each trip reads one slice. A body's outputs are the new carries, followed by the
    values that the loop stacks.
    """

    name: str
    bodies: list[Graph]
    inputs: list[Value]
    outputs: list[Value]
    count: int
    consts: int
    carries: int
    loop: bool
    layer: str = ""
    phase: str = "forward"
    line: str = ""
    region: RegionContext = RegionContext()  # noqa: RUF009
    # What values that vary by trip are indexed by.
    trip: Dim | None = None
    # If it is known to vary: how often each body runs on one entry to the block. For a
    # conditional that is 0 or 1, and for a while loop it replaces `count`.
    runs: list[Table] | None = None
    # The share of the trips that do useful work: less than 1 as a pipeline fills and drains.
    useful: float = 1.0

    def costliest(self) -> Graph:
        """The body with the most FLOPs, which is the branch that a conditional is charged with."""
        if len(self.bodies) == 1:
            return self.bodies[0]
        return max(self.bodies, key=Graph.flops_and_bytes)


@dataclass(slots=True, eq=False)
class Graph:
    """Ops and blocks, in the order in which they run."""

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Op | Block] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    _totals: tuple[int, int] | None = None

    def flops_and_bytes(self) -> tuple[int, int]:
        """Rough totals of a finished graph, cached so that nested blocks are visited once."""
        if self._totals is None:
            flops = size = 0
            for node in self.nodes:
                if isinstance(node, Op):
                    count, (own_flops, own_size) = node.region.repeat, node.flops_and_bytes()
                else:
                    count, (own_flops, own_size) = node.count, node.costliest().flops_and_bytes()
                flops, size = flops + count * own_flops, size + count * own_size
            self._totals = flops, size
        return self._totals


def executed(nodes: list[Op | Block], count: int = 1) -> Iterator[tuple[Op, int]]:
    """Every op that runs, with the product of the trip counts of the loops around it."""
    for node in nodes:
        if isinstance(node, Op):
            yield node, count
        else:
            yield from executed(node.costliest().nodes, count * node.count)


def every_node(graph: Graph) -> Iterator[Op | Block]:
    """The nodes of a graph and of all the bodies in it."""
    for node in graph.nodes:
        yield node
        for body in node.bodies if isinstance(node, Block) else ():
            yield from every_node(body)
