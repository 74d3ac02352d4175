"""This process's part in the job: it joins at the first call, and leaves at exit."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from types import TracebackType
from typing import Any, TypeVar

from .. import _compat
from .._errors import HostFailure
from .._protocol._node import REPLY_TIMEOUT, Node, describe
from .._protocol._verdict import COORDINATOR_DEAD, COORDINATOR_FROZEN, CoordinatorTimer
from .._settings import Settings, from_environment
from .._system import _threads
from .._system._sockets import wait_until_refused
from .._system._store import CoordinatorLost, Store
from . import _ending, _progress
from ._ending import end_process, write_to_stderr
from ._fork import clean_up_forked_children

T = TypeVar("T")

_FIXED_ONCE_JOINED = ("transport", "encrypt", "address", "secret")
_AFTER_CTRL_C = 3.0  # seconds for which an interrupted host 0 keeps the coordinator up


class Session:
    """This host's node in one `jax.distributed` job."""

    def __init__(self) -> None:
        self.client = _compat.client()
        host, size, self._coordinator = _compat.membership()
        self.node = Node(host, size, Store(self._client), _settings(_configured))
        self.node.status.topics["ticks"] = _progress.snapshot
        self.node.status.topics["stacks"] = _progress.snapshot_with_stacks
        self.joining: threading.Event | None = None  # set when the attempt to join has ended
        self._error: Exception | None = None
        self.left = False
        self.interrupted = False

    def start_joining(self) -> threading.Event:
        with _lock:
            if self.joining is None:
                install_exit_hooks()
                tend_forked_children()
                self._error = None
                self.joining = self.node.store.spawn(self._join)
            return self.joining

    def join(self, timeout: float) -> None:
        limit = min(timeout, self.node.settings.frozen_after, threading.TIMEOUT_MAX)
        if not self.start_joining().wait(max(limit, 2 * REPLY_TIMEOUT)):
            raise HostFailure(*COORDINATOR_FROZEN)
        if isinstance(self._error, CoordinatorLost):
            raise HostFailure(*COORDINATOR_DEAD)
        if self._error is not None:
            self.joining = None  # the program may correct its options and try again
            raise self._error

    def _join(self) -> None:
        try:
            _threads.keep_spares()
            self.node.store.spawn(self.node.announce_process)
            self.node.join(self._coordinator)
            self.node.store.spawn(self._report_coordinator_death)
        except Exception as error:
            self._error = error

    def _report_coordinator_death(self) -> None:
        """Name host 0 the moment it dies, since JAX is about to abort this process and will not.

        This watches the coordinator's port. The store cannot tell, because JAX's client stops
        answering as it prepares to abort.
        """
        node = self.node

        def ending() -> bool:
            return node.store.closing.is_set() or self._client() is None

        if node.host and wait_until_refused(self._coordinator, ending):
            node.store.lost = True
            write_to_stderr(f"multihost-sync on host {node.host}: {COORDINATOR_DEAD.text}\n")
            if node.watching:
                end_process(node, failure=HostFailure(*COORDINATOR_DEAD))

    def _client(self) -> Any:
        """The coordinator's client, or None once this session's job has been shut down."""
        return self.client if self.client is _compat.client() else None


_lock = threading.RLock()
_configured: dict[str, Any] = {}
_session: Session | None = None
_in_forked_child = False


def _settings(options: dict[str, Any]) -> Settings:
    return Settings(**from_environment() | options)


def session() -> Session:
    """The session of the present `jax.distributed` job, or of this process alone."""
    global _session
    with _lock:
        if _session is None or _session.client is not _compat.client():
            if _session is not None:
                _session.node.close()
            _session = Session()
        return _session


def joined_node(timeout: float | None = None) -> Node:
    """This host's node, which joins the job now if it has not yet."""
    current = session()
    node = current.node
    if node.size > 1:
        if _in_forked_child:
            raise RuntimeError(
                "multihost-sync was called in a forked child of a host. Call it from the process "
                "that called jax.distributed.initialize."
            )
        if current.left:
            raise RuntimeError("multihost-sync was called after this host had left the job.")
        if not node.joined:
            current.join(timeout or node.settings.timeout)
    return node


def join_in_background() -> None:
    """Start to join, unless that has begun. An error is raised by the next call that waits."""
    client, current = _compat.client(), _session
    if client is None or (current and current.client is client and current.joining):
        return
    current = session()
    if not _in_forked_child and current.node.size > 1 and not current.left:
        current.start_joining()


def wait_on_store(node: Node, work: Callable[[], T]) -> T:
    """Run `work`, which uses the store, on another thread, so that Ctrl-C still works."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except CoordinatorLost:
            outcome.set_exception(HostFailure(*COORDINATOR_DEAD))
        except Exception as error:
            outcome.set_exception(error)

    ended, silence = node.store.spawn(run), CoordinatorTimer()
    while not ended.wait(0.05):
        if silence.seconds(node.store.answers) > max(node.settings.frozen_after, 2 * REPLY_TIMEOUT):
            raise HostFailure(*COORDINATOR_FROZEN)
    return outcome.result()


def tend_forked_children() -> None:
    clean_up_forked_children(_listening_addresses)


def _listening_addresses() -> Sequence[tuple[str, int]]:
    return _session.node.transport.listening if _session and _session.node.joined else ()


def configure(
    *,
    transport: str | None = None,
    encrypt: bool | None = None,
    address: str | None = None,
    secret: str | None = None,
    timeout: float | None = None,
    frozen_after: float | None = None,
    log_after: float | None = None,
) -> None:
    """Set options for this process. Each overrides its variable, such as `MULTIHOST_SYNC_TIMEOUT`.

    The first four must be set before the first call.

    Args:
        transport: "zmq" (the default), or "kv" for the coordinator's store, which opens no port.
        encrypt: whether to encrypt all traffic, or none. By default, all that is not on loopback.
            "kv" cannot encrypt, so between machines it needs False.
        address: the "ip" or "ip:port" to listen on. By default, any free port on the interface
            that reaches the coordinator.
        secret: mixed into the job's key, so that reading the coordinator's store is not enough
            to join.
        timeout: seconds that a call may wait, unless it gives its own. 600 by default, and
            `math.inf` for no deadline.
        frozen_after: seconds of silence after which a host counts as frozen, or a link as down.
            30 by default.
        log_after: seconds between the log lines of a long wait. 30 by default.

    Raises:
        TypeError, ValueError: an option is not valid. Nothing is changed then.
        RuntimeError: one of the first four was changed after this host's first call.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    with _lock:
        settings = _settings(_configured | given)
        if _session is not None:
            for name in _FIXED_ONCE_JOINED:
                changed = getattr(settings, name) != getattr(_session.node.settings, name)
                if changed and _session.joining is not None:
                    raise RuntimeError(
                        f"configure({name}=...) came after this host's first call. Move it earlier."
                    )
            _session.node.settings = settings
        _configured.update(given)


def process_index() -> int:
    """This host's `process_id` in `jax.distributed`, by which the calls and errors name it.

    On TPU slices this can differ from `jax.process_index()`, which `compat` follows. Unlike JAX's
    function, it starts no backend.

    Returns:
        A number from 0 to `process_count() - 1`. It is 0 outside a `jax.distributed` job.
    """
    return _compat.membership()[0]


def process_count() -> int:
    """The number of hosts in the job. Unlike JAX's function, it starts no backend.

    Returns:
        The `num_processes` of `jax.distributed`, or 1 outside such a job.
    """
    return _compat.membership()[1]


def leave(error: BaseException | None, last_words: str = "") -> None:
    """Tell the other hosts that this one has finished, or what it raised."""
    if process_count() == 1 or (current := session()).left:
        return
    node = current.node
    # An error may only be the echo of a peer's failure, as in a device collective. If the watch
    # finds that cause in time, this host stays in the job while it saves.
    may_be_echo = error is not None and node.watching and _ending.rescue is not None
    if _ending.begun.wait(REPLY_TIMEOUT + 2 * node.poll_interval if may_be_echo else 0):
        end_process(node)  # waits for the thread that has begun
    current.left, current.interrupted = True, isinstance(error, KeyboardInterrupt)
    if current.joining is not None:  # a first tick may have started this only just now
        current.joining.wait(REPLY_TIMEOUT)
    try:
        announced = node.store.spawn(_announce_exit, node, error).wait(2 * REPLY_TIMEOUT)
    except RuntimeError:  # Python is exiting, and a host that made no call has no spare thread
        announced = False
        with contextlib.suppress(CoordinatorLost):
            _announce_exit(node, error)
    if error is not None and node.watching:
        end_process(node, last_words, _as_failure(node.host, error))
    if announced and node.joined and node.transport.undelivered():
        # After a clean finish JAX waits for the other hosts anyway, so patience costs nothing.
        limit = REPLY_TIMEOUT if error else min(node.settings.frozen_after, node.settings.timeout)
        node.store.spawn(node.flush, limit).wait(min(limit + REPLY_TIMEOUT, threading.TIMEOUT_MAX))
    node.close()


def _as_failure(host: int, error: BaseException) -> HostFailure:
    if isinstance(error, HostFailure):
        return error
    return HostFailure([host], "raised", f"host {host} raised {describe(error)}")


def _announce_exit(node: Node, error: BaseException | None) -> None:
    last = _progress.snapshot()._replace(finished=True)
    for topic in ("ticks", "stacks"):
        node.status.leave_answer(topic, last)
    node.announce_exit(error)


def _on_shutdown() -> None:
    """Leave before JAX's shutdown waits for hosts that may be waiting for this one."""
    if process_count() == 1 or _in_forked_child:
        return
    error = sys.exception()  # set in a `finally` block, before Python has printed it
    error = None if isinstance(error, SystemExit) else error
    unseen = "".join(traceback.format_exception(error)) if error else ""
    leave(error, unseen)
    if (current := session()).node.absent and current.joining is not None:
        current.node.store.spawn(_skip_hopeless_shutdown, current, unseen)


def _skip_hopeless_shutdown(current: Session, last_words: str) -> None:
    """JAX's exit barrier waits minutes for an absent host and then aborts. Leave sooner."""
    node = current.node
    give_up = time.monotonic() + (_AFTER_CTRL_C if current.interrupted else math.inf)
    while True:
        time.sleep(REPLY_TIMEOUT / 2)
        if _compat.client() is not current.client:
            return
        if (
            node.host != 0
            or time.monotonic() > give_up
            or len(node.store.by_host("gone").keys() | node.absent) == node.size
        ):
            end_process(node, last_words)


def _on_uncaught(
    previous: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    frames: TracebackType | None,
) -> None:
    """Leave now. The `atexit` handler would first wait for the program's other threads."""
    try:
        previous(kind, error, frames)
    finally:
        # A program may also call the hook itself, only to show an exception that it has caught.
        fatal = getattr(sys, "last_value", None) is error
        if fatal and not (hasattr(sys, "ps1") or sys.flags.inspect or _in_forked_child):
            if process_count() == 1 and _ending.rescue is not None:
                end_process(session().node, failure=_as_failure(0, error))
            leave(error)


@functools.cache
def install_exit_hooks() -> None:
    """Done at first use and not at import, since both hooks replace another's function."""
    _compat.before_shutdown(_on_shutdown)
    sys.excepthook = functools.partial(_on_uncaught, sys.excepthook)


@atexit.register  # registered after JAX's own handler, so it runs before that one
def _at_exit() -> None:
    if not _in_forked_child:
        leave(getattr(sys, "last_value", None))


def _after_fork() -> None:
    global _in_forked_child
    _in_forked_child = process_count() > 1


os.register_at_fork(after_in_child=_after_fork)
