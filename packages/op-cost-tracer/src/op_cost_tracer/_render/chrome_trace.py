"""The timeline of a step as a Chrome trace, which Perfetto opens."""

from __future__ import annotations

import json
from typing import Any

from op_cost_tracer._analysis.rows import Collective, KernelRow
from op_cost_tracer._hardware.profile import Profile
from op_cost_tracer._timing.estimate import TimedStep
from op_cost_tracer._timing.schedule import COMPUTE
from op_cost_tracer._timing.timeline import PredictedTimeline

_MICRO = 1e6
_MOST_JOBS = 100_000


def to_chrome_trace(step: TimedStep, hardware: Profile) -> str:
    tracks, shown = PredictedTimeline(step, hardware, step.software).tracks(_MOST_JOBS)
    title = f"{step.name} on {hardware.name} (estimated)"
    if shown < step._step.micro_batches:
        title += f", with {shown:,} of its {step._step.micro_batches:,} micro-batches"
    entries, sent = [_name("process_name", 0, title)], 0.0
    for number, (track, events) in enumerate(tracks.items(), start=1):
        entries.append(_name("thread_name", number, track))
        for start, seconds, kind, name, row, size in events:
            # Rounding the running total keeps the sum of the events exact.
            details: dict[str, Any] = {"bytes": round(sent + size) - round(sent)}
            sent += size
            if isinstance(row, Collective):
                details["axes"] = row.axes
            elif row is not None:
                details = {"bytes": row.bytes_moved, "class": row.kernel_class}
            if isinstance(row, KernelRow) and track == COMPUTE:
                counter = {"ph": "C", "name": "memory", "pid": 1, "ts": _ticks(start)}
                entries.append(counter | {"args": {"bytes": row.live_bytes}})
            length = max(0.0, round(_ticks(start + seconds) - _ticks(start) - 0.001, 3))
            place = {"pid": 1, "tid": number, "ts": _ticks(start), "dur": length}
            entries.append({"ph": "X", "name": name, "cat": kind, **place, "args": details})
    return json.dumps({"traceEvents": entries, "displayTimeUnit": "ms"}) + "\n"


def _ticks(seconds: float) -> float:
    # Whole nanoseconds, or Perfetto's rounding would make neighbours overlap and drop them.
    return round(seconds * _MICRO, 3)


def _name(kind: str, track: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": 1, "tid": track, "ts": 0, "args": {"name": name}}
