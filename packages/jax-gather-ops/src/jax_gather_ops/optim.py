"""Optimisers that update only the touched rows of a table, and train as the dense ones do.

When a row is updated, it first gets the decay and momentum of the steps that it missed. Call
`flush` to bring all rows up to date. Defaults and formulas are optax's, and state is kept in at
least float32.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array

from ._optim.base import Optimizer, State
from ._optim.from_optax import from_optax
from ._optim.from_rule import Rate, from_rule, require
from ._optim.partition import partition
from ._types import trailing

__all__ = [
    "sgd",
    "adagrad",
    "rowwise_adagrad",
    "adam",
    "adamw",
    "ftrl",
    "from_optax",
    "partition",
    "Optimizer",
    "State",
]


def sgd(
    learning_rate: Rate,
    *,
    momentum: float | None = None,
    nesterov: bool = False,
    lazy: bool = False,
    clip_norm: float | None = None,
    stochastic_rounding: bool = True,
    skip_nonfinite: bool = False,
) -> Optimizer:
    """Gradient descent, with or without momentum.

    Args:
        learning_rate: A number, or a function of the number of steps taken.
        momentum: The decay of the running sum of gradients, or None for no momentum.
        nesterov: Use Nesterov's momentum.
        lazy: Leave untouched rows and their state as they are, as `torch.optim.SparseAdam` does.
        clip_norm: Clip the gradients to this global norm first.
        stochastic_rounding: Round 16-bit parameters at random, so that small updates add up.
        skip_nonfinite: Leave parameters and state as they are if any gradient is NaN or infinite.

    Returns:
        An `Optimizer`.

    Raises:
        ValueError: If an option is out of range.
    """
    if momentum is None and nesterov:
        raise ValueError("sgd: nesterov=True needs momentum. Pass momentum=0.9, for example.")
    require("sgd", 0, 1, momentum=0 if momentum is None else momentum)

    def rule(rate: Array, step: Array, grad: Array, param: Array, *trace: Array) -> Sequence[Array]:
        if momentum is None:
            return [-rate * grad]
        new = grad + momentum * trace[0]
        return -rate * (grad + momentum * new if nesterov else new), new

    slots = [] if momentum is None else [jnp.zeros_like]
    return from_rule(
        rule,
        slots,
        learning_rate,
        lazy=lazy,
        clip_norm=clip_norm,
        stochastic_rounding=stochastic_rounding,
        skip_nonfinite=skip_nonfinite,
    )


def adagrad(
    learning_rate: Rate,
    *,
    initial_accumulator_value: float = 0.1,
    eps: float = 1e-7,
    clip_norm: float | None = None,
    stochastic_rounding: bool = True,
    skip_nonfinite: bool = False,
) -> Optimizer:
    """Adagrad.

    Args:
        learning_rate: A number, or a function of the number of steps taken.
        initial_accumulator_value: Where the sum of squared gradients starts.
        eps: Added to that sum before its root is taken.
        clip_norm: Clip the gradients to this global norm first.
        stochastic_rounding: Round 16-bit parameters at random, so that small updates add up.
        skip_nonfinite: Leave parameters and state as they are if any gradient is NaN or infinite.

    Returns:
        An `Optimizer`.

    Raises:
        ValueError: If an option is out of range.
    """
    require("adagrad", 0, jnp.inf, initial_accumulator_value=initial_accumulator_value, eps=eps)

    def rule(
        rate: Array, step: Array, grad: Array, param: Array, squares: Array
    ) -> Sequence[Array]:
        squares = squares + grad * grad
        return -_adagrad_rate(rate, squares, eps) * grad, squares

    slot = functools.partial(jnp.full_like, fill_value=initial_accumulator_value)
    return from_rule(
        rule,
        [slot],
        learning_rate,
        clip_norm=clip_norm,
        stochastic_rounding=stochastic_rounding,
        skip_nonfinite=skip_nonfinite,
    )


def _adagrad_rate(rate: Array, squares: Array, eps: float) -> Array:
    return jnp.where(squares > 0, rate / jnp.sqrt(squares + eps), 0)


def rowwise_adagrad(
    learning_rate: Rate,
    *,
    initial_accumulator_value: float = 0.1,
    eps: float = 1e-7,
    clip_norm: float | None = None,
    stochastic_rounding: bool = True,
    skip_nonfinite: bool = False,
) -> Optimizer:
    """Adagrad with one accumulator for each row of each leaf: the mean of the row's squares.

    Args:
        learning_rate: A number, or a function of the number of steps taken.
        initial_accumulator_value: Where the sum of squared gradients starts.
        eps: Added to that sum before its root is taken.
        clip_norm: Clip the gradients to this global norm first.
        stochastic_rounding: Round 16-bit parameters at random, so that small updates add up.
        skip_nonfinite: Leave parameters and state as they are if any gradient is NaN or infinite.

    Returns:
        An `Optimizer`.

    Raises:
        ValueError: If an option is out of range.
    """
    start = initial_accumulator_value
    require("rowwise_adagrad", 0, jnp.inf, initial_accumulator_value=start, eps=eps)

    def rule(
        rate: Array, step: Array, grad: Array, param: Array, squares: Array
    ) -> Sequence[Array]:
        squares = squares + jnp.mean(grad * grad, axis=tuple(range(1, grad.ndim)))
        return -trailing(_adagrad_rate(rate, squares, eps), grad.ndim) * grad, squares

    def one_for_each_row(param: Array) -> Array:
        # A reduction, so that the accumulator is sharded as the rows are.
        return jnp.full_like(param.sum(tuple(range(1, param.ndim))), start)

    return from_rule(
        rule,
        [one_for_each_row],
        learning_rate,
        clip_norm=clip_norm,
        stochastic_rounding=stochastic_rounding,
        skip_nonfinite=skip_nonfinite,
    )


def adam(
    learning_rate: Rate,
    *,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    lazy: bool = False,
    clip_norm: float | None = None,
    stochastic_rounding: bool = True,
    skip_nonfinite: bool = False,
) -> Optimizer:
    """Adam.

    Args:
        learning_rate: A number, or a function of the number of steps taken.
        b1: The decay of the mean of the gradients.
        b2: The decay of the mean of their squares.
        eps: Added to the root of that mean.
        lazy: Leave untouched rows and their state as they are, as `torch.optim.SparseAdam` does.
        clip_norm: Clip the gradients to this global norm first.
        stochastic_rounding: Round 16-bit parameters at random, so that small updates add up.
        skip_nonfinite: Leave parameters and state as they are if any gradient is NaN or infinite.

    Returns:
        An `Optimizer`.

    Raises:
        ValueError: If an option is out of range.
    """
    return adamw(
        learning_rate,
        b1=b1,
        b2=b2,
        eps=eps,
        weight_decay=0.0,
        lazy=lazy,
        clip_norm=clip_norm,
        stochastic_rounding=stochastic_rounding,
        skip_nonfinite=skip_nonfinite,
    )


def adamw(
    learning_rate: Rate,
    *,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 1e-4,
    lazy: bool = False,
    clip_norm: float | None = None,
    stochastic_rounding: bool = True,
    skip_nonfinite: bool = False,
) -> Optimizer:
    """Adam with decoupled weight decay.

    Args:
        learning_rate: A number, or a function of the number of steps taken.
        b1: The decay of the mean of the gradients.
        b2: The decay of the mean of their squares.
        eps: Added to the root of that mean.
        weight_decay: The share of a parameter, times the learning rate, that a step takes off.
        lazy: Leave untouched rows and their state as they are, as `torch.optim.SparseAdam` does.
        clip_norm: Clip the gradients to this global norm first.
        stochastic_rounding: Round 16-bit parameters at random, so that small updates add up.
        skip_nonfinite: Leave parameters and state as they are if any gradient is NaN or infinite.

    Returns:
        An `Optimizer`.

    Raises:
        ValueError: If an option is out of range.
    """
    require("adam", 0, 1, b1=b1, b2=b2)
    require("adam", 0, jnp.inf, eps=eps, weight_decay=weight_decay)

    def rule(
        rate: Array, step: Array, grad: Array, param: Array, m: Array, v: Array
    ) -> Sequence[Array]:
        # 1 - b**step, without the cancellation that costs float32 four digits at b = 0.999.
        bias1, bias2 = (
            -jnp.expm1(step * jnp.log1p(jnp.asarray(b - 1, step.dtype))) for b in (b1, b2)
        )
        m = b1 * m + (1 - b1) * grad
        v = b2 * v + (1 - b2) * grad * grad
        # The corrections go into the scalars, which saves a pass over the rows.
        root = jnp.sqrt(bias2)
        update = m / (jnp.sqrt(v) + eps * root) * (-rate * root / bias1)
        if not isinstance(weight_decay, float) or weight_decay:
            update += (-rate * weight_decay) * param
        return update, m, v

    return from_rule(
        rule,
        [jnp.zeros_like] * 2,
        learning_rate,
        lazy=lazy,
        clip_norm=clip_norm,
        stochastic_rounding=stochastic_rounding,
        skip_nonfinite=skip_nonfinite,
    )


def ftrl(
    learning_rate: Rate,
    *,
    l1: float = 0.0,
    l2: float = 0.0,
    beta: float = 0.0,
    initial_accumulator_value: float = 0.1,
    clip_norm: float | None = None,
    stochastic_rounding: bool = True,
    skip_nonfinite: bool = False,
) -> Optimizer:
    """FTRL-Proximal, from "Ad Click Prediction: a View from the Trenches" (McMahan et al., 2013).

    A step computes each touched weight afresh from its accumulators, so little of its initial value
    survives. A step at a learning rate of zero changes nothing.

    Args:
        learning_rate: A number, or a function of the number of steps taken.
        l1: The L1 penalty, which sets weights with little evidence to exactly zero.
        l2: The L2 penalty. Keras's `l2_regularization_strength` is half of this.
        beta: Added to the root of the sum of squared gradients.
        initial_accumulator_value: Where the sum of squared gradients starts.
        clip_norm: Clip the gradients to this global norm first.
        stochastic_rounding: Round 16-bit parameters at random, so that small updates add up.
        skip_nonfinite: Leave parameters and state as they are if any gradient is NaN or infinite.

    Returns:
        An `Optimizer`.

    Raises:
        ValueError: If an option is out of range.
    """
    require("ftrl", 0, jnp.inf, l1=l1, l2=l2, beta=beta)
    require("ftrl", 0, jnp.inf, initial_accumulator_value=initial_accumulator_value)

    def rule(
        rate: Array, step: Array, grad: Array, param: Array, squares: Array, linear: Array
    ) -> Sequence[Array]:
        # A schedule may start at a rate of zero, which the formula would divide by.
        moves = rate > 0
        rate = jnp.where(moves, rate, 1)
        new_squares = squares + grad * grad
        root = jnp.sqrt(new_squares)
        new_linear = linear + grad - (root - jnp.sqrt(squares)) / rate * param
        curvature = (beta + root) / rate + l2
        weight = (jnp.clip(new_linear, -l1, l1) - new_linear) / curvature
        update = jnp.where(curvature == 0, 0, weight - param)
        pairs = (update, 0), (new_squares, squares), (new_linear, linear)
        return [jnp.where(moves, after, before) for after, before in pairs]

    slots = [functools.partial(jnp.full_like, fill_value=x) for x in (initial_accumulator_value, 0)]
    # The paper defines a step only for the weights that have a gradient.
    return from_rule(
        rule,
        slots,
        learning_rate,
        lazy=True,
        clip_norm=clip_norm,
        stochastic_rounding=stochastic_rounding,
        skip_nonfinite=skip_nonfinite,
    )
