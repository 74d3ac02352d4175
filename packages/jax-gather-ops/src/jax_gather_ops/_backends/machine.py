"""`Machine`: the best implementation of each primitive for the work of one device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array, lax

from . import native, pieces, portable
from .job import Job, Reduction, Rule
from .rows import Rows


class Machine(NamedTuple):
    """What a program is being lowered for.

    Attributes:
        on_cpu: Whether that is a CPU.
        kernels: Whether it may use the C++ kernels.
    """

    on_cpu: bool
    kernels: bool

    def gather(self, table: Array, ids: Array, *extras: Array, **params: Any) -> Array:
        """`jgo_gather`. By default it reads rows, and zeros for an id outside the table."""
        defaults = {"weighted": False, "pool": "none", "fill": "zero", "dtype": table.dtype}
        params = {"batch_dims": 0, **defaults, **params}
        out = self._try(native.gather, table, ids, *extras, **params)
        if out is NotImplemented:
            return portable.gather(table, ids, *extras, on_cpu=self.on_cpu, **params)
        return out

    def quantized_gather(self, *operands: Array, **params: Any) -> Array:
        """`jgo_quantized_gather`."""
        out = self._try(native.quantized_gather, *operands, **params)
        if out is NotImplemented:
            return portable.quantized_gather(*operands, on_cpu=self.on_cpu, **params)
        return out

    def merge(self, grad: Rows, num_rows: int) -> tuple[Array, Array]:
        """The sorted, distinct ids of a list, padded with `num_rows`, and the sum for each."""
        out = self._try(native.merge, grad, num_rows)
        if out is not NotImplemented:
            return out
        rows = grad.rows if grad.sources is None else grad.at(lax.iota("int32", len(grad.ids)))
        return portable.merge(grad.ids, rows, num_rows=num_rows)

    def update(self, job: Job, rule: Rule) -> list[Array]:
        """`jgo_update`."""
        out = self._try(native.update, job, rule)
        return pieces.update(job, rule, self.on_cpu) if out is NotImplemented else list(out)

    def reduce(self, job: Job, rule: Rule, reduction: Reduction) -> list[Array]:
        """`jgo_reduce`."""
        merged = self._try(native.merge, job.grad, reduction.num_rows)
        if merged is NotImplemented:
            return pieces.reduce(job, rule, reduction, self.on_cpu)
        return pieces.reduce_merged(job, rule, reduction, *merged)

    def _try(self, kernel: Callable[..., Any], *args: Any, **params: Any) -> Any:
        return kernel(*args, **params) if self.kernels else NotImplemented
