"""Give a row the steps that it missed, in one go and however many they were.

Each row has a stamp, the step that last brought it up to date. For each recent step, a ring holds
the product of all the idle steps since, which `idle_step.py` describes. Every step multiplies the
whole ring by its own matrix. So schedules, changes to hyperparameters and skipped steps all count
as they happened.

The ring must not wrap under a stamp. So each step also brings a few rows up to date in turn, and
reaches all of them in half the ring's length. That length grows as the root of the table's size,
which keeps both costs small.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._types import sum_dtype, trailing
from .idle_step import ONE, Sum, Term

_SHORTEST_RING = 512
# Under the root, this keeps the derivative finite for a row that has never had a gradient.
_TINY = 1e-36


class Backlog(NamedTuple):
    """What the rows of one table have missed. This is a stored format.

    Attributes:
        steps: How many sparse steps the table has taken, as uint32.
        stamps: For each row, the place in the ring of the step that it is up to date with.
        ring: For each entry of `CatchUp.entries` and each place, the product of the steps since.
    """

    steps: Array
    stamps: Array
    ring: Array

    @property
    def now(self) -> Array:
        """The stamp of a row that is up to date."""
        return (self.steps % np.uint32(self.ring.shape[1])).astype(jnp.int32)

    def up_to_date(self) -> Backlog:
        """The backlog after all rows have been caught up."""
        return self._replace(stamps=jnp.zeros_like(self.stamps) + self.now)

    def ids_in_turn(self) -> Array:
        """The rows that this step brings up to date unasked. None need it in the first half turn."""
        period, num_rows = np.uint32(self.ring.shape[1] // 2), len(self.stamps)
        count = -(-num_rows // int(period))
        ids = (self.steps % period).astype(jnp.int32) * count + lax.iota(jnp.int32, count)
        return jnp.where(self.steps < period, -1, ids)


@dataclasses.dataclass(frozen=True)
class CatchUp:
    """How one rule's idle steps add up.

    Attributes:
        entries: Which entries of a product of steps can be other than zero. Each is a term, and
            another whose old value goes into it.
    """

    entries: tuple[tuple[Term, Term], ...]

    @classmethod
    def of(cls, step: dict[Term, Sum]) -> CatchUp:
        entries = {(term, term) for term in step}
        while True:
            further = {(to, source) for to, via in entries for source in step[via]}
            if further <= entries:
                return cls(tuple(sorted(entries)))
            entries |= further

    def start(self, table: Array) -> Backlog:
        """The backlog of a table whose rows are all up to date."""
        length = max(_SHORTEST_RING, 2 ** math.ceil(math.log2(max(table.size, 1)) / 2))
        ring = jnp.broadcast_to(self._identity(sum_dtype(table.dtype)), (len(self.entries), length))
        # A reduction, so that the stamps are sharded as the rows are.
        stamps = jnp.zeros_like(table.sum(tuple(range(1, table.ndim))), jnp.int32)
        return Backlog(jnp.zeros((), jnp.uint32), stamps, ring)

    def advance(self, backlog: Backlog, step: dict[Term, Sum]) -> Backlog:
        """The backlog after one more step, which no row has had yet."""
        old, dtype = dict(zip(self.entries, backlog.ring, strict=True)), backlog.ring.dtype
        products = []
        for to, source in self.entries:
            product = jnp.zeros_like(backlog.ring[0])
            for via, weight in sorted(step[to].items(), key=lambda item: item[0]):
                if (via, source) in old:
                    product += jnp.asarray(weight, dtype) * old[via, source]
            products.append(product)
        backlog = backlog._replace(steps=backlog.steps + np.uint32(1))
        is_now = lax.broadcasted_iota(jnp.int32, backlog.ring.shape, 1) == backlog.now
        return backlog._replace(ring=jnp.where(is_now, self._identity(dtype), jnp.stack(products)))

    def factors(self, backlog: Backlog) -> Array:
        """For each stamp, the numbers that `apply` takes."""
        ring = dict(zip(self.entries, backlog.ring, strict=True))
        columns = []
        for to, source in self._moves:
            columns.append(ring[to, source])
            if source.kind != "large":
                continue
            # Fit `large * m / (sqrt(v + inner) + outer)` to both limits.
            large, small = ring[to, source], ring[to, source._replace(kind="small")]
            has_moved = small != 0
            small = jnp.where(has_moved, small, 1)
            offset = jnp.where(has_moved, large / small, 1)
            if self._has_inner(to, source):
                under_root = offset * (ring[to, source._replace(kind="inner")] / small)
                columns += [offset - under_root, under_root**2 + _TINY]
            else:
                columns.append(offset)
        return jnp.stack(columns, 1)

    def apply(self, arrays: Sequence[Array], factors: Sequence[Array]) -> list[Array]:
        """Rows of the table and its slots after their missed steps, given each row's factors."""
        columns = iter(factors)
        sums: dict[int, Array] = {}
        for to, source in self._moves:
            x, like = arrays[source.array], arrays[to.array]

            def factor(like: Array = like) -> Array:
                return trailing(next(columns), like.ndim).astype(like.dtype)

            weight = factor()
            if source == ONE:
                x = jnp.ones_like(like)
            elif source.kind == "sign":
                x = jnp.sign(x)
            elif source.kind == "large":
                outer = factor()
                inner = factor() if self._has_inner(to, source) else _TINY
                x = x / (jnp.sqrt(arrays[source.root] + inner) + outer)
            term = weight * x.astype(like.dtype)
            sums[to.array] = sums[to.array] + term if to.array in sums else term
        return [sums[k] for k in range(len(arrays))]

    @property
    def flops(self) -> int:
        """About how many operations `apply` takes for each element."""
        return sum(6 if source.kind == "large" else 2 for _, source in self._moves)

    @property
    def _moves(self) -> list[tuple[Term, Term]]:
        """The entries that each add a term to an array."""
        return [
            (to, source)
            for to, source in self.entries
            if to.kind == "array" and source.kind not in ("small", "inner")
        ]

    def _has_inner(self, to: Term, quotient: Term) -> bool:
        return (to, quotient._replace(kind="inner")) in self.entries

    def _identity(self, dtype: jnp.dtype) -> np.ndarray:
        return np.array([[to == source] for to, source in self.entries], dtype)
