"""The ops of a tape in the order in which a device runs them."""

from __future__ import annotations

import bisect
import itertools

from op_cost_tracer._graph.nodes import Op
from op_cost_tracer.torch._tape import ALIVE, Tape
from op_cost_tracer.torch.distributed.fsdp import moved_by_streams
from op_cost_tracer.torch.inductor.kernels import FusedKernel


def in_device_order(tape: Tape, kernels: list[FusedKernel] | None) -> list[Op]:
    """`kernels` is None if nothing is compiled. Lifetimes then count in the ops returned."""
    launches: list[tuple[int, list[Op]]]
    if kernels is None:
        launches = [(position, [op]) for position, op in enumerate(tape.ops)]
    else:
        launches = [(kernel.position, kernel.ops()) for kernel in kernels]
    moved = moved_by_streams(tape.ops)
    launches.sort(key=lambda launch: (moved.get(launch[0], launch[0]), launch[0] in moved))
    times = [moved.get(position, position) for position, _ in launches]
    starts = list(itertools.accumulate((len(ops) for _, ops in launches), initial=0))
    for life in tape.allocations:
        life.first = starts[bisect.bisect_left(times, life.first)]
        if life.last == ALIVE:
            life.last, life.returned = starts[-1], life.producer is not None
        else:
            life.last = starts[bisect.bisect_right(times, life.last)] - 1
    return [op for _, ops in launches for op in ops]
