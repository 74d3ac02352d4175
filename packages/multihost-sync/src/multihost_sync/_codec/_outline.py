"""A value as a flat table of paths, for finding where two hosts differ."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from . import _format as f
from . import _stdlib
from ._encode import attributes
from ._fingerprint import Fingerprinter, fingerprint
from ._format import PyTree, TreeNode
from ._names import label


class Entry(NamedTuple):
    digest: bytes  # of this node alone, without its children
    words: str | None  # stands in for a value that cannot be shown
    value: Any = None


def outline(value: PyTree) -> dict[str, Entry]:
    """An entry for every node and leaf of `value`, by path."""
    recorder = _Recorder()

    def walk(node: TreeNode, path: str) -> Iterator[tuple[str, Entry]]:
        if not isinstance(node, list):
            yield path, Entry(fingerprint(node), None, node)
            return
        tag, original = node[0], recorder.originals.get(id(node), (node, None))[1]
        if tag in (f.LOCAL, f.NAMED, f.ENUM):
            words = " ".join(part for part in node[1:] if isinstance(part, str))
            if isinstance(node[-1], bytes):
                words += f" #{node[-1].hex()[:8]}"
            yield path, Entry(_digest(node), words if tag != f.ENUM else repr(original))
        elif tag < f.LIST or (tag == f.STDLIB and _stdlib.BY_NAME[node[1]].atomic):
            yield path, Entry(fingerprint(original), None, original)
        elif tag in (f.SET, f.FROZENSET) and not any(isinstance(x, list) for x in node[3]):
            yield path, Entry(fingerprint(original), None, original)  # its members have no places
        else:
            words = f"a {label(type(original)).partition(':')[2]}"
            if tag == f.OBJECT:
                words = node[1]
            elif tag == f.CUSTOM:
                words += f" with static data #{node[1][1].hex()[:8]}"
            keys = node[2]
            if tag == f.DICT:
                keys = recorder.order(original)
            elif tag == f.ORDERED_DICT:
                keys = list(original)
                words += f" of {keys}"
            yield path, Entry(_digest([*node[:2], words]), words)
            for index, child in enumerate(node[3]):
                step = f.step(tag, keys, index)
                # The contents of a `deque`, say, share its path, and must not replace its entry.
                yield from itertools.islice(walk(child, path + step), 0 if step else 1, None)

    return dict(walk(recorder.node(value, 0), ""))


def jax_arrays(
    tree: PyTree, prefix: str = "", inside: tuple[int, ...] = ()
) -> Iterator[tuple[str, jax.Array]]:
    """The JAX arrays in `tree` by path, also those in the holders that JAX takes for leaves.

    `inside` has the ids of the holders around `tree`, since one may refer back to itself.
    """
    for steps, leaf in jax.tree.leaves_with_path(tree, is_leaf=_has_unsortable_keys):
        path = prefix + jax.tree_util.keystr(steps)
        if isinstance(leaf, jax.Array):
            yield path, leaf
        elif id(leaf) not in inside:
            for step, part in _parts(leaf):
                yield from jax_arrays(part, path + step, (*inside, id(leaf)))


def _has_unsortable_keys(value: object) -> bool:
    """Whether this is a dict that JAX refuses to flatten, such as one with enums as keys."""
    try:
        if type(value) is dict:
            sorted(value)
    except TypeError:
        return True
    return False


def _parts(leaf: Any) -> list[tuple[str, object]]:
    """What a holder holds, with each part's step in a path, in the same order on every host."""
    if dataclasses.is_dataclass(type(leaf)):
        return [(f".{name}", item) for name, item in attributes(leaf).items()]
    if (holder := _stdlib.BY_CLASS.get(type(leaf))) and not holder.atomic:
        return sorted(holder.split(leaf).items())
    if type(leaf) is functools.partial:
        return [(f".{name}", getattr(leaf, name)) for name in ("func", "args", "keywords")]
    if type(leaf) is dict:
        return [(f"[{key!r}]", leaf[key]) for key in sorted(leaf, key=repr)]
    return []


def _digest(node: TreeNode) -> bytes:
    return hashlib.sha256(f.pack(node)).digest()


class _Recorder(Fingerprinter):
    """Remembers which value each piece of the structure came from."""

    def __init__(self) -> None:
        super().__init__(lambda: None)
        self.originals: dict[
            int, tuple[Any, Any]
        ] = {}  # by the node's id, which holding it keeps valid

    def node(self, value: PyTree, depth: int) -> Any:
        node = super().node(value, depth)
        self.originals[id(node)] = node, value
        return node
