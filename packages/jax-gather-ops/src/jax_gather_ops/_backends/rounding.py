"""Stochastic rounding in plain JAX. `csrc/vectors.h` gives the same bits in C++."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from .._hashing import mix
from .._types import trailing


def round_stochastically(x: Array, dtype: DTypeLike, seed: Array, ids: Array | None) -> Array:
    """Round float32 rows up or down to `dtype` at random, so that the mean is `x`.

    The random numbers depend only on the seed, the row's id and the column, so the result does not
    depend on the order of the rows or on their sharding. Without `ids`, `x` is a whole array.
    """
    shape = x.shape or (1,)
    rows = lax.iota(jnp.uint32, shape[0]) if ids is None else ids.astype(jnp.uint32)
    columns = lax.iota(jnp.uint32, math.prod(shape[1:])).reshape(1, *shape[1:])
    noise = mix(trailing(mix(seed + rows), len(shape)) + columns).reshape(x.shape)
    uniform = (noise >> np.uint32(8)).astype(jnp.float32) * 2.0**-24

    # The gap between neighbouring values of `dtype` around x is a power of two. XLA flushes
    # subnormal floats to zero, so the gap is kept a normal float32.
    info, fixed = jnp.finfo(dtype), lax.stop_gradient(x)
    exponent = lax.bitcast_convert_type(fixed, jnp.int32) >> 23 & 0xFF
    gap_exponent = jnp.maximum(exponent - info.nmant, max(info.minexp + 127 - info.nmant, 1))
    gap = lax.bitcast_convert_type(gap_exponent << 23, jnp.float32)
    steps = jnp.abs(fixed) / gap
    below = jnp.floor(steps)
    rounded = jnp.copysign(jnp.where(uniform < steps - below, below + 1, below) * gap, fixed)
    # `x - fixed` is zero, and gives the rounding the derivative of a plain cast.
    return jnp.where(jnp.isfinite(x), rounded + (x - fixed), x).astype(dtype)
