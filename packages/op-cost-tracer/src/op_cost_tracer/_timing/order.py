"""Choose the order in which each resource takes its tasks, as a compiler does before a run.

This is list scheduling: where several tasks are ready, the one that is first in the program goes
first. It uses the times of one typical device, whatever the hardware. With each device's own
times, a task that ended sooner could let another jump the queue, and make a faster chip slower.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence

from op_cost_tracer._analysis.rows import Task
from op_cost_tracer._timing.schedule import (
    COMPUTE,
    SCHEDULED_TRIPS,
    Demand,
    Key,
    Order,
    Slot,
    unplaced_slots,
)


def order_tasks(
    tasks: Sequence[Task], typical: Callable[[Key], Demand], trips: int = 1, entries: int = 1
) -> Order:
    loops = {
        index: order_tasks(task.body, typical, task.number, trips * entries)
        for index, task in enumerate(tasks)
        if task.kind == "loop"
    }
    order = Order(tasks, trips, entries, loops)
    slots, count = unplaced_slots(order, typical), len(tasks)
    needs = [
        [first + other for other in task.needs]
        + [first - count + other for other in task.needs_previous if first]
        for first in (trip * count for trip in range(min(trips, SCHEDULED_TRIPS)))
        for task in tasks
    ]
    if all(resource == COMPUTE for slot in slots for resource, _ in slot.usage()):
        return order._replace(sequence=list(enumerate(needs)))

    early = _prefetch_steps(tasks, slots)
    main = [i for i, slot in enumerate(slots) if slot.resource == COMPUTE and i not in early]
    main = main or [count - 1]
    # Nothing runs more than one trip ahead, as frameworks prefetch only the next layer's weights.
    waits = [
        [*needed, (number // count - 2) * count + main[-1]] if number >= 2 * count else needed
        for number, needed in enumerate(needs)
    ]
    numbers = _by_start(waits, slots, early)
    return order._replace(
        sequence=[(number, needs[number]) for number in numbers],
        landmarks=_landmarks(numbers, slots, main) if trips > SCHEDULED_TRIPS else (),
    )


def _landmarks(numbers: list[int], slots: list[Slot], main: list[int]) -> list[int]:
    """A task at the end of the first trip, and one at the start of the second.

    A task that fills an early wait is out of step, so each landmark is one that has two trips' work
    between it and its own run two trips later.
    """
    count, work, done_before = len(slots), 0.0, {}
    for number in numbers:
        done_before[number] = work
        work += slots[number % count].seconds if slots[number % count].resource == COMPUTE else 0

    def out_of_step(number: int) -> float:
        between = done_before[number + 2 * count] - done_before[number]
        return round(abs(between / (work or 1) - 2 / SCHEDULED_TRIPS), 3)

    return [
        min(reversed(main), key=out_of_step),
        min((count + index for index in main), key=out_of_step),
    ]


def _by_start(needs: list[list[int]], slots: list[Slot], early: set[int]) -> list[int]:
    """The tasks' numbers, in the order in which they start."""
    followers: list[list[int]] = [[] for _ in needs]
    for number, needed in enumerate(needs):
        for other in needed:
            followers[other].append(number)
    unmet = [len(needed) for needed in needs]
    # Transfers come first, so that one which starts with a kernel is ahead of it in the order.
    resources = sorted({slot.resource for slot in slots}, key=lambda name: (name == COMPUTE, name))
    ready: dict[str, list[tuple[bool, int]]] = {resource: [] for resource in resources}

    def release(number: int) -> None:
        index = number % len(slots)
        heapq.heappush(ready[slots[index].resource], (index not in early, number))

    for number, count in enumerate(unmet):
        if not count:
            release(number)
    free_at: dict[str, float] = defaultdict(float)
    events = [(0.0, -1)]  # a task ends, or for -1, a resource is freed
    started = []
    while events:
        now = events[0][0]
        while events and events[0][0] == now:
            _, done = heapq.heappop(events)
            for number in followers[done] if done >= 0 else ():
                unmet[number] -= 1
                if not unmet[number]:
                    release(number)
        for resource, queue in ready.items():
            if queue and free_at[resource] <= now:
                _, number = heapq.heappop(queue)
                slot = slots[number % len(slots)]
                for link, seconds in slot.usage() if slot.loop else ():
                    free_at[link] = max(free_at[link], now) + seconds
                    heapq.heappush(events, (free_at[link], -1))
                free_at[resource] = now + slot.seconds
                heapq.heappush(events, (free_at[resource], number))
                started.append(number)
    return started


def _prefetch_steps(tasks: Sequence[Task], slots: list[Slot]) -> set[int]:
    """The kernels that only prepare a transfer, such as the cast before a gather of weights.

    They go ahead of other kernels, as a compiler would move them, so that the transfer starts
    while there is still work to hide it.
    """
    feeds_transfer: set[int] = set()
    feeds_compute: set[int] = set()
    for task, slot in zip(tasks, slots, strict=True):
        target = feeds_compute if slot.resource == COMPUTE else feeds_transfer
        target.update(task.needs, task.needs_previous)
    candidates = feeds_transfer - feeds_compute
    return {
        index for index in candidates if slots[index].resource == COMPUTE and not slots[index].loop
    }
