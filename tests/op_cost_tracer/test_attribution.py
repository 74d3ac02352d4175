"""Layers, lines and phases of unchanged models from each library."""

import functools
import inspect

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax
from op_cost_tracer import Cost, region, trace

pytestmark = pytest.mark.usefixtures("standard_promotion")

X = jax.ShapeDtypeStruct((8, 16), jnp.float32)
FIRST, SECOND = 2 * 8 * 16 * 32, 2 * 8 * 32 * 4


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def matmuls(report):
    return {key: cost.matmul_flops for key, cost in report.by("layer").items() if cost.matmul_flops}


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(4, name="b")(linen.relu(linen.Dense(32, name="a")(x)))


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.a, self.b = nnx.Linear(16, 32, rngs=rngs), nnx.Linear(32, 4, rngs=rngs)

    def __call__(self, x):
        return self.b(nnx.relu(self.a(x)))


class Haliax(eqx.Module):
    a: hax.nn.Linear
    b: hax.nn.Linear

    @staticmethod
    def init():
        axes, key = hax.make_axes(i=16, h=32, o=4), jax.random.key(0)
        return Haliax(*(hax.nn.Linear.init(*axes[i : i + 2], key=key) for i in range(2)))

    def __call__(self, x):
        return self.b(hax.nn.relu(self.a(hax.named(x, ("batch", "i"))))).array


def plain(params, x):
    return jax.nn.relu(x @ params["a"]["w"] + params["a"]["b"]) @ params["b"]["w"]


MODELS = {
    "dict": (
        lambda: {"a": {"w": f32(16, 32), "b": f32(32)}, "b": {"w": f32(32, 4)}},
        plain,
        ("a", "b"),
    ),
    "flat dict": (
        lambda: {"w1": f32(16, 32), "w2": f32(32, 4)},
        lambda p, x: jnp.tanh(x @ p["w1"]) @ p["w2"],
        ("w1", "w2"),
    ),
    "linen": (
        lambda: jax.eval_shape(Linen().init, jax.random.key(0), X),
        Linen().apply,
        ("Linen/a", "Linen/b"),
    ),
    "nnx": (lambda: nnx.eval_shape(Nnx), lambda model, x: model(x), ("a", "b")),
    "equinox": (
        lambda: eqx.nn.MLP(16, 4, 32, 1, key=jax.random.key(0)),
        lambda model, x: jax.vmap(model)(x),
        ("layers/0", "layers/1"),
    ),
    "haliax": (lambda: eqx.filter_eval_shape(Haliax.init), lambda model, x: model(x), ("a", "b")),
}


@pytest.mark.parametrize("library", MODELS)
def test_layers_are_named_forward_and_backward(library):
    make, apply, (first, second) = MODELS[library]
    model = make()
    forward = trace(apply, strict=True)(model, X)
    assert matmuls(forward) == {first: FIRST, second: SECOND}
    assert list(forward.by("phase")) == ["forward"]
    assert forward.params >= 16 * 32 + 32 * 4

    loss = eqx.filter_value_and_grad(lambda model, x: jnp.square(apply(model, x)).sum())
    both = trace(loss, strict=True)(model, X)
    assert matmuls(both) == {first: 2 * FIRST, second: 3 * SECOND}
    for label in ("layer", "op", "line", "phase", "dtype"):
        assert sum(both.by(label).values()) == both.total != Cost()


def test_projections_of_one_input_keep_their_gradients_apart():
    def loss(params, x):
        q, k, v = (x @ params["attn"][name]["w"] for name in "qkv")
        return (jax.nn.softmax(q @ k.T) @ v).sum()

    def step(params, state, batch):
        value, grads = jax.value_and_grad(loss)(params, batch["x"])
        updates, state = optax.adam(1e-3).update(grads, state)
        return optax.apply_updates(params, updates), state, value

    params = {"attn": {name: {"w": f32(16, 16)} for name in "qkv"}}
    report = trace(step)(params, jax.eval_shape(optax.adam(1e-3).init, params), {"x": X})
    each = dict.fromkeys(("attn/q", "attn/k", "attn/v"), 2 * 2 * 8 * 16 * 16)
    assert matmuls(report) == {**each, "attn": 3 * 2 * 2 * 8 * 8 * 16}
    assert set(report.by("layer")) <= {*each, "attn", "(top)"}
    assert set(report.by("phase")) == {"forward", "backward", "other"}
    assert report.params == 3 * 16 * 16


def test_parameters_are_followed_through_scan_and_remat():
    def loss(params, x):
        block = jax.checkpoint(lambda x, p: (jnp.tanh(x @ p["up"]["w"]) @ p["down"]["w"], None))
        return lax.scan(block, x, params["blocks"])[0].sum()

    params = {"blocks": {"up": {"w": f32(5, 16, 32)}, "down": {"w": f32(5, 32, 16)}}}
    report = trace(jax.value_and_grad(loss))(params, X)
    assert matmuls(report) == {"blocks/up": 5 * 4 * FIRST, "blocks/down": 5 * 3 * FIRST}


@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: m.__call__, lambda m: functools.partial(Nnx.__call__, m)]
)
def test_the_model_may_be_the_function(wrap):
    report = trace(wrap(nnx.eval_shape(Nnx)))(X)
    assert matmuls(report) == {"a": FIRST, "b": SECOND}


@pytest.mark.parametrize(
    "wrap", [jax.vmap, eqx.filter_jit, lambda model: jax.jit(lambda x: jax.vmap(model)(x))]
)
def test_a_wrapped_or_closed_over_model_keeps_its_names(wrap):
    model, rows = (
        eqx.nn.MLP(16, 4, 32, 1, key=jax.random.key(0)),
        1 if wrap is eqx.filter_jit else 8,
    )
    report = trace(wrap(model))(X if rows == 8 else f32(16))
    assert matmuls(report) == {"layers/0": FIRST * rows // 8, "layers/1": SECOND * rows // 8}
    assert report.params == 17 * 32 + 33 * 4


def test_a_list_of_matrices_is_layers_and_a_pair_is_one():
    params = {"stack": [f32(16, 32), f32(32, 4)], "head": (f32(4, 4), f32(4))}
    fn = lambda p, x: x @ p["stack"][0] @ p["stack"][1] @ p["head"][0] + p["head"][1]
    assert list(trace(fn)(params, X).by("layer")) == ["stack/0", "stack/1", "head"]


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit])
def test_an_nnx_step_that_returns_only_its_loss_is_not_dead_code(wrap):
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: jnp.square(model(x)).sum())(model)
        optimizer.update(model, grads)
        return loss

    model = Nnx()
    before = np.array(model.a.kernel[...])
    report = trace(wrap(step))(model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), X)
    assert matmuls(report) == {"a": 2 * FIRST, "b": 3 * SECOND}
    np.testing.assert_array_equal(model.a.kernel[...], before)


def test_regions_and_scopes_nest_in_every_pass():
    def loss(w, x):
        with region("encoder"), jax.named_scope("mix"):
            x = jax.checkpoint(lambda x: jnp.tanh(jnp.einsum("bi,io->bo", x, w)))(x)
        with region("a->b"):
            return (x @ x.T).sum()

    report = trace(jax.value_and_grad(loss))(f32(16, 32), X)
    assert matmuls(report) == {"encoder/mix": 3 * FIRST, "a->b": 3 * 2 * 8 * 8 * 32}


def test_lines_are_the_callers_even_inside_cached_library_functions():
    def twice(x):
        y = jax.nn.silu(x)
        return jax.nn.silu(y)

    first = inspect.getsourcelines(twice)[1] + 1
    lines = trace(twice)(X).by("line")
    assert list(lines) == [f"test_attribution.py:{first + i}" for i in range(2)]
    assert len({cost.flops for cost in lines.values()}) == 1


@pytest.mark.parametrize("folder", ["jax", "flax", "work"])
def test_a_line_is_the_users_whatever_their_folder_is_called(folder):
    fn = eval(compile("lambda x: x @ x", f"/home/{folder}/model.py", "eval"))
    assert list(trace(fn)(jax.ShapeDtypeStruct((4, 4), "float32")).by("line")) == ["model.py:1"]
