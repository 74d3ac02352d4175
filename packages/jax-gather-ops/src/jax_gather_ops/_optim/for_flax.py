"""What `nnx.Optimizer` and `linen.TrainState` share: either kind of optimiser, run the same way.

The record of an optax optimiser is kept beside its state, so that the state is exactly optax's. One
from `optim` keeps its own.
"""

from __future__ import annotations

from typing import Any

import jax
from jaxtyping import PyTree

from .base import Optimizer, matched
from .plans import Transformation
from .record import Record
from .stepper import Stepper

Tx = Optimizer | Transformation


def with_wide_state(tx: Tx, lazy: bool) -> Any:
    """Something whose `init` gives the state that `step` expects, for flax's own classes to call."""
    if not isinstance(tx, Optimizer):
        return Stepper(tx)
    if lazy:
        raise ValueError(
            "lazy=True is for an optax optimiser, but tx is from jax_gather_ops.optim. "
            "Pass lazy=True where you make tx."
        )
    return tx


def start(tx: Tx, lazy: bool, params: PyTree, state: PyTree) -> Record | None:
    """The first record, or None if none is kept beside the state."""
    return None if isinstance(tx, Optimizer) else Stepper(tx, lazy).start(params, state)


def step(
    tx: Tx,
    lazy: bool,
    params: PyTree,
    grads: PyTree,
    state: PyTree,
    record: Record | None,
    extra: dict[str, Any],
    *,
    keep_updates: bool = False,
) -> tuple[PyTree, PyTree, Record | None, PyTree]:
    """The new parameters, state and record, and with `keep_updates` the updates of an optax `tx`."""
    if isinstance(tx, Optimizer):
        return *tx.step(params, grads, state, **extra), None, None
    every_leaf = [True] * len(jax.tree.leaves(params))
    gradients = matched(every_leaf, params, grads)
    return Stepper(tx, lazy).step(
        params, gradients, state, record, extra, keep_updates=keep_updates
    )


def flush(
    tx: Tx, lazy: bool, params: PyTree, state: PyTree, record: Record | None
) -> tuple[PyTree, PyTree, Record | None]:
    """The parameters, state and record with every row up to date."""
    if isinstance(tx, Optimizer):
        return *tx.flush(params, state), None
    return Stepper(tx, lazy).flush(params, state, record)
