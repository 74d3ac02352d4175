"""Notices that ticks have stopped, and tells every host why.

A host looks only at its own ticks until it has been idle for `stall_after` seconds, so the traffic
does not grow with the number of steps. Then one idle host is elected to ask all the hosts for their
ticks and stacks. It publishes its report in the store, where the others poll for it.
"""

from __future__ import annotations

import hashlib
import logging
import math
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

from .._errors import HostFailure
from .._protocol._node import REPLY_TIMEOUT, Node
from .._protocol._verdict import Verdict
from . import _progress
from ._diagnosis import Snapshots, diagnose, stalled_seconds
from ._ending import end_process, write_to_stderr
from ._progress import Snapshot
from ._stacks import place

logger = logging.getLogger("multihost_sync")

OnStall = Literal["log", "exit"]
_ANSWER_TIMEOUT = 1.2 * REPLY_TIMEOUT  # a host also needs time to sample its stack
_TAKE_OVER_AFTER = 3.0  # seconds for the elected host to publish, before another does


class _Report(NamedTuple):
    """The outcome of the latest inspection. One that finds nothing new keeps the last text."""

    inspection: int = 0
    next_in: float = 0.0  # seconds before another inspection could find anything
    serial: int = 0  # rises with each text that is to be shown
    text: str = ""
    fatal: bool = False  # whether on_stall="exit" ends the job
    state: str = ""  # a digest of the ticks and places that the text describes
    seconds: float = 0.0
    hosts: Sequence[int] = ()  # those that hold the job up


class StallWatch:
    """One host's watch for stalls. `run` is its background thread."""

    def __init__(self, node: Node, stall_after: float, on_stall: OnStall) -> None:
        self._node, self.stall_after, self.on_stall = node, stall_after, on_stall
        self._last = _Report()
        self._next_inspection = 0.0
        self._take_over_at = math.inf

    def change(self, stall_after: float, on_stall: OnStall) -> None:
        self.stall_after, self.on_stall = stall_after, on_stall
        self._next_inspection = 0.0

    def run(self) -> None:
        node = self._node
        while not node.store.closing.wait(min(max(node.poll_interval, 0.1), 0.3)):
            if node.size == 1:
                if self._is_due():
                    self._accept(self._inspect({0: _progress.snapshot_with_stacks()}))
            elif (found := node.store.get("stall/report")) and found[0] > self._last.inspection:
                self._accept(_Report(*found))
            elif self._is_due() and self._is_elected():
                report = self._inspect(self._gather())
                node.store.put("stall/report", report)
                node.store.delete(f"stall/inspector/{report.inspection - 2}")
                self._accept(report)

    def _is_due(self) -> bool:
        idle = _progress.idle_seconds() >= self.stall_after
        return idle and time.monotonic() >= self._next_inspection

    def _is_elected(self) -> bool:
        node, now = self._node, time.monotonic()
        self._take_over_at = min(self._take_over_at, now + _TAKE_OVER_AFTER)
        elected = node.store.claim(f"stall/inspector/{self._last.inspection + 1}", node.host)
        return elected == node.host or now > self._take_over_at

    def _gather(self) -> Snapshots:
        node = self._node
        answers = node.status.ask(range(node.size), "stacks", _ANSWER_TIMEOUT)
        snapshots = {host: Snapshot.from_plain(answer) for host, answer in answers.items()}
        if node.host not in snapshots:
            snapshots[node.host] = _progress.snapshot_with_stacks()
        for host, each in snapshots.items():
            if each.finished:  # it took this snapshot as it left
                since = max(time.time() - each.wall_time, 0)
                ages = [age + since for age in each.ages]
                snapshots[host] = each._replace(ages=ages, idle=each.idle + since)
        return snapshots

    def _inspect(self, snapshots: Snapshots) -> _Report:
        last, limit = self._last, self.stall_after
        nothing_new = last._replace(inspection=last.inspection + 1, next_in=limit)
        if (seconds := stalled_seconds(snapshots)) < limit:
            return nothing_new._replace(next_in=limit - seconds)
        if seconds == math.inf:  # a host that has finished is behind by more than the recent ticks
            seconds = _progress.idle_seconds()
        diagnosis = diagnose(snapshots, range(self._node.size))
        states = [
            (host, each.ticks, each.moving or place(each.stack))
            for host, each in sorted(snapshots.items())
        ]
        state = hashlib.sha256(ascii((diagnosis.cause, states)).encode()).hexdigest()
        repeated = state == last.state
        if repeated and seconds < 1.8 * last.seconds:  # a long stall is logged less and less often
            return nothing_new
        ticks = max(each.ticks for each in snapshots.values())
        fatal = {
            "behind": True,
            "silent": ticks > 0 and repeated,  # parts of a compile hold the GIL for a while
            "odd stack": ticks > 0,  # before the first tick, the hosts are still starting up
            "devices": ticks > 1 and repeated,  # the first step may be slow on the devices too
            "no one": False,
        }[diagnosis.cause]
        text = f"the job has made no progress for {seconds:.1f} s, and {diagnosis.text}"
        inspection, serial = last.inspection + 1, last.serial + 1
        return _Report(inspection, limit, serial, text, fatal, state, seconds, diagnosis.hosts)

    def _accept(self, report: _Report) -> None:
        # Reports are read even while the watch is off, so that an old one is not shown later.
        is_new = report.serial > self._last.serial and self.stall_after < math.inf
        self._last, self._take_over_at = report, math.inf
        self._next_inspection = time.monotonic() + min(report.next_in, self.stall_after)
        if is_new and report.fatal and self.on_stall == "exit":
            self._exit(Verdict(list(report.hosts), "late", report.text))
        elif is_new:
            logger.warning("%s", report.text[0].upper() + report.text[1:])

    def _exit(self, verdict: Verdict) -> None:
        node = self._node
        write_to_stderr(f"multihost-sync: ending host {node.host}, because {verdict.text}\n")
        if node.size > 1:
            # Every host must read the report before any exits, which would break their collectives.
            # One that misses it then gives this cause, and does not call the first to exit dead.
            node.store.spawn(node.store.claim, "ending", verdict)
            time.sleep(REPLY_TIMEOUT / 2)
        end_process(node, failure=HostFailure(*verdict))
