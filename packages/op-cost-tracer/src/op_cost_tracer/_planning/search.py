"""The search for the best plans on a given number of devices."""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice, takewhile

from op_cost_tracer._hardware.profile import Hardware
from op_cost_tracer._jax.trace import trace
from op_cost_tracer._models.mesh import AXES, Role, axes_with, batch_ways, meshes, ways, without
from op_cost_tracer._planning.plans import Build, Candidate, Plan
from op_cost_tracer._report import Report
from op_cost_tracer._timing.reserve import usable_bytes
from op_cost_tracer._util.numbers import divisors

_SHARING_A_SAMPLE = Role.FEATURES | Role.SEQUENCE | Role.LAYERS


@dataclass
class PlanSearch:
    """A pruned search. Each plan costs a trace, so only those that could be best are tried."""

    build: Build
    hardware: Hardware
    batch: int | None
    axes: Sequence[str]
    remats: Sequence[str]
    max_batch: int
    accumulate: bool
    _seen: dict[str, Candidate | None] = dataclasses.field(default_factory=dict)

    def cost(self, mesh: Mapping[str, int], remat: str, size: int) -> Candidate | None:
        """Trace a plan in which each data-parallel group takes `size` samples at a time."""
        taken = size * batch_ways(mesh)
        plan = Plan(
            mesh={axis: mesh.get(axis, 1) for axis in AXES if axis in self.axes},
            remat=remat,
            batch=self.batch or taken,
            accumulate=(self.batch or taken) // taken,
        )
        if repr(plan) not in self._seen:
            self._seen[repr(plan)] = self._trace(plan)
        return self._seen[repr(plan)]

    def _trace(self, plan: Plan) -> Candidate | None:
        built = self.build(plan)
        if built is None:
            return None
        if isinstance(built, tuple) and len(built) == 2 and callable(built[0]):
            built = trace(built[0])(*built[1])
        if not isinstance(built, Report):
            raise TypeError(
                f"fit: build returned a {type(built).__name__} for {plan}. "
                "Return a Report, (fn, args) or None."
            )
        report = built.on(self.hardware)
        assert report.estimate is not None
        return Candidate(plan=plan, report=report, estimate=report.estimate)

    def sizes(self, mesh: Mapping[str, int]) -> list[int]:
        """The micro-batch sizes to consider on a mesh, in increasing order."""
        if self.batch is None:
            most = self.max_batch * ways(mesh, _SHARING_A_SAMPLE)
            return [2**power for power in range(most.bit_length())]
        share, left = divmod(self.batch, batch_ways(mesh))
        return [] if left else divisors(share) if self.accumulate else [share]

    def mesh_groups(self, devices: int) -> Iterator[list[dict[str, int]]]:
        """Groups of meshes that differ only in `dp` and `fsdp`, each in order of decreasing `fsdp`."""
        usable = (
            mesh for mesh in meshes(devices, self.axes) if self.sizes(mesh) and self.allows(mesh)
        )
        for _, group_meshes in groupby(
            usable, lambda mesh: without(mesh, Role.REPLICAS | Role.WEIGHTS)
        ):
            yield list(group_meshes)

    @property
    def _has_deep_axes(self) -> bool:
        """With a pipeline or a ring, one slow mesh says little of the others with its `tp`."""
        return bool(axes_with(dict.fromkeys(self.axes, 1), Role.LAYERS | Role.SEQUENCE))

    def can_use(self, devices: int) -> bool:
        return self.batch is None or any(self.mesh_groups(devices))

    def notes(self, plans: list[Candidate]) -> list[str]:
        left_out = [axis for axis in AXES if axis not in self.axes]
        notes = [
            "Not searched: "
            + "".join(f"the {axis} axis; " for axis in left_out)
            + "a larger tp once one is 8% slower than the best; and all but three ways to split "
            "dp from fsdp."
        ]
        if (
            self.batch is None
            and plans
            and _micro_batch(plans[0].plan) >= self.sizes(plans[0].plan.mesh)[-1]
        ):
            notes.append(
                f"The first plan has the largest batch that was tried, {self.max_batch:,} for each "
                "device. A larger one may fit too."
            )
        return notes

    def allows(self, mesh: Mapping[str, int]) -> bool:
        return True

    def smallest(self, mesh: Mapping[str, int]) -> Candidate | None:
        """The plan on this mesh that needs the least memory."""
        return self.cost(mesh, self.remats[-1], self.sizes(mesh)[0])

    def smallest_plans(self, devices: int) -> Iterator[Candidate]:
        """For each group of meshes, the plan that needs the least memory."""
        return filter(
            None, (self.smallest(group_meshes[0]) for group_meshes in self.mesh_groups(devices))
        )

    def plans(self, devices: int) -> Iterator[Candidate]:
        """The plans that fit. `tp` is raised until it costs 8% of the throughput."""
        node = self.hardware.links.node_size if self.hardware.links else devices
        best, best_ep = 0.0, 1
        for _, group in groupby(
            self.mesh_groups(devices), lambda group_meshes: ways(group_meshes[0], Role.FEATURES)
        ):
            before, fastest = best, 0.0
            # Start from the `ep` that was best so far. If this `tp` is slower with it, skip the rest.
            for group_meshes in sorted(
                group, key=lambda f: abs(math.log(ways(f[0], Role.EXPERTS) / best_ep))
            ):
                smallest = self.smallest(group_meshes[0])
                if smallest is None or not smallest.estimate.fits:
                    continue
                found = list(self._plans_of(self._worth_trying(group_meshes, smallest, node)))
                yield from found
                fastest = max(fastest, *(candidate.throughput for candidate in found))
                if fastest > best:
                    best, best_ep = fastest, ways(group_meshes[0], Role.EXPERTS)
                if fastest < before and not self._has_deep_axes:
                    break
            if 0 < fastest < 0.92 * best:  # a larger `tp` would only be slower still
                return

    def _plans_of(self, group_meshes: list[dict[str, int]]) -> Iterator[Candidate]:
        """The best plan for each policy on the first mesh, and one plan for each other mesh.

        A policy that keeps more activations, or a mesh that shards less, leaves less free memory.
        So neither needs to try a larger batch than the plan before it.
        """
        sizes = self.sizes(group_meshes[0])
        found = []
        for remat in reversed(self.remats):
            if (candidate := self._largest(group_meshes[0], remat, sizes)) is None:
                break
            if ways(group_meshes[0], Role.LAYERS) == 1:
                sizes = [size for size in sizes if size <= _micro_batch(candidate.plan)]
            found.append((candidate, sizes))
            yield candidate
        found.sort(key=lambda entry: -entry[0].throughput)
        for mesh in group_meshes[1:]:
            tries = (self._largest(mesh, like.plan.remat, sizes) for like, sizes in found)
            yield from islice(filter(None, tries), 1)

    def _worth_trying(
        self, group_meshes: list[dict[str, int]], smallest: Candidate, node: int
    ) -> list[dict[str, int]]:
        """Three meshes: the most sharded, one sharded within a node, and the least sharded that fits."""
        held = sum(buffer.bytes for buffer in smallest.report.at_peak if buffer.kind == "argument")
        whole = (
            held * ways(group_meshes[0], Role.WEIGHTS)
            if len(group_meshes) > 1 and self.batch is None
            else 0
        )
        fitting = [
            mesh
            for mesh in group_meshes
            if whole / ways(mesh, Role.WEIGHTS) < 0.7 * self.hardware.memory
        ]
        if not whole:  # the arguments may be mostly batch, not weights, so trace to find out
            first = bisect.bisect(
                range(len(group_meshes)),
                False,
                key=lambda i: not _fits(self.smallest(group_meshes[i])),
            )
            fitting = group_meshes[:first]
        local = [
            mesh
            for mesh in fitting
            if math.prod(mesh.values()) // ways(mesh, Role.REPLICAS) <= node
        ]
        chosen = [group_meshes[0], *local[:1], *fitting[-1:]]
        return [mesh for mesh in group_meshes if mesh in chosen]

    def _largest(self, mesh: Mapping[str, int], remat: str, sizes: list[int]) -> Candidate | None:
        """The largest of `sizes` that fits. Memory is nearly linear in it, so two traces predict it."""
        if self.accumulate and ways(mesh, Role.LAYERS) > 1:
            # In a pipeline, large micro-batches mean a long bubble, so every size may be best.
            tried = (self.cost(mesh, remat, size) for size in sizes)
            return max(
                filter(None, takewhile(_fits, tried)), key=lambda c: c.throughput, default=None
            )
        good = None
        points: list[tuple[int, int]] = []
        while sizes:
            size = sizes[0] if points or remat == self.remats[-1] else sizes[-1]
            if len(points) == 1 and good:
                size = sizes[-1]
            elif len(points) > 1:
                (a, low), (b, high) = points[-2:]
                usable = usable_bytes(self.hardware, math.prod(mesh.values()))
                limit = a + (usable - low) * (b - a) / ((high - low) or 1)
                if good and sizes[0] > limit > 0:
                    break
                size = max((size for size in sizes if size <= limit), default=sizes[0])
            candidate = self.cost(mesh, remat, size)
            if candidate is not None:
                points.append((size, candidate.report.peak_memory))
            if _fits(candidate):
                good, sizes = candidate, [other for other in sizes if other > size]
            else:
                sizes = [other for other in sizes if other < size]
        return good


def _fits(candidate: Candidate | None) -> bool:
    return candidate is not None and candidate.estimate.fits


def _micro_batch(plan: Plan) -> int:
    return plan.batch // plan.accumulate // batch_ways(plan.mesh)
