"""What worker processes and Ray actors share: the life of a worker in one call."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import jax

from .._call import Call
from .._errors import SharedStateError
from .._run import Item
from .._shipping import (
    Job,
    MappedArrays,
    Packer,
    Place,
    Reply,
    Variables,
    pack_chunk,
    pack_job,
    unpack_reply,
    with_state,
)
from ._base import Backend, Died, Event, Finished, Started, refuse_tracers
from ._pool import Pool, Worker, WorkerLost

_GRACE = 0.1  # seconds for a busy worker to finish when a call ends early, before it is killed
_PATIENCE = 5.0  # seconds for which a chunk waits for its own worker to start
_START_TRIES = 3
_ON_CPU = (
    "A worker holds an accelerator, but JAX found none there and computes on the CPU. Install "
    "JAX's plugin for it on that machine, or leave it out of gpu_per_worker= and resources=."
)


@dataclasses.dataclass(eq=False)
class _Lease:
    """A worker's state in one call."""

    worker: Worker
    since: float
    has: dict[Place, bytes] = dataclasses.field(default_factory=dict)  # digests of variables
    had: dict[Place, bytes] = dataclasses.field(default_factory=dict)  # before its last chunk
    surroundings: object = None  # of the job that it has
    loaded: bool = False  # it has the job
    busy: bool = True  # a reply is due
    mid_message: bool = False  # if Ctrl-C leaves this set, the pipe cannot be used again


def _surroundings(call: Call) -> object:
    """What a job brings, and may change before the call ends."""
    if not call.is_live:
        return call.own_generators
    return dict(os.environ), os.getcwd(), list(sys.path)


class Remote(Backend):
    """A backend of `Worker`s. A subclass sets `slots`, and fills in the abstract methods."""

    pool: ClassVar[Pool]
    mapped_arrays: ClassVar[MappedArrays]

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        refuse_tracers(call, f"backend={call.options.backend!r}")
        self._variables = Variables(self.mapped_arrays)
        self._revision = call.revision
        self._shared_code: dict[bytes, Any] = {}
        self._pack_job()
        self._chunk_code: dict[int, dict[bytes, Any]] = {}
        self._leases: dict[int, _Lease] = {}
        self._unsent: dict[int, bytes] = {}
        self._needed: dict[int, Variables] = {}  # for the unsent chunks
        self._events: list[Event] = []
        self._failed_starts = 0
        self._has_warned = False

    def _pack_job(self) -> None:
        job, packer, self._stamps = pack_job(self.call, self._variables)
        self._shared_code |= packer.sent
        self._in_job, self._wanted_then = dict(self._variables.digests), set(Variables.wanted)
        self._surroundings = _surroundings(self.call)
        self._job = self.prepare(job, packer.arrays)

    @abc.abstractmethod
    def prepare(self, job: Job, arrays: list[jax.Array]) -> Any:
        """What each worker's `begin` is given. `arrays` are those in `job.arrays`."""

    @abc.abstractmethod
    def kind(self, slot: int) -> Hashable:
        """What a kept worker must have been started with, to serve in this slot."""

    @abc.abstractmethod
    def start(self, slot: int) -> Worker: ...

    @abc.abstractmethod
    def ready(self, workers: list[Any], seconds: float) -> list[Any]:
        """Those of the workers that have replied or died, after waiting up to `seconds`."""

    def check_waiting(self, workers: list[Any]) -> None:
        """Raise if there is no point in waiting any longer for these workers to start."""

    def submit(self, slot: int, indices: Sequence[int], items: Sequence[Item]) -> None:
        packer = Packer(self.mapped_arrays)
        self._unsent[slot] = pack_chunk(self.call, indices, items, packer)
        self._chunk_code[slot] = packer.sent
        if self._revision != self.call.revision:
            self._revision, self._variables = self.call.revision, Variables(self.mapped_arrays)
            if _surroundings(self.call) != self._surroundings:
                self._pack_job()
        self._variables.add(packer.callables)
        self._needed[slot] = self._variables
        self._dispatch()

    def _dispatch(self) -> None:
        """Start the workers that are needed, and send each chunk whose worker is ready."""
        leases = self._leases
        for slot in list(self._unsent):
            if slot not in leases:
                worker = self.pool.lease(self.kind(slot), self._stamps, lambda: self.start(slot))  # noqa: B023
                leases[slot] = _Lease(worker, time.monotonic())
                self._begin(leases[slot])
            if not leases[slot].loaded and time.monotonic() > leases[slot].since + _PATIENCE:
                # A full cluster may never start this worker, so swap it for one that is idle.
                for other, lease in leases.items():
                    if not lease.busy and other not in self._unsent:
                        leases[slot], leases[other] = lease, leases[slot]
                        break
            lease = leases[slot]
            if not lease.busy and lease.surroundings is not self._surroundings:
                self._begin(lease)
            if not lease.busy:
                chunk = self._with_missing_state(slot)
                lease.busy = lease.mid_message = True
                lease.worker.run(chunk)
                lease.mid_message = False
                self._events.append(Started(slot))

    def _begin(self, lease: _Lease) -> None:
        lease.has, lease.busy, lease.mid_message = dict(self._in_job), True, True
        lease.loaded, lease.surroundings = False, self._surroundings
        lease.worker.begin(self._job)
        lease.mid_message = False

    def _with_missing_state(self, slot: int) -> bytes:
        """Take a slot's unsent chunk, and add the variables that its worker lacks."""
        chunk, variables, lease = self._unsent.pop(slot), self._needed.pop(slot), self._leases[slot]
        lease.had = lease.has
        if variables.digests.items() <= lease.has.items():
            return chunk
        missing = [x for x, digest in variables.digests.items() if lease.has.get(x) != digest]
        packer = Packer(self.mapped_arrays)
        chunk = with_state(chunk, variables.pack(missing, packer), packer)
        self._shared_code |= packer.sent
        lease.has = lease.has | variables.digests
        return chunk

    def wait(self, seconds: float) -> list[Event]:
        slots = {lease.worker: slot for slot, lease in self._leases.items()}
        for worker in self.ready(list(slots), 0 if self._events else seconds):
            self._receive(slots[worker])
        self._dispatch()
        self.check_waiting(list(slots))
        events, self._events = self._events, []
        return events

    def _receive(self, slot: int) -> None:
        lease = self._leases[slot]
        lease.mid_message = True
        try:
            message = lease.worker.receive()
        except WorkerLost as lost:
            self.kill(slot)
            if lease.loaded and lease.busy:
                self._events.append(Died(slot, lost.reason, lost.index))
            elif not lease.worker.has_worked:
                self._failed_starts += 1
                if self._failed_starts >= _START_TRIES * self.slots:
                    raise RuntimeError(
                        f"Workers keep dying before they run any item: {lost.reason}.\nCheck that "
                        "the function's modules can be imported in a new process."
                    ) from None
            return
        lease.mid_message = False
        start = time.perf_counter()
        reply = self._unpack(slot, message)
        if not reply.is_answer:
            return
        lease.busy, values = False, reply.values
        Variables.wanted.update(reply.lacks)
        if lease.loaded:
            if not reply.has_unpacked:
                lease.has = lease.had
            seconds = reply.seconds + time.perf_counter() - start
            self._events.append(Finished(slot, values, reply.durations, seconds))
            if reply.wastes_accelerator and not self._has_warned:
                self._has_warned = True
                self.warn(RuntimeWarning(_ON_CPU))
        elif reply.lacks:
            if not self._wanted_then.issuperset(reply.lacks):
                self._pack_job()
            self._begin(lease)
        elif values:
            if isinstance(values[0].error, SharedStateError):
                raise values[0].error
            raise RuntimeError(
                f"A worker cannot unpickle the function or its arguments: it {values[0].summary}"
                f"\n\nIn the worker:\n{values[0].traceback}"
            ) from values[0].error
        else:
            lease.loaded = lease.worker.has_worked = True
            self._failed_starts = 0

    def _unpack(self, slot: int, message: bytes) -> Reply:
        return unpack_reply(message, self._shared_code | self._chunk_code.get(slot, {}))

    def kill(self, slot: int) -> None:
        self.pool.give_back(self._leases.pop(slot).worker, reusable=False)

    def close(self) -> None:
        if sys.is_finalizing():  # an unfinished iterator; its workers end with this process
            return
        leases = list(self._leases.values())
        try:
            self._await_answers(time.monotonic() + _GRACE)
        finally:
            for lease in leases:
                if reusable := not (lease.busy or lease.mid_message):
                    lease.worker.end()
                self.pool.give_back(lease.worker, reusable)
            self._job, self._leases = None, {}  # a MapError may keep this object
            self._variables, self._needed = Variables(self.mapped_arrays), {}

    def _await_answers(self, deadline: float) -> None:
        """Let busy workers finish, so that they can be kept. Their results are not wanted."""
        while (left := deadline - time.monotonic()) > 0:
            due = {x.worker: i for i, x in self._leases.items() if x.busy and not x.mid_message}
            if not due:
                return
            for worker in self.ready(list(due), left):
                lease = self._leases[due[worker]]
                lease.mid_message = True
                with contextlib.suppress(WorkerLost):
                    lease.busy = not self._unpack(due[worker], worker.receive()).is_answer
                    lease.mid_message = False

    @classmethod
    def shutdown(cls) -> None:
        cls.pool.shutdown()
