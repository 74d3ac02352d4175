"""`jgo_update` and `jgo_reduce` in plain JAX, a piece of the gradient at a time.

A rule must see each id once, with the sum of all its rows. Summing the whole list at once would
take a row for each id. So only the ids are sorted, and they are cut into pieces of a fixed size.
The last id of a piece may go on in the next, and its sum so far is carried over.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._types import or_sentinel, trailing, widened
from .job import Inputs, Job, Reduction, Rule
from .portable import put, replicate_leading, take
from .rounding import round_stochastically
from .rows import Rows

Carry = TypeVar("Carry")

# The elements of a piece. A CPU's stays in its cache, and an accelerator's repays its launches.
_ON_CPU, _ON_ACCELERATOR = 2**16, 2**20


def update(job: Job, rule: Rule, on_cpu: bool = False) -> list[Array]:
    """Apply the rule to the rows that the gradient names, and return `job.written` anew."""
    num_rows = job.arrays[0].shape[0]

    def apply(written: list[Array], ids: Array, sums: Array) -> list[Array]:
        return _apply(job.with_written(written), rule, ids, sums)

    if rule.distinct:
        ids = or_sentinel(job.ids, num_rows)
        return apply(job.written, ids, job.grad.at(lax.iota(jnp.int32, ids.shape[0])))
    return _fold(apply, job.written, job.grad, num_rows, on_cpu)


def _apply(job: Job, rule: Rule, ids: Array, sums: Array) -> list[Array]:
    """Update the rows at distinct ids. Unused places hold the table's number of rows."""
    table = job.arrays[0]
    # With a gradient of zero, an unused place would give a derivative of NaN at Adam's square root.
    sums = jnp.where(trailing(ids < table.shape[0], sums.ndim), sums, 1)
    rows = [widened(take(x, ids)) for x in (*job.arrays, *job.constants)]
    factors, stamps = [], []
    if job.stamps is not None:
        old = take(job.stamps, ids)
        factors = [*take(job.factors, old).T]
        # No stamp is negative. Reading the old ones first keeps XLA from copying them all.
        stamps = [jnp.where(old < 0, old, job.now)]
    new = [*rule.apply(Inputs(sums, rows, job.shared, factors))]
    if rule.rounds:
        new[0] = round_stochastically(new[0], table.dtype, job.seed, ids)
    new = [x.astype(array.dtype) for x, array in zip(new, job.arrays, strict=True)]
    return put(job.written, ids, [*new, *stamps])


def reduce(job: Job, rule: Rule, reduction: Reduction, on_cpu: bool = False) -> list[Array]:
    """Reduce the rule's result over the distinct ids, and count those."""

    def add(total: list[Array], ids: Array, sums: Array) -> list[Array]:
        return joined(reduction, total, reduce_merged(job, rule, reduction, ids, sums))

    return _fold(add, of_no_rows(job, rule, reduction), job.grad, reduction.num_rows, on_cpu)


def reduce_merged(
    job: Job, rule: Rule, reduction: Reduction, ids: Array, sums: Array
) -> list[Array]:
    """`reduce` for distinct ids and their sums. Unused places hold the table's number of rows."""
    (values,) = rule.apply(Inputs(sums, (), job.shared, ()))
    is_used = ids < reduction.num_rows
    return [reduction.over(values, is_used), is_used.sum(dtype=jnp.int32)]


def of_no_rows(job: Job, rule: Rule, reduction: Reduction) -> list[Array]:
    """What `reduce` gives for an empty gradient."""
    unused = jnp.full(1, reduction.num_rows, jnp.int32)
    zeros = jnp.zeros((1, *job.rows.shape[1:]), job.rows.dtype)
    return reduce_merged(job, rule, reduction, unused, zeros)


def joined(reduction: Reduction, first: list[Array], second: list[Array]) -> list[Array]:
    """The result of `reduce` for two gradients that share no id, given that of each."""
    return [reduction.join(jnp.stack([first[0], second[0]])), first[1] + second[1]]


def _fold(
    visit: Callable[[Carry, Array, Array], Carry],
    carry: Carry,
    grad: Rows,
    num_rows: int,
    on_cpu: bool,
) -> Carry:
    """Call `visit(carry, ids, sums)` until each id has come once. Unused places hold `num_rows`."""
    # Without this, XLA scatters each device's rows into a table and all-reduces the tables.
    grad = jax.tree.map(replicate_leading, grad)
    count, row = grad.ids.shape[0], grad.rows.shape[1:]
    pieces, size = _cut(count, math.prod(row), _ON_CPU if on_cpu else _ON_ACCELERATOR)

    ids = or_sentinel(grad.ids, num_rows)
    ordered, order = lax.sort((ids, lax.iota(jnp.int32, count)), num_keys=1, is_stable=True)
    ordered = jnp.pad(ordered, (0, pieces * size - count + 1), constant_values=num_rows)
    order = jnp.pad(order, (0, pieces * size - count))
    # Each id is visited at its last place in the sorted list, where all its rows are summed.
    is_last = (ordered[:-1] != ordered[1:]).reshape(pieces, size)
    visited = jnp.where(is_last, ordered[:-1].reshape(pieces, size), np.int32(num_rows))
    places = lax.broadcasted_iota(jnp.int32, (pieces, size), 1)
    targets = lax.cummin(jnp.where(is_last, places, size - 1), axis=1, reverse=True)

    def one_piece(state: tuple[Carry, Array], piece: tuple[Array, ...]) -> tuple:
        (carry, open_sum), (ids, order, targets) = state, piece
        is_continued = trailing(lax.iota(jnp.int32, size) == targets[0], 1 + len(row))
        sums = jnp.where(is_continued, open_sum, np.zeros((), open_sum.dtype))
        add = functools.partial(sums.at[targets].add, indices_are_sorted=True)
        sums = replicate_leading(add(grad.at(order), mode="promise_in_bounds"))
        open_sum = jnp.where(ids[-1] < num_rows, np.zeros((), sums.dtype), sums[-1:])
        return (visit(carry, ids, sums), open_sum), None

    start = carry, jnp.zeros((1, *row), grad.rows.dtype)
    by_piece = visited, order.reshape(pieces, size), targets
    if pieces == 1:
        return one_piece(start, tuple(x[0] for x in by_piece))[0][0]
    return lax.scan(one_piece, start, by_piece)[0][0]


def _cut(count: int, width: int, elements: int) -> tuple[int, int]:
    """The number of pieces, and the ids in each. A list of symbolic size is one piece."""
    if not isinstance(count * width, int):
        return 1, count
    pieces = min(count, -(-count * width // elements))
    return pieces, -(-count // pieces)
