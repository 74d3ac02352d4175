"""Background work that can also start while Python exits.

From version 3.12, Python refuses to start a thread in an `atexit` handler. A few spare threads are
started beforehand, and take the work then.
"""

from __future__ import annotations

import functools
import queue
import threading
from collections.abc import Callable

_SPARES = 4
_waiting: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()


@functools.cache
def keep_spares() -> None:
    for _ in range(_SPARES):
        threading.Thread(target=_serve, name="multihost-sync", daemon=True).start()


def start(work: Callable[[], object]) -> threading.Event:
    """Run `work` on a daemon thread. The event is set when it has ended."""
    ended = threading.Event()

    def run() -> None:
        try:
            work()
        finally:
            ended.set()

    try:
        threading.Thread(target=run, name="multihost-sync", daemon=True).start()
    except RuntimeError:
        if not keep_spares.cache_info().currsize:
            raise
        _waiting.put(run)
    return ended


def in_background() -> bool:
    """Whether this thread is one of this package's own."""
    return threading.current_thread().name == "multihost-sync"


def _serve() -> None:
    while True:
        _waiting.get()()
