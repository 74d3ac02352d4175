"""Warn when a program will copy a large table in order to update a few of its rows."""

from __future__ import annotations

import math
import warnings
from typing import Any

from jax.interpreters import mlir

from .. import _compat
from .._backends.job import Rule

# Copying less than this takes about as long as the rest of a step.
_LARGE_BYTES = 2**24
# A step that touches more than this share of the rows costs about as much as the copy anyway.
_FEW_ROWS = 1 / 8


def warn_of_copies(ctx: mlir.LoweringRuleContext, *, rule: Rule, **_: Any) -> None:
    """Look at the program around a `jgo_update` that is being lowered."""
    if rule.distinct:
        return  # This is no gradient's update.
    ids, table = ctx.avals_in[0], ctx.avals_out[0]
    shapes = [(x.shape, x.dtype) for x in ctx.avals_out]  # type: ignore[attr-defined]
    shape, dtype = shapes[0]
    size, count = math.prod(shape) * dtype.itemsize, ids.shape[0]  # type: ignore[attr-defined]
    if not isinstance(size * count, int) or size < _LARGE_BYTES or count > _FEW_ROWS * shape[0]:
        return
    donated = _compat.donated_arguments(ctx, table)
    if all(donated) or sum(donated) >= shapes.count(shapes[0]):
        return
    if _compat.is_lowering_a_loop():
        return  # One copy serves all the steps of the loop.
    warnings.warn(
        f"This step copies a whole {dtype}{list(shape)} array of {size / 1e6:,.0f} MB on every "
        "call, which takes far longer than its update. Run the step under jax.jit, and donate the "
        "parameters and the optimiser's state: jax.jit(step, donate_argnums=(0, 1)).",
        stacklevel=1,
    )
