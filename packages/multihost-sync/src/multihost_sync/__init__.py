"""Exact values between JAX hosts, and faults that name their host."""

from . import compat, testing
from ._calls._group import WORLD as _WORLD
from ._calls._group import Group
from ._calls._iterate import iterate
from ._errors import CallMismatch, HostFailure, SyncError, ValueNotSent, ValuesDiffer
from ._runtime._session import configure, process_count, process_index
from ._runtime._ticks import HostPace, stragglers, tick
from ._runtime._watch import watch

barrier = _WORLD.barrier
broadcast = _WORLD.broadcast
all_gather = _WORLD.all_gather
gather = _WORLD.gather
scatter = _WORLD.scatter
all_reduce = _WORLD.all_reduce
assert_equal = _WORLD.assert_equal
assert_replicas_agree = _WORLD.assert_replicas_agree
run_on_leader = _WORLD.run_on_leader

__all__ = [
    # Calls
    "barrier",
    "broadcast",
    "all_gather",
    "gather",
    "scatter",
    "all_reduce",
    "assert_equal",
    "assert_replicas_agree",
    "run_on_leader",
    "iterate",
    "Group",
    # The job
    "configure",
    "process_index",
    "process_count",
    # Watching it
    "watch",
    "tick",
    "stragglers",
    "HostPace",
    # Errors
    "SyncError",
    "HostFailure",
    "CallMismatch",
    "ValuesDiffer",
    "ValueNotSent",
    # Modules
    "compat",
    "testing",
]
