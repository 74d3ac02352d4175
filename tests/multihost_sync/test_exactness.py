"""Overflows and digests, which need no second host to check."""

import dataclasses
import functools
import math
import operator
import sys
import threading
import types

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import multihost_sync as ms
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from hypothesis import given
from hypothesis import strategies as st
from multihost_sync._calls import _reduce
from multihost_sync._codec import fingerprint
from pytree_types import HashableMapping, Static


@pytest.mark.parametrize("dtype", [jnp.int4, np.int8, np.uint8, np.int32, np.int64, np.uint64])
@pytest.mark.parametrize(("op", "exact"), [("sum", sum), ("prod", math.prod)])
@given(data=st.data())
def test_an_integer_reduction_is_exact_or_raises(dtype, op, exact, data):
    low, high = int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    edges = st.sampled_from([low, high, high // 2, high // 2 + 1, 0, 1, 2, max(low, -1)])
    numbers = data.draw(st.lists(edges | st.integers(low, high), min_size=2, max_size=4))
    offers = {host: {"": np.array([n], dtype)} for host, n in enumerate(numbers)}
    if low <= exact(numbers) <= high:
        assert _reduce._fold(offers, op)[1][""].tolist() == [exact(numbers)]
    else:
        with pytest.raises(OverflowError):
            _reduce._fold(offers, op)


@pytest.mark.parametrize(
    ("first", "second", "op"),
    [
        (2_000_000_000, np.int32(2_000_000_000), operator.add),
        (np.int8(100), np.int16([1, 400]), np.multiply),
        (np.int64([2**31]), np.int64([1]), jnp.add),  # JAX narrows these to 32 bits
        (np.timedelta64(2**62, "s"), 4, operator.mul),
    ],
)
def test_an_overflow_is_found_in_the_dtype_that_a_function_returns(first, second, op):
    with pytest.raises(OverflowError):
        _reduce._fold({0: {"": first}, 1: {"": second}}, op)


class Settings:
    def __init__(self, rate):
        self.rate = rate

    def scale(self, x):
        return self.rate * x


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    static: object = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_static
class Opaque(Settings):
    pass


def from_script(rate):
    script = {"__name__": "__main__", "RATE": rate}
    exec("def inner(n): return inner(n - 1) if n else RATE\ndef f(): return inner(2)", script)
    return script["f"]


def local_class(rate):
    class Schedule:
        def __call__(self):
            return rate

    return Schedule


def with_attribute(rate):
    def schedule():
        return schedule.rate

    schedule.rate = rate
    return schedule


def train_state(rate):
    model = nn.Dense(2)
    return TrainState.create(apply_fn=model.apply, params={}, tx=optax.sgd(rate))


@pytest.mark.parametrize(
    "make",
    [
        lambda rate: lambda: rate,
        lambda rate: lambda x=rate: x,
        lambda rate: lambda *, x=rate: x,
        lambda rate: (lambda x: x + 1) if rate == 0.1 else (lambda x: x - 1),
        lambda rate: functools.partial(lambda: rate),
        lambda rate: functools.cache(lambda: rate),
        lambda rate: jax.jit(lambda: rate),
        lambda rate: jax.grad(lambda x: rate * x),
        lambda rate: jax.tree_util.Partial(lambda: rate),
        lambda rate: Settings(rate).scale,
        lambda rate: Layer(Settings(rate)),
        lambda rate: Layer(lambda: rate),
        lambda rate: eqx.nn.Lambda(lambda x: rate * x),
        lambda rate: optax.adam(optax.cosine_decay_schedule(rate, 100)),
        lambda rate: nnx.Optimizer(nnx.Dropout(0.5), optax.sgd(rate), wrt=nnx.Param),
        Opaque,
        Static,
        lambda rate: HashableMapping(rate=rate),
        from_script,
        local_class,
        with_attribute,
        train_state,
    ],
)
def test_digests_see_into_functions_and_static_objects(make):
    assert fingerprint(make(0.1)) == fingerprint(make(0.1)) != fingerprint(make(0.2))


SCRIPT = """
import enum, functools, flax.linen as nn

class Config:
    rate = RATE

class Rate(enum.Enum):
    USUAL = RATE

class Model(nn.Module):
    @functools.cached_property
    def rate(self):
        return RATE

class Parts(enum.Flag):
    HEAD, BODY = 1, 2
"""


def digest_in_script(expression, rate):
    script = types.ModuleType("__main__")
    script.RATE = rate
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "__main__", script)
        exec(SCRIPT, vars(script))
        return fingerprint(eval(expression, vars(script)))


@pytest.mark.parametrize("value", ["Config", "lambda: Config.rate", "Rate", "Rate.USUAL", "Model"])
def test_a_scripts_classes_are_compared_by_their_attributes(value):
    first, again, other = (digest_in_script(value, rate) for rate in (0.1, 0.1, 0.2))
    assert first == again != other


def test_the_flags_that_one_host_has_combined_do_not_count():
    assert digest_in_script("Parts", 0) == digest_in_script("type(Parts.HEAD | Parts.BODY)", 0)


def test_a_ufunc_that_hides_its_function_is_refused():
    with pytest.raises(ms.ValueNotSent, match=r"ufunc.*cannot be compared"):
        ms.assert_equal(np.frompyfunc(lambda x: x, 1, 1))


@pytest.mark.parametrize("hold", [lambda x: lambda: x, lambda x: Settings(x).scale, Layer, Opaque])
def test_what_cannot_be_compared_is_refused(hold):
    with pytest.raises(ms.ValueNotSent, match=r"value\['a'\].*lock.*cannot be compared"):
        ms.assert_equal({"a": hold(threading.Lock())})


def test_models_with_meshes_and_library_functions_can_be_compared():
    def build(seed):
        sharding = jax.NamedSharding(jax.make_mesh((1,), ("x",)), jax.P("x"))
        return [nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), Layer(sharding), jax.nn.relu, jnp.float32]

    assert fingerprint(build(0)) == fingerprint(build(0)) != fingerprint(build(1))
