"""`Stepper`: run any optax-like transformation, with each table updated by its touched rows."""

from __future__ import annotations

import dataclasses
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal
from jaxtyping import PyTree

from .. import _compat
from .._backends.rounding import round_stochastically
from .._compat import Value
from .._hashing import mix
from .._primitives.gather import gather
from .._row_grad import Gradient, is_row_grad
from .._types import is_inexact, sharding_for, spec_of, sum_dtype, widened
from .missed_steps import Backlog
from .plans import Plan, Transformation, flat_update, idle_step_of, make_plans
from .record import Record
from .row_program import Atom
from .table_step import TableStep
from .traced_update import TracedUpdate


@dataclasses.dataclass(frozen=True)
class Stepper:
    """A transformation, and how to run it. Its state and the `Record` beside it are kept apart.

    Attributes:
        transformation: The rule.
        lazy: Whether untouched rows miss their steps for good.
        rounds: Whether narrow parameters are rounded stochastically.
        widens: Whether the rule sees narrow parameters as float32, and so keeps its state in that.
        count_steps: Gives the number of steps taken from the state, if that has it.
        warns_at_init: Whether `start` may warn that the rule is dense.
    """

    transformation: Transformation
    lazy: bool = False
    rounds: bool = True
    widens: bool = True
    count_steps: Callable[[PyTree], Array] | None = None
    warns_at_init: bool = True

    def init(self, params: PyTree) -> PyTree:
        """The transformation's own state."""
        state = self.transformation.init(jax.tree.map(self._as_seen, params))
        # Some optimisers put one array at two leaves, which could then not be donated.
        return jax.tree.map(jnp.copy, state)

    def start(self, params: PyTree, state: PyTree, *, warn: bool = True) -> Record | None:
        """The record for parameters that are up to date, or None if none is needed."""
        leaves = jax.tree.leaves(params)
        plans = [] if self.lazy else self._plans_outside_a_step(params, state)
        if warn and self._is_dense_throughout(plans):
            _warn_of_dense_update("the tables", next(p.obstacle for p in plans if p.obstacle))
        return self._complete(None, leaves, plans)

    def flush(
        self, params: PyTree, state: PyTree, record: Record | None
    ) -> tuple[PyTree, PyTree, Record | None]:
        """Bring every row up to date."""
        state = self._widened(params, state)
        if record is None or not record.v1:
            return params, state, record or self.start(params, state, warn=False)
        plans = self._plans_outside_a_step(params, state)
        if not plans:
            raise ValueError(
                "flush: this rule's update cannot be traced without its extra arguments. Give them "
                "defaults, or take a step with dense gradients, which also brings all rows up to date."
            )
        leaves, slots = jax.tree.leaves(params), jax.tree.leaves(state)
        self._complete(record, leaves, plans)
        backlogs = dict(record.v1)
        for i, plan in enumerate(plans):
            if plan.catch_up:
                table = _catch_up_all(plan, leaves[i], slots, backlogs[str(i)])
                # Each step's seed is hashed, so its complement is as good as a new one.
                seed = self._seed(leaves[i], i, state, record)
                leaves[i] = _stored(table, leaves[i], None if seed is None else ~seed)
                backlogs[str(i)] = backlogs[str(i)].up_to_date()
        return _like(params, leaves), _like(state, slots), record._replace(v1=backlogs)

    def step(
        self,
        params: PyTree,
        grads: Sequence[Gradient],
        state: PyTree,
        record: Record | None,
        extra: dict[str, PyTree],
        *,
        keep_updates: bool = False,
    ) -> tuple[PyTree, PyTree, Record | None, PyTree]:
        """Take one step, with one gradient or None for each leaf of `params`.

        Returns the new parameters, state and record, and with `keep_updates` the updates.
        """
        state = self._widened(params, state)
        leaves, slots = jax.tree.leaves(params), jax.tree.leaves(state)
        update = flat_update(self.transformation, params, state, extra)
        traced, plans = make_plans(update, self._types(leaves), state, self.lazy)
        record = self._complete(record, leaves, plans)
        backlogs = dict(record.v1) if record else {}
        values: dict[Atom, Value] = dict(traced.consts)
        read = lambda atom: atom.val if isinstance(atom, Literal) else values[atom]

        # Sort the leaves into tables, which are updated by rows, and those that the rule gets whole.
        tables: dict[int, TableStep] = {}
        whole_grads: list[Any] = [None] * len(leaves)
        whole_params: list[Any] = [None] * len(leaves)
        for i, (leaf, grad, plan) in enumerate(zip(leaves, grads, plans, strict=True)):
            if is_row_grad(grad) and plan.program and not plan.obstacle:
                arrays = [leaf, *(slots[k] for k in plan.slots)]
                backlog = backlogs.get(str(i))
                tables[i] = TableStep(plan.program, grad, arrays, plan.catch_up, backlog, read)
                continue
            if is_row_grad(grad):
                self._announce_dense_update(params, i, plans)
                grad = grad.to_dense(out_sharding=sharding_for(spec_of(leaf), leaf))
            param = self._as_seen(leaf)
            if plan.catch_up and grad is not None:
                # An earlier step may have given this parameter a `RowGrad`.
                param = _cast(_catch_up_all(plan, leaf, slots, backlogs[str(i)]), param)
                backlogs[str(i)] = backlogs[str(i)].up_to_date()
            whole_grads[i] = jnp.zeros_like(param) if grad is None else _cast(grad, param)
            whole_params[i] = param

        # Run the rule on all but the tables' rows. That also gives the scalars which those need.
        inputs = [*whole_grads, *whole_params, *slots]
        values.update(zip(traced.jaxpr.invars, inputs, strict=True))
        outs: list[Any] = _run(traced, tables, values) if tables else update(*inputs)
        updates, new_slots = outs[: len(leaves)], outs[len(leaves) :]

        # Write the results.
        for i, (grad, plan) in enumerate(zip(grads, plans, strict=True)):
            seed = self._seed(leaves[i], i, state, record)
            if i in tables:
                updates[i] = tables[i].updates() if keep_updates else None
                idle = idle_step_of(traced, plan, read) if plan.catch_up else None
                (leaves[i], *arrays), backlog = tables[i].apply(idle, seed)
                _put(new_slots, plan.slots, arrays)
                if backlog:
                    backlogs[str(i)] = backlog
            elif grad is None:
                _put(new_slots, plan.slots, [slots[k] for k in plan.slots])
            else:
                value = whole_params[i] + _cast(updates[i], whole_params[i])
                leaves[i] = _stored(value, leaves[i], seed)
        return (
            _like(params, leaves),
            _like(state, new_slots),
            record and Record(record.steps + np.uint32(1), backlogs),
            _like(params, updates) if keep_updates else None,
        )

    def _as_seen(self, param: Array) -> Array:
        param = jnp.asarray(param)
        return widened(param) if self.widens else param

    def _widened(self, params: PyTree, state: PyTree) -> PyTree:
        """`state` in the dtypes of `init`. Dense optax keeps it in those of narrow parameters."""
        if not any(map(self._is_rounded, jax.tree.leaves(params))):
            return state
        wanted = jax.tree.leaves(jax.eval_shape(self.init, params))
        slots = [
            _cast(slot, like) if self._is_rounded(slot) else slot
            for slot, like in zip(jax.tree.leaves(state), wanted, strict=True)
        ]
        return _like(state, slots)

    def _types(self, leaves: Sequence[Array]) -> list[Value]:
        return jax.eval_shape(lambda: [self._as_seen(leaf) for leaf in leaves])

    def _plans_outside_a_step(self, params: PyTree, state: PyTree) -> list[Plan]:
        """The plans, with a number for each extra argument that the rule asks for.

        A rule that needs more than numbers, such as a line search, gets none.
        """
        types = self._types(jax.tree.leaves(params))
        extra: dict[str, PyTree] = {}
        while True:
            update = flat_update(self.transformation, params, state, extra)
            try:
                return make_plans(update, types, state, self.lazy)[1]
            except (TypeError, ValueError) as error:
                _, _, names = str(error).partition("required keyword-only argument")
                missing = set(re.findall(r"'(\w+)'", names)) - set(extra)
                if not missing and not extra:
                    raise
                if not missing:
                    return []
                # Not zero or one, which would simplify the rule.
                extra |= dict.fromkeys(missing, np.float32(0.5))

    def _complete(
        self, record: Record | None, leaves: Sequence[Array], plans: Sequence[Plan]
    ) -> Record | None:
        """`record` if it fits the plans. A state that comes without one is up to date."""

        def start() -> dict[str, Backlog]:
            needed = {i: plan.catch_up for i, plan in enumerate(plans) if plan.catch_up}
            return {str(i): how.start(jnp.asarray(leaves[i])) for i, how in needed.items()}

        if record is None:
            backlogs = start()
            needs_seeds = self.count_steps is None and any(map(self._is_rounded, leaves))
            return Record(jnp.zeros((), jnp.uint32), backlogs) if backlogs or needs_seeds else None
        if jax.tree.map(np.shape, record.v1) != jax.tree.map(np.shape, jax.eval_shape(start)):
            raise ValueError(
                "step: state has missed steps of another rule, or of other params. Use the "
                "optimiser and the value of `lazy` that it was made with, or make it anew with init."
            )
        return record

    def _is_rounded(self, param: Array) -> bool:
        dtype = jnp.result_type(param)
        return self.rounds and is_inexact(dtype) and sum_dtype(dtype) != dtype

    def _seed(self, param: Array, leaf: int, state: PyTree, record: Any) -> Array | None:
        """The seed of stochastic rounding for one leaf in this step, or None if it needs none."""
        if not self._is_rounded(param):
            return None
        steps = self.count_steps(state) if self.count_steps else record.steps
        return mix(mix(steps.astype(jnp.uint32) + np.uint32(1)) + np.uint32(leaf))

    def _is_dense_throughout(self, plans: Sequence[Plan]) -> bool:
        """Whether it is plain from the start that any table will get the dense update."""
        with_rows = [plan for plan in plans if plan.program or plan.obstacle]
        return self.warns_at_init and bool(with_rows) and all(p.obstacle for p in with_rows)

    def _announce_dense_update(self, params: PyTree, leaf: int, plans: Sequence[Plan]) -> None:
        name = "params" + jax.tree_util.keystr(jax.tree.leaves_with_path(params)[leaf][0])
        if self.lazy:
            raise ValueError(
                f"This optimiser has no lazy form for {name}: {plans[leaf].obstacle}, so the "
                "touched rows alone would give a wrong update. Leave lazy=True out to get the "
                "dense update, or use optax.partition to keep this rule to the dense parameters."
            )
        if not self._is_dense_throughout(plans):
            _warn_of_dense_update(name, plans[leaf].obstacle)


def _warn_of_dense_update(what: str, obstacle: str | None) -> None:
    warnings.warn(
        f"This optimiser gives {what} the dense update, which is exact but costs every row in each "
        f"step: {obstacle}. For a step that costs only the touched rows, give the tables a rule "
        "such as Adam with optim.partition. If the rule works row by row, lazy=True does so too, "
        "but trains differently.",
        stacklevel=2,
    )


def _run(
    traced: TracedUpdate, tables: dict[int, TableStep], values: dict[Atom, Value]
) -> list[Any]:
    """Evaluate all of the update but the tables' rows, whose results come out as None."""
    instead: dict[int, Callable[[Any], Array] | None] = {}
    for table in tables.values():
        instead |= dict.fromkeys(map(id, table.program.eqns))
        instead |= dict.fromkeys(map(id, table.program.reductions), table.reduce)
        instead |= dict.fromkeys(map(id, table.program.statistics), table.statistic)
    read = lambda atom: atom.val if isinstance(atom, Literal) else values.get(atom)
    for eqn in traced.jaxpr.eqns:
        with _compat.equation_context(eqn):
            if id(eqn) not in instead:
                outs = _compat.bind(eqn, [*map(read, eqn.invars)])
                values.update(zip(eqn.outvars, outs, strict=True))
            elif compute := instead[id(eqn)]:
                values[eqn.outvars[0]] = compute(eqn)
    return [None if out is None else jnp.asarray(out) for out in map(read, traced.jaxpr.outvars)]


def _catch_up_all(plan: Any, table: Array, slots: list[Array], backlog: Backlog) -> Array:
    """The whole table after its missed steps, in at least float32. Its `slots` are replaced."""
    own = plan.slots
    factors = gather(plan.catch_up.factors(backlog), backlog.stamps, fill="any").T
    arrays = [widened(jnp.asarray(x)) for x in (table, *(slots[k] for k in own))]
    table, *new = plan.catch_up.apply(arrays, [*factors])
    _put(slots, own, [_cast(slot, slots[k]) for k, slot in zip(own, new, strict=True)])
    return table


def _put(leaves: list[Array], places: Sequence[int], arrays: Sequence[Array]) -> None:
    for place, array in zip(places, arrays, strict=True):
        leaves[place] = array


def _stored(value: Array, param: Array, seed: Array | None) -> Array:
    """`value` in the dtype of `param`."""
    if seed is None:
        return _cast(value, param)
    return round_stochastically(value, param.dtype, seed, None)


def _cast(x: Array, like: Array) -> Array:
    return jnp.asarray(x, jnp.result_type(like))


def _like(tree: PyTree, leaves: Sequence[Any]) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)
