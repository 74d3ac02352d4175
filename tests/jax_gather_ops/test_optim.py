import jax
import jax.numpy as jnp
import jax_gather_ops as jgo
import numpy as np
import optax
import pytest
from jax_gather_ops import RowGrad, optim

SCHEDULE = optax.linear_schedule(0.1, 0.01, 3)
# Each step has a repeated id, a bad one, and a row that the step before did not touch.
STEPS = np.array([[4, 0, 4, -1], [2, 0, 6, 2], [4, 1, 1, 9]])


def train(opt, params, grads):
    step, state = jax.jit(opt.step), opt.init(params)
    for grad in grads:
        params, state = step(params, grad, state)
    return params


def lazily(transformation, params, grads):
    """Dense optax, with the rows of the table that a step does not touch put back."""
    state = transformation.init(params)

    @jax.jit
    def step(params, state, grad):
        touched = (jnp.arange(6)[:, None] == grad["table"].ids[None]).any(1, keepdims=True)
        updates, new = transformation.update(jgo.grads.to_dense(grad), state, params)
        keep = lambda new, old: jnp.where(touched, new, old) if new.shape[:1] == (6,) else new
        return jax.tree.map(keep, (optax.apply_updates(params, updates), new), (params, state))

    with jax.numpy_dtype_promotion("standard"):
        for grad in grads:
            params, state = step(params, state, grad)
    return params


@pytest.fixture
def problem(normal):
    params = {"table": normal(6, 19), "dense": normal(3)}
    return params, [{"table": RowGrad(i, normal(4, 19), 6), "dense": normal(3)} for i in STEPS]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sgd", {}),
        ("sgd", {"momentum": 0.9}),
        ("sgd", {"momentum": 0.9, "nesterov": True}),
        ("adagrad", {}),
        ("adam", {"b1": 0.0}),
        ("adamw", {"weight_decay": 0.3}),
    ],
)
def test_rules_are_lazy_optax(name, options, path, problem, same):
    lazy = {} if name == "adagrad" else {"lazy": True}
    got = train(getattr(optim, name)(SCHEDULE, clip_norm=2.0, **options, **lazy), *problem)
    theirs = optax.chain(optax.clip_by_global_norm(2.0), getattr(optax, name)(SCHEDULE, **options))
    same(got, lazily(theirs, *problem))


@pytest.mark.parametrize(
    ("dtype", "tol"), [("float32", 1e-5), ("float64", 1e-12), ("bfloat16", 2e-2), ("float16", 2e-3)]
)
def test_adam_and_rowwise_adagrad_match_numpy(dtype, tol, path, normal, same):
    table = normal(6, 2, 9, dtype=jnp.dtype(dtype))
    rows = normal(3, 4, 2, 9, dtype=table.dtype)
    adam, rowwise = table.astype(float), table.astype(float)
    m, v, squares = np.zeros(table.shape), np.zeros(table.shape), np.full(6, 0.1)
    for t, (ids, values) in enumerate(zip(STEPS, rows.astype(float), strict=True), 1):
        for i in set(ids) & set(range(6)):
            g = values[ids == i].sum(0)
            m[i], v[i] = 0.9 * m[i] + 0.1 * g, 0.999 * v[i] + 0.001 * g**2
            adam[i] -= 0.1 * m[i] / (1 - 0.9**t) / (np.sqrt(v[i] / (1 - 0.999**t)) + 1e-8)
            squares[i] += np.mean(g**2)
            rowwise[i] -= 0.1 * g / np.sqrt(squares[i] + 1e-7)
    with jax.enable_x64(dtype == "float64"):
        grads = [RowGrad(ids, values, 6) for ids, values in zip(STEPS, rows, strict=True)]
        nearest = {"stochastic_rounding": False}
        both = optim.adam(0.1, lazy=True, **nearest), optim.rowwise_adagrad(0.1, **nearest)
        got = [train(opt, table, grads) for opt in both]
        same(got, [adam.astype(table.dtype), rowwise.astype(table.dtype)], tol)


def test_adam_matches_torch_sparse_adam(path, normal, same):
    torch = pytest.importorskip("torch")
    table, steps = normal(10, 5), np.abs(STEPS)
    layer = torch.nn.Embedding.from_pretrained(torch.tensor(table), freeze=False, sparse=True)
    theirs = torch.optim.SparseAdam(layer.parameters(), lr=0.1, eps=1e-12)
    opt = optim.adam(0.1, eps=1e-12, lazy=True)
    gradient = jgo.sparse_grad(lambda t, ids: jnp.sin(jgo.lookup(t, ids)).sum())
    step, state = jax.jit(lambda t, s, ids: opt.step(t, gradient(t, ids), s)), opt.init(table)
    for ids in steps:
        theirs.zero_grad()
        layer(torch.tensor(ids)).sin().sum().backward()
        with torch.sparse.check_sparse_tensor_invariants():
            theirs.step()
        table, state = step(table, state, ids)
    same(table, layer.weight.detach().numpy())


LABELS = {"table": "rows", "dense": "whole"}
ELEMENTWISE = {
    "rmsprop": optax.rmsprop(SCHEDULE, momentum=0.5, centered=True),
    "radam": optax.radam(0.1),
    "lion": optax.chain(optax.zero_nans(), optax.clip(1.0), optax.lion(0.1)),
    "injected": optax.inject_hyperparams(optax.nadamw)(learning_rate=SCHEDULE),
    "lamb_on_dense": optax.partition({"rows": optax.yogi(0.1), "whole": optax.lamb(0.1)}, LABELS),
    "labels_from_a_function": optax.partition(
        {"rows": optax.adagrad(0.1), "whole": optax.lamb(0.1)},
        lambda params: jax.tree.map(lambda p: "rows" if p.shape[0] == 6 else "whole", params),
    ),
    "lars_masked_by_name": optax.lars(
        0.1,
        trust_ratio_mask=lambda params: jax.tree.map_with_path(
            lambda path, _: jax.tree_util.keystr(path) != "['table']", params
        ),
    ),
    "mask_by_size": optax.adamw(
        0.1, weight_decay=0.5, mask=lambda params: jax.tree.map(lambda p: p.size < 1000, params)
    ),
    "clipped_and_guarded": optax.apply_if_finite(
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(SCHEDULE)), 3
    ),
    "mean_over_the_table": optax.chain(optax.clip_by_block_rms(0.1), optax.sgd(0.1)),
    "novograd": optax.novograd(0.1),
    # The untouched rows count in these: each has a gradient of zero, and so a value of one.
    "untouched_rows_count": optax.stateless_with_tree_map(
        lambda g, _: g / jnp.exp(g).sum() + g * jnp.exp(-g * g).max() + g * g.sum(0, keepdims=True)
    ),
    "row_norms": optax.stateless_with_tree_map(
        lambda g, p: g / (1 + (p * p).sum(-1, keepdims=True))
    ),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_from_optax_with_lazy(name, problem, same, standard_promotion):
    opt = optim.from_optax(ELEMENTWISE[name], lazy=True)
    same(train(opt, *problem), lazily(ELEMENTWISE[name], *problem))


@pytest.mark.parametrize(
    "make",
    [
        optax.lamb,
        optax.lars,
        optax.adafactor,
        optax.sm3,
        lambda rate: optax.noisy_sgd(rate, key=0),
        lambda rate: optax.chain(optax.adam(rate), optax.clip_by_global_norm(1.0)),
        lambda rate: optax.chain(optax.adaptive_grad_clip(1.0), optax.sgd(rate)),
        lambda rate: optax.MultiSteps(optax.adam(rate), 2),
    ],
)
def test_the_others_have_no_lazy_form(make, problem):
    with pytest.raises(ValueError, match=r"no lazy form for params\['table'\]"):
        train(optim.from_optax(make(0.1), lazy=True), *problem)


def test_a_labelled_or_masked_rule_is_judged_for_each_leaf(problem):
    labelled = optax.partition({"rows": optax.lamb(0.1), "whole": optax.sgd(0.1)}, LABELS)
    masked = optax.lars(0.1, trust_ratio_mask=lambda ps: jax.tree.map(lambda p: p.ndim > 1, ps))
    for rule in (labelled, masked):
        with pytest.raises(ValueError, match=r"no lazy form .* it applies `reduce_sum`"):
            train(optim.from_optax(rule, lazy=True), *problem)


def test_a_decay_mask_sees_the_true_size_of_a_table():
    mask = lambda params: jax.tree.map(lambda p: p.size >= 1000, params)
    opt = optim.from_optax(optax.adamw(0.1, weight_decay=0.5, mask=mask))
    params = {"large": jnp.ones((500, 2)), "small": jnp.ones((499, 2))}
    grads = {name: RowGrad([1], jnp.ones((1, 2)), len(p)) for name, p in params.items()}
    new = train(opt, params, [grads])
    np.testing.assert_allclose([new["large"][1, 0], new["small"][1, 0]], [0.85, 0.9], rtol=1e-5)


def every_operation(g, p, xp):
    bounded = xp.minimum(xp.maximum(g, p), 0.5) - xp.minimum(g, p) * xp.sign(p)
    root = xp.sqrt(abs(g)) + (jax.lax.rsqrt(g**2 + 1) if xp is jnp else (g**2 + 1) ** -0.5)
    return xp.where(g < p, -bounded, root / 3) + xp.where(g > 0, g, p)


@pytest.mark.parametrize("row", [(), (3, 100)])
def test_the_kernel_runs_every_operation(row, path, normal, same):
    rule = optax.stateless_with_tree_map(lambda g, p: every_operation(g, p, jnp))
    opt = optim.from_optax(optax.chain(rule, optax.trace(0.5)), lazy=True)
    table, ids, rows = normal(400, *row), np.arange(1, 400, 2), normal(200, *row)
    table[1], rows[1], rows[2], table[7] = np.nan, np.nan, 0, 0
    args = table, RowGrad(np.append(ids, [-1, 400]), np.append(rows, rows[:2], 0), 400)
    traced = jax.jit(opt.step).trace(*args, opt.init(table))
    assert ("@jgo_update" in traced.lower().as_text()) == (path == "kernels")
    updates = np.zeros_like(table)
    updates[ids] = every_operation(rows, table[ids], np)
    same(traced.lower().compile()(*args, opt.init(table)), (table + updates, updates))


def test_an_optax_chain_under_grad_export_and_shard_map(normal, same, need_devices):
    chain = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1, eps=0.1))
    opt, ids = optim.from_optax(chain), np.array([2, 0, 1, 2], np.int32)

    def step(table, rows, ids=ids):
        return opt.step(table, RowGrad(ids, rows, 3), opt.init(table))[0]

    def dense(table, rows):
        with jax.numpy_dtype_promotion("standard"):
            grad = jnp.zeros_like(table).at[ids].add(rows)
            return table + chain.update(grad, chain.init(table))[0]

    args = normal(3, 2), normal(4, 2)
    both = lambda fn: jax.jit(jax.value_and_grad(lambda *a: jnp.sin(fn(*a)).sum(), (0, 1)))(*args)
    same(both(step), both(dense))

    want, (n,) = jax.jit(dense)(*args), jax.export.symbolic_shape("n")
    types = jax.ShapeDtypeStruct((n, 2), np.float32), jax.ShapeDtypeStruct((n,), np.int32)
    same(jax.export.export(jax.jit(step))(args[0], *types).call(*args, ids), want)

    mesh = jax.sharding.Mesh(need_devices(2), "x")
    each = jax.shard_map(step, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    same(jax.jit(each)(*(np.tile(x, (2, 1)) for x in args)), np.tile(want, (2, 1)))


def test_reduce_on_plateau_gets_its_value(standard_promotion):
    plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=1)
    opt = optim.partition({"all": optax.chain(optax.sgd(1.0), plateau)}, "all")
    table, grad = jnp.zeros(3), RowGrad([1], [1.0], 3)
    state = opt.init(table)
    for loss in (2.0, 3.0, 3.0):
        table, state = opt.step(table, grad, state, value=loss)
    assert table.tolist() == [0, -1.75, 0]


def test_ftrl_follows_the_paper(path, normal, same):
    table, rows = normal(6, 19), normal(3, 4, 19)
    w, n, z = table.astype(float), np.full((6, 19), 0.1), np.zeros((6, 19))
    for ids, values in zip(STEPS, rows, strict=True):
        for i in set(ids) & set(range(6)):
            g = values[ids == i].sum(0)
            z[i] += g - (np.sqrt(n[i] + g * g) - np.sqrt(n[i])) / 0.5 * w[i]
            n[i] += g * g
            step = -(z[i] - np.sign(z[i]) * 0.7) / ((1 + np.sqrt(n[i])) / 0.5 + 0.2)
            w[i] = np.where(np.abs(z[i]) <= 0.7, 0, step)
    grads = [RowGrad(ids, values, 6) for ids, values in zip(STEPS, rows, strict=True)]
    # The first step, at a rate of zero, must leave no trace.
    opt = optim.ftrl(lambda step: jnp.where(step > 0, 0.5, 0), l1=0.7, l2=0.2, beta=1.0)
    got = train(opt, table, [grads[1], *grads])
    same(got, w.astype(np.float32))
    np.testing.assert_array_equal(got == 0, w == 0)
    assert (w == 0).any()


def test_partition(problem, same):
    rules = {"rows": optim.adagrad(0.1), "whole": optax.lamb(0.1)}
    theirs = optax.partition({"rows": optax.adagrad(0.1), "whole": optax.lamb(0.1)}, LABELS)
    want = lazily(optax.chain(optax.clip_by_global_norm(2.0), theirs), *problem)
    by_rank = lambda params: jax.tree.map(lambda p: "rows" if p.ndim > 1 else "whole", params)
    for labels in (LABELS, by_rank):
        same(train(optim.partition(rules, labels, clip_norm=2.0), *problem), want)
    with pytest.raises(ValueError, match=r"labels\['table'\] is 'row', but optimizers has only"):
        optim.partition(rules, LABELS | {"table": "row"}).init(problem[0])
    with pytest.raises(ValueError, match="labels does not have the structure of params"):
        optim.partition(rules, {"table": "rows"}).init(problem[0])


@pytest.mark.parametrize(
    "opt",
    [
        optim.adam(0.1, skip_nonfinite=True),
        optim.from_optax(optax.adam(0.1), skip_nonfinite=True),
        optim.partition(
            {"rows": optim.ftrl(0.1), "whole": optim.sgd(0.1)}, LABELS, skip_nonfinite=True
        ),
    ],
    ids=["adam", "optax", "partition"],
)
def test_skip_nonfinite(opt, problem, same):
    params, (grads, *_) = problem
    step, state = jax.jit(opt.step), opt.init(params)
    spoilt = lambda i: (
        grads | {"table": RowGrad(STEPS[0], grads["table"].rows.at[i].set(np.inf), 6)}
    )
    for bad in (spoilt(0), grads | {"dense": grads["dense"] * np.nan}):
        same(step(params, bad, state), (params, state), tol=0)
    # The last id is outside the table, so its row counts for nothing.
    taken = step(params, spoilt(3), state)
    same(taken, step(params, grads, state), tol=0)
    assert (taken[0]["table"] != params["table"]).any()


def test_apply_if_finite_skips_an_overflow():
    opt, table = optim.from_optax(optax.apply_if_finite(optax.sgd(0.5), 10)), jnp.ones(3)
    new, state = opt.step(table, RowGrad([0, 1], [1.0, np.inf], 3), opt.init(table))
    assert (new.tolist(), state.notfinite_count) == ([1, 1, 1], 1)


@pytest.mark.parametrize("make", [optim.adam, lambda rate: optim.from_optax(optax.adam(rate))])
def test_small_steps_move_a_bfloat16_row_by_default(make):
    opt = make(1e-3)
    params = [jnp.ones((2, 256), jnp.bfloat16), jnp.ones(256, jnp.bfloat16)]
    grads = [RowGrad([0], jnp.ones((1, 256)), 2, dtype=jnp.bfloat16), params[1]]
    step = lambda _, carry: opt.step(carry[0], grads, carry[1])
    (table, dense), _ = jax.lax.fori_loop(0, 500, step, (params, opt.init(params)))
    means = np.asarray([*table, dense], float).mean(1)
    np.testing.assert_allclose(means, [0.5, 1, 0.5], atol=0.01)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_stochastic_rounding_picks_a_neighbour_without_bias(dtype, kernels):
    values = np.float32([1, -1.001, 0.9999, 3e-7, 0, 1234.5, np.inf, np.nan])
    rows = np.repeat(values[:, None], 4099, 1)
    opt, zeros = optim.sgd(1.0, stochastic_rounding=True), jnp.zeros(rows.shape, dtype)
    step = lambda grad: np.asarray(opt.step(zeros, grad, opt.init(zeros))[0], float)
    grad = RowGrad(np.arange(8), -rows, 8, dtype=dtype)
    got = step(grad)
    with jgo.use_kernels(False):
        np.testing.assert_array_equal(step(grad), got)
    np.testing.assert_array_equal(step(-rows), got)
    np.testing.assert_array_equal(got[[0, 4, 6, 7]], rows[[0, 4, 6, 7]])
    for i in (1, 2, 3, 5):
        low, high = np.unique(got[i])
        assert low < values[i] < high == np.nextafter(dtype(low), dtype(np.inf))
        assert abs(got[i].mean() - values[i]) < 0.03 * (high - low)


OPTIMISERS = {
    "sgd": optim.sgd(0.1),
    "momentum": optim.sgd(0.1, momentum=0.9),
    "adagrad": optim.adagrad(0.1),
    "rowwise_adagrad": optim.rowwise_adagrad(0.1),
    "adamw": optim.adamw(0.1, clip_norm=1.0),
    "optax": optim.from_optax(optax.adamw(0.1)),
    "guarded": optim.partition({0: optim.ftrl(0.1)}, 0, skip_nonfinite=True),
    "optax_chain": optim.from_optax(ELEMENTWISE["clipped_and_guarded"], skip_nonfinite=True),
}


@pytest.mark.parametrize(
    ("name", "dtype", "activation"),
    [(name, "float32", jnp.sin) for name in OPTIMISERS]
    + [("adamw", "bfloat16", jnp.sin), ("sgd", "float32", lambda x: x)],
)
def test_no_table_sized_temporary(name, dtype, activation, path, temporary_bytes):
    if (path, dtype) == ("portable", "bfloat16") and jax.__version_info__ < (0, 12):
        pytest.skip("this XLA's CPU scatter widens a whole bfloat16 table")
    opt, table = OPTIMISERS[name], jax.ShapeDtypeStruct((10**6, 16), dtype)

    def step(table, state, ids):
        loss = lambda t: activation(jgo.lookup(t, ids)).sum()
        value, grad = jgo.sparse_value_and_grad(loss)(table)
        return *opt.step(table, grad, state), value

    state = jax.eval_shape(opt.init, table)
    # The table has 64 MB, and its stamps 4. This leaves room for the ring of missed steps.
    assert temporary_bytes(step, table, state, np.arange(64), donate=(0, 1)) < 10**6


@pytest.mark.parametrize("name", OPTIMISERS)
def test_the_kernel_runs_the_rule(name, kernels):
    opt, table = OPTIMISERS[name], np.ones((6, 2), jnp.bfloat16)
    lowered = jax.jit(opt.step).lower(table, RowGrad([1], table[:1], 6), opt.init(table))
    assert "@jgo_update" in lowered.as_text()
    assert "stablehlo.scatter" not in lowered.as_text()


@pytest.mark.parametrize("distinct", [1100, 300])
def test_a_large_gradient_is_applied_once_and_in_place(distinct, path, normal, temporary_bytes):
    table, rows, ids = normal(5000, 1000), normal(1100, 1000), np.arange(1100)[::-1] % distinct * 4
    opt = optim.sgd(1.0, momentum=0.5)
    args = table, RowGrad(ids, rows, 5000), opt.init(table)
    want = table.copy()
    np.subtract.at(want, ids, rows)
    assert np.abs(opt.step(*args)[0] - want).max() < 1e-5
    assert temporary_bytes(opt.step, *args, donate=(0, 2)) < table.nbytes / 2


def test_only_donated_tables_change(path):
    opt, grad = optim.sgd(1.0), RowGrad([1], [[1.0]], 3)
    table = jnp.zeros((3, 1))
    opt.step(table, grad, opt.init(table))
    assert not table.any()
    address = table.unsafe_buffer_pointer()
    new, _ = jax.jit(opt.step, donate_argnums=0)(table, grad, opt.init(table))
    assert (new.unsafe_buffer_pointer(), new.tolist()) == (address, [[0], [-1], [0]])


@pytest.mark.parametrize("name", ["adamw", "optax"])
def test_other_leaves_are_left_alone(name):
    params = {"frozen": jnp.ones(2), "act": jnp.tanh, "count": jnp.array(3), "w": jnp.ones(2)}
    grads = dict.fromkeys(params) | {"w": RowGrad([], np.zeros(0, np.float32), 2)}
    new, _ = OPTIMISERS[name].step(params, grads, OPTIMISERS[name].init(params))
    assert (new["act"], new["count"]) == (jnp.tanh, 3)
    assert new["frozen"].tolist() == new["w"].tolist() == [1, 1]


def test_vmap_and_grad_of_a_step(normal, same):
    table, grad = normal(6, 2), RowGrad(STEPS[0], normal(4, 2), 6)

    def after(rate, grad):
        opt = optim.adagrad(rate)
        return jnp.sin(opt.step(table, grad, opt.init(table))[0]).sum()

    run = jax.jit(jax.vmap(jax.value_and_grad(after), (0, None)))
    rates = np.array([0.1, 0.2], np.float32)
    same(run(rates, grad), run(rates, grad.to_dense()))


def test_bad_calls(problem):
    params, (grads, *_) = problem
    opt = optim.adam(0.1)
    state = opt.init(params)
    with pytest.raises(ValueError, match="structure of params"):
        opt.step(params, state, grads)
    with pytest.raises(ValueError, match=r"\['table'\] has shape \(5, 19\).*\(6, 19\)"):
        opt.step(params | {"table": params["table"][:5]}, grads, state)
    with pytest.raises(ValueError, match="state was not made for these params"):
        opt.step(params, grads, optim.adagrad(0.1).init(params))
    with pytest.raises(ValueError, match=r"b2 must be in \[0, 1\)"):
        optim.adam(0.1, b2=1.0)
    with pytest.raises(TypeError, match="expected an optax optimiser"):
        optim.from_optax(optax.adam)


@pytest.mark.parametrize("opt", [optim.adam(0.1), optim.from_optax(optax.adam(0.1))])
def test_a_state_that_does_not_fit_is_refused(opt):
    table, grad = jnp.ones((6, 2)), RowGrad([1], jnp.ones((1, 2)), 6)
    for state in (optim.sgd(0.1).init(table), opt.init(table[:5])):
        with pytest.raises(ValueError, match="not made for these params"):
            opt.step(table, grad, state)
    with pytest.raises(ValueError, match="Python float"):
        jax.jit(opt.step)([table, 1.0], [grad, None], opt.init([table, 1.0]))
    with pytest.raises(TypeError, match=r"params\['t'\] is abstract.*eval_shape"):
        opt.init({"t": jax.ShapeDtypeStruct((6, 2), np.float32)})


def test_bad_rates_and_a_cast_state_are_refused():
    table, opt = jnp.ones(3), optim.adagrad(0.1)
    with pytest.raises(TypeError, match="number or a schedule, but is '1e-3'"):
        optim.adam("1e-3")
    with pytest.raises(ValueError, match=r"must be a scalar, but has shape \(3,\)"):
        train(optim.sgd(table), table, [table])
    with pytest.raises(ValueError, match="state must be float32"):
        opt.step(table, table, opt.init(table)._replace(slots=(table.astype(jnp.bfloat16),)))


def test_a_donated_table_may_be_its_own_gradient(path, normal, same):
    table, ids, opt = normal(64, 4), np.arange(64)[::-1], optim.sgd(1.0)
    step = lambda t: opt.step(t, RowGrad(ids, t, 64), opt.init(t))[0]
    same(jax.jit(step, donate_argnums=0)(jnp.array(table)), table - table[ids])
