"""What a map returns, on every local backend."""

import collections
import functools
import itertools
import sys
import threading
import time
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from parallel_dispatch import MapError, parallel_imap, parallel_map
from pytree_types import ConfigVar, assert_tree_matches

IN_PYTHON = ["serial", "threads", "processes", "hosts"]  # hosts is here a job of one
everywhere = pytest.mark.parametrize("backend", [*IN_PYTHON, "devices"])
in_python = pytest.mark.parametrize("backend", IN_PYTHON)
Pair = collections.namedtuple("Pair", "a b")
SCALE = ConfigVar("scale", 1)


@everywhere
def test_a_list_of_arrays_is_a_list_of_items(backend):
    arrays = [jnp.array([i, 1.0]) for i in range(6)]
    for items in (arrays, tuple(arrays), iter(arrays)):
        out = parallel_map(jnp.sum, backend=backend)(items)
        assert type(out) is list
        assert [float(x) for x in out] == [1, 2, 3, 4, 5, 6]


@everywhere
def test_a_tree_is_mapped_as_by_vmap(backend):
    f = lambda p, w: {"sum": p.a + p.b["x"] @ w, "one": jnp.float32(1), "none": None}
    batch, w = Pair(jnp.arange(5.0), {"x": jnp.ones((5, 3))}), jnp.arange(3.0)
    expected = jax.vmap(f, (0, None))(batch, w)
    assert_tree_matches(parallel_map(f, backend=backend)(batch, w), expected)
    empty = parallel_map(f, backend=backend)(jax.tree.map(lambda x: x[:0], batch), w)
    assert empty["sum"].shape == (0,)


@everywhere
def test_arguments(backend):
    def f(a, b, c, *, args, f=0):
        return a * 100 + b * 10 + c + args + f

    run = parallel_map(f, map_argnums=(-1, 0), backend=backend, workers=1)
    assert run([1, 2], 3, np.array([4, 5]), args=1000, f=10_000).tolist() == [11_134, 11_235]
    assert run([], 3, [], args=0) == []


@everywhere
@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_keys_depend_only_on_the_index(backend, make):
    draw = lambda _, key: jax.random.bits(key)
    expected = [int(draw(0, jax.random.fold_in(make(3), i))) for i in range(11)]
    for workers in (1, None):
        options = {"backend": backend, "workers": workers, "key": make(3)}
        assert [int(x) for x in parallel_map(draw, **options)(range(11))] == expected
    assert [int(x) for x in parallel_imap(draw, **options)(iter(range(11)))] == expected


@everywhere
def test_the_callers_configuration_applies(backend):
    def f(_):
        return jax.random.normal(jax.random.PRNGKey(333), (1,)) * SCALE.value

    with jax.enable_x64(True), SCALE.set(2):
        (wide,) = parallel_map(f, backend=backend)([0])
        assert wide.dtype == np.float64
        assert float(wide[0]) == pytest.approx(2 * -0.9149, abs=2e-4)
    (narrow,) = parallel_map(f, backend=backend)([0])
    assert (narrow.dtype, float(narrow[0])) == (np.float32, pytest.approx(0.7064, abs=1e-4))


@in_python
def test_agrees_with_the_plain_loop(backend, check_against_the_loop):
    check_against_the_loop(backend=backend, workers=2)


@in_python
def test_long_arrays_and_python_numbers(backend):
    out = parallel_map(lambda x: float(x) / 3 if x else 0, backend=backend)(np.arange(2500))
    np.testing.assert_array_equal(out, np.arange(2500) / 3, strict=True)


def invert(x):
    return 12 // x


@in_python
def test_the_first_failure_is_raised_with_what_finished(backend):
    with pytest.raises(MapError, match="Item 2 raised ZeroDivisionError") as caught:
        parallel_map(invert, backend=backend)([1, 2, 0, 3, 0])
    error = caught.value
    assert (error.index, type(error.__cause__)) == (2, ZeroDivisionError)
    assert error.results in ({0: 12, 1: 6}, {0: 12, 1: 6, 3: 4})
    assert "return 12 // x" in error.traceback


@in_python
def test_on_error_return_goes_on(backend):
    out = parallel_map(invert, backend=backend, on_error="return")([0, 2] * 50)
    assert out[1::2] == [6] * 50
    assert [error.index for error in out[::2]] == list(range(0, 100, 2))


def test_results_that_do_not_stack_are_kept():
    with pytest.raises(MapError, match="item 2 cannot be stacked") as caught:
        parallel_map(np.ones, backend="serial")(np.array([1, 1, 3]))
    assert len(caught.value.results) == 3


@everywhere
def test_imap_reads_a_bounded_distance_ahead(backend):
    source = itertools.count()
    results = parallel_imap(lambda x: x + 1, backend=backend)(source)
    assert [int(x) for x in itertools.islice(results, 10)] == list(range(1, 11))
    results.close()
    assert next(source) < 2000


@in_python
def test_imap_yields_all_before_an_error(backend):
    def source():
        yield from range(1, 50)
        raise KeyError("source")

    for items, error in ((source(), KeyError), ([*range(1, 50), 0, 1], MapError)):
        seen = []
        with pytest.raises(error):
            seen.extend(parallel_imap(invert, backend=backend)(items))
        assert seen == [12 // x for x in range(1, 50)]


@everywhere
def test_unordered_pairs_are_the_loops_results(backend):
    pairs = parallel_imap(lambda x: 3 * x, backend=backend, ordered=False)(iter(range(300)))
    assert sorted((i, int(x)) for i, x in pairs) == [(i, 3 * i) for i in range(300)]


@pytest.mark.parametrize("backend", ["threads", "processes", "hosts"])
def test_unordered_results_do_not_wait_for_a_slow_item(backend, tmp_path, until):
    def trial(i):
        if i == 0:
            until((tmp_path / "go").exists)
        return -i

    pairs = parallel_imap(trial, backend=backend, workers=2, ordered=False)(range(100))
    assert sorted(itertools.islice(pairs, 99)) == [(i, -i) for i in range(1, 100)]
    (tmp_path / "go").touch()
    assert list(pairs) == [(0, 0)]


@in_python
def test_unordered_failures(backend):
    seen = {}
    with pytest.raises(MapError, match="Item 2 raised"):
        seen.update(parallel_imap(invert, backend=backend, ordered=False)([1, 2, 0, 3]))
    assert seen in ({0: 12, 1: 6}, {0: 12, 1: 6, 3: 4})
    run = parallel_imap(invert, backend=backend, ordered=False, on_error="return")
    assert dict(run([1, 0]))[1].index == 1


def test_unordered_items_from_a_source_that_refills_them():
    pairs = parallel_imap(first_value, backend="threads", workers=2, ordered=False)
    assert dict(pairs(refilling("array", 200))) == {i: i for i in range(200)}


def test_slow_items_after_many_fast_ones_are_spread():
    def f(i):
        time.sleep(0.1 if 3000 <= i < 3008 else 0)
        return threading.get_ident()

    # Left in their chunk, all eight would run on one worker.
    assert len(set(parallel_map(f, backend="threads", workers=4)(range(3400))[3000:3008])) > 1


@pytest.mark.parametrize("backend", ["threads", "processes", "hosts"])
def test_nested_maps_from_several_threads(backend):
    def outer(n):
        return sum(parallel_map(abs, backend=backend)(range(n)))

    with ThreadPoolExecutor(3) as pool:
        sums = list(pool.map(parallel_map(outer, backend=backend, workers=2), [range(5)] * 3))
    assert sums == [[0, 0, 1, 3, 6]] * 3


def test_warnings():
    run = parallel_map(lambda x, weights: x, backend="serial")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            run([1, 2, 3], np.ones(3))
        run([1, 2, 3], np.ones(4))
    (warning,) = seen
    assert "argument 1 ('weights')" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.parametrize(
    ("options", "args", "text"),
    [
        ({"map_argnums": (0, 1)}, ([1], [1, 2]), r"\('a'\) has 1, argument 1 \('b'\) has 2"),
        ({"map_argnums": 2}, ([1], 2), "map_argnums=2 is out of range"),
        ({"map_argnums": (1, -1)}, (1, [2]), "twice"),
        ({"map_argnums": "a"}, (), "map_argnums must be"),
        ({}, (3, 4), r"Cannot map over argument 0 \('a'\), which is 3"),
        ({}, ({"x": np.ones(2), "y": np.ones(3)}, 1), r"argument 0.*\['y'\] has length 3"),
        ({"backend": "mpi"}, (), "backend must be one of"),
        ({"workers": 0}, (), "workers must be at least 1"),
        ({"key": 0}, (), "key must be one random key"),
        ({"timeout": float("nan")}, (), "timeout must be"),
        ({"backend": "threads", "timeout": 1}, (), "cannot honour timeout=1"),
        ({"backend": "devices", "on_error": "return"}, (), "cannot honour on_error"),
        ({"vectorize": True}, (), "use backend='devices'"),
        ({"device_per_worker": True}, (), "use backend='threads' or 'hosts'"),
        ({"backend": "threads", "platform": "cpu"}, (), "without device_per_worker"),
        ({"backend": "ray", "start_timeout": 0}, (), "start_timeout must be"),
        ({"backend": "hosts", "timeout": 1}, (), "cannot honour timeout=1"),
        ({"on_change": "ignore"}, (), "on_change must be .* got 'ignore'"),
        ({"checkpoint_version": 2}, (), "no checkpoint"),
    ],
)
def test_bad_input(options, args, text):
    with pytest.raises((ValueError, TypeError), match=text):
        parallel_map(lambda a, b: a, **options)(*args)


def test_unequal_iterators_and_tracers():
    with pytest.raises(ValueError, match=r"argument 1 .* ended after 1 items"):
        list(parallel_imap(pow, map_argnums=(0, 1), backend="serial")(iter([1, 2]), iter([1])))
    with pytest.raises(TypeError, match='backend="devices"'):
        jax.jit(parallel_map(abs))(jnp.ones(2))


def test_progress(capsys, monkeypatch):
    monkeypatch.setattr("parallel_dispatch._progress._DELAY", 0)
    parallel_map(abs, backend="serial")(range(3))
    assert capsys.readouterr().err == ""
    parallel_map(abs, backend="serial", progress=True)(range(3))
    assert "3/3" in capsys.readouterr().err
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    for progress in (None, False):
        parallel_map(abs, backend="serial", progress=progress)(range(3))
        assert ("3/3" in capsys.readouterr().err) == (progress is None)


def test_progress_in_a_notebook(capsys, monkeypatch):
    class IPython:
        get_ipython = type("Shell", (), {"kernel": None})

    monkeypatch.setattr("parallel_dispatch._progress._DELAY", 0)
    monkeypatch.setitem(sys.modules, "IPython", IPython)
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    parallel_map(abs, backend="serial")(range(3))
    assert "3/3" in capsys.readouterr().err


class Batch:
    def __init__(self):
        self.lock, self.values = threading.Lock(), [0]


def refilling(kind, count):
    """Yields `count` items, each made by overwriting an earlier one."""
    ring = [np.zeros(2, int) for _ in range(3)]
    row, nested, data, batch = [0], {"x": [np.zeros(1, int)]}, bytearray(1), Batch()
    for i in range(count):
        ring[0 if kind != "ring" else i % 3][:] = nested["x"][0][:] = i
        row[0] = data[0] = batch.values[0] = i
        yield {
            "array": ring[0],
            "ring": ring[i % 3],
            "view": ring[0][:1],
            "list": row,
            "nested": nested,
            "bytearray": data,
            "memoryview": memoryview(data),
            "object": batch,
        }[kind]


def first_value(item):
    item = item["x"][0] if isinstance(item, dict) else getattr(item, "values", item)
    return int(item[0])


@in_python
@pytest.mark.parametrize(
    "kind", ["array", "ring", "view", "list", "nested", "bytearray", "memoryview", "object"]
)
def test_a_source_that_refills_its_items(backend, kind):
    if kind in ("memoryview", "object") and backend in ("processes", "hosts"):
        kind = "array"  # those two cannot be pickled

    class Loader:
        __len__ = lambda self: 40
        __iter__ = lambda self: refilling(kind, 40)

    for entry in (parallel_map, parallel_imap):
        for source in (refilling(kind, 40), Loader()):
            assert list(entry(first_value, backend=backend, workers=2)(source)) == list(range(40))


@everywhere
def test_a_refilling_source_too_large_to_read_ahead(backend, monkeypatch):
    monkeypatch.setattr("parallel_dispatch._snapshots._READ_AHEAD_BYTES", 1000)
    for entry in (parallel_map, parallel_imap):
        out = entry(lambda x: x[0] + 0, backend=backend)(refilling("array", 40))
        assert [int(x) for x in out] == list(range(40))


@pytest.mark.parametrize(
    ("make", "refill"),
    [
        (lambda: np.zeros(1000), lambda x, i: x.put(777, i)),
        (lambda: bytearray(2), lambda x, i: x.__setitem__(1, i)),
        (lambda: [0], lambda x, i: x.__setitem__(0, [i])),
        (dict, lambda x, i: x.update(epoch=i)),
        (types.SimpleNamespace, lambda x, i: setattr(x, "epoch", i)),
        (lambda: functools.partial(int), lambda x, i: x.keywords.update(base=i)),
    ],
)
@pytest.mark.parametrize("is_in_every_item", [False, True])
@pytest.mark.parametrize("entry", [parallel_map, parallel_imap])
def test_reuse_that_begins_late(make, refill, is_in_every_item, entry, monkeypatch):
    monkeypatch.setattr("parallel_dispatch._snapshots._READ_AHEAD_BYTES", 300)  # both then stream

    def source():
        part = make()
        for i in range(40):
            if i > 20:
                refill(part, i)
            yield i, {"x": part if is_in_every_item or i >= 20 else make()}

    def f(pair):
        time.sleep(0.001)  # time for the source to go on, if it is allowed to
        return repr(pair[1]["x"])

    assert list(entry(f, backend="threads", workers=2)(source())) == list(map(f, source()))


def test_a_result_that_is_a_view_of_a_refilled_buffer_is_intact_when_it_is_yielded():
    views = parallel_imap(lambda x: x[:1], backend="threads", workers=2)(refilling("array", 200))
    assert [int(view[0]) for view in views] == list(range(200))


def test_items_that_hold_a_sources_objects_still_run_at_the_same_time():
    together = threading.Barrier(2, timeout=60)
    run = parallel_imap(lambda x: together.wait(), backend="threads", workers=2)
    assert sorted(run([i] for i in range(2))) == [0, 1]


def test_the_items_of_a_stream_are_not_kept():
    alive, config = weakref.WeakValueDictionary(), {"rate": float("nan")}

    def source():
        for i in range(300):
            alive[i] = array = np.full(2, i)
            yield {"x": array, "config": config}

    def f(item):
        item["x"] += 1
        return int(item["x"][0])

    results = parallel_imap(f, backend="threads", workers=2)(source())
    assert list(itertools.islice(results, 299)) == list(range(1, 300))
    assert not any(i in alive for i in range(16, 30))


@in_python
def test_many_small_records_stack_as_by_numpy(backend):
    a, b = np.arange(400), np.arange(800, dtype="f4").reshape(2, 400).T
    f = lambda row: {"z": (row["a"], float(row["a"])), "b": row["b"], "name": "x"}
    out = parallel_map(f, backend=backend)({"a": a, "b": b})
    assert_tree_matches(out, {"z": (a, a.astype(float)), "b": b, "name": "x"})
    assert_tree_matches(parallel_map(lambda x: (x, {"y": 1}), backend=backend)(a), (a, {"y": a**0}))


@pytest.mark.parametrize("backend", ["serial", "threads"])
@pytest.mark.parametrize("entry", [parallel_map, parallel_imap])
def test_a_generators_items_are_the_callers_own_objects(backend, entry):
    grid, log = np.zeros((40, 2)), []

    def fill(pair):
        pair[0][:] = 1
        pair[1].append(1)

    list(entry(fill, backend=backend)((row, log) for row in grid))
    assert (grid.sum(), len(log)) == (80, 40)


@in_python
def test_items_and_results_of_numpy_keep_their_types(backend):
    grid = np.arange(60, dtype="f4").reshape(10, 2, 3)
    columns = [np.arange(300, dtype="u1"), grid, grid.transpose(0, 2, 1), grid.astype(">f8")]
    columns += [
        [np.int8(1), np.float32(2), 3, np.array(4), np.ones(1), np.ones(2)] * 20,
        np.array(["a", "bc"]),
        jnp.ones((9, 2), jnp.bfloat16),
    ]
    look = lambda x: (type(x).__name__, str(np.asarray(x).dtype), np.asarray(x).tolist())
    for column in columns:
        assert list(parallel_imap(look, backend=backend)(column)) == list(map(look, column))
        assert list(map(look, parallel_imap(lambda x: x, backend=backend)(column))) == list(
            map(look, column)
        )


@pytest.mark.parametrize("backend", ["threads", "hosts"])
def test_a_device_for_each_worker(need_devices, backend):
    devices, together = need_devices(3), threading.Barrier(3, timeout=60)

    def trial(x, params, key):
        together.wait()  # so that each of the three items has a worker of its own
        params["log"].append(1)
        arrays = [jnp.ones(2), x + 1, params["w"] * 2, jax.random.normal(key)]
        (device,) = {d.id for array in arrays for d in array.devices()}
        return device, jax.device_put(x * params["w"], devices[device])

    xs, params = (
        jax.device_put(jnp.arange(3.0), devices[0]),
        {"w": jax.device_put(2.0, devices[1]), "log": []},
    )
    options = {"backend": backend, "workers": 3, "key": jax.random.key(0)}
    used, out = parallel_map(trial, device_per_worker=True, **options)(xs, params)
    assert (sorted(used), out.tolist(), params["log"]) == (
        [d.id for d in devices],
        [0, 2, 4],
        [1] * 3,
    )
    with pytest.raises(ValueError, match="workers=1000, but there are"):
        parallel_map(abs, backend=backend, workers=1000, device_per_worker=True)([1])
