"""A table grows with its optimiser's state, as if it had been that large from the start."""

import jax
import jax.numpy as jnp
import jax_gather_ops as jgo
import numpy as np
import optax
import pytest
from jax_gather_ops import optim

ZEROS = jax.nn.initializers.zeros


def make(rows, **options):
    specs = {"a": jgo.TableSpec(rows, 4, init=ZEROS), "b": jgo.TableSpec(5, 4, init=ZEROS)}
    specs["c"] = jgo.TableSpec(3, 2, optimizer="other", init=ZEROS)
    # At 20 rows, "a" leaves the replicated stack for a sharded one.
    return jgo.Tables(specs, key=jax.random.key(0), shard_above=200, stripes=4, **options)


def train(opt, tables, state, ids):
    loss = lambda tables: sum(jnp.sin(x + 1).sum() for x in tables(ids).values())
    return jax.jit(lambda t, s: opt.flush(*opt.step(t, jgo.sparse_grad(loss)(t), s)))(tables, state)


@pytest.mark.parametrize(
    "opt",
    [
        optim.rowwise_adagrad(0.1),
        optim.partition({"tables": optax.adam(0.1), "other": optim.sgd(0.1)}, jgo.Tables.labels),
    ],
    ids=["rowwise", "partition"],
)
def test_training_goes_on_as_in_tables_built_large(opt, same):
    before, after = {"a": [1, 9], "b": [4], "c": [0]}, {"a": [9, 19], "b": [4]}
    small, state = train(opt, make(10), opt.init(make(10)), before)
    grown = small.resize("a", 20, init=ZEROS)
    got = train(opt, grown, opt.resize(grown, state), after)
    want = train(opt, *train(opt, make(20), opt.init(make(20)), before), after)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    same(got[0], want[0])


def test_on_a_mesh_new_rows_are_random_and_old_ones_stay(need_devices):
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,), devices=need_devices(4))
    values = np.arange(80, dtype=np.float32).reshape(20, 4)
    with jax.set_mesh(mesh):
        grown = make(20).with_table("a", values).resize("a", 2000)
        rows = np.asarray(grown.table("a"))
    np.testing.assert_array_equal(rows[:20], values)
    assert rows[20:].var() == pytest.approx(1 / 4, rel=0.1)
    assert max(grown.stacks.values(), key=len).sharding.spec[0] == "x"


def test_a_row_wise_slot_can_be_replaced():
    (slot,) = optim.rowwise_adagrad(0.1).init(make(10)).slots
    assert slot.with_table("b", np.arange(5.0)).table("b").tolist() == [0, 1, 2, 3, 4]


def test_a_plain_array_grows_but_not_with_missed_steps():
    opt, table = optim.sgd(1.0, momentum=0.5), jnp.zeros(2)
    table, state = opt.step(table, jgo.RowGrad([1], [1.0], 2), opt.init(table))
    with pytest.raises(ValueError, match=r"missed steps.*opt\.flush"):
        opt.resize(jnp.zeros(3), state)
    _, state = opt.flush(table, state)
    assert opt.resize(jnp.zeros(3), state).slots[0].tolist() == [0, 1, 0]
    with pytest.raises(ValueError, match="can only gain rows"):
        opt.resize(jnp.zeros(1), state)
    with pytest.raises(ValueError, match="has 10 rows, and cannot shrink to 9"):
        make(10).resize("a", 9)
