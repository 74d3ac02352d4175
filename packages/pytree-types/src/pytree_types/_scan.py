"""A scan whose gradient recomputes instead of storing."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from ._leaves import (
    Leaf,
    PyTree,
    as_count,
    common_length,
    contrast,
    is_array,
    leaf_name,
    same_static,
    short_repr,
)
from ._names import drop_scanned_axis, name_axis
from ._nesting import has_mixed_keys, unsortable_path
from ._nnx import Scan, Step, scan_with_state
from ._spec import is_number

Carry = TypeVar("Carry")
_StaticLeaves = dict[tuple[Any, ...], Leaf]


def multilevel_scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: PyTree = None,
    length: int | None = None,
    *,
    outer_size: int | None = None,
    levels: int = 2,
    reverse: bool = False,
    unroll: int | bool = 1,
    policy: Callable[..., bool] | None = None,
) -> tuple[Carry, Any]:
    """`lax.scan`, with a gradient that keeps about `levels * n ** (1 / levels)` carries.

    The steps run in nested loops, and the backward pass runs `f` again once for each level.
    Leaves that are not arrays, such as the activation functions of stacked layers, pass through
    unchanged. Python numbers do so in `xs`; in the carry and in `y` they become arrays.
    Axis names and sharding metadata follow the axes, as in `tree_unstack` and `tree_stack`.
    An nnx model in `init` or `xs` is updated in place, once for each step, as by `nnx.scan`.

    Args:
        f: The step, `(carry, x) -> (carry, y)`.
        init: The first carry.
        xs: A pytree of arrays to scan over along their leading axis, or None.
        length: The number of steps, `n`. It is needed only if `xs` holds no array.
        outer_size: The most iterations that the outermost loop may have.
        levels: The number of nested loops.
        reverse: Scan from the last element to the first.
        unroll: As for `lax.scan`. It applies to the innermost loop.
        policy: A `jax.checkpoint` policy for what each step may save, in place of computing it
            again. It applies inside one iteration of the loops around it.

    Returns:
        The last carry and the stacked `y`s, as from `lax.scan`.

    Raises:
        ValueError: The length is missing or disagrees with `xs`, a count is less than 1, or `f`
            changes a static leaf of the carry.

    >>> total, running = multilevel_scan(lambda c, x: (c + x, c + x), 0, jnp.arange(7))
    >>> int(total), running.tolist()
    (21, [0, 1, 3, 6, 10, 15, 21])
    """
    levels = as_count(levels, "multilevel_scan: levels", 1)
    if outer_size is not None:
        outer_size = as_count(outer_size, "multilevel_scan: outer_size", 1)
        if levels == 1:
            raise ValueError("multilevel_scan: outer_size needs levels of 2 or more, got 1.")
    for root, tree in (("init", init), ("xs", xs)):
        if has_mixed_keys(tree, "multilevel_scan"):
            path = unsortable_path(tree)
            raise ValueError(
                f"multilevel_scan: {root}{path} is a dict whose keys JAX cannot sort.\n"
                "Give it keys of one type, or use an OrderedDict."
            )
    for position, leaf in enumerate(jax.tree.leaves(xs)):
        if isinstance(leaf, jax.Ref):
            raise ValueError(
                f"multilevel_scan: {leaf_name(xs, position, 'xs')} is a jax.Ref, which a step that "
                "is computed again would update again.\nScan over its value, ref[...]."
            )
    length = _length(xs, length)
    loops = functools.partial(
        _scan,
        length=length,
        outer_size=outer_size,
        levels=levels,
        reverse=reverse,
        unroll=unroll,
        policy=policy,
    )
    return scan_with_state(functools.partial(_scan_with_static_leaves, loops), f, init, xs)


def _scan_with_static_leaves(
    scan: Scan, f: Step, init: PyTree, xs: PyTree
) -> tuple[PyTree, PyTree]:
    """`scan(f, init, xs)`, where `scan` sees only arrays."""
    init, static_carry = _split(init, _is_traceable)
    xs, static_xs = _split(drop_scanned_axis(xs), is_array)
    static_ys: list[_StaticLeaves] = []

    def step(carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        carry, y = f(_merge(carry, static_carry), _merge(x, static_xs))
        carry, after = _split(carry, _is_traceable)
        _check_unchanged(static_carry, after)
        y, static_y = _split(y, _is_traceable)
        static_ys[:] = [static_y]
        return carry, y

    carry, ys = scan(step, init, xs)
    return _merge(carry, static_carry), name_axis(_merge(ys, static_ys[0]), None)


def _is_traceable(leaf: Leaf) -> bool:
    return (
        is_array(leaf) or is_number(leaf) or (hasattr(leaf, "dtype") and not isinstance(leaf, type))
    )


def _split(tree: PyTree, is_dynamic: Callable[[Leaf], bool]) -> tuple[PyTree, _StaticLeaves]:
    """The tree with None for each static leaf, and those leaves by path."""
    static = {path: x for path, x in jax.tree.leaves_with_path(tree) if not is_dynamic(x)}
    if not static:
        return tree, static
    return jax.tree.map(lambda x: x if is_dynamic(x) else None, tree), static


def _merge(tree: PyTree, static: _StaticLeaves) -> PyTree:
    if not static:
        return tree
    return jax.tree.map_with_path(static.get, tree, is_leaf=lambda x: x is None)


def _check_unchanged(before: _StaticLeaves, after: _StaticLeaves) -> None:
    for path in before | after:
        if not same_static(before.get(path), after.get(path)):
            was, now = contrast(before.get(path), after.get(path), _show_static)
            raise ValueError(
                f"multilevel_scan: init{jax.tree_util.keystr(path)} is {was}, but after a step it "
                f"is {now}.\nA leaf that is not an array cannot change. Make it an array."
            )


def _show_static(leaf: Leaf) -> str:
    return "not static" if leaf is None else short_repr(leaf)


def _scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: PyTree,
    length: int,
    outer_size: int | None,
    levels: int,
    reverse: bool,
    unroll: int | bool,
    policy: Callable[..., bool] | None,
) -> tuple[Carry, Any]:
    """The nested loops, for trees that hold only arrays."""
    if length == 0:
        return lax.scan(f, init, xs, length)
    if jax.export.is_symbolic_dim(length):  # blocks need a known length
        body = jax.checkpoint(f, prevent_cse=False, policy=policy)
        given: Any = None if jax.tree.leaves(xs) else length
        return lax.scan(body, init, xs, given, reverse=reverse, unroll=unroll)
    leaves, treedef = jax.tree.flatten(xs)
    leaves = [jnp.asarray(leaf) for leaf in leaves]
    # Cutting xs into blocks would copy it, so each step reads its value from the whole array. The
    # blocks exist only to carry derivatives, and the compiler drops them where there are none.

    def step(carry: Carry, position: jax.Array, blocks: list[Any]) -> tuple[Carry, Any]:
        values = [
            lax.dynamic_index_in_dim(x, position, keepdims=False, allow_negative_indices=False)
            for x in leaves
        ]
        x = [v if b is None else _with_tangent(v, b) for v, b in zip(values, blocks, strict=True)]
        return f(carry, jax.tree.unflatten(treedef, x))

    def loop(
        body: Callable[..., Any],
        carry: Carry,
        start: int | jax.Array,
        stride: int,
        trips: int,
        xs: PyTree,
        unroll: int | bool,
    ) -> Any:
        # The loop already keeps the compiler from merging the recomputation with the first run.
        # A policy on an outer loop would keep what it saves for all the steps at once.
        body = jax.checkpoint(body, prevent_cse=False, policy=policy if body is step else None)
        return lax.scan(
            lambda carry, x: body(carry, start + x[0] * stride, x[1]),
            carry,
            (jnp.arange(trips), xs),
            reverse=reverse,
            unroll=unroll,
        )

    def run(
        carry: Carry,
        start: int | jax.Array,
        xs: PyTree,
        n: int,
        levels: int,
        outer: int | None = None,
    ) -> Any:
        block = -(-n // outer) if outer else _block_size(n, levels)
        if block == 1:
            return loop(step, carry, start, 1, n, xs, unroll)
        trips = n // block
        split = trips * block

        def head(carry: Carry) -> Any:
            blocks = jax.tree.map(lambda x: x[:split].reshape(trips, block, *x.shape[1:]), xs)
            inner = lambda carry, start, xs: run(carry, start, xs, block, levels - 1)
            carry, ys = loop(inner, carry, start, block, trips, blocks, 1)
            return carry, jax.tree.map(lambda y: y.reshape(split, *y.shape[2:]), ys)

        def tail(carry: Carry) -> Any:
            rest = jax.tree.map(lambda x: x[split:], xs)
            return run(carry, start + split, rest, n - split, levels - 1)

        if split == n:
            return head(carry)
        ys = {}
        for part in (tail, head) if reverse else (head, tail):
            carry, ys[part] = part(carry)
        return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), ys[head], ys[tail])

    blocks = [leaf if _is_float(leaf) else None for leaf in leaves]
    return run(init, 0, blocks, length, min(levels, length.bit_length() + 1), outer_size)


def _is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


@jax.custom_jvp
def _with_tangent(value: jax.Array, equal_value: jax.Array) -> jax.Array:
    """Return `value`, but take its derivative from `equal_value`, whose derivative costs less.

    The derivative of `value` must be right too, because scan drops this rule when it is
    differentiated twice.
    """
    return value


@_with_tangent.defjvp
def _with_tangent_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return _with_tangent(*primals), tangents[1]


def _block_size(n: int, levels: int) -> int:
    """The steps in one outer iteration. A divisor of `n` saves compiling a second loop."""
    if levels == 1 or n < 4:
        return 1
    ideal = max(2.0, n ** (1 / levels))
    near = range(max(2, math.ceil(ideal / 1.5)), math.floor(ideal * 1.5) + 1)
    divisors = [trips for trips in near if n % trips == 0]
    return n // min(divisors or near, key=lambda trips: abs(math.log(trips / ideal)))


def _length(xs: PyTree, length: int | None) -> int:
    if length is not None and not jax.export.is_symbolic_dim(length):
        length = as_count(length, "multilevel_scan: length")
    leaves = jax.tree.leaves(xs)
    if not any(map(is_array, leaves)):
        if leaves and all(map(is_number, leaves)):
            raise ValueError(
                f"multilevel_scan: {leaf_name(xs, 0, 'xs')} is {leaves[0]!r}, which is not an "
                "array, and xs holds none.\nMake it one, or let f close over it."
            )
        if length is None:
            raise ValueError("multilevel_scan: xs holds no array, so pass length=.")
        return length
    found = common_length(xs, "multilevel_scan", "xs")
    if length not in (None, found):
        raise ValueError(f"multilevel_scan: length is {length}, but xs has length {found}.")
    return found
