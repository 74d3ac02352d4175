"""The two primitives that run a `Rule` on a gradient's distinct ids. Their operands are a `Job`.

`jgo_update` writes the rule's results to a table and its slots, in place. `jgo_reduce` reduces
them, as a gradient's norm does. Neither needs a row for each id.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad

from .._backends import library, pieces, sharded
from .._backends.job import Job, Reduction, Rule
from .._backends.machine import Machine
from .._backends.rows import Rows
from .._compat import Aval, AxisData, Value
from .._types import mesh_of, sum_dtype, vary_together
from .define import define
from .donation import warn_of_copies
from .gather import gather
from .merge import merge

_SET = Rule(lambda inputs: [inputs.grad], distinct=True)


def update_rows(job: Job, rule: Rule) -> list[Array]:
    """`job.written` after one step of the rule."""
    if not job.ids.size or not job.rows.size or not job.arrays[0].size:
        return job.written
    seed = jnp.zeros((), jnp.uint32) if job.seed is None else job.seed
    return _bind(update_p, job._replace(seed=seed), job.arrays[0].dtype, rule=rule)


def set_rows(table: Array, ids: Array, rows: Array) -> Array:
    """`table` with `rows` at distinct ids."""
    return update_rows(Job(ids, rows, arrays=(table,)), _SET)[0]


def reduce_rows(
    grad: Rows, shared: Sequence[Array], rule: Rule, reduction: Reduction
) -> list[Array]:
    """The reduction of the rule's one result over the distinct ids, and the number of those."""
    job = Job(**grad._asdict(), shared=tuple(shared))
    if not job.ids.size or not job.rows.size:
        return pieces.of_no_rows(job, rule, reduction)
    return _bind(reduce_p, job, grad.rows.dtype, rule=rule, reduction=reduction)


def _bind(primitive: Primitive, job: Job, dtype: jnp.dtype, **params: Any) -> list[Array]:
    cast: Any = lambda x: None if x is None else x.astype(sum_dtype(dtype))
    leaves, layout = jax.tree.flatten(job._replace(rows=cast(job.rows), weights=cast(job.weights)))
    operands = vary_together(*map(jnp.asarray, leaves))
    return primitive.bind(*operands, layout=layout, kernels=library.wanted(), **params)


def _update(machine: Machine, *operands: Array, layout: Any, rule: Rule) -> list[Array]:
    return machine.update(layout.unflatten(operands), rule)


def _reduce(
    machine: Machine, *operands: Array, layout: Any, rule: Rule, reduction: Reduction
) -> list[Array]:
    return machine.reduce(layout.unflatten(operands), rule, reduction)


def _reduce_at_once(*operands: Array, layout: Any, rule: Rule, reduction: Reduction) -> list[Array]:
    """`jgo_reduce` from primitives that have their own rules for each transform and mesh."""
    job = layout.unflatten(operands)
    rows = job.rows if job.sources is None else gather(job.rows, job.sources)
    if job.weights is not None:
        rows = rows * lax.expand_dims(job.weights, range(1, rows.ndim))
    return pieces.reduce_merged(job, rule, reduction, *merge(job.ids, rows, reduction.num_rows))


def _reduce_type(*avals: Aval, layout: Any, rule: Rule, reduction: Reduction, **_: Any) -> Any:
    plain = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    outs = jax.eval_shape(
        lambda job: pieces.of_no_rows(job, rule, reduction), layout.unflatten(plain)
    )
    sharding = jax.NamedSharding(mesh_of(avals), jax.P())
    manual = avals[0].manual_axis_type
    return [ShapedArray(x.shape, x.dtype, sharding=sharding, manual_axis_type=manual) for x in outs]


def _define(
    name: str, abstract_eval: Callable[..., Any], in_jax: Callable[..., list[Array]], **options: Any
) -> Primitive:
    """A primitive whose batches and derivatives are those of `in_jax`."""

    def batch(
        axis: AxisData, args: Sequence[Value], dims: Sequence[int | None], **params: Any
    ) -> Any:
        del params["kernels"]
        outs = jax.vmap(functools.partial(in_jax, **params), tuple(dims))(*args)
        return outs, [0] * len(outs)

    def jvp(primals: Sequence[Value], tangents: Sequence[Value], **params: Any) -> Any:
        del params["kernels"]
        moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

        def of_moving(*values: Array) -> list[Array]:
            new = dict(zip(moving, values, strict=True))
            return in_jax(*(new.get(i, x) for i, x in enumerate(primals)), **params)

        return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])

    primitive = define(name, abstract_eval, batch=batch, multiple_results=True, **options)
    ad.primitive_jvps[primitive] = jvp
    return primitive


update_p = _define(
    "jgo_update",
    lambda *avals, layout, **_: layout.unflatten(avals).written,
    functools.partial(_update, Machine(on_cpu=False, kernels=False)),
    lower=_update,
    exchange=sharded.update,
    inspect=warn_of_copies,
)
reduce_p = _define(
    "jgo_reduce", _reduce_type, _reduce_at_once, lower=_reduce, exchange=sharded.reduce
)
