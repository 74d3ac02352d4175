"""The all-to-all exchange between the devices that share a row-sharded table.

Everything here runs on one device, inside a `shard_map`. Each device owns one run of the table's
rows. It drops its duplicate ids and sends each of the others to its owner. XLA needs fixed shapes,
so one round carries a fixed number of ids, the capacity, from each device to each owner. Rounds
repeat until every id is sent: skewed ids cost time, but no memory, and none is dropped.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from .._types import Fill, fill_value, in_range, or_sentinel, sum_dtype, trailing
from . import pieces, portable
from .job import Job, Reduction, Rule
from .machine import Machine
from .portable import Pool
from .rows import Rows

Carry = TypeVar("Carry")

# Owners pool bags that are at least this long on average. They then return one row for each bag,
# but every owner does so, and that grows with the devices. For shorter bags it saves too little.
_MIN_POOLED_LENGTH = 64
_FEW_VALUES = 9


@dataclasses.dataclass(frozen=True)
class Exchange:
    """The exchange for one table.

    Attributes:
        axes: The mesh axes that split the table's rows.
        num_rows: The rows of the whole table.
        machine: What each device is.
    """

    axes: tuple[Hashable, ...]
    num_rows: int
    machine: Machine

    @property
    def devices(self) -> int:
        return lax.axis_size(self.axes)

    @property
    def shard_rows(self) -> int:
        return -(-self.num_rows // self.devices)

    @property
    def first_row(self) -> Array:
        return lax.axis_index(self.axes) * self.shard_rows

    def gather(
        self,
        shard: Array,
        ids: Array,
        *extras: Array,
        weighted: bool,
        pool: Pool,
        fill: Fill,
        dtype: DTypeLike,
    ) -> Array:
        """`jgo_gather` of this device's ids from the whole table, of which it holds `shard`."""
        weights, offsets = portable.split_extras(extras, weighted, pool)
        bags = ids.shape[:-1] if offsets is None else offsets.shape
        if pool != "none" and self._are_long(math.prod(bags), ids.size):
            return self._pool_at_owners(shard, ids, weights, offsets, fill, dtype)
        unique, places = portable.distinct(or_sentinel(ids.ravel(), self.num_rows), self.num_rows)
        # A bad id stays outside the fetched rows, on the same side, so `fill` treats it the same.
        places = jnp.where(ids < 0, -1, places.reshape(ids.shape))
        options = {"weighted": weighted, "pool": pool, "fill": fill, "dtype": dtype}
        return self._read(self._fetch(shard, unique), places, *extras, **options)

    def update(self, job: Job, rule: Rule) -> list[Array]:
        """`jgo_update` of this device's shards, with the gradients of all devices."""

        def apply(written: list[Array], grad: Rows) -> list[Array]:
            return self._update_shards(job.with_written(written).with_grad(grad), rule)

        return self._deliver(job.grad, apply, job.written)

    def update_alike(self, job: Job, rule: Rule) -> list[Array]:
        """`update` when every device already holds the whole gradient."""
        return self._update_shards(job._replace(ids=self._in_shard(job.ids)), rule)

    def reduce(self, job: Job, rule: Rule, reduction: Reduction) -> list[Array]:
        """`jgo_reduce` over the ids that this device owns, with the gradients of all devices."""
        own = reduction._replace(num_rows=self.shard_rows)

        def add(total: list[Array], grad: Rows) -> list[Array]:
            return pieces.joined(own, total, self.machine.reduce(job.with_grad(grad), rule, own))

        return self._deliver(job.grad, add, pieces.of_no_rows(job, rule, own))

    def scatter(self, ids: Array, rows: Array) -> Array:
        """This device's shard of a table of zeros to which all devices add their rows."""

        def add(shard: Array, grad: Rows) -> Array:
            return shard.at[grad.ids].add(grad.rows, mode="drop", wrap_negative_indices=False)

        zeros = jnp.zeros((self.shard_rows, *rows.shape[1:]), rows.dtype)
        return self._deliver(Rows(ids, rows), add, zeros)

    def _update_shards(self, job: Job, rule: Rule) -> list[Array]:
        # Rounding is seeded by the row's id in the whole table.
        seed = job.seed + self.first_row.astype(jnp.uint32)
        return self.machine.update(job._replace(seed=seed), rule)

    def _are_long(self, bags: int, ids: int) -> bool:
        return ids >= bags * max(_MIN_POOLED_LENGTH, 2 * self.devices)

    def _fetch(self, shard: Array, unique: Array) -> Array:
        """The table's rows at sorted ids."""

        def one_round(fetched: Array, asked: Array, places: Array) -> Array:
            rows = self._swap(self._read(shard, asked))
            # Each id takes its row from where it lies in the answer, if this round carried it.
            source = jnp.full(len(unique), -1, jnp.int32)
            source = source.at[places].set(lax.iota(jnp.int32, len(places)), mode="drop")
            return jnp.where(trailing(source >= 0, rows.ndim), portable.take(rows, source), fetched)

        return self._ask(unique, one_round, jnp.zeros((len(unique), *shard.shape[1:]), shard.dtype))

    def _pool_at_owners(
        self,
        shard: Array,
        ids: Array,
        weights: Array | None,
        offsets: Array | None,
        fill: Fill,
        dtype: DTypeLike,
    ) -> Array:
        """Have each owner sum its part of every bag, and add those parts up."""
        lines, length = ids.shape[:-1], ids.shape[-1]
        shape = lines if offsets is None else offsets.shape
        count, total = math.prod(shape), sum_dtype(dtype)
        bags = lax.iota(jnp.int32, ids.size) // length
        if offsets is not None:
            bags = bags * shape[-1] + portable.bag_of_each_id(offsets, length).ravel()
        ids = ids.ravel()
        factors = [] if weights is None else [weights.ravel().astype(total)]
        ordered, *payload = lax.sort((or_sentinel(ids, self.num_rows), bags, *factors), num_keys=1)

        def one_round(sums: Array, asked: Array, places: Array) -> Array:
            bags, *factors = (self._swap(portable.take(x, places)) for x in payload)
            rows = self._read(shard, asked, dtype=total)
            if factors:
                rows = rows * trailing(factors[0], rows.ndim)
            senders = lax.iota(jnp.int32, len(asked)) // (len(asked) // self.devices)
            targets = jnp.where(asked >= 0, senders * count + bags, len(sums))
            return sums.at[targets].add(rows, mode="drop")

        zeros = jnp.zeros((self.devices * count, *shard.shape[1:]), total)
        sums = self._ask(ordered, one_round, zeros, repeats=True)
        out = lax.psum_scatter(sums, self.axes, tiled=True)
        if fill in ("nan", "nan_above"):
            bad = ids >= self.num_rows if fill == "nan_above" else ~in_range(ids, self.num_rows)
            poisoned = jnp.zeros(count, bool).at[bags].max(bad, mode="drop")
            out = jnp.where(trailing(poisoned, out.ndim), fill_value(total), out)
        return out.reshape(*shape, *shard.shape[1:]).astype(dtype)

    def _ask(
        self,
        ordered: Array,
        one_round: Callable[[Carry, Array, Array], Carry],
        carry: Carry,
        repeats: bool = False,
    ) -> Carry:
        """Send sorted ids to their owners, in as many rounds as the fullest pair of devices needs.

        `one_round(carry, asked, places)` gets the rows of this device's shard that the others ask
        for, or -1, and where in `ordered` this device's own requests came from.
        """
        starts, ends = self._runs(ordered)
        capacity = self._capacity(len(ordered), repeats)

        def body(state: tuple[Array, Array, Carry]) -> tuple[Array, Array, Carry]:
            _, cursors, carry = state
            places = self._places(cursors, ends, capacity, len(ordered))
            # Whether this device needs another round travels with its ids, to save a collective.
            more = jnp.any(cursors + capacity < ends).astype(jnp.int32)
            requests = jnp.pad(
                self._ids_at(ordered, places), ((0, 0), (0, 1)), constant_values=more
            )
            received = self._swap(requests)
            carry = one_round(carry, self._in_shard(received[:, :-1].ravel()), places.ravel())
            return received[:, -1].max() > 0, cursors + capacity, carry

        return lax.while_loop(lambda state: state[0], body, (jnp.array(True), starts, carry))[2]

    def _deliver(self, grad: Rows, receive: Callable[[Carry, Rows], Carry], carry: Carry) -> Carry:
        """Send a gradient to the owners of its ids. All that one id gets arrives in one call.

        `receive(carry, grad)` gets a gradient for this device's shard, with -1 for unused places.
        """
        if grad.sources is not None and self._are_long(len(grad.rows), len(grad.ids)):
            return self._deliver_bags(grad, receive, carry)
        ids, rows = self.machine.merge(grad, self.num_rows)

        def one_round(carry: Carry, received: Array, places: Array, _: Array) -> Carry:
            return receive(carry, Rows(received, self._swap(self._read(rows, places))))

        return self._send_in_order(ids, one_round, carry)

    def _deliver_bags(
        self, grad: Rows, receive: Callable[[Carry, Rows], Carry], carry: Carry
    ) -> Carry:
        """`_deliver` for long bags: every device gets each bag's row once, and only ids are sent.

        An id may repeat more often than a round has room for. Its owner then holds the id back,
        and keeps the sum so far in a spare row, which joins the next round as a bag of its own.
        """
        bags = lax.all_gather(grad.rows, self.axes, tiled=True)
        spare = len(bags)
        bags = jnp.concatenate([bags, jnp.zeros_like(bags[:1])])
        sources = grad.sources + lax.axis_index(self.axes) * len(grad.rows)
        weights = [] if grad.weights is None else [grad.weights]
        ids = or_sentinel(grad.ids, self.num_rows)
        ordered, *payload = lax.sort((ids, sources, *weights), num_keys=1)

        def one_round(state: Any, received: Array, places: Array, limit: Array) -> Any:
            carry, bags, held_id = state
            sources, *weights = (self._swap(portable.take(x, places)) for x in payload)
            ids, sources = jnp.append(received, held_id), jnp.append(sources, np.int32(spare))
            weights = [jnp.append(x, np.ones((), x.dtype)) for x in weights]
            is_held = ids == limit
            carry = receive(carry, Rows(jnp.where(is_held, -1, ids), bags, sources, *weights))
            held = jnp.where(is_held, sources, -1)
            total = self._read(bags, held, *weights, weighted=bool(weights), pool="last")
            return carry, bags.at[spare].set(total), jnp.where(is_held.any(), limit, -1)

        state = carry, bags, jnp.int32(-1)
        return self._send_in_order(ordered, one_round, state, repeats=True)[0]

    def _send_in_order(
        self,
        ordered: Array,
        one_round: Callable[[Carry, Array, Array, Array], Carry],
        carry: Carry,
        repeats: bool = False,
    ) -> Carry:
        """Send sorted ids to their owners, so that each owner gets its ids in order.

        An optimiser must see the whole gradient of a row at once. So each round has a limit for
        each owner, the lowest id that some device has no room for, and sends only the ids below it.
        With `repeats` it also sends as many copies of the limit as fit, or it might never advance.

        `one_round(carry, received, places, limit)` gets the ids for this device's shard or -1,
        where in `ordered` those that it sent came from, and its own limit.
        """
        starts, ends = self._runs(ordered)
        capacity = self._capacity(len(ordered), repeats)

        def body(state: tuple[Array, Array, Carry]) -> tuple[Array, Array, Carry]:
            _, cursors, carry = state
            beyond = cursors + capacity
            left_over = jnp.where(beyond < ends, portable.take(ordered, beyond), self.num_rows)
            limits = lax.pmin(left_over, self.axes)
            stops = _search(ordered, limits, side="right" if repeats else "left")
            stops = jnp.minimum(stops, jnp.minimum(beyond, ends))
            places = self._places(cursors, stops, capacity, len(ordered)).ravel()
            received = self._in_shard(self._swap(self._ids_at(ordered, places)))
            limit = limits[lax.axis_index(self.axes)] - self.first_row
            carry = one_round(carry, received, places, limit)
            return jnp.any(limits < self.num_rows), stops, carry

        return lax.while_loop(lambda state: state[0], body, (jnp.array(True), starts, carry))[2]

    def _capacity(self, count: int, repeats: bool = False) -> int:
        """An even share of `count` ids, with up to 50% more for random variation."""
        share = count / self.devices
        room = math.ceil(min(1.5 * share, 1.125 * share + 4 * math.sqrt(share)))
        return min(room, count, count if repeats else self.shard_rows)

    def _runs(self, ordered: Array) -> tuple[Array, Array]:
        """Where each owner's ids start and end in a sorted list."""
        edges = [min(owner * self.shard_rows, self.num_rows) for owner in range(self.devices + 1)]
        found = _search(ordered, jnp.array(edges, jnp.int32))
        return found[:-1], found[1:]

    def _places(self, starts: Array, ends: Array, capacity: int, unused: int) -> Array:
        """For each owner, the next `capacity` places in the sorted list, padded with `unused`."""
        places = starts[:, None] + lax.iota(jnp.int32, capacity)[None]
        return jnp.where(places < ends[:, None], places, unused)

    def _ids_at(self, ordered: Array, places: Array) -> Array:
        return jnp.where(places < len(ordered), portable.take(ordered, places), -1)

    def _in_shard(self, ids: Array) -> Array:
        return jnp.where(ids < 0, -1, ids - self.first_row)

    def _swap(self, x: Array) -> Array:
        """Send the i-th part of `x` to device i, and return the parts that arrive."""
        return lax.all_to_all(x, self.axes, 0, 0, tiled=True)

    def _read(self, table: Array, ids: Array, *extras: Array, **options: Any) -> Array:
        return self.machine.gather(table, ids, *extras, **options)


def _search(ordered: Array, values: Array, side: str = "left") -> Array:
    """How many of the sorted ids are below each value, or with `side="right"` not above it."""
    # A binary search is a loop, which is slow to compile, and for a few values no faster to run.
    method = "compare_all" if len(values) <= _FEW_VALUES else "scan"
    return jnp.searchsorted(ordered, values, side, method=method).astype(jnp.int32)
