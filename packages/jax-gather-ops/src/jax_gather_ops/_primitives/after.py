"""`jgo_after`, which keeps a table from being updated before some of its old rows are read.

XLA copies a whole table if a read of it is not known to precede its update. An optimization barrier
does not help, as XLA removes it before it decides. So the update's ids get a term that is always
zero, but depends on what was read. If nothing uses that value, the term and the read are dropped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from .. import _compat
from .._compat import Value
from .define import define


def after(ids: Array, value: Array) -> list[Array]:
    """Both arguments unchanged, but with the ids computed after `value`, if that is used."""
    return after_p.bind(ids, value)


def depending_on(ids: Array, value: Array) -> Array:
    """The same ids, which XLA must compute after `value`."""
    total = jnp.abs(value).astype(jnp.float32).sum()
    never = jnp.isnan(total) & jnp.isfinite(total)
    return ids + never.astype(ids.dtype)


def _jvp(primals: Sequence[Value], tangents: Sequence[Value]) -> Any:
    return list(primals), list(tangents)


after_p = define(
    "jgo_after",
    lambda ids, value: (ids, value),
    batch=lambda axis, args, dims: (list(args), list(dims)),
    lower=lambda machine, ids, value: [depending_on(ids, value), value],
    multiple_results=True,
)
ad.primitive_jvps[after_p] = _jvp
_compat.copy_first_if_alone(after_p)
