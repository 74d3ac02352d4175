"""`Executor` keeps the promises of `concurrent.futures`, on the maps' workers."""

import asyncio
import concurrent.futures as cf
import os
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parallel_dispatch import Executor, MapError, read_checkpoint
from pytree_types import ConfigVar
from scipy.optimize import differential_evolution, rosen

in_parallel = pytest.mark.parametrize("backend", ["threads", "processes"])
SCALE = ConfigVar("scale", 1)


def wait_for(path):
    deadline = time.monotonic() + 90
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.005)
    return path.exists()


@pytest.mark.parametrize("backend", ["serial", "threads", "processes"])
@given(
    calls=st.lists(
        st.tuples(
            st.sampled_from([divmod, pow, lambda a, b=1: {"sum": a + b}]),
            st.lists(st.integers(-2, 2), max_size=2),
            st.sampled_from([{}, {"b": 3}]),
            st.booleans(),
        ),
        max_size=30,
    )
)
def test_agrees_with_the_standard_executor(backend, calls):
    def outcomes(executor):
        futures = []
        with executor:
            for f, args, kwargs, waits in calls:
                futures.append(executor.submit(f, *args, **kwargs))
                cf.wait(futures[-1:] if waits else [])
        return [repr(future.exception(0) or future.result(0)) for future in futures]

    assert outcomes(Executor(2, backend=backend)) == outcomes(cf.ThreadPoolExecutor(1))


@in_parallel
def test_quick_tasks_pass_a_slow_one(backend, tmp_path):
    with Executor(2, backend=backend) as executor:
        assert sum(executor.map(abs, range(2000))) == 1999 * 1000
        slow = executor.submit(wait_for, tmp_path / "go")
        quick = [executor.submit(abs, -i) for i in range(50)]
        finished = cf.as_completed([slow, *quick], timeout=60)
        assert {next(finished) for _ in quick} == set(quick)
        assert executor.submit(abs, -7).result(60) == 7
        (tmp_path / "go").touch()
        assert next(finished).result() is True


@in_parallel
def test_cancelling_and_shutdown(backend, tmp_path, until):
    executor = Executor(1, backend=backend)
    first = executor.submit(wait_for, tmp_path / "go")
    until(first.running)
    cancelled, kept = (executor.submit((tmp_path / name).touch) for name in "ab")
    assert (first.cancel(), cancelled.cancel()) == (False, True)
    last = executor.submit(wait_for, tmp_path / "end")
    (tmp_path / "go").touch()
    until(last.running)
    dropped = executor.submit((tmp_path / "c").touch)
    executor.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(RuntimeError, match="after its shutdown"):
        executor.submit(abs, 1)
    (tmp_path / "end").touch()
    executor.shutdown()
    assert cf.wait([first, cancelled, kept, last, dropped], 0).not_done == set()
    assert {path.name for path in tmp_path.iterdir()} == {"go", "b", "end"}
    assert "parallel_dispatch.Executor" not in [thread.name for thread in threading.enumerate()]


def test_asyncio_and_scipy():
    async def main():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(executor, pow, 2, i) for i in range(4)))

    def minimum(workers):
        options = {"updating": "deferred", "rng": 0, "maxiter": 5, "polish": False}
        return differential_evolution(rosen, [(0, 2)] * 2, workers=workers, **options).x.tolist()

    with Executor(2) as executor:
        assert asyncio.run(main()) == [1, 2, 4, 8]
        assert minimum(executor.map) == minimum(map)


def test_a_jitted_closure_is_traced_once_in_each_worker(tmp_path):
    @jax.jit
    def f(x):
        with open(tmp_path / str(os.getpid()), "a") as file:
            file.write(".")
        return x * w

    w = jnp.float32(2)
    with Executor(2) as executor:
        assert [executor.submit(f, 1.0).result() for _ in range(5)] == [2] * 5
        assert list(executor.map(f, [3.0] * 40)) == [6] * 40
    assert {path.read_text() for path in tmp_path.iterdir()} == {"."}


@in_parallel
def test_a_task_has_the_settings_of_its_submit_and_its_own_key(backend):
    def look(key):
        return SCALE.value, jnp.ones(1).dtype.name, jax.random.key_data(key).tolist()

    key = jax.random.key(3)
    with Executor(2, backend=backend, key=key) as executor:
        with SCALE.set(2), jax.enable_x64(True):
            inside = executor.submit(look)
        outside = executor.submit(look)
    keys = [jax.random.key_data(jax.random.fold_in(key, i)).tolist() for i in range(2)]
    assert [inside.result(), outside.result()] == [(2, "float64", keys[0]), (1, "float32", keys[1])]


def test_a_task_sees_changes_made_while_another_runs(tmp_path, monkeypatch):
    look = lambda: (os.environ.get("SWEEP_NAME"), os.getcwd())
    with Executor(2) as executor:
        executor.submit(wait_for, tmp_path / "go")
        assert executor.submit(look).result() == (None, os.getcwd())
        monkeypatch.setenv("SWEEP_NAME", "new")
        monkeypatch.chdir(tmp_path)
        assert executor.submit(look).result() == ("new", str(tmp_path))
        (tmp_path / "go").touch()


def test_an_argument_that_is_refilled_after_submit():
    buffer, futures = np.zeros(2), []
    with Executor(1) as executor:
        for buffer[:] in range(20):
            futures.append(executor.submit(np.sum, buffer))
    assert [future.result() for future in futures] == list(range(0, 40, 2))


def test_each_failure_is_its_own_tasks():
    with Executor(1, retries=0) as executor:
        raised = executor.submit(lambda: {}["absent"])
        died = executor.submit(os._exit, 3)
        unpicklable = executor.submit(id, threading.Lock())
        fine = executor.submit(abs, -1)
    errors = [type(future.exception()) for future in (raised, died, unpicklable)]
    assert (errors, fine.result()) == ([KeyError, ChildProcessError, TypeError], 1)
    assert '{}["absent"]' in raised.exception().__notes__[0]
    with Executor(backend="threads", on_error="return") as executor:
        _, error = executor.map(int, ["1", "x"])
    assert (type(error), error.index) == (MapError, 1)


def test_a_checkpoint(tmp_path):
    def run(scale, items):
        with Executor(1, checkpoint=tmp_path / "s.db") as executor:
            return [
                executor.submit(lambda x: (x * scale, os.urandom(8)), x).result() for x in items
            ]

    first = run(2, [1, 1])
    assert first[0] != first[1]
    assert run(2, [3, 1, 1])[1:] == first
    assert run(5, [1])[0][0] == 5
    assert len(read_checkpoint(tmp_path / "s.db")) == 4


def test_a_task_that_cannot_be_checkpointed_fails_alone(tmp_path):
    with Executor(1, backend="threads", checkpoint=tmp_path / "s.db") as executor:
        before = executor.submit(time.sleep, 0.1)
        argument, result = executor.submit(id, threading.Lock()), executor.submit(threading.Lock)
        after = executor.submit(abs, -1)
    assert (before.result(), after.result()) == (None, 1)
    assert "cannot take a digest" in str(argument.exception())
    assert "result that cannot be pickled" in str(result.exception())


def test_an_error_that_is_no_tasks_reaches_the_futures(tmp_path):
    (tmp_path / "notes").write_text("My notes.")
    with Executor(backend="threads", checkpoint=tmp_path / "notes") as executor:
        futures = [executor.submit(abs, i) for i in range(3)]
    assert all("not a checkpoint" in str(future.exception(0)) for future in futures)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"backend": "devices"}, "cannot use backend='devices'"),
        ({"map_argnums": 1}, "unexpected keyword argument 'map_argnums'"),
        ({"worker": 1}, "unexpected keyword argument 'worker'"),
        ({"workers": 0}, "workers must be at least 1"),
        ({"backend": "threads", "timeout": 1}, "cannot honour timeout=1"),
    ],
)
def test_bad_options(options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        Executor(**options)


@pytest.mark.slow
@pytest.mark.one_version
def test_tasks_finish_before_exit_and_ctrl_c_stops_them(script, tmp_path, until):
    process = script("""
        import pathlib, signal, time
        from parallel_dispatch import Executor

        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with Executor(1) as executor:
                executor.submit(lambda: (pathlib.Path("started").touch(), time.sleep(600)))
                waiting = executor.submit(abs, 1)
        except KeyboardInterrupt:
            print(waiting.cancelled())
        Executor(1).submit(pow, 2, 3).add_done_callback(lambda future: print(future.result()))
    """)
    until((tmp_path / "started").exists)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=90) == ("True\n8\n", "")
