"""Files that earlier releases wrote, from samples that are kept beside this file."""

import contextlib
import os
import pickle
import re
import shutil
import signal
import sqlite3
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from parallel_dispatch import StaleCheckpointWarning, parallel_imap, parallel_map, read_checkpoint
from pytree_types import assert_tree_matches

CONFIGS = [{"width": width} for width in (2, 0, 3, 2)]


@pytest.fixture
def restore(tmp_path):
    def from_sample(name):
        with contextlib.closing(sqlite3.connect(tmp_path / "old.db")) as db:
            db.executescript(Path(__file__).with_name(f"checkpoint_{name}.sql").read_text())
        return tmp_path / "old.db"

    return from_sample


def resume(path, configs, entry=parallel_map, **more):
    def trial(config, scale, key):
        return "new"

    trial.__module__, trial.__qualname__ = "sweep", "trial"
    options = {"key": jax.random.key(7), "checkpoint": path, "checkpoint_version": "a"}
    return list(entry(trial, backend="serial", **options, **more)(configs, 0.5))


def assert_saved_results(out):
    for i, width in ((0, 2), (2, 3), (3, 2)):
        expected = {
            "array": jnp.arange(width, dtype="float32") / 2,
            "half": jnp.ones(width, jnp.bfloat16),
            "weak": jnp.asarray(float(width)),
            "key": jax.random.fold_in(jax.random.key(7), i),
            "rbg": jax.random.key(width, impl="rbg"),
            "numpy": np.arange(width),
            "activation": jax.nn.relu,
        }
        assert_tree_matches(out[i], expected)
        assert out[i]["weak"].weak_type


def test_format_1_stays_readable(tmp_path):
    def sample(x, shared, key):
        raise AssertionError("every item is saved")

    sample.__module__, sample.__qualname__ = "sweep", "sample"
    with contextlib.closing(sqlite3.connect(tmp_path / "old.db")) as db:
        db.executescript(Path(__file__).with_name("checkpoint_format_1.sql").read_text())
    run = parallel_map(
        sample, backend="serial", key=jax.random.key(0), checkpoint=tmp_path / "old.db"
    )
    out = run([1, 2], {"w": np.arange(3.0), "tags": {"a", None}, "rate": (0.5, b"x")})
    keys = [jax.random.fold_in(jax.random.key(0), i) for i in range(2)]
    assert_tree_matches(out, [(jnp.int32(1), keys[0]), (jnp.int32(2), keys[1])])


@pytest.mark.parametrize("sample", ["format_1_arrays", "format_2"])
def test_jax_arrays_and_keys_resume_and_the_sweep_can_then_grow(restore, sample):
    path = restore(sample)
    rows = {row["index"]: row["result"] for row in read_checkpoint(path)}
    assert_saved_results(rows)
    for configs in (CONFIGS, [*CONFIGS, {"width": 9}]):
        out = resume(path, configs)
        assert_saved_results(out)
        assert out[1] == "new"
    assert out[4] == "new"
    assert re.findall(rb"parallel_dispatch|jax\._src|numpy\._core", path.read_bytes()) == []


def test_format_1_with_other_items_says_how_to_convert_it(restore):
    path = restore("format_1_arrays")
    before = path.read_bytes()
    with pytest.raises(ValueError, match="Repeat the original call once"):
        resume(path, CONFIGS[:2])
    with pytest.raises(ValueError, match="from an iterator"):
        resume(path, iter(CONFIGS), parallel_imap)
    assert path.read_bytes() == before


def test_format_1_with_a_broken_pickle_and_with_a_lambda(restore):
    path = restore("format_1_arrays")
    # As release 0.1.0 stored a function: a pickle within a call of one of its private functions.
    inner = pickle.dumps(abs)
    wrapped = (
        b"cparallel_dispatch._pickling\n_one_copy\nC" + bytes([len(inner)]) + inner + b"\x85R."
    )
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE results SET value = substr(value, 1, 50) WHERE item = 2")
        db.execute("UPDATE results SET value = ? WHERE item = 3", (wrapped,))
    with pytest.warns(RuntimeWarning, match="was damaged"):
        out = resume(path, CONFIGS)
    assert out[1:] == ["new", "new", abs]


def scaled_sweep(path, items, rate, key="made-up-key", offset="0"):
    """The sweep of checkpoint_format_2_captured.sql."""
    scope = {"__name__": "sweep", "ran": [], "CONFIG": {"rate": rate, key: [key]}}
    exec(f"def scaled(x): ran.append(x); return x * CONFIG['rate'] + {offset}", scope)
    return parallel_map(scope["scaled"], backend="serial", checkpoint=path)(items), scope["ran"]


def test_format_2_loses_its_text_and_then_notices_edits(restore):
    path = restore("format_2_captured")
    assert b"made-up-key" in path.read_bytes()
    assert scaled_sweep(path, [2], rate=10) == ([20], [])
    assert b"made-up" not in path.read_bytes()
    assert (list(path.parent.iterdir()), path.stat().st_mode & 0o777) == ([path], 0o600)
    assert scaled_sweep(path, [1, 2], rate=10, offset="1") == ([11, 21], [1, 2])
    assert scaled_sweep(path, [3, 2, 1], rate=10) == ([30, 20, 10], [])
    assert len(read_checkpoint(path)) == 5


def test_format_2_with_a_value_that_has_changed(restore, caplog):
    path = restore("format_2_captured")
    assert scaled_sweep(path, [1, 2, 3], rate=5) == ([5, 10, 15], [1, 2, 3])
    assert "CONFIG[...] in sweep" in caplog.text
    assert scaled_sweep(path, [1, 2, 3], rate=10) == ([10, 20, 30], [])


def test_the_log_of_a_killed_sweep_of_format_2_is_read_but_not_touched(restore, tmp_path):
    source, folder = restore("format_2_captured"), tmp_path / "killed"
    folder.mkdir()
    with contextlib.closing(sqlite3.connect(source, isolation_level=None)) as db:
        last = db.execute("SELECT * FROM trials WHERE rowid = 3").fetchone()
        db.execute("DELETE FROM trials WHERE rowid = 3")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute(f"INSERT INTO trials VALUES ({', '.join('?' * 11)})", last)
        for file in tmp_path.glob("old.db*"):
            shutil.copy(file, folder)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert [row["result"] for row in read_checkpoint(folder / "old.db")] == [10, 20, 30]
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
    assert scaled_sweep(folder / "old.db", [1, 2, 3], rate=10) == ([10, 20, 30], [])
    assert [file.name for file in folder.iterdir()] == ["old.db"]


def test_format_2_with_a_damaged_row(restore):
    path = restore("format_2_captured")
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE trials SET result = ? WHERE rowid = 2", (pickle.dumps(21),))
    with pytest.warns(RuntimeWarning, match="was damaged"):
        assert scaled_sweep(path, [1, 2, 3], rate=10) == ([10, 20, 30], [2])


def test_format_3(tmp_path):
    path = shutil.copy(Path(__file__).with_name("checkpoint_format_3.bin"), tmp_path)
    rows = read_checkpoint(path)
    assert [(row["item"], row["version"]) for row in rows] == [(config, 1) for config in CONFIGS]
    assert_saved_results([row["result"] for row in rows])
    with pytest.warns(StaleCheckpointWarning, match="the code of sweep.trial"):
        out = resume(path, CONFIGS, on_change="keep")
    assert_saved_results(out)
    assert out[1] == "new"


@pytest.mark.slow
@pytest.mark.one_version
@pytest.mark.parametrize("sample", ["format_1_arrays", "format_2"])
def test_a_kill_at_any_step_of_a_conversion_spoils_and_leaves_nothing(restore, sample):
    def attempt(copy, number):
        def count(frame, event, function):
            if event == "c_call" and function.__name__ in ("write", "fsync", "replace"):
                calls.append(frame)
                if len(calls) == number:
                    os.kill(os.getpid(), signal.SIGKILL)

        calls = []
        sys.setprofile(
            lambda frame, *rest: "_checkpoint" in frame.f_code.co_filename and count(frame, *rest)
        )
        resume(copy, CONFIGS)
        sys.setprofile(None)

    path, formats = restore(sample), set()
    for number in (1, 4, 7, 9, 11, 13):
        (folder := path.with_name(str(number))).mkdir()
        copy = Path(shutil.copy(path, folder))
        parallel_map(attempt, workers=1, retries=0, on_error="return")([copy], number)
        formats.add(copy.read_bytes()[:6])
        assert_saved_results(resume(copy, CONFIGS))
        assert list(folder.iterdir()) == [copy]
    assert formats == {b"SQLite", b"parall"}  # kills came both before the change and after it
