"""Operations on the leading axis of every array in a tree."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ._containers import MISSING
from ._leaves import (
    AnyArray,
    PyTree,
    add_location,
    as_count,
    common_length,
    is_array,
    is_key,
    is_numpy,
    leaf_name,
    namespace,
    short_repr,
)
from ._names import drop_names, first_annotated, name_axis
from ._nesting import takes_trees
from ._nnx import find_ties, tie
from ._placement import shard_like, unshard_leading, why_jax_cannot_hold
from ._spec import eval_leaf_shape, jax_dtype

Index: TypeAlias = Any  # an int, a slice, a sequence or array of ints, or a boolean mask


@takes_trees
def tree_length(tree: PyTree) -> int:
    """Return the length of the leading axis, which all arrays in the tree must share.

    Args:
        tree: A pytree. Leaves that are not arrays are ignored.

    Raises:
        ValueError: The tree holds no array, or its arrays do not share a leading axis.

    >>> tree_length({"x": np.zeros((5, 2)), "name": "batch"})
    5
    """
    return common_length(tree, "tree_length")


@takes_trees
def tree_index(tree: PyTree, index: Index) -> PyTree:
    """Index the leading axis of every array in a tree.

    Args:
        tree: A pytree whose arrays share their leading axis. Other leaves are kept.
        index: An int, a slice, an array of ints or a boolean mask. A traced index cannot be
            checked, so JAX clamps it to the range.

    Returns:
        The tree with `leaf[index]` in place of each array.

    Raises:
        IndexError: The index is out of range, or the mask has the wrong length.
        TypeError: The index is of another kind.
        ValueError: The tree holds no array, or its arrays do not share a leading axis.

    >>> tree_index({"x": np.arange(5)}, slice(1, 3))
    {'x': array([1, 2])}
    """
    length = common_length(tree, "tree_index")
    if isinstance(index, list) and any(isinstance(i, jax.core.Tracer) for i in index):
        index = jnp.asarray(index)
    traced = isinstance(index, jax.core.Tracer)
    if not isinstance(index, slice):
        if not traced:
            index = _checked_index(index, length)
        if np.ndim(index) != 1:
            tree = drop_names(tree, 1, added=np.ndim(index))

    def take(x: AnyArray) -> Any:
        if traced and (problem := why_jax_cannot_hold(x)):
            raise ValueError(f"the index is traced, but this leaf {problem}")
        part = unshard_leading(jnp.asarray(x) if traced else x)[unshard_leading(index)]
        return shard_like(part, x) if isinstance(index, slice) or np.ndim(index) == 1 else part

    return _map_arrays(take, tree, "tree_index")


@takes_trees
def tree_pad(tree: PyTree, length: int, *, value: PyTree = MISSING) -> PyTree:
    """Extend the leading axis to `length`, with copies of the last element or with `value`.

    Args:
        tree: A pytree whose arrays share their leading axis. Other leaves are kept.
        length: The new length, which is at least the present one.
        value: A scalar, or a prefix of the tree with a scalar (or `MISSING`) for each part.

    Returns:
        The tree with each array padded at its end.

    Raises:
        ValueError: The tree is longer than `length`, or an array's dtype cannot hold `value`.

    >>> tree_pad(np.arange(3), 5), tree_pad(np.arange(3), 5, value=-1)
    (array([0, 1, 2, 2, 2]), array([ 0,  1,  2, -1, -1]))
    """
    current = common_length(tree, "tree_pad")
    extra = as_count(length, "tree_pad: length") - current
    if extra < 0:
        raise ValueError(
            f"tree_pad: length is {length}, but the tree already has {current} elements.\n"
            f"To shorten it, use tree_index(tree, slice({length}))."
        )

    def pad(x: AnyArray, fill: AnyArray) -> Any:
        if extra == 0:
            return x
        if fill is MISSING and current == 0:
            raise ValueError("it is empty, so it has no last element. Pass value=.")
        traced = isinstance(fill, jax.core.Tracer)
        if traced and (problem := why_jax_cannot_hold(x)):
            raise ValueError(f"value is traced, but this leaf {problem}")
        xp, whole = jnp if traced else namespace(x), unshard_leading(x)
        if fill is MISSING:
            tail = xp.repeat(whole[-1:], extra, axis=0)
        else:
            spread = jnp.broadcast_to if xp is jnp else np.broadcast_to
            tail = shard_like(
                spread(_cast_without_loss(fill, x.dtype), (extra, *x.shape[1:])), whole
            )
        return shard_like(xp.concatenate([whole, tail]), x)

    fills: list[Any] = []
    try:
        jax.tree.map(
            lambda fill, part: fills.extend([fill] * len(jax.tree.leaves(part))),
            value,
            tree,
            is_leaf=lambda x: x is MISSING,
        )
    except ValueError as error:
        raise ValueError(
            f"tree_pad: value must be a scalar or a prefix of the tree, got {short_repr(value)}.\n"
            "Leave it out to repeat the last element."
        ) from error
    return _map_arrays(pad, tree, "tree_pad", fills)


@takes_trees
def tree_repeat(
    tree: PyTree, count: int, *, new_axis: bool = False, axis_name: str | None = None
) -> PyTree:
    """Repeat each element of the leading axis `count` times, as `np.repeat` does.

    Args:
        tree: A pytree. Leaves that are not arrays are kept.
        count: The number of copies.
        new_axis: Stack `count` copies of the whole tree along a new leading axis instead.
        axis_name: The name of that new axis in haliax arrays.

    Returns:
        A tree of the same structure.

    Raises:
        ValueError: `count` is negative, or `axis_name` is given without `new_axis`.

    >>> tree_repeat(np.arange(2), 2), tree_repeat(np.arange(2), 3, new_axis=True).shape
    (array([0, 0, 1, 1]), (3, 2))
    """
    count = as_count(count, "tree_repeat: count")
    if new_axis:
        stack = lambda x: namespace(x).repeat(namespace(x).expand_dims(x, 0), count, axis=0)
        return name_axis(_map_arrays(stack, tree, "tree_repeat"), axis_name)
    if axis_name is not None:
        raise ValueError(f"tree_repeat: axis_name={axis_name!r} needs new_axis=True.")
    common_length(tree, "tree_repeat")
    return _map_arrays(lambda x: namespace(x).repeat(x, count, axis=0), tree, "tree_repeat")


@takes_trees
def tree_rearrange(tree: PyTree, pattern: str, /, **sizes: int) -> PyTree:
    """Apply `einops.rearrange` to every array in a tree.

    Args:
        tree: A pytree. Leaves that are not arrays are kept.
        pattern: An einops pattern. End both sides with `...` for arrays of differing rank.
        **sizes: The sizes of axes that the pattern splits.

    Returns:
        A tree of the same structure.

    Raises:
        ValueError: The pattern does not fit an array, which the message names.

    >>> tree_rearrange({"x": np.zeros((6, 5))}, "(a b) ... -> a b ...", a=2)["x"].shape
    (2, 3, 5)
    """
    import einops

    before, _, after = (side.strip() for side in pattern.partition("->"))
    if before.endswith("...") and after.endswith("..."):
        removed, added = (len(re.findall(r"\(.*?\)|\w+", side)) for side in (before, after))
        tree = drop_names(tree, removed, added)
    elif (path := first_annotated(tree)) is not None:
        raise ValueError(
            f"tree_rearrange: {pattern!r} would move the axes of tree{path} from under its haliax "
            'names or its sharding metadata.\nEnd both sides with "...", or use haliax.rearrange.'
        )

    def rearrange(x: AnyArray) -> Any:
        return einops.rearrange(np.asanyarray(x) if is_numpy(x) else x, pattern, **sizes)

    return _map_arrays(rearrange, tree, "tree_rearrange")


@takes_trees
def broadcast_prefix(
    prefix: PyTree, tree: PyTree, *, is_leaf: Callable[[Any], bool] | None = None
) -> PyTree:
    """Expand a prefix of a tree to the structure of the whole tree.

    Args:
        prefix: The top of `tree`'s structure. None counts as a leaf, as in `vmap`'s `in_axes`.
        tree: The full tree.
        is_leaf: Says which other nodes of `prefix` count as leaves.

    Returns:
        A tree with the structure of `tree`, in which each leaf is the one above it in `prefix`.

    Raises:
        ValueError: `prefix` is not a prefix of `tree`.

    >>> broadcast_prefix({"a": 0, "b": None}, {"a": [1, 2], "b": (3,)})
    {'a': [0, 0], 'b': (None,)}
    """
    return jax.tree.broadcast(
        prefix, tree, is_leaf=lambda x: x is None or (is_leaf is not None and is_leaf(x))
    )


def _map_arrays(
    op: Callable[..., Any], tree: PyTree, caller: str, *extras: Sequence[Any]
) -> PyTree:
    """Apply `op` to each array, and name the leaf in any error. `extras` have one item per leaf."""
    leaves, treedef = jax.tree.flatten(tree)
    for position, (leaf, *rest) in enumerate(zip(leaves, *extras, strict=True)):
        try:
            if isinstance(leaf, jax.ShapeDtypeStruct):
                leaves[position] = eval_leaf_shape(lambda x, rest=rest: op(x, *rest), leaf)
            elif is_array(leaf):
                leaves[position] = op(leaf, *rest)
        except Exception as error:
            where = f"{caller}: {leaf_name(tree, position)}, of shape {leaf.shape}"
            if isinstance(error, ValueError) or type(error).__name__ == "EinopsError":
                raise ValueError(f"{where}: {error}") from error
            add_location(error, where)
            raise
    return tie(jax.tree.unflatten(treedef, leaves), find_ties(tree))


def _checked_index(index: Index, length: int) -> Any:
    array = np.asarray(None if isinstance(index, tuple) else index)
    if isinstance(index, (list, range)) and not index:
        array = array.astype(int)
    if array.dtype == bool and array.ndim:
        if array.shape != (length,):
            raise IndexError(f"tree_index: the mask has shape {array.shape}, not ({length},).")
        return np.flatnonzero(array)
    if array.dtype.kind not in "iu":
        raise TypeError(
            "tree_index: index must be an int, a slice, an array of ints or a boolean mask, got "
            f"{short_repr(index)}."
        )
    if (bad := array[(array < -length) | (array >= length)]).size:
        raise IndexError(f"tree_index: index {bad[0]} is out of range for length {length}.")
    return array if array.ndim else operator.index(array)


def _cast_without_loss(fill: AnyArray, dtype: np.dtype) -> Any:
    """Cast `fill` to `dtype`. A float may be rounded; any other change of value is an error."""
    if is_key(fill) and fill.dtype == dtype:
        return fill
    if not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        if isinstance(fill, jax.core.Tracer):
            return fill.astype(jax_dtype(dtype))
        given = np.asarray(fill)
        too_large = given.dtype == object and dtype.kind in "iu"
        if not too_large and (given.dtype.kind != "c" or dtype.kind == "c"):
            with np.errstate(all="ignore"):
                cast = given.astype(dtype)
            if jnp.issubdtype(dtype, jnp.inexact) and given.dtype != object:
                if np.all(np.isfinite(cast) == np.isfinite(given)):
                    return cast
            elif cast.tolist() == given.tolist():
                return cast
    raise ValueError(
        f"its dtype, {dtype}, cannot hold value={fill!r}.\n"
        "Pass a tree of values, one for each part; MISSING repeats the last element."
    )
