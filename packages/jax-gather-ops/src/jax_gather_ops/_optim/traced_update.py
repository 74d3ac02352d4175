"""An optimiser's update, traced on whole parameters, and what it does to the rows of each.

Tracing uses the parameters' true shapes, so whatever the update reads from those, such as a mask or
a label, is right. For each parameter, every value that has one entry for each of its rows is then
found. If those values are only ever computed row by row, they form a `RowProgram`.

A reduction over all rows, such as a global norm, is allowed if its operand is computed from the
gradient alone: every untouched row has a gradient of zero, so they all contribute the same value.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Literal, Var

from .. import _compat
from .._autodiff.interpreter import CALLS, evaluate
from .._backends.job import REDUCTIONS
from .._compat import Equation, Value
from .row_program import PLACEMENTS, Atom, RowProgram


class NotByRows(Exception):
    """The touched rows alone would not give a parameter's update. The message says why."""


class TracedUpdate:
    """The jaxpr of `update(*grads, *params, *state)`, which returns `[*updates, *state]`.

    Args:
        update: That function of arrays.
        params: The parameters, or their types.
        state: The leaves of the state, or their types.
    """

    def __init__(
        self, update: Callable[..., list[Array]], params: Sequence[Value], state: Sequence[Value]
    ) -> None:
        args = [*params, *params, *state]
        traced = jax.make_jaxpr(update)(*args)
        jaxpr, consts = _compat.open_jaxpr(jax.make_jaxpr(functools.partial(_inline, traced))(args))
        self.jaxpr, _ = _compat.remove_dead_code(
            jaxpr, [True] * len(jaxpr.outvars), keep_inputs=True
        )
        self.consts = dict(zip(self.jaxpr.constvars, consts, strict=True))
        count, ins, outs = len(params), self.jaxpr.invars, self.jaxpr.outvars
        self._grads, self._params, self._state = (
            ins[:count],
            ins[count : 2 * count],
            ins[2 * count :],
        )
        self._updates, self._new_state = outs[:count], outs[count:]

        # For each variable, the equations that read or make it, and the variables whose rows
        # correspond to its own.
        self._uses: dict[Var, list[int]] = collections.defaultdict(list)
        self._makers: dict[Var, Equation] = {}
        self._neighbours: dict[Var, list[Var]] = collections.defaultdict(list)
        links = [
            *zip(self._params, self._grads, strict=True),
            *zip(self._updates, self._grads, strict=True),
            *zip(self._new_state, self._state, strict=True),
        ]
        for position, eqn in enumerate(self.jaxpr.eqns):
            self._makers.update(dict.fromkeys(eqn.outvars, eqn))
            for var in _variables([*eqn.invars, *eqn.outvars]):
                self._uses[var].append(position)
            links += [(eqn.outvars[0], var) for var in _row_operands(eqn) or ()]
        for a, b in links:
            if not isinstance(a, Literal) and a.aval.shape[:1] == b.aval.shape[:1]:
                self._neighbours[a].append(b)
                self._neighbours[b].append(a)

    def by_rows(self, leaf: int) -> RowProgram:
        """The update of one parameter as a program on its rows, or raise `NotByRows`."""
        grad = self._grads[leaf]
        rows = self._connected(grad)
        if len(rows.intersection(self._grads)) > 1:
            raise NotByRows("it combines a table's rows with another parameter")
        positions = sorted({position for var in rows for position in self._uses[var]})

        # Values whose untouched rows are all the same, and values that the gradient goes into.
        uniform, of_gradient = {grad}, {grad}
        eqns, reductions, statistics = [], [], []
        for eqn in (self.jaxpr.eqns[position] for position in positions):
            name, out = eqn.primitive.name, eqn.outvars[:1]
            rows_in = [var for var in _variables(eqn.invars) if var in rows]
            makes_rows = not rows.isdisjoint(eqn.outvars)
            if makes_rows and _row_operands(eqn) == rows_in:
                eqns.append(eqn)
                uniform.update(out if uniform.issuperset(rows_in) else ())
                of_gradient.update(out if of_gradient.intersection(rows_in) else ())
            elif makes_rows or name not in REDUCTIONS:
                raise NotByRows(f"it applies `{name}` to a whole table")
            elif rows_in[0] in uniform:
                reductions.append(eqn)
            elif rows_in[0] in of_gradient and out[0] not in self._reaching_an_update:
                statistics.append(eqn)
            else:
                raise NotByRows(
                    f"it applies `{name}` to a whole table of values that depend on the parameters "
                    "or on its state"
                )
        slots = [k for k, var in enumerate(self._state) if var in rows]
        return RowProgram(
            grad=grad,
            arrays=[self._params[leaf], *(self._state[k] for k in slots)],
            constants=[var for var in self.consts if var in rows],
            results=[self._updates[leaf], *(self._new_state[k] for k in slots)],
            slots=slots,
            eqns=eqns,
            reductions=reductions,
            statistics=statistics,
        )

    def constant(self, atom: Atom) -> float | None:
        """The value of a scalar, if it is a number that the optimiser was built with."""
        while not isinstance(atom, Literal):
            maker = self._makers.get(atom)
            if maker is None or maker.primitive.name not in ("convert_element_type", "pvary"):
                return None
            atom = maker.invars[0]
        return None if np.ndim(atom.val) or np.iscomplexobj(atom.val) else float(atom.val)

    def _connected(self, start: Var) -> set[Var]:
        found, pending = {start}, [start]
        while pending:
            new = set(self._neighbours[pending.pop()]) - found
            found |= new
            pending += new
        return found

    @functools.cached_property
    def _reaching_an_update(self) -> set[Var]:
        """The values that can affect an update: in this step or, through the state, in a later one."""
        sources = dict(zip(self._state, self._new_state, strict=True))
        found, pending = set(), _variables(self._updates)
        while pending:
            var = pending.pop()
            if var in found:
                continue
            found.add(var)
            if var in sources:
                pending += _variables([sources[var]])
            elif var in self._makers:
                pending += _variables(self._makers[var].invars)
        return found


def _variables(atoms: Sequence[Atom]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _inline(closed: ClosedJaxpr, args: Sequence[Value]) -> list[Value]:
    """Evaluate a jaxpr with its calls inlined, and each `cond` as a select among its branches."""

    def rule(eqn: Equation, args: list[Value], _: list[None]) -> tuple[list[Value], list[None]]:
        name = eqn.primitive.name
        if name in (*CALLS, "custom_jvp_call", "custom_vjp_call", "remat2"):
            outs = _inline(_compat.called_jaxpr(eqn), args)
        elif name == "cond" and not eqn.effects and not _compat.is_platform_dependent(eqn):
            branches = [_inline(branch, args[1:]) for branch in eqn.params["branches"]]
            outs = [lax.select_n(args[0], *cases) for cases in zip(*branches, strict=True)]
        else:
            outs = _compat.bind(eqn, args)
        return outs, [None] * len(outs)

    return evaluate(closed, args, [None] * len(args), rule, lambda literal: None)[0]


def _row_operands(eqn: Equation) -> list[Var] | None:
    """The operands whose row i gives row i of the result, or None if `eqn` mixes rows."""
    name = eqn.primitive.name
    if len(eqn.outvars) != 1 or not getattr(eqn.outvars[0].aval, "ndim", 0):
        return None
    rows = eqn.outvars[0].aval.shape[:1]
    along = [var for var in _variables(eqn.invars) if var.aval.shape[:1] == rows]
    if name in _compat.ELEMENTWISE or name in PLACEMENTS:
        return along
    if name == "broadcast_in_dim":
        return along if eqn.params["broadcast_dimensions"][:1] == (0,) else []
    if name in REDUCTIONS and 0 not in eqn.params["axes"]:
        return along
    return None
