"""Join the passes of a step with one stage into one routine.

With no other stage to wait for, a piece's transfers can run beside the next piece's kernels, as
they do in a trace of the whole step.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from op_cost_tracer._analysis.routines import weight_gradient_tasks
from op_cost_tracer._analysis.rows import Collective, KernelRow, Routine, Task
from op_cost_tracer._analysis.step import BACKWARD, FORWARD, UPDATE, Step


def joined(step: Step, beside: Mapping[tuple[int, int], int], *, unroll: bool) -> Step:
    """`beside` has the bytes in use outside each piece's own trace, by the piece and its pass.

    Each piece's update must be that of all its layers.
    """
    rows, chunk = _Rows(), step.chunks[0]
    tasks: list[Task] = []
    handed_on: Sequence[int] = ()  # the tasks whose results the next piece reads
    gradients: dict[int, Sequence[int]] = {}
    for kind, pieces in ((FORWARD, chunk), (BACKWARD, chunk[::-1])):
        for piece, count in pieces:
            routine, first = step.pieces[piece][kind], len(tasks)
            if not routine.tasks:
                continue
            own = rows.add(routine, count * step.micro_batches, beside.get((piece, FORWARD), 0))
            if 0 < piece < len(step.pieces) - 1 and not unroll:
                tasks.append(Task("loop", count, tuple(handed_on), body=own))
                handed_on = [first]
            else:
                tasks += [_placed(t, first, handed_on if t.reads_input else ()) for t in own]
                late = weight_gradient_tasks(routine)
                handed_on = [first + index for index in range(len(own)) if index not in late]
            gradients[piece] = range(first, len(tasks))
    if step.micro_batches > 1:
        tasks = [Task("loop", step.micro_batches, body=tuple(tasks))]
        gradients = dict.fromkeys(gradients, (0,))
    for piece, _ in chunk:
        first, own = (
            len(tasks),
            rows.add(step.pieces[piece].update, 1, beside.get((piece, UPDATE), 0)),
        )
        tasks += [_placed(t, first, () if t.needs else gradients.get(piece, ())) for t in own]
    return Step.of(Routine(tuple(rows.kernels), tuple(rows.collectives), tuple(tasks)))


def _placed(task: Task, first: int, more: Sequence[int]) -> Task:
    """A task of a list that now starts at `first`, which also waits for `more`."""
    needs = (*more, *(first + other for other in task.needs))
    return task._replace(needs=needs, needs_previous=())


class _Rows:
    def __init__(self) -> None:
        self.kernels: list[KernelRow] = []
        self.collectives: list[Collective] = []

    def add(self, routine: Routine, runs: int, beside: int) -> tuple[Task, ...]:
        """Take a routine's rows, for so many runs of it, and give its tasks their new numbers."""
        starts = {"kernel": len(self.kernels), "collective": len(self.collectives), "loop": 0}
        for row in routine.collectives:
            position = starts["kernel"] + min(row.position, len(routine.kernels))
            self.collectives.append(row.repeated(runs)._replace(position=position))
        self.kernels += [
            row.repeated(runs)._replace(live_bytes=row.live_bytes + beside)
            for row in routine.kernels
        ]

        def moved(task: Task) -> Task:
            body = tuple(map(moved, task.body))
            return task._replace(number=task.number + starts[task.kind], body=body)

        return tuple(map(moved, routine.tasks))
