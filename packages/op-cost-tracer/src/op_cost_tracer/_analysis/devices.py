"""How often each body runs, where that differs between devices or between trips of a loop.

A matmul under `cond(axis_index == 3)` runs on one device only. So each body has three counts:
its runs on the busiest device, its runs over all devices, and the runs that the step waits for.
The last follows from the collectives. Between two of them devices work independently, and then
all wait for the one that had most to do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from op_cost_tracer._graph.nodes import Block, Graph, Op
from op_cost_tracer._graph.tables import Dim, Table, combine, dims_of

_FLOPS_PER_BYTE = 100  # about the ratio on an accelerator; it only serves to compare devices


class Runs(NamedTuple):
    busiest: int
    total: int
    path: int

    def times(self, count: int) -> Runs:
        return Runs(self.busiest * count, self.total * count, self.path * count)


class _Body(NamedTuple):
    graph: Graph
    runs: Table  # on each device, and on each trip of `waits_in`
    waits_in: tuple[Dim, ...]  # the enclosing loops that hold a collective


def count_runs(graph: Graph, devices: int) -> dict[Graph, Runs]:
    """The runs of every body that is, or lies within, a block with varying runs."""
    walk = _SegmentWalk()
    walk.visit(graph, None, (), ())
    bodies = [body for segment in walk.segments for body in segment]
    if not bodies:
        return {}
    by_device = [body.runs.sum(body.waits_in) for body in bodies]
    mesh_dims = dims_of(by_device)
    shape = [dim.size for dim in mesh_dims]
    counts = [np.broadcast_to(table.along(mesh_dims), shape).ravel() for table in by_device]
    load = sum(count * _weight(body.graph) for count, body in zip(counts, bodies, strict=True))
    busiest = int(np.argmax(load))
    paths = [path for segment in walk.segments if segment for path in _waited_for(segment)]
    return {
        body.graph: Runs(round(count[busiest]), round(count.sum()) * devices // count.size, path)
        for body, count, path in zip(bodies, counts, paths, strict=True)
    }


def skips_idle_ticks(node: Op | Block) -> bool:
    """Whether a node is a conditional on both the device and the trip, as in a pipeline."""
    if isinstance(node, Op) or node.loop or not node.runs:
        return False
    return len({dim.mesh_axis is None for dim in node.runs[0].dims}) == 2


def _waited_for(segment: list[_Body]) -> list[int]:
    """Each body's runs on whichever device has most to do between the same two collectives."""
    varying = dims_of(body.runs for body in segment)
    mesh_dims = [dim for dim in varying if dim.mesh_axis is not None]
    trips = [dim for dim in varying if dim.mesh_axis is None]
    shape, width = [dim.size for dim in (*trips, *mesh_dims)], math.prod(d.size for d in mesh_dims)
    runs = [
        np.broadcast_to(body.runs.along([*trips, *mesh_dims]), shape).reshape(-1, width)
        for body in segment
    ]
    load = sum(count * _weight(body.graph) for count, body in zip(runs, segment, strict=True))
    slowest = np.argmax(load, axis=1)[:, None]
    repeats = math.prod(dim.size for dim in segment[0].waits_in if dim not in trips)
    return [round(np.take_along_axis(count, slowest, 1).sum()) * repeats for count in runs]


def _weight(graph: Graph) -> float:
    """The work of a body's own ops. That of nested bodies is weighed with their own runs."""
    sizes = [node.flops_and_bytes() for node in graph.nodes if isinstance(node, Op)]
    return 1.0 + sum(flops + _FLOPS_PER_BYTE * size for flops, size in sizes)


class _SegmentWalk:
    """Sorts the bodies with varying runs into the segments between collectives."""

    def __init__(self) -> None:
        self.segments: list[list[_Body]] = [[]]
        self._waits = functools.cache(self._holds_collective)

    def visit(
        self, graph: Graph, runs: Table | None, waits_in: tuple[Dim, ...], free: tuple[Dim, ...]
    ) -> None:
        """`runs` is None until something varies. `free` are enclosing loops with no collective."""
        for node in graph.nodes:
            if isinstance(node, Op):
                if node.work.transfer is not None and self.segments[-1]:
                    self.segments.append([])
                continue
            trip = () if node.runs or not node.loop else (node.trip or Dim(node.count),)
            for body, own in zip(*_chosen_bodies(node), strict=True):
                inner = runs if own is None else combine(np.multiply, runs or _ONCE, own)
                if not self._waits(body):
                    if inner is not None:
                        self.segments[-1].append(_Body(body, inner.sum((*free, *trip)), waits_in))
                    self.visit(body, inner, waits_in, (*free, *trip))
                    continue
                if inner is not None:
                    self.segments.append([_Body(body, inner, (*waits_in, *trip))])
                self.segments.append([])
                self.visit(body, inner, (*waits_in, *trip), ())
                self.segments.append([])

    def _holds_collective(self, graph: Graph) -> bool:
        return any(
            node.work.transfer if isinstance(node, Op) else any(map(self._waits, node.bodies))
            for node in graph.nodes
        )


_ONCE = Table((), np.ones(()))


def _chosen_bodies(block: Block) -> tuple[list[Graph], Sequence[Table | None]]:
    return (block.bodies, block.runs) if block.runs else ([block.costliest()], [None])
