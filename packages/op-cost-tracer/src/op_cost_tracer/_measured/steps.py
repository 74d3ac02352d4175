"""Find the steps of a trace, by its markers or by what repeats, and tell them from the warm-up."""

from __future__ import annotations

import bisect
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from op_cost_tracer._measured.events import COPY, KernelRun, Recording
from op_cost_tracer._measured.intervals import Intervals

_STRAYS = 2  # the kernels or programs that may break a repetition, such as the logging of a loss
_WARM_UP = 2.0  # a first step that takes this many times as long as the others is one


class StepRun(NamedTuple):
    """A step lasts from the end of the one before, so that the wait between them counts."""

    start: float
    end: float
    kernels: list[KernelRun]


def find_steps(recording: Recording) -> list[StepRun]:
    """All of them. A trace in which nothing repeats is one step."""
    kernels = sorted(recording.kernels, key=lambda kernel: kernel.launched)
    steps = _marked(recording, kernels) or [_step(group) for group in _repeats(kernels)]
    first = min(kernel.launched for kernel in steps[0].kernels)
    late = [k.end for k in kernels if k.launched < first and k.end < steps[0].end]
    steps[0] = steps[0]._replace(start=max([steps[0].start, *late]))
    for index in range(1, len(steps)):
        start = steps[index - 1].end
        steps[index] = steps[index]._replace(start=start, end=max(start, steps[index].end))
    return steps


def steady(steps: list[StepRun], recording: Recording) -> list[StepRun]:
    """Without the steps that compile or warm up, if that leaves any."""
    compiling = Intervals(recording.compilations)
    # What is compiled before the first kernel is compiled for the first step.
    starts = [-1e30, *(step.start for step in steps[1:])]
    spent = compiling.within(starts, [step.end for step in steps])
    clean = [s for s, own in zip(steps, spent, strict=True) if own <= 0.01 * (s.end - s.start)]
    kept = clean or steps[1:] or steps
    if len(kept) > 1 and kept[0] is steps[0]:
        first, *others = (step.end - step.start for step in kept)
        if first > _WARM_UP * statistics.median(others) or _began_earlier(kept):
            return kept[1:]
    return kept


def _began_earlier(steps: list[StepRun]) -> bool:
    """JAX runs ahead of Python, so a trace can begin with the rest of an earlier step."""
    first, *others = (len(step.kernels) for step in steps)
    is_xla = steps[0].kernels[0].run is not None
    return is_xla and len(others) > 1 and first < min(others) == max(others)


def _step(kernels: list[KernelRun]) -> StepRun:
    return StepRun(min(k.start for k in kernels), max(k.end for k in kernels), kernels)


def _marked(recording: Recording, kernels: list[KernelRun]) -> list[StepRun]:
    launches, steps = [kernel.launched for kernel in kernels], []
    for start, end, _ in sorted(recording.markers):
        inside = kernels[bisect.bisect_left(launches, start) : bisect.bisect_left(launches, end)]
        if inside:
            steps.append(StepRun(start, max(end, _step(inside).end), inside))
    if recording.framework == "jax" and len(steps) < len(recording.markers):
        return []  # the host ran ahead, so its markers say nothing of the device
    return steps


def _repeats(kernels: list[KernelRun]) -> list[list[KernelRun]]:
    """Cut the kernels where they begin to repeat. In XLA, the units are whole programs."""
    grouped: dict[Hashable, list[KernelRun]] = defaultdict(list)
    for index, kernel in enumerate(kernels):
        if kernel.kind != COPY and (kernel.run or not kernels[-1].run):
            grouped[kernel.run or index].append(kernel)
    units = [group[0] for group in grouped.values()]
    cuts = _cuts([_signature(unit) for unit in units])
    if not cuts:
        return [kernels]
    launches = [kernel.launched for kernel in kernels]
    edges = [bisect.bisect_left(launches, units[cut].launched) for cut in cuts] + [len(kernels)]
    return [kernels[start:end] for start, end in itertools.pairwise(edges) if end > start]


def _signature(kernel: KernelRun) -> Hashable:
    if kernel.run:
        return kernel.run[0]
    if kernel.call is None:
        return kernel.name
    shapes = getattr(kernel.call.work, "shapes", "")
    return kernel.name, kernel.call.op, kernel.call.scope, shapes


def _cuts(units: list[Hashable]) -> list[int]:
    """Where each repetition begins.

    A model's layers repeat too, but its head and its loss come after them. So the steps are the
    most repetitions that go on to the end of the trace, with nothing rarer among them. The first
    may differ, as it may set things up.
    """
    counts = Counter(units)
    anchors = {counts[unit]: unit for unit in units}  # for each count, the last to occur
    allowed = _STRAYS + len(units) // 500
    for count in sorted(set(anchors) - {1}, reverse=True):
        places = [index for index, unit in enumerate(units) if unit == anchors[count]]
        periods = [after - before for before, after in itertools.pairwise(places)]
        period, tail = statistics.median_low(periods[1:] or periods), len(units) - 1 - places[-1]
        strays = sum(counts[unit] < count - 1 for unit in units[places[1] :])
        regular = all(abs(own - period) <= allowed + period // 20 for own in periods[1:])
        if regular and strays <= allowed and tail < period + allowed:
            ends = [place + 1 for place in places[:-1]]
            first = places[0] + 1 - period
            covered = count * period
            if covered >= (len(units) - max(first, 0)) / 2 and covered > allowed:
                return [first, *ends] if first >= 0 else ends
    return []
