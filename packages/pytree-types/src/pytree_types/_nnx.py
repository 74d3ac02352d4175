"""Keep the state of flax's nnx models when their trees are rebuilt.

An nnx model is a pytree, but its variables are mutable objects, and several places may share one.
Flattening and unflattening gives each place a new variable. So a shared one falls apart, and an
update of the copy never reaches the model. These functions mend both.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import jax

from ._leaves import Leaf, PyTree, is_instance

# For each place that holds a variable, in the order of flattening, the first place that holds the
# same one. It is empty if none is shared.
Ties: TypeAlias = list[int]
Path: TypeAlias = tuple[Any, ...]
Step: TypeAlias = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]
Scan: TypeAlias = Callable[[Step, PyTree, PyTree], tuple[PyTree, PyTree]]

# By the id of each live result of `map_in_place`, the leaf whose value it has.
_sources: dict[int, Leaf] = {}


def is_variable(node: PyTree) -> bool:
    return is_instance(node, "flax.nnx", "Variable")


def is_nnx(node: PyTree) -> bool:
    return is_instance(node, "flax.nnx", "Pytree") or is_variable(node)


def find_ties(*trees: PyTree) -> Ties:
    """The places that share a variable in every one of these trees, which have one structure."""
    if "flax.nnx" not in sys.modules:
        return []
    places = zip(*(_nodes(tree, is_variable) for tree in trees), strict=True)
    first: dict[tuple[int, ...], int] = {}
    ties = [first.setdefault(tuple(map(id, held)), place) for place, held in enumerate(places)]
    return ties if len(first) < len(ties) else []


def tie(tree: PyTree, ties: Ties) -> PyTree:
    """Make a rebuilt tree share its variables as the original did."""
    if not ties:
        return tree
    variables = _nodes(tree, is_variable)
    shared = (variables[place] for place in ties)
    return jax.tree.map(lambda x: next(shared) if is_variable(x) else x, tree, is_leaf=is_variable)


def map_in_place(op: Callable[[Leaf], Leaf], tree: PyTree) -> PyTree:
    """`jax.tree.map` for an `op` that keeps values. Models stay the objects that they are."""

    def replace(leaf: Leaf) -> Leaf:
        new = op(leaf)
        if new is not leaf:  # a scan must not take this for an update
            _sources[id(new)] = _source(leaf)
            weakref.finalize(new, _sources.pop, id(new))
        return new

    def one(node: PyTree) -> PyTree:
        if not is_nnx(node):
            return op(node)
        for variable in _nodes(node, is_variable):
            # A variable of an enclosing trace cannot be set, and is a constant to this one.
            with contextlib.suppress(sys.modules["flax.errors"].TraceContextError):
                variable.set_raw_value(jax.tree.map(replace, variable.get_raw_value()))
        return node

    return jax.tree.map(one, tree, is_leaf=is_nnx)


def _source(leaf: Leaf) -> Leaf:
    return _sources.get(id(leaf), leaf)


def scan_with_state(scan: Scan, f: Step, init: PyTree, xs: PyTree) -> tuple[PyTree, PyTree]:
    """`scan(f, init, xs)`, after which the nnx models in `init` and `xs` have their updates.

    A step works on copies of the models. What it assigns in a layer of `xs` becomes an output of
    the step, and what it assigns in the carry is in the last carry. Both are written to the real
    models after the loops, so a step that is computed again for a gradient changes nothing.
    """
    step = _StatefulStep(f, carry_ties=find_ties(init), x_ties=find_ties(xs))
    while True:
        with contextlib.suppress(_CarryCameApart):
            carry, (ys, x_updates) = scan(step, init, xs)
            break
    _assign(_models_in(xs), dict(zip(step.x_paths, x_updates, strict=True)))
    carry, originals = tie(carry, step.carry_ties), _models_in(init)
    if step.carry_paths:
        final = _read_state(_models_in(carry))
        _assign(originals, {path: _value_of(final[path]) for path in step.carry_paths})
    carry = _replace_models(carry, {position: originals[position] for position in step.handed_on})
    return carry, tie(ys, step.y_ties)


class _CarryCameApart(Exception):
    """Places that shared a variable in `init` do not after a step, so it must be traced again.

    That happens if one model is the first value of both the weights and their running average.
    """


class _StatefulStep:
    """A step that also returns what `f` assigns in `x`. Tracing it fills in the attributes."""

    def __init__(self, f: Step, carry_ties: Ties, x_ties: Ties) -> None:
        self._f, self._x_ties = f, x_ties
        self.carry_ties = carry_ties
        self.y_ties: Ties = []
        self.handed_on: list[int] = []  # the carry's models that `f` returns as the same objects
        self.carry_paths: list[Path] = []  # what it assigns in those
        self.x_paths: list[Path] = []

    def __call__(self, carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        carry, x = tie(carry, self.carry_ties), tie(x, self._x_ties)
        received = _models_in(carry)
        carry_changes, x_changes = _Changes(received), _Changes(_models_in(x))
        carry, y = self._f(carry, x)
        returned = _models_in(carry)
        self._check_ties(_nodes(received, is_variable), _nodes(returned, is_variable))
        pairs = enumerate(zip(received, returned, strict=False))
        self.handed_on = [position for position, (old, new) in pairs if old is new]
        self.carry_paths = [path for path in carry_changes.collect() if path[0] in self.handed_on]
        x_updates = x_changes.collect()
        self.x_paths, self.y_ties = list(x_updates), find_ties(y)
        return carry, (y, list(x_updates.values()))

    def _check_ties(self, before: list[Any], after: list[Any]) -> None:
        if len(before) != len(after):
            return  # the scan will report that the carry has changed its structure
        lasting = find_ties(before, after)
        if lasting != self.carry_ties:
            self.carry_ties = lasting
            raise _CarryCameApart


def _models_in(tree: PyTree) -> list[Any]:
    """The outermost nnx modules and variables of a tree."""
    return _nodes(tree, is_nnx) if "flax.nnx" in sys.modules else []


def _replace_models(tree: PyTree, models: dict[int, Any]) -> PyTree:
    """The tree with other objects at these positions of `_models_in(tree)`."""
    if not models:
        return tree
    new = (models.get(position, old) for position, old in enumerate(_models_in(tree)))
    return jax.tree.map(lambda x: next(new) if is_nnx(x) else x, tree, is_leaf=is_nnx)


class _Changes:
    """Finds what is assigned in some models from now on."""

    def __init__(self, models: list[Any]) -> None:
        self._models = models
        self._before = {path: jax.tree.leaves(item) for path, item in _read_state(models).items()}

    def collect(self) -> dict[Path, Any]:
        """The new values by path. A variable that was added, as by `sow`, is given whole."""
        changed = {}
        for path, item in _read_state(self._models).items():
            if path not in self._before:
                changed[path] = item
            elif _identities(item) != _identities(self._before[path]):
                changed[path] = _value_of(item)
        return changed


def _identities(tree: PyTree) -> list[int]:
    return [id(_source(leaf)) for leaf in jax.tree.leaves(tree)]


def _read_state(models: list[Any]) -> dict[Path, Any]:
    """The variables and bare arrays of these models. A shared one has only its first path."""
    if not models:
        return {}
    nnx = sys.modules["flax.nnx"]
    return dict(nnx.to_flat_state(nnx.state(models)))


def _value_of(item: Any) -> Any:
    return item.get_raw_value() if is_variable(item) else item


def _assign(models: list[Any], values: dict[Path, Any]) -> None:
    """Write what `_Changes` found into other models of the same structure."""
    if values:
        nnx = sys.modules["flax.nnx"]
        nnx.update(models, nnx.from_flat_state(values))


def _nodes(tree: PyTree, wanted: Callable[[PyTree], bool]) -> list[Any]:
    return [node for node in jax.tree.leaves(tree, is_leaf=wanted) if wanted(node)]
