"""`RowProgram`: the part of a traced update that works on the rows of one parameter."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal, Var

from .. import _compat
from .._backends.job import REDUCTIONS
from .._compat import Equation, Value
from .._types import is_inexact, sum_dtype

# A variable of a jaxpr, or a constant in it.
Atom: TypeAlias = Any

# These change only where a value lives, which for some of a table's rows is decided elsewhere.
PLACEMENTS = ("reshard", "sharding_constraint", "pvary")


@dataclasses.dataclass(frozen=True)
class RowProgram:
    """Equations that treat each row of a table apart, and so can run on any of its rows.

    Attributes:
        grad: The table's gradient.
        arrays: The table, and the leaves of the state that follow its rows: its slots.
        constants: Other inputs that follow its rows, such as a mask.
        results: The table's update, and its new slots.
        slots: Where the slots are among the leaves of the state.
        eqns: The equations.
        reductions: Equations that reduce a function of the gradient alone over all rows.
        statistics: Other reductions over all rows, which are recorded but change no update.
    """

    grad: Var
    arrays: Sequence[Var]
    constants: Sequence[Var]
    results: Sequence[Atom]
    slots: Sequence[int]
    eqns: Sequence[Equation]
    reductions: Sequence[Equation]
    statistics: Sequence[Equation]

    def part(self, outputs: Sequence[Atom]) -> Part:
        """What it takes to compute these values."""
        needed = {atom for atom in outputs if not isinstance(atom, Literal)}
        eqns = []
        for eqn in reversed(self.eqns):
            if eqn.outvars[0] in needed:
                eqns.append(eqn)
                needed.update(atom for atom in eqn.invars if not isinstance(atom, Literal))
        eqns.reverse()
        inputs = [self.grad, *self.arrays, *self.constants]
        own = {*inputs, *(eqn.outvars[0] for eqn in eqns)}
        operands = [x for eqn in eqns for x in eqn.invars if not isinstance(x, Literal)]
        shared = [*dict.fromkeys(x for x in operands if x not in own)]
        return Part(inputs, shared, eqns, outputs)


@dataclasses.dataclass(frozen=True)
class Part:
    """A function on rows.

    Attributes:
        inputs: The gradient, the arrays and the constants of its `RowProgram`.
        shared: The values that it takes for all rows alike, such as a learning rate.
        eqns: Its equations.
        outputs: What it returns.
    """

    inputs: Sequence[Var]
    shared: Sequence[Var]
    eqns: Sequence[Equation]
    outputs: Sequence[Atom]

    @property
    def needs_whole_rows(self) -> bool:
        """Whether it cannot run on just some of the columns."""
        reduces = any(eqn.primitive.name in REDUCTIONS for eqn in self.eqns)
        return reduces or any(var.aval.shape for var in self.shared)  # type: ignore[attr-defined]

    def __call__(self, rows: Sequence[Array], shared: Sequence[Array]) -> list[Array]:
        """Evaluate on some rows of the first inputs, in at least float32 whatever was traced."""
        grad = rows[0]
        values = dict(zip(self.inputs, rows, strict=False))
        values.update(zip(self.shared, shared, strict=True))

        def read(atom: Atom) -> Array:
            value = atom.val if isinstance(atom, Literal) else values[atom]
            return jnp.asarray(value, _wide(atom.aval.dtype))

        def in_full(atom: Atom) -> Array:
            # On a part of the columns, a value as wide as the gradient is as wide as that part.
            is_as_wide = atom.aval.shape == self.inputs[0].aval.shape  # type: ignore[attr-defined]
            shape = grad.shape if is_as_wide else (grad.shape[0], *atom.aval.shape[1:])
            return jnp.broadcast_to(read(atom), shape)

        for eqn in self.eqns:
            name = eqn.primitive.name
            if name in REDUCTIONS:
                out = REDUCTIONS[name](in_full(eqn.invars[0]), eqn.params["axes"])
            else:
                out = _elementwise(eqn, [*map(read, eqn.invars)])
            values[eqn.outvars[0]] = out
        return [*map(in_full, self.outputs)]


def _wide(dtype: jnp.dtype) -> jnp.dtype:
    return sum_dtype(dtype) if is_inexact(dtype) else dtype


def _elementwise(eqn: Equation, operands: list[Value]) -> Array:
    """Apply an equation to any number of rows. A broadcast only adds axes of size one."""
    name = eqn.primitive.name
    if name == "broadcast_in_dim":
        kept = eqn.params["broadcast_dimensions"]
        new_axes = [axis for axis in range(eqn.outvars[0].aval.ndim) if axis not in kept]
        return lax.expand_dims(operands[0], new_axes)
    if name in PLACEMENTS or name == "convert_element_type":
        return operands[0]  # Whoever reads it casts it.
    return _compat.bind(eqn, jnp.broadcast_arrays(*operands))[0]
