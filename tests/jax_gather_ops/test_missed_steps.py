"""Rows get the steps that they missed, so training with `RowGrad`s is training with dense optax."""

import pickle

import jax
import jax.numpy as jnp
import jax_gather_ops as jgo
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax_gather_ops import RowGrad, optim

pytestmark = pytest.mark.usefixtures("standard_promotion")
ROWS, STEPS = 24, 60
# It warms up from zero, and drops at once in the middle of most rows' gaps.
SCHEDULE = optax.join_schedules([optax.linear_schedule(0, 0.05, 9), lambda _: 0.01], [31])


def problem(seed=0, steps=STEPS, scale=1.0):
    """A table, and gradients in which low ids are frequent, high ones rare and the last absent."""
    rng = np.random.default_rng(seed)
    ids = (rng.random((steps, 3)) ** 3 * (ROWS - 1)).astype(np.int32)
    rows = rng.normal(size=(steps, 3, 5)).astype(np.float32) * scale
    return rng.normal(size=(ROWS, 5)).astype(np.float32), ids, rows


def sparsely(opt, table, ids, rows):
    def step(carry, batch):
        return opt.step(carry[0], RowGrad(*batch, len(table)), carry[1]), None

    return opt.flush(*jax.lax.scan(step, (table, opt.init(table)), (ids, rows))[0])


def densely(tx, table, ids, rows):
    def step(carry, batch):
        table, state = carry
        updates, state = tx.update(jnp.zeros_like(table).at[batch[0]].add(batch[1]), state, table)
        return (table + updates, state), None

    return jax.lax.scan(step, (table, tx.init(table)), (ids, rows))[0]


def run(train, opt, *args):
    return jax.jit(lambda *args: train(opt, *args))(*args)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sgd", {"momentum": 0.9, "nesterov": True}),
        ("adam", {"b2": 0.95}),
        ("adamw", {"weight_decay": 0.3}),
    ],
)
def test_the_built_in_rules_train_as_dense_optax(name, options, path, same):
    got, _ = run(sparsely, getattr(optim, name)(SCHEDULE, **options), *problem())
    want, _ = run(densely, getattr(optax, name)(SCHEDULE, **options), *problem())
    same(got, want, 5e-5)


CAUGHT_UP = {
    "decay": optax.chain(optax.add_decayed_weights(0.5), optax.sgd(SCHEDULE)),
    "decay into momentum": optax.chain(optax.add_decayed_weights(0.5), optax.sgd(SCHEDULE, 0.9)),
    "clipped nadamw": optax.chain(optax.clip(1.0), optax.nadamw(SCHEDULE, weight_decay=0.3)),
    "injected": optax.inject_hyperparams(optax.adamw)(SCHEDULE, b1=lambda n: 0.9 - n / 500),
    "b2 from zero": optax.inject_hyperparams(optax.adam)(0.01, b1=0.3, b2=lambda n: 0.9 * (n > 0)),
    "rmsprop": optax.rmsprop(SCHEDULE, momentum=0.5, centered=True),
    "radam": optax.radam(SCHEDULE),
    "lion": optax.lion(SCHEDULE, weight_decay=0.3),
    "adadelta": optax.adadelta(1.0),
    "yogi": optax.yogi(SCHEDULE, eps=1e-8),
    "novograd": optax.novograd(SCHEDULE, weight_decay=0.1),
    "averaged": optax.chain(optax.adam(SCHEDULE), optax.ema(0.8), optax.zero_nans()),
    "accumulated": optax.MultiSteps(optax.sgd(0.05, 0.9), 4),
    "a mask of rows": optax.chain(
        optax.stateless_with_tree_map(lambda g, _: g * (np.arange(ROWS) % 2)[:, None]),
        optax.adam(SCHEDULE),
    ),
}


@pytest.mark.parametrize("name", CAUGHT_UP)
def test_optax_rules_and_their_states_are_caught_up(name, same):
    table, state = run(sparsely, optim.from_optax(CAUGHT_UP[name]), *problem())
    want_table, want_state = run(densely, CAUGHT_UP[name], *problem())
    same(table, want_table, 5e-5)
    got = dict(jax.tree.leaves_with_path(state))
    for path, leaf in jax.tree.leaves_with_path(want_state):
        same(got.pop(path), leaf, 5e-5)
    assert got
    assert all(".missed." in jax.tree_util.keystr(path) for path in got)


GUARDED = optax.apply_if_finite(
    optax.chain(optax.clip_by_global_norm(2.0), optax.adamw(SCHEDULE, weight_decay=0.3)), STEPS
)
ours = jax.jit(lambda *args: sparsely(optim.from_optax(GUARDED), *args)[0])
theirs = jax.jit(lambda *args: densely(GUARDED, *args)[0])


@given(seed=st.integers(0, 1000), skipped=st.lists(st.integers(0, STEPS - 1), max_size=9))
def test_any_gaps_and_skipped_steps(seed, skipped):
    table, ids, rows = problem(seed)
    rows[skipped] = np.inf
    with jax.numpy_dtype_promotion("standard"):
        np.testing.assert_allclose(ours(table, ids, rows), theirs(table, ids, rows), atol=5e-5)


@pytest.mark.parametrize("options", [{}, {"eps": 0.0, "eps_root": 1e-16}])
def test_gradients_near_eps_move_within_three_percent_of_dense(options):
    """Adam's quotient is fitted to its limits for large and small gradients, and is worst between."""
    tx = optax.adam(0.01, **options)
    table, ids, rows = problem(scale=np.float32([1e-12, 1e-8, 1e-7, 1e-6, 1e-3]))
    table[:] = 0
    got, _ = run(sparsely, optim.from_optax(tx), table, ids, rows)
    want, _ = run(densely, tx, table, ids, rows)
    errors = np.linalg.norm(got - want, axis=0) / np.linalg.norm(want, axis=0)
    assert errors.max() < 0.03
    assert errors[[0, -1]].max() < 1e-3


def test_gaps_longer_than_the_ring(path, same):
    table, ids, rows = problem(steps=1700)
    table, ids[5:] = np.tile(table, (30, 1)), 0
    ids[:5] *= 30
    schedule = optax.cosine_decay_schedule(0.01, 2000)
    got, state = run(sparsely, optim.adamw(schedule, weight_decay=0.2), table, ids, rows)
    assert 3 * state.missed.v1["0"].ring.shape[1] < len(ids)
    same(got, run(densely, optax.adamw(schedule, weight_decay=0.2), table, ids, rows)[0], 5e-5)


def test_dense_gradients_none_and_flushes_may_come_between_sparse_steps(same):
    (table, ids, rows), tx = problem(steps=9), optax.adamw(0.1, weight_decay=0.3)
    opt = optim.from_optax(tx)
    got, state = table, opt.init(table)
    for i, batch in enumerate(zip(ids, rows, strict=True)):
        grad = RowGrad(*batch, ROWS)
        got, state = opt.step(got, grad.to_dense() if i in (3, 4) else grad, state)
        if i == 6:
            got, state = opt.flush(got, state)
    same(opt.flush(got, state)[0], run(densely, tx, table, ids, rows)[0])
    same(opt.step(got, None, state)[0], got, tol=0)


def test_a_rate_that_changes_from_outside_counts_when_it_changed():
    plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=1)
    opt = optim.from_optax(optax.chain(optax.sgd(1.0, momentum=0.5), plateau))
    table, state = jnp.zeros(2), opt.init(jnp.zeros(2))
    for row, loss in ((0, 2.0), (1, 3.0), (1, 3.0)):
        table, state = opt.step(table, RowGrad([row], [1.0], 2), state, value=loss)
    assert table[0] == -1
    assert opt.flush(table, state)[0][0] == -(1 + 0.5 * 0.5 + 0.25 * 0.25)


def test_a_rule_with_an_extra_argument_of_its_own_is_flushed():
    def update(grads, state, params, *, share):
        return jax.tree.map(lambda g, p: -g - share * p, grads, params), state

    opt = optim.from_optax(optax.GradientTransformationExtraArgs(lambda params: (), update))
    table, state = jnp.ones(2), opt.init(jnp.ones(2))
    for share in (0.5, 0.25):
        table, state = opt.step(table, RowGrad([0], [0.0], 2), state, share=share)
    assert opt.flush(table, state)[0].tolist() == [0.375, 0.375]


@pytest.mark.parametrize("skips", [False, True])
def test_a_batch_of_runs_and_their_derivatives(skips, same):
    def final(train, make, rate):
        table, _ = train(
            make(optax.adamw(rate, weight_decay=0.3, eps_root=1e-9)), *problem(steps=5)
        )
        return jnp.sin(table).sum()

    def both(*way):
        return jax.jit(jax.vmap(jax.value_and_grad(lambda rate: final(*way, rate))))(
            jnp.array([0.1, 0.2])
        )

    wrapped = lambda tx: optim.from_optax(tx, skip_nonfinite=skips)
    same(both(sparsely, wrapped), both(densely, lambda tx: tx), 1e-3)


@pytest.mark.parametrize(("value", "want"), [(3.0, -3.0), (np.nan, 0.0)])
def test_the_derivative_of_a_step_that_may_be_skipped(value, want):
    def total(rate):
        opt, table = optim.sgd(rate, skip_nonfinite=True), jnp.ones(2)
        return opt.step(table, RowGrad([0], [value], 2), opt.init(table))[0].sum()

    assert jax.grad(total)(0.1) == want


def test_each_leaf_has_its_own_mask_and_each_part_its_own_rule(same):
    table, ids, rows = problem(steps=6)
    masked = optax.adamw(0.1, weight_decay=0.5, mask={"a": True, "b": False, "c": None})
    rules = {"ab": masked, "c": optim.sgd(0.1, momentum=0.9)}
    opt = optim.partition(rules, {"a": "ab", "b": "ab", "c": "c"}, skip_nonfinite=True)
    params = dict.fromkeys("abc", table)
    state = opt.init(params)
    for batch in zip(ids, rows, strict=True):
        params, state = opt.step(params, dict.fromkeys("abc", RowGrad(*batch, ROWS)), state)
    each = optax.adamw(0.1, weight_decay=0.5), optax.adam(0.1), optax.sgd(0.1, 0.9)
    same(opt.flush(params, state)[0], [run(densely, tx, table, ids, rows)[0] for tx in each], 5e-5)


@pytest.mark.parametrize(
    "tx",
    [
        optax.lamb(0.1),
        optax.adamax(0.1),
        optax.adam(0.01, b1=0.99, b2=0.9),
        optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.1)),
        optax.MultiSteps(optax.adam(0.1), 2),
    ],
)
def test_other_rules_get_the_dense_update_and_say_so_once(tx, same):
    args, opt = problem(steps=6), optim.from_optax(tx)
    with pytest.warns(UserWarning, match="dense update") as caught:
        state = opt.init(args[0])
    assert len(caught) == 1
    table = args[0]
    for batch in zip(*args[1:], strict=True):
        table, state = opt.step(table, RowGrad(*batch, ROWS), state)
    same((table, state), run(densely, tx, *args))


def test_a_dense_rule_for_some_leaves_is_announced_only_if_one_is_a_table():
    params = {"a": jnp.ones((3, 2)), "b": jnp.ones((3, 2))}
    labels = {"a": 0, "b": 1}
    opt = optim.from_optax(optax.partition({0: optax.adam(0.1), 1: optax.lamb(0.1)}, labels))
    grad, state = RowGrad([1], jnp.ones((1, 2)), 3), opt.init(params)
    opt.step(params, {"a": grad, "b": params["b"]}, state)
    with pytest.warns(UserWarning, match=r"gives params\['b'\] the dense update"):
        opt.step(params, {"a": grad, "b": grad}, state)


def test_a_16_bit_table_gets_a_decay_that_is_below_its_precision():
    opt, table = optim.adamw(1e-3, weight_decay=0.1), jnp.ones((2, 4096), jnp.bfloat16)
    got, _ = run(sparsely, opt, table, np.zeros((10, 1), np.int32), np.zeros((10, 1, 4096), "f4"))
    np.testing.assert_allclose(np.asarray(got, float).mean(1), (1 - 1e-4) ** 10, atol=2e-4)


@pytest.mark.parametrize("tx", [optax.adagrad(0.1), optax.apply_if_finite(optax.sgd(0.1), 3)])
def test_a_rule_that_leaves_idle_rows_alone_has_exactly_optax_s_state(tx):
    table = jnp.ones((3, 2))
    assert jax.tree.structure(optim.from_optax(tx).init(table)) == jax.tree.structure(
        tx.init(table)
    )


def test_a_state_with_a_record_is_used_as_optax_s_own(same):
    tx, table = optax.inject_hyperparams(optax.adam)(0.1), jnp.ones((3, 2))
    state = optim.from_optax(tx).init(table)
    assert isinstance(state, type(tx.init(table)))
    state = optax.tree.set(state, learning_rate=jnp.float32(0.5))
    same(pickle.loads(pickle.dumps(state)), state, tol=0)
    same(tx.update(table, state)[0], -0.5 * table, 1e-4)
    with pytest.raises(ValueError, match="missed steps of another rule"):
        optim.from_optax(tx, lazy=True).step(table, table, state)


@pytest.mark.parametrize("skips", [False, True])
def test_a_step_that_copies_a_large_table_says_so(skips):
    opt, table = optim.adam(0.1, skip_nonfinite=skips), jax.ShapeDtypeStruct((10**6, 8), "float32")
    args = table, RowGrad([1], jnp.ones((1, 8)), 10**6), jax.eval_shape(opt.init, table)
    for donated in ((), 0, 2):
        with pytest.warns(UserWarning, match=r"copies a whole float32\[1000000, 8\]") as caught:
            jax.jit(opt.step, donate_argnums=donated).lower(*args)
        assert len(caught) == 1

    def many_steps(table, grad, state):
        return jax.lax.fori_loop(0, 9, lambda _, c: opt.step(c[0], grad, c[1]), (table, state))

    jax.jit(opt.step, donate_argnums=(0, 2)).lower(*args)
    jax.jit(many_steps).lower(*args)


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_on_a_row_sharded_table(kind, need_devices, same):
    mesh = jax.make_mesh((3,), ("x",), (jax.sharding.AxisType[kind],), devices=need_devices(3))
    (table, ids, rows), opt = problem(steps=300), optim.adamw(0.01, weight_decay=0.3)
    with jax.set_mesh(mesh):
        placed = jax.device_put(table, jax.P("x")), *jax.device_put((ids, rows), jax.P(None, "x"))
        got, _ = run(sparsely, opt, *placed)
    assert got.sharding.spec[0] == "x"
    same(got, run(densely, optax.adamw(0.01, weight_decay=0.3), table, ids, rows)[0], 5e-5)


def test_test_error_is_that_of_dense_training_and_not_that_of_lazy():
    rng = np.random.default_rng(0)
    users, items = rng.normal(size=(3000, 3)), rng.normal(size=(300, 3))
    pairs = np.stack([rng.integers(0, 3000, 45_000), (rng.zipf(1.2, 45_000) - 1) % 300], 1)
    scores = (users[pairs[:, 0]] * items[pairs[:, 1]]).sum(1) / 2 + rng.normal(size=45_000) / 2
    data = jnp.asarray(pairs), jnp.asarray(scores)
    start = [jnp.asarray(rng.normal(size=(n, 8)) / 3, "float32") for n in (3000, 300)]
    batches = rng.integers(5000, 45_000, (1200, 64))

    def loss(params, examples):
        pairs, scores = (x[examples] for x in data)
        return (((params[0][pairs[:, 0]] * params[1][pairs[:, 1]]).sum(1) - scores) ** 2).mean()

    def error(grad, **options):
        opt = optim.from_optax(optax.adamw(0.01, weight_decay=0.1), **options)
        step = lambda carry, batch: (opt.step(carry[0], grad(carry[0], batch), carry[1]), None)
        params, _ = opt.flush(*jax.lax.scan(step, (start, opt.init(start)), batches)[0])
        return float(loss(params, np.arange(5000)))

    dense, sparse = error(jax.grad(loss)), jgo.sparse_grad(loss, indexing=True)
    assert error(sparse) < 1.06 * dense < error(sparse, lazy=True)
