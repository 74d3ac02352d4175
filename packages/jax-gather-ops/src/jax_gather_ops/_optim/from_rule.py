"""Make an optimiser from a function that updates one parameter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from .base import Optimizer, State
from .from_optax import from_stepper
from .stepper import Stepper

Rate = ArrayLike | Callable[[Array], ArrayLike]


class _Transformation(NamedTuple):
    init: Callable[..., State]
    update: Callable[..., tuple[PyTree, State]]


def require(where: str, low: float, high: float, **values: Rate) -> None:
    """Raise unless each of `values` that is a Python number is in `[low, high)`."""
    for name, value in values.items():
        if isinstance(value, int | float) and not low <= value < high:
            raise ValueError(f"{where}: {name} must be in [{low}, {high}), but is {value}.")


def from_rule(
    rule: Callable[..., Sequence[Array]],
    slots: Sequence[Callable[[Array], Array]],
    learning_rate: Rate,
    *,
    lazy: bool = False,
    clip_norm: float | None,
    stochastic_rounding: bool,
    skip_nonfinite: bool,
) -> Optimizer:
    """The optimiser for a rule.

    Args:
        rule: `rule(rate, step, grad, param, *slots)` returns the update and the new slots. All are
            at least float32, and `step` counts from 1.
        slots: For each slot, a function that makes it from a parameter.
        learning_rate, lazy, clip_norm, stochastic_rounding, skip_nonfinite: As for `optim.adam`.
    """
    is_number = isinstance(learning_rate, int | float) or hasattr(learning_rate, "dtype")
    if not (is_number or callable(learning_rate)):
        raise TypeError(f"learning_rate must be a number or a schedule, but is {learning_rate!r}.")
    require("optim", 0, jnp.inf, learning_rate=learning_rate)

    def init(params: PyTree) -> State:
        for path, param in jax.tree.leaves_with_path(params):
            if jnp.iscomplexobj(param):
                raise TypeError(
                    f"init: params{jax.tree_util.keystr(path)} is complex, and this optimiser is "
                    "for real parameters. Use from_optax."
                )
        return State(jnp.zeros((), jnp.int32), tuple(jax.tree.map(s, params) for s in slots))

    def update(grads: PyTree, state: State, params: PyTree, **_: Any) -> tuple[PyTree, State]:
        rate = learning_rate(state.steps) if callable(learning_rate) else learning_rate
        if jnp.ndim(rate):
            raise ValueError(
                f"learning_rate must be a scalar, but has shape {jnp.shape(rate)}. "
                "For a rate that changes, pass a function of the step."
            )
        steps = state.steps + (state.steps < jnp.iinfo(jnp.int32).max)

        def one(grad: Array, param: Array, *own: Array) -> Sequence[Array]:
            dtype = param.dtype
            if any(slot.dtype != dtype for slot in own):
                raise ValueError(
                    f"step: state must be {dtype} for these params, but is {own[0].dtype}. "
                    "Make it with init(params), and do not cast it."
                )
            outs = rule(jnp.asarray(rate, dtype), steps.astype(dtype), grad, param, *own)
            return [out.astype(dtype) for out in outs]

        outs = [*map(one, *map(jax.tree.leaves, (grads, params, *state.slots)))]
        structure = jax.tree.structure(params)
        updates, *new = (
            jax.tree.unflatten(structure, [out[k] for out in outs]) for k in range(1 + len(slots))
        )
        return updates, State(steps, tuple(new))

    stepper = Stepper(
        _Transformation(init, update),
        lazy,
        rounds=stochastic_rounding,
        count_steps=lambda state: state.steps,
    )
    return from_stepper(stepper, clip_norm, skip_nonfinite)
