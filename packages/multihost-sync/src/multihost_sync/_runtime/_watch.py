"""`watch`: end the whole job when one host fails, wherever the others are."""

from __future__ import annotations

import contextlib
import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any, get_args

from .._errors import HostFailure
from .._protocol._node import REPLY_TIMEOUT, Node
from .._protocol._tree import hosts_to_probe
from .._protocol._verdict import COORDINATOR_FROZEN, CoordinatorTimer, SilenceTimer, Verdict, blame
from .._settings import check_seconds
from . import _ending, _progress
from ._ending import DEFAULT_GRACE, Rescue, end_process
from ._session import install_exit_hooks, joined_node, wait_on_store
from ._stall import OnStall, StallWatch

_LONGEST_GRACE = 86_400
# Each is kept alive by its own thread, which ends when its node closes.
_stall_watches: weakref.WeakValueDictionary[Node, StallWatch] = weakref.WeakValueDictionary()


def watch(
    *,
    timeout: float | None = None,
    stall_after: float | None = None,
    on_stall: OnStall = "log",
    on_failure: Callable[[HostFailure], object] | None = None,
    grace: float | None = None,
) -> None:
    """From now on, exit with status 1 as soon as any host raises, dies or freezes, and name it.

    This works while the main thread is stuck in a device collective. The exit is abrupt: no
    `finally` block or `atexit` handler runs. A host that simply finishes ends no one. Call it on
    every host, after `jax.distributed.initialize`. In a single process there is only the stall and
    the uncaught exception to watch for.

    Args:
        timeout: seconds to wait for the coordinator. It does not wait for the other hosts.
        stall_after: seconds without progress, as counted by `tick`, after which every host names
            the hosts that are behind and shows their Python stacks. If none is behind, it shows
            the hosts' stacks in groups, with the odd one first. A later `watch` may change the
            limit, and `math.inf` turns it off.
        on_stall: "log" writes that as a warning on the logger "multihost_sync". "exit" writes it to
            stderr and ends every host with status 1. A pause that all hosts make at the same
            place, such as a compile or a checkpoint, is only logged.
        on_failure: called once with a `HostFailure` before that exit, for instance to save. It runs
            on a thread of its own, on every host that still can, and must not need a host that is
            gone. A later `watch` keeps it, unless it gives another.
        grace: seconds that `on_failure` may take, 30 by default. The process then exits anyway.

    Raises:
        TypeError, ValueError: an argument is not valid.
        HostFailure: the coordinator does not answer.
    """
    if timeout is not None:
        timeout = check_seconds("timeout", timeout)
    if stall_after is not None:
        stall_after = check_seconds("stall_after", stall_after)
    if not isinstance(on_stall, str) or on_stall not in get_args(OnStall):
        raise ValueError(f"on_stall must be 'log' or 'exit', got {on_stall!r}.")
    if on_stall == "exit" and stall_after is None:
        raise ValueError("on_stall='exit' needs a limit. Pass stall_after=, in seconds.")
    rescue = _checked_rescue(on_failure, grace)
    node = joined_node(timeout)
    if rescue is not None:
        _ending.set_rescue(rescue)
        install_exit_hooks()
        if node.size > 1:  # host 0 keeps the coordinator up for this long
            wait_on_store(node, lambda: node.store.put(f"grace/{node.host}", rescue.grace))
    if node.size > 1 and not node.watching:
        node.watching = True
        node.store.spawn(_watch_coordinator, node, node.store.spawn(_watch_hosts, node))
    if stall_after is not None:
        _progress.restart_clock()
        if (running := _stall_watches.get(node)) is not None:
            running.change(stall_after, on_stall)
        else:
            _stall_watches[node] = started = StallWatch(node, stall_after, on_stall)
            node.store.spawn(started.run)


def _checked_rescue(
    on_failure: Callable[[HostFailure], object] | None, grace: float | None
) -> Rescue | None:
    """The callback and its time, if either is given. The other stays as it was."""
    if on_failure is None and grace is None:
        return None
    before = _ending.rescue
    if on_failure is None:
        if before is None:
            raise ValueError(f"grace={grace!r} is the time for a callback. Pass on_failure= too.")
        on_failure = before.save
    _check_callback(on_failure)
    if grace is None:
        grace = DEFAULT_GRACE if before is None else before.grace
    if check_seconds("grace", grace) > _LONGEST_GRACE:
        raise ValueError(f"grace must be at most {_LONGEST_GRACE:,} seconds, got {grace!r}.")
    return Rescue(on_failure, float(grace))


def _check_callback(on_failure: Any) -> None:
    """A mistake must show now, and not when there is work to save."""
    try:
        with contextlib.suppress(ValueError):  # some built-in functions have no signature
            inspect.signature(on_failure, follow_wrapped=False).bind("error")
    except TypeError:
        raise TypeError(
            f"on_failure must be a function that takes the error, got {on_failure!r}. "
            "Try on_failure=lambda error: save()."
        ) from None


def _watch_hosts(node: Node) -> None:
    """Probe this host's share of the others, and end the process when any host has failed."""
    silence = SilenceTimer(node.poll_interval)
    node.store.put(f"watch/{node.host}", True)
    watchers: dict[int, bool] = {}
    while not node.store.closing.wait(node.poll_interval):
        gone = node.store.by_host("gone")
        if verdict := blame({h: record for h, record in gone.items() if record["how"] != "exited"}):
            _end(node, Verdict(*node.store.claim("ending", verdict)))
        if len(watchers) < node.size:
            watchers = node.store.by_host("watch")
        neighbours = hosts_to_probe(node.host, range(node.size), watchers.keys() - gone.keys())
        health = node.probe([host for host in neighbours if host not in gone], REPLY_TIMEOUT / 2)
        for host in silence.longer_than(node.settings.frozen_after, health):
            node.store.claim(f"gone/{host}", {"how": "frozen"})


def _watch_coordinator(node: Node, hosts_watch_ended: threading.Event) -> None:
    """This needs its own thread, because a frozen coordinator blocks `_watch_hosts`."""
    silence = CoordinatorTimer()
    while not node.store.closing.wait(0.1) and not hosts_watch_ended.is_set():
        limit = node.settings.frozen_after + REPLY_TIMEOUT + node.poll_interval
        if silence.seconds(node.store.answers) > limit:
            _end(node, COORDINATOR_FROZEN)


def _end(node: Node, verdict: Verdict) -> None:
    last_words = f"multihost-sync: ending host {node.host}, because {verdict.text}\n"
    end_process(node, last_words, HostFailure(*verdict))
