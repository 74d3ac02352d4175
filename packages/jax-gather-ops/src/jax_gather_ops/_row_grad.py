"""`RowGrad`: the gradient of a table, as the rows that it touches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Inexact, Int32, Integer

from ._backends.rows import Rows
from ._ops.ids import integers, to_int32
from ._ops.lookup import placed, row_count
from ._primitives.gather import scatter
from ._primitives.merge import merge
from ._row_lists import plain, plain_ids
from ._types import OutSharding, in_range, is_inexact, sum_dtype, trailing

# A leaf of a gradient tree: a `RowGrad`, an array or None.
Gradient: TypeAlias = Any


def _not_a_key(*args: Any) -> NoReturn:
    raise TypeError("These are the ids of a RowGrad, not random keys.")


# The ids are stored with the dtype of a random key, so that `jax.tree.map(lambda g: g * 2, grads)`
# raises and does not double them. Keys are the only leaves that JAX carries through every
# transform but refuses to compute on. JAX's error quotes the tag, which is why it reads as advice.
_OPAQUE = jax.extend.random.define_prng_impl(
    key_shape=(1,),
    seed=_not_a_key,
    split=_not_a_key,
    random_bits=_not_a_key,
    fold_in=_not_a_key,
    name="jgo_row_ids",
    tag="RowGrad ids: use jax_gather_ops.grads",
)


@jax.tree_util.register_pytree_with_keys_class
class RowGrad:
    """The gradient of a table, as a list of rows: a table of zeros with each row added at its id.

    It passes through jit, vmap and scan, but arithmetic on its leaves raises: use
    `jax_gather_ops.grads`. The gradient of a bag holds just one row for each bag, until `rows` is
    read.

    Args:
        ids: Integers of shape `(n,)`, after any batch axes that `vmap` adds. They may repeat, and
            one outside the table counts for nothing.
        rows: One row of floats for each id. They are kept in at least float32.
        num_rows: The number of rows of the table.
        dtype: The table's dtype; by default that of `rows`.

    Raises:
        TypeError: If the ids are not integers, or the rows are not floats.
        ValueError: If there is not one row for each id.

    >>> grad = RowGrad([2, 0, 2], jnp.array([1.0, 2.0, 4.0]), 4)
    >>> grad.to_dense().tolist()
    [2.0, 0.0, 5.0, 0.0]
    >>> grad.coalesce().ids.tolist()
    [0, 2, 4]
    """

    __slots__ = ("_dtype", "_num_rows", "_stored")

    def __init__(
        self,
        ids: Integer[ArrayLike, "*batch n"],
        rows: Inexact[ArrayLike, "..."],
        num_rows: int,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._num_rows = row_count("RowGrad", num_rows)
        narrow = jnp.asarray(to_int32(integers("RowGrad", "ids", ids), self._num_rows))
        rows = jnp.asarray(rows)
        if not is_inexact(rows.dtype):
            raise TypeError(f"RowGrad: rows must be floats, but have dtype {rows.dtype}.")
        if narrow.ndim == 0 or rows.shape[: narrow.ndim] != narrow.shape:
            raise ValueError(
                f"RowGrad: ids has shape {narrow.shape} and rows has {rows.shape}. "
                "Pass ids of shape (n,), and one row for each."
            )
        self._dtype = np.dtype(
            rows.dtype if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
        )
        if not is_inexact(self._dtype):
            raise TypeError(f"RowGrad: dtype must be a float type, but is {self._dtype}.")
        self._stored = _stored(Rows(narrow, rows), self._dtype)

    @property
    def ids(self) -> Int32[Array, "*batch n"]:
        """The id of each row, as int32."""
        return plain_ids(rows_of(self))

    @property
    def rows(self) -> Inexact[Array, "..."]:
        """The rows, in at least float32."""
        if self._stored.sources is None:
            return self._stored.rows
        ids, rows, *_ = plain(rows_of(self))
        return jnp.where(trailing(in_range(ids, self.num_rows), rows.ndim), rows, 0)

    @property
    def num_rows(self) -> int:
        """The number of rows of the table."""
        return self._num_rows

    @property
    def dtype(self) -> np.dtype:
        """The table's dtype."""
        return self._dtype

    def to_dense(self, *, out_sharding: OutSharding = None) -> Inexact[Array, "..."]:
        """Build the whole gradient.

        Args:
            out_sharding: The result's sharding. By default its rows are replicated.

        Returns:
            An array with the table's shape and dtype, after any batch axes.
        """
        ids, rows = self.ids, self.rows

        def compute(sharding: jax.NamedSharding | None) -> Array:
            options: dict[str, Any] = {
                "dtype": self.dtype,
                "batch_dims": ids.ndim - 1,
                "out_sharding": sharding,
            }
            return scatter(rows, ids, self.num_rows, **options)

        return placed(compute, out_sharding, rows, ids)

    def coalesce(self) -> RowGrad:
        """Sum the rows of equal ids.

        Returns:
            The same gradient with sorted, distinct ids. It keeps its length: unused places hold the
            id `num_rows` and a row of zeros.
        """
        ids, rows = merge(self.ids, self.rows, self.num_rows)
        return RowGrad(ids, rows, self.num_rows, dtype=self.dtype)

    def __repr__(self) -> str:
        return f"RowGrad(rows={self.rows!r}, num_rows={self.num_rows}, dtype={self.dtype})"

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        """JAX's pytree protocol: returns the named leaves and the static data."""
        named = [(jax.tree_util.GetAttrKey(name), x) for name, x in self._stored._asdict().items()]
        children = named[:2] if self._stored.sources is None else named
        return children, (self._num_rows, self._dtype)

    @classmethod
    def tree_unflatten(cls, static: tuple[int, np.dtype], leaves: Sequence[Any]) -> RowGrad:
        """JAX's pytree protocol: returns the `RowGrad` with these `static` data and `leaves`."""
        grad = object.__new__(cls)
        grad._stored, (grad._num_rows, grad._dtype) = Rows(*leaves), static
        return grad


def is_row_grad(leaf: Gradient) -> bool:
    return isinstance(leaf, RowGrad)


def rows_of(grad: RowGrad) -> Rows:
    """What `grad` holds, which may be factored."""
    bits = jax.random.key_data(grad._stored.ids).squeeze(-1)
    return grad._stored._replace(ids=lax.bitcast_convert_type(bits, jnp.int32))


def from_rows(part: Rows, num_rows: int, dtype: DTypeLike) -> RowGrad:
    """The `RowGrad` that holds the list `part`, for a table of this size and dtype."""
    return RowGrad.tree_unflatten((num_rows, np.dtype(dtype)), _stored(part, dtype))


def batch_shape(grad: RowGrad) -> tuple[int, ...]:
    return grad._stored.ids.shape[: grad._stored.line_axes - 1]


def dense_shape(grad: RowGrad) -> tuple[int, ...]:
    stored = grad._stored
    return (*batch_shape(grad), grad.num_rows, *stored.rows.shape[stored.ids.ndim :])


def _stored(part: Rows, dtype: DTypeLike) -> Rows:
    bits = lax.bitcast_convert_type(part.ids, jnp.uint32)
    ids = jax.random.wrap_key_data(bits[..., None], impl=_OPAQUE)
    return part._replace(ids=ids, rows=part.rows.astype(sum_dtype(dtype)))
