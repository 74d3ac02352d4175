"""The type of a tree, and jaxtyping annotations as types of leaves."""

from __future__ import annotations

import typing
from collections.abc import Callable
from typing import Any

import jax
import jaxtyping

from ._compat import annotation_mismatch
from ._leaves import AnyArray, Leaf, PyTree, is_array, is_stored_array
from ._nesting import takes_trees
from ._nnx import find_ties, tie
from ._torch import is_tensor, tensor_dtype


@takes_trees
def tree_spec(tree: PyTree) -> PyTree:
    """Replace each array or Python number in a tree by its `jax.ShapeDtypeStruct`.

    Args:
        tree: A pytree. A torch tensor counts as an array, and orbax's metadata as the array that
            it describes. Other leaves are kept.

    Returns:
        A tree of the same structure. Shardings, weak types and NumPy dtypes are preserved.

    >>> import numpy as np
    >>> tree_spec({"w": np.zeros((2, 3)), "act": "relu"})
    {'act': 'relu', 'w': ShapeDtypeStruct(shape=(2, 3), dtype=float64)}
    """
    return tie(jax.tree.map(leaf_spec, tree), find_ties(tree))


def is_number(x: object) -> bool:
    return type(x) in (bool, int, float, complex)


def leaf_spec(leaf: Leaf) -> Any:
    if is_number(leaf):
        dtype = jax.dtypes.canonicalize_dtype(type(leaf))
        return jax.ShapeDtypeStruct((), dtype, weak_type=type(leaf) is not bool)
    if is_tensor(leaf):
        return jax.ShapeDtypeStruct(tuple(leaf.shape), tensor_dtype(leaf))
    if is_stored_array(leaf):
        return jax.ShapeDtypeStruct(leaf.shape or (), leaf.dtype)
    if not (is_array(leaf) or isinstance(leaf, (jax.Ref, jax.core.ShapedArray))):
        return leaf
    sharding: Any
    if isinstance(leaf, (jax.core.Tracer, jax.core.ShapedArray)):
        sharding = getattr(leaf, "aval", leaf).sharding
        if not sharding.mesh.explicit_axes:  # the compiler has yet to choose
            sharding = None
    else:
        sharding = getattr(leaf, "sharding", None)
    weak_type = getattr(leaf, "weak_type", False)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=weak_type)


def annotations_of(leaf: Leaf) -> list[Any]:
    """The jaxtyping annotations that a leaf is: one, several for a union, or none."""
    options = typing.get_args(leaf) or (leaf,)
    return [
        option
        for option in (jaxtyping.Shaped[Any, "..."] if o is jax.Array else o for o in options)
        if isinstance(option, type) and issubclass(option, jaxtyping.AbstractArray)
    ]


def allows_none(leaf: Leaf) -> bool:
    return type(None) in typing.get_args(leaf) and bool(annotations_of(leaf))


def check_annotation(spec: jax.ShapeDtypeStruct, annotation: Leaf) -> dict[str, str]:
    """How `spec` fails an annotation. Named axes bind in the enclosing `jaxtyped` context.

    The annotation's array class is ignored, so that a NumPy checkpoint fits a JAX model.
    """
    options = annotations_of(annotation)
    right_dtype = [option for option in options if isinstance(spec, option.dtype[Any, "..."])]
    problems = {} if right_dtype else {"dtype": f"dtype {spec.dtype} does not fit"}
    for option in right_dtype or options:
        reason = annotation_mismatch(spec, jaxtyping.Shaped[Any, option.dim_str])
        if not reason:
            return problems
    return {"shape": f"shape {spec.shape} does not fit, as {reason}"} | problems


def eval_leaf_shape(op: Callable[..., Any], *leaves: AnyArray) -> jax.ShapeDtypeStruct:
    """The type of `op(*leaves)`, with the first leaf's dtype even where JAX would narrow it."""
    specs = [spec.update(dtype=jax_dtype(spec.dtype)) for spec in map(leaf_spec, leaves)]
    return jax.eval_shape(op, *specs).update(dtype=leaves[0].dtype)


def jax_dtype(dtype: jax.typing.DTypeLike) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
