"""`lookup`, and its adjoint `scatter_rows`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Integer, Shaped

from .._primitives.gather import gather, scatter
from .._primitives.quantized import quantized_gather
from .._types import OutSharding, in_range, is_inexact, mesh_of, sharding_for, spec_of, sum_dtype
from .ids import Ids, Mode, check_size, prepare
from .quantize import QuantizedTable, checked


def lookup(
    table: Shaped[ArrayLike, "rows *row"] | QuantizedTable,
    ids: Integer[ArrayLike, "*ids"],
    *,
    mode: Mode = "nan",
    pad_id: int | None = None,
    dtype: DTypeLike | None = None,
    out_sharding: OutSharding = None,
) -> Shaped[Array, "..."]:
    """Read the rows of `table` at `ids`.

    Args:
        table: An array whose first axis is its rows, or the result of `quantize`. Of a NumPy array,
            a memory map or a `jax.Ref`, only the rows at `ids` are read.
        ids: Integers of any shape.
        mode: What an id outside `[0, rows)` gets, negative ones included: `"nan"` (for integer
            tables, the fill of `jnp.take`), `"zero"`, `"clip"` (the nearest row), `"error"` or
            `"unchecked"` (any value). Only a clipped one gives the table a gradient.
        pad_id: An id that reads as zeros and gets no gradient. It may lie outside the table.
        dtype: Cast the rows to this after the gather. The table is never cast.
        out_sharding: The result's sharding. By default it follows the ids and the table's columns.

    Returns:
        An array of shape `ids.shape + table.shape[1:]`.

    Raises:
        TypeError: If the ids are not integers, or the table does not hold numbers.
        ValueError: If the table is a scalar or has 2**31 rows or more, or `mode` is unknown.
        IndexError: With `mode="error"`, if a concrete id is outside the table. A traced one raises
            JAX's run-time error when the result is awaited. Under `jax.export` it reads as NaN.

    >>> table = jnp.arange(6.0).reshape(3, 2)
    >>> lookup(table, [2, -1, 7], pad_id=-1).tolist()
    [[4.0, 5.0], [0.0, 0.0], [nan, nan]]
    """
    array = as_table("lookup", table)
    shows_nan = holds_nan(array.dtype, dtype)
    ready = prepare("lookup", ids, array.shape[0], mode, pad_id, shows_nan=shows_nan)
    array, ready = within_reach("lookup", array, ready)
    # If the gather widens the rows itself, their gradient is not rounded before it is summed.
    wide = dtype is not None and is_inexact(dtype) and np.dtype(dtype).itemsize >= 4
    read = sum_dtype(array.dtype) if wide else array.dtype
    rows = placed(
        lambda to: read_rows(array, ready.ids, fill=ready.fill, dtype=read, out_sharding=to),
        out_sharding,
        stored(array),
        ready.ids,
    )
    return rows if dtype is None else rows.astype(dtype)


def scatter_rows(
    rows: Shaped[ArrayLike, "..."],
    ids: Integer[ArrayLike, "*ids"],
    num_rows: int,
    *,
    mode: Mode = "nan",
    pad_id: int | None = None,
    dtype: DTypeLike | None = None,
    out_sharding: OutSharding = None,
) -> Shaped[Array, "num_rows *row"]:
    """Add each of `rows` at its id in a table of zeros. This is the adjoint of `lookup`.

    Args:
        rows: One row for each id, of shape `ids.shape + row_shape`.
        ids: Integers of any shape. The rows of equal ids are summed, in at least float32.
        num_rows: The number of rows of the result, as a Python int.
        mode: The row of an id outside the table is dropped, unless this is `"clip"` or `"error"`.
        pad_id: An id whose rows are dropped.
        dtype: The result's dtype; by default that of `rows`.
        out_sharding: The result's sharding. By default its rows are replicated.

    Returns:
        An array of shape `(num_rows, *row_shape)`.

    Raises:
        TypeError: If the ids are not integers, `num_rows` is not an int, or `dtype` is bool.
        ValueError: If there is not one row for each id.
        IndexError: With `mode="error"`, if a concrete id is outside the table.

    >>> scatter_rows(jnp.array([1.0, 2.0, 4.0]), [2, 0, 2], 4).tolist()
    [2.0, 0.0, 5.0, 0.0]
    """
    values = jnp.asarray(rows)
    num_rows = row_count("scatter_rows", num_rows)
    ready = prepare("scatter_rows", ids, num_rows, mode, pad_id, shows_nan=False).ids
    if values.shape[: ready.ndim] != ready.shape:
        raise ValueError(
            f"scatter_rows: rows has shape {values.shape}, which does not start with the shape of "
            f"ids, {ready.shape}. Pass one row for each id."
        )
    dtype = jax.dtypes.canonicalize_dtype(values.dtype if dtype is None else dtype)
    if dtype == np.bool_:
        raise TypeError("scatter_rows: bools cannot be added. To count them, pass dtype=jnp.int32.")
    total = sum_dtype(values.dtype) if is_inexact(values.dtype) and not is_inexact(dtype) else dtype
    return placed(
        lambda sharding: scatter(values, ready, num_rows, dtype=total, out_sharding=sharding),
        out_sharding,
        values,
        ready,
    ).astype(dtype)


def row_count(where: str, num_rows: int, name: str = "num_rows") -> int:
    """`num_rows` as an int, checked. `where` is the caller's name, for the error."""
    if isinstance(num_rows, bool) or not isinstance(num_rows, int | np.integer):
        raise TypeError(
            f"{where}: {name} must be a Python int, but is {num_rows!r}. "
            "Under jit, make it a static argument."
        )
    if num_rows < 0:
        raise ValueError(f"{where}: {name} must not be negative, but is {num_rows}.")
    check_size(where, num_rows)
    return int(num_rows)


def holds_nan(of_table: DTypeLike, requested: DTypeLike | None) -> bool:
    """Whether a NaN can be read from such a table, and survives the cast to `requested`."""
    return is_inexact(of_table) and (requested is None or is_inexact(requested))


def read_rows(
    table: Array | QuantizedTable,
    ids: Array,
    *,
    dtype: DTypeLike,
    out_sharding: NamedSharding | None = None,
    **options: Any,
) -> Array:
    """`gather` for either kind of table."""
    if not isinstance(table, QuantizedTable):
        return gather(table, ids, dtype=dtype, out_sharding=out_sharding, **options)
    rows = quantized_gather(table.data, ids, bits=table.bits, width=table.width, **options)
    if out_sharding is not None:
        rows = jax.sharding.reshard(rows, out_sharding)
    return rows.astype(dtype)


def stored(table: Array | QuantizedTable) -> Array:
    """The array that holds the table."""
    return table.data if isinstance(table, QuantizedTable) else table


def as_table(where: str, table: Any) -> Any:
    """`table`, checked but not yet copied. `where` is the caller's name, for the error."""
    if isinstance(table, QuantizedTable):
        return checked(where, table)
    if isinstance(table, (np.ndarray, jax.Ref)) and table.ndim:
        return table
    return _as_array(where, table)


def within_reach(where: str, table: Any, ready: Ids) -> tuple[Array | QuantizedTable, Ids]:
    """A table that the primitives can read, and its ids.

    Turning a NumPy array or a `jax.Ref` into a JAX array copies all of it. So the wanted rows are
    taken out first, and serve as a small table with one row for each id.
    """
    if isinstance(table, Array | QuantizedTable):
        return table, ready
    ids, num_rows = ready.ids, table.shape[0]
    on_host = isinstance(table, np.ndarray)
    if (on_host and isinstance(ids, jax.core.Tracer)) or not 0 < ids.size < num_rows:
        return _as_array(where, table[...]), ready
    xp: Any = np if on_host else jnp
    ids = xp.asarray(ids)
    rows = table[xp.clip(ids, 0, num_rows - 1).ravel()]
    places = xp.arange(ids.size, dtype=np.int32).reshape(ids.shape)
    # A bad id stays outside the small table, on the same side.
    outside = xp.where(ids < 0, np.int32(-1), np.int32(ids.size))
    places = xp.where(in_range(ids, num_rows), places, outside)
    return _as_array(where, rows), ready._replace(ids=jnp.asarray(places))


def _as_array(where: str, table: Any) -> Array:
    if isinstance(table, np.ndarray) and table.dtype.kind in "iu":
        narrow = jax.dtypes.canonicalize_dtype(table.dtype)
        if narrow != table.dtype and np.any(table.astype(narrow) != table):
            raise ValueError(
                f"{where}: table has {table.dtype} values that do not fit JAX's {narrow}. "
                "Enable jax_enable_x64."
            )
    table = jnp.asarray(table)
    if jax.dtypes.issubdtype(table.dtype, jax.dtypes.extended):
        raise TypeError(
            f"{where}: table must hold numbers, but has dtype {table.dtype}. "
            "For random keys, pass jax.random.key_data(table)."
        )
    if table.ndim == 0:
        raise ValueError(f"{where}: table must have an axis of rows, but is a scalar.")
    if jax.typeof(table).sharding.spec.reduced:
        # JAX expects an unreduced gradient for such a table. This reshard's transpose gives one.
        table = jax.sharding.reshard(table, sharding_for(spec_of(table), table))
    return table


def placed(
    compute: Callable[[NamedSharding | None], Array], out_sharding: OutSharding, *operands: Array
) -> Array:
    """Run `compute` with the user's sharding: as its type on an explicit mesh, else as a hint."""
    if out_sharding is None:
        return compute(None)
    if isinstance(out_sharding, PartitionSpec):
        mesh = mesh_of(map(jax.typeof, operands))
        if mesh.empty:
            raise ValueError(
                f"out_sharding is {out_sharding}, but there is no mesh. "
                "Call jax.set_mesh(mesh) first, or pass a NamedSharding."
            )
        out_sharding = NamedSharding(mesh, out_sharding)
    if not isinstance(out_sharding, NamedSharding):
        raise TypeError(
            f"out_sharding must be a PartitionSpec or a NamedSharding, but is {out_sharding!r}."
        )
    if out_sharding.mesh.explicit_axes:
        return compute(NamedSharding(out_sharding.mesh.abstract_mesh, out_sharding.spec))
    return lax.with_sharding_constraint(compute(None), out_sharding)
