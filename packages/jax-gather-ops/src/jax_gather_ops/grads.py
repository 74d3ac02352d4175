"""Arithmetic on gradient trees that hold `RowGrad`s, dense arrays and None."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import KeyPath
from jaxtyping import Array, ArrayLike, Float, PyTree

from ._backends.job import Reduction, Rule
from ._primitives.update import reduce_rows
from ._row_grad import Gradient, RowGrad, batch_shape, dense_shape, from_rows, is_row_grad, rows_of
from ._row_lists import all_gather, concatenate, flatten, one_line
from ._types import axis_names, sharding_for, spec_of, sum_dtype, varying

__all__ = ["add", "sum", "scale", "pmean", "global_norm", "clip", "to_dense"]


def add(first: PyTree, *others: PyTree) -> PyTree:
    """Add gradient trees.

    Args:
        first: A tree of `RowGrad`s, arrays and None, which counts as zero.
        *others: Trees of the same structure.

    Returns:
        The sum. `RowGrad`s are joined into a longer one; one added to an array gives an array.

    Raises:
        ValueError: If two leaves are gradients of arrays of different shapes.
    """

    def total(path: KeyPath, *terms: Gradient) -> Any:
        leaves = [g for g in terms if g is not None]
        if len(leaves) < 2:
            return leaves[0] if leaves else None
        if terms[0] is None:  # the others may be whole subtrees
            return add(*leaves)
        shapes = [dense_shape(g) if is_row_grad(g) else jnp.shape(g) for g in leaves]
        if len(set(shapes)) > 1:
            raise ValueError(
                f"grads.add: the gradients{jax.tree_util.keystr(path)} are for arrays of shapes "
                f"{shapes}. Add only gradients of the same parameters."
            )
        sparse = [g for g in leaves if is_row_grad(g)]
        dense = [g for g in leaves if not is_row_grad(g)]
        if sparse:
            part = concatenate([rows_of(g) for g in sparse])
            joined = from_rows(part, sparse[0].num_rows, sparse[0].dtype)
            if not dense:
                return joined
            dense.append(joined.to_dense(out_sharding=sharding_for(spec_of(dense[0]), dense[0])))
        return functools.reduce(jnp.add, dense)

    return jax.tree.map_with_path(
        total, first, *others, is_leaf=lambda g: g is None or is_row_grad(g)
    )


def sum(grads: PyTree) -> PyTree:
    """Sum over the leading axis, which `vmap` or `scan` gives to a gradient tree.

    Args:
        grads: A tree of `RowGrad`s, arrays and None.

    Returns:
        The tree without that axis.

    Raises:
        ValueError: If a leaf has no batch axis.
    """

    def one(path: KeyPath, g: Gradient) -> Any:
        if not (batch_shape(g) if is_row_grad(g) else jnp.shape(g)):
            raise ValueError(
                f"grads.sum: grads{jax.tree_util.keystr(path)} has no batch axis to sum over. "
                "To add separate gradients, use grads.add."
            )
        if not is_row_grad(g):
            return jnp.sum(g, 0)
        part = rows_of(g)
        row_spec = spec_of(part.rows)[part.ids.ndim :]
        is_sharded = bool(spec_of(part.ids)[part.line_axes - 1])
        join = functools.partial(flatten, row_spec=row_spec, keep_sharded=is_sharded)
        for _ in batch_shape(g)[1:]:
            join = jax.vmap(join, 1)
        return from_rows(join(part), g.num_rows, g.dtype)

    return jax.tree.map_with_path(one, grads, is_leaf=is_row_grad)


def scale(grads: PyTree, factor: Float[ArrayLike, ""]) -> PyTree:
    """Multiply every gradient by a scalar.

    Args:
        grads: A tree of `RowGrad`s, arrays and None.
        factor: The scalar.

    Returns:
        A tree of the same structure and dtypes.

    Raises:
        ValueError: If `factor` is not a scalar.
    """
    if jnp.ndim(factor):
        raise ValueError(
            f"grads.scale: factor must be a scalar, but has shape {jnp.shape(factor)}. "
            "For one factor an example, use jax.vmap(grads.scale)."
        )

    def times(x: Array) -> Array:
        wide = sum_dtype(x.dtype)
        return (x.astype(wide) * jnp.asarray(factor, wide)).astype(x.dtype)

    def one(g: Gradient) -> Any:
        if is_row_grad(g):
            part = rows_of(g)
            return from_rows(part._replace(rows=times(part.rows)), g.num_rows, g.dtype)
        return times(jnp.asarray(g))

    return jax.tree.map(one, grads, is_leaf=is_row_grad)


def pmean(grads: PyTree, axis_name: Hashable | tuple[Hashable, ...]) -> PyTree:
    """Average over a named axis, as `lax.pmean` does. Devices exchange rows, never the table.

    Args:
        grads: A tree of `RowGrad`s, arrays and None.
        axis_name: One or several axes of an enclosing `shard_map` or `vmap`.

    Returns:
        The mean, in which a `RowGrad` holds the rows of all devices.
    """

    def one(g: Gradient) -> Any:
        if not is_row_grad(g):
            return lax.pmean(g, axis_name)
        part = rows_of(g)
        differs = frozenset().union(*map(varying, jax.tree.leaves(part)))
        # Where shard_map knows that all devices hold the same gradient, that is the mean.
        names = tuple(
            name
            for name in axis_names(axis_name)
            if name in differs or name not in varying(lax.axis_index(name))
        )
        if not names:
            return g
        part = part._replace(rows=part.rows / lax.axis_size(names))
        return from_rows(all_gather(part, names), g.num_rows, g.dtype)

    return jax.tree.map(one, grads, is_leaf=is_row_grad)


def global_norm(grads: PyTree) -> Float[Array, ""]:
    """Compute the L2 norm that the dense gradients would have.

    Args:
        grads: A tree of `RowGrad`s, arrays and None.

    Returns:
        A scalar, in at least float32.
    """
    leaves = jax.tree.leaves(grads, is_leaf=is_row_grad)
    sums = [_sum_of_squares(g) if is_row_grad(g) else _squares(g).sum() for g in leaves]
    dtype = jnp.float64 if any(x.dtype == jnp.float64 for x in sums) else jnp.float32
    return jnp.sqrt(
        functools.reduce(jnp.add, [x.astype(dtype) for x in sums], jnp.zeros((), dtype))
    )


def _squares(x: Array) -> Array:
    size = jnp.abs(x)
    return jnp.square(size if size.dtype == jnp.float64 else size.astype(jnp.float32))


_SQUARES = Rule(lambda inputs: [_squares(inputs.grad)], flops=2)


def _sum_of_squares(grad: RowGrad) -> Array:
    if batch_shape(grad):
        return jax.vmap(_sum_of_squares)(grad).sum()
    reduction = Reduction("reduce_sum", tuple(range(len(dense_shape(grad)))), grad.num_rows)
    return reduce_rows(one_line(rows_of(grad)), (), _SQUARES, reduction)[0]


def clip(grads: PyTree, max_norm: Float[ArrayLike, ""]) -> PyTree:
    """Scale the gradients down so that their global norm is at most `max_norm`.

    Args:
        grads: A tree of `RowGrad`s, arrays and None.
        max_norm: The largest norm to let through.

    Returns:
        A tree of the same structure.

    Raises:
        ValueError: If `max_norm` is not positive.
    """
    if isinstance(max_norm, int | float) and not max_norm > 0:
        raise ValueError(f"grads.clip: max_norm must be positive, but is {max_norm}.")
    norm = global_norm(grads)
    return scale(grads, jnp.minimum(1, jnp.asarray(max_norm, norm.dtype) / norm))


def to_dense(grads: PyTree) -> PyTree:
    """Turn each `RowGrad` into a whole table.

    Args:
        grads: A tree of `RowGrad`s, arrays and None.

    Returns:
        The tree that `jax.grad` would give.
    """
    return jax.tree.map(lambda g: g.to_dense() if is_row_grad(g) else g, grads, is_leaf=is_row_grad)
