"""Who is blamed for a stall, and who is slow, given hand-made snapshots."""

import logging
import math
import threading

import multihost_sync as ms
import pytest
from multihost_sync._launch._timeout import explain_timeout
from multihost_sync._protocol._node import Node
from multihost_sync._runtime._diagnosis import diagnose, stalled_seconds
from multihost_sync._runtime._progress import Snapshot
from multihost_sync._runtime._stacks import StackFrame
from multihost_sync._runtime._stall import StallWatch
from multihost_sync._runtime._ticks import measure_paces
from multihost_sync._settings import Settings
from multihost_sync._system._store import Store


def stack(line, *inner, folder="/job"):
    frames = [StackFrame("__main__", f"{folder}/train.py", line, "main", "...")]
    return frames + [StackFrame(package, "x.py", 1, function, "") for package, function in inner]


LOADING = stack(10, ("queue", "get"))
WAITING = stack(12, ("jax", "_value"))


def at(ticks, stack=WAITING, idle=9.0, **more):
    return Snapshot(ticks, [idle + n for n in range(ticks)][::-1], idle, 100.0, stack=stack, **more)


def explain(*snapshots, hosts=None):
    return diagnose(dict(enumerate(snapshots)), range(hosts or len(snapshots)))


def test_the_host_that_is_furthest_behind_is_blamed():
    found = explain(at(6), at(5, LOADING), at(9), at(9))
    assert (found.cause, found.hosts) == ("behind", [1])
    assert "host 1 is behind, at tick 5" in found.headline and "at tick 6: host 0" in found.headline
    assert found.stacks[0] == "Stack of host 1:" and "line 10" in found.stacks[1]


def test_hosts_that_finished_early_or_do_not_answer():
    found = explain(at(5, (), finished=True), at(6))
    assert found.hosts == [0] and "has finished" in found.text
    assert explain(at(5, (), finished=True), at(5, LOADING)).cause == "no one"
    assert explain(at(5), at(5), hosts=3)[:2] == ("silent", [2])


def test_the_odd_stack_comes_first():
    found = explain(at(5), at(5), at(5, LOADING))
    assert found[:2] == ("odd stack", [2]) and found.stacks[0] == "Stack of host 2:"
    assert explain(at(5, LOADING), at(5)).hosts == [0]  # on a tie, not the one that waits in JAX
    assert explain(at(5), at(5, LOADING)).hosts == [1]
    assert explain(at(5, stack(12)), at(5, LOADING))[:2] == ("odd stack", [])


def test_a_compile_or_a_checkpoint_is_no_ones_fault():
    tracing = stack(12, ("jax", "trace_to_jaxpr"), ("model", "layer"), folder="/elsewhere")
    compiling = stack(12, ("jax", "backend_compile"))
    saving = [at(5, stack(line), moving=True) for line in (20, 21)]
    for found in (explain(at(1, tracing), at(1, compiling), at(1)), explain(*saving)):
        assert found[:2] == ("no one", []) and "no one's fault" in found.headline


def test_hosts_at_one_place_are_not_shown_in_each_others_frames():
    found = explain(at(5, stack(12, ("orbax", "write"))), at(5, stack(12, ("orbax", "wait"))))
    assert "Stack of hosts 0, 1:" in found.text and "host 1 is at x.py:1, in wait" in found.text
    assert "host 0 is at x.py:1, in write" in found.text and found.text.count("in write") == 1


def test_a_host_in_its_first_batch_is_told_from_those_that_wait_for_it():
    loading = stack(9, ("multihost_sync", "iterate"), ("multihost_sync", "call_program"))
    waiting = stack(9, ("multihost_sync", "iterate"), ("multihost_sync", "outcome"))
    assert explain(at(5, waiting), at(5, loading))[:2] == ("odd stack", [1])


def test_a_stall_starts_at_the_first_tick_that_is_missed():
    assert stalled_seconds({0: at(5, idle=9), 1: at(5, idle=4)}) == 4
    assert stalled_seconds({0: at(1, idle=60), 1: at(2, idle=0.1)}) == 0.1  # the end of a compile
    assert stalled_seconds({0: at(1, idle=60), 1: at(9, idle=0)}) == 7  # host 1 runs on
    assert stalled_seconds({0: at(1, idle=0.5), 1: at(9, idle=60)}) == 0.5  # host 0 catches up


def test_a_job_that_is_only_too_long_blames_no_one():
    assert explain_timeout({0: at(8, idle=1), 1: at(9, idle=0.2)}, [0, 1])[0] == []
    assert explain_timeout({0: at(8, idle=30), 1: at(9, idle=29)}, [0, 1])[0] == [0]


def test_what_is_fatal_and_what_is_repeated():
    def inspections(*rounds):
        watch = StallWatch(Node(0, 2, Store(lambda: None), Settings()), 5, "log")
        for snapshots in rounds:
            before, watch._last = watch._last, watch._inspect(dict(enumerate(snapshots)))
            yield watch._last.fatal if watch._last.serial > before.serial else None

    in_collective = [[at(5, idle=idle)] * 2 for idle in (4, 5, 7, 10)]
    assert list(inspections(*in_collective)) == [None, False, None, True]
    assert list(inspections(*([at(1, idle=idle)] * 2 for idle in (5, 10)))) == [False, False]
    assert list(inspections([at(5, idle=5)], [at(5, idle=10)])) == [False, True]  # one is silent
    assert list(inspections([at(0), at(0, LOADING)], [at(2), at(2, LOADING)])) == [False, True]


def test_paces():
    fast = Snapshot(4, [9, 3, 2, 1], 1, 100)
    slow = Snapshot(4, [10, 7.75, 6.5, 5.25], 5.25, 105)  # ticks 2 to 4 are 0.25, 0.5, 0.75 s late
    first, second, idle = measure_paces({0: fast, 1: slow, 2: Snapshot(0, [], 9, 100)})
    assert (first, second) == (ms.HostPace(0, 4, 1, 0), ms.HostPace(1, 4, 1.25, 0.5))
    assert idle.ticks == 0 and math.isnan(idle.seconds_per_tick) and math.isnan(idle.seconds_late)
    far_ahead = Snapshot(500, [8, 7], 7, 100)
    assert measure_paces({0: fast, 1: far_ahead})[0].seconds_late == pytest.approx(6)


def test_a_stall_in_a_single_process_shows_its_stack():
    lines, logged = [], threading.Event()
    handler = logging.Handler()
    handler.emit = lambda record: (lines.append(record.getMessage()), logged.set())
    logging.getLogger("multihost_sync").addHandler(handler)
    try:
        ms.tick()
        ms.watch(stall_after=0.1)
        assert logged.wait(20)
    finally:
        ms.watch(stall_after=math.inf)
        logging.getLogger("multihost_sync").removeHandler(handler)
    assert "Stack of host 0" in lines[0]
