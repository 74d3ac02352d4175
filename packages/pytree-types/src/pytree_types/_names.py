"""Keep what libraries record for each axis true when leading axes come and go.

That is the axis names of haliax, and the sharding metadata of flax.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ._leaves import Leaf, PyTree, has_axes, is_instance, is_named_array
from ._nnx import find_ties, is_variable, tie

Names = tuple[str, ...]
_NNX_SHARDINGS = ("out_sharding", "optimizer_sharding")


def drop_names(tree: PyTree, removed: int, added: int = 0) -> PyTree:
    """Forget the first `removed` axes, which `added` unnamed and unsharded ones replace."""
    return _update(
        tree, lambda _, names, unnamed: names[max(0, removed - unnamed) :], removed, added
    )


def drop_scanned_axis(xs: PyTree) -> PyTree:
    """Give `xs` the names that fit one step's slice of it.

    Sharding metadata with fewer entries than axes is kept: `jax.vmap` stacks arrays without
    updating it, so it describes one slice already.
    """

    def one(x: Leaf) -> Leaf:
        if not _is_box(x):
            return x
        specs = _sharding_metadata(x).values()
        entries = max((len(getattr(spec, "spec", spec)) for spec in specs), default=0)
        is_short = any(has_axes(leaf) and leaf.ndim > entries for leaf in jax.tree.leaves(x))
        return x if is_short and not is_named_array(x) else drop_names(x, 1)

    return jax.tree.map(one, xs, is_leaf=_is_box)


def name_axis(tree: PyTree, name: str | None) -> PyTree:
    """Record a new leading axis. It is not sharded, and haliax arrays call it `name`."""

    def rename(path: str, names: Names, unnamed: int) -> Names:
        if name is None:
            return names
        if name in names or unnamed > 1:
            cause = "has an axis of that name" if name in names else "has an unnamed axis"
            raise ValueError(
                f"axis_name is {name!r}, but tree{path} already {cause}.\n"
                "Give each stacked axis a name of its own."
            )
        return name, *names

    return _update(tree, rename, 0, 1)


def first_annotated(tree: PyTree) -> str | None:
    """The path of the first array that has axis names or sharding metadata."""
    for path, node in jax.tree.leaves_with_path(tree, _is_box):
        if is_named_array(node) or _sharding_metadata(node):
            return jax.tree_util.keystr(path)
    return None


def _is_box(node: PyTree) -> bool:
    return (
        is_named_array(node)
        or is_variable(node)
        or is_instance(node, "flax.core.meta", "Partitioned")
    )


def _sharding_metadata(node: PyTree) -> dict[str, Any]:
    """The fields of a flax box that hold an entry for each axis, by name."""
    fields = {}
    if is_variable(node):
        fields = {key: node.get_metadata().get(key) for key in _NNX_SHARDINGS}
    elif is_instance(node, "flax.core.meta", "Partitioned"):
        fields = {"names": node.names}
    return {key: spec for key, spec in fields.items() if spec}


def _update(
    tree: PyTree, rename: Callable[[str, Names, int], Names], removed: int, added: int
) -> PyTree:
    """`rename` gets a haliax array's path, its names and its number of unnamed leading axes."""
    if "haliax" not in sys.modules and "flax" not in sys.modules:
        return tree

    def one(path: tuple[Any, ...], x: Leaf) -> Leaf:
        if is_named_array(x) and has_axes(x.array):
            names = tuple(x.axis_names)
            names = rename(jax.tree_util.keystr(path), names, x.array.ndim - len(names))
            return type(x).tree_unflatten(names, (x.array,))
        old = _sharding_metadata(x)
        if not old or not any(map(has_axes, jax.tree.leaves(x))):
            return x
        new = {key: _shift(spec, removed, added) for key, spec in old.items()}
        if not is_variable(x):
            return x.replace(**new)
        x = jax.tree.map(lambda leaf: leaf, x)  # a copy, as a variable is mutable
        x.set_metadata(**new)
        return x

    return tie(jax.tree.map_with_path(one, tree, is_leaf=_is_box), find_ties(tree))


def _shift(spec: Sequence[Any] | jax.P | jax.NamedSharding, removed: int, added: int) -> Any:
    if isinstance(spec, jax.NamedSharding):
        return spec.update(spec=_shift(spec.spec, removed, added))
    entries = (*[None] * added, *tuple(spec)[removed:])
    return jax.P(*entries) if isinstance(spec, jax.P) else entries
