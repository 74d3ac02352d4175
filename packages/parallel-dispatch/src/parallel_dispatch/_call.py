"""One call of a mapped function: its items, its shared arguments and the form of its result."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import math
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytree_types import tree_length, tree_unstack

from ._arrays import (
    REGISTER,
    STACKING_ERRORS,
    PyTree,
    can_stack,
    is_array,
    leaves_of,
    rows_of,
    stack,
)
from ._errors import MapError
from ._options import Options
from ._reach import Guarded, Own, Repeats, generators_in, share_generators
from ._run import Item, Shared, bind
from ._snapshots import CopyPolicy, is_immutable, is_passive, protected, read_ahead


class Call:
    """`f(*args, **kwargs)`, split into the arguments that are mapped and those that are shared."""

    is_live = False  # whether the caller runs on meanwhile, and may change what later items reach
    revision = 0  # rises when it may have done so, and when `own_generators` changes

    def __init__(
        self,
        f: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        options: Options,
        lazy: bool,
        copy_policy: CopyPolicy,
    ) -> None:
        self.f, self.options, self.lazy, self.copy_policy = f, options, lazy, copy_policy
        self.argnums = _positions(options, len(args))
        if options.key is not None and "key" in kwargs:
            raise TypeError("key= is given both to the map and to the call. Drop one of them.")
        unmapped = [None if i in self.argnums else arg for i, arg in enumerate(args)]
        self.shared = Shared(unmapped, kwargs, options.key)
        self.mapped = [args[i] for i in self.argnums]
        self.by_axis = [self._is_mapped_by_axis(args[i], i) for i in self.argnums]
        # Whether each mapped argument is safe to read ahead in as it stands.
        self._is_protected = [not lazy and not isinstance(x, Sized) for x in self.mapped]
        self._sharing: set[int] = set()  # the positions where items were seen to share a generator
        for i, by_axis in enumerate(self.by_axis):
            if self._is_protected[i] and not by_axis:  # for its length, if it fits in memory
                source = iter(self.mapped[i])
                source = source if is_passive(source) else self._watched(self.argnums[i], source)
                self.mapped[i] = read_ahead(source, copy_policy)
        self.length = self._common_length()

    def read_all(self) -> None:
        """Turn each mapped iterable into a list, however large it is."""
        for i, (value, by_axis) in enumerate(zip(self.mapped, self.by_axis, strict=True)):
            if not by_axis:
                self.mapped[i] = list(protected(value, "always"))
        self.length = self._common_length()

    def name(self, position: int | str) -> str:
        """An argument, for a message."""
        if isinstance(position, str):
            return f"argument {position!r}"
        try:
            parameter = list(inspect.signature(self.f).parameters.values())[position]
        except (TypeError, ValueError, IndexError):
            return f"argument {position}"
        named = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        return f"argument {position}" + f" ({parameter.name!r})" * named

    def unmapped(self) -> Iterator[tuple[int | str, Any]]:
        """The position or keyword of each shared argument, and its value."""
        yield from ((i, x) for i, x in enumerate(self.shared.args) if i not in self.argnums)
        yield from self.shared.kwargs.items()

    @property
    def has_shared(self) -> bool:
        args, kwargs, key = self.shared
        return len(args) > len(self.argnums) or bool(kwargs) or key is not None

    def is_traced(self) -> bool:
        trees = [self.shared, *itertools.compress(self.mapped, self.by_axis)]
        return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves_of(trees))

    def has_iterator(self) -> bool:
        pairs = zip(self.mapped, self.by_axis, strict=True)
        return not all(by_axis or isinstance(x, Sized) for x, by_axis in pairs)

    def lent_columns(self) -> list[int]:
        """The places in an item where threads would get objects that a source can still change."""
        if self.copy_policy != "if_reused":
            return []
        pairs = enumerate(zip(self.mapped, self.by_axis, strict=True))
        return [i for i, (x, by_axis) in pairs if not (by_axis or is_passive(x))]

    @property
    def may_share_generators(self) -> bool:
        """Whether every item runs here and in order, and so draws what it would in the loop."""
        options = self.options
        is_one_thread = options.backend == "threads" and options.workers == 1
        return (options.backend == "serial" or is_one_thread) and options.checkpoint is None

    @functools.cached_property
    def own_generators(self) -> Own | None:
        """Which random generators an item may draw from, or None if there is no need to check."""
        if self.may_share_generators:
            return None
        for position, items in zip(self.argnums, self.mapped, strict=True):
            if type(items) in (list, tuple) and share_generators(items):
                self._sharing.add(position)
        # A checkpoint would take captured generators for counters, and miss a change of their seed.
        count = self.length if self.length and self.options.checkpoint is None else math.inf
        if not (self._sharing or generators_in([self.f, self.shared], count)):
            return None
        return Own([x for x in self.argnums if x not in self._sharing], count)

    def _watched(self, position: int, source: Iterable[Any]) -> Iterator[Any]:
        """A source's items. Once two hold one generator, `own_generators` leaves them out."""
        items, repeats = iter(source), Repeats()
        for item in items:
            generators = {} if is_immutable(item) else generators_in(item)
            if repeats.add(generators):
                self._sharing.add(position)
                vars(self).pop("own_generators", None)
                self.revision += 1
            yield item
            if not generators or position in self._sharing:
                break
        for item in items:  # `yield from` would close the caller's generator
            yield item

    def guarded(self) -> Callable[..., Any]:
        """The function, made to raise if it draws from a random generator that items share."""
        return self.f if self.own_generators is None else Guarded(self.f, self.own_generators)

    def likely_mistakes(self) -> Iterator[str]:
        """Warnings about shared arguments."""
        matching = []
        for position, value in self.unmapped():
            if is_array(value) and value.shape[:1] == (self.length,) != (1,):
                matching.append(self.name(position))
        if matching:
            yield (
                f"The leading axis of {' and '.join(matching)} has the mapped length, "
                f"{self.length}, but is not mapped: every item gets the whole array. To map it, "
                "pass it by position and add it to map_argnums. To share it without this warning, "
                "bind it with functools.partial."
            )

    def items(self) -> Iterator[Item]:
        """The items, each as it was when its source yielded it, except in `lent_columns`."""
        columns = []
        for i, x in enumerate(self.mapped):
            if self.by_axis[i]:
                columns.append(rows_of(x))
            elif self._is_protected[i] or type(x) in (list, tuple, range):
                columns.append(iter(x))
            else:
                watched = self._watched(self.argnums[i], x)
                columns.append(watched if is_passive(x) else protected(watched, self.copy_policy))
        if len(columns) > 1 and self.has_iterator():
            return self._zip_checked(columns)
        return zip(*columns, strict=True)

    def collect(self, results: list[Any]) -> Any:
        """The results as a list, or stacked if the first mapped argument is an array or a tree."""
        if not self.by_axis[0] or self.options.on_error == "return":
            return results
        if not results:
            return self._no_results()
        try:
            return stack(results)
        except STACKING_ERRORS as error:
            misfits = (i for i, x in enumerate(results) if not can_stack([results[0], x]))
            index = next(misfits, len(results) - 1)
            raise MapError(
                f"The result of item {index} cannot be stacked with that of item 0: {error}\n"
                "Map over a list to get a list. The results are in this error's .results."
                + f"\n{REGISTER}"
                * any(map(dataclasses.is_dataclass, leaves_of(results[0]))),
                index,
                dict(enumerate(results)),
            ) from error

    def _is_mapped_by_axis(self, value: object, position: int) -> bool:
        if type(value) in (list, tuple, range) or isinstance(value, Iterator):
            return False
        if is_array(value) or jax.tree_util.is_tree_node(type(value)):
            return True
        if isinstance(value, Iterable) and not isinstance(value, (str, bytes)):
            return False
        raise TypeError(
            f"Cannot map over {self.name(position)}, which is {reprlib.repr(value)}. Pass a list, "
            "an iterator, an array or a pytree of arrays, or choose another with map_argnums."
            + f" {REGISTER}"
            * dataclasses.is_dataclass(value)
        )

    def _common_length(self) -> int | None:
        lengths = {}
        for position, value, by_axis in zip(self.argnums, self.mapped, self.by_axis, strict=True):
            if by_axis:
                try:
                    lengths[position] = tree_length(value)
                except ValueError as error:
                    raise ValueError(f"Cannot map over {self.name(position)}: {error}") from None
            elif isinstance(value, Sized):
                lengths[position] = len(value)
        if len(set(lengths.values())) > 1:
            found = ", ".join(f"{self.name(i)} has {n}" for i, n in lengths.items())
            raise ValueError(f"The mapped arguments must have one length, but {found}.")
        return next(iter(lengths.values()), None)

    def _zip_checked(self, columns: list[Iterator[Any]]) -> Iterator[Item]:
        end = object()
        for count, item in enumerate(itertools.zip_longest(*columns, fillvalue=end)):
            for position, value in zip(self.argnums, item, strict=True):
                if value is end:
                    raise ValueError(
                        f"The mapped arguments must have one length, but {self.name(position)} "
                        f"ended after {count} items and another went on."
                    )
            yield item

    def _no_results(self) -> PyTree:
        """Stacked results with no rows, in the shapes that `f` would return."""

        def one_row(x: PyTree) -> Any:
            return jnp.zeros((1, *x.shape[1:]), jax.typeof(x).dtype) if is_array(x) else x

        def first() -> Any:
            item = tuple(tree_unstack(jax.tree.map(one_row, tree))[0] for tree in self.mapped)
            return bind(self.f, self.argnums, lambda: self.shared)(0, item)

        try:
            shapes = jax.eval_shape(first)
        except Exception:  # f is not traceable, so nothing tells what it would return
            return np.empty(0)
        return jax.tree.map(lambda x: jnp.zeros((0, *x.shape), x.dtype), shapes)


def _positions(options: Options, count: int) -> tuple[int, ...]:
    given = f"map_argnums={options.map_argnums!r}"
    if not all(-count <= i < count for i in options.argnums):
        raise ValueError(
            f"{given} is out of range for a call with {count} positional argument(s). "
            "Mapped arguments must be passed by position."
        )
    positions = tuple(int(i) % count for i in options.argnums)
    if len(set(positions)) < len(positions):
        raise ValueError(f"{given} names one argument twice.")
    return positions
