"""What `jgo_update` and `jgo_reduce` are given: a rule for rows, and the arrays to run it on."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._types import trailing
from .rows import Rows


class Inputs(NamedTuple):
    """What a rule sees of some distinct ids. Floats have at least 32 bits.

    Attributes:
        grad: The summed gradient of each id.
        arrays: Their rows in the table, in its slots and in the job's constants.
        shared: The job's values for all rows.
        factors: The columns of the job's factors, each with the entry of every id's stamp.
    """

    grad: Array
    arrays: Sequence[Array]
    shared: Sequence[Array]
    factors: Sequence[Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """A function in plain JAX that treats each row apart from the others.

    Attributes:
        apply: Gives the new rows of the table and its slots. It captures no traced value.
        flops: About how many operations it takes for each element, for tools that count them.
        rounds: Whether a narrow table's new rows are rounded stochastically.
        whole_rows: Whether it cannot run on a part of the columns.
        distinct: Whether its ids never repeat, so that they need no sorting.
    """

    apply: Callable[[Inputs], Sequence[Array]] = dataclasses.field(repr=False)
    flops: int = 0
    rounds: bool = False
    whole_rows: bool = False
    distinct: bool = False


class Job(NamedTuple):
    """The operands of a primitive, in their order. Those that are None are left out.

    Attributes:
        ids, rows, sources, weights: The gradient, as in `Rows`. The ids have one axis.
        seed: The uint32 seed of stochastic rounding.
        arrays: The table and its slots.
        stamps: An int32 for each row of the table, which picks its row of `factors`.
        constants: Other arrays with the table's rows, which are only read.
        shared: Values for all rows, such as the learning rate.
        factors: A table of floats.
        now: The stamp that an updated row gets.
    """

    ids: Array
    rows: Array
    seed: Any = None
    arrays: tuple[Array, ...] = ()
    stamps: Any = None
    constants: tuple[Array, ...] = ()
    sources: Any = None
    weights: Any = None
    shared: tuple[Array, ...] = ()
    factors: Any = None
    now: Any = None

    @property
    def grad(self) -> Rows:
        return Rows(self.ids, self.rows, self.sources, self.weights)

    @property
    def written(self) -> list[Array]:
        """What an update returns anew: the arrays, and then the stamps if there are any."""
        return [*self.arrays] if self.stamps is None else [*self.arrays, self.stamps]

    def with_grad(self, grad: Rows) -> Job:
        return self._replace(**grad._asdict())

    def with_written(self, written: Sequence[Array]) -> Job:
        stamps = None if self.stamps is None else written[-1]
        return self._replace(arrays=tuple(written[: len(self.arrays)]), stamps=stamps)


REDUCTIONS: dict[str, Callable[..., Array]] = {
    "reduce_sum": jnp.sum,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_and": jnp.all,
    "reduce_or": jnp.any,
}


class Reduction(NamedTuple):
    """One of `REDUCTIONS`, over the `axes` of a table of `num_rows` rows. Axis 0 is among them."""

    name: str
    axes: tuple[int, ...]
    num_rows: int

    def over(self, rows: Array, where: Array) -> Array:
        """Reduce the rows for which `where` is true."""
        options: dict[str, Any] = {
            "where": jnp.broadcast_to(trailing(where, rows.ndim), rows.shape)
        }
        if self.name in ("reduce_max", "reduce_min"):
            lowest, highest = _extremes(rows.dtype)
            options["initial"] = lowest if self.name == "reduce_max" else highest
        return REDUCTIONS[self.name](rows, self.axes, **options).astype(rows.dtype)

    def join(self, parts: Array) -> Array:
        """Combine a stack of partial results."""
        return REDUCTIONS[self.name](parts, 0).astype(parts.dtype)


def _extremes(dtype: jnp.dtype) -> tuple[Any, Any]:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return (False, True) if dtype == jnp.bool_ else (-jnp.inf, jnp.inf)
