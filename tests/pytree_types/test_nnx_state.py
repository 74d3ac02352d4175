"""nnx models keep their state and their shared variables. The reference is flax, or a plain loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import pytree_types as pt
from flax import errors, nnx

pytestmark = pytest.mark.usefixtures("standard_promotion")
X = np.random.default_rng(0).normal(3, 1, (8, 4)).astype(np.float32)


class Block(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.linear, self.norm = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, h):
        return self.dropout(self.norm(self.linear(h)))


class Counter(nnx.Module):
    """Two attributes are one variable, and another is a bare array."""

    def __init__(self):
        self.calls = self.same = nnx.BatchStat(jnp.zeros(2))
        self.total = jnp.zeros(2)

    def __call__(self, h):
        self.calls[...] += 1
        self.same[...] += 10
        self.total = self.total + h
        return h + self.calls[0]


def ours(model, h, **options):
    return pt.multilevel_scan(lambda h, layer: (layer(h), None), h, model, **options)[0]


def theirs(model, h, reverse=False):
    axes = {"in_axes": (nnx.Carry, 0), "out_axes": nnx.Carry}
    return nnx.scan(lambda h, layer: layer(h), reverse=reverse, **axes)(h, model)


def gradient(scan):
    return nnx.jit(nnx.grad(lambda model, h: (scan(model, h) ** 2).mean()))


@pytest.mark.parametrize(
    ("transform", "reverse"), [(lambda scan: scan, False), (nnx.jit, True), (gradient, False)]
)
def test_stacked_layers_end_as_under_nnx_scan(transform, reverse):
    outcomes = []
    for scan in (ours, theirs):
        model = pt.tree_stack(map(Block, range(5)))
        run = transform(lambda model, h, scan=scan: scan(model, h, reverse=reverse))
        outcomes.append((run(model, X), run(model, X), nnx.state(model)))
    pt.assert_tree_matches(*outcomes, rtol=1e-3, atol=1e-4)
    assert outcomes[0][2]["dropout"]["rngs"]["count"][...].tolist() == [2] * 5


def test_shared_variables_and_bare_arrays_of_layers():
    layers, h = [Counter() for _ in range(7)], jnp.float32(1)
    model = pt.tree_stack(layers)
    expected = functools.reduce(lambda h, layer: layer(h), layers, h)
    assert ours(model, h) == expected
    assert model.calls is model.same
    pt.assert_tree_matches(model, pt.tree_stack(layers))


def test_a_variable_that_a_step_adds_is_stacked():
    def step(h, layer):
        layer.seen = nnx.Intermediate(h)
        return h + 1, None

    model = pt.tree_stack([Counter() for _ in range(5)])
    pt.multilevel_scan(step, 0, model)
    assert model.seen[...].tolist() == [0, 1, 2, 3, 4]


def test_a_model_in_the_carry_is_updated_in_place_once_a_step():
    def loss(model, h):
        step = lambda carry, _: ((carry[0], jnp.sin(carry[0](carry[1]))), None)
        (returned, h), _ = pt.multilevel_scan(step, (model, h), length=11, levels=3)
        assert returned is model
        return h

    model = Counter()
    nnx.grad(loss, argnums=1)(model, 1.0)
    assert model.calls[...].tolist() == [121, 121]


def test_random_streams_in_the_carry_advance():
    rngs, reference = nnx.Rngs(0), nnx.Rngs(0)
    _, drawn = pt.multilevel_scan(lambda rngs, _: (rngs, rngs.uniform()), rngs, length=5)
    assert [*drawn, rngs.uniform()] == [reference.uniform() for _ in range(6)]


def test_a_step_that_makes_new_models_leaves_the_first_alone():
    def step(carry, _):
        return (jax.tree.map(lambda w: w + 1, carry[0]), carry[1]), None

    first = nnx.Param(jnp.zeros(()))
    (moved, kept), _ = pt.multilevel_scan(step, (first, first), length=5)
    assert (first[...], moved[...], kept[...]) == (0, 5, 0)


def test_state_that_cannot_be_updated_is_an_error_as_in_flax():
    model = pt.tree_stack([Counter() for _ in range(2)])
    for scan in (ours, theirs):
        with pytest.raises((errors.TraceContextError, ValueError), match="trace level"):
            jax.jit(functools.partial(scan, model))(1.0)
    stateless = pt.tree_stack([nnx.Linear(4, 4, rngs=nnx.Rngs(i)) for i in range(2)])
    jitted = jax.jit(functools.partial(ours, stateless))
    np.testing.assert_allclose(jitted(X), theirs(stateless, X), rtol=1e-5)


@pytest.mark.parametrize(
    "rebuild",
    [
        lambda model: pt.tree_stack([model, model]),
        lambda model: pt.tree_concat([model, model]),
        lambda model: pt.tree_unstack(model)[1],
        lambda model: pt.tree_index(model, 0),
        lambda model: pt.tree_pad(model, 3),
        lambda model: pt.tree_repeat(model, 2),
        lambda model: pt.tree_repeat(model, 2, new_axis=True),
        lambda model: pt.tree_rearrange(model, "(a b) ... -> a b ...", a=1),
        lambda model: pt.multilevel_scan(lambda c, layer: (c, layer), 0, model)[1],
        pt.tree_spec,
    ],
)
def test_a_rebuilt_model_is_a_copy_that_shares_its_variables_as_before(rebuild):
    model = Counter()
    model.calls.set_metadata(optimizer_sharding=("data",))
    rebuilt = rebuild(model)
    assert rebuilt.calls is rebuilt.same and rebuilt.calls is not model.calls


def test_a_variable_that_only_some_trees_share_comes_apart():
    one, two = nnx.Param(jnp.float32(1)), nnx.Param(jnp.float32(2))
    stacked = pt.tree_stack([[one, one], [one, two]])
    assert [variable[...].tolist() for variable in stacked] == [[1, 1], [1, 2]]


def test_a_named_model_still_gets_its_updates():
    def run(model, h):
        return pt.tree_checkpoint_name({"model": model}, "weights")["model"](h)

    model = Counter()
    nnx.jit(run)(model, 1.0)
    assert model.calls[...].tolist() == [11, 11]
    assert "name=weights" in str(jax.make_jaxpr(run)(model, 1.0))


def test_to_name_a_layers_weights_is_not_to_update_them():
    model = pt.tree_stack([nnx.Linear(4, 4, rngs=nnx.Rngs(i)) for i in range(5)])

    def named(h):  # it closes over the model, so an update would be an error
        step = lambda h, layer: (pt.tree_checkpoint_name(layer, "weights")(h), None)
        return pt.multilevel_scan(step, h, model)[0].sum()

    with jax.checking_leaks():
        found = jax.jit(jax.grad(named))(X)
    np.testing.assert_allclose(found, jax.grad(lambda h: ours(model, h).sum())(X), rtol=1e-4)


def test_a_step_that_merges_a_copy_leaves_the_state_alone():
    graphdef, state = nnx.split(pt.tree_stack([Counter() for _ in range(3)]))

    def step(h, state):
        layer = nnx.merge(graphdef, state, copy=True)
        return layer(h), nnx.state(layer)

    _, new = jax.jit(lambda h: pt.multilevel_scan(step, h, state))(1.0)
    assert (new["calls"][0, 0], state["calls"][0, 0]) == (11, 0)


def test_wrapped_modules_get_their_updates():
    model = Counter()
    pt.named_call(model)(1.0)
    dot = lambda *args, **kwargs: model(jax.lax.dot_general(*args, **kwargs))
    pt.einsum("i,i->", jnp.ones(2), jnp.ones(2), dot_general=dot)
    assert model.calls[...].tolist() == [22, 22]
