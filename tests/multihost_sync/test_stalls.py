"""`tick`, `watch(stall_after=)` and `stragglers` on three real hosts."""

import contextlib
import ctypes
import logging
import math
import threading
import time

import jax
import multihost_sync as ms
import numpy as np
import pytest
from multihost_sync._runtime import _session

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def verify(run_checks):
    return run_checks(3)


def test_on_three_hosts(verify, check):
    verify(check)


@contextlib.contextmanager
def watching(words):
    """Gives an event that is set, and the reports, once a report with these words is logged."""
    reports, logged = [], threading.Event()

    def emit(record):
        if words in record.getMessage():
            reports.append(record.getMessage())
            logged.set()

    handler = logging.Handler()
    handler.emit = emit
    logging.getLogger("multihost_sync").addHandler(handler)
    ms.barrier()
    ms.tick()
    ms.watch(stall_after=0.5)
    try:
        yield logged, reports
        assert logged.wait(20)
    finally:
        ms.watch(stall_after=math.inf)
        logging.getLogger("multihost_sync").removeHandler(handler)


def check_a_slow_host_is_shown(me):
    for _ in range(8):
        time.sleep(0.15 if me == 2 else 0)
        ms.tick()
        ms.barrier()
    if me == 1:  # the others take no part
        paces = ms.stragglers()
        assert [(pace.host, pace.ticks) for pace in paces] == [(0, 8), (1, 8), (2, 8)]
        assert all(pace.seconds_per_tick > 0.1 for pace in paces)
        assert paces[2].seconds_late > 0.05 + max(paces[0].seconds_late, paces[1].seconds_late)


def check_a_host_in_its_loader_is_named_while_the_others_are_in_a_collective(me):
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "d"), jax.P("d"))
    batch = jax.make_array_from_process_local_data(sharding, np.ones(2, np.float32))
    step = jax.jit(lambda x: x.sum())
    assert float(step(batch)) == 6

    def load_batch():
        logged.wait(20)

    with watching("host 1 is behind") as (logged, reports):
        if me == 1:
            load_batch()
        ms.tick()
        assert float(step(batch)) == 6
    assert "host 1 is behind" in reports[0] and "in load_batch" in reports[0]
    assert "host 0" not in reports[0] and "host 2" not in reports[0]


def check_the_odd_stack_comes_first(me):
    def write_metrics():
        logged.wait(20)

    with watching("host 2 is not where") as (logged, reports):
        if me == 2:
            write_metrics()
        ms.barrier()
    places = [reports[0].index(w) for w in ("of host 2:", "in write_metrics", "of hosts 0, 1:")]
    assert places == sorted(places) and "no host is behind" in reports[0]


def check_a_pause_on_all_hosts_is_no_ones_fault(me):
    with watching("no one's fault") as (logged, reports):
        logged.wait(20)
    assert "Stack of hosts 0, 1, 2:" in reports[0]


def check_only_the_leader_is_shown_in_its_function(me):
    def export_model():
        logged.wait(20)

    with watching("host 1 runs the function") as (logged, reports):
        ms.run_on_leader(export_model, leader=1)
    leader, others = reports[0].partition("Stack of host 1:")[2].split("Stack of hosts 0, 2:")
    assert "in export_model" in leader and "in export_model" not in others
    assert "no one's fault" in reports[0]


def check_a_host_that_holds_the_gil_is_named(me):
    with watching("host 2 does not answer"):
        if me == 2:
            ctypes.PyDLL(None).sleep(4)
        ms.barrier()


def check_ticks_send_nothing(me):
    node = _session.session().node
    ms.watch(stall_after=60)
    before, start = node.store.answers, time.monotonic()
    for _ in range(100_000):
        ms.tick()
    # The watch's threads make a few requests in each poll, however many ticks there are.
    assert node.store.answers - before < 20 + 10 * (time.monotonic() - start) / node.poll_interval
    assert len({pace.ticks for pace in ms.barrier() or ms.stragglers()}) == 1
