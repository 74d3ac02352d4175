"""Integer arrays that are known while tracing, such as `axis_index`, loop counters and block masks.

They decide which branch each device takes on each trip, how often a loop in a kernel runs, and
which blocks a kernel fetches. Few programs ask, so the walk only records how each integer value
was made, and nothing is computed until someone does.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from op_cost_tracer._graph.nodes import Value
from op_cost_tracer._graph.op import TensorInfo
from op_cost_tracer._graph.tables import MAX_TABLE_SIZE, Dim, Table, combine, dims_of, positions
from op_cost_tracer._jax._compat import Aval, ref_window
from op_cost_tracer._jax.rules.collectives import axes_of
from op_cost_tracer._jax.scalars import ELEMENTWISE, Scalar, evaluate

INTEGERS = ("bool", "int", "uint")
SMALL = 64  # a float array is followed up to this size, if it is computed from integers


def is_followed(value: Value) -> bool:
    return value.size <= SMALL or value.type.dtype.startswith(INTEGERS)


class StaticValues:
    """A `Table` for each value of the graph that can be known.

    A table's own axes may have size 1 where the array is the same all along them.
    """

    def __init__(self, scalars: Mapping[Value, Scalar]) -> None:
        self._scalars = scalars
        self._recipes: dict[Value, Callable[[], Table | None]] = {}
        self._made: dict[Value, tuple[JaxprEqn, list[Value]]] = {}  # with the operands
        self.arguments: dict[Value, np.ndarray | Array] = {}  # the concrete ones of integers
        self._tables: dict[Value, Table | None] = {}
        self._use_arguments = False
        self.mesh_dims: dict[Hashable, Dim] = {}  # of the manual axes
        self.grid: Sequence[Dim | None] = ()  # of the Pallas kernel being walked

    def define(self, value: Value, recipe: Callable[[], Table | None]) -> None:
        if is_followed(value) and value not in self._made:
            self._recipes.setdefault(value, recipe)

    def define_constant(self, value: Value, array: object) -> None:
        if value.type.dtype.startswith(INTEGERS):
            self.define(value, lambda: _constant(array))

    def define_result(self, eqn: JaxprEqn, inputs: list[Value], result: Value) -> None:
        name = eqn.primitive.name
        if result in inputs:
            return
        if name in ELEMENTWISE or name in _STRUCTURAL:
            if result.type.dtype.startswith(INTEGERS) or any(map(self.is_defined, inputs)):
                self._made.setdefault(result, (eqn, inputs))
        elif name == "axis_index":
            dims = [self.mesh_dims.get(axis) for axis in axes_of(eqn.params)]
            self.define(result, lambda: _flat_position(dims))
        elif name in _COLLECTIVES:
            dims = [self.mesh_dims.get(axis) for axis in axes_of(eqn.params)]
            self.define(result, lambda: _exchange(eqn, dims, self.get(inputs[0])))
        elif name in ("program_id", "num_programs"):
            axis = eqn.params["axis"]
            if axis < len(self.grid) and (dim := self.grid[axis]) is not None:
                table = positions(dim) if name == "program_id" else Table((), np.array(dim.size))
                self.define(result, lambda: table)

    def is_defined(self, value: Value) -> bool:
        """Whether it is recorded how a value was made. It may still turn out to depend on data."""
        return value in self._made or value in self._recipes

    def mesh_dim(self, axis: Hashable, size: int) -> Dim:
        if axis not in self.mesh_dims or self.mesh_dims[axis].size != size:
            self.mesh_dims[axis] = Dim(size, axis)
        return self.mesh_dims[axis]

    def get(self, value: Value) -> Table | None:
        if value not in self._tables:
            table = None
            if (number := self._scalars.get(value)) is not None:
                table = Table((), np.array(number))
            elif self.is_defined(value):
                # A very long chain, or an index that cannot be read, only leaves it unknown.
                with contextlib.suppress(RecursionError, IndexError), np.errstate(all="ignore"):
                    recipe = self._recipes.get(value)
                    table = recipe() if recipe else self._evaluate(*self._made[value])
            elif self._use_arguments and value in self.arguments:
                table = _constant(self.arguments[value])
            self._tables[value] = table
        return self._tables[value]

    def at_most(self, condition: Value) -> Table | None:
        """Where a condition such as `(axis_index == 0) & data` can be true at all."""
        if (table := self.get(condition)) is not None or condition not in self._made:
            return table
        eqn, operands = self._made[condition]
        if eqn.primitive.name not in ("and", "convert_element_type"):
            return None
        parts = [self.at_most(value) for value in operands if value.type == TensorInfo((), "bool")]
        known = [part for part in parts if part is not None]
        return combine(np.logical_and, known[0], known[-1]) if known else None

    def forget_unknown(self) -> None:
        """Try again what could not be worked out, now that more is defined."""
        self._tables = {value: table for value, table in self._tables.items() if table is not None}

    def given(self, assumed: Mapping[Value, Table], values: Sequence[Value]) -> list[Table | None]:
        """What `values` would be if some unknown others were as `assumed`."""
        tables = self._tables
        self._tables = {**tables, **assumed}
        try:
            return [self.get(value) for value in values]
        finally:
            self._tables = tables

    @contextlib.contextmanager
    def with_arguments(self) -> Iterator[None]:
        """Also read the integer arrays that were passed to the traced function.

        A report holds for any arguments of the same shapes, so this is only for a kernel's
        block mask, which is a setting that happens to be stored as an array.
        """
        tables, self._tables, self._use_arguments = self._tables, {}, True
        try:
            yield
        finally:
            self._tables, self._use_arguments = tables, False

    def _evaluate(self, eqn: JaxprEqn, inputs: list[Value]) -> Table | None:
        tables = [table for value in inputs if (table := self.get(value)) is not None]
        if len(tables) < len(inputs):
            return None
        name, result = eqn.primitive.name, cast(Aval, eqn.outvars[0].aval)
        dims = dims_of(tables)
        arrays = [table.along(dims) for table in tables]
        size = math.prod(dim.size for dim in dims)
        if name in ELEMENTWISE:
            rank = len(dims) + len(result.shape)
            arrays = [array.reshape(array.shape + (1,) * (rank - array.ndim)) for array in arrays]
            if math.prod(np.broadcast_shapes(*(a.shape for a in arrays))) > MAX_TABLE_SIZE:
                return None
            values = evaluate(eqn, arrays)
            return None if values is None else Table(dims, values)
        if name == "broadcast_in_dim":
            kept = dict(
                zip(eqn.params["broadcast_dimensions"], arrays[0].shape[len(dims) :], strict=True)
            )
            own = [kept.get(axis, 1) for axis in range(len(result.shape))]
            return Table(dims, arrays[0].reshape((*arrays[0].shape[: len(dims)], *own)))
        if size * math.prod(result.shape) > MAX_TABLE_SIZE:
            return None
        shapes = [cast(Aval, var.aval).shape for var in eqn.invars]
        lead = tuple(dim.size for dim in dims)
        whole = [np.broadcast_to(a, lead + tuple(s)) for a, s in zip(arrays, shapes, strict=True)]
        return Table(dims, np.asarray(_STRUCTURAL[name](eqn, lead, *whole)))


def _constant(array: object) -> Table | None:
    if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True):
        return None
    return Table((), np.asarray(array)) if getattr(array, "size", 1) <= MAX_TABLE_SIZE else None


def _flat_position(dims: Sequence[Dim | None]) -> Table | None:
    known = tuple(dim for dim in dims if dim is not None)
    shape = [dim.size for dim in known]
    return (
        Table(known, np.arange(math.prod(shape)).reshape(shape)) if known == tuple(dims) else None
    )


_COLLECTIVES: dict[str, Any] = {
    "ppermute": None,
    "psum": np.sum,
    "psum_invariant": np.sum,
    "pmax": np.max,
    "pmin": np.min,
}


def _exchange(eqn: JaxprEqn, axes: Sequence[Dim | None], table: Table | None) -> Table | None:
    """The result of a collective over some mesh axes."""
    group = tuple(dim for dim in axes if dim is not None)
    if table is None or len(group) < len(axes) or eqn.params.get("axis_index_groups"):
        return None
    rest = tuple(dim for dim in table.dims if dim not in group)
    values, sizes = table.along((*group, *rest)), tuple(dim.size for dim in group)
    each = values.shape[len(group) :]
    values = np.broadcast_to(values, sizes + each).reshape(math.prod(sizes), *each)
    if reduce := _COLLECTIVES[eqn.primitive.name]:
        return Table(rest, np.asarray(reduce(values, axis=0)))
    received = np.zeros_like(values)
    for source, target in eqn.params["perm"]:
        received[target] = values[source]
    return Table((*group, *rest), received.reshape(sizes + each))


def split_axis(table: Table, axis: int, dim: Dim, length: int) -> Table:
    """Deal an own axis of `length` out along `dim`, as `shard_map` and `scan` do."""
    at = len(table.dims) + axis
    values, shape = table.values, table.values.shape
    if shape[at] == 1:
        return table
    values = values.reshape(*shape[:at], dim.size, length // dim.size, *shape[at + 1 :])
    return Table((dim, *table.dims), np.moveaxis(values, at, 0))


def join_axis(table: Table, axis: int, dim: Dim, length: int) -> Table:
    """The reverse of `split_axis`: lay the parts along `dim`, each of `length`, end to end."""
    if dim not in table.dims and table.values.shape[len(table.dims) + axis] == 1:
        return table
    dims = tuple(other for other in table.dims if other is not dim)
    at = len(dims) + axis
    values = np.moveaxis(table.along((dim, *dims)), 0, at)
    before, after = values.shape[:at], values.shape[at + 2 :]
    values = np.broadcast_to(values, (*before, dim.size, length, *after))
    return Table(dims, values.reshape(*before, dim.size * length, *after))


# These take the equation, the sizes of the table's dims, and the operands with those axes in front.
Lead = tuple[int, ...]


def _reshape(eqn: JaxprEqn, lead: Lead, array: np.ndarray) -> np.ndarray:
    return array.reshape(lead + cast(Aval, eqn.outvars[0].aval).shape)


def _iota(eqn: JaxprEqn, lead: Lead) -> np.ndarray:
    return np.indices(eqn.params["shape"], sparse=True)[eqn.params["dimension"]]


def _gather(eqn: JaxprEqn, lead: Lead, array: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Rows of a table, as `jnp.take` picks them. Raises IndexError for any other gather."""
    numbers, count = eqn.params["dimension_numbers"], ids.shape[-1]
    row, batch = array.shape[len(lead) + count :], ids.ndim - 1 - len(lead)
    if (
        not numbers.start_index_map == numbers.collapsed_slice_dims == tuple(range(count))
        or numbers.offset_dims != tuple(range(batch, batch + len(row)))
        or tuple(eqn.params["slice_sizes"][count:]) != row
        or (ids < 0).any()
    ):
        raise IndexError
    grid = np.indices(ids.shape[:-1], sparse=True)[: len(lead)]
    return array[(*grid, *np.moveaxis(ids, -1, 0))]


def _cumsum(eqn: JaxprEqn, lead: Lead, array: np.ndarray) -> np.ndarray:
    axis = len(lead) + eqn.params["axis"]
    order = (axis,) if eqn.params["reverse"] else ()
    return np.flip(np.flip(array, order).cumsum(axis), order)


def _transpose(eqn: JaxprEqn, lead: Lead, array: np.ndarray) -> np.ndarray:
    return array.transpose(*range(len(lead)), *(len(lead) + a for a in eqn.params["permutation"]))


def _slice(eqn: JaxprEqn, lead: Lead, array: np.ndarray) -> np.ndarray:
    starts, stops = eqn.params["start_indices"], eqn.params["limit_indices"]
    index: Any = (..., *map(slice, starts, stops, eqn.params["strides"] or [1] * len(starts)))
    return array[index]


def _window(
    array: np.ndarray, lead: Lead, starts: Sequence[Any], sizes: Sequence[int]
) -> np.ndarray:
    """The block of `sizes` at `starts`, which differ along the leading axes."""
    grid = np.indices((*lead, *sizes), sparse=True)
    own = zip(starts, sizes, array.shape[len(lead) :], grid[len(lead) :], strict=True)
    index = [
        np.reshape(np.clip(np.int64(start), 0, length - size), np.shape(start) + (1,) * len(sizes))
        + offsets
        for start, size, length, offsets in own
    ]
    return array[(*grid[: len(lead)], *index)]


def _read_ref(eqn: JaxprEqn, lead: Lead, array: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    starts, sizes = ref_window(eqn.params, indices, array.shape[len(lead) :])
    return _reshape(eqn, lead, _window(array, lead, starts, sizes))


def _reduction(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    def reduce(eqn: JaxprEqn, lead: Lead, array: np.ndarray) -> np.ndarray:
        axes = eqn.params.get("axes", range(array.ndim - len(lead)))
        return function(array, axis=tuple(len(lead) + axis for axis in axes))

    return reduce


_STRUCTURAL: dict[str, Any] = {
    "broadcast_in_dim": None,  # it is kept unexpanded
    "reshape": _reshape,
    "squeeze": _reshape,
    "iota": _iota,
    "slice": _slice,
    "dynamic_slice": lambda eqn, lead, x, *at: _window(x, lead, at, eqn.params["slice_sizes"]),
    "get": _read_ref,
    "rev": lambda eqn, lead, x: np.flip(x, tuple(len(lead) + a for a in eqn.params["dimensions"])),
    "concatenate": lambda eqn, lead, *xs: np.concatenate(xs, len(lead) + eqn.params["dimension"]),
    **dict.fromkeys(("reduce_or", "unvmap_any"), _reduction(np.any)),
    **dict.fromkeys(("reduce_and", "unvmap_all"), _reduction(np.all)),
    "reduce_sum": _reduction(np.sum),
    "reduce_max": _reduction(np.max),
    "reduce_min": _reduction(np.min),
    "stack": lambda eqn, lead, *xs: np.stack(xs, len(lead) + eqn.params["axis"]),
    "integer_pow": lambda eqn, lead, x: x ** eqn.params["y"],
    "gather": _gather,
    "cumsum": _cumsum,
    "transpose": _transpose,
}
