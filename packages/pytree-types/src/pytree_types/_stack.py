"""Join trees along a leading axis, and take them apart."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ._diff import structure_differences
from ._leaves import (
    AnyArray,
    Leaf,
    PyTree,
    add_location,
    common_length,
    contrast,
    has_axes,
    is_numpy,
    leaf_name,
    namespace,
    same_static,
)
from ._names import drop_names, name_axis
from ._nesting import takes_trees
from ._nnx import find_ties, tie
from ._placement import unshard_leading, why_jax_cannot_hold
from ._spec import eval_leaf_shape, jax_dtype

# XLA's compile time grows faster than the number of operands, so no program gets more than this.
_GROUP = 64


def tree_stack(trees: Iterable[PyTree], *, axis_name: str | None = None) -> PyTree:
    """Stack trees along a new leading axis.

    Args:
        trees: Pytrees of one structure. Their static leaves must be equal, and are kept.
        axis_name: The name of the new axis in haliax arrays.

    Returns:
        One tree of that structure.

    Raises:
        ValueError: There are no trees, or they differ in structure, static leaves, shapes or
            dtypes. The message names the leaf.

    >>> import numpy as np
    >>> tree_stack([{"x": np.int8(1), "act": "relu"}, {"x": np.int8(2), "act": "relu"}])
    {'act': 'relu', 'x': array([1, 2], dtype=int8)}
    """
    stack = takes_trees(_stack, "tree_stack")
    return stack(_as_list(trees, "tree_stack"), axis_name)


def tree_concat(trees: Iterable[PyTree]) -> PyTree:
    """Join trees along their leading axis.

    Args:
        trees: Pytrees of one structure. Their static leaves must be equal, and are kept.

    Returns:
        One tree of that structure.

    Raises:
        ValueError: There are no trees, or they differ in structure, static leaves, shapes or
            dtypes. The message names the leaf.
    """
    join = takes_trees(_join, "tree_concat")
    return join(_as_list(trees, "tree_concat"), "tree_concat", stack=False)


@takes_trees
def tree_unstack(tree: PyTree) -> list[Any]:
    """Split a tree along its leading axis.

    Args:
        tree: A pytree whose arrays share their leading axis. Other leaves go into every result.

    Returns:
        One tree for each position. The rows of NumPy arrays are views.

    Raises:
        ValueError: The tree holds no array, or its arrays do not share a leading axis.
    """
    length = common_length(tree, "tree_unstack")
    leaves, treedef = jax.tree.flatten(drop_names(tree, 1))
    columns = []
    for position, leaf in enumerate(leaves):
        try:
            columns.append(_rows(leaf, length))
        except Exception as error:
            add_location(error, f"tree_unstack: {leaf_name(tree, position)}")
            raise
    ties = find_ties(tree)
    return [tie(jax.tree.unflatten(treedef, row), ties) for row in zip(*columns, strict=True)]


def _as_list(trees: Iterable[PyTree], caller: str) -> list[PyTree]:
    if isinstance(trees, dict):
        raise TypeError(f"{caller}: expected a sequence of trees, got a dict. Pass its values().")
    trees = list(trees)
    if not trees:
        raise ValueError(f"{caller}: there are no trees, so the result has no structure.")
    return trees


def _stack(trees: list[PyTree], axis_name: str | None) -> PyTree:
    return name_axis(_join(trees, "tree_stack", stack=True), axis_name)


def _same_structure(trees: tuple[PyTree, PyTree], treedefs: tuple[Any, Any]) -> bool:
    # `==` fails on static data such as an array, and tells equal partials apart.
    with contextlib.suppress(TypeError, ValueError):
        if treedefs[0] == treedefs[1]:
            return True
    return not structure_differences(*trees)


def _join(trees: list[PyTree], caller: str, stack: bool) -> PyTree:
    treedef: Any = jax.tree.structure(trees[0])
    rows = []
    for i, tree in enumerate(trees):
        leaves, other = jax.tree.flatten(tree)
        if not _same_structure((tree, trees[0]), (other, treedef)):
            found = structure_differences(tree, trees[0])[0]
            detail = f"trees[{i}]{found.path}: {found.message}"
            raise ValueError(
                f"{caller}: trees[{i}] and trees[0] differ in structure. {detail}.\n"
                "Give them one structure, or keep these trees in a list."
            )
        if not stack and any(map(has_axes, leaves)):
            common_length(tree, caller, f"trees[{i}]")
        rows.append(leaves)

    joined = []
    for position, column in enumerate(zip(*rows, strict=True)):
        on_host = all(map(is_numpy, column))
        for i, leaf in enumerate(column):
            if problem := _why_not_joinable(leaf, column[0], stack, on_host):
                raise ValueError(
                    f"{caller}: {leaf_name(trees[i], position, f'trees[{i}]')} {problem}"
                )
        try:
            joined.append(_join_column(column, stack, on_host))
        except Exception as error:
            add_location(error, f"{caller}: {leaf_name(trees[0], position, 'trees[0]')}")
            raise
    return tie(jax.tree.unflatten(treedef, joined), find_ties(*trees))


def _join_column(column: Sequence[Leaf], stack: bool, on_host: bool) -> Leaf:
    if not has_axes(column[0]):
        return column[0]
    if on_host:
        xp = namespace(*column)
        return xp.stack(column) if stack else xp.concatenate(column)
    op = functools.partial(_join_on_device, stack=stack)
    abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in column)
    return eval_leaf_shape(op, *column) if abstract else op(*column)


def _why_not_joinable(leaf: Leaf, first: Leaf, stack: bool, on_host: bool) -> str | None:
    if not (has_axes(leaf) and has_axes(first)):
        if same_static(leaf, first):
            return None
        this, that = contrast(leaf, first)
        return (
            f"is {this}, but trees[0] has {that}.\nLeaves that are not "
            "arrays must be equal. To join numbers, convert them: jax.tree.map(np.asarray, tree)."
        )
    skip = 0 if stack else 1
    if leaf.shape[skip:] != first.shape[skip:]:
        return (
            f"has shape {leaf.shape}, but trees[0] has {first.shape}.\n"
            "Pad the leaves to one shape, or keep these trees in a list."
        )
    if on_host:
        fits = leaf.dtype == first.dtype or (
            leaf.dtype.kind == first.dtype.kind and leaf.dtype.kind in "SU"
        )
    elif problem := why_jax_cannot_hold(leaf):
        return f"must join JAX arrays, but {problem}"
    else:
        fits = leaf.dtype == first.dtype or jax_dtype(leaf.dtype) == jax_dtype(first.dtype)
    if fits:
        return None
    return f"has dtype {leaf.dtype}, but trees[0] has {first.dtype}.\nCast them to one dtype."


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _join_group(arrays: Sequence[Any], stack: bool) -> jax.Array:
    return jnp.stack(arrays) if stack else jnp.concatenate(arrays)


def _join_on_device(*arrays: AnyArray, stack: bool) -> jax.Array:
    groups = [_join_group(arrays[i : i + _GROUP], stack) for i in range(0, len(arrays), _GROUP)]
    return groups[0] if len(groups) == 1 else _join_on_device(*groups, stack=False)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _row_group(x: jax.Array, start: int, count: int) -> tuple[jax.Array, ...]:
    return jnp.unstack(jax.lax.dynamic_slice_in_dim(x, start, count))


def _rows(leaf: Leaf, length: int) -> Sequence[Any]:
    if isinstance(leaf, jax.Array):
        leaf, starts = unshard_leading(leaf), range(0, length, _GROUP)
        return [row for i in starts for row in _row_group(leaf, i, min(_GROUP, length - i))]
    if is_numpy(leaf):
        return [leaf[i, ...] for i in range(length)] if leaf.dtype == object else list(leaf)
    if isinstance(leaf, jax.ShapeDtypeStruct) and length:
        leaf = eval_leaf_shape(lambda x: unshard_leading(x)[0], leaf)
    return [leaf] * length
