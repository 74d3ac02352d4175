"""Every difference between two trees, by path."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jaxtyping

from ._compare import (
    Difference,
    Rules,
    children_and_node_data,
    compare_leaves,
    compare_static,
    describe,
)
from ._leaves import PyTree, add_location, contrast, same_static
from ._nesting import takes_trees
from ._paths import match_by_path
from ._spec import allows_none

_SHOWN = 50


@takes_trees
def tree_diff(
    a: PyTree,
    b: PyTree,
    *,
    rtol: float = 0,
    atol: float = 0,
    containers: bool = True,
    cast: bool = False,
) -> list[Difference]:
    """List every difference between two trees.

    Values match where `|a - b| <= atol + rtol * |b|`, and NaN equals NaN. Against a
    `ShapeDtypeStruct` or a jaxtyping annotation only types are compared, and an annotation's
    named axes must agree across the tree. Torch tensors count as arrays. Large and sharded JAX
    arrays are compared on their devices, so if one spans several hosts, all must make this call.

    Args:
        a: The first tree.
        b: The second tree.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        containers: Whether the types of the nodes must match. If False, leaves are matched by path
            alone, so a restored checkpoint can be compared with a model.
        cast: Compare numbers of different dtypes by value, and do not report their dtypes.

    Returns:
        The differences. An empty list means that the trees match.

    Raises:
        ValueError: A tolerance is negative.
        TypeError: Values are to be compared while they are being traced.

    >>> import numpy as np
    >>> for difference in tree_diff({"w": np.ones(3), "n": 1}, {"w": np.ones(4)}):
    ...     print(difference.kind, difference)
    structure ['n']: only in the first tree
    shape ['w']: shape (3,) vs (4,)
    """
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if not tolerance >= 0:
            raise ValueError(f"tree_diff: {name} must be zero or more, got {tolerance!r}.")
    rules = Rules(rtol, atol, containers, cast)
    found: list[Difference] = []
    deferred = []
    with jaxtyping.jaxtyped("context"):  # type: ignore[attr-defined]
        for item in _walk("", a, b) if containers else match_by_path(a, b):
            if isinstance(item, Difference):
                found.append(item)
                continue
            try:
                found += list(compare_leaves(*item, rules))
            except jaxtyping.AnnotationError:  # "n+1" came before the leaf that binds n
                deferred.append(item)
            except (RuntimeError, ValueError) as error:  # such as a deleted array
                add_location(error, f"tree_diff: tree{item[0]}")
                raise
        for item in deferred:
            try:
                found += list(compare_leaves(*item, rules))
            except jaxtyping.AnnotationError:
                message = "its annotation computes with an axis that no matching leaf has"
                found.append(Difference(item[0], "shape", message))
    return _with_hint(found, a, b) if containers else found


def _with_hint(found: list[Difference], a: PyTree, b: PyTree) -> list[Difference]:
    """If the trees have the same paths in other containers, the first difference says so."""
    first = next((i for i, d in enumerate(found) if d.kind == "structure"), None)
    if first is None or " vs " not in found[first].message:
        return found
    matches = list(match_by_path(a, b))
    if matches and not any(isinstance(match, Difference) for match in matches):
        hint = ". The leaves have the same paths: compare them with containers=False"
        found[first] = dataclasses.replace(found[first], message=found[first].message + hint)
    return found


def assert_tree_matches(
    actual: PyTree,
    expected: PyTree,
    *,
    rtol: float = 0,
    atol: float = 0,
    containers: bool = True,
    cast: bool = False,
) -> None:
    """Check that two trees match, by the rules of `tree_diff`.

    Args:
        actual: The tree to check.
        expected: A tree of values, of `ShapeDtypeStruct`s or of jaxtyping annotations.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        containers: Whether the types of the nodes must match. If False, leaves are matched by path
            alone, so a restored checkpoint can be compared with a model.
        cast: Compare numbers of different dtypes by value, and do not report their dtypes.

    Raises:
        AssertionError: The trees differ. The message lists the differences.
        ValueError: A tolerance is negative.
        TypeError: Values are to be compared while they are being traced.
    """
    __tracebackhide__ = True
    if found := tree_diff(actual, expected, rtol=rtol, atol=atol, containers=containers, cast=cast):
        lines = [f"  {difference}" for difference in found[:_SHOWN]]
        if len(found) > _SHOWN:
            lines.append(f"  ... and {len(found) - _SHOWN} more, which tree_diff lists")
        count = "1 difference" if len(found) == 1 else f"{len(found)} differences"
        raise AssertionError("\n".join([f"{count} (actual vs expected):", *lines]))


def structure_differences(a: PyTree, b: PyTree) -> list[Difference]:
    """The differences that make two treedefs unequal."""
    return [item for item in _walk("", a, b) if isinstance(item, Difference)]


def _walk(path: str, a: PyTree, b: PyTree) -> Iterator[Difference | tuple[str, Any, Any]]:
    """The differences between nodes, and the pairs of leaves."""
    if (a is None and allows_none(b)) or (b is None and allows_none(a)):
        return
    (children_a, data_a), (children_b, data_b) = (
        children_and_node_data(a),
        children_and_node_data(b),
    )
    if data_a is None and data_b is None:
        yield path, a, b
        return
    by_key_a, by_key_b = dict(children_a), dict(children_b)
    same_keys = [key for key, _ in children_a] == [key for key, _ in children_b]
    if type(a) is not type(b):
        if data_a and data_b and a is not None and b is not None:
            first, second = contrast(type(a), type(b), lambda cls: cls.__name__)
        else:
            first, second = contrast(a, b, _name_of)
        yield Difference(path, "structure", f"{first} vs {second}")
        if not by_key_a.keys() & by_key_b.keys():
            return
    elif not same_keys and by_key_a.keys() == by_key_b.keys():
        yield Difference(path, "structure", "the same keys in another order")
    elif not same_static(data_a[1], data_b[1]):
        named = list(_static_fields(path, a, b, [*by_key_a, *by_key_b]))
        yield from named
        if same_keys and not named:
            first, second = contrast(data_a[1], data_b[1])
            yield Difference(path, "static", f"static data {first} vs {second}")

    for position, (key, child) in enumerate(children_a):
        if key in by_key_b:
            other = children_b[position][1] if same_keys else by_key_b[key]
            yield from _walk(f"{path}{key}", child, other)
        else:
            yield Difference(f"{path}{key}", "structure", "only in the first tree")
    for key in by_key_b:
        if key not in by_key_a:
            yield Difference(f"{path}{key}", "structure", "only in the second tree")


def _name_of(x: PyTree) -> str:
    is_container = x is not None and jax.tree_util.is_tree_node(type(x))
    return type(x).__name__ if is_container else describe(x)


def _static_fields(path: str, a: PyTree, b: PyTree, child_keys: list[Any]) -> Iterator[Difference]:
    """Names for what differs in the static data of two nodes of one class."""
    if isinstance(a, Mapping) or not all(hasattr(key, "name") for key in child_keys):
        return  # there is no telling which attributes are children
    if dataclasses.is_dataclass(a):
        names = [field.name for field in dataclasses.fields(a)]
    else:
        names = [*getattr(a, "__dict__", ()), *getattr(b, "__dict__", ())]
    children = {key.name for key in child_keys}
    for name in dict.fromkeys(names):
        if name not in children and not name.startswith("_"):
            yield from compare_static(
                f"{path}.{name}", getattr(a, name, None), getattr(b, name, None)
            )
