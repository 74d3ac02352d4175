"""Refusing draws from one random generator that all items share.

In the loop, each item's draws follow those of the item before it. Workers would repeat them, threads
would mix them up, and a resumed sweep would skip some. A generator that no item draws from is harmless,
so the test is whether its state changes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from .._errors import SharedStateError
from ._contents import Contents, is_global_state
from ._modules import qualified_name
from ._walk import Skim, Walk

_KINDS = {
    ("numpy", "Generator"),
    ("numpy", "RandomState"),
    ("numpy", "BitGenerator"),
    ("numpy", "SeedSequence"),
    ("random", "Random"),
    ("torch", "Generator"),
    ("flax", "RngStream"),
}

_REMEMBERED = 4096  # generators, so that an endless source does not fill the memory

Generators = dict[int, object]  # by id


@functools.lru_cache(maxsize=1024)
def _is_generator(cls: type) -> bool:
    return any((str(x.__module__).partition(".")[0], x.__name__) in _KINDS for x in cls.__mro__)


def _are_distinct(values: Collection[object]) -> bool:
    return len(set(map(id, values))) == len(values)


class _Search(Skim):
    def __init__(self, items: float) -> None:
        super().__init__()
        self._items = items
        self.found: Generators = {}

    def take_apart(self, value: Any) -> Contents:
        if _is_generator(type(value)) and not is_global_state(value):  # type: ignore[arg-type]
            self.found[id(value)] = value
            return Contents("generator")
        is_long = type(value) in (list, tuple) and len(value) >= self._items
        if is_long and all(map(_is_generator, set(map(type, value)))) and _are_distinct(value):
            return Contents("one generator for each item")
        return super().take_apart(value)


def generators_in(value: object, items: float = math.inf) -> Generators:
    """The random generators that a value holds, or that its code reaches.

    It leaves out a list that has one for each of `items` items.
    """
    search = _Search(items)
    search.reach([search.of(value)])
    return search.found


class Repeats:
    """Notices when a generator of an earlier item turns up again."""

    def __init__(self) -> None:
        self._recent: Generators = {}

    def add(self, generators: Generators) -> bool:
        """Take in one item's generators, and tell whether another item had any of them."""
        is_repeat = any(key in self._recent for key in generators)
        self._recent |= generators
        while len(self._recent) > _REMEMBERED:
            del self._recent[next(iter(self._recent))]
        return is_repeat


def share_generators(items: Sequence[object]) -> bool:
    """Whether two items hold one generator. If the first and the last have none, none is read."""
    if len(items) < 2 or not generators_in([items[0], items[-1]]):
        return False
    return any(map(Repeats().add, map(generators_in, items)))


class Own(NamedTuple):
    """Which generators are an item's own."""

    arguments: Collection[int | str] = ()  # those in these positions and keywords
    items: float = math.inf  # those in a list that has this many


class Guarded:
    """Calls `f`, and raises if it drew from a generator that is not its own."""

    def __init__(self, f: Callable[..., Any], own: Own) -> None:
        self.f, self.own = f, own

    @functools.cached_property
    def _reached(self) -> Generators:
        return generators_in(self.f, self.own.items)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        shared = [
            x
            for position, x in (*enumerate(args), *kwargs.items())
            if position not in self.own.arguments
        ]
        generators = self._reached | generators_in(shared, self.own.items)
        states = [(generator, Walk().digest(generator)) for generator in generators.values()]
        result = self.f(*args, **kwargs)
        for generator, state in states:
            if Walk().digest(generator) != state:
                raise SharedStateError(
                    "An item drew from a random generator that all items share, a "
                    f"{qualified_name(type(generator))}, so the draws would not be those of the plain "
                    "loop.\nGive each item its own: map over rng.spawn(n) or over seeds, or pass "
                    "key=jax.random.key(seed) to the map."
                )
        return result
