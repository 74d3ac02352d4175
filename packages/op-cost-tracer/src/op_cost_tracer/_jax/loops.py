"""What is known of a loop's counters, slices and trip count, on each device and each trip."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Collection, Mapping

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from op_cost_tracer._graph.nodes import Block, Value
from op_cost_tracer._graph.tables import MAX_TABLE_SIZE, Dim, Table, combine, dims_of, positions
from op_cost_tracer._jax.scalars import count_trips, scalar_of
from op_cost_tracer._jax.static_values import INTEGERS, SMALL, StaticValues, split_axis
from op_cost_tracer._util.checks import check_count

_FOLLOWED_TRIPS = 4096  # a carry that is no counter is worked out trip by trip, up to this many


def counter_steps(body: Jaxpr, consts: int, carries: int) -> dict[int, int]:
    """The carries to which each trip adds a constant, by position among the body's inputs."""
    steps = {}
    results = {id(var): index for index, var in enumerate(body.outvars[:carries], start=consts)}
    for eqn in body.eqns:
        name = eqn.primitive.name
        if name in ("add", "sub") and (index := results.get(id(eqn.outvars[0]))) is not None:
            old, step = eqn.invars
            if name == "add" and isinstance(old, Literal):
                old, step = step, old
            number = scalar_of(step.val) if isinstance(step, Literal) else None
            if old is body.invars[index] and isinstance(number, int):
                steps[index] = number if name == "add" else -number
    return steps


def define_counter(static: StaticValues, inner: Value, first: Value, step: int, trip: Dim) -> None:
    def recipe() -> Table | None:
        start = static.get(first)
        if start is None or first.type.shape or start.values.size * trip.size > MAX_TABLE_SIZE:
            return None
        return combine(lambda start, number: start + step * number, start, positions(trip))

    static.define(inner, recipe)


def define_slice(
    static: StaticValues, inner: Value, whole: Value, trip: Dim, reverse: bool
) -> None:
    def recipe() -> Table | None:
        if (table := static.get(whole)) is None:
            return None
        if reverse:
            table = Table(table.dims, np.flip(table.values, len(table.dims)))
        table = split_axis(table, 0, trip, trip.size)
        return Table(table.dims, table.values.squeeze(len(table.dims)))

    static.define(inner, recipe)


def define_stack(
    static: StaticValues, whole: Value, inner: Value, trip: Dim, reverse: bool
) -> None:
    """A scan's stacked result. The backward scan reads the forward one's conditions from it."""

    def recipe() -> Table | None:
        if (table := static.get(inner)) is None:
            return None
        dims = tuple(dim for dim in table.dims if dim is not trip)
        values = table.along((*dims, trip))
        return Table(dims, np.flip(values, len(dims)) if reverse else values)

    static.define(whole, recipe)


def follow_carries(static: StaticValues, loop: Block, trip: Dim) -> bool:
    """Work out the small integers that a loop carries, such as the owner of a block in a ring.

    The result says whether any became known.
    """
    body, carried = loop.bodies[0], slice(loop.consts, loop.consts + loop.carries)
    first, results = {}, {}
    for outer, inner, new in zip(
        loop.inputs[carried], body.inputs[carried], body.outputs, strict=False
    ):
        wanted = inner.size <= SMALL and inner.type.dtype.startswith(INTEGERS)
        if wanted and not static.is_defined(inner) and (table := static.get(outer)) is not None:
            first[inner], results[inner] = table, new
    if not first or not 0 < trip.size <= _FOLLOWED_TRIPS:
        return False
    static.forget_unknown()
    history = [first]
    while first and len(history) < trip.size:
        tables = static.given(history[-1], [results[inner] for inner in first])
        state = {
            inner: _on_trip(table, trip, len(history) - 1)
            for inner, table in zip(first, tables, strict=True)
            if table is not None
        }
        history.append(state)
        if len(state) < len(first):  # some depend on data, so start again without them
            first = {inner: first[inner] for inner in state}
            history = [first]
    for inner in first:
        static.define(inner, functools.partial(_by_trip, [state[inner] for state in history], trip))
    return bool(first)


def _on_trip(table: Table, trip: Dim, number: int) -> Table:
    if trip not in table.dims:
        return table
    dims = tuple(dim for dim in table.dims if dim is not trip)
    return Table(dims, np.asarray(table.values.take(number, table.dims.index(trip))))


def _by_trip(tables: list[Table], trip: Dim) -> Table:
    dims = dims_of(tables)
    return Table((trip, *dims), np.stack(np.broadcast_arrays(*(t.along(dims) for t in tables))))


def known_trips(static: StaticValues, eqn: JaxprEqn, inputs: list[Value]) -> Table | None:
    """The trips of a while loop, which may vary with `axis_index` or another loop's counter."""
    tables = [None if value.type.shape else static.get(value) for value in inputs]
    dims = dims_of(filter(None, tables))
    trips = count_trips(eqn.params, [table and table.along(dims) for table in tables])
    if trips is None:
        return None
    varying = tuple(dim for dim, size in zip(dims, trips.shape, strict=False) if size > 1)
    return Table(varying, np.asarray(trips).squeeze())


class StatedTrips:
    """The `while_trips` argument: one count for all loops, or a count for each source line."""

    def __init__(self, stated: int | Mapping[str, int] | None) -> None:
        self._default: int | None = None
        self._by_line: dict[str, int] = {}
        if isinstance(stated, Mapping):
            for line, trips in stated.items():
                if not isinstance(line, str) or not re.fullmatch(r".+:\d+", line):
                    raise ValueError(
                        f"trace: while_trips has the key {line!r}, but each must be the source "
                        "line of a loop, like 'model.py:42'."
                    )
                name = f"while_trips[{line!r}]"
                self._by_line[os.path.basename(line)] = check_count("trace", name, trips, least=0)
        elif stated is not None:
            self._default = check_count("trace", "while_trips", stated, least=0)

    def at(self, line: str) -> int | None:
        return self._by_line.get(line, self._default)

    def check_all_used(self, lines: Collection[str]) -> None:
        """A line that holds no loop is a mistake, such as a number that an edit has shifted."""
        for line in self._by_line:
            if line not in lines:
                found = f"They are at: {', '.join(lines)}." if lines else "It has none."
                raise ValueError(
                    f"trace: while_trips names {line!r}, but none of the program's while loops is "
                    f"there. {found}"
                )
