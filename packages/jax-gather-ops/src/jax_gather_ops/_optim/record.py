"""Keep what this package records inside another optimiser's state, without moving its leaves.

The record is one more field, `missed`, of the first named tuple in the state that holds anything.
Every other path stays, so a checkpoint with a record and one without differ only in that key.
"""

from __future__ import annotations

import collections
import functools
from typing import Any, NamedTuple

import jax
from jax import Array
from jaxtyping import PyTree

from .missed_steps import Backlog


class Record(NamedTuple):
    """What is kept beside an optimiser's own state. This is a stored format.

    Attributes:
        steps: The number of steps taken, as uint32, which seeds stochastic rounding.
        v1: The backlog of each parameter that can miss steps, by its place among the leaves. The
            field's name is the format's version.
    """

    steps: Array
    v1: dict[str, Backlog]


class _Boxed(NamedTuple):
    """Holds the record of a state that has no named tuple."""

    state: PyTree


class _Extended:
    """Marks a named tuple that has been given the field `missed`."""

    __slots__ = ()
    original: type


def attach(state: PyTree, record: Record | None) -> PyTree:
    """`state` with `record` in it."""
    if record is None:
        return state
    nodes, structure = jax.tree.flatten(state, is_leaf=_is_named_tuple)
    named = [i for i, node in enumerate(nodes) if _is_named_tuple(node)]
    if not named:
        return _extend(_Boxed(state), record)
    place = next((i for i in named if nodes[i]), named[0])
    nodes[place] = _extend(nodes[place], record)
    return jax.tree.unflatten(structure, nodes)


def detach(state: PyTree) -> tuple[PyTree, Record | None]:
    """The state as it was before `attach`, and its record or None."""
    nodes, structure = jax.tree.flatten(state, is_leaf=_is_named_tuple)
    for place, node in enumerate(nodes):
        if isinstance(node, _Extended):
            *fields, record = nodes[place]
            nodes[place] = fields[0] if node.original is _Boxed else node.original(*fields)
            return jax.tree.unflatten(structure, nodes), record
    return state, None


def has_record(node: PyTree) -> bool:
    """Whether this very node holds a record."""
    return isinstance(node, _Extended)


def _is_named_tuple(node: PyTree) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _extend(node: Any, record: Record) -> Any:
    original: Any = type(node)
    return _extended(original)(*node, record)


@functools.cache
def _extended(original: Any) -> type:
    """A subclass of a named tuple, with the field `missed` added."""

    def reduce(self: Any) -> Any:
        return _extend, (original(*self[:-1]), self[-1])

    fields = collections.namedtuple(original.__name__, [*original._fields, "missed"])  # type: ignore[misc]
    members = {"__slots__": (), "__reduce__": reduce, "original": original}
    return type(original.__name__, (fields, original, _Extended), members)
