"""With no `jax.distributed`, every call works alone and finds the errors that a job would."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import multihost_sync as ms
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from multihost_sync import _settings


def test_every_call():
    value = {"a": 2**70, "b": "text"}
    ms.watch()
    ms.barrier()
    ms.assert_equal(value)
    ms.assert_replicas_agree(jnp.ones(2))
    assert (ms.process_index(), ms.process_count(), ms.Group("g").hosts) == (0, 1, (0,))
    assert ms.broadcast(value) == ms.scatter([value]) == ms.run_on_leader(dict, value) == value
    assert ms.all_gather(value) == ms.gather(value) == [value]
    assert ms.all_reduce([3, np.float32(2)], "mean") == [3, 2]
    with pytest.raises(ZeroDivisionError):
        ms.run_on_leader(lambda: 1 / 0)


def test_copies_on_local_devices_are_compared(need_devices):
    devices = need_devices(3)
    copies = [jax.device_put(np.float32([0, device is devices[2]]), device) for device in devices]
    sharding = NamedSharding(Mesh(np.array(devices), "x"), PartitionSpec())
    array = jax.make_array_from_single_device_arrays((2,), sharding, copies)
    with pytest.raises(ms.ValuesDiffer, match=r"\['w'\]\[1\] is 1.0 .*device 2 against device 0"):
        ms.assert_replicas_agree({"w": array})


def deleted():
    array = jnp.ones(2)
    array.delete()
    return array


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ms.broadcast([lambda: 0]), ms.ValueNotSent, r"value\[0\].*like="),
        (lambda: jax.jit(ms.broadcast)(1), ms.ValueNotSent, "outside jit"),
        (lambda: jax.jit(ms.all_reduce)(1), ms.ValueNotSent, "outside jit"),
        (lambda: ms.assert_equal([deleted()]), TypeError, r"value\[0\] has been deleted"),
        (lambda: ms.barrier(timeout=0), ValueError, "timeout must be a positive"),
        (lambda: ms.barrier(timeout=float("nan")), ValueError, "timeout must be a positive"),
        (lambda: ms.barrier(timeout="5"), TypeError, "timeout must be a number"),
        (lambda: ms.barrier(timeout=-float("inf")), ValueError, "timeout must be a positive"),
        (lambda: ms.watch(stall_after=0), ValueError, "stall_after must be a positive"),
        (lambda: ms.watch(stall_after=1, on_stall="raise"), ValueError, "'log' or 'exit'"),
        (lambda: ms.watch(on_stall="exit"), ValueError, "Pass stall_after="),
        (lambda: ms.watch(grace=5), ValueError, "Pass on_failure="),
        (lambda: ms.watch(on_failure=print, grace=0), ValueError, "grace must be a positive"),
        (lambda: ms.watch(on_failure=print, grace=float("inf")), ValueError, "at most"),
        (lambda: ms.watch(on_failure=lambda: 0), TypeError, "takes the error"),
        (lambda: ms.watch(on_failure="save"), TypeError, "takes the error"),
        (lambda: ms.stragglers(timeout="1"), TypeError, "timeout must be a number"),
        (lambda: ms.barrier(5), TypeError, "name must be a str"),
        (lambda: ms.broadcast(1, source=True), ValueError, "source must be the index"),
        (lambda: ms.gather(1, target=-1), ValueError, "target must be the index"),
        (lambda: ms.scatter("a"), ValueError, "must be a list"),
        (lambda: ms.all_reduce(1, "total"), ValueError, "op must be one of 'sum'"),
        (lambda: ms.run_on_leader(None), ValueError, "fn must be a function"),
        (lambda: ms.Group([0]), TypeError, "name must be a str"),
        (lambda: ms.Group("g", 2), TypeError, "hosts must be host indices"),
        (lambda: ms.Group("g", []), ValueError, "one or more distinct"),
        (lambda: ms.Group("g", [0, 0]), ValueError, "one or more distinct"),
        (lambda: ms.Group("g", [0, 1]).barrier(), ValueError, "the job's hosts are 0 to 0"),
        (lambda: ms.configure(transport="tcp"), ValueError, "one of 'zmq', 'kv'"),
        (lambda: ms.configure(transport="kv", encrypt=True), ValueError, "cannot encrypt"),
        (lambda: ms.configure(encrypt="yes"), TypeError, "encrypt must be a bool"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
    assert ms.broadcast(1) == 1


def test_options_from_the_environment(monkeypatch):
    monkeypatch.setenv("MULTIHOST_SYNC_ENCRYPT", "1")
    monkeypatch.setenv("MULTIHOST_SYNC_TIMEOUT", "2.5")
    assert _settings.from_environment() == {"encrypt": True, "timeout": 2.5}
    monkeypatch.setenv("MULTIHOST_SYNC_TIMEOUT", "soon")
    with pytest.raises(ValueError, match="MULTIHOST_SYNC_TIMEOUT must be a number"):
        _settings.from_environment()


def test_errors_survive_pickling():
    for error in (ms.HostFailure([2, 1], "late", "words"), ms.ValuesDiffer([3])):
        back = pickle.loads(pickle.dumps(error))
        assert (type(back), str(back), vars(back)) == (type(error), str(error), vars(error))


def test_importing_and_calling_start_no_backend_or_thread_and_patch_nothing():
    script = """
import sys, threading, jax
from jax.experimental import multihost_utils

def hooks():
    state = jax._src.distributed.global_state
    return jax.distributed.shutdown, state.shutdown, sys.excepthook, dict(vars(multihost_utils))

before = hooks()
import multihost_sync as ms
ms.assert_equal(ms.all_gather(1))
ms.compat.sync_global_devices("alone")
ms.tick()
assert hooks() == before
assert not jax._src.xla_bridge.backends_are_initialized()
assert threading.active_count() == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.one_version
def test_a_single_process_saves_after_an_uncaught_exception():
    script = "import multihost_sync as ms; ms.watch(on_failure=lambda e: print(e.reason)); 1 / 0"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "raised\n") and "ZeroDivisionError" in done.stderr


def test_private_jax_api_is_used_in_one_file():
    private = re.compile(r"jax\._src|jaxlib\.|(from|import) jaxlib|from jax\S* import _|jax\._")
    sources = Path(ms.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == ["_compat.py"]
