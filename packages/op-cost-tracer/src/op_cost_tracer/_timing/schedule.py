"""Time tasks in a fixed order: each starts when its inputs are there and its resource is free.

The resources are the device's compute, each kind of link, each direction of the host link, and the
host, which launches the kernels of an eager program one by one and may run ahead of them. Every time
here is the length of a longest path through the tasks, so no task that gets quicker can make the
whole slower.

A loop is scheduled by itself, for a few trips, and the time that one more trip adds is extended
to all of them. To the tasks around it, the loop is then one long task. It holds the compute
throughout, and each link for as long as it really uses that link.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from op_cost_tracer._analysis.rows import Task

COMPUTE, HOST = "compute", "host"
# The first, the last, and two between them, since the pattern of a double buffer has two trips.
SCHEDULED_TRIPS = 4
Key = tuple[str, int]  # a task's kind and number, which identify its row


class Demand(NamedTuple):
    """What all the runs of a row need."""

    resource: str
    seconds: float
    bytes: float = 0  # sent
    # A transfer competes with kernels for memory and for cores. They lose this time to it, unless
    # they would have waited anyway.
    contention: float = 0.0
    dispatch: float = 0.0  # the host's seconds to launch them


class Order(NamedTuple):
    """The first trips of a list of tasks. Task `i` of trip `t` has the number `t * len(tasks) + i`."""

    tasks: Sequence[Task]
    trips: int
    entries: int  # how often the step enters this loop
    loops: Mapping[int, Order]  # the bodies of the tasks that are loops
    sequence: Sequence[tuple[int, Sequence[int]]] = ()  # each number, with those that it needs
    landmarks: Sequence[int] = ()  # tasks from which the length of a trip is measured


class Slot(NamedTuple):
    """One run of a task, or of a whole loop, in a schedule."""

    start: float
    seconds: float
    resource: str
    key: Key
    bytes: float
    contention: float
    dispatch: float
    loop: Schedule | None
    # A transfer that waited for a loop's use of its link really ran in the gaps of that use.
    earliest: float = 0.0

    def usage(self) -> Iterable[tuple[str, float]]:
        if self.loop:
            return self.loop.busy.items()
        if self.dispatch:
            return [(self.resource, self.seconds), (HOST, self.dispatch)]
        return [(self.resource, self.seconds)]


@dataclass
class Schedule:
    """A list of tasks, run for some number of trips."""

    trips: int
    seconds: float
    busy: dict[str, float]  # seconds, by resource
    sent: dict[str, float]  # bytes, by resource
    slots: list[Slot]  # of the first SCHEDULED_TRIPS trips
    exposed: dict[Key, float] = field(default_factory=dict)  # what each transfer adds to compute
    host_wait: float = 0.0  # what the host adds to both


def schedule(order: Order, demand: Callable[[Key], Demand]) -> Schedule:
    slots = unplaced_slots(order, demand)
    busy: dict[str, float] = defaultdict(float)
    sent: dict[str, float] = defaultdict(float)
    for slot in slots:
        for resource, seconds in slot.usage():
            busy[resource] += order.trips * seconds
            sent[resource] += order.trips * (slot.loop.sent[resource] if slot.loop else slot.bytes)

    placed = _place(order, slots)
    seconds = max((slot.start + slot.seconds for slot in placed.values()), default=0.0)
    if order.trips > SCHEDULED_TRIPS:
        seconds += (order.trips - SCHEDULED_TRIPS) * _trip_seconds(order, slots, busy)
    result = Schedule(order.trips, seconds, busy, sent, list(placed.values()))
    if HOST in busy:
        # Transfers are blamed for what they would cost with an instant host, and the host for the rest.
        unhurried = schedule(order, lambda key: demand(key)._replace(dispatch=0.0))
        result.exposed, result.host_wait = unhurried.exposed, max(0.0, seconds - unhurried.seconds)
    elif set(busy) - {COMPUTE}:
        result.exposed = _blame(result)
    return result


def unplaced_slots(order: Order, demand: Callable[[Key], Demand]) -> list[Slot]:
    """A slot for one run of each task, with no start yet."""
    runs, slots = order.trips * order.entries, []
    for index, task in enumerate(order.tasks):
        key = task.kind, task.number
        if task.kind == "loop":
            loop = schedule(order.loops[index], demand)
            holds = COMPUTE if COMPUTE in loop.busy else next(iter(loop.busy), COMPUTE)
            slots.append(Slot(0.0, loop.seconds, holds, key, 0, 0.0, 0.0, loop))
        else:
            resource, *totals = demand(key)
            seconds, size, contention, dispatch = (total / runs for total in totals)
            slots.append(Slot(0.0, seconds, resource, key, size, contention, dispatch, None))
    return slots


def _place(order: Order, slots: list[Slot], since: int | None = None) -> dict[int, Slot]:
    """Give every task its start. With `since`, count only the paths from that task on."""
    beginning = 0.0 if since is None else -math.inf
    free_at: dict[str, float] = defaultdict(lambda: beginning)
    own_end: dict[str, float] = defaultdict(float)  # as if no loop had used the resource
    ends: dict[int, float] = {}
    placed: dict[int, Slot] = {}
    for number, needs in order.sequence:
        slot = slots[number % len(slots)]
        ready = max([ends[other] for other in needs], default=beginning)
        if slot.dispatch:
            # A kernel starts no sooner than the host gets to it, and ends no sooner than its launch.
            ready = max(ready, free_at[HOST] + max(0.0, slot.dispatch - slot.seconds))
            free_at[HOST] += slot.dispatch
        start = 0.0 if number == since else max(ready, free_at[slot.resource])
        end = start + slot.seconds
        for resource, seconds in slot.loop.busy.items() if slot.loop else ():
            free_at[resource] = max(free_at[resource], start) + seconds
            end = max(end, free_at[resource])
        free_at[COMPUTE] += slot.contention
        free_at[slot.resource] = ends[number] = end
        if start >= 0:
            earliest = max(ready, own_end[slot.resource])
            own_end[slot.resource] = earliest + end - start
            placed[number] = Slot(start, end - start, *slot[2:8], earliest)
    return placed


def _trip_seconds(order: Order, slots: list[Slot], busy: Mapping[str, float]) -> float:
    """What a trip adds to a loop in its stride: its longest path, or its busiest resource's time."""
    held = sum(s.seconds if s.resource == COMPUTE else s.contention for s in slots)
    bounds = [held, *(seconds / order.trips for seconds in busy.values())]
    for number in order.landmarks if len(busy) > 1 else ():
        if later := _place(order, slots, since=number).get(number + 2 * len(slots)):
            bounds.append(later.start / 2)
    return max(bounds)


def _blame(result: Schedule) -> dict[Key, float]:
    """Share the time in which no kernel runs among the transfers that cause it."""
    kernels = [slot for slot in result.slots if slot.resource == COMPUTE]
    starts = [slot.start for slot in kernels]
    before = [0.0, *accumulate(slot.seconds for slot in kernels)]

    def computed_by(time: float) -> float:
        index = bisect.bisect(starts, time) - 1
        if index < 0:
            return 0.0
        return before[index] + min(time - starts[index], kernels[index].seconds)

    causes: dict[Key, float] = defaultdict(float)
    for slot in result.slots:
        if slot.loop is not None:
            for key, seconds in slot.loop.exposed.items():
                causes[key] += seconds
        elif slot.resource != COMPUTE:
            covered = computed_by(slot.start + slot.seconds) - computed_by(slot.start)
            # A transfer that is hidden in the first trips may still be what limits a long loop.
            causes[slot.key] += max(slot.seconds - covered, slot.contention, 1e-9 * slot.seconds)
    idle = result.seconds - result.busy.get(COMPUTE, 0.0)
    if idle < 1e-12 * result.seconds:  # rounding
        idle = 0.0
    total = sum(causes.values()) or 1.0
    return {key: idle * seconds / total for key, seconds in causes.items()}
