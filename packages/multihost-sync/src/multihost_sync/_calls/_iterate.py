"""`iterate`: a loop over data that all hosts end together.

Before a host hands out a batch, it loads the next one, and a background thread tells the others
whether there was one. That round takes place during the step, so its answer is ready in time. The
loader itself runs on the caller's thread, with the caller's mesh and settings.
"""

from __future__ import annotations

import itertools
import queue
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from pytree_types import MISSING

from .._codec import decode, encode
from .._errors import CallMismatch, HostFailure, name_hosts
from .._protocol._call import EVERYONE, Call
from .._protocol._node import REPLY_TIMEOUT, describe
from .._protocol._tree import group_tree
from .._protocol._verdict import blame
from .._runtime._stacks import call_program
from .._runtime._ticks import tick
from .._system import _threads
from ._group import WORLD

T = TypeVar("T")

# What a host reports, unless it has a batch: {"how": "raised", "error": text}, or one of these.
_Report = dict[str, str]
_ENDED: _Report = {"how": "ended"}
_LEFT: _Report = {"how": "left"}


def iterate(
    batches: Iterable[T], *, fill: Any = MISSING, timeout: float | None = None
) -> Iterator[T]:
    """Yield this host's batches, end the loop on all hosts together, and `tick` once a step.

    Every host must run the loop, and leave it at the same step if it does so early. `batches` is
    read one batch ahead, so it must not overwrite a batch to make the next.

    Args:
        batches: this host's data. The hosts may have different numbers of batches.
        fill: what to yield once this host has run out, while another has not. Without it, the loop
            ends as soon as any host runs out.
        timeout: seconds to wait for the other hosts' next batch, or `math.inf`. By default, the one
            from `configure`.

    Yields:
        As many items on every host.

    Raises:
        Exception: whatever this host's `batches` raised, after the batches before it.
        HostFailure: at that same step, if another host's `batches` raised. Also if a host died,
            froze or is late, or a link is down.
        CallMismatch: the hosts made different calls, or another left the loop early.

    >>> list(iterate("abc"))
    ['a', 'b', 'c']
    """
    options = {} if fill is MISSING else {"fill": True}
    with WORLD._call("iterate", "", timeout, **options) as opening:
        opening.exchange(dict)
    if opening.node.size == 1:
        for batch in batches:
            tick()
            yield batch
        return
    loader, agreement = _Loader(batches), _Agreement(opening)
    try:
        batch, report = loader.load()
        agreement.propose(report)
        for step in itertools.count():
            reports = agreement.outcome()
            if reports and _is_over(reports, loader, opening, step, fills=fill is not MISSING):
                agreement.close(None)
                return
            item = batch if report is None else fill
            batch, report = loader.load()
            agreement.propose(report)
            tick()
            yield item
    finally:
        agreement.close(_LEFT)


def _is_over(
    reports: dict[int, _Report], loader: _Loader, opening: Call, step: int, *, fills: bool
) -> bool:
    """Whether the loop ends before this step, given the reports of the hosts with no batch."""
    raised = {host: report for host, report in reports.items() if report["how"] == "raised"}
    if loader.error is not None and opening.node.host in raised:
        raise loader.error
    if verdict := blame(raised):
        message = f"iterate(): loading batch {step} failed: {verdict.text}"
        raise HostFailure(verdict.hosts, verdict.reason, message)
    if left := [host for host, report in reports.items() if report == _LEFT]:
        raise CallMismatch(
            f"iterate() at {opening.line}: {name_hosts(left)} left the loop early, by a break or "
            "an exception.\nEvery host must leave it at the same step: decide with "
            "all_reduce(stop, 'any')."
        )
    return not fills or len(reports) == opening.node.size


class _Loader:
    """This host's batches. Their end, or an error, is repeated and not raised."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches
        self._iterator: Iterator[Any] | None = None
        self._last_report: _Report | None = None
        self.error: Exception | None = None

    def load(self) -> tuple[Any, _Report | None]:
        """The next batch and None, or None and the reason why there is no batch."""
        if self._last_report is None:
            try:
                if self._iterator is None:
                    self._iterator = call_program(iter, self._batches)
                return call_program(next, self._iterator), None
            except StopIteration:
                self._last_report = _ENDED
            except Exception as error:
                self.error = error
                self._last_report = {"how": "raised", "error": describe(error)}
        return None, self._last_report


class _Agreement:
    """Exchanges the hosts' reports on a background thread, in a group that only this loop uses."""

    def __init__(self, opening: Call) -> None:
        self._opening = opening
        node = opening.node
        self._group = group_tree(f"iterate {opening.number}", None, node.host, node.size)
        self._proposals: queue.SimpleQueue[tuple[_Report | None, bool]] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[dict[int, _Report] | Exception] = queue.SimpleQueue()
        _threads.start(self._run)

    def propose(self, report: _Report | None) -> None:
        self._proposals.put((report, False))

    def outcome(self) -> dict[int, _Report]:
        """Wait for the round of the oldest proposal, and return the hosts' reports."""
        outcome = self._outcomes.get()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self, last_report: _Report | None) -> None:
        """End the thread, after one more round if there is a report. Only the first call counts."""
        self._proposals.put((last_report, True))

    def _run(self) -> None:
        try:
            report, is_last = self._proposals.get()
            while not is_last:
                self._outcomes.put(self._exchange(report))
                report, is_last = self._proposals.get()
            # If an exception is ending this host, the pause lets the others name that as the cause.
            if report is not None and not self._opening.node.store.closing.wait(REPLY_TIMEOUT / 2):
                self._exchange(report)
        except Exception as error:
            self._outcomes.put(error)

    def _exchange(self, report: _Report | None) -> dict[int, _Report]:
        opening = self._opening
        with Call(opening.node, self._group, "iterate()", opening.line, opening.timeout) as call:
            if report is None:
                return call.exchange(dict, decode)
            others = call.exchange(lambda: {EVERYONE: encode(report)}, decode)
            return others | {opening.node.host: report}
