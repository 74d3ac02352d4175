"""Small wrappers that accept what JAX's own do not."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from ._compat import einsum_with, under_staging_trace
from ._leaves import is_array, is_key, short_repr
from ._nesting import takes_trees
from ._nnx import map_in_place
from .typing import ShapeLike, to_shape

P = ParamSpec("P")
T = TypeVar("T")


@takes_trees
def tree_checkpoint_name(tree: T, name: str) -> T:
    """Name every JAX array in a tree for `jax.checkpoint` policies.

    Args:
        tree: A pytree. Leaves that are not JAX arrays are kept.
        name: The name that a policy such as `save_only_these_names` refers to.

    Returns:
        A tree with the same values. An nnx model in it is the same object, whose variables are
        named in place, so that its later updates are not lost.
    """
    return map_in_place(lambda x: checkpoint_name(x, name) if isinstance(x, jax.Array) else x, tree)


@overload
def named_call(f: Callable[P, T], /, *, name: str | None = None) -> Callable[P, T]: ...
@overload
def named_call(
    f: str | None = None, /, *, name: str | None = None
) -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def named_call(f: Callable[..., Any] | str | None = None, /, *, name: str | None = None) -> Any:
    """Give a callable's operations a name in profiles and HLO.

    Use it as `@named_call`, `@named_call("attention")` or `named_call(f, name="attention")`. A
    partial is named after its function, and a module or its `__call__` after its class.

    Args:
        f: The callable to wrap, or the name when this is used as a decorator with an argument.
        name: The name. The default is the callable's own.

    Returns:
        The wrapped callable, or a decorator if no callable was given.

    Raises:
        TypeError: `f` is neither a callable nor a name.
    """
    if f is None or isinstance(f, str):
        return functools.partial(named_call, name=f or name)
    if not callable(f):
        raise TypeError(f"named_call: expected a callable or a name, got {short_repr(f)}.")
    label = name or _name_of(f)

    # A function's `__dict__` has marks such as linen's `compact`. A module's has its arrays.
    @functools.wraps(f, updated=("__dict__",) if inspect.isfunction(f) else ())
    def named(*args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(type(args[0]).__name__ if label == "__call__" and args else label):
            return f(*args, **kwargs)

    return named


def _name_of(f: Callable[..., Any]) -> str:
    while isinstance(f, functools.partial):
        f = f.func
    name = getattr(f, "__name__", type(f).__name__)
    return type(f.__self__).__name__ if name == "__call__" and hasattr(f, "__self__") else name


def split_key(key: jax.Array | np.ndarray | None, shape: ShapeLike = 2) -> Any:
    """`jax.random.split` for typed or raw keys, batches of keys, and None.

    Args:
        key: A typed or raw key, an array of keys, or None.
        shape: The number of new keys, or their shape.

    Returns:
        The keys, with the new axes first so that the result unpacks. None gives lists of None.

    Raises:
        TypeError: `key` is something else, such as a seed.

    >>> split_key(jax.random.key(0), (2, 3)).shape, split_key(None, 3)
    ((2, 3), [None, None, None])
    """
    shape = to_shape(shape)
    if key is None:
        return _nones(shape)
    if not (is_key(key) or (is_array(key) and key.ndim and key.dtype == jnp.uint32)):
        raise TypeError(
            f"split_key: key must be a JAX random key or None, got {short_repr(key)}.\n"
            "Make one from a seed with jax.random.key(seed)."
        )
    split: Callable[..., jax.Array] = lambda key: jax.random.split(key, shape)
    for _ in range(key.ndim - (not is_key(key))):
        split = jax.vmap(split, out_axes=len(shape))
    return split(key)


def _nones(shape: Sequence[int]) -> Any:
    return [_nones(shape[1:]) for _ in range(shape[0])] if shape else None


def is_staging() -> bool:
    """Whether operations are being recorded and not run: under jit, scan or `eval_shape`.

    Plain `grad` and `vmap` run their operations at once, so they do not count.
    """
    return under_staging_trace()


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    dot_general: Callable[..., Any] | None = None,
    **options: Any,
) -> jax.Array:
    """`jnp.einsum`, with each contraction done by `dot_general`.

    Args:
        subscripts: As for `jnp.einsum`.
        *operands: The arrays.
        dot_general: A function that is called as `lax.dot_general` is. It need not be hashable,
            and may hold arrays or tracers.
        **options: Passed on to `jnp.einsum`.

    Returns:
        The contracted array.
    """
    if dot_general is None:
        return jnp.einsum(subscripts, *operands, **options)
    return einsum_with(dot_general, subscripts, *operands, **options)
