"""Backends that run in the caller's process."""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import ctypes
import functools
import queue
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import ClassVar

import jax
from pytree_types import ConfigVar

from .._arrays import PyTree, replace_arrays, uncommitted_copy
from .._call import Call
from .._compat import thread_config
from .._errors import Failure
from .._run import Item, ItemFunction, bind, config_vars, run_chunk, wait_for
from .._snapshots import CopyPolicy
from ._base import Backend, Event, Finished, refuse_tracers
from ._hardware import cpu_count, local_devices

_Chunk = tuple[Sequence[int], Sequence[Item]]
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Serial(Backend):
    """One item at a time in the calling thread, where a debugger and Ctrl-C reach it."""

    honours = ("on_error",)
    copy_policy = "never"
    max_chunk = 1

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._own, self._run = call.own_generators, _item_function(call)

    def submit(self, slot: int, indices: Sequence[int], items: Sequence[Item]) -> None:
        if self._own is not self.call.own_generators:
            self._own, self._run = self.call.own_generators, _item_function(self.call)
        self._next = indices[0], items[0]

    def wait(self, seconds: float) -> list[Event]:
        start = time.perf_counter()
        try:
            value = self._run(*self._next)
        except (Exception, SystemExit) as error:
            value = Failure.raised(error)
        took = time.perf_counter() - start
        return [Finished(0, [value], [took], took)]


class Threads(Backend):
    """Threads of its own for each call, so that a nested map never waits for a free one."""

    honours: ClassVar[tuple[str, ...]] = ("on_error", "device_per_worker", "platform")
    copy_policy: ClassVar[CopyPolicy] = "if_reused"

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        options = call.options
        refuse_tracers(call, f"backend={options.backend!r}")
        self.devices = local_devices(options) if options.device_per_worker else []
        self.slots = options.workers or len(self.devices) or cpu_count()
        has_mesh = not (self.devices or jax.sharding.get_abstract_mesh().empty)
        self.mesh = jax.sharding.get_mesh() if has_mesh else None
        self._inboxes: dict[int, queue.SimpleQueue[_Chunk | None]] = {}
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._config, self._settings = jax.config.values, ConfigVar.active()
        self._context = contextvars.copy_context()

    def submit(self, slot: int, indices: Sequence[int], items: Sequence[Item]) -> None:
        if slot not in self._inboxes:
            inbox: queue.SimpleQueue[_Chunk | None] = queue.SimpleQueue()
            run = self._context.copy().run
            # A daemon, since a running item cannot be stopped and must not hold up Ctrl-C.
            thread = threading.Thread(
                target=run, args=(self._serve, slot, iter(inbox.get, None)), daemon=True
            )
            self._inboxes[slot] = inbox
            try:
                thread.start()
            except RuntimeError:  # Python 3.12 starts no thread once the main one has ended
                del self._inboxes[slot]
                self._serve(slot, [(indices, items)])
                return
            _threads.add(thread)
        self._inboxes[slot].put((indices, items))

    def item_function(self) -> ItemFunction:
        """What one worker thread calls for each item."""
        call = self.call
        if not self.devices:
            return _item_function(call)
        # Copied with the first item, so that running out of device memory is that item's failure.
        shared = functools.cache(lambda: _on_default_device(call.shared))
        run = bind(call.guarded(), call.argnums, shared)
        return _timeable(call, lambda index, item: _stackable(run(index, _on_default_device(item))))

    def report(self, event: Finished) -> None:
        """Pass on a finished chunk, from a worker thread."""
        self._events.put(event)

    def _serve(self, slot: int, chunks: Iterable[_Chunk]) -> None:
        keep_going = self.call.options.on_error == "return"
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.suppress(SystemExit))  # from `_stop_abandoned_items`
            stack.enter_context(thread_config(self._config))
            stack.enter_context(config_vars(self._settings))
            if self.mesh is not None:
                stack.enter_context(jax.set_mesh(self.mesh))
            if self.devices:
                stack.enter_context(jax.default_device(self.devices[slot]))
            own, run = self.call.own_generators, self.item_function()
            for indices, items in chunks:
                if own is not self.call.own_generators:
                    own, run = self.call.own_generators, self.item_function()
                start = time.perf_counter()
                values, durations = run_chunk(run, indices, items, keep_going)
                wait_for(values[-1])  # or JAX's asynchronous dispatch would make chunks look quick
                self.report(Finished(slot, values, durations, time.perf_counter() - start))

    def wait(self, seconds: float) -> list[Event]:
        try:
            return [self._events.get(timeout=seconds)]
        except queue.Empty:
            return []

    def close(self) -> None:
        for inbox in list(self._inboxes.values()):
            inbox.put(None)


def _item_function(call: Call) -> ItemFunction:
    return _timeable(call, bind(call.guarded(), call.argnums, lambda: call.shared))


def _timeable(call: Call, run: ItemFunction) -> ItemFunction:
    """A checkpoint records each item's time, which must include what JAX has only dispatched."""
    if call.options.checkpoint is None:
        return run
    return lambda index, item: wait_for(run(index, item))


def _on_default_device(tree: PyTree) -> PyTree:
    """JAX computes where its committed inputs are, whatever the default device."""
    return replace_arrays(tree, lambda x: True, uncommitted_copy)


def _stackable(result: PyTree) -> PyTree:
    """Arrays that are committed to different devices cannot be stacked, or used together."""
    return replace_arrays(result, lambda x: x.committed, uncommitted_copy)


@atexit.register  # after JAX's own handler, so it runs before that one
def _stop_abandoned_items() -> None:
    """An item that is still inside JAX as Python exits would crash the process."""
    running = [thread for thread in _threads if thread.is_alive()]
    for thread in running:
        ident, error = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)
    deadline = time.monotonic() + 1
    for thread in running:
        thread.join(max(0.0, deadline - time.monotonic()))
