"""Host 0's side of a call."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import queue
import time
from collections.abc import Iterable, Sequence
from typing import Any

from .._backends import Backend, Died, Event, Finished
from .._call import Call
from .._errors import MapError, describe, warn_caller
from .._run import Item
from .._scheduler import Batches, Scheduler
from ._link import Closed, Link, greet, multihost_sync
from ._protocol import (
    GOODBYE_SECONDS,
    GREETING,
    Codec,
    End,
    Hello,
    Progress,
    Recall,
    Results,
    RunChunk,
    Start,
    describe_call,
)
from ._slots import Slots
from ._workers import HostWorkers, quick_thread_switches

_PROGRESS_SECONDS = 0.2  # between updates of the other hosts' progress bars
_log = logging.getLogger("parallel_dispatch")
_call_numbers = itertools.count()

_Report = Finished | Recall | Closed


def lead(call: Call) -> Batches:
    """Run the scheduler, and tell the other hosts everything that it yields or raises."""
    hosts = Hosts(call)
    patience: float | None = GOODBYE_SECONDS
    try:
        batches = Scheduler(call, lambda _: hosts).run()
        with quick_thread_switches(), contextlib.closing(batches):
            for batch in batches:
                hosts.share(batch)
                yield batch
        hosts.tell_all(End(None))
        patience = None
    except Exception as error:
        pack = hosts.codec.pack if type(error) is MapError else hosts.codec.pack_exception
        hosts.tell_all(End(pack(error)))  # type: ignore[arg-type]
        patience = None
        raise
    finally:
        hosts.disconnect(patience)


def _log_loss(host: int, error: Exception) -> None:
    _log.warning("Going on without host %d: %s", host, error)


class Hosts(Backend):
    """The backend that the scheduler sees. Its slots are the worker threads of all hosts."""

    honours = ("on_error", "device_per_worker", "platform")

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.codec = Codec(call)
        self._inbox: queue.SimpleQueue[tuple[int, _Report]] = queue.SimpleQueue()
        self._links: dict[int, Link] = {}
        self._unreported, self._reported_at = 0, 0.0
        with GREETING:
            slots_by_host = self._gather_hosts()
        # Which item killed a host is known only if the host had no other.
        self._slots = Slots(slots_by_host, may_send_ahead=call.options.retries > 0)
        self.slots = len(self._slots.threads)
        if call.options.retries == 0:
            self.max_chunk = 1

    def _gather_hosts(self) -> dict[int, int]:
        """Meet the other hosts, and link up with those that are alive. Gives their slots."""
        sync, hellos = multihost_sync(), {}
        for host in range(1, sync.process_count()):
            try:
                hellos[host] = greet(host, None, source=host)
            except sync.HostFailure as failure:
                _log_loss(host, failure)
        start, refusal = Start(f"parallel_dispatch {next(_call_numbers)}"), None
        try:
            self._workers = HostWorkers(self.call, self.codec, functools.partial(self._deliver, 0))
            self._check_agreement(hellos)
        except Exception as error:
            start, refusal = start._replace(error=self.codec.pack_exception(error)), error
        for host in hellos:
            with contextlib.suppress(sync.HostFailure):  # its link will report it
                greet(host, start, source=0)
        if refusal:
            raise refusal
        for host in hellos:
            self._links[host] = Link(start.link, 0, host, functools.partial(self._deliver, host))
            self._links[host].start()
        return {0: self._workers.slots} | {host: hello.slots for host, hello in hellos.items()}

    def _check_agreement(self, hellos: dict[int, Hello]) -> None:
        mine = describe_call(self.call) if hellos else {}
        for host, hello in hellos.items():
            if hello.error:
                error = self.codec.unpack_exception(hello.error)
                error.add_note(f"This happened on host {host}.")
                raise error
            if differing := [
                name for name in mine if hello.call.get(name, mine[name]) != mine[name]
            ]:
                raise ValueError(
                    f'With backend="hosts", every host must make the same call, but host {host} '
                    f"differs from host 0 in {' and '.join(differing)}.\nLet the function close "
                    "over a value that is meant to differ between hosts."
                )

    def _deliver(self, host: int, message: _Report) -> None:
        self._inbox.put((host, message))

    def usable_slots(self) -> Iterable[int]:
        return self._slots.free()

    def submit(self, slot: int, indices: Sequence[int], items: Sequence[Item]) -> None:
        host, thread = self._slots.fill(slot)
        pickled: list[Any] = list(map(self._pickle_item, items))
        if host:
            self._links[host].send(RunChunk(thread, indices, pickled))
        else:
            self._workers.submit(thread, indices, pickled)

    def _pickle_item(self, item: Item) -> bytes | str:
        try:
            return self.codec.dumps(item)
        except Exception as error:
            return (
                f"Cannot pickle this item for the other hosts ({describe(error)}).\n"
                "Map over plain data, and create the rest inside the function."
            )

    def wait(self, seconds: float) -> list[Event]:
        for host, thread in self._slots.to_recall():
            self._links[host].send(Recall(thread))
        try:
            host, message = self._inbox.get(timeout=seconds)
        except queue.Empty:
            return []
        if isinstance(message, Finished):
            slot = self._slots.finish((host, message.slot), message.seconds)
            values = list(map(self.codec.unpack, message.values))
            return [message._replace(slot=slot, values=values)]
        if isinstance(message, Recall):
            return [Finished(self._slots.take_back((host, message.slot)), [], [], 0.0)]
        slots = self._slots.remove(host)
        if message.error is None:  # it stopped reading results, which is no fault of its items
            return [Finished(slot, [], [], 0.0) for slot in slots]
        _log_loss(host, message.error)
        # A result can die with its host, so either of a thread's chunks may be the cause. They now
        # run alone, so that a second death is laid on the right one.
        self._slots.may_send_ahead = False
        reason = f"host {host} was lost ({getattr(message.error, 'reason', message.error)})"
        return [Died(slot, reason, None) for slot in slots]

    def note_progress(self, count: int) -> None:
        self._unreported += count
        if self._unreported and time.monotonic() > self._reported_at + _PROGRESS_SECONDS:
            self._report_progress()

    def _report_progress(self) -> None:
        self.tell_all(Progress(self._unreported))
        self._unreported, self._reported_at = 0, time.monotonic()

    def warn(self, warning: Warning) -> None:
        warn_caller(warning)  # first, since a filter may make it the error that all hosts raise
        self.tell_all(warning)

    def share(self, results: dict[int, Any]) -> None:
        """Send the next results to the other hosts."""
        if self._links:
            self.tell_all(Results({index: self.codec.pack(x) for index, x in results.items()}))

    def tell_all(self, message: object) -> None:
        for link in self._links.values():
            link.send(message)

    def close(self) -> None:
        self._workers.close()
        self._report_progress()

    def disconnect(self, patience: float | None) -> None:
        """Close the links, and wait for the other hosts to have read them."""
        for link in self._links.values():
            link.close()
        deadline = None if patience is None else time.monotonic() + patience
        for link in self._links.values():
            link.join(deadline)
