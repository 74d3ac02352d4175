"""Whole jobs that no launcher tends: how their processes end, with and without `watch()`."""

import os
import signal
import subprocess
import sys

import pytest
from multihost_sync._launch._job import _reserved_port

pytestmark = pytest.mark.slow

PRELUDE = """
import atexit, os, signal, sys, threading, time
import jax, numpy as np
import multihost_sync as ms
from multihost_sync import _compat

address, count, me = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
_compat.keep_gloo_on_loopback()
jax.distributed.initialize(
    address, count, me, cluster_detection_method="deactivate", coordinator_bind_address=address
)

def kill():
    os.kill(os.getpid(), signal.SIGKILL)
"""


def job(body, hosts=2):
    """(status, output) of each host. JAX alone would take 100 s or more to end most of these."""
    with _reserved_port() as port:
        processes = [
            subprocess.Popen(
                [sys.executable, "-c", PRELUDE + body, f"127.0.0.1:{port}", str(hosts), str(host)],
                env={**os.environ, "JAX_PLATFORMS": "cpu", "no_grpc_proxy": "127.0.0.1"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for host in range(hosts)
        ]
        try:
            outputs = [process.communicate(timeout=70)[0] for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.communicate()
    return [(p.returncode, output) for p, output in zip(processes, outputs, strict=True)]


@pytest.mark.parametrize("ending", ["atexit.register(ms.barrier)", "jax.distributed.shutdown()"])
def test_a_healthy_job_needs_no_set_up_and_ends_cleanly(ending):
    body = f"""
ms.watch()
assert ms.all_gather(me) == [0, 1]
assert not jax._src.xla_bridge.backends_are_initialized()
time.sleep(0.5 * me)
{ending}
time.sleep(0.3)
print("done")
"""
    for status, output in job(body):
        assert status == 0 and output.endswith("done\n"), output


@pytest.mark.one_version
def test_a_reduction_by_a_function_of_jax_may_be_the_first_use_of_jax():
    for status, output in job("assert ms.all_reduce(me, jax.numpy.maximum, timeout=20) == 1"):
        assert status == 0, output


def test_an_uncaught_exception_is_named_even_before_any_call():
    (status, output), _ = job("assert me == 0, 'no data'\nms.barrier()")
    assert status == 1 and "HostFailure" in output
    assert "host 1 raised AssertionError: no data" in output


def test_survivors_of_a_death_exit_without_waiting_for_jax():
    results = job("ms.barrier()\nif me == 2: kill()\nms.barrier()", 3)
    for status, output in results[:2]:
        assert status == 1 and "host 2 died" in output, output
    assert results[2][0] == -signal.SIGKILL


def test_a_job_does_not_wait_at_exit_for_a_host_that_hangs():
    (status, output), _ = job("ms.barrier()\ntime.sleep(100 * me)\nms.barrier(timeout=0.3)")
    assert status == 1 and "host 1 did not arrive within 0.3 s" in output, output


def test_an_exception_is_named_through_a_finally_that_shuts_down():
    body = """
try:
    ms.barrier()
    assert me == 0, "no data"
    ms.barrier()
finally:
    jax.distributed.shutdown()
"""
    (status, output), (own_status, _) = job(body)
    assert status == own_status == 1 and "host 1 raised AssertionError: no data" in output, output


def test_ctrl_c_ends_a_host_without_waiting_for_the_others():
    body = """
ms.barrier()
time.sleep(100 * me)
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
ms.barrier()
"""
    (status, output), _ = job(body)
    assert status == 1 and "KeyboardInterrupt" in output, output


def test_watch_ends_a_host_that_is_stuck_in_a_device_collective():
    body = """
from jax.experimental.multihost_utils import sync_global_devices
ms.watch()
sync_global_devices("warm")
if me == 0:
    threading.Thread(target=time.sleep, args=[100]).start()  # would hold up a normal exit
    time.sleep(0.3)
    raise OSError("disk full")
sync_global_devices("stuck")
"""
    (first, _), (status, output) = job(body)
    assert first == status == 1
    assert "ending host 1, because host 0 raised OSError: disk full" in output


@pytest.mark.one_version
def test_watch_ends_the_job_on_a_death():
    results = job("ms.watch()\nms.barrier()\nif me == 1: kill()\ntime.sleep(100)", 3)
    for status, output in results[::2]:
        assert status == 1 and "because host 1 died" in output, output


def test_survivors_save_together_while_host_0_keeps_the_coordinator_up():
    body = """
from jax.experimental.multihost_utils import sync_global_devices

def save(error):
    ms.Group("survivors", [0, 1]).barrier()
    time.sleep(2.5 * me)  # host 0 is done long before
    print("saved", error.hosts, error.reason, flush=True)

ms.watch(on_failure=save)
ms.watch(stall_after=60)
sync_global_devices("warm")
ms.barrier()
if me == 2: kill()
sync_global_devices("broken")
"""
    for status, output in job(body, 3)[:2]:
        assert status == 1 and output.count("saved (2,) dead") == 1, output


@pytest.mark.one_version
def test_a_callback_that_raises_or_hangs_cannot_stop_the_exit():
    body = """
import ctypes

def save(error):
    print("called", error.hosts, error.reason, flush=True)
    [lambda _: sys.exit(0), time.sleep, ctypes.PyDLL(None).sleep][me](1000)  # the last has the GIL

ms.watch(on_failure=save, grace=1)
ms.barrier()
assert me != 1, "no data"
time.sleep(1000)
"""
    words = ["on_failure raised", "did not finish in its 1 s", "Timeout"]
    for (status, output), expected in zip(job(body, 3), words, strict=True):
        assert status == 1 and "called (1,) raised" in output and expected in output, output


def test_the_death_of_host_0_is_named_before_jax_aborts():
    body = "ms.barrier()\nif me == 0:\n    time.sleep(0.5)\n    kill()\nms.barrier()"
    _, (status, output) = job(body)
    assert status != 0 and "host 0 died" in output, output


@pytest.mark.one_version
def test_a_stall_ends_the_job_if_asked_but_a_pause_on_all_hosts_does_not():
    body = """
ms.watch()
ms.barrier()
ms.tick()
ms.watch(stall_after=1, on_stall="exit")
time.sleep(3)
print("survived the checkpoint", flush=True)
def load_batch():
    time.sleep(100)
load_batch() if me == 1 else ms.tick()
time.sleep(100)
"""
    for me, (status, output) in enumerate(job(body)):
        assert status == 1 and "no one's fault" in output and "survived" in output, output
        last_words = output.partition(f"ending host {me}, because")[2]
        assert "host 1 is behind" in last_words and "in load_batch" in last_words, output


@pytest.mark.one_version
def test_the_death_of_a_host_0_that_has_a_forked_child_is_named():
    body = """
ms.barrier()
if me == 0:
    if not os.fork():
        os.close(1), os.close(2)
        time.sleep(15)
        os._exit(0)
    time.sleep(1)
    kill()
ms.barrier(timeout=10)
"""
    _, (status, output) = job(body)
    assert status != 0 and "host 0 died" in output, output


@pytest.mark.one_version
def test_hosts_must_agree_on_their_options():
    results = job("ms.configure(secret=str(me))\nms.barrier()")
    for status, output in results:
        assert status == 1 and "differ in their multihost-sync secret" in output, output
