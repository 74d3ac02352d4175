"""From the hosts' snapshots to an account of who holds the job up."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from .._errors import group_by_value, name_hosts
from ._progress import Snapshot
from ._stacks import (
    format_stack,
    in_run_on_leader,
    leads,
    place,
    position,
    program_frames,
    shared_frames,
    waits_for_devices,
    waits_for_others,
)

Snapshots = Mapping[int, Snapshot]
_MOST_STACKS = 6


class Diagnosis(NamedTuple):
    # "devices" and "no one" both mean that the hosts are at the same statement.
    cause: Literal["behind", "silent", "odd stack", "devices", "no one"]
    hosts: list[int]  # those that hold the job up
    headline: str
    stacks: list[str]

    @property
    def text(self) -> str:
        return "\n".join([self.headline, *self.stacks])


def stalled_seconds(snapshots: Snapshots) -> float:
    """For how long the job has made no progress.

    If some hosts are behind, the time runs from the first tick that they have missed. So hosts that
    come out of a long compile a moment apart do not count as a stall.
    """
    fewest = min(each.ticks for each in snapshots.values())
    seconds = min(
        math.inf if each.finished else each.idle
        for each in snapshots.values()
        if each.ticks == fewest
    )
    if leads := [each.age_of(fewest + 1) for each in snapshots.values() if each.ticks > fewest]:
        return min(seconds, max(leads))
    return seconds


def diagnose(snapshots: Snapshots, hosts: Iterable[int]) -> Diagnosis:
    """Explain a stall. `snapshots` lacks those of `hosts` that did not answer, but is not empty."""
    silent = sorted(set(hosts) - snapshots.keys())
    if silent or len({each.ticks for each in snapshots.values()}) > 1:
        return _name_those_behind(snapshots, silent)
    return _compare_stacks({host: each for host, each in snapshots.items() if not each.finished})


def _name_those_behind(snapshots: Snapshots, silent: list[int]) -> Diagnosis:
    counts = sorted({each.ticks for each in snapshots.values()})
    *behind, leaders = ([h for h in snapshots if snapshots[h].ticks == count] for count in counts)
    sentences = []
    if silent:
        sentences.append(
            f"{_subject(silent, 'does', 'do')} not answer: stopped, stuck in code that holds the "
            "GIL, or not yet in the job."
        )
    if behind:
        last = min(snapshots[host].idle for host in behind[0])
        since = f" (the last was {last:.1f} s ago)" if counts[0] else ""
        sentences.append(
            f"{_subject(behind[0], 'is', 'are')} behind, at tick {counts[0]}{since}, while the "
            f"job has reached tick {counts[-1]}."
        )
    # JAX dispatches asynchronously, so hosts that wait for a straggler can stop at different ticks.
    for group, count in list(zip(behind, counts, strict=False))[1:_MOST_STACKS]:
        sentences.append(f"Less far behind, at tick {count}: {name_hosts(group)}.")
    shown = [group for hosts in behind for group in _group_by_place(snapshots, hosts)]
    stacks = _show_stacks(snapshots, shown, other_threads=True)
    if own := program_frames(snapshots[_group_by_place(snapshots, leaders)[-1][0]].stack):
        at = own[-1]
        stacks.append(f"The rest are at {at.file}:{at.line}, in {at.function}: {at.source}")
    blamed = sorted(silent + (behind[0] if behind else []))
    return Diagnosis("behind" if behind else "silent", blamed, " ".join(sentences), stacks)


def _compare_stacks(running: Snapshots) -> Diagnosis:
    if not running:
        return Diagnosis("no one", [], "every host has finished.", [])
    groups = _group_by_place(running, running)
    ticks = running[groups[0][0]].ticks
    level = f"no host is behind: all are at tick {ticks}" if ticks else "no host has called tick()"
    stacks = _show_stacks(running, groups)
    leaders = [host for host, each in running.items() if leads(each.stack)]
    if leaders and all(in_run_on_leader(each.stack) for each in running.values()):
        headline = (
            f"{level}, and {_subject(leaders, 'runs', 'run')} the function given to run_on_leader. "
            "This is no one's fault until that call's timeout."
        )
        return Diagnosis("no one", [], headline, stacks)
    if len(groups) > 1 and not all(each.moving for each in running.values()):
        if _usualness(running, groups[0]) == _usualness(running, groups[-1]):
            headline = f"{level}, but they are at different places, and none stands out."
            return Diagnosis("odd stack", [], headline, stacks)
        odd = sorted(host for group in groups[:-1] for host in group)
        verb = _subject(odd, "is", "are")
        headline = f"{level}, but {verb} not where the others are. The odd stack comes first."
        return Diagnosis("odd stack", odd, headline, stacks)
    if all(waits_for_devices(each.stack) and not each.moving for each in running.values()):
        headline = (
            f"{level}, and all wait for their devices at the same place. This is no one's fault if "
            "the computation is just long. Otherwise a device or the interconnect hangs."
        )
        return Diagnosis("devices", [], headline, stacks)
    doing = "at the same place" if len(groups) == 1 else "still working"
    headline = (
        f"{level}, and all are {doing}. This is no one's fault: a long compile or checkpoint looks "
        "like this."
    )
    return Diagnosis("no one", [], headline, stacks)


def _group_by_place(snapshots: Snapshots, hosts: Iterable[int]) -> list[list[int]]:
    """The hosts that share each place, with the least usual group first."""
    groups = group_by_value({h: (snapshots[h].finished, place(snapshots[h].stack)) for h in hosts})
    return sorted(groups, key=lambda group: _usualness(snapshots, group))


def _usualness(snapshots: Snapshots, group: list[int]) -> tuple[int, bool]:
    """A larger group is more usual. On a tie, so is one that may be waiting for the others."""
    return len(group), waits_for_others(snapshots[group[0]].stack)


def _show_stacks(
    snapshots: Snapshots, groups: list[list[int]], *, other_threads: bool = False
) -> list[str]:
    lines = []
    for group in groups[:_MOST_STACKS]:
        first = snapshots[group[0]]
        if first.finished:
            lines.append(f"No stack from {name_hosts(group)}: the program has finished there.")
            continue
        lines += [f"Stack of {name_hosts(group)}:", *_show_group(snapshots, group)]
        for name, stack in first.other_threads if other_threads else ():
            lines += [f"Thread {name!r} of host {group[0]}:", *format_stack(stack)]
    if rest := [host for group in groups[_MOST_STACKS:] for host in group]:
        lines.append(f"The stacks of {name_hosts(rest)} are left out.")
    return lines


def _show_group(snapshots: Snapshots, group: list[int]) -> list[str]:
    """The frames that these hosts share, and the innermost frame of those that have more."""
    shared = shared_frames([snapshots[host].stack for host in group])
    lines = format_stack(shared)
    innermost = {
        host: snapshots[host].stack[-1]
        for host in group
        if len(snapshots[host].stack) > len(shared)
    }
    for hosts in group_by_value({h: position(f) for h, f in innermost.items()})[:_MOST_STACKS]:
        at = innermost[hosts[0]]
        lines.append(
            f"  Within that, {_subject(hosts, 'is', 'are')} at {at.file}:{at.line}, in {at.function}"
        )
    return lines


def _subject(hosts: list[int], singular: str, plural: str) -> str:
    return f"{name_hosts(hosts)} {singular if len(hosts) == 1 else plural}"
