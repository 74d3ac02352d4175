"""A flax script moves to sparse training by swapping two names, and trains as it did."""

import functools
import re
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import jax_gather_ops as jgo
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state

pytestmark = pytest.mark.usefixtures("standard_promotion")
README = Path(__file__).parents[2] / "packages/jax-gather-ops/README.md"
BATCHES = np.random.default_rng(0).integers(0, 50, (4, 8))
TARGETS = np.linspace(-1, 1, 8, dtype=np.float32)[:, None]
# Adagrad leaves a row with no gradient alone, so its lazy and dense forms are equal.
TX = optax.apply_if_finite(
    optax.chain(optax.clip_by_global_norm(0.5), optax.adagrad(optax.linear_schedule(0.3, 0.1, 4))),
    2,
)


class Net(nnx.Module):
    def __init__(self, rows=50, **options):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(rows, 4, rngs=rngs, **options)
        self.norm, self.drop = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)
        self.head = nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, ids):
        return self.head(self.drop(self.norm(self.embed(ids))))


def values(node):
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(nnx.state(node))]


def test_the_readme_s_diff_has_three_lines_and_trains_the_same(same):
    (diff,) = re.findall(r"```diff\n(.*?)```", README.read_text(encoding="utf-8"), re.S)
    lines = diff.splitlines()
    assert sum(line.startswith("+") for line in lines) == 3

    def run(left_out):
        names = {"Net": Net, "tx": TX, "batches": [(ids, TARGETS) for ids in BATCHES]}
        exec("\n".join(line[1:] for line in lines if not line.startswith(left_out)), names)
        return values(names["model"]), values(names["optimizer"]), names["loss"]

    same(run("-"), run("+"))


@pytest.mark.parametrize("tx", [TX, jgo.optim.adam(0.1)], ids=["optax", "ours"])
def test_an_nnx_step_holds_no_table_sized_temporary(tx, temporary_bytes):
    def build():
        model = Net(10**6, dtype=jnp.bfloat16)
        return model, jgo.nnx.Optimizer(model, tx, wrt=nnx.Param)

    graph, state = nnx.split(nnx.eval_shape(build))

    def step(state, ids):
        model, optimizer = nnx.merge(graph, state)
        loss, grads = jgo.nnx.value_and_grad(lambda m: (m(ids) ** 2).mean(), strict=True)(model)
        optimizer.update(model, grads)
        return nnx.state((model, optimizer)), loss

    assert temporary_bytes(step, state, BATCHES[0], donate=0) < 10**6


def test_nnx_arguments_shared_layers_and_new_variables(same):
    def loss(model, scale, other, *, ids):
        out = model(ids) + other(ids) + model.again(ids[::-1]).sum(-1, keepdims=True)
        model.seen = nnx.Intermediate(out.mean())
        return (out**2).mean() * scale, out

    def run(grad):
        @nnx.jit
        def step(model, other):
            argnums = nnx.DiffState(0, nnx.PathContains("embedding")), 1
            fn = functools.partial(loss, ids=BATCHES[0])
            return grad(fn, argnums=argnums, has_aux=True)(model, jnp.float32(2), other)

        model, other = Net(), Net()
        model.again = model.embed
        return step(model, other), values(model), values(other)

    got = run(jgo.nnx.grad)
    assert isinstance(got[0][0][0]["again"]["embedding"].get_value(), jgo.RowGrad)
    same(got, run(nnx.grad))


def test_nnx_as_a_decorator_on_a_state_and_in_tree_mode(same):
    layer, ids = nnx.Embed(50, 4, rngs=nnx.Rngs(0)), BATCHES[0]
    graph, params = nnx.split(layer)
    want = jax.grad(lambda t: jnp.sin(t[ids]).sum())(layer.embedding[...])
    of_state = jgo.nnx.grad()(lambda p, *, ids: jnp.sin(nnx.merge(graph, p)(ids)).sum())
    as_tree = jgo.nnx.grad(lambda m: jnp.sin(m(ids)).sum(), graph=False)(layer)
    assert isinstance(as_tree, nnx.Embed)
    same((of_state(params, ids=ids), as_tree), (want, want))
    with pytest.raises(jgo.DenseGradientError, match=r"args\[0\]\['embedding'\]"):
        jgo.nnx.grad(lambda m: m.attend(m(ids)).sum(), strict=True)(layer)


def test_nnx_trains_tables_in_a_param_and_passes_extra_arguments():
    model = nnx.Module()
    specs = {"t": jgo.TableSpec(3, 1, init=jax.nn.initializers.zeros)}
    model.tables = nnx.Param(jgo.Tables(specs, key=jax.random.key(0)))
    tx = optax.chain(optax.sgd(1.0, momentum=0.5), optax.contrib.reduce_on_plateau(0.5, 1))
    optimizer = jgo.nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        grads = jgo.nnx.grad(lambda m: m.tables.get_value()({"t": [1]})["t"].sum())(model)
        optimizer.update(model, grads, value=1.0)

    for _ in range(2):
        step(model, optimizer)
    assert model.tables.get_value().table("t").ravel().tolist() == [0, -1.75, 0]


def train_linen(base, value_and_grad, embed):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            x = nn.BatchNorm(use_running_average=False)(embed(50, 4)(ids))
            return nn.Dense(1)(nn.Dropout(0.25, deterministic=False)(x))

    class State(base):
        batch_stats: dict

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, ids):
        def loss(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            rngs = {"dropout": jax.random.key(state.step)}
            out, new = state.apply_fn(variables, ids, rngs=rngs, mutable="batch_stats")
            return ((out - TARGETS) ** 2).mean(), new

        (_, new), grads = value_and_grad(loss, has_aux=True)(state.params)
        is_sparse = isinstance(grads["Embed_0"]["embedding"], jgo.RowGrad)
        assert is_sparse == (base is jgo.linen.TrainState)
        return state.apply_gradients(grads=grads, **new)

    variables = jax.jit(Model().init)(jax.random.key(0), BATCHES[0])
    state = State.create(apply_fn=Model().apply, tx=TX, **variables)
    return functools.reduce(step, BATCHES, state.replace(step=jnp.int32(0)))


@pytest.mark.slow
def test_linen_trains_as_it_does_densely(same):
    want = train_linen(train_state.TrainState, jax.value_and_grad, nn.Embed)
    same(train_linen(jgo.linen.TrainState, jgo.linen.value_and_grad, nn.Embed), want)
    same(train_linen(jgo.linen.TrainState, jgo.sparse_value_and_grad, jgo.linen.Embed), want)


def test_linen_embed_options():
    layer, variables = jgo.linen.Embed(2, 1, pad_id=0), {"params": {"embedding": jnp.ones((2, 1))}}
    np.testing.assert_array_equal(layer.apply(variables, [0, 1, 2]), [[0], [1], [np.nan]])
    with pytest.raises(ValueError, match="Embed: mode must be"):
        jgo.linen.Embed(2, 1, mode="wrap")


def test_an_nnx_optimizer_returns_its_updates_without_copying_the_table(path, temporary_bytes):
    model = nnx.Embed(10**5, 4, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = jgo.nnx.Optimizer(model, optax.sgd(0.25, momentum=0.5), wrt=nnx.Param)
    graph, state = nnx.split((model, optimizer))

    def step(state):
        model, optimizer = nnx.merge(graph, state)
        grads = jgo.nnx.grad(lambda model: (model(jnp.array([3, 1, 3])) ** 2).sum())(model)
        (updates,) = jax.tree.leaves(
            optimizer.update(model, grads), lambda x: isinstance(x, jgo.RowGrad)
        )
        return nnx.state((model, optimizer)), updates

    updates = jax.jit(step)(state)[1]
    assert updates.ids.tolist() == [1, 3, 10**5]
    assert updates.rows.tolist() == [[-0.5] * 4, [-1] * 4, [0] * 4]
    assert temporary_bytes(step, state, donate=0) < 10**5
