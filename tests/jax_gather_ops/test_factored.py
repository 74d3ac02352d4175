"""A bag's gradient holds a row for each bag, and is applied as if it had one for each id."""

import functools

import jax
import jax.numpy as jnp
import jax_gather_ops as jgo
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax_gather_ops._backends.machine import Machine

ROWS, LENGTHS = 40, np.array([[30, 0, 34]] * 4)
OPT = jgo.optim.adagrad(1.0, clip_norm=50.0)


def loss(table, ids, weights):
    ragged = jgo.bag(table, ids, lengths=LENGTHS, mode="zero")
    weighted = jgo.bag(table, ids, weights=weights, mode="zero")
    return jnp.sin(ragged / 9).sum() + jnp.cos(weighted).sum() + jgo.lookup(table, ids[:, 0]).sum()


def long_bags(table, ids, weights):
    return jnp.cos(jgo.bag(table, ids, weights=weights, mode="zero")).sum()


def batch(seed, low=0, span=ROWS, width=3):
    rng = np.random.default_rng(seed)
    table = rng.normal(size=(ROWS, width)).astype(np.float32)
    return table, rng.integers(low, low + span, (4, 64)), rng.random((4, 64), np.float32) / 9


def both_steps(loss):
    """Adagrad squares a row's gradient, and a norm does too, so both show a row summed in parts."""

    def ours(table, *batch):
        grad = jgo.sparse_grad(loss, strict=True)(table, *batch)
        return OPT.step(table, grad, OPT.init(table))[0], jgo.grads.global_norm(grad)

    def dense(table, *batch):
        grad = jax.grad(loss)(table, *batch)
        norm = jnp.linalg.norm(grad)
        grad *= jnp.minimum(1, 50 / norm)
        return table - grad / jnp.sqrt(0.1 + grad**2), norm

    return jax.jit(ours), jax.jit(dense)


def test_it_holds_a_row_for_each_bag_under_every_operation(same):
    args = batch(0)

    def run(grad):
        each = jax.vmap(lambda scale: jgo.grads.scale(grad(loss)(*args), scale))(jnp.arange(3.0))
        return jgo.grads.add(jgo.grads.sum(jgo.grads.add(each, each)), grad(long_bags)(*args))

    got = jax.jit(lambda: run(jgo.sparse_grad))()
    assert got.ids.shape == (6 * (256 + 256 + 4) + 256,)
    assert max(x.size for x in jax.tree.leaves(got)) < got.rows.size / 2
    same(got, jax.jit(lambda: run(jax.grad))(), 1e-4)


@pytest.mark.parametrize("span", [1, 3, ROWS + 2])
def test_an_id_may_run_over_several_pieces(span, path, same):
    ours, dense = both_steps(long_bags)
    args = batch(span, span=span, width=1500)
    same(ours(*args), dense(*args), 1e-4)


def test_several_kinds_of_read_in_one_step(path, same):
    ours, dense = both_steps(loss)
    same(ours(*batch(1)), dense(*batch(1)), 1e-4)


@pytest.mark.parametrize("spec", [jax.P(("x", "y")), jax.P("y")], ids=["split", "replicas"])
def test_long_bags_are_exchanged_exactly_under_any_skew(spec, need_devices):
    kinds = (jax.sharding.AxisType.Explicit,) * 2
    mesh = jax.make_mesh((2, 2), ("x", "y"), kinds, devices=need_devices(4))
    ours, dense = both_steps(long_bags)

    @given(seed=st.integers(0, 99), low=st.integers(-2, ROWS), span=st.sampled_from([1, 2, 9, 44]))
    def check(seed, low, span):
        table, *rest = batch(seed, low, span)
        with jax.set_mesh(mesh):
            got = ours(jax.device_put(table, spec), *jax.device_put(rest, jax.P(("x", "y"))))
        for a, b in zip(got, dense(table, *rest), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)

    check()


def test_the_kernel_groups_a_long_list(kernels):
    rng = np.random.default_rng(0)
    ids = np.append(rng.integers(-9, 70_000, 90_000), np.full(30_000, 12_345))
    merged = jgo.RowGrad(ids, np.ones(len(ids), np.float32), 65_537).coalesce()
    unique, counts = np.unique(ids[(ids >= 0) & (ids < 65_537)], return_counts=True)
    np.testing.assert_array_equal(merged.ids[: len(unique) + 1], [*unique, 65_537])
    np.testing.assert_array_equal(merged.rows[: len(unique)], counts)


@pytest.mark.parametrize(
    ("fill", "below", "above"), [("nan", np.nan, np.nan), ("nan_above", 0, np.nan), ("zero", 0, 0)]
)
def test_the_accelerators_bag_on_the_cpu(fill, below, above, normal, same):
    table, weights = normal(5, 2, 3), normal(3, 2)
    ids = np.array([[4, 0], [-1, 2], [1, 5]], np.int32)
    read = functools.partial(
        Machine(on_cpu=False, kernels=False).gather, pool="last", fill=fill, weighted=True
    )
    padded = np.concatenate([table, np.full((2, 2, 3), [[[above]], [[below]]], np.float32)])
    same(jax.jit(read)(table, ids, weights), (padded[ids] * weights[..., None, None]).sum(1))
