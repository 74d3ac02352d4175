"""`compare`, which takes the traces of either framework."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path

from op_cost_tracer._analysis.rows import KernelRow
from op_cost_tracer._formats.comparison_file import fields_of
from op_cost_tracer._measured.comparing import Joined, figures, from_trace
from op_cost_tracer._measured.events import NotATrace, Operands
from op_cost_tracer._measured.read import read_trace
from op_cost_tracer._measured.timeline import Timeline
from op_cost_tracer._public.comparison import Comparison, compared
from op_cost_tracer._public.hardware import HardwareLike, resolve
from op_cost_tracer._public.report import Report
from op_cost_tracer._util.files import PathLike


def compare(
    trace: Timeline | PathLike,
    report: Report | Timeline | PathLike | None = None,
    hardware: HardwareLike | None = None,
) -> Comparison:
    """Find why a profiled step is slower than it should be.

    Args:
        trace: a `Timeline`, or a path as for `read_trace`.
        report: the step's `Report`, whose layers the time is then joined to; or another trace, whose
            times take the place of the prediction; or the path of either. Without it, each op's
            shapes give its expected time.
        hardware: what it ran on. The default is the trace's chip, or else the report's hardware.
            For a trace of a CPU it is this machine, which takes some seconds to measure.

    Returns:
        The comparison.

    Raises:
        OSError: a file cannot be read.
        TypeError: `trace` or `report` is none of the above.
        ValueError: a file is damaged or of another kind, or a report has no hardware to run on.
    """
    if not isinstance(trace, Timeline | str | os.PathLike):
        raise TypeError(f"compare: trace must be a Timeline or a path, got {trace!r:.60}.")
    if not isinstance(report, Report | Timeline | str | os.PathLike | None):
        raise TypeError(f"compare: report must be a Report, a trace or a path, got {report!r:.60}.")
    hardware = None if hardware is None else resolve(hardware)
    timeline = trace if isinstance(trace, Timeline) else read_trace(trace)
    other = _load(report) if isinstance(report, str | os.PathLike) else report
    name = "trace" if isinstance(trace, Timeline) else Path(trace).name
    if isinstance(other, Timeline):
        if hardware is not None:
            raise ValueError("compare: hardware has no effect on two traces. Leave it out.")
        return Comparison(**fields_of(figures(name, Joined(timeline), from_trace(other))))
    return compared(other.name if other else name, timeline, other, hardware, _replay)


def _load(path: PathLike) -> Report | Timeline:
    try:
        return read_trace(path)
    except NotATrace:
        return Report.load(path)


def _replay(operands: Operands) -> Sequence[KernelRow] | None:
    """torch is imported only for a trace that has its shapes."""
    if importlib.util.find_spec("torch") is None:
        return None
    from op_cost_tracer.torch._profiled import replayed

    return replayed(operands)
