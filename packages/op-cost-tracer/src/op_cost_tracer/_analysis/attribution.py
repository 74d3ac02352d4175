"""Attribute the FLOPs, bytes and collectives of a graph to layers, as the rows of a report."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from op_cost_tracer._analysis.costs import StepCosts, unknown_ops_doubt
from op_cost_tracer._analysis.devices import Runs, count_runs, skips_idle_ticks
from op_cost_tracer._analysis.fusion import FusedGraph, Kernel, fuse, launch_each
from op_cost_tracer._analysis.memory import EagerMemoryUsage, MemoryUsage, reusable_inputs
from op_cost_tracer._analysis.overlap import find_blocking
from op_cost_tracer._analysis.roles import RoleFinder, bytes_by_role
from op_cost_tracer._analysis.rows import Collective, KernelRow, OpRow, Routine, Task
from op_cost_tracer._analysis.step import Step
from op_cost_tracer._analysis.tasks import TaskList
from op_cost_tracer._analysis.xla_memory import XlaMemoryUsage
from op_cost_tracer._graph.cost import COUNTS, Cost
from op_cost_tracer._graph.nodes import TOP, Block, Op, RegionContext, executed
from op_cost_tracer._graph.program import Program
from op_cost_tracer._graph.work import Kind, Transfer, Work

# Positions in a list of counts, which is much cheaper to add to than a Cost.
MATMUL, OTHER, READ, WRITTEN, UPDATED, COMM, LAUNCHES = range(len(COUNTS))

_SLICED_NOTE = (
    "XLA's partitioner reduces some arrays whole and then slices them, and comm_bytes counts that. "
    "GPU and TPU compilers make it a reduce-scatter, at half the bytes, and the time assumes so."
)

Labels = tuple[str, str, str, str, str]  # layer, op, line, phase and dtype


def analyse(program: Program) -> StepCosts:
    """Fuse a program into kernels, follow its memory, and collect the rows of its report."""
    if program.lifetimes is None:
        model = MemoryUsage if program.tuned else XlaMemoryUsage
        reusable = reusable_inputs(program.graph, program.donated)
        usage = model(fuse(program.graph, program.tuned), reusable)
    else:
        usage = EagerMemoryUsage(launch_each(program.graph, program.lifetimes), program.lifetimes)
    rows = _RowCollector(program)
    tasks = rows.add(usage, None, _Nesting(Runs(1, rows.devices, 1), 0, 1.0))
    assumptions = [*program.assumptions, *program.doubts]
    if any(row.sliced for row in rows.collectives):
        assumptions.append(_SLICED_NOTE)
    doubts = list(program.doubts)
    if program.unknown_ops:
        doubts.append(unknown_ops_doubt(program.unknown_ops))
    arguments = program.graph.inputs or [lifetime.value for lifetime in program.lifetimes or ()]
    at_peak = usage.at_peak(RoleFinder(arguments))
    trains = any(row.phase == "backward" for row in rows.kernels)
    return StepCosts(
        name=program.name,
        params=program.params,
        mesh=dict(program.mesh),
        devices=rows.devices,
        peak_memory=usage.peak,
        at_peak=at_peak,
        memory_by_role=bytes_by_role(at_peak),
        active_params=program.params,
        trainable_params=program.params if trains else 0,
        collectives=rows.collectives,
        unknown_ops=list(program.unknown_ops),
        assumptions=assumptions,
        doubts=doubts,
        _step=Step.of(Routine(tuple(rows.kernels), tuple(rows.collectives), tasks)),
        _ops=rows.op_rows(),
        _useful_flops={key: round(flops) for key, flops in rows.useful_flops.items()},
    )


class _Nesting(NamedTuple):
    """What the enclosing blocks contribute to a graph."""

    runs: Runs
    live_bytes: int
    useful: float


class _RowCollector:
    """Walks the kernels of a step and adds up their costs.

    FLOPs are charged to the op that does them. A kernel's memory traffic is charged to its main
    op, which is its largest matmul, or else its last op.
    """

    def __init__(self, program: Program) -> None:
        self.devices = math.prod(program.mesh.values())
        self.kernels: list[KernelRow] = []
        self.collectives: list[Collective] = []
        self.useful_flops: dict[str, float] = defaultdict(int)
        self._eager = program.lifetimes is not None
        self._blocking = find_blocking(program.graph) if program.mesh else set()
        self._varying = count_runs(program.graph, self.devices)
        # The counts of one run, kept apart for each number of runs.
        self._counts: dict[tuple[str, str, str, str, str, Runs], list[int]] = defaultdict(
            lambda: [0] * len(COUNTS)
        )

    def op_rows(self) -> list[OpRow]:
        cost_of = functools.cache(lambda *counts: Cost(**dict(zip(COUNTS, counts, strict=True))))
        rows: dict[Labels, OpRow] = {}
        for key, counts in self._counts.items():
            labels, runs = key[:5], key[5]
            if not any(counts):
                continue
            cost, total = cost_of(*[count * runs.busiest for count in counts]), None
            if runs.total != runs.busiest * self.devices:
                total = cost_of(*[count * runs.total for count in counts])
            if (old := rows.get(labels)) is not None:
                if total or old.total:
                    total = (total or cost * self.devices) + (old.total or old.cost * self.devices)
                cost += old.cost
            rows[labels] = OpRow(labels[0] or TOP, *labels[1:], cost, total)
        return list(rows.values())

    def add(self, usage: MemoryUsage, block: Block | None, outer: _Nesting) -> tuple[Task, ...]:
        """Add the rows of the whole program, or of one body of `block`, and return its tasks."""
        tasks = TaskList(usage.fused, in_order=self._eager)
        for kernel in usage.fused.kernels:
            here = _Nesting(outer.runs, outer.live_bytes + usage.live[kernel], outer.useful)
            made = []
            if copied := usage.copied.get(kernel, 0):
                made += self._copy(kernel.root, copied, here)
            if isinstance(kernel.root, Block) and kernel.bodies:
                made += self._block(kernel.root, usage.inner[kernel], here)
            else:
                made += self._kernel(kernel, here)
            tasks.add(kernel, made)
        return tasks.finish(block)

    def _block(self, block: Block, bodies: list[MemoryUsage], outer: _Nesting) -> Iterator[Task]:
        for body in bodies if block.runs else bodies[:1]:  # the costliest comes first
            runs = self._varying.get(body.fused.graph) or outer.runs.times(block.count)
            if runs.total:
                useful = 1.0 if skips_idle_ticks(block) else outer.useful * block.useful
                inner = _Nesting(runs, outer.live_bytes, useful)
                tasks = self.add(body, block, inner)
                if size := _copied_to_stack(block, body.fused):
                    tasks += tuple(self._copy(block, size, inner))
                yield Task("loop", block.count, body=tasks)

    def _counts_of(self, op: Op, runs: Runs) -> list[int]:
        return self._counts[op.layer, op.name, op.line, op.phase, op.work.dtype, runs]

    def _copy(self, node: Op | Block, size: int, here: _Nesting) -> list[Task]:
        dtype = max(node.outputs, key=lambda value: value.bytes).type.dtype
        work = Work(Kind.KERNEL, dtype, traffic=Cost(bytes_read=size, bytes_written=size))
        region = RegionContext(repeat=node.region.repeat)
        copy = Op("copy", work, [], [], node.layer, node.phase, node.line, region)
        return self._kernel(Kernel(copy, 0, fusion_barrier=True, nodes=[copy]), here)

    def _kernel(self, kernel: Kernel, here: _Nesting) -> list[Task]:
        repeat = kernel.root.region.repeat
        runs = here.runs.times(repeat) if repeat > 1 else here.runs
        other = 0.0
        matmuls: list[tuple[float, Op]] = []  # with the FLOPs that each runs in one launch
        useful_by_op: list[tuple[float, Op]] = []
        main_op = None
        for op, trips in executed(kernel.nodes[::-1]):
            main_op = op
            work, region = op.work, op.region
            if not (work.matmul_flops or work.other_flops):
                continue
            count = trips * region.repeat
            share = work.density * region.density * count / repeat
            other += work.other_flops * share
            if work.matmul_flops:
                matmuls.append((work.matmul_flops * share, op))
            if region.counted:
                counts = self._counts_of(op, here.runs)
                counts[MATMUL] += count * work.matmul_flops
                counts[OTHER] += count * work.other_flops
                if work.matmul_flops and op.phase != "recompute":
                    useful = count * work.matmul_flops * work.unmasked * region.density * op.shards
                    useful_by_op.append((useful * here.useful * here.runs.total / self.devices, op))
        if matmuls:
            main_op = max((op for _, op in matmuls), key=lambda op: op.work.matmul_flops)
        if main_op is None:
            return []
        work = main_op.work
        moved = self._traffic(kernel, main_op, runs)
        if work.transfer is not None:
            return [self._collective(main_op, work.transfer, runs)]
        precision = work.precision or work.dtype
        for useful, op in useful_by_op:
            alike = op.work.precision == work.precision
            self.useful_flops[precision if alike else op.work.precision or op.work.dtype] += useful
        kernel_class = main_op.region.kernel_class or work.kernel_class
        row = KernelRow(
            name=main_op.name,
            layer=main_op.layer or TOP,
            phase=main_op.phase,
            dtype=work.dtype,
            runs=runs.busiest,
            matmul_flops=round(sum(flops for flops, _ in matmuls)),
            other_flops=round(other),
            bytes_moved=moved,
            dims=_mean_dims(matmuls) if len(matmuls) > 1 else work.dims or (),
            kernel_class=kernel_class or ("matmul" if matmuls else "elementwise"),
            live_bytes=here.live_bytes,
            precision=precision,
            path_runs=runs.path,
            role=main_op.region.role,
            launcher=main_op.region.launcher,
            # The ops of a fused region run as one kernel of its own.
            method=None if main_op.region.fused else work.method,
        )
        first = len(self.kernels)
        self.kernels += _split_by_precision(row, main_op, matmuls) if len(matmuls) > 1 else [row]
        return [Task("kernel", number) for number in range(first, len(self.kernels))]

    def _traffic(self, kernel: Kernel, main_op: Op, runs: Runs) -> int:
        work, counts = main_op.work, self._counts_of(main_op, runs)
        if work.traffic is not None and len(kernel.nodes) == 1:
            stated = work.traffic
            read, written, updated = stated.bytes_read, stated.bytes_written, stated.bytes_updated
            counts[COMM] += stated.comm_bytes
            counts[LAUNCHES] += stated.launches or 1
        else:
            read = sum(kernel.reads.values())
            written, updated = work.written, work.updated
            for value in kernel.writes:
                written += value.bytes
            for value, _ in kernel.in_place:
                written -= value.bytes
            for node in kernel.nodes if kernel.in_place else ():
                if node is not main_op and isinstance(node, Op):
                    written, updated = written + node.work.written, updated + node.work.updated
            counts[LAUNCHES] += 1
        counts[READ] += read
        counts[WRITTEN] += written
        counts[UPDATED] += updated
        return read + written + 2 * updated

    def _collective(self, op: Op, transfer: Transfer, runs: Runs) -> Task:
        self._counts_of(op, runs)[COMM] += transfer.bytes_sent
        self.collectives.append(
            Collective(
                op=transfer.op,
                axes=transfer.axes,
                layer=op.layer or TOP,
                phase=op.phase,
                runs=runs.path,
                bytes=runs.path * transfer.bytes_sent,
                group=transfer.group,
                stride=transfer.stride,
                blocking=op in self._blocking,
                sliced=transfer.sliced,
                position=len(self.kernels),
                role=op.region.role,
            )
        )
        return Task("collective", len(self.collectives) - 1)


def _copied_to_stack(block: Block, body: FusedGraph) -> int:
    """The bytes that a loop must copy to stack values which are also inputs or carries."""
    if not block.loop:
        return 0
    graph = body.graph
    taken = {*graph.inputs, *map(body.buffer, graph.outputs[: block.carries])}
    stacked = graph.outputs[block.carries :]
    return sum(value.bytes for value in stacked if body.buffer(value) in taken)


def _split_by_precision(
    row: KernelRow, main_op: Op, matmuls: list[tuple[float, Op]]
) -> list[KernelRow]:
    """A row has one peak, so the matmuls of a fused kernel that ask for another get their own."""
    others: dict[str, float] = defaultdict(float)
    for flops, op in matmuls:
        if op.work.precision != main_op.work.precision:
            others[op.work.precision or op.work.dtype] += flops
    rows = [
        row._replace(precision=key, matmul_flops=round(flops), other_flops=0, bytes_moved=0)
        for key, flops in others.items()
    ]
    rest = max(0, row.matmul_flops - sum(other.matmul_flops for other in rows))
    return [row._replace(matmul_flops=rest), *rows] if rows else [row]


def _mean_dims(matmuls: list[tuple[float, Op]]) -> tuple[int, ...]:
    """The (m, n, k) of one matmul as efficient as these together: their harmonic mean by FLOPs."""
    shaped = [(flops, op.work.dims) for flops, op in matmuls if op.work.dims and flops]
    total = sum(flops for flops, _ in shaped)
    return tuple(
        math.ceil(total / sum(flops / dims[axis] for flops, dims in shaped) - 1e-6)
        for axis in range(3 if shaped else 0)
    )
