"""Fit a profile to a trace, with a factor of its own for each class of kernel."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from typing import TypeVar

from op_cost_tracer._analysis.rows import KernelRow
from op_cost_tracer._hardware.profile import Profile
from op_cost_tracer._measured.comparing import Joined
from op_cost_tracer._measured.intervals import Intervals
from op_cost_tracer._timing.kernels import kernel_times
from op_cost_tracer._timing.machine import Machine
from op_cost_tracer._timing.timeline import Timeline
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
_LEAST_SHARE = 0.01  # of the time; a class that has less says too little


def fitted(joined: Joined, hardware: P) -> P:
    """With a report, it is the report's kernels that must take the measured time.

    The compiler fuses otherwise than our model of it, and the fit then absorbs the difference.
    """
    measured: dict[str, float] = defaultdict(float)
    rows: Counter[KernelRow] = Counter()
    for op in joined.ops:
        if op.work:
            largest = max(op.work, key=lambda row: row.matmul_flops)
            measured[largest.kernel_class] += op.seconds / joined.steps
            rows.update(op.work)
    whole = sum(measured.values())
    classes = [name for name in _SHARES if measured[name] > _LEAST_SHARE * whole]
    if not classes:
        raise ValueError(
            "The trace gives the shapes of no kernel, so there is nothing to fit. In torch, profile "
            "with record_shapes=True; in JAX, give the .xplane.pb file or its folder."
        )
    if joined.on_cpu:
        hardware = _with_overheads(joined, hardware)

    def predict(profile: Profile) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        if joined.report is not None:
            run = Timeline(joined.report, profile, joined.report.software)
            timed = [(row, times, 1.0) for row, times in run.kernels]
        else:
            methods = Machine(profile, joined.software, 1).runtime.methods
            timed = [
                (row, kernel_times(row, profile, methods), count * row.runs / joined.steps)
                for row, count in rows.items()
            ]
        for row, times, count in timed:
            sums[row.kernel_class] += (times.compute + times.memory) * count
            launches = row.runs if joined.report is not None else count
            sums[row.kernel_class] += 0.0 if joined.on_cpu else profile.launch * launches
        return sums

    for name in classes * _ROUNDS:
        if seconds := predict(hardware)[name]:
            hardware = _faster(hardware, name, min(max(seconds / measured[name], 0.25), 4.0))
    origins: dict[str, Origin] = {
        f"efficiency.{share}": "fitted" for name in classes for share in _SHARES[name]
    }
    note = f"The rates of these classes of kernel are fitted to a trace: {', '.join(classes)}."
    return dataclasses.replace(
        hardware,
        sources={**hardware.sources, "fitted to a trace": note},
        provenance={**hardware.provenance, **origins},
    )


def _with_overheads(joined: Joined, hardware: P) -> P:
    """On a CPU, a launch is the gap between two ops, and paging is part of the ops' own time."""
    busy = Intervals(op.kernel for op in joined.ops)
    gaps = sorted((busy.starts[1:] - busy.ends[:-1]).tolist())
    usual = gaps[: len(gaps) * 19 // 20]  # the longest are waits for something else
    launches = sum(1 for op in joined.ops if op.work)
    unknown = sum(
        op.seconds for op in joined.ops if not op.work and not op.sends and op.seconds < 1e-4
    )
    launch = (sum(usual) + unknown) / launches
    return dataclasses.replace(hardware, launch=launch, paging_bandwidth=0.0)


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
