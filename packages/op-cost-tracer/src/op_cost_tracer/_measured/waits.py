"""How a step divides into kernels, exposed communication and an idle device, and why it waits."""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from op_cost_tracer._formats.comparison_file import Finding
from op_cost_tracer._measured.events import COMMUNICATION, COMPUTE, Span, is_transfer
from op_cost_tracer._measured.intervals import Intervals
from op_cost_tracer._measured.timeline import Timeline

_LOADS_DATA = re.compile(
    r"data.?(load|iter|set)|(load|next|get|fetch|read|make|sample).?(data|batch)(?!.?norm)"
    r"|__next__|^\W*(data|input|load|loader)\W*$|: (batches|loader)$|infeed|input.?pipeline",
    re.I,
)
# An object's address, and the folders of a function's file, as in "/home/me/train(5): main".
_PRIVATE = re.compile(r"^.*[/\\](?=[^/\\]*(\.py\b|\(\d+\): |:\d+ ))| at 0x[0-9a-f]+")


class Parts(NamedTuple):
    """Seconds of the mean step."""

    kernels: float
    exposed: float
    idle: float
    copying: float = 0.0  # the part of `kernels` in which only a transfer runs

    @property
    def seconds(self) -> float:
        return self.kernels + self.exposed + self.idle


def parts_of(timeline: Timeline) -> Parts:
    steps, count = Intervals(timeline._steady), len(timeline._steady)
    busy = Intervals(timeline._kernels).shared_with(steps)
    working = timeline._running(COMPUTE, COMMUNICATION).shared_with(steps)
    exposed = max(0.0, working - timeline._running(COMPUTE).shared_with(steps))
    not_copying = Intervals(kernel for kernel in timeline._kernels if not is_transfer(kernel))
    copying = busy - not_copying.shared_with(steps)
    idle = max(0.0, steps.seconds - busy)
    return Parts(*(seconds / count for seconds in (busy - exposed, exposed, idle, copying)))


def waits(timeline: Timeline, expected: Parts) -> Iterator[Finding]:
    """Each second in which no kernel runs has one cause."""
    parts = parts_of(timeline)
    slow, waited = _slow_rank(timeline), 0.0
    if slow is not None:
        yield slow
        if slow.where != _rank_name(timeline):
            waited = slow.seconds
    yield Finding("exposed communication", "", parts.exposed - expected.exposed - waited)
    yield Finding("exposed copies", "", parts.copying - expected.copying)
    yield _recompilation(timeline)
    yield from _idle(timeline, parts.idle, expected.idle)


def _recompilation(timeline: Timeline) -> Finding:
    """Compiling after the first step, shared among all the later ones."""
    later = timeline._all_steps[1:]
    compiling = Intervals(timeline._recording.compilations)
    spent = compiling.within([step.start for step in later], [step.end for step in later])
    where = f"in {int((spent > 0).sum())} of the {len(later)} steps after the first"
    return Finding("recompilation", where, float(spent.sum()) / max(len(later), 1))


def _idle(timeline: Timeline, idle: float, expected: float) -> Iterator[Finding]:
    recording, steps = timeline._recording, timeline._steady
    window = Intervals(steps)
    # The gaps between the kernels, without the compiler's time, which has its own finding.
    taken = Intervals([*timeline._kernels, *recording.compilations])
    gaps = Intervals(
        Span(max(start, low), min(end, high), "")
        for low, high in zip(window.starts, window.ends, strict=True)
        for start, end in zip([low, *taken.ends], [*taken.starts, high], strict=True)
        if start < high and end > low and end > start
    )
    names = {span.name for span in recording.host}
    loaders = set(filter(_LOADS_DATA.search, names))
    loading = [span for span in recording.host if span.name in loaders]
    data = gaps.shared_with(Intervals(loading))
    yield Finding("waiting for data", _culprit(loading, gaps, data), data / len(steps))
    rest = gaps.seconds - data
    where = _culprit(recording.host, gaps, rest) if rest > data else ""
    yield Finding("waiting for the host", where, min(idle, rest / len(steps)) - expected)


def _culprit(spans: list[Span], gaps: Intervals, seconds: float) -> str:
    """Of the host's functions that ran for most of those seconds, the innermost."""
    by_name: dict[str, list[Span]] = defaultdict(list)
    for span in spans:
        by_name[span.name].append(span)
    found = []
    for name, own in by_name.items():
        if sum(span.end - span.start for span in own) > seconds / 2:
            running = Intervals(own)
            if gaps.shared_with(running) > seconds / 2:
                found.append((running.seconds, name))
    return _PRIVATE.sub("", min(found)[1]) if found else ""


def _slow_rank(timeline: Timeline) -> Finding | None:
    """The others wait for a slow rank in their collectives, so it spends the least time in its own."""
    if len(timeline._devices) < 2:
        return None
    sending = {}
    for device in timeline._devices:
        kernels = (k for step in device._steady for k in step.kernels if k.kind == COMMUNICATION)
        if seconds := Intervals(kernels).seconds:
            sending[device] = seconds / len(device._steady)
    if len(sending) < 2:
        return None
    slowest = min(sending, key=sending.__getitem__)
    own = sending.pop(slowest)
    others = statistics.median(sending.values())
    return Finding("slow rank", _rank_name(slowest), others - own) if others > 1.5 * own else None


def _rank_name(timeline: Timeline) -> str:
    if len({device._recording.rank for device in timeline._devices}) > 1:
        return f"rank {timeline._recording.rank}"
    return f"device {timeline._devices.index(timeline)}"
