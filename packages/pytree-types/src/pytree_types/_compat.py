"""Every use of an interface that its library does not promise to keep."""

from __future__ import annotations

import dataclasses
import gc
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Registration = tuple[str, dict[str, Any]]  # a function of jax.tree_util, and its keyword arguments


def under_staging_trace() -> bool:
    """Whether JAX is recording operations into a jaxpr, as it does under `jit`."""
    from jax.extend import core  # slow to import

    return core.unsafe_am_i_under_a_jit_DO_NOT_USE()


def einsum_with(
    dot_general: Callable[..., jax.Array], *arguments: Any, **options: Any
) -> jax.Array:
    """`jnp.einsum(*arguments, **options)`, with `dot_general` in place of `lax.dot_general`."""
    was_disabled = jax.config.jax_disable_jit  # type: ignore[attr-defined]

    def contract(*args: Any, **kwargs: Any) -> jax.Array:
        with jax.disable_jit(was_disabled):
            return dot_general(*args, **kwargs)

    # jnp.einsum's inner jit would keep `dot_general`, and so its arrays, in a cache key.
    with jax.disable_jit():
        return jnp.einsum(*arguments, _dot_general=contract, **options)


def pytree_registration(cls: type) -> Registration | None:
    """The call that registers a copy of this class as a pytree, or None if it is not one."""
    # JAX has no way to ask. But its registry shows each entry to the garbage collector: the class
    # twice, and then its two functions, or for a dataclass the names of its fields.
    held = gc.get_referents(jax.tree_util.default_registry)
    starts = [i + 2 for i, (a, b) in enumerate(itertools.pairwise(held)) if a is cls and b is cls]
    if not starts:
        return None
    entry = held[starts[0] :]
    is_dataclass_node = not entry or isinstance(entry[0], (str, type))
    if not is_dataclass_node:
        return "register_pytree_node", {"flatten_func": entry[0], "unflatten_func": entry[1]}
    names = list(itertools.takewhile(lambda item: isinstance(item, str), entry))
    data = _data_fields(cls, names)
    declared = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return "register_dataclass", {
        "data_fields": tuple(data),
        "meta_fields": tuple(name for name in names if name not in data),
        "drop_fields": tuple(field.name for field in declared if field.name not in names),
    }


def _data_fields(cls: Any, names: list[str]) -> list[str]:
    """Which fields of a registered dataclass are its children."""
    if inspect.isabstract(cls):  # it has no instances, so nothing is ever flattened by this answer
        return names
    sample = object.__new__(cls)
    for name in names:
        object.__setattr__(sample, name, name)
    return list(jax.tree_util.flatten_one_level(sample)[0])


def annotation_mismatch(value: jax.ShapeDtypeStruct, annotation: Any) -> str:
    """jaxtyping's reason why `isinstance(value, annotation)` is false, or ""."""
    return annotation.__instancecheck_str__(value)


def call_before_next_task(loop: Any, callback: Callable[[], None]) -> bool:
    """Run `callback` as soon as the running task suspends. False if this loop cannot."""
    import asyncio

    if not hasattr(loop, "_ready"):
        return False
    loop._ready.appendleft(asyncio.Handle(callback, (), loop))
    return True


def is_starting_eagerly() -> bool:
    """Whether the running task was started eagerly, so the loop will not see it first suspend."""
    import asyncio

    return asyncio.current_task() in getattr(asyncio.tasks, "_eager_tasks", ())
