"""Quantised tables, and `jax.export` of every kind of read."""

import dataclasses

import jax
import jax.numpy as jnp
import jax_gather_ops as jgo
import numpy as np
import pytest

IDS = np.array([[4, 0, 4, -1], [2, 6, 1, 3], [5, 7, 0, 0]], np.int32)


def rounded(table, bits):
    low = table.min(1, keepdims=True)
    step = (table.max(1, keepdims=True) - low) / np.float32(2**bits - 1)
    return np.round((table - low) / np.where(step > 0, step, 1)) * step + low


@pytest.mark.parametrize("bits", [8, 4])
def test_every_width(bits, path, normal, same):
    tables = [normal(7, width) for width in (1, 3, 8, 17, 66, 128, 151)]
    reads = lambda q: (q.dequantize(), jgo.lookup(q, IDS[1]), jgo.bag(q, IDS[1]))
    got = jax.jit(lambda tables: [reads(jgo.quantize(t, bits)) for t in tables])(tables)
    wanted = [rounded(t, bits) for t in tables]
    same(got, [(t, t[IDS[1]], t[IDS[1]].sum(0)) for t in wanted])


def reads(table, ids, weights, lengths):
    flat = ids.ravel()
    return [
        *(jgo.lookup(table, ids, mode=mode, pad_id=-1) for mode in ("nan", "zero", "clip")),
        *(jgo.bag(table, ids, combiner=c, pad_id=-1) for c in ("mean", "max")),
        jgo.bag(table, ids, weights=weights, combiner="sqrtn", mode="zero"),
        jgo.bag(table, flat, lengths=lengths, weights=weights.ravel(), pad_id=-1),
        jgo.bag(table, flat, offsets=jnp.cumsum(lengths) - lengths, combiner="max", mode="clip"),
    ]


def test_a_quantised_table_reads_as_its_values(path, normal, same):
    table, args = normal(7, 5), (IDS, normal(3, 4), np.array([5, 0, 6]))

    @jax.jit
    def run(table):
        pooled = lambda w: jnp.sin(jgo.bag(table, IDS, weights=w, mode="zero")).sum()
        both = jax.tree.map(lambda x: jnp.stack([x, x[::-1]]), table)
        mapped = jax.vmap(jgo.bag, (None, 0))(table, IDS), jax.vmap(jgo.bag)(both, IDS[:2])
        return reads(table, *args), jax.grad(pooled)(args[1]), mapped

    same(run(jgo.quantize(table, bits=4)), run(rounded(table, 4)))


def test_size_dtype_and_odd_rows():
    table = jnp.ones((3, 128), jnp.bfloat16).at[0, 0].set(np.inf).at[1, 0].set(np.nan)
    assert [jgo.quantize(table, bits).data.nbytes for bits in (8, 4)] == [3 * 136, 3 * 72]
    rows = jgo.lookup(jgo.quantize(table), [0, 1, 2])
    assert rows.dtype == jnp.bfloat16
    np.testing.assert_array_equal(np.asarray(rows, float)[:, 5], [np.nan, np.nan, 1])
    with pytest.raises(ValueError, match="needs uint8 data of shape"):
        jgo.lookup(dataclasses.replace(jgo.quantize(table), bits=4), 0)


def test_stored_bytes_keep_their_meaning():
    tail = [*np.float32([2, -1]).view(np.uint8)]
    for bits, codes in ((8, [1, 2, 3]), (4, [0x31, 0x02])):
        table = jgo.QuantizedTable(np.uint8([codes + tail]), bits, 3, np.dtype(np.float32))
        assert jgo.lookup(table, 0).tolist() == [1, 3, 5]


def test_a_sharded_quantised_table(need_devices, normal, same):
    table, ids = normal(8, 5), np.abs(IDS.T)
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,), devices=need_devices(4))
    with jax.set_mesh(mesh):
        sharded, split = jax.device_put((table, ids), jax.P("x"))
        got = jax.jit(jgo.bag)(jgo.quantize(sharded), split)
    same(got, rounded(table, 8)[ids].sum(1))


@pytest.mark.parametrize("quantised", [False, True])
def test_every_read_exports_for_any_batch_size(quantised, normal, same):
    table = jgo.quantize(normal(7, 5)) if quantised else normal(7, 5)
    args = IDS, normal(3, 4), np.array([5, 0, 6], np.int32)
    types = jax.export.symbolic_args_specs(args, ("b, 4", "b, 4", "n"))
    exported = jax.export.export(jax.jit(reads), platforms=["cpu", "cuda", "tpu"])(table, *types)
    assert "custom_call @jgo" not in exported.mlir_module()
    restored = jax.export.deserialize(exported.serialize())
    same(jax.jit(restored.call)(table, *args), jax.jit(reads)(table, *args))


def test_what_would_raise_reads_as_nan_when_exported():
    table, ids = jnp.arange(3.0), jnp.array([1, 2, 9])
    fn = lambda ids, lengths: (
        jgo.lookup(table, ids, mode="error"),
        jgo.bag(table, ids[:2], lengths=lengths),
    )
    args = ids, jnp.array([1, 2])
    rows, bags = jax.export.export(jax.jit(fn))(*args).call(*args)
    np.testing.assert_array_equal([*rows, *bags], [1, 2, np.nan, np.nan, np.nan])


@pytest.mark.parametrize("read", [jgo.lookup, jgo.bag])
@pytest.mark.parametrize(("stored", "dtype"), [(bool, None), (int, float), (float, int)])
def test_a_check_is_not_exported_where_no_nan_could_replace_it(read, stored, dtype):
    fn = lambda ids: read(jnp.ones(3, stored), ids, mode="error", dtype=dtype)
    with pytest.raises(NotImplementedError, match="host_callbacks"):
        jax.export.export(jax.jit(fn))(IDS)


@pytest.mark.parametrize("ragged", [False, True])
def test_tables_and_hashing_export_for_any_batch_size(ragged, same):
    features = {"one": "t", "many": jgo.Feature("t", combiner="mean")}
    tables = jgo.Tables({"t": jgo.TableSpec(7, 2)}, features, key=jax.random.key(0))

    def read(ids, lengths):
        rows = jgo.hash_ids(ids, 7, high=0)
        if ragged:
            return tables({"one": rows[:, 0], "many": rows.ravel()}, lengths={"many": lengths})
        return tables({"one": rows[:, 0], "many": rows})

    args = IDS, np.array([5, 0, 6], np.int32)
    types = jax.export.symbolic_args_specs(args, ("b, 4", "b"))
    same(jax.jit(jax.export.export(jax.jit(read))(*types).call)(*args), jax.jit(read)(*args))
