import collections
import contextlib
import dataclasses
import datetime
import functools
import itertools
import os
import resource
import sqlite3
import threading
import time
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parallel_dispatch import (
    MapError,
    StaleCheckpointWarning,
    parallel_imap,
    parallel_map,
    read_checkpoint,
)
from pytree_types import assert_tree_matches


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "sweep.db"


def saved(path):
    return {row["index"] for row in read_checkpoint(path) if row["error"] is None}


@pytest.mark.slow
@pytest.mark.one_version
def test_resume_after_sigkill(script, tmp_path, until):
    source = """
        import dataclasses, pathlib, time
        from parallel_dispatch import parallel_map

        @dataclasses.dataclass
        class Result:
            value: int

        def f(i, names):
            run = pathlib.Path("run").read_text()
            with open(run, "a") as log:
                print(i, file=log)
            time.sleep(600 if run == "first" and i >= 30 else 0.001)
            return Result(i * i)

        out = parallel_map(f, workers=2, checkpoint="sweep.db")(range(60), {"a", "b", "c"})
        assert out == [Result(i * i) for i in range(60)]
    """
    ran = lambda name: set(map(int, (tmp_path / name).read_text().split()))
    (tmp_path / "run").write_text("first")
    process = script(source, PYTHONHASHSEED="1")
    until(lambda: (tmp_path / "first").exists() and max(ran("first"), default=0) >= 30)
    process.kill()
    process.wait()
    before = saved(tmp_path / "sweep.db")
    (tmp_path / "run").write_text("second")
    process = script(source, PYTHONHASHSEED="2")
    assert process.communicate(timeout=200)[1] == ""
    assert before
    assert ran("second") == set(range(60)) - before


@pytest.mark.parametrize("backend", ["serial", "threads", "processes", "devices"])
def test_fix_a_bug_and_resume_on_any_backend(path, backend):
    def f(x):
        return 12 // int(x - 3)

    with pytest.raises(MapError):
        parallel_map(f, backend="serial", checkpoint=path)(range(40))

    def f(x):
        return x

    expected = [-4, -6, -12, *range(3, 40)]
    options = {"backend": backend, "checkpoint": path, "on_change": "keep"}
    with pytest.warns(StaleCheckpointWarning, match="the code of .*f"):
        assert parallel_map(f, **options)(range(40)) == expected
    with pytest.warns(StaleCheckpointWarning):
        assert list(parallel_imap(f, **options)(list(range(40)))) == expected
    assert parallel_map(f, backend=backend, checkpoint=path)(range(40)) == list(range(40))


def add(x, y=0, key=None):
    return x + y


@pytest.mark.parametrize(
    ("f", "args", "options", "what"),
    [
        (max, ([1, 2], 3), {}, "function"),
        (add, ([1, 2], 3.0), {}, "inputs"),
        (functools.partial(add, key=1), ([1, 2], 3), {}, "inputs"),
        (add, ([1, 2], 3), {"key": jax.random.key(0)}, "inputs"),
        (add, ([1, 2], 3), {"checkpoint_version": 2}, "checkpoint_version"),
    ],
)
def test_another_sweep_is_refused(path, f, args, options, what):
    parallel_map(add, backend="serial", checkpoint=path)([1, 2], 3)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"another sweep: it differs in {what}"):
        parallel_map(f, backend="serial", checkpoint=path, **options)(*args)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("contents", "text"),
    [
        ("My notes.\n" * 100, "is not a checkpoint"),
        ("CREATE TABLE mine (x)", "not a checkpoint"),
        ("parallel-dispatch checkpoint, format 4\n", "has format 4"),
    ],
)
def test_other_files_are_left_alone(tmp_path, contents, text):
    path = tmp_path / "file"
    if not contents.startswith("CREATE"):
        path.write_text(contents)
    else:
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.executescript(contents)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=text):
        parallel_map(abs, backend="serial", checkpoint=path)([1])
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_a_full_disk(path):
    run = parallel_map(bytes, backend="serial", checkpoint=path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(MapError, match="disk is full") as caught:
            run([20_000] * 10)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved(path) == set(range(caught.value.index)) != set()
    assert caught.value.index in caught.value.results
    assert run([20_000] * 10) == [bytes(20_000)] * 10


def test_inputs_that_cannot_identify_a_sweep(path):
    with pytest.raises(TypeError, match=r"digest of argument 0 \('x'\)"):
        parallel_map(add, backend="serial", checkpoint=path.with_name("other"))([threading.Lock()])
    with pytest.raises(TypeError, match=r"digest of argument 1 \('y'\)"):
        parallel_map(add, backend="serial", checkpoint=path)([1], (x for x in ()))
    with pytest.raises(OSError, match="Cannot open checkpoint"):
        parallel_map(abs, backend="serial", checkpoint=path.parents[1])([1])


@dataclasses.dataclass
class Settings:
    tags: object


def test_values_bound_beneath_a_wrapper_identify_the_sweep(tmp_path):
    def sweep(scale):
        f = jax.jit(functools.partial(lambda x, scale: x * scale, scale=scale))
        return parallel_map(f, backend="serial", checkpoint=tmp_path / "sweep.db")([1])

    assert sweep(2) == sweep(2) == [2]
    with pytest.raises(ValueError, match="differs in inputs"):
        sweep(3)


@given(sweeps=st.lists(st.lists(st.integers(0, 4), max_size=7), min_size=2, max_size=4))
def test_only_new_items_run_however_a_sweep_is_edited(tmp_path_factory, sweeps):
    def trial(config):
        ran.append(config["n"])
        return config["n"], next(serial_numbers)

    path, ran, serial_numbers = tmp_path_factory.mktemp("edits") / "s.db", [], itertools.count()
    have, known = collections.Counter(), collections.defaultdict(list)
    for sweep in sweeps:
        ran.clear()
        out = parallel_map(trial, backend="serial", checkpoint=path)([{"n": n} for n in sweep])
        assert collections.Counter(ran) == collections.Counter(sweep) - have
        have |= collections.Counter(sweep)
        assert [n for n, _ in out] == sweep
        assert len(set(out)) == len(out)  # equal items are separate trials
        for n in set(sweep):
            mine = [result for result in out if result[0] == n]
            assert mine[: len(known[n])] == known[n][: len(mine)]
            known[n] = max(known[n], mine, key=len)


def test_a_result_is_reused_only_under_its_own_random_key(path):
    def draw(x, key):
        ran.append(x)
        return x, int(jax.random.bits(key))

    key = jax.random.key(0)
    for items, new in (("abc", "abc"), ("axcd", "xd"), ("cxa", "ca")):
        ran = []
        out = parallel_map(draw, backend="serial", key=key, checkpoint=path)(list(items))
        assert "".join(ran) == new
        assert out == [draw(x, jax.random.fold_in(key, i)) for i, x in enumerate(items)]


def test_rows_of_an_array_and_an_endless_iterator_resume(path):
    def total(row):
        ran.append(int(row[0]))
        row[:] = -1  # which must not change what the item is known by
        return len(ran)

    ran = []
    parallel_map(total, backend="serial", checkpoint=path)(np.array([[2], [0]]))
    endless = parallel_imap(total, backend="serial", checkpoint=path)(
        np.array([i]) for i in itertools.count()
    )
    with contextlib.closing(endless):
        assert list(itertools.islice(endless, 4)) == [2, 3, 1, 4]


def filled(i):
    return np.full(150, 1000 + i)


@pytest.mark.parametrize("damage", ["a result", "a size", "the sweep", "a page", "the end"])
def test_damage_is_found_and_those_items_run_again(path, damage):
    ran = []
    run = parallel_map(lambda i: ran.append(i) or filled(i), backend="serial", checkpoint=path)
    run(range(20))
    raw = bytearray(path.read_bytes())
    place = raw.rindex(filled(7)[:10].tobytes())
    match damage:
        case "a result":
            raw[place] ^= 16
        case "a size":
            raw[raw.rindex(b"record", 0, place) + 12] ^= 1
        case "the sweep":
            raw[raw.index(b"<lambda>")] ^= 1
        case "a page":
            raw[place // 4096 * 4096 : place // 4096 * 4096 + 4096] = bytes(4096)
        case "the end":
            del raw[-6000:]
    path.write_bytes(raw)
    ran.clear()
    with pytest.warns(RuntimeWarning, match="was damaged"):
        np.testing.assert_array_equal(run(range(20)), [filled(i) for i in range(20)])
    assert len(ran) <= 6
    assert ran == [7] or damage != "a result"
    ran.clear()
    run(range(20))  # with no second warning
    assert (ran, saved(path), list(path.parent.iterdir())) == ([], set(range(20)), [path])


def test_no_flipped_bit_gives_a_wrong_result(path):
    run = parallel_map(filled, backend="serial", checkpoint=path)
    run(range(8))
    sound, rng, outcomes = path.read_bytes(), np.random.default_rng(0), collections.Counter()
    for place in rng.choice(np.flatnonzero(np.frombuffer(sound, np.uint8)), 60):
        raw = bytearray(sound)
        raw[place] ^= 1 << int(rng.integers(8))
        path.write_bytes(raw)
        try:
            with warnings.catch_warnings(record=True, action="always") as seen:
                np.testing.assert_array_equal(run(range(8)), [filled(i) for i in range(8)])
            outcomes["repaired" if seen else "harmless"] += 1
        except (ValueError, OSError):
            assert place <= sound.index(b"\n")  # the first line
    assert outcomes["repaired"] > 20


def test_a_kill_at_any_byte_loses_only_what_was_being_written(path):
    run = parallel_map(filled, backend="serial", checkpoint=path)
    sizes = []
    for count in range(1, 6):
        run(range(count))
        sizes.append(path.stat().st_size)
    whole = path.read_bytes()
    for size in [0, *np.random.default_rng(0).integers(sizes[0] - 1500, len(whole), 20)]:
        path.write_bytes(whole[:size])
        assert saved(path) == {i for i, end in enumerate(sizes) if end <= size}
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            assert_tree_matches(run(range(5)), [filled(i) for i in range(5)])
        assert (saved(path), list(path.parent.iterdir())) == (set(range(5)), [path])


def test_a_reader_changes_nothing_even_without_locks(path, monkeypatch):
    def look():
        return [(x, x.read_bytes(), x.stat().st_mtime_ns) for x in path.parent.iterdir()]

    def refuse(*args):
        raise OSError("No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    for count, _ in enumerate(parallel_imap(abs, backend="serial", checkpoint=path)(range(5)), 1):
        before = look()
        assert (len(read_checkpoint(path)), look()) == (count, before)


def test_a_finished_checkpoint_needs_no_right_to_write(path, monkeypatch):
    run = parallel_map(abs, backend="serial", checkpoint=path)
    run([-1, -2])
    monkeypatch.chdir(path.parent)
    path.chmod(0o444)
    path.parent.chmod(0o555)

    def read_only(name, flags, *rest, real=os.open):  # for root, whom the modes do not stop
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise PermissionError(name)
        return real(name, flags, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", read_only)
        assert (saved(path), run([-2, -1])) == ({0, 1}, [2, 1])
        with pytest.raises(OSError, match="Cannot open checkpoint"):
            run([-3])
    path.parent.chmod(0o755)


def test_two_sweeps_share_a_file(path):
    def sweep(start):
        return parallel_map(filled, backend="serial", checkpoint=path)(range(start, start + 100))

    parallel_map(sweep, workers=2)([0, 100])
    assert sorted(row["result"][0] for row in read_checkpoint(path)) == list(range(1000, 1200))


@pytest.mark.slow
@pytest.mark.one_version
def test_a_result_of_over_a_gigabyte(path):
    def huge(i):
        ran.append(i)
        out = np.zeros(1_050_000_000, np.uint8)
        out[-1] = 7
        return out

    ran = []
    for _ in range(2):
        (out,) = parallel_map(huge, backend="serial", checkpoint=path)([0])
        assert (len(out), out[-1], ran) == (1_050_000_000, 7, [0])
    path.unlink()


class Model(eqx.Module):
    w: jax.Array


def test_rows_can_be_read_while_the_sweep_runs(path):
    def trial(config):
        if config["lr"] == 3:
            seen.append(pd.DataFrame(read_checkpoint(path)))
        time.sleep(0.05 * (config["lr"] == 1))
        return {"loss": 6 // config["lr"]}

    seen, start = [], datetime.datetime.now(datetime.UTC)
    run = parallel_map(trial, backend="serial", checkpoint=path, on_error="return")
    run([{"lr": 1}, {"lr": 0}, {"lr": 3}])
    (table,) = seen
    assert table["index"].tolist() == [0, 1]
    assert table["item"].tolist() == [{"lr": 1}, {"lr": 0}]
    assert table["result"].tolist() == [{"loss": 6}, None]
    assert table["seconds"][0] >= 0.05
    assert table["error"].isna().tolist() == [True, False]
    assert table["error"][1].startswith("ZeroDivisionError")
    assert "6 // config" in table["traceback"][1]
    assert (table["finished"] >= start).all()


def test_a_failure_gives_way_to_a_result_and_workers_time_each_item(path, tmp_path):
    def trial(seconds):
        time.sleep(seconds)
        return (tmp_path / "data").read_text()

    run = parallel_map(trial, workers=1, checkpoint=path, on_error="return")
    run([0.1])
    assert read_checkpoint(path)[0]["error"].startswith("FileNotFoundError")
    (tmp_path / "data").write_text("found")
    run([0.1])
    (row,) = read_checkpoint(path)
    assert (row["result"], row["error"], row["seconds"] >= 0.1) == ("found", None, True)


def test_a_reader_without_the_sweeps_classes(path, monkeypatch):
    parallel_map(lambda x: Settings(len(x.tags)), backend="serial", checkpoint=path)(
        [Settings("ab"), Settings(bytes(10**5))]
    )
    monkeypatch.delitem(globals(), "Settings")
    small, large = read_checkpoint(path)
    assert (small["item"].tags, small["result"].tags) == ("ab", 2)
    assert large["item"].startswith("Settings(tags=b'")


def test_reading_what_is_no_checkpoint(tmp_path):
    with pytest.raises(FileNotFoundError, match="no file at path="):
        read_checkpoint(tmp_path / "absent.db")
    (tmp_path / "notes").write_text("My notes.\n" * 100)
    with pytest.raises(ValueError, match="cannot be read as a checkpoint"):
        read_checkpoint(tmp_path / "notes")
    assert [x.name for x in tmp_path.iterdir()] == ["notes"]


@pytest.mark.filterwarnings("ignore::parallel_dispatch.StaleCheckpointWarning")
def test_results_of_every_kind_resume_as_they_were(path):
    grid = np.arange(6.0).reshape(2, 3)
    frozen = np.broadcast_to(np.float32(1), (2, 2))
    values = [grid.T, grid[:, ::2], frozen, np.array(3), np.zeros((0, 2)), np.array(["a", "bc"])]
    values += [np.array([(1, 2.0)], "i4,f8"), np.array(["2020"], "M8[Y]"), np.float16(2), 1j]
    values += [jnp.zeros(0), jnp.ones(2, jnp.bfloat16), jax.random.key(1), Model(jnp.ones(2))]
    values += [
        eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0), activation=jax.nn.gelu, final_activation=abs)
    ]
    for function in (values.__getitem__, [None].__getitem__):  # the second must not run
        out = parallel_map(
            lambda i, f=function: f(i), backend="serial", checkpoint=path, on_change="keep"
        )(range(len(values)))
        assert_tree_matches(out, values)
    assert out[0].flags.writeable
