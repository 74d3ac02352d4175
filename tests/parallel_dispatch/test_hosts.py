"""backend="hosts", on real processes under `jax.distributed`. A run costs seconds, so each test
makes many checks."""

import contextlib
import dataclasses
import io
import itertools
import os
import signal
import sys
import threading
import time
import types

import jax
import jax.numpy as jnp
import multihost_sync as ms
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from parallel_dispatch import (
    MapError,
    StaleCheckpointWarning,
    parallel_imap,
    parallel_map,
    read_checkpoint,
)
from parallel_dispatch._hosts import _slots


def on_hosts(f, **options):
    return parallel_map(f, backend="hosts", **options)


def wait_for(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def check_sharing(folder):
    ran, key = [], jax.random.key(3)

    def trial(i, key):
        ran.append(i)
        if i == 0:  # it outlasts all the others, which the idle host must therefore take
            wait_for((folder / "last").exists)
        if i == 19:
            (folder / "last").touch()
        return jax.random.bits(key)

    out = on_hosts(trial, key=key)(np.arange(20))
    assert out.tolist() == [int(jax.random.bits(jax.random.fold_in(key, i))) for i in range(20)]
    assert ms.all_gather([int(i) for i in ran]) == [[0], list(range(1, 20))]


def check_an_item_that_was_sent_ahead_is_recalled(folder):
    """Item 3 waits behind item 2 on host 1, which cannot finish until host 0 has run item 3."""

    def trial(i):
        (folder / f"started {i}").touch()
        if i in (0, 2):
            wait_for((folder / f"started {2 if i == 0 else 3}").exists)
        return ms.process_index()

    assert on_hosts(trial)(range(4)) == [0, 1, 1, 0]


def check_local_classes_nesting_and_progress():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Score:
        value: float

    out = on_hosts(lambda x: Score(sum(on_hosts(abs)([x, -x]))))(np.arange(6.0))
    assert (type(out), out.value.tolist()) == (Score, [0, 2, 4, 6, 8, 10])
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        on_hosts(abs, progress=True)(range(7))
    assert "7/7" in shown.getvalue()
    endless = parallel_imap(lambda x: x + 1, backend="hosts")(itertools.count())
    with contextlib.closing(endless):
        wanted = 10 - 8 * ms.process_index()  # host 1 stops early, and host 0 goes on alone
        assert list(itertools.islice(endless, wanted)) == list(range(1, wanted + 1))


def check_errors(folder):
    me = ms.process_index()
    with pytest.raises(ValueError, match="host 1 differs from host 0 in argument 0"):
        on_hosts(abs)([1, me])
    with pytest.raises(ValueError, match="in the number of items"):
        on_hosts(abs)(range(me))
    with pytest.raises(ValueError, match="workers=3, but there are 2"):
        on_hosts(abs, device_per_worker=True, workers=1 + 2 * me)([1])
    with pytest.raises(MapError, match="Item 1 raised TypeError: Cannot pickle the result"):
        on_hosts(lambda i: i and threading.Lock())(range(2))
    with pytest.raises(MapError, match="Item 1 raised ZeroDivisionError") as caught:
        on_hosts(lambda x: 1 // x)([1, 0])
    assert "1 // x" in str(caught.value)

    def sweep(scale, items, **options):
        f = lambda x: ran.append(x) or x * scale
        return on_hosts(f, checkpoint=folder / "sweep.db", **options)(items)

    ran = []
    assert sweep(2, [1, 2]) == [2, 4]
    with pytest.warns(StaleCheckpointWarning, match="scale"):
        assert sweep(3, [5, 2, 1], on_change="keep") == [15, 4, 2]
    assert sorted(itertools.chain(*ms.all_gather(ran))) == [1, 2, 5]
    assert sweep(3, [5, 2, 1]) == [15, 6, 3]
    pairs = parallel_imap(abs, backend="hosts", ordered=False)(range(0, -20, -1))
    assert dict(pairs) == {i: i for i in range(20)}
    with pytest.raises(ValueError, match="another sweep"):
        sweep(2, [1], checkpoint_version=2)


def check_global_arrays():
    mesh = Mesh(np.array(jax.devices()), "d")
    spread = lambda *axes: jax.jit(
        lambda: jnp.arange(4.0), out_shardings=NamedSharding(mesh, PartitionSpec(*axes))
    )()
    w, key = (
        spread(),
        jax.jit(lambda: jax.random.key(0), out_shardings=NamedSharding(mesh, PartitionSpec()))(),
    )
    for backend in ("devices", "hosts"):
        run = lambda f, **options: parallel_map(f, backend=backend, **options)  # noqa: B023
        assert run(lambda x, w: w.sum() * x)(jnp.arange(3.0), w).tolist() == [0, 6, 12]
        assert run(lambda x: x + 1)(w).tolist() == [1, 2, 3, 4]
        assert [float(x) for x in run(jnp.sum)([w, w])] == [6, 6]
        (bits,) = run(lambda _, key: jax.random.bits(key), key=key)([0])
        assert bits == jax.random.bits(jax.random.fold_in(jax.random.key(0), 0))
        with pytest.raises(ValueError, match="sharded over several hosts"):
            run(lambda x, w: w.sum())([1], spread("d"))
    assert parallel_map(lambda x: w.sum() * x, backend="devices")(jnp.arange(2.0)).tolist() == [
        0,
        6,
    ]
    where = on_hosts(lambda _: next(iter(jnp.ones(1).devices())).id, device_per_worker=True)(
        range(4)
    )
    assert sorted(where) == sorted(device.id for device in jax.devices())


@pytest.mark.slow
def test_two_hosts(tmp_path, check_against_the_loop):
    def main():
        check_sharing(tmp_path)
        check_an_item_that_was_sent_ahead_is_recalled(tmp_path)
        check_local_classes_nesting_and_progress()
        check_errors(tmp_path)
        check_global_arrays()
        check_against_the_loop(backend="hosts")
        return "checked"

    assert ms.testing.run_hosts(main, devices_per_host=2, timeout=250) == ["checked"] * 2


@pytest.mark.slow
def test_the_others_run_a_dead_hosts_items():
    ran = []

    def trial(i):
        ran.append(i)
        time.sleep(0.04)  # so that each is a chunk of its own
        if ms.process_index() == 1 and len(ran) == 2:  # by now, its next item has been sent ahead
            os.kill(os.getpid(), signal.SIGKILL)
        return i * i

    def main():
        return on_hosts(trial)(range(30)), on_hosts(abs)([-1, -2, -3])  # and the next map's too

    first, dead, last = ms.testing.run_hosts(main, hosts=3, check=False, timeout=250)
    assert first == last == ([i * i for i in range(30)], [1, 2, 3])
    assert dead.reason == "dead"


@pytest.mark.slow
def test_the_checkpoint_covers_a_job_that_dies(tmp_path):
    path = tmp_path / "sweep.db"

    def trial(i):
        if ms.process_count() > 1 and i >= 10:
            if ms.process_index() == 0:
                wait_for(lambda: len(read_checkpoint(path)) == 10)
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(600)
        time.sleep(0.07)  # so that each is a chunk of its own
        return i, ms.process_count()

    with pytest.raises(ms.HostFailure):
        ms.testing.run_hosts(lambda: on_hosts(trial, checkpoint=path)(range(14)), timeout=250)
    with pytest.warns(StaleCheckpointWarning, match="jax_numpy"):  # the hosts had other options
        out = on_hosts(trial, checkpoint=path, on_change="keep")(range(14))
    assert out == [(i, 2 if i < 10 else 1) for i in range(14)]


def test_only_a_remote_thread_with_short_chunks_gets_one_ahead(monkeypatch):
    def fill_all():
        return [slots.fill(slot) for slot in slots.free()]

    local, remote = (0, 0), (1, 0)
    slots = _slots.Slots({0: 1, 1: 1}, may_send_ahead=True)
    assert fill_all() == [local, remote]
    slots.finish(local, 0.01), slots.finish(remote, 60)
    assert fill_all() == [local, remote]
    slots.finish(remote, 0.01)
    assert (fill_all(), fill_all(), slots.to_recall()) == ([remote, remote], [], [])

    later = time.monotonic() + 60  # the running chunk turns out to be a long one
    monkeypatch.setattr(_slots, "time", types.SimpleNamespace(monotonic=lambda: later))
    assert (slots.to_recall(), slots.to_recall()) == ([remote], [])
    assert (slots.take_back(remote), fill_all()) == (3, [])
    assert (slots.remove(1), fill_all()) == ([1], [])


def test_without_multihost_sync_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "multihost_sync", None)
    with pytest.raises(ImportError, match="hosts extra"):
        on_hosts(abs)([1])
