"""Take a step or leave it out, without copying the tables."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array, lax

from .. import _compat

T = TypeVar("T")


def apply_if(flag: Array, function: Callable[[T], T], value: T) -> T:
    """`function(value)` if `flag` is set, and else `value`.

    On a GPU, XLA copies the tables into and out of a `cond`, so this is a loop of one turn or none.
    Such a loop has no reverse derivative, so derivatives are those of the `cond`. They must reach
    what `function` closes over too, such as a learning rate, so that is made an argument.
    """
    jaxpr, captured = _compat.open_jaxpr(jax.make_jaxpr(function)(value))
    leaves, structure = jax.tree.flatten(value)

    def apply(captured: list[Array], leaves: list[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(jaxpr, captured, *leaves)

    @jax.custom_jvp
    def as_loop(flag: Array, captured: list[Array], leaves: list[Array]) -> list[Array]:
        turn = lambda carry: (~carry[0], apply(captured, carry[1]))
        return lax.while_loop(lambda carry: carry[0], turn, (flag, leaves))[1]

    def as_cond(flag: Array, captured: list[Array], leaves: list[Array]) -> list[Array]:
        return lax.cond(flag, apply, lambda _, leaves: leaves, captured, leaves)

    as_loop.defjvp(functools.partial(jax.jvp, as_cond))
    return jax.tree.unflatten(structure, as_loop(flag, captured, leaves))
