"""`jgo_check`: raise from inside a compiled program, naming the value at fault."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from .._backends.machine import Machine
from .._compat import AxisData, Value
from .._types import vary_together
from .define import batch_in_front, define


def check(
    values: Array, bad: Array, message: str, *, cpu_only: bool = False, exportable: bool = True
) -> Array:
    """Return the integer `values`, or raise if any is `bad`. It runs only if the result is used.

    Args:
        values: What to check.
        bad: Which of them are wrong.
        message: The error, with `{}` for a bad value.
        cpu_only: Skip the check on accelerators, where it costs a trip to the host.
        exportable: Skip the check under `jax.export`, which cannot hold a host callback. The caller
            must then mark its result, with NaN for example.
    """
    options = {"message": message, "cpu_only": cpu_only, "exportable": exportable}
    return check_p.bind(*vary_together(values, bad), **options)


def _unchecked(values: Value, bad: Value, **_: Any) -> Value:
    return values


def _on_host(values: Array, bad: Array, *, message: str, **_: Any) -> Array:
    def fail(raw: np.ndarray) -> None:
        raise ValueError(message.format(np.asarray(raw).view(values.dtype).item()))

    def on_device(found: Array, value: Array) -> Array:
        zero = jnp.zeros((), values.dtype)
        # As bytes, since the callback's thread may have x64 off and would cut a 64-bit id.
        raw = lax.bitcast_convert_type(value, jnp.uint8).reshape(-1)
        call = functools.partial(jax.pure_callback, fail, jax.ShapeDtypeStruct((), jnp.uint8))
        return lax.cond(found > 0, lambda: call(raw).astype(values.dtype), lambda: zero)

    lowest = np.array(jnp.iinfo(values.dtype).min, values.dtype)
    found = jnp.any(bad).astype(jnp.int32)
    value = jnp.max(values, where=bad, initial=lowest)
    # All devices must fail together: any that went on would wait for ever in the next collective.
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes:
        found, value = lax.pmax((found, value), mesh.manual_axes)
    if mesh.auto_axes:
        everywhere = PartitionSpec()
        return values + jax.shard_map(
            on_device, in_specs=everywhere, out_specs=everywhere, axis_names=set(mesh.auto_axes)
        )(found, value)
    return values + on_device(found, value)


def _lower(machine: Machine, values: Array, bad: Array, *, cpu_only: bool, **params: Any) -> Array:
    return values if cpu_only and not machine.on_cpu else _on_host(values, bad, **params)


def _batch(
    axis: AxisData, args: Sequence[Value], dims: Sequence[int | None], **params: Any
) -> tuple[Array, int]:
    return check_p.bind(*batch_in_front(axis, args, dims), **params), 0


check_p = define(
    "jgo_check",
    _unchecked,
    batch=_batch,
    lower=_lower,
    on_export=lambda exportable, **_: _unchecked if exportable else None,
)
