"""`from_optax`: run an optax optimiser at the cost of the touched rows."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from .._row_grad import Gradient
from .base import STATE_DOES_NOT_FIT, Optimizer, optimizer
from .plans import Transformation
from .record import attach, detach
from .stepper import Stepper


def from_optax(
    transformation: Transformation,
    *,
    lazy: bool = False,
    clip_norm: float | None = None,
    stochastic_rounding: bool = True,
    skip_nonfinite: bool = False,
) -> Optimizer:
    """Make an optax optimiser take `RowGrad`s, and train as it does on dense gradients.

    A row that is updated first gets the decay and momentum of the steps that it missed. A rule for
    which that cannot be done, such as LAMB, gets the exact dense update, and `init` warns of its
    cost. Pass a rule's extra arguments, such as `value=`, to `step`.

    Args:
        transformation: The optax optimiser.
        lazy: Leave untouched rows and their state as they are, as `torch.optim.SparseAdam` does.
            `step` then raises ValueError if a row's update needs the other rows.
        clip_norm: Clip the gradients to this global norm first.
        stochastic_rounding: Round 16-bit parameters at random, so that small updates add up, and
            keep their state in float32.
        skip_nonfinite: Leave parameters and state as they are if any gradient is NaN or infinite.

    Returns:
        An `Optimizer` whose state is optax's own. If rows can miss steps or are rounded
        stochastically, its first named tuple has one more field, `missed`.

    Raises:
        TypeError: If `transformation` is not an optax optimiser.
    """
    check_transformation("from_optax", transformation)
    stepper = Stepper(transformation, lazy, rounds=stochastic_rounding, widens=stochastic_rounding)
    return from_stepper(stepper, clip_norm, skip_nonfinite)


def from_stepper(
    stepper: Stepper, clip_norm: float | None = None, skip_nonfinite: bool = False
) -> Optimizer:
    """The optimiser whose state holds both the stepper's state and its record."""

    def init(params: PyTree) -> PyTree:
        state = stepper.init(params)
        return attach(state, stepper.start(params, state))

    def parts(params: PyTree, state: PyTree) -> Any:
        state, record = detach(state)
        expected = jax.eval_shape(stepper.init, params)
        given, wanted = ([*map(np.shape, jax.tree.leaves(tree))] for tree in (state, expected))
        if type(state) is not type(expected) or given != wanted:
            raise ValueError(STATE_DOES_NOT_FIT)
        return state, record

    def step(params: PyTree, grads: list[Gradient], state: PyTree, **extra: PyTree) -> Any:
        state, record = parts(params, state)
        params, state, record, _ = stepper.step(params, grads, state, record, extra)
        return params, attach(state, record)

    def flush(params: PyTree, state: PyTree) -> Any:
        params, state, record = stepper.flush(params, *parts(params, state))
        return params, attach(state, record)

    return optimizer(init, step, flush, clip_norm, skip_nonfinite)


def check_transformation(where: str, transformation: Transformation) -> None:
    """Raise unless `transformation` has optax's two functions."""
    if not all(callable(getattr(transformation, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"{where}: expected an optax optimiser, such as optax.rmsprop(1e-3), "
            f"but got {transformation!r}."
        )
