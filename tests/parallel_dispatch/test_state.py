"""Workers see the state that the loop would, or the map says why they cannot."""

import collections
import functools
import importlib
import itertools
import random
import sys
import textwrap
import threading
import types

import jax
import numpy as np
import pytest
from parallel_dispatch import Executor, parallel_imap, parallel_map

SOURCE = """
    import functools, sqlite3, threading, jax

    class Config:
        lr = 1
        def rate(self): return self.lr
    class Derived(Config): pass

    VOCAB, _settings, RATE, LAZY, MISSING, LOCK = {}, {"scale": 1}, 1, None, object(), threading.Lock()
    step = jax.jit(lambda x: x)
    _db, _is_open = None, False

    def by_class(x): return x * Derived().rate()
    def by_vocab(x): return VOCAB.get(x, -1)
    def by_underscore(x): return x * _settings["scale"]
    def by_step(x): return int(step(x))
    def by_default(x, scale=1): return x * scale
    def by_attribute(x): return x * getattr(by_attribute, "scale", 1)
    def by_helper(x): return by_default(x * 1.0)
    def by_lazy(x):
        global LAZY
        LAZY = LAZY or 1
        return x * LAZY

    @jax.jit
    def _traced(x): return x * RATE
    @functools.cache
    def _cached(x): return x * RATE
    def by_caches(x): return int(_traced(x)), _cached(x)

    @functools.singledispatch
    def _by_type(x): return x * RATE
    def by_type(x): return _by_type(x)

    def by_identity(x, default=MISSING):
        with LOCK: return default is MISSING, RATE
    def by_connection(x):
        global _db, _is_open
        if not _is_open: _db, _is_open = sqlite3.connect(":memory:"), True
        return _db.execute("SELECT ?", (x,)).fetchone()[0]
"""
_numbers = itertools.count()


@pytest.fixture
def module(tmp_path, monkeypatch):
    name = f"sweep_module_{next(_numbers)}"
    (tmp_path / f"{name}.py").write_text(textwrap.dedent(SOURCE))
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(name)
    del sys.modules[name]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("by_class", lambda m: setattr(m.Config, "lr", 10)),
        ("by_class", lambda m: setattr(m.Derived, "lr", 10)),
        ("by_class", lambda m: setattr(m.Config, "rate", lambda self: 10)),
        ("by_vocab", lambda m: m.VOCAB.update({i: i * 10 for i in range(30_000)})),
        ("by_underscore", lambda m: m._settings.update(scale=10)),
        ("by_step", lambda m: setattr(m, "step", jax.jit(lambda x: 10 * x))),
        ("by_default", lambda m: setattr(m.by_default, "__defaults__", (10,))),
        ("by_attribute", lambda m: setattr(m.by_attribute, "scale", 10)),
        ("by_lazy", lambda m: setattr(m, "LAZY", 10)),
        ("by_helper", lambda m: setattr(m, "by_default", times_ten(m.by_default))),
        ("by_default", lambda m: setattr(m, "by_default", times_ten(m.by_default))),
    ],
)
@pytest.mark.parametrize("route", ["function", "item", "task"])
def test_a_change_at_run_time_reaches_the_workers(module, name, change, route):
    def run():
        f = getattr(module, name)
        if route == "function":
            return parallel_map(f, workers=1)([2, 3])
        if route == "item":
            return parallel_map(lambda g: g(), workers=1)([functools.partial(f, x) for x in (2, 3)])
        with Executor(1) as executor:
            return list(executor.map(f, [2, 3]))

    assert run() != [20, 30]
    change(module)
    assert run() == [20, 30]


def times_ten(f):
    return functools.wraps(f)(lambda x: 10 * f(x))


def test_a_module_as_an_argument(module):
    module.RATE = 7
    assert parallel_map(lambda x, settings: settings.RATE)([0], module) == [7]


def test_a_worker_forgets_what_it_traced_under_an_earlier_value(module):
    for module.RATE in (1, 7, 1):
        assert parallel_map(module.by_caches, workers=1)([2]) == [(2 * module.RATE,) * 2]


def test_what_nobody_changed_stays_the_workers_own(module):
    module.RATE = 7
    assert parallel_map(module.by_identity)([0]) == [(True, 7)]
    assert [module.by_type(2)] == parallel_map(module.by_type)([2]) == [14]
    assert module.by_connection(1) == 1
    assert parallel_map(module.by_connection)([2]) == [2]
    module._db.close()


@pytest.mark.parametrize("backend", ["threads", "devices"])
def test_an_object_that_raises_when_it_is_looked_at(backend, tmp_path):
    class Proxy:
        def __getattribute__(self, name):
            raise RuntimeError("outside a request")

    proxy = Proxy()
    run = parallel_map(lambda x: [x, proxy][0], backend=backend, checkpoint=tmp_path / "s.db")
    assert run([1]) == [1]


def test_a_change_that_cannot_be_sent_is_an_error(module):
    module._settings.update(scale=10, lock=threading.Lock())
    with pytest.raises(ValueError, match=r"\._settings is not what a worker.*\n.*threads"):
        parallel_map(module.by_underscore)([1])
    with pytest.raises(ValueError, match=r"\._settings is not what a worker"):
        parallel_map(lambda g: g(1), on_error="return")([module.by_underscore])


class Simulation:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def draw(self, x):
        return self.rng.normal()

    def double(self, x):
        return 2 * x


def with_closure(rng):
    return lambda x: rng.random()


SHARING = [
    lambda: (lambda x, rng: rng.normal(), [0, 1], np.random.default_rng(0)),
    lambda: (
        lambda x, c: c.rng.rand(),
        [0, 1],
        types.SimpleNamespace(rng=np.random.RandomState(0)),
    ),
    lambda: (lambda x, rng: rng.spawn(1)[0].random(), [0, 1], np.random.default_rng(0)),
    lambda: (Simulation().draw, [0, 1]),
    lambda: (with_closure(random.Random(0)), [0, 1]),
    lambda: (lambda c: c["rng"].normal(), [{"rng": np.random.default_rng(0)}] * 2),
]


@pytest.mark.parametrize("make", SHARING)
def test_one_generator_for_all_items(make, tmp_path):
    in_parallel = [{"backend": name, "workers": 2} for name in ("processes", "threads", "hosts")]
    for options in (*in_parallel, {"backend": "serial", "checkpoint": tmp_path / "s.db"}):
        f, *args = make()
        with pytest.raises(ValueError, match="Give each item its own"):
            parallel_map(f, on_error="return", **options)(*args)
    f, items, *shared = make()
    with Executor(2) as executor, pytest.raises(ValueError, match="Give each item its own"):
        list(executor.map(f, items, *map(itertools.repeat, shared)))
    f, items, *shared = make()
    expected = [f(x, *shared) for x in items]
    f, *args = make()
    assert parallel_map(f, backend="serial")(*args) == expected


def two_generators():
    """Items whose first and last have different generators, as do any two neighbours."""
    pair = np.random.default_rng(0).spawn(2)
    return [{"rng": rng} for rng in pair * 2]


def refilled(items):
    box = {}
    for number, item in enumerate(items):
        box.update(item, number=number)
        yield box


@pytest.mark.parametrize("backend", ["processes", "threads", "serial"])
@pytest.mark.parametrize("entry", [parallel_map, parallel_imap])
@pytest.mark.parametrize("source", [list, collections.deque, iter, refilled])
def test_a_generator_that_some_items_share(backend, entry, source, tmp_path):
    options = {"checkpoint": tmp_path / "s.db"} if backend == "serial" else {"workers": 2}
    run = entry(lambda c, draws: c["rng"].random() if draws else 0, backend=backend, **options)
    with pytest.raises(ValueError, match="Give each item its own"):
        list(run(source(two_generators()), True))
    (tmp_path / "s.db").unlink(missing_ok=True)
    assert list(run(source(two_generators()), False)) == [0] * 4


def test_a_generator_that_some_tasks_share():
    with Executor(2) as executor, pytest.raises(ValueError, match="Give each item its own"):
        list(executor.map(lambda c: c["rng"].random(), two_generators()))


def test_an_idle_generator_in_one_argument_leaves_those_in_another_alone():
    f, spawn = lambda c, rng: rng.random(), lambda: np.random.default_rng(0).spawn(4)
    run = parallel_map(f, backend="threads", workers=2, map_argnums=(0, 1))
    assert run([Simulation()] * 4, spawn()) == [rng.random() for rng in spawn()]


def test_one_generator_on_devices():
    for _ in range(2):
        with pytest.raises(ValueError, match="Give each item its own"):
            parallel_map(with_closure(np.random.default_rng(0)), backend="devices")([0, 1])


@pytest.mark.parametrize("backend", ["processes", "threads"])
def test_an_idle_generator_and_one_for_each_item_are_fine(backend):
    idle, spawn = Simulation(), lambda: np.random.default_rng(0).spawn(3)
    assert parallel_map(idle.double, backend=backend)([1, 2]) == [2, 4]
    f = lambda rng: idle.double(rng.random())
    assert parallel_map(f, backend=backend)(spawn()) == list(map(f, spawn()))
    by_index = parallel_map(lambda i, rngs: f(rngs[i]), backend=backend)
    assert by_index(range(3), spawn()) == list(map(f, spawn()))
    with Executor(backend=backend) as executor:
        assert list(executor.map(f, spawn())) == list(map(f, spawn()))
