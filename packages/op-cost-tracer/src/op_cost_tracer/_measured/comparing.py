"""Set a trace's steps beside what they should take: by their own shapes, a report or another trace."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from op_cost_tracer._analysis.rows import Collective, KernelRow
from op_cost_tracer._formats.comparison_file import ComparedRow, ComparisonFigures, Finding
from op_cost_tracer._hardware.profile import Profile
from op_cost_tracer._measured.events import OpRun
from op_cost_tracer._measured.join import Label, by_modules, by_order, by_scope
from op_cost_tracer._measured.ops import LAYOUT_COPY, MeasuredOp, Replay, measured_ops
from op_cost_tracer._measured.timeline import UNMATCHED, Timeline, drawn_as
from op_cost_tracer._measured.waits import Parts, parts_of, waits
from op_cost_tracer._render.schedule_block import drawn_tracks
from op_cost_tracer._software.software import Software
from op_cost_tracer._timing import timeline as predicted
from op_cost_tracer._timing.estimate import TimedStep
from op_cost_tracer._timing.kernels import kernel_times
from op_cost_tracer._timing.machine import Machine

KEYS = ("layer", "op", "phase")
_WORTH_SAYING = 0.01  # of a step
_MOST_JOBS = 2000
_OPTIMIZER = {"optimizer": ("optimizer", "")}  # the one scope that any torch trace names as we do


class Expected(NamedTuple):
    """The other side of a comparison, if there is one besides the trace's own shapes."""

    name: str
    parts: Parts
    seconds: dict[str, dict[str, float]]  # for some of KEYS, by name
    tracks: predicted.Tracks


class Joined:
    """A trace's ops, each with its names and with the time that its shapes give."""

    def __init__(
        self,
        timeline: Timeline,
        hardware: Profile | None = None,
        replay: Replay | None = None,
        report: TimedStep | None = None,
        tags: Mapping[str, Label] | None = None,
    ) -> None:
        self.timeline, self.hardware, self.report = timeline, hardware, report
        self.ops, self.steps = measured_ops(timeline, replay), len(timeline._steady)
        self.on_cpu, self.framework = timeline._recording.on_cpu, timeline._recording.framework
        is_torch = self.framework == "torch"
        self.software = Software.named("torch-eager" if is_torch else "xla")
        self._labels: dict[OpRun, Label] = {}
        if report is not None:
            join = self._join_torch if is_torch else self._join_jax
            self._labels = join(report, tags or {})
        self._row_seconds = functools.cache(self._time)

    def _join_jax(self, report: TimedStep, tags: Mapping[str, Label]) -> dict[OpRun, Label]:
        calls = [op.kernel.call for op in self.ops if op.kernel.call]
        return by_scope(calls, {row.layer for row in report._ops}, tags)

    def _join_torch(self, report: TimedStep, tags: Mapping[str, Label]) -> dict[OpRun, Label]:
        steps: dict[int, dict[OpRun, None]] = defaultdict(dict)
        for op in self.ops:
            if op.kernel.call and not op.sends:
                steps[op.step][op.kernel.call.outer or op.kernel.call] = None
        kernels = report._step.routine.kernels if report._step.stages == 1 else ()
        labels: dict[OpRun, Label] = {}
        for calls in steps.values():
            labels |= by_modules(calls, by_order(list(calls), kernels), tags or _OPTIMIZER)
        return labels

    def name(self, op: MeasuredOp, key: str) -> str:
        call, own = op.kernel.call, self.timeline._label(op.kernel, key)
        if self.report is None or call is None or key == "op":
            return own
        layer, phase = self._labels.get(call.outer or call, (UNMATCHED, ""))
        return layer if key == "layer" else phase or own

    def predicted(self, op: MeasuredOp) -> float | None:
        if self.hardware is None or not op.work:
            return None
        return sum(map(self._row_seconds, op.work))

    def without_method(self, op: MeasuredOp) -> float:
        plain = (row._replace(method=None) for row in op.work)
        return sum(map(self._row_seconds, plain)) if self.hardware else op.seconds

    def _time(self, row: KernelRow) -> float:
        assert self.hardware is not None
        methods = Machine(self.hardware, self.software, 1).runtime.methods
        return kernel_times(row, self.hardware, methods).seconds * row.runs

    def fresh_bytes(self) -> float:
        """The memory that a CPU gets anew from the system in a step."""
        runs = {op.kernel.run: op.kernel.fresh_bytes for op in self.ops}
        return sum(runs.values()) / self.steps

    def unknown_share(self) -> float:
        """Of the time in kernels other than transfers, that in which the work is not known."""
        whole = sum(op.seconds for op in self.ops if not op.sends) or 1.0
        return sum(op.seconds for op in self.ops if not (op.work or op.sends)) / whole

    def rows(self, key: str) -> dict[str, ComparedRow]:
        """An op of unknown work is expected to take what it took, unless such ops are most of a row."""
        groups: dict[str, list[MeasuredOp]] = defaultdict(list)
        for op in self.ops:
            groups[self.name(op, key)].append(op)
        rows = {}
        for name, ops in groups.items():
            times = [(op.seconds, self.predicted(op)) for op in ops]
            measured = sum(seconds for seconds, _ in times)
            unknown = sum(seconds for seconds, expected in times if expected is None)
            expected = unknown + sum(expected or 0.0 for _, expected in times)
            work = [row for op in ops for row in op.work]
            rows[name] = ComparedRow(
                measured / self.steps,
                expected / self.steps if unknown < measured / 2 and name != UNMATCHED else None,
                sum((row.matmul_flops + row.other_flops) * row.runs for row in work) // self.steps,
                sum(row.bytes_moved * row.runs for row in work) // self.steps,
            )
        return rows


def from_report(report: TimedStep, hardware: Profile) -> Expected:
    run = predicted.PredictedTimeline(report, hardware, report.software)
    sums: dict[str, dict[str, float]] = {"layer": defaultdict(float), "phase": defaultdict(float)}
    # The wait for the host is in the kernels' times here, but in the gaps of a trace.
    in_kernels = sum(times.seconds for _, times in run.kernels)
    scale = 1 - run.host_seconds / in_kernels if in_kernels else 1.0
    timed: list[tuple[KernelRow | Collective, float]] = [row[:2] for row in run.collectives]
    timed += [(row, times.seconds * scale) for row, times in run.kernels]
    for row, seconds in timed:
        sums["layer"][row.layer] += seconds
        sums["phase"][row.phase] += seconds
    parts = Parts(in_kernels * scale, run.seconds - in_kernels, run.host_seconds)
    return Expected(f"the prediction for {hardware.name}", parts, sums, run.tracks(_MOST_JOBS))


def from_trace(timeline: Timeline) -> Expected:
    other = Joined(timeline)
    sums = {key: {name: row.measured for name, row in other.rows(key).items()} for key in KEYS}
    return Expected("the other trace", parts_of(timeline), sums, _typical_step(timeline))


def figures(name: str, joined: Joined, expected: Expected | None) -> ComparisonFigures:
    timeline, hardware = joined.timeline, joined.hardware
    parts, rows = parts_of(timeline), {key: joined.rows(key) for key in KEYS}
    tracks = {"measured": _typical_step(timeline)}
    main_key = "layer" if joined.report else "op"
    against, total = "", None
    if expected is not None:
        against, total, tracks["expected"] = expected.name, expected.parts.seconds, expected.tracks
        rows |= {key: _beside(rows[key], seconds) for key, seconds in expected.seconds.items()}
    elif hardware is not None and joined.unknown_share() < 0.5:
        against, tracks["expected"] = f"its ops back to back on {hardware.name}", _in_a_row(joined)
        total = sum(row.measured - row.excess for row in rows["op"].values())
        if hardware.paging_bandwidth:
            total += joined.fresh_bytes() / hardware.paging_bandwidth

    unmatched = rows[main_key].get(UNMATCHED, ComparedRow(0.0)).measured
    measured = sum(row.measured for row in rows[main_key].values())
    # Layers that hold little of the time explain little of it.
    blamed = main_key if unmatched < measured / 2 else "op"
    found = [
        *waits(timeline, expected.parts if expected else Parts(0.0, 0.0, 0.0)),
        *_slow_kernels(joined, rows[blamed], blamed),
    ]
    # A slow rank is also the reason for its own slow kernels or idle time, so it goes before those.
    found.sort(key=lambda finding: -finding.seconds * (2 if finding.cause == "slow rank" else 1))
    return ComparisonFigures(
        name=name,
        against=against,
        key=blamed,
        steps=joined.steps,
        step_seconds=parts.seconds,
        kernel_seconds=parts.kernels,
        exposed_communication_seconds=parts.exposed,
        idle_seconds=parts.idle,
        measured_seconds=measured,
        unmatched_seconds=unmatched,
        predicted_seconds=total,
        findings=[finding for finding in found if finding.seconds > _WORTH_SAYING * parts.seconds],
        notes=list(_notes(joined, expected, unmatched / (measured or 1))),
        rows={key: dict(sorted(own.items(), key=_by_excess)) for key, own in rows.items()},
        timelines={side: drawn_tracks(own.events) for side, own in tracks.items()},  # type: ignore[misc]
    )


def _by_excess(item: tuple[str, ComparedRow]) -> tuple[bool, float, float]:
    row = item[1]
    return row.predicted is None, -row.excess, -row.measured


def _beside(rows: dict[str, ComparedRow], seconds: dict[str, float]) -> dict[str, ComparedRow]:
    every = dict.fromkeys(seconds, ComparedRow(0.0)) | rows
    for name in every.keys() - {UNMATCHED}:
        every[name] = dataclasses.replace(every[name], predicted=seconds.get(name, 0.0))
    return every


def _slow_kernels(joined: Joined, rows: dict[str, ComparedRow], key: str) -> Iterator[Finding]:
    """First what has a cause that the trace shows, and then what is left of each row's excess."""
    causes: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    explained: dict[str, float] = defaultdict(float)
    for op in joined.ops:
        name, cause = joined.name(op, key), op.cause(on_cpu=joined.on_cpu)
        if op.sends:  # what counts of it is the exposed part
            explained[name] += op.seconds / joined.steps
            continue
        if cause is None:
            cause, lost = LAYOUT_COPY, op.rearranging
        elif cause == LAYOUT_COPY:
            lost = op.seconds
        else:
            lost = op.seconds - joined.without_method(op)
        if lost > 0:
            causes[cause][op.kernel.name if name == UNMATCHED else name] += lost / joined.steps
            explained[name] += lost / joined.steps
    for cause, places in causes.items():
        more = f", and {len(places) - 1} more" if len(places) > 1 else ""
        yield Finding(cause, max(places, key=places.__getitem__) + more, sum(places.values()))
    for name, row in rows.items():
        yield Finding("slow kernels", name, row.excess - explained[name])


def _notes(joined: Joined, expected: Expected | None, unmatched: float) -> Iterator[str]:
    unknown = joined.unknown_share()
    if expected is None and joined.hardware is None:
        yield "The trace names no chip that has a built-in profile. For expected times, give the hardware."
    elif expected is None and unknown > 0.1:
        yield f"{unknown:.0%} of the kernels' time has no prediction. {_why_unknown(joined)}"
    if joined.report is not None and unmatched > 0.1:
        yield (
            f"{unmatched:.0%} of the time matches no layer of the report. Check that both are of "
            "one step, or use `measure`, which names the layers itself."
        )
        if joined.framework == "jax" and unknown == 1:
            yield _why_unknown(joined)
    if joined.report is not None:
        yield from joined.report.doubts


def _why_unknown(joined: Joined) -> str:
    if any(op.work for op in joined.ops):
        return "Custom kernels and replayed graphs get none."
    if joined.framework == "jax":
        return "The trace lacks the compiled program. Give its .xplane.pb file, or the folder."
    if any(op.kernel.call and op.kernel.call.work for op in joined.ops):
        return "The trace has shapes, but torch must be installed here to cost them."
    return "The trace has no shapes. Profile with record_shapes=True."


def _typical_step(timeline: Timeline) -> predicted.Tracks:
    steps = sorted(timeline._steady, key=lambda step: step.end - step.start)
    return timeline._tracks(steps[len(steps) // 2])


def _in_a_row(joined: Joined) -> predicted.Tracks:
    """The last step's ops, each at its predicted time, with no gaps."""
    events, now = [], 0.0
    for op in joined.ops:
        if op.step == joined.steps - 1 and not op.sends:
            seconds = joined.predicted(op) or op.seconds
            kind = drawn_as(joined.name(op, "phase"))
            events.append(predicted.Event(now, seconds, kind, joined.name(op, "op")))
            now += seconds
    return predicted.Tracks({"compute": events}, 1)
