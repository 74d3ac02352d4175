"""Tables that are not JAX arrays: NumPy arrays, memory maps and `jax.Ref`s."""

import jax
import jax.numpy as jnp
import jax_gather_ops as jgo
import numpy as np
import pytest

IDS = np.array([[3, -1, 49], [50, 3, -7]])


def reads(table, ids):
    outs = [jgo.lookup(table, ids, mode=mode) for mode in ("nan", "zero", "clip")]
    outs.append(jgo.lookup(table, ids[0], pad_id=-1))
    outs.append(jgo.bag(table, ids, combiner="mean", pad_id=-1))
    outs.append(jgo.bag(table, ids, combiner="max", pad_id=-1))
    outs.append(jgo.bag(table, ids.ravel(), offsets=np.array([0, 2]), mode="zero"))
    return outs


def test_each_kind_of_table_reads_as_a_jax_array_does(normal, same):
    table = normal(50, 3)
    want = jax.jit(reads)(table, IDS)
    same(want[2], table[IDS.clip(0, 49)])
    same(reads(table, IDS), want)
    same(jax.jit(reads)(jax.new_ref(jnp.array(table)), IDS), want)
    same(jgo.lookup(jax.new_ref(jnp.array(table)), [3]), table[[3]])


@pytest.mark.parametrize("read", [jgo.lookup, jgo.bag])
def test_only_the_wanted_rows_of_a_host_table_are_copied(read):
    # These rows share their memory. Copied, they would take four terabytes.
    table = np.broadcast_to(np.arange(1000, dtype=np.float32), (10**9, 1000))
    np.testing.assert_array_equal(read(table, [[999_999_999]]).ravel(), np.arange(1000))


def test_a_memory_map(tmp_path):
    np.save(tmp_path / "table.npy", np.arange(200.0).reshape(100, 2))
    table = np.load(tmp_path / "table.npy", mmap_mode="r")
    assert jgo.bag(table, [[1, 99]]).tolist() == [[200, 202]]
