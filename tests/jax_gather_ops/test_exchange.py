"""The all-to-all exchange for row-sharded tables: exact under any skew, and constant in size."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import jax_gather_ops as jgo
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import P
from jax.sharding import AxisType
from multihost_sync.testing import run_hosts

ROWS = 256
RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(ROWS, 4)).astype(np.float32)
SKEWS = {
    "uniform, with bad ids": RNG.integers(-3, ROWS + 3, 128),
    "one owner": RNG.integers(192, 256, 128),
    "one owner, a run from each device": np.arange(128) // 2,
    "one id": np.full(128, 77),
    "only padding": np.full(128, -1),
}


def explicit_mesh(devices, shape=(4,), names=("x",)):
    return jax.make_mesh(shape, names, (AxisType.Explicit,) * len(shape), devices=devices)


@pytest.fixture(scope="module")
def adagrad_step():
    """Adagrad squares a row's gradient, so it shows if the row was updated in parts."""
    opt = jgo.optim.adagrad(1.0)

    @jax.jit
    def step(table, ids):
        read = lambda t: jgo.lookup(t, ids, mode="zero")
        grad = jgo.sparse_grad(lambda t: jnp.sin(read(t)).sum())(table)
        return read(table), opt.step(table, grad, opt.init(table))[0], jgo.grads.global_norm(grad)

    return step


def by_hand(ids):
    good = (ids >= 0) & (ids < ROWS)
    grad = np.cos(TABLE) * np.bincount(ids[good], minlength=ROWS).astype(np.float32)[:, None]
    rows = np.where(good[:, None], TABLE[ids % ROWS], 0)
    return rows, TABLE - grad / np.sqrt(0.1 + grad**2), np.linalg.norm(grad)


def test_exact_under_any_skew(path, adagrad_step, need_devices, same):
    sharding = jax.NamedSharding(explicit_mesh(need_devices(4)), P("x"))
    assert (
        "all_to_all"
        in adagrad_step.lower(*jax.device_put((TABLE, np.arange(128)), sharding)).as_text()
    )

    def check(ids):
        same(adagrad_step(*jax.device_put((TABLE, ids), sharding)), by_hand(ids))

    for ids in SKEWS.values():
        check(ids)

    @given(low=st.integers(-2, ROWS), span=st.integers(1, ROWS), seed=st.integers(0, 99))
    def in_a_range(low, span, seed):
        check(np.random.default_rng(seed).integers(low, low + span, 128))

    in_a_range()


def bags(table, ids, lengths):
    """Short bags fetch rows, and long ones are pooled at their owners."""
    weights, long = jnp.cos(ids.astype(float)), jnp.tile(ids, (1, 6))
    return [
        jgo.bag(table, ids, weights=weights, combiner="mean", pad_id=-1),
        jgo.bag(table, ids, combiner="max", mode="zero"),
        jgo.bag(table, ids, lengths=lengths, mode="zero"),
        jgo.bag(table, long, weights=jnp.tile(weights, (1, 6)), pad_id=-1),
        jgo.bag(table, jnp.tile(long, (1, 2)), lengths=lengths * 9, combiner="sqrtn", mode="zero"),
    ]


def training(table, ids, lengths):
    def loss(t):
        looped = jax.lax.map(
            lambda on: jax.lax.cond(
                on, lambda: jgo.bag(t, ids, mode="zero").sum(), lambda: jgo.lookup(t, 3).sum()
            ),
            jnp.array([True, False]),
        )
        return (
            jnp.sin(jgo.bag(t, ids, lengths=lengths, mode="zero")).sum()
            + looped.prod() / 1e3
            + jgo.lookup(t, np.arange(3)).sum()
        )

    grad = jgo.sparse_grad(loss, strict=True)(table)
    chain = optax.chain(optax.clip_by_global_norm(1.0), optax.rmsprop(0.1))
    rules = jgo.optim.rowwise_adagrad(0.1), jgo.optim.from_optax(chain)
    # Whole numbers, so that the order of a sum cannot tip a rounding.
    narrow, rounding = table.astype(jnp.bfloat16), jgo.optim.sgd(2.0**-10, stochastic_rounding=True)
    counts = jgo.sparse_grad(lambda t: jgo.lookup(t, ids, dtype=jnp.float32).sum())(narrow)
    return (
        jax.grad(lambda t: jnp.sin(jgo.bag(t, ids, mode="zero")).sum())(table),
        grad.coalesce(),
        [opt.step(table, grad, opt.init(table))[0] for opt in rules],
        rounding.step(narrow, counts, rounding.init(narrow))[0],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "table_spec", "ids_spec"),
    [
        (bags, P(("y", "x")), P(("x", "y"))),
        (bags, P("x", "y"), P("x")),
        (training, P(("x", "y")), P(("x", "y"))),
        (training, P("y"), P(("x", "y"))),
    ],
)
def test_layouts_give_the_unsharded_result(fn, table_spec, ids_spec, need_devices, same):
    mesh, lengths = explicit_mesh(need_devices(4), (2, 2), ("x", "y")), RNG.integers(0, 8, (8, 2))
    run = jax.jit(fn)
    for ids in (ids.reshape(8, 16) for ids in SKEWS.values()):
        with jax.set_mesh(mesh):
            got = jgo.grads.to_dense(
                run(jax.device_put(TABLE, table_spec), *jax.device_put((ids, lengths), ids_spec))
            )
        same(jax.device_get(got), run(TABLE, ids, lengths), 1e-4)


def test_tables_of_any_dtype(need_devices):
    tables = [
        jnp.array(np.arange(16) % 2, d) for d in (bool, jnp.int4, jnp.bfloat16, jnp.complex64)
    ]
    ids = np.array([1, 2, 15, 15, 0, 7, 8, 3])
    with jax.set_mesh(explicit_mesh(need_devices(4))):
        read = jax.jit(lambda tables, ids: [jgo.lookup(t, ids) for t in tables])
        for got in read(*jax.device_put((tables, ids), P("x"))):
            assert np.asarray(got).astype(complex).tolist() == (ids % 2).tolist()


def test_derivatives_of_a_sharded_norm(need_devices, same):
    def penalty(table, ids):
        grad = jgo.sparse_grad(lambda t: jnp.sin(jgo.lookup(t, ids)).sum())(table)
        return jgo.grads.global_norm(grad)

    ids = SKEWS["one owner"]
    with jax.set_mesh(explicit_mesh(need_devices(4))):
        got = jax.jit(jax.grad(penalty))(*jax.device_put((TABLE, ids), P("x")))
    counts = np.bincount(ids, minlength=ROWS).astype(np.float32)[:, None]
    same(got, -(counts**2) * np.cos(TABLE) * np.sin(TABLE) / by_hand(ids)[2], 1e-4)


@pytest.mark.slow
def test_memory_and_traffic_at_32_devices_are_within_twice_those_at_4():
    script = Path(__file__).parents[2] / "tools/bench/exchange_jax_gather_ops.py"
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "32"}
    env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    figures = json.loads(subprocess.check_output([sys.executable, script, "scaling"], env=env))
    assert len(figures) == 4
    for work, (few, many) in figures.items():
        assert 0 < many["temporaries"] <= 2 * few["temporaries"], work
        # Long bags go to every device, but that sends less than a row each way for each id would.
        limit = 2 * 256 * 64 * 64 * 4 if work.startswith("bag of 64") else 2 * few["sent"]
        assert 0 < many["sent"] <= limit, work
        # A shard of the table is 67 MB on 4 devices, and must not be copied.
        assert few["temporaries"] < 20e6, work


@pytest.mark.slow
def test_on_real_hosts(same):
    table, skews = TABLE, list(SKEWS.values())

    def host():
        mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit,))
        put = lambda x: jax.make_array_from_callback(
            x.shape, jax.NamedSharding(mesh, P("x")), lambda i: x[i]
        )
        opt = jgo.optim.adagrad(1.0)

        @jax.jit
        def step(tables, table, ids):
            read = lambda t: jgo.lookup(t, ids, mode="zero")
            loss = lambda p: jnp.sin(read(p[0])).sum() + jnp.sin(p[1]({"t": ids})["t"]).sum()
            params = table, tables.with_table("t", jax.sharding.reshard(table, P()))
            grads = jgo.sparse_grad(loss)(params)
            new, _ = opt.step(params, grads, opt.init(params))
            outs = read(table), new[0], jgo.grads.global_norm(grads[0]), new[1].table("t")
            return jax.sharding.reshard(outs, P())

        with jax.set_mesh(mesh):
            specs = {"t": jgo.TableSpec(*table.shape, sharded=True)}
            tables = jgo.Tables(specs, key=jax.random.key(0), mode="zero")
            return [jax.device_get(step(tables, put(table), put(ids))) for ids in skews]

    want = [(*by_hand(ids), by_hand(ids)[1]) for ids in skews]
    for got in run_hosts(host, 2, devices_per_host=2, timeout=240):
        same(got, want)
