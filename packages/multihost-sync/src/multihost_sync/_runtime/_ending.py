"""How a host exits when the job has failed, and its last chance to save."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from .._errors import HostFailure
from .._protocol._node import REPLY_TIMEOUT, Node
from .._system import _threads

DEFAULT_GRACE = 30.0  # with `frozen_after`, still under the 100 s after which JAX aborts the job
# Seconds by which two hosts may differ in when they notice a failure, and so begin their grace.
NOTICE_GAP = 3 * REPLY_TIMEOUT


class Rescue(NamedTuple):
    """What `watch(on_failure=, grace=)` was given."""

    save: Callable[[HostFailure], object]
    grace: float


rescue: Rescue | None = None
grace_listeners: list[Callable[[float], object]] = []  # a launcher must wait as long
begun = threading.Event()  # set once a thread is ending this process
_first = threading.Lock()


def set_rescue(new: Rescue) -> None:
    global rescue
    rescue = new
    for listener in grace_listeners:
        listener(new.grace)


def write_to_stderr(text: str) -> None:
    """Write past `sys.stderr`, whose lock a stuck thread may hold."""
    data = text.encode(errors="backslashreplace")
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(2, data) :]


def end_process(node: Node, last_words: str = "", failure: HostFailure | None = None) -> NoReturn:
    """Exit without the barrier at which JAX would wait for the failed host.

    Several threads may see the same failure. The first ends the process, and the others wait here.
    """
    _first.acquire()
    try:
        begun.set()
        started = time.monotonic()
        write_to_stderr(last_words)
        if failure is not None:
            _run_rescue(node, failure)
        # Flush on another thread, because a stuck one may hold a stream's lock for ever.
        _threads.start(lambda: (sys.stdout.flush(), sys.stderr.flush())).wait(REPLY_TIMEOUT)
        if rescue is not None and node.size > 1:
            node.store.spawn(node.store.delete, f"grace/{node.host}").wait(REPLY_TIMEOUT)
        # The others need the coordinator, to learn what happened and while they save.
        if node.host == 0 and node.size > 1:
            time.sleep(REPLY_TIMEOUT / 2 + 2 * node.poll_interval)
            _wait_for_rescues(node, started)
    finally:
        os._exit(1)


def _run_rescue(node: Node, failure: HostFailure) -> None:
    """Call the program's `on_failure`, if it has one, and return when it does or its time is up."""
    if rescue is None:
        return
    save, grace = rescue

    def run() -> None:
        try:
            save(failure)
        except BaseException:
            write_to_stderr(f"multihost-sync: on_failure raised:\n{traceback.format_exc()}")

    # If it hangs while it holds the GIL, no Python thread can exit. This timer needs no GIL.
    faulthandler.dump_traceback_later(grace + REPLY_TIMEOUT, exit=True, file=2)
    if not _threads.start(run).wait(grace):
        write_to_stderr(
            f"multihost-sync: on_failure did not finish in its {grace:g} s on host {node.host}. "
            "Raise grace=, or check that it does not wait for a host that is gone.\n"
        )
    faulthandler.cancel_dump_traceback_later()


def _wait_for_rescues(node: Node, started: float) -> None:
    """Wait for the hosts whose grace is still in the store, unless they are gone or out of time."""
    deadline = time.monotonic() + REPLY_TIMEOUT  # until the store has answered

    def poll() -> None:
        nonlocal deadline
        while graces := node.store.by_host("grace"):
            for host, record in node.store.by_host("gone").items():
                if record["how"] in ("killed", "frozen", "exited"):
                    graces.pop(host, None)
            deadline = started + NOTICE_GAP + max(graces.values()) if graces else 0
            time.sleep(node.poll_interval)

    ended = node.store.spawn(poll)
    while not ended.wait(0.02) and time.monotonic() < deadline:
        pass
