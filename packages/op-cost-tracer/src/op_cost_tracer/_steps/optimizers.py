"""The optimisers of a training step. All but the 8-bit Adam are optax's own."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from op_cost_tracer._graph.regions import kernel
from op_cost_tracer._models.weights import Params, Weight

_RATE = 1e-3
_BLOCK = 256  # moments that share one scale, as in bitsandbytes


def is_matrix(weight: Weight) -> bool:
    """Whether Muon updates a weight: it is for the matrices inside the layers. The rest get Adam."""
    return weight.module not in ("", "lm_head")


def make_optimizer(name: str, matrices: Any) -> optax.GradientTransformation:
    """`matrices` has `is_matrix` for each weight that is trained."""
    if name == "muon":
        last_two = optax.contrib.MuonDimensionNumbers(-2, -1)
        numbers = jax.tree.map(lambda matrix: last_two if matrix else None, matrices)
        return optax.contrib.muon(_RATE, muon_weight_dimension_numbers=numbers)
    if name == "adamw-8bit":
        return optax.chain(_adam_8bit(), optax.add_decayed_weights(1e-4), optax.scale(-_RATE))
    return getattr(optax, name)(_RATE)


@functools.cache
def state_bytes(name: str, dtype: str, matrix: bool) -> int:
    """The bytes that an optimiser keeps for each element of a large weight, rounded down."""
    weight = jax.ShapeDtypeStruct((4096, 4096), dtype)
    state = jax.eval_shape(make_optimizer(name, {"w": matrix}).init, {"w": weight})
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) // weight.size


class _Moment(NamedTuple):
    codes: Array  # int8
    scales: Array  # one for each block


def _blocks(x: Array) -> Array:
    return x.reshape(*x.shape[:-1], -1, math.gcd(x.shape[-1], _BLOCK))


def _encode(x: Array) -> _Moment:
    scales = abs(_blocks(x)).max(-1, keepdims=True) / 127 + 1e-30
    return _Moment(jnp.round(_blocks(x) / scales).astype(jnp.int8).reshape(x.shape), scales[..., 0])


def _decode(moment: _Moment) -> Array:
    return (_blocks(moment.codes) * moment.scales[..., None]).reshape(moment.codes.shape)


def _adam_8bit(b1: float = 0.9, b2: float = 0.999) -> optax.GradientTransformation:
    """Adam whose moments are stored in 8 bits. The second is stored as its root, which has less range."""

    def init(params: Params) -> Any:
        return jax.tree.map(lambda p: (_encode(jnp.zeros(p.shape)),) * 2, params)

    def one(gradient: Array, moments: tuple[_Moment, _Moment]) -> tuple[Array, Any]:
        with kernel():
            mean = b1 * _decode(moments[0]) + (1 - b1) * gradient
            root = jnp.sqrt(b2 * _decode(moments[1]) ** 2 + (1 - b2) * gradient**2)
            return (mean / (root + 1e-8)).astype(gradient.dtype), (_encode(mean), _encode(root))

    def update(gradients: Params, state: Any, params: Params | None = None) -> tuple[Any, Any]:
        results = jax.tree.map(one, gradients, state)
        updates, state = (
            jax.tree.map(lambda _, pair, i=i: pair[i], gradients, results) for i in range(2)
        )
        return updates, state

    return optax.GradientTransformation(init, update)
