"""Worker processes: what reaches them, and what happens when they fail."""

import dataclasses
import functools
import importlib
import logging
import mmap
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from parallel_dispatch import MapError, _compat, parallel_imap, parallel_map, shutdown
from parallel_dispatch._backends import _hardware, _processes
from pytree_types import assert_tree_matches


def note(path):
    """Count an event, from any process."""
    with open(path, "a") as file:
        file.write(".")
    return len(path.read_text())


def test_each_worker_traces_once(tmp_path):
    def make():
        w = jnp.arange(3.0)
        return jax.jit(lambda x: (note(tmp_path / str(os.getpid())), x * w)[1])

    for _ in range(2):
        out = parallel_map(make(), workers=2)(jnp.arange(60.0))
    np.testing.assert_array_equal(out, np.outer(np.arange(60), np.arange(3)))
    assert {path.read_text() for path in tmp_path.iterdir()} == {"."}


def test_a_jitted_argument_is_traced_once(tmp_path):
    g = jax.jit(lambda x: (note(tmp_path / "traces"), x)[1])
    for _ in range(2):
        parallel_map(lambda x, g: g(x), workers=1)(range(20), g)
    assert (tmp_path / "traces").read_text() == "."


def test_wrapped_functions():
    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    @jax.custom_vjp
    def doubled_gradient(x):
        return x

    doubled_gradient.defvjp(lambda x: (doubled_gradient(x), None), lambda _, g: (2 * g,))
    assert parallel_map(fibonacci)([60]) == [1_548_008_755_920]
    assert parallel_map(jax.grad(doubled_gradient))([1.0]) == [2]
    assert parallel_map(lambda g: g(1))([fibonacci, doubled_gradient, jax.nn.relu]) == [1, 1, 1]


def test_a_local_class_stays_one_class_and_follows_its_closure():
    scale = 0

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Box:
        x: int

        def scaled(self):
            return jax.tree.map(lambda x: x * scale, self)

    for scale in (2, 3, 2):
        assert (
            parallel_map(Box.scaled, workers=1)([Box(5)]) == [Box(5 * scale)] == [Box(5).scaled()]
        )


def test_an_imported_module_has_the_callers_globals_and_code(tmp_path, monkeypatch):
    source = tmp_path / "sweep_settings.py"
    source.write_text("RATE = 1\ndef scaled(x): return x * RATE\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("sweep_settings")
    try:
        for module.RATE in (1, 7):
            assert parallel_map(module.scaled)([2]) == [2 * module.RATE]
        source.write_text("RATE = 1\ndef scaled(x): return -x * RATE\n")
        os.utime(source, (0, 0))
        assert parallel_map(importlib.reload(module).scaled)([2]) == [-2]
    finally:
        del sys.modules["sweep_settings"]


def test_every_kind_of_assignment_to_a_module_arrives_and_is_undone(tmp_path, monkeypatch):
    (tmp_path / "sweep_state.py").write_text(
        "import numpy as np\n"
        "class Config:\n"
        "    def __init__(self): self.rate = 1\n"
        "_scale, table, config, _cache = 1, np.ones(10**6), Config(), {}\n"
        "_model, _ready = None, False\n"
        "def act(x): return x\n"
        "def load():\n"
        "    global _model, _ready\n"
        "    if not _ready: _model, _ready = 'model', True\n"
        "def look(x):\n"
        "    load()\n"
        "    _cache[len(_cache)] = x\n"
        "    return _scale, table[-1], config.rate, act(x), _model, len(_cache)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("sweep_state")
    look = parallel_map(module.look, workers=1)
    shutdown()  # so that one worker serves all three calls
    try:
        with monkeypatch.context() as patch:
            patch.setattr(module, "_scale", 2)
            patch.setattr(module, "table", np.full(10**6, 3.0))
            patch.setattr(module.config, "rate", 4)
            patch.setattr(module, "act", abs)
            assert look([-5]) == [(2, 3, 4, 5, "model", 1)]
            patch.setattr(module, "act", lambda x: 2 * x)
            assert look([-5]) == [(2, 3, 4, -10, "model", 1)]
        assert look([-5]) == [(1, 1, 1, -5, "model", 1)]
    finally:
        del sys.modules["sweep_state"]


@pytest.mark.slow
def test_workers_do_not_share_numpys_global_draws():
    shutdown()
    draws = parallel_map(lambda _: (os.getpid(), np.random.rand()), workers=2)(range(2))
    assert all(len(set(column)) == 2 for column in zip(*draws, strict=True))


def test_numpys_error_settings_follow_the_caller():
    with np.errstate(divide="raise"), pytest.raises(MapError, match="FloatingPointError"):
        parallel_map(np.reciprocal)([0.0])


def test_a_closure_that_one_item_changes_is_new_for_the_next():
    def counter():
        count = 0

        def advance():
            nonlocal count
            count += 1
            return count

        return advance

    assert parallel_map(lambda g: g())([counter() for _ in range(9)]) == [1] * 9
    assert parallel_map(lambda _, g: g())(range(9), counter()) == [1] * 9
    (advanced,) = parallel_map(lambda g: g() and g)([counter()])
    assert advanced() == 2


def test_equal_throwaway_functions_come_back(tmp_path):
    def echo(i, g):
        # The first is answered only after the caller has let go of later ones.
        (tmp_path / str(i)).touch()
        while i == 0 and not (tmp_path / "7").exists():
            time.sleep(0.01)
        time.sleep(0.3 * (i == 0))
        return g if i == 0 else None

    functions = ((lambda x: x + 1) if i < 2 else None for i in range(8))
    first, *_ = parallel_imap(echo, map_argnums=(0, 1), workers=2)(range(8), functions)
    assert first(1) == 2


def test_environment_and_directory_follow_the_caller(tmp_path, monkeypatch):
    def look(_):
        names = "SWEEP_NAME", "PJRT_NPROC", "CUDA_VISIBLE_DEVICES"
        return os.getcwd(), *map(os.environ.get, names), jax.default_backend()

    parallel_map(look, workers=2)([0, 1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SWEEP_NAME", "new")
    monkeypatch.delenv("PJRT_NPROC", raising=False)
    threads = str(max(1, _hardware.cpu_count() // 2))
    assert parallel_map(look, workers=2)([0]) == [(os.getcwd(), "new", threads, "", "cpu")]


def test_one_gpu_a_worker(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    look = lambda _: os.environ["CUDA_VISIBLE_DEVICES"]
    assert parallel_map(look, gpu_per_worker=True)(range(2)) == ["3", "5"]
    with pytest.raises(ValueError, match=r"needs 3 GPU\(s\), but 2 are visible"):
        parallel_map(look, gpu_per_worker=True, workers=3)(range(2))


@pytest.mark.gpu
def test_a_worker_with_a_gpu_computes_on_it():
    where = lambda _: jax.default_backend()
    assert parallel_map(where, gpu_per_worker=True, workers=1)([0]) == ["gpu"]


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/job/step", "sys/fs/cgroup/job/cpu.max": "250000 100000"},
        {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100"},
    ],
)
def test_container_quotas(tmp_path, monkeypatch, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert _hardware.cpu_count(tmp_path) == 16
    for name, text in (files | {"sys/fs/cgroup/cpu.max": "max 100000"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _hardware.cpu_count(tmp_path) == 3


def test_no_item_sees_anothers_changes():
    def spoil(_, big, small, log, donated):
        seen = big.sum(), small.sum(), len(log), float(donated[0])
        big[:], small[:] = 9, 9
        log.append(1)
        donated.delete()
        return seen

    shared = np.zeros(300_000), np.zeros(2), [], jnp.ones(300_000)
    assert parallel_map(spoil, workers=1)(range(30), *shared) == [(0, 0, 0, 1)] * 30
    assert not shared[0].any()


def test_large_arrays_of_every_kind_arrive_intact():
    base = np.arange(1200 * 1000, dtype=np.float32).reshape(1200, 1000)
    tree = [base.T, base[::2], base.astype(jnp.bfloat16), jnp.asarray(base), jnp.full(10**6, 2.0)]
    tree.append(jax.random.split(jax.random.key(0, impl="rbg"), 100_000))
    as_argument, as_closure = parallel_map(lambda _, shared: (shared, tree))([0], tree)[0]
    assert_tree_matches((as_argument, as_closure), (tree, tree))
    assert as_argument[4].weak_type


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's map of memory")
def test_large_arrays_are_mapped_not_copied():
    def source(_, x):
        address = np.asarray(x).ctypes.data
        with open("/proc/self/maps") as maps:
            for line in maps:
                start, stop = (int(part, 16) for part in line.split()[0].split("-"))
                if start <= address < stop:
                    return line

    for x in (np.ones(10**6), jnp.ones(10**6)):
        assert "memfd:parallel-dispatch" in parallel_map(source)([0], x)[0]


class TwoArguments(Exception):
    def __init__(self, step, loss):
        super().__init__(f"step {step}: {loss}")
        self.step = step


@pytest.mark.parametrize(
    ("make", "text", "cause"),
    [
        (lambda: TwoArguments(3, "nan"), "TwoArguments: step 3: nan", TwoArguments),
        (lambda: KeyError(threading.Lock()), "KeyError: <unlocked", RuntimeError),
        (lambda: SystemExit(4), "SystemExit: 4", SystemExit),
    ],
)
def test_awkward_exceptions(make, text, cause):
    def fail(_):
        raise make()

    with pytest.raises(MapError, match=text) as caught:
        parallel_map(fail)([0])
    assert type(caught.value.__cause__) is cause
    assert "raise make()" in str(caught.value)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_what_cannot_be_pickled_is_named():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"Cannot pickle argument 1 \('guard'\)"):
        parallel_map(lambda x, guard: x)([1], lock)
    with pytest.raises(TypeError, match="Cannot pickle 'lock', which the function uses"):
        parallel_map(lambda x: lock)([1])
    with pytest.raises(RuntimeError, match="cannot unpickle the function or its arguments"):
        parallel_map(lambda x, y: x)([1], Unloadable())
    make = lambda x: x() if callable(x) else x
    items = [1, lock, Unloadable(), lambda: threading.Lock(), Unloadable, 2]
    first, *errors, last = parallel_map(make, on_error="return")(items)
    assert (first, last) == (1, 2)
    texts = "pickle argument 0 ('x')", "not a number", "pickle the result", "cannot be unpickled"
    for error, text in zip(errors, texts, strict=True):
        assert text in str(error)


def test_a_killed_workers_items_are_retried(tmp_path):
    def f(i):
        if i in (700, 701) and note(tmp_path / str(i)) == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return i

    assert parallel_map(f, workers=2)(range(2000)) == list(range(2000))


@pytest.mark.parametrize("retries", [0, 2])
def test_an_item_that_always_kills_its_worker_is_named(tmp_path, retries):
    def f(i):
        if i == 700:
            note(tmp_path / "tries")
            os._exit(3)
        return i

    with pytest.raises(MapError, match=r"Item 700 lost its worker.*exited with code 3") as caught:
        parallel_map(f, workers=2, retries=retries)(range(2000))
    assert len((tmp_path / "tries").read_text()) == retries + 1
    assert caught.value.results.keys() >= set(range(700))


def test_a_kept_worker_that_died_costs_no_retry(until, gone):
    (pid,) = parallel_map(lambda _: os.getpid(), workers=1)([0])
    os.kill(pid, signal.SIGKILL)
    until(lambda: gone(pid))
    assert parallel_map(abs, workers=1, retries=0)([-1]) == [1]


def test_workers_that_cannot_start_are_an_error():
    class Fatal:
        def __reduce__(self):
            return os._exit, (5,)

    with pytest.raises(RuntimeError, match=r"keep dying.*code 5"):
        parallel_map(lambda x, y: x, workers=1)([0], Fatal())


@pytest.mark.slow
@pytest.mark.one_version
def test_timeout():
    out = parallel_map(time.sleep, workers=1, timeout=2, on_error="return")([0, 600, 0])
    assert out[::2] == [None, None]
    assert type(out[1].__cause__) is TimeoutError


def test_dropping_an_iterator_stops_its_workers(tmp_path, until, gone):
    def f(i):
        if i:
            (tmp_path / str(os.getpid())).touch()
            time.sleep(600)

    results = parallel_imap(f, workers=1)(range(5))
    next(results)
    until(lambda: any(tmp_path.iterdir()))
    del results
    assert all(gone(int(path.name)) for path in tmp_path.iterdir())


@pytest.mark.slow
def test_shutdown_and_spawn(monkeypatch, gone):
    pids = parallel_map(lambda _: (os.getpid(), os.getppid()), workers=1)([0])[0]
    shutdown()
    assert all(gone(pid) for pid in pids if pid != os.getpid())
    monkeypatch.setattr(_processes, "START_METHOD", "spawn")
    monkeypatch.setattr(_processes.Processes, "launcher", None)
    monkeypatch.delattr(os, "memfd_create", raising=False)
    f = lambda i, x: (psutil.Process().ppid(), x[i])
    assert parallel_map(f, workers=1)([5], np.arange(10**6)) == [(os.getpid(), 5)]
    shutdown()


def test_a_dead_workers_subprocesses_are_ended(tmp_path, until, gone):
    def crash(_):
        subprocess.run(f"sleep 600 & echo $! > {tmp_path}/pid", shell=True, check=True)
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(MapError, match="SIGKILL"):
        parallel_map(crash, workers=1, retries=0)([0])
    until(lambda: gone(int((tmp_path / "pid").read_text())))


def test_a_gpu_worker_is_not_held_to_the_callers_cpu_and_says_if_it_finds_no_gpu(monkeypatch):
    def look(_):
        return os.environ.get("JAX_PLATFORMS"), jax.config.jax_platforms, jax.default_backend()

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with pytest.warns(RuntimeWarning, match="holds an accelerator.*on the CPU") as seen:
        assert parallel_map(look, gpu_per_worker=True)(range(3)) == [(None, None, "cpu")] * 3
    assert [warning.filename for warning in seen] == [__file__]


@pytest.mark.slow
def test_jax_tells_whether_it_has_started():
    shutdown()
    started = lambda _: (_compat.jax_has_started(), bool(jax.devices()), _compat.jax_has_started())
    assert parallel_map(started)([0]) == [(False, True, True)]


@pytest.mark.parametrize(
    "view",
    [lambda m: m, lambda m: m.T, lambda m: m[::-1, 1::2], np.asarray, lambda m: m[2:].view("u4")],
)
def test_writes_to_a_memmap_reach_its_file(tmp_path, view):
    def fill(i, out):
        out[i] += i + 1
        getattr(out, "flush", int)()

    def add_ten(row):
        row += 10

    out = view(np.memmap(tmp_path / "file", "i4", "w+", offset=12, shape=(5, 6)))
    parallel_map(fill, workers=2)(range(2), out=out)
    parallel_map(lambda i: fill(i, out), workers=2)(range(2))
    parallel_map(add_ten, workers=2)(out)
    parallel_map(add_ten, workers=2)(row for row in out)
    expected = np.zeros((5, 6), "i4")
    view(expected)[:] = 20
    view(expected)[0], view(expected)[1] = 22, 24
    np.testing.assert_array_equal(np.fromfile(tmp_path / "file", "i4", offset=12), expected.ravel())


def test_a_memmap_in_a_module_and_one_whose_file_is_made_again(tmp_path, monkeypatch):
    (tmp_path / "sweep_output.py").write_text("OUT = None\ndef fill(i): OUT[i] = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("sweep_output")
    try:
        for _ in range(2):
            module.OUT = out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", "i4", (3,))
            parallel_map(module.fill, workers=1)([0])
            parallel_map(functools.partial(np.put, out, 1), workers=1)([2])
            assert np.load(tmp_path / "out.npy").tolist() == [1, 2, 0]
            (tmp_path / "out.npy").unlink()
    finally:
        del sys.modules["sweep_output"]


def test_shared_memory_that_a_worker_cannot_map_is_read_only(tmp_path):
    replaced = np.memmap(tmp_path / "file", "u1", "w+", shape=4)
    (tmp_path / "file").unlink()
    (tmp_path / "file").write_bytes(b"abcd")
    with tempfile.TemporaryFile() as file:
        nameless = np.memmap(file, "u1", "w+", shape=4)
    for array in (replaced, nameless, np.frombuffer(mmap.mmap(-1, 4), "u1")):
        assert parallel_map(lambda i, x: x[i])([0], array) == [0]
        with pytest.raises(MapError, match="read-only"):
            parallel_map(lambda i, x: x.fill(1))([0], array)
    private = np.memmap(tmp_path / "file", "u1", "c")
    assert parallel_map(lambda i, x: x.fill(1) or x[i])([0], private) == [1]
    assert (tmp_path / "file").read_bytes() == b"abcd"


def test_records_reach_the_callers_handlers_once_and_at_its_levels(tmp_path, monkeypatch, caplog):
    (tmp_path / "sweep_logs.py").write_text(
        "import logging, threading\n"
        "log = logging.getLogger('sweep_logs')\n"
        f"log.addHandler(logging.FileHandler({str(tmp_path / 'log')!r}))\n"
        "def work(i):\n"
        "    log.debug('hidden')\n"
        "    log.getChild('inner').info('item %d', i, extra={'shape': (2, 3), 'lock': threading.Lock()})\n"
        "    try: 1 / 0\n"
        "    except Exception: logging.getLogger('other').exception('failed')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("sweep_logs")
    try:
        parallel_map(module.work, workers=2)([9])  # at the default level
        module.log.setLevel(logging.INFO)
        parallel_map(module.work, workers=2)(range(3))
    finally:
        module.log.handlers.pop().close()
        del sys.modules["sweep_logs"]
    assert sorted((tmp_path / "log").read_text().splitlines()) == ["item 0", "item 1", "item 2"]
    assert [r.shape for r in caplog.records if r.name == "sweep_logs.inner"] == [(2, 3)] * 3
    assert caplog.text.count("ZeroDivisionError") == 4


def test_a_record_arrives_while_its_item_runs(tmp_path, monkeypatch):
    def work(_):
        logging.getLogger("sweep_live").warning("started")
        while not (tmp_path / "seen").exists():
            time.sleep(0.01)

    handler = logging.Handler()
    handler.emit = lambda record: (tmp_path / "seen").write_text(record.getMessage())
    monkeypatch.setattr(logging.getLogger("sweep_live"), "handlers", [handler])
    parallel_map(work, timeout=60)([0])
    assert (tmp_path / "seen").read_text() == "started"


def test_the_callers_warning_filters_apply(capfd):
    class Diverged(RuntimeWarning):
        pass

    def work(i):
        warnings.warn(f"item {i}", Diverged, stacklevel=1)
        return i

    run = parallel_map(work, workers=2)
    with warnings.catch_warnings(action="ignore"):
        assert run([0]) == [0]
        warnings.filterwarnings("error", "item 1", RuntimeWarning, re.escape(__name__))
        with pytest.raises(MapError, match="Item 1 raised Diverged"):
            run(range(3))
    for action, count in (("always", 6), ("default", 1)):
        with warnings.catch_warnings(record=True, action=action) as seen:
            run([5] * 6)
        assert [(w.category, str(w.message), w.filename) for w in seen] == [
            (Diverged, "item 5", __file__)
        ] * count
    assert capfd.readouterr().err == ""
