"""The side of a call on every host but host 0."""

from __future__ import annotations

import contextlib
import queue
import time
from typing import Any

from .._call import Call
from .._errors import Failure, warn_caller
from .._progress import progress_bar
from .._scheduler import Batches
from ._link import Closed, Link, greet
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
    describe_call,
)
from ._workers import HostWorkers, quick_thread_switches

_TICK = 0.2  # the longest wait, so that the progress bar's clock moves


def follow(call: Call, host: int) -> Batches:
    """Run the chunks that host 0 sends, and yield or raise what its scheduler does."""
    codec = Codec(call)
    inbox: queue.SimpleQueue[object] = queue.SimpleQueue()

    def deliver(message: Any) -> None:
        # Chunks skip the inbox, so that they run even while the caller is busy with a result.
        if isinstance(message, RunChunk):
            workers.submit(message.slot, message.indices, message.items)  # type: ignore[arg-type]
        elif isinstance(message, Recall):
            workers.give_back(message)
        else:
            inbox.put(message)

    try:
        workers = HostWorkers(call, codec, lambda report: link.send(report))
        hello = Hello(describe_call(call), workers.slots)
    except Exception as error:  # sent to host 0, which has every host raise it
        hello = Hello({}, 0, codec.pack_exception(error))
    with GREETING:
        greet(host, hello, source=host)
        start = greet(host, None, source=0)
    if start.error:
        raise codec.unpack_exception(start.error)
    link = Link(start.link, host, 0, deliver)
    link.start()
    try:
        with quick_thread_switches():
            yield from _receive(call, codec, inbox)
    finally:
        workers.drop_waiting()
        link.close()
        link.join(time.monotonic() + GOODBYE_SECONDS)
        workers.close()


def _receive(call: Call, codec: Codec, inbox: queue.SimpleQueue[object]) -> Batches:
    with progress_bar(call) as advance:
        while True:
            message = None
            with contextlib.suppress(queue.Empty):
                message = inbox.get(timeout=_TICK)
            match message:
                case None:
                    advance(0)
                case Progress(count):
                    advance(count)
                case Warning():
                    warn_caller(message)
                case Results(packed):
                    values = {index: codec.unpack(x) for index, x in packed.items()}
                    for index, value in values.items():
                        if type(value) is Failure:
                            raise value.as_error(index)
                    yield values
                case End(None):
                    return
                case End(error) if error:
                    raise codec.unpack_exception(error)
                case Closed(error):
                    raise error or RuntimeError(
                        'Host 0 left this map before its end. With backend="hosts", no host can '
                        "read more results than host 0 does."
                    )
