"""Training moves between dense optax, released states and today's, by the steps in the docs."""

import io
import json
import pickle
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import jax_gather_ops as jgo
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training import train_state
from jax_gather_ops import RowGrad, optim

pytestmark = pytest.mark.usefixtures("standard_promotion")
TX = optax.chain(optax.clip_by_global_norm(9.0), optax.adamw(0.1, weight_decay=0.2))
IDS = np.array([[0], [1], [1], [2], [1], [0]])


@pytest.fixture
def move(tmp_path_factory):
    """Saves one tree with orbax, and restores what another has in common with it."""

    def save_and_restore(saved, target):
        path = tmp_path_factory.mktemp("checkpoint") / "0"
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, saved)
        types = ocp.checkpoint_utils.construct_restore_args(target)
        args = ocp.args.PyTreeRestore(target, restore_args=types, partial_restore=True)
        return ocp.PyTreeCheckpointer().restore(path, args=args)

    return save_and_restore


def paths(tree):
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def dense_steps(tx, table, state, batches):
    for ids in batches:
        grad = jnp.zeros_like(table).at[ids].add(1.0)
        updates, state = jax.jit(tx.update)(grad, state, table)
        table += updates
    return table, state


def sparse_steps(opt, table, state, batches):
    for ids in batches:
        table, state = opt.step(table, RowGrad(ids, jnp.ones((1, 2)), 3, dtype=table.dtype), state)
    return table, state


@pytest.fixture(scope="module")
def trained():
    with jax.numpy_dtype_promotion("standard"):
        return dense_steps(TX, jnp.ones((3, 2)), TX.init(jnp.ones((3, 2))), IDS)[0]


def test_from_dense_optax_and_back(move, trained, same):
    opt, start = optim.from_optax(TX), jnp.ones((3, 2))
    dense = dense_steps(TX, start, TX.init(start), IDS[:2])
    ours = sparse_steps(opt, *move(dense, (start, opt.init(start))), IDS[2:3])
    ours = sparse_steps(opt, *move(ours, (start, opt.init(start))), IDS[3:4])
    dense = move(opt.flush(*ours), (start, TX.init(start)))
    same(dense_steps(TX, *dense, IDS[4:])[0], trained)


def test_a_linen_state_moves_both_ways(move, trained, same):
    def create(base):
        class State(base):
            seen: int

        params = {"params": {"embedding": jnp.ones((3, 2))}}
        return State.create(apply_fn=nn.Embed(3, 2).apply, params=params, tx=TX, seen=0)

    def train(state, grad, batches):
        loss = lambda params, ids: state.apply_fn(params, ids).sum()
        step = jax.jit(
            lambda state, ids: state.apply_gradients(grads=grad(loss)(state.params, ids))
        )
        for ids in batches:
            state = step(state, ids)
        return state

    dense, ours = create(train_state.TrainState), create(jgo.linen.TrainState)
    assert paths(ours.opt_state) == paths(dense.opt_state)
    ours = train(move(train(dense, jax.grad, IDS[:2]), ours), jgo.linen.grad, IDS[2:4])
    same(train(move(ours.flush(), dense), jax.grad, IDS[4:]).params, trained)


def test_an_nnx_optimizer_moves_both_ways(move, trained, same):
    def create(library):
        model = nnx.Embed(3, 2, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        return model, library.Optimizer(model, TX, wrt=nnx.Param)

    def train(library, pair, batches):
        loss = lambda model, ids: model(ids).sum()
        step = nnx.jit(lambda model, opt, ids: opt.update(model, library.grad(loss)(model, ids)))
        for ids in batches:
            step(*pair, ids)

    dense, ours = create(nnx), create(jgo.nnx)
    assert paths(ours[1].opt_state) == paths(dense[1].opt_state)
    train(nnx, dense, IDS[:2])
    nnx.update(ours, move(nnx.state(dense), nnx.state(ours)))
    train(jgo.nnx, ours, IDS[2:4])
    ours[1].flush(ours[0])
    nnx.update(dense, move(nnx.state(ours), nnx.state(dense)))
    train(nnx, dense, IDS[4:])
    same(dense[0].embedding[...], trained)


def test_lazy_flax_classes_have_exactly_flax_s_state():
    model, options = nnx.Embed(3, 2, rngs=nnx.Rngs(0)), {"wrt": nnx.Param}
    lazy = jgo.nnx.Optimizer(model, TX, lazy=True, **options)
    assert paths(nnx.state(lazy)) == paths(nnx.state(nnx.Optimizer(model, TX, **options)))
    fields = {"apply_fn": None, "params": jnp.ones((3, 2)), "tx": TX}
    state = jgo.linen.TrainState.create(lazy=True, **fields)
    assert paths(state) == paths(train_state.TrainState.create(**fields))
    state = state.apply_gradients(grads=RowGrad([0], jnp.ones((1, 2)), 3)).flush()
    assert (state.params == 1).all(1).tolist() == [False, True, True]


def sample(file, name, like):
    """A kept pair of parameters and state, in the structure of `like`."""
    leaves = json.loads(Path(__file__).with_name(file).read_text())[name]
    like = {"params": like[0], "state": like[1]}
    assert paths(like) == [*leaves]
    arrays = [jnp.array(values, dtype) for dtype, values in leaves.values()]
    return tuple(jax.tree.unflatten(jax.tree.structure(like), arrays).values())


ONES, ADAMW = np.ones((3, 2), np.float32), optax.adamw(0.1)
RELEASED = {
    "adam": (optim.adam(0.1), lambda: optim.State(0, (ONES, ONES))),
    "adagrad": (optim.adagrad(0.1), lambda: optim.State(0, (ONES,))),
    "optax": (optim.from_optax(ADAMW), lambda: ADAMW.init(ONES)),
    "optax, bfloat16": (optim.from_optax(ADAMW), lambda: ADAMW.init(ONES)),
    "optax, stochastic": (optim.from_optax(ADAMW), lambda: optim.State(0, (ADAMW.init(ONES),))),
}


@pytest.mark.parametrize("name", RELEASED)
def test_states_of_version_0_2_restore_whole(name, move, same):
    opt, layout = RELEASED[name]
    table, old = sample("optimiser_states_0.2.json", name, (ONES, layout()))
    fresh = opt.init(table)
    if name == "optax, stochastic":
        state = move(old, optim.State(old.steps, (fresh,))).slots[0]
        old = old.slots[0]
    else:
        state = move(old, fresh)
    kept = dict(jax.tree.leaves_with_path(state))
    for path, leaf in jax.tree.leaves_with_path(old):
        np.testing.assert_array_equal(kept[path], leaf.astype(kept[path].dtype))
    # A state that is given as it was stored trains on in the same way.
    got, want = (opt.flush(*sparse_steps(opt, table, s, IDS[3:4]))[0] for s in (old, state))
    same(got, want, 1e-2 if table.dtype == jnp.bfloat16 else 0)
    assert (got[2] != table[2]).all()


def through_flax(saved, target):
    return serialization.from_bytes(target, serialization.to_bytes(saved))


def through_equinox(saved, target):
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, saved)
    file.seek(0)
    return eqx.tree_deserialise_leaves(file, target)


@pytest.mark.parametrize("through", [through_flax, through_equinox])
@pytest.mark.parametrize("name", ["adam", "optax", "optax, bfloat16"])
def test_states_of_version_0_2_restore_without_orbax(name, through, move, same):
    (opt, layout), options = RELEASED[name], {"lazy": True, "stochastic_rounding": False}
    plain = optim.adam(0.1, **options) if name == "adam" else optim.from_optax(ADAMW, **options)
    table, old = sample("optimiser_states_0.2.json", name, (ONES, layout()))
    got = opt.flush(*through((table, old), (jnp.zeros_like(table), plain.init(table))))
    same(got, (table, move(old, opt.init(table))), tol=0)


@pytest.mark.parametrize("version", ["0.2", "format_1"])
def test_pickled_tables_and_states_train_on_and_grow(version):
    """Each sample is from one step on row 0."""
    saved = Path(__file__).with_name(f"tables_and_state_{version}.pickle").read_bytes()
    opt, (tables, state) = optim.sgd(1.0, momentum=0.5), pickle.loads(saved)
    fresh = jgo.Tables({"a": jgo.TableSpec(3, 2)}, key=jax.random.key(0))
    assert jax.tree.structure(tables) == jax.tree.structure(fresh)
    grads = jgo.sparse_grad(lambda tables: tables({"a": jnp.array([1])})["a"].sum())(tables)
    tables, state = opt.flush(*opt.step(tables, grads, state))
    tables = tables.resize("a", 4)
    assert tables.table("a")[:3, 0].tolist() == [-0.5, 0, 1]
    assert opt.resize(tables, state).slots[0].table("a")[:, 0].tolist() == [0.5, 1, 0, 0]


@pytest.mark.parametrize("ours", [False, True])
def test_flax_classes_take_states_without_a_record_from_flax_serialization(ours, same):
    tx, plain = (optim.adam(0.1), optim.adam(0.1, lazy=True)) if ours else (ADAMW, ADAMW)
    used = lambda tree: jax.tree.map(lambda leaf: leaf + 1, tree)

    fields = {"apply_fn": None, "params": jnp.ones((3, 2))}
    theirs = train_state.TrainState.create(tx=plain, **fields)
    old = through_flax(used(theirs), theirs)
    state = jgo.linen.TrainState.create(tx=tx, **fields)
    state = state.replace(step=old.step, params=old.params, opt_state=old.opt_state).flush()
    same(jax.tree.leaves(state)[:5], jax.tree.leaves(used(theirs)), tol=0)

    model = nnx.Embed(3, 2, rngs=nnx.Rngs(0))
    theirs = nnx.to_pure_dict(nnx.state(nnx.Optimizer(model, plain, wrt=nnx.Param)))
    optimizer = jgo.nnx.Optimizer(model, tx, wrt=nnx.Param)
    nnx.update(optimizer, through_flax(used(theirs), theirs))
    kept = dict(jax.tree.leaves_with_path(nnx.to_pure_dict(nnx.state(optimizer))))
    for path, leaf in jax.tree.leaves_with_path(used(theirs)):
        same(kept[path], leaf, tol=0)


def test_a_linen_state_with_a_record_is_pickled(same):
    state = jgo.linen.TrainState.create(apply_fn=None, params=jnp.ones((3, 2)), tx=TX)
    state = state.replace(tx=None)
    loaded = pickle.loads(pickle.dumps(state))
    assert type(loaded) is type(state)
    same(loaded, state, tol=0)


def test_training_goes_on_from_a_late_step(same):
    tx = optax.adamw(optax.cosine_decay_schedule(0.1, 2 * 10**6), weight_decay=0.2)
    table, state = dense_steps(tx, ONES, tx.init(ONES), IDS[:2])
    late = jax.tree.map(lambda x: x + 10**6 if x.dtype == jnp.int32 else x, state)
    opt = optim.from_optax(tx)
    got, _ = opt.flush(*sparse_steps(opt, table, late, IDS[2:]))
    same(got, dense_steps(tx, table, late, IDS[2:])[0])


@pytest.mark.parametrize("skips", [False, True])
def test_a_16_bit_state_is_widened_in_its_first_step(skips, same):
    opt, params = optim.from_optax(ADAMW, skip_nonfinite=skips), [jnp.ones(3, jnp.bfloat16)] * 2
    grads = [RowGrad([0], [1.0], 3, dtype=jnp.bfloat16), params[1]]
    same(*(opt.step(params, grads, maker.init(params)) for maker in (ADAMW, opt)), tol=0)


def test_a_state_without_a_record_gains_one_even_if_the_step_is_skipped(same):
    opt, table = optim.from_optax(TX, skip_nonfinite=True), jnp.ones((3, 2))
    grad = RowGrad([0], jnp.full((1, 2), jnp.nan), 3)
    same(opt.step(table, grad, TX.init(table)), (table, opt.init(table)), tol=0)


def test_missed_steps_of_format_1_are_made_up(same):
    opt, tx = optim.adam(0.1), optax.adam(0.1)
    saved = sample("missed_steps_format_1.json", "adam with missed steps", (ONES, opt.init(ONES)))
    want, state = ONES, tx.init(ONES)
    for row in (0, 1):
        updates, state = tx.update(jnp.zeros((3, 2)).at[row].set(jnp.array([1.0, -2.0])), state)
        want = want + updates
    same(opt.flush(*saved)[0], want)
