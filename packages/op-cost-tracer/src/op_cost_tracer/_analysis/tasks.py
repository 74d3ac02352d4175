"""Which kernels and collectives must wait for which, from the buffers that they share."""

from __future__ import annotations

from collections.abc import Iterable

from op_cost_tracer._analysis.fusion import FusedGraph, Kernel
from op_cost_tracer._analysis.rows import Task
from op_cost_tracer._graph.nodes import Block, Value


class TaskList:
    """Collects the tasks of one graph, in program order."""

    def __init__(self, fused: FusedGraph, *, in_order: bool) -> None:
        """With `in_order`, as in eager execution, no task starts before the kernel ahead of it."""
        self._fused, self._in_order = fused, in_order
        self._tasks: list[Task] = []
        self._inputs = {value for value in fused.graph.inputs if not value.role}
        self._writers: dict[Value, tuple[int, ...]] = {}
        self._reads: list[Iterable[Value]] = []
        self._last_kernel: tuple[int, ...] = ()

    def add(self, kernel: Kernel, tasks: Iterable[Task]) -> None:
        """Add the tasks that a kernel became. They run one after another."""
        reads: Iterable[Value] = kernel.reads
        writes: Iterable[Value] = kernel.writes
        if self._in_order:
            reads = [value for node in kernel.nodes for value in node.inputs]
            writes = [value for node in kernel.nodes for value in node.outputs]
        writers = self._writers
        waited_for = {task for value in reads for task in writers.get(value, ())}
        needs = tuple(sorted(waited_for.union(self._last_kernel)))
        reads_input = not self._inputs.isdisjoint(reads)
        for task in tasks:
            self._tasks.append(Task(task.kind, task.number, needs, (), task.body, reads_input))
            self._reads.append(reads)
            needs = (len(self._tasks) - 1,)
            if self._in_order and task.kind == "kernel":
                self._last_kernel = needs
        writers.update(dict.fromkeys(writes, needs))

    def finish(self, block: Block | None) -> tuple[Task, ...]:
        """The tasks. In the body of a loop, each also waits for the carries that it reads."""
        if block is None or not block.carries:
            return tuple(self._tasks)
        graph = self._fused.graph
        carried = graph.inputs[block.consts : block.consts + block.carries]
        results = dict(zip(carried, map(self._fused.buffer, graph.outputs), strict=False))

        def writers(carry: Value) -> tuple[int, ...]:
            # One carry may just be handed on to another, as in a double buffer.
            for _ in carried:
                carry = results.get(carry, carry)
            return self._writers.get(carry, ())

        sources = {carry: writers(carry) for carry in carried}
        return tuple(
            task._replace(
                needs_previous=tuple(sorted({t for value in reads for t in sources.get(value, ())}))
            )
            for task, reads in zip(self._tasks, self._reads, strict=True)
        )
