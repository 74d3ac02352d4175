"""What counts as an array, and how a leaf is named in a message."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
import reprlib
import sys
from collections.abc import Callable
from typing import Any, Protocol, SupportsIndex, TypeAlias, TypeGuard, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from ._torch import is_tensor, tensor_values

# A type checker cannot describe these, so the aliases are for the reader.
PyTree: TypeAlias = Any
Leaf: TypeAlias = Any  # an array, or any static value that a tree holds
AnyArray: TypeAlias = Any  # a NumPy or JAX array, a tracer, or a `jax.ShapeDtypeStruct`

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80
short_repr = _short.repr


@runtime_checkable
class ShapeDtype(Protocol):
    """Anything with a shape and a dtype: an array, a tracer or a `jax.ShapeDtypeStruct`."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""

    @property
    def dtype(self) -> Any:
        """The type of the elements."""


def has_shape_dtype(x: object) -> TypeGuard[ShapeDtype]:
    """Return whether `x` has a shape and a dtype. A class, such as `np.float32`, has neither."""
    return not isinstance(x, type) and hasattr(x, "shape") and hasattr(x, "dtype")


def is_numpy(x: object) -> bool:
    return isinstance(x, (np.ndarray, np.generic))


def is_array(x: object) -> bool:
    """Whether `x` is a NumPy array, a JAX array or a tracer, and so stands for values."""
    return isinstance(x, (np.ndarray, np.generic, jax.Array))


def namespace(*arrays: AnyArray) -> Any:
    """The module to operate on these arrays with: `jnp`, `np`, or `np.ma`, which keeps masks."""
    if not all(map(is_numpy, arrays)):
        return jnp
    return np.ma if any(is_instance(x, "numpy.ma", "MaskedArray") for x in arrays) else np


def is_key(x: Leaf) -> bool:
    return isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_instance(x: object, module: str, name: str) -> bool:
    """`isinstance` for a class of an optional library, without importing that library."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(x, cls)


def is_named_array(x: object) -> bool:
    return is_instance(x, "haliax", "NamedArray")


def is_stored_array(x: object) -> bool:
    """Whether `x` is orbax's description of an array or a number in a checkpoint."""
    return type(x).__module__.startswith("orbax.") and has_shape_dtype(x) and x.dtype is not None


def leaf_name(tree: PyTree, position: int, root: str = "tree") -> str:
    """`tree['encoder'].w` for the leaf at a flat position. Slow, so only for errors."""
    return root + jax.tree_util.keystr(jax.tree.leaves_with_path(tree)[position][0])


def add_location(error: Exception, where: str) -> None:
    """Put a leaf's path in an error from JAX or NumPy, which keeps its type."""
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{where}: {error.args[0]}",)
    else:
        error.add_note(where)


def same_static(a: Leaf, b: Leaf) -> bool:
    """Whether two values are equal and of the same type at every level.

    NaN equals NaN, and partials are equal if their functions and arguments are.
    """
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, (tuple, list)):
        return len(a) == len(b) and all(map(same_static, a, b))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same_static(a[key], b[key]) for key in a)
    if isinstance(a, functools.partial):
        return same_static((a.func, a.args, a.keywords), (b.func, b.args, b.keywords))
    if _compares_fields(type(a)) and same_static(_field_values(a), _field_values(b)):
        return True
    if is_key(a):
        a, b = jax.random.key_data(a), jax.random.key_data(b)
    elif is_tensor(a):
        a, b = tensor_values(a), tensor_values(b)
    if is_array(a):
        return a.shape == b.shape and bool(np.all((a == b) | ((a != a) & (b != b))))
    try:
        return bool(a == b) or (isinstance(a, (float, complex)) and a != a and b != b)
    except (TypeError, ValueError, RuntimeError):  # `==` is elementwise, as on a data frame
        return hasattr(a, "__array__") and same_static(np.asarray(a), np.asarray(b))


def _compares_fields(cls: type) -> bool:
    """Whether `==` is the one that `dataclass` writes, and not the class's own."""
    code = getattr(cls.__eq__, "__code__", None)
    return code is not None and code.co_qualname.startswith("__create_fn__")


def _field_values(x: Any) -> list[Any]:
    return [getattr(x, field.name, None) for field in dataclasses.fields(x) if field.compare]


def contrast(a: Any, b: Any, show: Callable[[Any], str] = short_repr) -> tuple[str, str]:
    """Two different texts for two values that are not equal."""
    if show(a) != show(b):
        return show(a), show(b)
    first, second = repr(a), repr(b)
    if first == second:
        first, second = f"{first} of {type(a)}", f"{second} of {type(b)}"
    if first == second:
        return show(a), "another that prints alike"
    at = next(i for i, (p, q) in enumerate(itertools.zip_longest(first, second)) if p != q)
    return _excerpt(first, at), _excerpt(second, at)


def _excerpt(text: str, at: int) -> str:
    start, end = max(at - 40, 0), at + 40
    before = "..." if start else ""
    after = "..." if end < len(text) else ""
    return before + text[start:end] + after


def as_count(value: SupportsIndex, where: str, least: int = 0) -> int:
    """`value` as an int of at least `least`. `where` names the argument in the error."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(
            f"{where} must be an int that is known while tracing, got {short_repr(value)}."
        ) from None
    if count < least:
        raise ValueError(f"{where} must be at least {least}, got {count}.")
    return count


def has_axes(leaf: Leaf) -> bool:
    return is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def common_length(tree: PyTree, caller: str, root: str = "tree") -> int:
    """The length of the leading axis. `caller` and `root` name the function and tree in errors."""
    length, first = None, 0
    for position, leaf in enumerate(jax.tree.leaves(tree)):
        if not has_axes(leaf):
            continue
        if not leaf.shape:
            raise ValueError(
                f"{caller}: {leaf_name(tree, position, root)} has shape (), so it has no leading "
                "axis.\nGive it one, or take it out of the tree."
            )
        if length is None:
            length, first = leaf.shape[0], position
        elif leaf.shape[0] != length:
            raise ValueError(
                f"{caller}: {leaf_name(tree, position, root)} has length {leaf.shape[0]}, but "
                f"{leaf_name(tree, first, root)} has {length}.\nAll arrays must share their "
                "leading axis."
            )
    if length is None:
        raise ValueError(
            f"{caller}: {root} holds no array, so it has no leading axis: {short_repr(tree)}.\n"
            "A list of numbers is a tree of static leaves; convert it with np.asarray."
        )
    return length
