"""Elements, bytes and parameters, as exact ints."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._leaves import PyTree, has_shape_dtype, is_array, is_instance
from ._nesting import MAX_DEPTH, children_of, too_deep
from ._nnx import is_nnx


@dataclasses.dataclass(frozen=True)
class SizeBytes:
    """A number of elements and the bytes that they take. Supports `+`, `-`, `sum` and `* int`.

    Attributes:
        size: The number of elements.
        bytes: The number of bytes.

    >>> print(sum([SizeBytes(1000, 4000), SizeBytes(500, 1000)]))
    1,500 (5.0 kB)
    """

    size: int = 0
    bytes: int = 0

    def __add__(self, other: SizeBytes) -> SizeBytes:
        if not isinstance(other, SizeBytes):
            return NotImplemented
        return SizeBytes(self.size + other.size, self.bytes + other.bytes)

    def __radd__(self, other: int) -> SizeBytes:
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: SizeBytes) -> SizeBytes:
        return self + other * -1 if isinstance(other, SizeBytes) else NotImplemented

    def __mul__(self, count: int) -> SizeBytes:
        if not isinstance(count, (int, np.integer)):
            return NotImplemented
        return SizeBytes(self.size * int(count), self.bytes * int(count))

    __rmul__ = __mul__

    def __bool__(self) -> bool:
        return bool(self.size or self.bytes)

    def __str__(self) -> str:
        return f"{self.size:,} ({format_bytes(self.bytes)})"

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


def format_bytes(count: float, *, binary: bool = False) -> str:
    """Return a number of bytes as text for people to read.

    Args:
        count: The number of bytes.
        binary: Use powers of 1024 (KiB, MiB) in place of powers of 1000 (kB, MB).

    Raises:
        TypeError: `count` is not a number.

    >>> format_bytes(999), format_bytes(4 * 10**12), format_bytes(3 * 2**29, binary=True)
    ('999 B', '4.0 TB', '1.5 GiB')
    """
    number = np.asarray(count).item() if is_array(count) and not np.ndim(count) else count
    if not isinstance(number, (int, float)):
        raise TypeError(f"format_bytes: count must be a number of bytes, got {count!r}.")
    if isinstance(number, float) and not math.isfinite(number):
        return f"{number} B"
    base, prefixes, unit = (1024, "KMGTPEZY", "iB") if binary else (1000, "kMGTPEZY", "B")
    value = abs(Fraction(number))
    if round(value) < base:
        return f"{round(number)} B"
    # The unit is chosen after rounding, so 999,999 is 1.0 MB and not 1000.0 kB.
    for prefix in prefixes:  # noqa: B007
        value /= base
        if (tenths := round(value * 10)) < base * 10:
            break
    return f"{'-' if number < 0 else ''}{tenths // 10:,}.{tenths % 10} {prefix}{unit}"


def tree_size(tree: PyTree, *, resident: bool = False) -> SizeBytes:
    """Count the elements and bytes of a tree's arrays, concrete or abstract.

    An array at several leaves counts once. A `ShapeDtypeStruct` describes an array without being
    one, so it counts at every leaf.

    Args:
        tree: A pytree, or an equinox, flax or haliax model.
        resident: Sum over devices, so that an array replicated on eight counts eight times.

    Returns:
        The totals.

    Raises:
        ValueError: `resident` is set during a trace, where shardings are not known.

    >>> tree_size({"w": jnp.zeros((4, 8)), "q": jax.ShapeDtypeStruct((1024,), jnp.int4)})
    SizeBytes(size=1056, bytes=640)
    """
    size = nbytes = 0
    for leaf in _arrays(tree, False, "tree_size"):
        if type(leaf) is np.ndarray:
            elements, copies = leaf.size, 1
        elif resident:
            elements, copies = _shard_size_and_count(leaf)
        else:
            elements, copies = _elements(leaf.shape), 1
        size += elements * copies
        nbytes += (elements * _bits(leaf.dtype) + 7) // 8 * copies
    return SizeBytes(size, nbytes)


def _shard_size_and_count(leaf: Any) -> tuple[int, int]:
    if isinstance(leaf, jax.core.Tracer):
        raise ValueError(
            "tree_size: resident=True needs shardings, which are not known while tracing. "
            "Call it outside jit, on arrays or on ShapeDtypeStructs with shardings."
        )
    sharding = getattr(leaf, "sharding", None)
    if sharding is None:
        return _elements(leaf.shape), 1
    return _elements(sharding.shard_shape(leaf.shape)), sharding.num_devices


def count_params(model: PyTree, *, trainable_only: bool = True) -> int:
    """Return the number of parameters of a model. Tied arrays count once.

    Args:
        model: A pytree, or an equinox, flax or haliax model.
        trainable_only: Count only floating and complex arrays that their library does not mark as
            state: an `nnx.Param`, linen's `"params"` collection, or anything outside equinox's
            `State` and `StateIndex`. Otherwise every array counts.

    Raises:
        TypeError: `model` is an unbound linen module, which holds no arrays.

    >>> count_params({"w": np.zeros((3, 4)), "b": np.zeros(4), "step": np.int32(0)})
    16
    """
    arrays = _arrays(model, trainable_only, "count_params")
    if trainable_only:
        arrays = [x for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]
    return sum(_elements(x.shape) for x in arrays)


def _elements(shape: tuple[int, ...]) -> int:
    return math.prod(map(int, shape))


@functools.cache
def _bits(dtype: np.dtype) -> int:
    if dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.number):
        return jax.dtypes.itemsize_bits(dtype)
    return dtype.itemsize * 8


def _arrays(tree: PyTree, trainable_only: bool, caller: str) -> list[Any]:
    """Each distinct array of the tree, and each leaf that describes one."""
    arrays: dict[int, Any] = {}  # by id
    descriptions: list[Any] = []
    # To look up a type is far quicker than to examine a node, so the common ones are known.
    array_types: set[type] = {np.ndarray}
    plain_containers = (list, tuple) if trainable_only else (list, tuple, dict)

    def visit(nodes: Iterable[PyTree], depth: int) -> None:
        if depth > MAX_DEPTH:
            raise too_deep(caller)
        for node in nodes:
            if type(node) in array_types:
                arrays[id(node)] = node
            elif type(node) in plain_containers:
                visit(children_of(node), depth + 1)
            elif type(node) is jax.ShapeDtypeStruct:
                descriptions.append(node)
            elif (parts := _parts(node, trainable_only)) is not None:
                visit(parts, depth + 1)
            elif isinstance(node, (np.ndarray, jax.Array, jax.Ref)):
                array_types.add(type(node))
                arrays[id(node)] = node
            elif has_shape_dtype(node):
                descriptions.append(node)

    if is_instance(tree, "flax.linen", "Module"):
        if tree.scope is None:
            raise TypeError(
                f"{type(tree).__name__} is a linen module, which holds no arrays. Pass its "
                "variables: model.init(key, x), or jax.eval_shape(model.init, key, x)."
            )
        tree = tree.variables
    visit([tree], 0)
    return [*arrays.values(), *descriptions]


def _parts(node: PyTree, trainable_only: bool) -> Iterable[PyTree] | None:
    """What counts of a node's contents, or None for a leaf."""
    if is_nnx(node):
        # nnx's own traversal knows shared variables, cycles and modules that are no pytree.
        nnx = sys.modules["flax.nnx"]
        return jax.tree.leaves(nnx.state({"node": node}, nnx.Param if trainable_only else ...))
    if trainable_only and (part := _trainable_part(node)) is not node:
        return [part]
    return children_of(node) if jax.tree_util.is_tree_node(type(node)) else None


def _trainable_part(node: PyTree) -> Any:
    if is_instance(node, "equinox.nn", "State") or is_instance(node, "equinox.nn", "StateIndex"):
        return ()
    if is_instance(node, "flax.training.train_state", "TrainState"):
        return node.params
    is_linen_variables = (
        isinstance(node, Mapping)
        and "params" in node
        and all(isinstance(collection, Mapping) for collection in node.values())
    )
    return node["params"] if is_linen_variables else node
