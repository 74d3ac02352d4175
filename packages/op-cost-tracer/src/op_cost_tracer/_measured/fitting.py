"""Fit a profile to a trace, with a factor of its own for each class of kernel."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from typing import TypeVar

import numpy as np

from op_cost_tracer._hardware.profile import Profile
from op_cost_tracer._measured.comparing import Joined
from op_cost_tracer._measured.intervals import Intervals
from op_cost_tracer._measured.ops import MeasuredOp
from op_cost_tracer._timing.kernels import kernel_times
from op_cost_tracer._timing.machine import Machine
from op_cost_tracer._timing.timeline import PredictedTimeline
from op_cost_tracer._util.toml_form import Origin

P = TypeVar("P", bound=Profile)
# The fields of `Efficiency` that set the speed of each class.
_SHARES = {
    "elementwise": ("memory", "vector"),
    "matmul": ("matmul",),
    "attention": ("attention",),
    "grouped_matmul": ("grouped",),
    "scan": ("scan",),
}
_ROUNDS = 12  # the classes depend on each other, as a matmul also moves bytes
_BRIEF = 1e-3  # seconds; a longer gap is a wait for something else
_LEAST_SHARE = 0.01  # of the time; a class that has less says too little


def fitted(joined: Joined, hardware: P) -> P:
    """Scale the rates of each class of kernel, until it takes the time that was measured.

    With a report, it is the report's kernels that must take that time. The compiler fuses otherwise
    than our model of it, and the fit then absorbs the difference.
    """
    by_class: dict[str, list[MeasuredOp]] = defaultdict(list)
    for op in joined.ops:
        if op.work:
            by_class[max(op.work, key=lambda row: row.matmul_flops).kernel_class].append(op)
    measured = {name: _seconds(ops) / joined.steps for name, ops in by_class.items()}
    whole = sum(measured.values())
    classes = [name for name in _SHARES if measured.get(name, 0) > _LEAST_SHARE * whole]
    if not classes:
        raise ValueError(
            "The trace gives the shapes of no kernel, so there is nothing to fit. In torch, profile "
            "with record_shapes=True; in JAX, give the .xplane.pb file or its folder."
        )

    if joined.on_cpu:
        hardware = dataclasses.replace(hardware, launch=_time_between_ops(joined, hardware))
    # torch gets its memory op by op, so its rates must allow for paging.
    paging_bandwidth = hardware.paging_bandwidth if joined.framework == "jax" else 0.0
    if paging_bandwidth and joined.fresh_bytes():
        paging = _paging(joined, by_class, at_most=joined.fresh_bytes() / paging_bandwidth)
        measured = {name: seconds - paging[name] for name, seconds in measured.items()}
        paging_bandwidth = _paging_bandwidth(joined, hardware, sum(paging.values()))

    hardware = dataclasses.replace(hardware, paging_bandwidth=0.0)
    for name in classes * _ROUNDS:
        if seconds := _predicted(joined, hardware, name):
            hardware = _faster(hardware, name, min(max(seconds / measured[name], 0.25), 4.0))
    origins: dict[str, Origin] = {
        f"efficiency.{share}": "fitted" for name in classes for share in _SHARES[name]
    }
    note = f"The rates of these classes of kernel are fitted to a trace: {', '.join(classes)}."
    return dataclasses.replace(
        hardware,
        paging_bandwidth=paging_bandwidth,
        sources={**hardware.sources, "fitted to a trace": note},
        provenance={**hardware.provenance, **origins},
    )


def _seconds(ops: list[MeasuredOp]) -> float:
    return sum(op.seconds for op in ops)


def _paging(
    joined: Joined, by_class: dict[str, list[MeasuredOp]], at_most: float
) -> dict[str, float]:
    """The seconds that each class loses in a step to the first touch of new memory.

    XLA gets a large heap anew for each step. The first op to write to a page of it waits for the
    system, and so takes much longer than its like. Most ops reuse pages, so the median of their
    speeds, by amount of work, is free of that. Some ops are slow for other reasons, which is why
    the sum is limited.
    """
    lost = {}
    for name, ops in by_class.items():
        expected = np.array([joined.predicted(op) for op in ops], float)
        slowdowns = np.array([op.seconds for op in ops]) / expected
        order = np.argsort(slowdowns)
        middle = order[np.searchsorted(np.cumsum(expected[order]), expected.sum() / 2)]
        lost[name] = max(0.0, _seconds(ops) - slowdowns[middle] * expected.sum()) / joined.steps
    share = at_most / max(at_most, sum(lost.values()))
    return {name: float(share * seconds) for name, seconds in lost.items()}


def _paging_bandwidth(joined: Joined, hardware: Profile, seconds: float) -> float:
    """By the report's bytes if it has any, as those of other sizes will be predicted alike."""
    if not seconds:
        return 0.0
    predicted = joined.report and PredictedTimeline(joined.report, hardware, joined.report.software)
    if predicted and predicted.fresh_bytes:
        return predicted.fresh_bytes / seconds
    return joined.fresh_bytes() / seconds


def _time_between_ops(joined: Joined, hardware: Profile) -> float:
    """A CPU's time for a launch: that in brief gaps and in brief ops whose work is not known."""
    busy = Intervals(op.kernel for op in joined.ops)
    gaps = np.minimum(busy.starts[1:] - busy.ends[:-1], _BRIEF).sum()
    unknown = sum(min(op.seconds, _BRIEF) for op in joined.ops if not op.work and not op.sends)
    if joined.report is None:
        launches = sum(len(op.work) for op in joined.ops)
    else:
        kernels = PredictedTimeline(joined.report, hardware, joined.report.software).kernels
        launches = joined.steps * sum(row.runs for row, _ in kernels)
    return float(gaps + unknown) / max(launches, 1)


def _predicted(joined: Joined, profile: Profile, kernel_class: str) -> float:
    """The seconds of one class in a step. On a CPU, a launch lies between the kernels."""
    launch = 0.0 if joined.on_cpu else profile.launch
    if joined.report is not None:
        kernels = PredictedTimeline(joined.report, profile, joined.report.software).kernels
        return sum(
            times.compute + times.memory + launch * row.runs
            for row, times in kernels
            if row.kernel_class == kernel_class
        )
    rows = Counter(row for op in joined.ops for row in op.work if row.kernel_class == kernel_class)
    methods, seconds = Machine(profile, joined.software, 1).runtime.methods, 0.0
    for row, count in rows.items():
        times = kernel_times(row, profile, methods)
        seconds += (times.compute + times.memory + launch) * row.runs * count
    return seconds / joined.steps


def _faster(profile: P, name: str, by: float) -> P:
    """A chip cannot beat its data sheet. The peaks of a measured profile are only what was seen."""
    efficiency = profile.efficiency
    if not profile.platform and name == "matmul":
        return dataclasses.replace(profile, matmul={k: v * by for k, v in profile.matmul.items()})
    if not profile.platform and name == "elementwise":
        return dataclasses.replace(
            profile,
            vector={key: peak * by for key, peak in profile.vector.items()},
            memory_bandwidth=profile.memory_bandwidth * by,
            cache_bandwidth=profile.cache_bandwidth * by,
        )
    shares = {key: min(1.0, max(1e-4, getattr(efficiency, key) * by)) for key in _SHARES[name]}
    return dataclasses.replace(profile, efficiency=dataclasses.replace(efficiency, **shares))
