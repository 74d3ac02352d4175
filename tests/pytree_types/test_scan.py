import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from pytree_types import assert_tree_matches, multilevel_scan, tree_spec


def cell(carry, x):
    carry = jnp.sin(carry * 0.9 + x["x"])
    return carry, {"y": carry * 2, "i": x["i"]}


@pytest.mark.parametrize(
    ("n", "options"),
    [
        (0, {}),
        (1, {}),
        (7, {}),
        (7, {"reverse": True}),
        (16, {"unroll": 3}),
        (5, {"levels": 1}),
        (23, {"levels": 3, "reverse": True}),
        (10, {"outer_size": 3}),
        (4, {"outer_size": 1}),
        (4, {"outer_size": 99}),
    ],
)
def test_values_and_gradients_are_those_of_lax_scan(n, options):
    def run(scan):
        def loss(init, x):
            carry, ys = scan(cell, init, {"x": x, "i": np.arange(n)})
            return carry + ys["y"].sum(), ys

        return jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))(0.5, jnp.arange(n) * 1.0)

    with jax.numpy_dtype_promotion("standard"):
        expected = run(functools.partial(lax.scan, reverse=options.get("reverse", False)))
        actual = run(functools.partial(multilevel_scan, **options))
    assert_tree_matches(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    "transform",
    [jax.jacfwd, jax.hessian, lambda f: lambda x: jax.vmap(jax.grad(f))(jnp.stack([x, 2 * x]))],
)
def test_transforms(transform):
    def run(scan):
        f = lambda xs: scan(lambda c, x: (jnp.sin(c * x + xs[0]), None), 1.0, xs)[0]
        return jax.jit(transform(f))(jnp.linspace(0.5, 1, 7))

    np.testing.assert_allclose(run(multilevel_scan), run(lax.scan), atol=1e-5)


def test_a_gradient_for_xs_through_a_gradient_for_a_weight():
    def run(scan):
        f = lambda w, xs: scan(lambda c, x: (jnp.sin(c * w + x), None), 1.0, xs)[0]
        return jax.jit(jax.grad(jax.grad(f), 1))(0.7, jnp.linspace(0.5, 1, 7))

    np.testing.assert_allclose(run(multilevel_scan), run(lax.scan), atol=1e-5)


def test_no_xs_and_keys():
    carry, ys = multilevel_scan(lambda c, x: (c + 1, c), 0, None, 7)
    assert (int(carry), ys.tolist()) == (7, list(range(7)))
    keys = jax.random.split(jax.random.key(0), 7)
    assert_tree_matches(multilevel_scan(lambda c, k: (c, k), None, keys)[1], keys)


@pytest.mark.parametrize(("n", "levels"), [(10_000, 2), (10_007, 2), (10_007, 3)])
def test_the_gradient_keeps_few_carries_and_no_copy_of_xs(n, levels):
    def loss(w, h, xs):
        step = lambda h, x: (jnp.tanh(h @ w + x), None)
        return multilevel_scan(step, h, xs, levels=levels)[0].sum()

    w, h = tree_spec([jnp.ones((64, 64)), jnp.ones((16, 64))])
    xs = jax.ShapeDtypeStruct((n, 16, 64), jnp.float32)
    memory = jax.jit(jax.grad(loss)).lower(w, h, xs).compile().memory_analysis()
    assert memory.temp_size_in_bytes < (2 * levels * n ** (1 / levels) + 40) * 16 * 64 * 4


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "pass length="),
        ({"xs": np.ones(3), "length": 4}, "length is 4, but xs has length 3"),
        ({"xs": [np.ones(3), np.ones(2)]}, r"xs\[1\] has length 2"),
        ({"xs": [1, 2]}, r"xs\[0\] is 1"),
        ({"length": 4, "levels": 0}, "levels must be at least 1"),
        ({"length": 4, "outer_size": 0}, "outer_size must be at least 1"),
    ],
)
def test_errors(options, text):
    with pytest.raises(ValueError, match=text):
        multilevel_scan(lambda c, x: (c, x), 0, **options)


def test_a_ref_in_xs_is_refused():
    with pytest.raises(ValueError, match=r"xs\[1\] is a jax.Ref"):
        multilevel_scan(lambda c, x: (c, None), 0, [jnp.ones(2), jax.new_ref(jnp.ones(2))])


def test_a_symbolic_length_exports():
    xs = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    running = jax.jit(
        lambda xs: multilevel_scan(lambda c, x: (c + x, c + x), 0.0, xs, xs.shape[0])[1]
    )
    assert jax.export.export(running)(xs).call(jnp.arange(4.0)).tolist() == [0, 1, 3, 6]
