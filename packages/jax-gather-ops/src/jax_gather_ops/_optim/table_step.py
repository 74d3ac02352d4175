"""`TableStep`: one table's share of an optimiser's step, on the rows that its gradient names."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from .._backends.job import Inputs, Job, Reduction, Rule
from .._backends.rows import Rows
from .._compat import Equation, Value
from .._primitives.after import after
from .._primitives.gather import gather
from .._primitives.merge import merge
from .._primitives.update import reduce_rows, update_rows
from .._row_grad import RowGrad, rows_of
from .._row_lists import one_line
from .._types import reshard, spec_of, spec_of_type, vary_together, widened
from .idle_step import Sum, Term
from .missed_steps import Backlog, CatchUp
from .row_program import Atom, Part, RowProgram


@dataclasses.dataclass
class TableStep:
    """A `RowProgram`, and what to run it on.

    Attributes:
        program: The table's update.
        grad: Its gradient.
        arrays: The table and its slots.
        catch_up, backlog: How its rows get the steps that they missed, or None if they get none.
        read: Gives the value of anything else that the program takes.
    """

    program: RowProgram
    grad: RowGrad
    arrays: Sequence[Array]
    catch_up: CatchUp | None
    backlog: Backlog | None
    read: Callable[[Atom], Value]

    def __post_init__(self) -> None:
        self._rows: Rows = one_line(rows_of(self.grad))

    def reduce(self, eqn: Equation) -> Array:
        """The result of one of the program's reductions, over the whole table."""
        part = self.program.part(eqn.invars)
        shared, reduction = [*map(self.read, part.shared)], self._reduction(eqn)
        of_rows = lambda inputs: part([inputs.grad], inputs.shared)
        rule = Rule(of_rows, len(part.eqns) + 1, whole_rows=part.needs_whole_rows)
        touched, count = reduce_rows(self._rows, shared, rule, reduction)

        # One row with no gradient stands for all the others.
        others = self.grad.num_rows - count
        (row,) = part([jnp.zeros((1, *self._rows.rows.shape[1:]), self._rows.rows.dtype)], shared)
        rest = reduction.over(row, (others > 0)[None])
        if reduction.name == "reduce_sum":
            rest = rest * others.astype(rest.dtype)
        return _typed_as(eqn, reduction.join(jnp.stack(vary_together(touched, rest))))

    def statistic(self, eqn: Equation) -> Array:
        """The result of one of the program's statistics, over the touched rows."""
        ids, rows = self._on_touched_rows(eqn.invars[0])
        return _typed_as(eqn, self._reduction(eqn).over(rows, ids < self.grad.num_rows))

    def updates(self) -> RowGrad:
        """What this step adds to each touched row, apart from the steps that it missed."""
        ids, rows = self._on_touched_rows(self.program.results[0])
        is_used = jnp.expand_dims(ids < self.grad.num_rows, range(1, rows.ndim))
        return RowGrad(ids, jnp.where(is_used, rows, 0), self.grad.num_rows, dtype=self.grad.dtype)

    def apply(
        self, idle: dict[Term, Sum] | None, seed: Array | None
    ) -> tuple[list[Array], Backlog | None]:
        """The new table and slots, and the new backlog.

        Args:
            idle: What this step does to the other rows, if they are to be caught up.
            seed: The seed of stochastic rounding, or None to round to nearest.
        """
        part, catch_up = self.program.part(self.program.results), self.catch_up
        count = len(self.arrays)

        def new_rows(inputs: Inputs) -> list[Array]:
            table, (update, *slots) = _evaluate(part, catch_up, count, inputs)
            return [table + update.astype(table.dtype), *slots]

        rule = Rule(
            new_rows,
            flops=len(part.eqns) + 1 + (catch_up.flops if catch_up else 0),
            rounds=seed is not None,
            whole_rows=part.needs_whole_rows,
        )
        job = Job(
            **self._rows._asdict(),
            seed=seed,
            arrays=tuple(self.arrays),
            constants=tuple(jnp.asarray(self.read(var)) for var in self.program.constants),
            shared=tuple(map(self.read, part.shared)),
        )
        if catch_up is None or self.backlog is None or idle is None:
            return update_rows(job, rule), None
        backlog = catch_up.advance(self.backlog, idle)
        job = job._replace(
            stamps=backlog.stamps, factors=catch_up.factors(self.backlog), now=backlog.now
        )
        *arrays, stamps = update_rows(job, rule)
        return _catch_up_in_turn(catch_up, backlog._replace(stamps=stamps), arrays, seed)

    def _reduction(self, eqn: Equation) -> Reduction:
        return Reduction(eqn.primitive.name, tuple(eqn.params["axes"]), self.grad.num_rows)

    def _on_touched_rows(self, atom: Atom) -> tuple[Array, Array]:
        """The distinct ids, and a value of the program for each. This takes a row for each id."""
        part, table = self.program.part([atom]), self.arrays[0]
        ids, sums = merge(self.grad.ids, self.grad.rows, self.grad.num_rows)
        sums = reshard(sums, [None, *spec_of(table)[1:]], table)
        constants = [jnp.asarray(self.read(var)) for var in self.program.constants]
        rows = [widened(gather(x, ids)) for x in (*self.arrays, *constants)]
        factors = []
        if self.catch_up and self.backlog:
            stamps = gather(self.backlog.stamps, ids)
            factors = [*gather(self.catch_up.factors(self.backlog), stamps).T]
        inputs = Inputs(sums, rows, [*map(self.read, part.shared)], factors)
        _, (values,) = _evaluate(part, self.catch_up, len(self.arrays), inputs)
        listed, values = after(self._rows.ids, values)
        self._rows = self._rows._replace(ids=listed)
        return ids, values


def _evaluate(
    part: Part, catch_up: CatchUp | None, count: int, inputs: Inputs
) -> tuple[Array, list[Array]]:
    """The table's rows once they are up to date, and `part` of them. `count` arrays are written."""
    arrays, constants = inputs.arrays[:count], inputs.arrays[count:]
    if catch_up:
        arrays = catch_up.apply(arrays, inputs.factors)
    return arrays[0], part([inputs.grad, *arrays, *constants], inputs.shared)


def _catch_up_in_turn(
    catch_up: CatchUp, backlog: Backlog, arrays: Sequence[Array], seed: Array | None
) -> tuple[list[Array], Backlog]:
    """Bring up to date the few rows whose turn it is."""
    ids = backlog.ids_in_turn()
    job = Job(
        ids,
        jnp.zeros((len(ids), *arrays[0].shape[1:]), backlog.ring.dtype),
        seed=seed,
        arrays=tuple(arrays),
        stamps=backlog.stamps,
        factors=catch_up.factors(backlog),
        now=backlog.now,
    )
    missed = lambda inputs: catch_up.apply(inputs.arrays, inputs.factors)
    rule = Rule(missed, catch_up.flops, rounds=seed is not None, distinct=True)
    *arrays, stamps = update_rows(job, rule)
    return arrays, backlog._replace(stamps=stamps)


def _typed_as(eqn: Equation, value: Array) -> Array:
    result = eqn.outvars[0].aval
    return reshard(value.astype(result.dtype), spec_of_type(result))
