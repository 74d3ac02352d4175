"""Trees that JAX cannot flatten: too deep, or with dict keys that it cannot sort.

Both are found before JAX sees the tree. When its flattening fails, it does not give back the levels
of recursion that it had entered, so after one deep tree no Python function can be called any more.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, ParamSpec, TypeVar

import jax

from ._leaves import PyTree

P = ParamSpec("P")
T = TypeVar("T")

MAX_DEPTH = 500  # half of Python's default limit on recursion
_SORTED_BY_JAX = (dict, collections.defaultdict)


class _MixedKeyDict(dict[Hashable, Any]):
    """Stands in for a dict during a call. Its keys are sorted by type and then by `repr`."""

    default_factory: Callable[[], Any] | None = None


_MixedKeyDict.__name__ = "dict"  # messages name the type that the user gave


def _flatten(node: _MixedKeyDict) -> tuple[list[tuple[Any, Any]], Any]:
    keys = tuple(sorted(node, key=lambda key: (type(key).__name__, repr(key))))
    return [(jax.tree_util.DictKey(key), node[key]) for key in keys], (keys, node.default_factory)


def _unflatten(data: tuple[Any, ...], children: list[PyTree]) -> _MixedKeyDict:
    node = _MixedKeyDict(zip(data[0], children, strict=True))
    node.default_factory = data[1]
    return node


jax.tree_util.register_pytree_with_keys(_MixedKeyDict, _flatten, _unflatten)  # type: ignore[arg-type]


def takes_trees(f: Callable[P, T], name: str | None = None) -> Callable[P, T]:
    """Refuse arguments that are too deep, and give `f` stand-ins for dicts with mixed keys."""

    @functools.wraps(f)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        arguments = args, kwargs  # two levels, which do not count towards the depth
        if not has_mixed_keys(arguments, name or f.__name__, depth=-2):
            return f(*args, **kwargs)
        args, kwargs = _convert_dicts(arguments, _stand_in)
        return _convert_dicts(f(*args, **kwargs), _original)

    return wrapper


def children_of(node: PyTree) -> Iterable[PyTree]:
    """The children of a pytree node, in any order."""
    if type(node) in _SORTED_BY_JAX:
        return node.values()
    return node if type(node) in (list, tuple) else jax.tree_util.flatten_one_level(node)[0]


def too_deep(caller: str) -> ValueError:
    return ValueError(
        f"{caller}: the tree is nested more than {MAX_DEPTH} levels deep, or contains itself.\n"
        "Keep the links of a long chain side by side, in a list."
    )


def has_mixed_keys(tree: PyTree, caller: str, depth: int = 0) -> bool:
    """Whether the tree has a dict whose keys cannot be sorted. Raises if it is too deep."""
    if not jax.tree_util.is_tree_node(type(tree)):
        return False
    if depth >= MAX_DEPTH:
        raise too_deep(caller)
    found = _is_unsortable(tree)
    for child in children_of(tree):
        found |= has_mixed_keys(child, caller, depth + 1)
    return found


def unsortable_path(tree: PyTree) -> str:
    """The path of the first dict whose keys cannot be sorted."""
    pairs = jax.tree.leaves_with_path(tree, _is_unsortable)
    return next(jax.tree_util.keystr(path) for path, node in pairs if _is_unsortable(node))


def _is_unsortable(node: PyTree) -> bool:
    try:
        sorted(node if type(node) in _SORTED_BY_JAX else ())
    except TypeError:
        return True
    return False


def _convert_dicts(tree: PyTree, convert: Callable[[Any, list[PyTree]], PyTree]) -> PyTree:
    """Replace each dict by `convert(dict, converted values)`. Parts with no dict are not copied."""
    if _is_dict(tree):
        children, treedef = list(tree.values()), None
    else:
        children, treedef = jax.tree.flatten(tree, is_leaf=lambda node: node is not tree)
    converted = []
    for child in children:
        converted.append(child if child is tree else _convert_dicts(child, convert))
    if treedef is None:
        return convert(tree, converted)
    is_unchanged = all(new is old for new, old in zip(converted, children, strict=True))
    return tree if is_unchanged else jax.tree.unflatten(treedef, converted)


def _is_dict(node: PyTree) -> bool:
    return type(node) in (*_SORTED_BY_JAX, _MixedKeyDict)


def _stand_in(node: dict[Any, Any], values: list[PyTree]) -> _MixedKeyDict:
    """Every dict gets one, so that two trees still have nodes of the same type."""
    return _unflatten((tuple(node), getattr(node, "default_factory", None)), values)


def _original(node: dict[Any, Any], values: list[PyTree]) -> dict[Any, Any]:
    items = dict(zip(node, values, strict=True))
    factory = getattr(node, "default_factory", None)
    return collections.defaultdict(factory, items) if factory else items
