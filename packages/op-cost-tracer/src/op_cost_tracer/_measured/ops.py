"""The ops of a trace's steps, each with its measured time and the work that its shapes imply."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from op_cost_tracer._analysis.rows import KernelRow
from op_cost_tracer._measured.events import (
    COMMUNICATION,
    LOOP,
    KernelRun,
    Operands,
    OpRun,
    is_transfer,
)
from op_cost_tracer._measured.timeline import Timeline

Replay = Callable[[Operands], Sequence[KernelRow] | None]  # costs an op of torch's
LAYOUT_COPY, UNALIGNED = "layout copy", "unaligned matmul"
_REARRANGES = re.compile(r"nchwToNhwc|nhwcToNchw|^batched_transpose|^transpose_N")
_COPIES = re.compile(r"aten::(copy_|clone|contiguous|_to_copy)$")


@dataclass(slots=True)
class MeasuredOp:
    kernel: KernelRun  # its first
    step: int
    work: Sequence[KernelRow]  # empty if that is not known
    seconds: float = 0.0
    rearranging: float = 0.0  # the part of those in a library's own layout kernels

    @property
    def sends(self) -> bool:
        return self.kernel.kind == COMMUNICATION or is_transfer(self.kernel)

    def cause(self, *, on_cpu: bool) -> str | None:
        methods = {row.method.name for row in self.work if row.method}
        call = self.kernel.call
        if "unaligned" in methods and not on_cpu:  # whose libraries repack their operands anyway
            return UNALIGNED
        if "transposing" in methods and call and (self.kernel.run or _COPIES.match(call.op)):
            return LAYOUT_COPY
        return None


def measured_ops(timeline: Timeline, replay: Replay | None) -> list[MeasuredOp]:
    rearranges = functools.cache(_REARRANGES.search)
    cached = functools.cache(replay) if replay else lambda _: None

    def work_of(call: OpRun | None) -> Sequence[KernelRow]:
        work = call and call.work
        if isinstance(work, Operands):
            return cached(work) or ()
        return [work] if isinstance(work, KernelRow) else ()

    ops: dict[object, MeasuredOp] = {}
    for number, step in enumerate(timeline._steady):
        for kernel in step.kernels:
            if kernel.kind == LOOP:
                continue
            key = kernel.call or id(kernel)
            if key not in ops:
                known = kernel.kind != COMMUNICATION and not is_transfer(kernel)
                ops[key] = MeasuredOp(kernel, number, work_of(kernel.call) if known else ())
            ops[key].seconds += kernel.seconds
            if rearranges(kernel.name):
                ops[key].rearranging += kernel.seconds
    return list(ops.values())
