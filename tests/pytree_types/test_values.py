"""`tree_diff` on large, sharded and torch arrays, and the texts of its messages."""

import dataclasses
import functools
import subprocess
import sys
from fractions import Fraction
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import pytree_types as pt
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from jax.sharding import AxisType, Mesh


def place(x, devices, spec=("x",), kind=AxisType.Auto):
    mesh = Mesh(np.array(devices), "x", axis_types=(kind,))
    with jax.enable_x64(True):
        return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))


def is_close(p, q, rtol, atol):
    """The rule in exact arithmetic, or None where 64 bits may round it either way."""
    if p == q or (p != p and q != q):
        return True
    if not (np.isfinite(float(p)) and np.isfinite(float(q))):
        return False
    error, bound = (
        abs(Fraction(p) - Fraction(q)),
        Fraction(atol) + Fraction(rtol) * abs(Fraction(q)),
    )
    return None if abs(error - bound) < bound * Fraction(1, 10**12) else error <= bound


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8", "int64", "uint64"])
@given(data=st.data(), rtol=st.sampled_from([0, 1e-7, 0.5]), atol=st.sampled_from([0, 1e-42, 1.5]))
def test_host_and_devices_follow_the_exact_rule(dtype, data, rtol, atol):
    x, other = (data.draw(hnp.arrays(dtype, (2, 3))) for _ in range(2))
    near = np.nextafter(x, np.zeros_like(x)) if x.dtype.kind == "f" else x ^ 1
    y = np.choose(data.draw(hnp.arrays("i8", (2, 3), elements=st.integers(0, 2))), [x, near, other])
    verdicts = [
        is_close(p.item(), q.item(), rtol, atol) for p, q in zip(x.flat, y.flat, strict=True)
    ]
    on_host = pt.tree_diff(x, y, rtol=rtol, atol=atol)
    if None not in verdicts:
        wrong = verdicts.count(False)
        assert [d.message.split()[0] for d in on_host] == ([str(wrong)] if wrong else [])
    on_devices = pt.tree_diff(place(x, jax.devices()[:2]), y, rtol=rtol, atol=atol)
    assert str(on_devices) == str(on_host)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (np.array([1e-40, 0], "f4"), np.array([2e-40, -0.0], "f4")),
        (np.array([1, 1], "f4"), np.array([-0.0, 1], "f4")),
        (np.array([1e-39, 1], jnp.bfloat16), np.array([0, 1], jnp.bfloat16)),
        (np.array([1 + 2j, np.nan], "c8"), np.array([1 + 5j, np.nan], "c8")),
        (np.array([1, 2], "f4"), np.array([1, 2 + 1j], "c8")),
        (np.array([1e-320, 1]), np.array([0.0, 1])),
        (np.array([1e-39, 1], jnp.bfloat16), np.array([2e-39, 1], "f4")),
        (np.array([True, False]), np.array([True, True])),
        (np.array([7, -8], jnp.int4), np.array([7, 7], jnp.int4)),
        (np.array([-1, 5], "i8"), np.array([2**64 - 1, 5], "u8")),
        (np.array([3, 1], "i4"), np.array([3, 1 + 2**-40], "f8")),
    ],
)
def test_other_dtypes_on_devices(x, y, need_devices):
    sharded = place(x, need_devices(2))
    (difference,) = pt.tree_diff(sharded, y, cast=True)
    assert difference.message.startswith("1 of 2 values")
    assert [difference] == pt.tree_diff(x, y, cast=True)
    assert pt.tree_diff(sharded, x) == []


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_no_sharded_array_is_fetched(kind, need_devices):
    devices = need_devices(4)
    x = np.arange(32, dtype="f4").reshape(4, 8)
    y = x + np.float32(1e-3)
    y[2, 5], y[3, 1] = 100, 0
    a = place(x, devices, kind=kind)
    others = [
        place(y, devices, kind=kind),
        place(y, devices, (None, "x"), kind),
        place(y, devices, (), kind),
        place(y, devices[:1:-1], (None, "x")),
        jnp.asarray(y),
        y,
    ]
    fetch = type(a)._value

    def fetch_scalar(array):
        assert array.size == 1
        return fetch.fget(array)

    with (
        mock.patch.object(type(a), "_value", property(fetch_scalar)),
        jax.set_mesh(a.sharding.mesh),
    ):
        for b in others:
            assert pt.tree_diff(b, a, atol=100) == []
            assert [d.message for d in pt.tree_diff(a, b, atol=0.01)] == [
                "2 of 32 values differ; at [2, 5], 21.0 vs 100.0 (worst error 79)"
            ]


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_the_first_worst_element_of_a_large_array(convert):
    x = np.zeros((1100, 1000), "f4")
    y = x + np.float32(1e-4)
    y[3, 3], y[700, 1], y[1099, 999] = 1, 2, 2
    (difference,) = pt.tree_diff(convert(x), convert(y), atol=1e-3)
    assert difference.message.startswith("3 of 1,100,000 values differ; at [700, 1], 0.0 vs 2.0")
    y[900, 0] = np.nan
    assert "at [900, 0], 0.0 vs nan" in pt.tree_diff(convert(x), convert(y), atol=1e-3)[0].message


def test_torch_tensors_are_arrays():
    torch = pytest.importorskip("torch")
    w = torch.tensor([[1.0, 2], [0, 4]])
    expected = jnp.array([[1.0, 2], [0, 4]])
    for same in (w.clone(), torch.nn.Parameter(w), w.to_sparse(), w.T.contiguous().T):
        assert pt.tree_diff(same, expected) == pt.tree_diff(w, same) == []
    for name in ("bfloat16", "float8_e4m3fn", "float16", "int32", "bool", "complex64"):
        assert pt.tree_diff(w.to(getattr(torch, name)).T, expected.astype(name).T) == []
    assert pt.tree_diff(torch.tensor([1j]).conj(), np.array([-1j], "c8")) == []
    assert pt.tree_diff(torch.tensor(2.0), 2.0) == pt.tree_diff(w, w * (1 + 2e-7), rtol=1e-3) == []
    assert [d.max_error for d in pt.tree_diff(w.bfloat16(), expected + 0.5, cast=True)] == [0.5]
    assert [d.kind for d in pt.tree_diff(w[0].double(), expected)] == ["shape", "dtype"]
    assert pt.tree_diff(w.to("meta"), expected) == pt.tree_diff(pt.tree_spec(w), expected + 1) == []


def test_a_state_dict_is_compared_with_a_model():
    torch = pytest.importorskip("torch")
    ported, model = torch.nn.Linear(3, 2), eqx.nn.Linear(3, 2, key=jax.random.key(0))
    ported.weight.data = torch.tensor(np.array(model.weight))
    found = pt.tree_diff(ported.state_dict(), model, containers=False, rtol=1e-6)
    assert [(d.path, d.kind) for d in found] == [("['bias']", "value")]


def test_numpy_trees_need_neither_torch_nor_a_backend_and_deep_ones_do_no_harm():
    script = """
import sys, jax, numpy as np, pytree_types as pt

def nest(depth, tree):
    for _ in range(depth):
        tree = {"next": tree}
    return tree

def room(depth=0):
    try:
        return room(depth + 1)
    except RecursionError:
        return depth

assert len(pt.tree_diff([np.zeros(2**21)], [np.ones(2**21)], rtol=0.1)) == 1
assert "torch" not in sys.modules and not jax._src.xla_bridge.backends_are_initialized()
before, cycle = room(), []
cycle += [cycle, cycle]
for call in (
    pt.tree_size, pt.count_params, pt.tree_length, pt.tree_unstack, pt.tree_spec,
    lambda t: pt.tree_stack([t, t]), lambda t: pt.tree_concat([t, t]),
    lambda t: pt.tree_diff(t, t), lambda t: pt.tree_diff(t, t, containers=False),
    lambda t: pt.tree_index(t, 0), lambda t: pt.tree_pad(t, 3), lambda t: pt.tree_repeat(t, 2),
    lambda t: pt.tree_rearrange(t, "a -> a"), lambda t: pt.broadcast_prefix(0, t),
    lambda t: pt.tree_checkpoint_name(t, "a"),
    lambda t: pt.multilevel_scan(lambda c, x: (c, None), 0, t),
):
    call(nest(490, np.ones(2)))
    for tree in (nest(5000, np.ones(2)), cycle):
        try:
            call(tree)
            raise AssertionError("not refused")
        except ValueError as error:
            assert "more than 500 levels deep" in str(error), error
assert pt.tree_length(nest(490, {0: np.ones(2), "a": 1})) == 2
assert room() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@dataclasses.dataclass(frozen=True)
class Config:
    activation: object


def test_equal_partials_are_equal():
    def holders(axis):
        partial = lambda: functools.partial(functools.partial(jnp.sum, keepdims=True), axis=axis)
        layer = nnx.Linear(2, 2, dot_general=partial(), rngs=nnx.Rngs(0))
        norm = eqx.nn.WeightNorm(eqx.nn.Linear(2, 2, key=jax.random.key(0)), axis=axis)
        return [partial(), Config(partial()), eqx.nn.Lambda(partial()), layer, norm]

    assert pt.tree_diff(holders(0), holders(0)) == []
    assert pt.tree_length(pt.tree_stack([holders(0), holders(0)])) == 2
    for a, b in zip(holders(0), holders(1), strict=True):
        assert "static" in [d.kind for d in pt.tree_diff(a, b)]
        with pytest.raises(ValueError, match=r"trees\[1\]"):
            pt.tree_stack([a, b])


class Mute:
    def __repr__(self):
        return "Mute()"


def twin():
    return dataclasses.make_dataclass("Twin", ["x"], frozen=True)


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        ("x" * 200 + "A" + "x" * 200, "x" * 200 + "B" + "x" * 200, "xBx"),
        (frozenset(range(50)), frozenset(range(51)), "50"),
        (Mute(), Mute(), "another"),
        (pt.Static((0,) * 50 + (1,) * 50), pt.Static((0,) * 51 + (1,) * 49), "static data"),
        (*(jax.tree_util.register_dataclass(twin())(1) for _ in range(2)), "another"),
        (np.array([1], object), np.array(["1"], object), "'1'"),
    ],
)
def test_no_message_shows_one_text_twice(a, b, words):
    (difference,) = pt.tree_diff(a, b)
    first, second = difference.message.split(" vs ")
    assert not first.endswith(second) and words in difference.message


def test_shardings_and_stacked_leaves_that_print_alike(need_devices):
    devices = need_devices(4)
    a, b = (place(np.ones(2), some) for some in (devices[:2], devices[2:]))
    assert "[0, 1] vs" in pt.tree_diff(a, pt.tree_spec(b))[0].message
    with pytest.raises(ValueError, match=r"is Mute\(\), but trees\[0\] has another"):
        pt.tree_stack([Mute(), Mute()])


def test_arrays_that_a_traced_function_closes_over(need_devices):
    x, found = place(np.arange(4, dtype="f4"), need_devices(2)), []
    y = x + 1
    jax.jit(lambda: found.extend(pt.tree_diff(x, y)))()
    assert [d.max_error for d in found] == [1]
