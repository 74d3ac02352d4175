"""What a front end hands to the analyses: a graph, and facts about the whole call."""

from __future__ import annotations

from dataclasses import dataclass, field

from op_cost_tracer._graph.nodes import Block, Graph, Op, Value


@dataclass(slots=True, eq=False)
class Lifetime:
    """When a buffer is in memory: from step `first` to step `last`, both included.

    `producer` is None for a buffer that exists before the program starts, such as an argument.
    """

    value: Value
    producer: Op | Block | None
    first: int
    last: int
    bytes: int
    returned: bool = False


@dataclass(slots=True, eq=False)
class Program:
    """A traced call."""

    name: str
    graph: Graph
    donated: set[Value] = field(default_factory=set)
    mesh: dict[str, int] = field(default_factory=dict)
    params: int = 0
    unknown_ops: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # the assumptions that are mere guesses
    # A built-in model stands for a tuned framework, which stores what its autograd saves and not
    # what XLA would. Its loops are never pipelines.
    tuned: bool = False
    # An eager front end sees each buffer allocated and freed, and gives those times here, counted
    # in ops. Nothing is then fused, and each value is a buffer that several ops may write.
    # For a compiled program this is None, and the analyses work the lifetimes out.
    lifetimes: list[Lifetime] | None = None
