"""Define a primitive from its implementation on one device, and that on a mesh."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from .. import _compat
from .._backends import library
from .._backends.machine import Machine
from .._compat import Aval, AxisData, Value
from .._types import mesh_of

Function = Callable[..., Any]


def define(
    name: str,
    abstract_eval: Function,
    *,
    batch: Function,
    lower: Function,
    exchange: Function | None = None,
    on_export: Function | None = None,
    inspect: Function | None = None,
    multiple_results: bool = False,
) -> Primitive:
    """Make a primitive that runs eagerly, under vmap and on every platform.

    Args:
        name: The name that jaxprs show.
        abstract_eval: Gives the results' types from the operands'.
        batch: The batching rule, called only if some operand is batched.
        lower: The implementation, which takes a `Machine` before the operands. That may use the
            C++ kernels if the primitive's `kernels` parameter is true.
        exchange: A function of `_backends/sharded.py`, which is tried before `lower`.
        on_export: Given the parameters, returns the implementation for `jax.export`, or None.
        inspect: Is shown the context of each lowering, and the parameters.
        multiple_results: Whether the primitive returns a list.
    """
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_abstract_eval(abstract_eval)

    @functools.lru_cache(maxsize=512)
    def compiled(**params: Any) -> Function:
        return jax.jit(lambda *args: primitive.bind(*args, **params))

    @primitive.def_impl
    def run(*args: Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(**params)(*args)

    def batch_rule(
        axis: AxisData, args: Sequence[Value], dims: Sequence[int | None], **params: Any
    ) -> Any:
        if all(dim is None for dim in dims):
            out = primitive.bind(*args, **params)
            return out, [None] * len(out) if multiple_results else None
        return batch(axis, args, dims, **params)

    def lowering(cpu: bool, ctx: mlir.LoweringRuleContext, *operands: Value, **params: Any) -> Any:
        exported = _compat.is_exported(ctx)
        kernels = params.pop("kernels", False) and cpu and not exported and library.load().active
        params.pop("out_sharding", None)
        if inspect and not exported:
            inspect(ctx, **params)

        special = None
        if on_export and exported:
            special = on_export(**params)
        elif exchange:
            special = exchange(ctx.avals_in, ctx.avals_out, Machine(cpu, kernels), **params)
        # XLA cannot partition a custom call, and would gather the whole table to feed it.
        machine = Machine(cpu, kernels and not _compat.is_partitioned(ctx))
        return _lower(special or functools.partial(lower, machine), ctx, *operands, **params)

    batching.fancy_primitive_batchers[primitive] = batch_rule
    mlir.register_lowering(primitive, functools.partial(lowering, False))
    mlir.register_lowering(primitive, functools.partial(lowering, True), platform="cpu")
    return primitive


def _lower(fn: Function, ctx: mlir.LoweringRuleContext, *operands: Value, **params: Any) -> Any:
    """Lower `fn` with every explicit mesh axis made automatic, and pin its results' shardings."""
    mesh = mesh_of([*ctx.avals_in, *ctx.avals_out])
    explicit = mesh.explicit_axes
    if mesh.empty:
        mesh = _compat.program_mesh(ctx)
    mesh = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))

    def pinned(*args: Array) -> list[Array]:
        outs = jax.tree.leaves(fn(*args, **params))
        if not explicit:
            return outs
        specs = [aval.sharding.spec for aval in ctx.avals_out]  # type: ignore[attr-defined]
        return lax.with_sharding_constraint(outs, specs)

    def plain(aval: Aval) -> ShapedArray:
        return ShapedArray(aval.shape, aval.dtype, sharding=NamedSharding(mesh, PartitionSpec()))

    with jax.sharding.use_abstract_mesh(mesh), jax.disable_jit(False):
        inner = ctx.replace(
            avals_in=[*map(plain, ctx.avals_in)], avals_out=[*map(plain, ctx.avals_out)]
        )
        return mlir.lower_fun(pinned, multiple_results=True)(inner, *operands)


def batch_in_front(
    axis: AxisData, args: Sequence[Value], dims: Sequence[int | None]
) -> list[Array]:
    """Every argument with the mapped axis first, broadcast if it had none."""
    return [
        batching.bdim_at_front(x, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
        for x, dim in zip(args, dims, strict=True)
    ]
