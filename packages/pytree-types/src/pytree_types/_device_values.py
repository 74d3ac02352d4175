"""Find where the values of two arrays differ, on the devices that hold them.

This applies the rule of `_values.py`, also in 64 bits, and fetches only scalars. It uses nothing but
elementwise operations and reductions, so shards stay where they are, also on other hosts.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ._leaves import AnyArray
from ._values import Mismatch, find_mismatch, is_numeric, short_bound

_LARGE = 1 << 18  # elements; a smaller array is not worth a compilation
_NARROW_FLOATS = (np.float32, np.float16, jnp.bfloat16)


def belongs_on_device(a: AnyArray, b: AnyArray) -> bool:
    """Whether one array is a large or sharded JAX array, and JAX can hold the other."""
    if not any(isinstance(x, jax.Array) and (x.size >= _LARGE or _is_split(x)) for x in (a, b)):
        return False
    return all(_jax_can_hold(x) for x in (a, b))


def find_mismatch_on_device(a: AnyArray, b: AnyArray, rtol: float, atol: float) -> Mismatch | None:
    if a.dtype == b.dtype == bool:
        rtol = atol = 0
    with jax.core.eval_context(), jax.enable_x64(True), jax.set_mesh(None):
        if _devices(a) >= _devices(b):
            b = _place_like(b, a)
        else:
            a = _place_like(a, b)
        tolerances = np.float64(rtol), np.float64(atol)
        is_narrow = a.dtype in _NARROW_FLOATS and b.dtype in _NARROW_FLOATS
        if not a.size or (is_narrow and _surely_close(a, b, *tolerances)[0]):
            return None
        total, severity = _count_and_worst(a, b, *tolerances)
        if not total:
            return None
        position, _ = _first_and_last(a, b, *tolerances, severity)
        total, position, (x, y) = jax.device_get((total, position, _pair_at(a, b, position)))
    # The host describes the one pair, so that the message does not depend on where the arrays are.
    pair = find_mismatch(_narrowed(x, a.dtype), _narrowed(y, b.dtype), 0, 0)
    return pair and pair._replace(total=int(total), position=int(position))


def _is_split(x: jax.Array) -> bool:
    return not x.is_fully_replicated


def _jax_can_hold(x: AnyArray) -> bool:
    if not (isinstance(x, jax.Array) or type(x) is np.ndarray) or not is_numeric(x.dtype):
        return False
    return x.dtype.isnative and x.dtype not in (np.longdouble, np.clongdouble)


def _devices(x: AnyArray) -> tuple[bool, int]:
    """A key by which the array that should stay where it is comes last."""
    return (_is_split(x), x.sharding.num_devices) if isinstance(x, jax.Array) else (False, 0)


def _place_like(x: AnyArray, like: jax.Array) -> jax.Array:
    """`jax.device_put`, which by itself would reshard an array by way of the host."""
    if not isinstance(x, jax.Array):
        return jax.make_array_from_callback(x.shape, like.sharding, lambda index: x[index])
    if x.sharding == like.sharding:
        return x
    if isinstance(x.sharding, jax.NamedSharding):
        if x.sharding.mesh == getattr(like.sharding, "mesh", None):
            return jax.jit(_identity, out_shardings=like.sharding)(x)
        x = jax.jit(_identity, out_shardings=x.sharding.update(spec=jax.P()))(x)
    whole = x.addressable_data(0) if x.is_fully_replicated else x
    return jax.make_array_from_callback(x.shape, like.sharding, lambda index: whole[index])


def _identity(x: jax.Array) -> jax.Array:
    return x


def _reduce(*reductions: tuple[jax.Array, Callable[..., jax.Array], Any]) -> list[jax.Array]:
    """Reduce two or more arrays to scalars, each with its operation and first value.

    XLA computes the inputs of such a joint reduction as it goes. For a single one, on a CPU, it
    stores them first, which here would take several times the memory of the arrays.
    """
    arrays, operations, firsts = zip(*reductions, strict=True)
    firsts = tuple(np.asarray(first, x.dtype) for first, x in zip(firsts, arrays, strict=True))

    def combine(left: Any, right: Any) -> tuple[jax.Array, ...]:
        return tuple(op(p, q) for op, p, q in zip(operations, left, right, strict=True))

    return list(lax.reduce(arrays, firsts, combine, range(arrays[0].ndim)))


@jax.jit
def _surely_close(a: jax.Array, b: jax.Array, rtol: jax.Array, atol: jax.Array) -> list[jax.Array]:
    """The host's quick test, in 32 bits: whether all elements pass it, and whether any does."""
    x, y, rtol, atol = (z.astype(np.float32) for z in (a, b, rtol, atol))
    same = lax.bitcast_convert_type(x, np.int32) == lax.bitcast_convert_type(y, np.int32)
    close = same | (jnp.abs(x - y) < short_bound(jnp.abs(y), rtol, atol))
    return _reduce((close, lax.bitwise_and, True), (close, lax.bitwise_or, False))


@jax.jit
def _count_and_worst(
    a: jax.Array, b: jax.Array, rtol: jax.Array, atol: jax.Array
) -> list[jax.Array]:
    severity = _severity(a, b, rtol, atol)
    return _reduce(((severity >= 0).astype(np.int64), lax.add, 0), (severity, lax.max, -1))


@jax.jit
def _first_and_last(
    a: jax.Array, b: jax.Array, rtol: jax.Array, atol: jax.Array, severity: jax.Array
) -> list[jax.Array]:
    found = _severity(a, b, rtol, atol) == severity
    return _reduce(
        (jnp.where(found, _positions(a), a.size), lax.min, a.size),
        (jnp.where(found, _positions(a), 0), lax.max, 0),
    )


@jax.jit
def _pair_at(a: jax.Array, b: jax.Array, position: jax.Array) -> tuple[Any, Any]:
    """The `_parts` of one element of each array. To index a sharded array would gather it."""
    here, x, y = _positions(a) == position, _parts(a), _parts(b)
    bits = [lax.bitcast_convert_type(part, np.int64) for part in [*x, *y]]  # these add up exactly
    sums = _reduce(*((jnp.where(here, each, 0), lax.add, 0) for each in bits))
    picked = [lax.bitcast_convert_type(s, p.dtype) for s, p in zip(sums, [*x, *y], strict=True)]
    return picked[: len(x)], picked[len(x) :]


def _positions(x: jax.Array) -> Any:
    return sum(
        lax.broadcasted_iota(np.int64, x.shape, axis) * math.prod(x.shape[axis + 1 :])
        for axis in range(x.ndim)
    )


def _severity(a: jax.Array, b: jax.Array, rtol: jax.Array, atol: jax.Array) -> jax.Array:
    """Ints in the order of the errors, with NaN above all others, and -1 where there is none."""
    wrong, error = _errors(a, b, rtol, atol)
    bits = lax.bitcast_convert_type(error, np.int64)
    return jnp.where(wrong, jnp.where(jnp.isnan(error), np.iinfo(np.int64).max, bits), -1)


def _errors(
    a: jax.Array, b: jax.Array, rtol: jax.Array, atol: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Which elements are outside the tolerance, and the absolute error of each."""
    x, y = _parts(a), _parts(b)
    if not any(jnp.issubdtype(z.dtype, jnp.inexact) for z in (a, b)):
        error, size = _integer_error(x[0], y[0]), jnp.abs(y[0].astype(np.float64))
        return error > atol + rtol * size, error
    x, y = ([part.astype(np.float64) for part in parts] for parts in (x, y))
    if len(x) == len(y) == 1:
        same = _same_float(x[0], y[0]) | (jnp.isnan(x[0]) & jnp.isnan(y[0]))
        error, size = jnp.abs(x[0] - y[0]), jnp.abs(y[0])
    else:
        x, y = ([*parts, jnp.zeros_like(parts[0])] for parts in (x, y))
        same = _same_float(x[0], y[0]) & _same_float(x[1], y[1])
        same |= (jnp.isnan(x[0]) | jnp.isnan(x[1])) & (jnp.isnan(y[0]) | jnp.isnan(y[1]))
        error, size = jnp.hypot(x[0] - y[0], x[1] - y[1]), jnp.hypot(y[0], y[1])
    bound = atol + rtol * size
    return ~(same | ((error <= bound) & (error < np.inf) & (bound > 0))), error


def _same_float(x: jax.Array, y: jax.Array) -> jax.Array:
    """By their bits, since XLA takes every subnormal number for zero. The zeros are equal."""
    p, q = lax.bitcast_convert_type(x, np.uint64), lax.bitcast_convert_type(y, np.uint64)
    return (p == q) | ((p | q) << 1 == 0)


def _integer_error(x: jax.Array, y: jax.Array) -> jax.Array:
    # Unsigned subtraction is exact for two numbers of one sign, where floats would lose low bits.
    p, q = x.astype(np.uint64), y.astype(np.uint64)
    exact = (jnp.maximum(p, q) - jnp.minimum(p, q)).astype(np.float64)
    rounded = jnp.abs(x.astype(np.float64) - y.astype(np.float64))
    return jnp.where((x < 0) == (y < 0), exact, rounded)


def _parts(x: jax.Array) -> list[jax.Array]:
    """The exact values in 64 bits: one array, or the real and imaginary parts."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return [*_parts(x.real), *_parts(x.imag)]
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return [x if x.dtype == np.uint64 else x.astype(np.int64)]
    if x.dtype == jnp.bfloat16:
        bits = lax.bitcast_convert_type(x, np.uint16).astype(np.int32) << 16
    elif x.dtype == np.float32:
        bits = lax.bitcast_convert_type(x, np.int32)
    else:
        return [x.astype(np.float64)]
    # A cast would turn a subnormal float32 into zero, so its value is taken from its bits.
    magnitude = bits & 0x7FFFFFFF
    subnormal = magnitude.astype(np.float64) * jnp.where(bits < 0, -(2.0**-149), 2.0**-149)
    return [jnp.where(magnitude < 1 << 23, subnormal, x.astype(np.float64))]


def _narrowed(parts: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """The element whose `_parts` these are."""
    return np.asarray(complex(*parts) if len(parts) == 2 else parts[0]).astype(dtype)
