import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, PartitionSpec
from parallel_dispatch import MapError, parallel_imap, parallel_map


def on_devices(f, **options):
    return parallel_map(f, backend="devices", **options)


@pytest.fixture
def compiles():
    seen = []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def test_an_uneven_count_a_module_and_a_loop_compile_once(compiles):
    model = eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0))

    def f(x, model, mode):
        assert mode == "train"
        return jax.lax.fori_loop(0, 3, lambda _, c: model(c + x), jnp.zeros(2))

    xs = jnp.linspace(0, 1, 2006).reshape(1003, 2)
    compiles.clear()
    outs = [on_devices(f)(xs, model, mode="train") for _ in range(2)]
    assert len(compiles) == 1
    np.testing.assert_allclose(outs[1], jax.vmap(lambda x: f(x, model, "train"))(xs), atol=1e-5)


def test_a_lazy_map_compiles_its_function_once():
    traces = []
    f = lambda x: traces.append(1) or 2 * x
    assert list(parallel_imap(f, backend="devices")(iter(range(150)))) == list(range(0, 300, 2))
    assert len(traces) == 1


def test_every_device_gets_items(need_devices):
    need_devices(4)
    where = lambda _: jax.lax.axis_index("parallel_dispatch")
    assert on_devices(where, workers=4)(np.ones(7)).tolist() == [0, 0, 1, 1, 2, 2, 3]


@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"vectorize": True}, {"vectorize": 2}])
def test_jit_and_grad(options):
    xs = jnp.arange(1.0, 20.0)
    # The gradient of a log at padding of zero would be NaN.
    loss = lambda xs, w: on_devices(lambda x, w: w * jnp.log(x), **options)(xs, w).sum()
    for wrap in (lambda f: f, jax.jit):
        for_xs, for_w = wrap(jax.grad(loss, (0, 1)))(xs, 2.0)
        np.testing.assert_allclose(for_xs, 2 / np.arange(1, 20), rtol=1e-5)
        np.testing.assert_allclose(for_w, np.log(np.arange(1, 20)).sum(), rtol=1e-5)


def test_a_traced_closure_vmap_and_nesting():
    xs = jnp.arange(6.0).reshape(2, 3)
    assert jax.grad(lambda w: on_devices(lambda x: w * x)(xs).sum())(1.0) == 15
    np.testing.assert_array_equal(jax.vmap(on_devices(jnp.negative))(xs), -xs)
    np.testing.assert_array_equal(on_devices(on_devices(jnp.negative))(xs), -xs)


def test_new_values_are_never_stale():
    scale = 1
    f = lambda x, offset: x * scale + offset
    for scale in (1, 2, np.int32(3), jnp.array(4)):
        assert on_devices(f)([1], 0) == [scale]
    identity = lambda x, y: y
    assert [on_devices(identity)([0], y)[0].dtype.kind for y in (1, 1.0, True)] == ["i", "f", "b"]


def test_changes_in_place_compile_again_but_a_count_of_traces_does_not():
    config, table, traces = {"scale": 1}, np.zeros(1, "i4"), []
    run = on_devices(lambda x: traces.append(1) or x * config["scale"] + table[0])
    assert (run([1]), run([1]), run([1]), len(traces)) == ([1], [1], [1], 1)
    config["scale"] = 10
    assert run([1]) == [10]
    table[0] = 5
    assert run([1]) == [15]


@pytest.mark.parametrize("backend", ["devices", "threads", "processes"])
def test_sharded_input_under_the_callers_mesh(need_devices, backend):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=need_devices(2))
    with jax.set_mesh(mesh):
        xs = jax.device_put(np.arange(6.0, dtype="f4"), PartitionSpec("x"))
        out = parallel_map(lambda x: x + 1, backend=backend)(xs)
    np.testing.assert_array_equal(out, np.arange(1, 7))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_transforms_under_the_callers_mesh(need_devices, axis_type):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2, devices=need_devices(4))
    values = np.arange(6.0, dtype="f4")
    loss = lambda xs, w: on_devices(lambda x, w: w * x**2)(xs, w).sum()
    closed = lambda xs, w: on_devices(lambda x: w * x**2)(xs).sum()
    with jax.set_mesh(mesh):
        xs = jax.device_put(values, PartitionSpec("x"))
        w = jnp.float32(2)
        assert loss(xs, w) == jax.jit(loss)(xs, w) == 110
        for gradient in (jax.grad(loss, (0, 1)), jax.jit(jax.grad(loss, (0, 1)))):
            for_xs, for_w = gradient(xs, w)
            assert (for_xs.tolist(), for_w) == ((4 * values).tolist(), 55)
        assert jax.grad(closed, 1)(xs, w) == jax.jit(jax.grad(closed, 1))(xs, w) == 55
        rows = jax.vmap(on_devices(jnp.negative))(jnp.stack([xs, xs]))
        assert rows.tolist() == [(-values).tolist()] * 2
        with pytest.raises(ValueError, match="cannot honour workers=1"):
            jax.jit(on_devices(jnp.negative, workers=1))(xs)


@pytest.mark.parametrize(
    "item",
    [
        lambda x, xs, w: jnp.sin(w * x * xs).sum(),
        lambda x, xs, w: jax.lax.fori_loop(
            0, 2, lambda _, c: jax.lax.cond(x > 2, lambda: c + x * w, lambda: c + w), 0.0
        ),
    ],
    ids=["sharded", "cond"],
)
def test_gradients_through_a_closure_on_an_explicit_mesh(need_devices, item):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2, devices=need_devices(4))
    values = np.arange(6.0, dtype="f4")
    loop = lambda xs, w: sum(item(x, xs, w) for x in xs)
    expected = jax.jit(jax.grad(loop, (0, 1)))(values, 2.0)
    loss = lambda xs, w: on_devices(lambda x: item(x, xs, w))(xs).sum()
    with jax.set_mesh(mesh):
        got = jax.grad(loss, (0, 1))(jax.device_put(values, PartitionSpec("x")), jnp.float32(2))
    np.testing.assert_allclose(np.append(*got), np.append(*expected), rtol=1e-4, atol=1e-4)


def test_a_gradient_for_a_numpy_array_that_is_also_used_outside_the_map(need_devices):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=need_devices(2))
    loss = lambda xs: on_devices(jnp.square)(xs).sum() + xs.sum()
    with jax.set_mesh(mesh):
        assert jax.grad(loss)(np.arange(3.0, dtype="f4")).tolist() == [1, 3, 5]


def test_models_in_and_out(standard_promotion):
    layer, xs = nnx.Linear(2, 3, rngs=nnx.Rngs(0)), jnp.ones((5, 2))
    out = on_devices(nnx.jit(lambda x, layer: layer(x)))(xs, layer)
    np.testing.assert_allclose(out, layer(xs), atol=1e-6)
    make = lambda _, key: eqx.nn.MLP(2, 2, 4, 1, key=key)
    assert on_devices(make, key=jax.random.key(0))(xs).layers[0].weight.shape == (5, 4, 2)


@pytest.mark.parametrize(
    ("options", "args", "text"),
    [
        ({"workers": 10_000}, ([1], 0), "workers=10000, but there are"),
        ({"platform": "abacus"}, ([1], 0), "platform='abacus' is not available"),
        ({}, ([np.ones(2), np.ones(3)], 0), r"items of argument 0 \('x'\) to have one"),
        ({}, ([1], {1, 2}), r"argument 1 \('y'\) is not hashable"),
        ({}, ([2**40], 0), "too large"),
    ],
)
def test_errors(options, args, text):
    with pytest.raises((ValueError, TypeError, OverflowError), match=text):
        on_devices(lambda x, y: x, **options)(*args)


def test_ints_that_jax_would_cut_are_refused():
    add = parallel_map(lambda x, y: x + y, backend="devices")
    with pytest.raises(OverflowError, match=r"argument 0 \('x'\).*too large"):
        add(np.array([1, 2**40 + 5]), 0)
    with pytest.raises(OverflowError, match=r"argument 1 \('y'\).*too large"):
        add([1, 2], np.int64(2**40 + 5))


@pytest.mark.parametrize(("backend", "error"), [("devices", TypeError), ("serial", MapError)])
def test_a_dataclass_that_is_no_pytree_is_told_how_to_become_one(backend, error):
    Plain = dataclasses.make_dataclass("Plain", ["x"])
    with pytest.raises(error, match="register_dataclass"):
        parallel_map(Plain, backend=backend)(jnp.arange(2))
    with pytest.raises(TypeError, match="register_dataclass"):
        parallel_map(id, backend=backend)(Plain(jnp.arange(2)))


def solve_linear(k):
    import lineax as lx

    return lx.linear_solve(lx.MatrixLinearOperator(jnp.eye(2) * k), jnp.ones(2)).value[0]


def find_root(k):
    import optimistix as optx

    return optx.root_find(lambda y, a: y**2 - a, optx.Newton(1e-5, 1e-5), jnp.ones(()), k).value


def decay(k, solver="Tsit5"):
    import diffrax

    term, steps = diffrax.ODETerm(lambda t, y, a: -a * y), diffrax.PIDController(1e-5, 1e-7)
    solver = getattr(diffrax, solver)()
    return diffrax.diffeqsolve(
        term, solver, 0, 1, 0.1, jnp.ones(()), k, stepsize_controller=steps
    ).ys[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of JAX names that these libraries use
@pytest.mark.parametrize(
    ("f", "exact", "slope"),
    [
        pytest.param(solve_linear, lambda k: 1 / k, lambda k: -1 / k**2, marks=pytest.mark.slow),
        pytest.param(find_root, np.sqrt, lambda k: 0.5 / np.sqrt(k), marks=pytest.mark.slow),
        pytest.param(decay, lambda k: np.exp(-k), lambda k: -np.exp(-k), marks=pytest.mark.slow),
    ],
)
def test_solvers_and_their_gradients(standard_promotion, need_devices, f, exact, slope):
    need_devices(2)
    ks = np.array([1, 2, 3], "f4")
    values, slopes = on_devices(jax.value_and_grad(f), workers=2)(ks)
    of_the_whole_map = jax.grad(lambda ks: on_devices(f, workers=2, vectorize=True)(ks).sum())(ks)
    np.testing.assert_allclose(
        [values, slopes, of_the_whole_map], [exact(ks), slope(ks), slope(ks)], rtol=2e-3
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_solvers_under_other_transforms(standard_promotion):
    ks = np.array([1, 2, 3], "f4")
    np.testing.assert_allclose(on_devices(decay)(ks, "Kvaerno3"), np.exp(-ks), rtol=2e-3)
    through_a_closure = jax.jit(
        jax.grad(lambda w: on_devices(lambda k: solve_linear(w * k))(ks).sum())
    )
    np.testing.assert_allclose(through_a_closure(2.0), -(1 / ks).sum() / 4, rtol=1e-5)
    np.testing.assert_allclose(
        jax.jvp(on_devices(find_root), (ks,), (ks,))[1], np.sqrt(ks) / 2, rtol=1e-3
    )
    np.testing.assert_allclose(
        jax.vmap(on_devices(solve_linear))(np.stack([ks, ks])), [1 / ks] * 2, rtol=1e-5
    )


def test_derivatives_stay_on_each_device_and_allow_loops_and_ints():
    def f(x, n):
        _, power = jax.lax.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1] * x), (0, 1.0))
        return power, n

    xs, ns = jnp.arange(1.0, 4.0), jnp.arange(1, 4)
    _, (slopes, _) = jax.jvp(
        lambda xs: on_devices(f, map_argnums=(0, 1))(xs, ns), (xs,), (jnp.ones(3),)
    )
    assert slopes.tolist() == [1, 4, 27]
    cubes = lambda xs: on_devices(lambda x: x**3)(xs).sum()
    np.testing.assert_allclose(jax.hessian(cubes)(xs), np.diag([6, 12, 18]))
    assert "sharding_constraint" not in str(jax.make_jaxpr(jax.grad(cubes))(xs))
