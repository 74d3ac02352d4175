"""parallel-dispatch against joblib, the standard executors, the serial loop and a hand-written `shard_map`."""

import collections
import concurrent.futures
import functools
import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import joblib
import loky
import multihost_sync
import numpy as np
import psutil
from harness import Row, main, race
from jax.sharding import Mesh, PartitionSpec
from parallel_dispatch import Executor, parallel_imap, parallel_map, shutdown

WORKERS = 2


def ours(f, items, *shared):
    return parallel_map(f, workers=WORKERS)(items, *shared)


def peer(f, items, *shared):
    return joblib.Parallel(WORKERS)(joblib.delayed(f)(x, *shared) for x in items)


def loop(f, items):
    return [f(x) for x in items]


def compare(runners, *args, rounds=3):
    calls = {run.__name__: functools.partial(run, *args) for run in runners}
    return race(calls, rounds=rounds)


def trivial():
    t = compare([ours, peer], abs, range(100_000))
    yield Row("100,000 trivial items", t["ours"], "joblib", t["peer"], at_least=5)


def executor():
    def submit_all(pool, count):
        return [future.result() for future in [pool.submit(abs, i) for i in range(count)]]

    def one_by_one(pool, count):
        return [pool.submit(abs, i).result() for i in range(count)]

    spawn = multiprocessing.get_context("spawn")  # JAX has threads, so a fork is not safe
    with (
        Executor(WORKERS) as mine,
        concurrent.futures.ProcessPoolExecutor(WORKERS, spawn) as standard,
        loky.ProcessPoolExecutor(WORKERS) as lokys,
    ):
        pools = {"ours": mine, "ProcessPoolExecutor": standard, "loky": lokys}
        for work, run, count, target in (
            ("`submit` of 20,000 trivial items", submit_all, 20_000, 2),
            ("`submit` of 500 trivial items", submit_all, 500, 2),
            ("200 of them, each waited for", one_by_one, 200, None),
        ):
            t = race({k: functools.partial(run, x, count) for k, x in pools.items()}, rounds=3)
            for name in list(pools)[1:]:
                yield Row(work, t["ours"], name, t[name], at_least=target)


def checkpoint():
    import pandas

    with tempfile.TemporaryDirectory() as folder:
        paths = (f"{folder}/{i}.db" for i in itertools.count())

        def saving(f, items):
            return parallel_map(f, workers=WORKERS, checkpoint=next(paths))(items)

        for work, f, items, target in (
            ("5,000 trivial items", abs, range(5000), 3),
            ("100,000 trivial items", abs, range(100_000), None),
            ("5,000 small dicts", len, [{"lr": i, "depth": 2} for i in range(5000)], None),
        ):
            t = compare([saving, ours], f, items, rounds=7)
            yield Row(f"{work} with a checkpoint", t["saving"], "none", t["ours"], at_most=target)

        data = np.random.default_rng(0).random((2_500_000, 10))
        for work, make in (
            ("a NumPy array", lambda: data),
            ("a JAX array", lambda: jnp.asarray(data.view("f4")).block_until_ready()),
            ("a data frame", lambda: pandas.DataFrame(data)),
            ("2,000 arrays", lambda: dict(enumerate(np.split(data, 2000)))),
            ("a list of floats", lambda: data.ravel()[:6_250_000].tolist()),
        ):
            path, times = next(paths), []
            for _ in range(4):  # the first saves, and the others resume
                held = make()
                f = lambda i, held=held: len(held)
                start = time.perf_counter()
                parallel_map(f, workers=WORKERS, checkpoint=path)(range(8))
                times.append(time.perf_counter() - start)
            yield Row(
                f"resuming with 200 MB captured: {work}", statistics.median(times[1:]), under=1
            )


def arrays():
    def against_a_list(work, f, array):
        calls = {"array": array, "list": array.tolist()}
        t = race({name: functools.partial(ours, f, items) for name, items in calls.items()})
        return Row(work, t["array"], "a list", t["list"], at_most=3)

    yield against_a_list("50,000 numbers from an array", lambda x: x * x, np.arange(50_000))
    yield against_a_list("50,000 rows of 8 from an array", lambda x: x[0], np.ones((50_000, 8)))
    xs = jnp.arange(5000.0)
    calls = {"array": xs, "list": list(xs)}
    t = race({k: functools.partial(ours, lambda x: x * x, v) for k, v in calls.items()}, rounds=3)
    yield Row("5,000 numbers from a JAX array", t["array"], "a list", t["list"], at_most=3)


def hosts():
    def on_each_host():
        def spin(count):
            return sum(i * i for i in range(count))

        lengths = np.random.default_rng(0).lognormal(-3.5, 1, 80)
        cases = {
            "waiting": (time.sleep, lengths.tolist()),
            "Python": (spin, (lengths * 3e7).astype(int).tolist()),
        }
        # Which host would run each item if taking the next one cost nothing.
        loads, is_mine = np.zeros(2), []
        for length in lengths:
            is_mine.append(loads.argmin() == multihost_sync.process_index())
            loads[loads.argmin()] += length
        seconds = {}
        for name, (f, items) in cases.items():

            def split(f=f, items=items):
                loop(f, itertools.compress(items, is_mine))
                multihost_sync.barrier()

            def alone(f=f, items=items):
                if multihost_sync.process_index() == 0:
                    loop(f, items)
                multihost_sync.barrier()

            shared = functools.partial(parallel_map(f, backend="hosts"), items)
            seconds[name] = race({"two": shared, "one": alone, "split": split}, rounds=3)
        return seconds

    for name, t in multihost_sync.testing.run_hosts(on_each_host, timeout=300)[0].items():
        yield Row(f"80 uneven items on two hosts: {name}", t["two"], "one", t["one"], at_least=1.8)
        yield Row("… against two plain loops", t["two"], "split beforehand", t["split"])


def closure():
    w = jnp.eye(16) * 0.5

    @jax.jit
    def simulate(x):
        step = lambda h, _: (jnp.tanh(h @ w + x), None)
        return jax.lax.scan(step, jnp.zeros(16), length=1000)[0].sum()

    t = compare([ours, peer], simulate, [i / 60 for i in range(60)])
    yield Row("a jitted closure, 60 items", t["ours"], "joblib", t["peer"], at_least=20)


@jax.jit
def _logistic(rate):
    return jax.lax.fori_loop(0, 400_000, lambda _, x: jnp.sin(rate * x + 1), 0.5)


def simulate(rate):
    return float(_logistic(rate))


def sweep(runner):
    # By this module's real name, so that the function is importable and not part of __main__.
    return runner(__import__(Path(__file__).stem).simulate, [i / 200 for i in range(200)])


def importable():
    t = race({run.__name__: functools.partial(sweep, run) for run in (ours, peer, loop)}, rounds=5)
    work = "an importable function, 200 items"
    yield Row(f"{work}, warm", t["ours"], "joblib", t["peer"], at_least=1)
    yield Row(f"{work}, warm", t["ours"], "serial loop", t["loop"], at_least=1.7)


def cold():
    times = collections.defaultdict(list)
    for name in ("ours", "peer") * 5:
        code = (
            f"import time, {Path(__file__).stem} as b; start = time.perf_counter(); "
            f"b.sweep(b.{name}); print(time.perf_counter() - start)"
        )
        out = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent)
        times[name].append(float(out))
    t = {name: statistics.median(seconds) for name, seconds in times.items()}
    yield Row("an importable function, 200 items, cold", t["ours"], "joblib", t["peer"], at_least=1)


def shared():
    big = jnp.ones(50_000_000).block_until_ready()
    f = lambda i, big: float(big[i * 1000 : i * 1000 + 1000].sum())
    t = compare([ours, peer], f, range(8), big)
    work = "a 200 MB JAX argument, 8 items"
    yield Row(f"{work}, passed again", t["ours"], "joblib", t["peer"], at_least=20)

    times = []
    for i in range(5):
        fresh = (big + i).block_until_ready()
        start = time.perf_counter()
        ours(f, range(8), fresh)
        times.append(time.perf_counter() - start)
    yield Row(f"{work}, first time", statistics.median(times), "joblib", t["peer"], at_least=20)

    def private_memory(_, big):
        big.sum().block_until_ready()
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    shutdown()
    few, many = (max(ours(private_memory, range(n), big)) for n in (8, 64))
    yield Row("a worker's private memory, 64 such items", many, "8 items", few, "B", at_most=1.1)


def skewed():
    rng = np.random.default_rng(0)
    cases = {
        "log-normal": rng.lognormal(-5.5, 1.5, 300).tolist(),
        "2,000 instant items, then 20 slow": [0] * 2000 + [0.1] * 20,
    }
    f = lambda seconds: seconds and time.sleep(seconds)
    for name, seconds in cases.items():
        t = compare([ours, peer], f, seconds)
        ideal = max(sum(seconds) / WORKERS, *seconds)
        yield Row(f"skewed times: {name}", t["ours"], "ideal", ideal, at_most=1.1)
        yield Row(f"skewed times: {name}", t["ours"], "joblib", t["peer"])


def devices():
    if jax.device_count() != 8:  # the count is fixed when JAX starts
        environ = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
        table = subprocess.check_output([sys.executable, __file__, "devices"], env=environ)
        print(*table.decode().splitlines()[2:], sep="\n", flush=True)
        return

    def f(x, w):
        return jax.lax.fori_loop(0, 100, lambda _, h: jnp.tanh(h @ w + x), jnp.zeros(16))

    @jax.jit
    def by_hand(xs, w):
        each = lambda xs, w: jax.lax.map(lambda x: f(x, w), xs)
        split = PartitionSpec("i")
        specs = {"in_specs": (split, PartitionSpec()), "out_specs": split, "check_vma": False}
        run = jax.shard_map(each, mesh=Mesh(jax.devices(), "i"), **specs)
        return run(jnp.pad(xs, [(0, 5), (0, 0)]), w)[:1003]

    args, compiles = (jnp.ones((1003, 16)), jnp.eye(16)), []
    mapped = parallel_map(f, backend="devices")
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiles.append(event.endswith("backend_compile_duration"))
    )
    mapped(*args), mapped(*args)
    yield Row("1,003 items on 8 devices: compiles", sum(compiles), unit="", under=2)
    calls = {"ours": mapped, "peer": by_hand}
    t = race({k: lambda g=g: g(*args).block_until_ready() for k, g in calls.items()}, rounds=51)
    yield Row("1,003 items on 8 devices, warm", t["ours"], "shard_map", t["peer"], at_most=1.3)


def lazy():
    memory = []
    for i in parallel_imap(abs, workers=WORKERS)(iter(range(1_000_000))):
        if i % 10_000 == 0:
            memory.append(psutil.Process().memory_info().rss)
    work, early = "`parallel_imap`, 1,000,000 items: peak memory", max(memory[:11])
    yield Row(work, max(memory), "the first 100,000", early, "B", at_most=1.05)


if __name__ == "__main__":
    main(
        trivial,
        executor,
        checkpoint,
        arrays,
        hosts,
        closure,
        importable,
        cold,
        shared,
        skewed,
        devices,
        lazy,
    )
