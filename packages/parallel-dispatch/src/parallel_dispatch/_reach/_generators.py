"""Refusing draws from one random generator that all items share.

In the loop, each item's draws follow those of the item before it. Workers would repeat them, threads
would mix them up, and a resumed sweep would skip some. A generator that no item draws from is harmless,
so the test is whether its state changes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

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

Generators = dict[int, object]  # by id


@functools.lru_cache(maxsize=1024)
def _is_generator(cls: type) -> bool:
    return any((str(x.__module__).partition(".")[0], x.__name__) in _KINDS for x in cls.__mro__)


class _Search(Skim):
    def __init__(self) -> None:
        super().__init__()
        self.found: Generators = {}

    def take_apart(self, value: Any) -> Contents:
        if _is_generator(type(value)) and not is_global_state(value):  # type: ignore[arg-type]
            self.found[id(value)] = value
            return Contents("generator")
        return super().take_apart(value)


def generators_in(value: object) -> Generators:
    """The random generators that a value holds, or that its code reaches."""
    search = _Search()
    search.reach([search.of(value)])
    return search.found


class Watch:
    """Notes the states of some generators."""

    def __init__(self, generators: Generators) -> None:
        self._states = [(x, Walk().digest(x)) for x in generators.values()]

    def check(self) -> None:
        for generator, state in self._states:
            if Walk().digest(generator) != state:
                raise SharedStateError(
                    f"An item drew from a random generator that all items share, a "
                    f"{qualified_name(type(generator))}, so the draws would not be those of the plain "
                    "loop.\nGive each item its own: map over rng.spawn(n) or over seeds, or pass "
                    "key=jax.random.key(seed) to the map."
                )


class Guarded:
    """Calls `f`, and raises if it drew from a generator, except in the positions `own`."""

    def __init__(self, f: Callable[..., Any], own: Collection[int | str]) -> None:
        self.f, self.own = f, own

    @functools.cached_property
    def _reached(self) -> Generators:
        return generators_in(self.f)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        shared = [
            x for position, x in (*enumerate(args), *kwargs.items()) if position not in self.own
        ]
        watch = Watch(self._reached | generators_in(shared))
        result = self.f(*args, **kwargs)
        watch.check()
        return result
