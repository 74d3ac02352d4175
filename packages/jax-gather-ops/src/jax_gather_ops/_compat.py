"""Everything that reads JAX's internals, or differs between its supported versions."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, primitives
from jax.extend.mlir import ir
from jax.interpreters import mlir, partial_eval
from jax.sharding import AbstractMesh, AxisType, Sharding

# JAX exports no type for these.
# The type of a traced value, as `jax.typeof` gives it: a shape, a dtype and a sharding.
Aval: TypeAlias = Any
# What a batching rule is told of the mapped axis: its `size` and its `explicit_mesh_axis`.
AxisData: TypeAlias = Any
# What a jaxpr's variable holds while it is interpreted: an array, a tracer or a literal's scalar.
Value: TypeAlias = Any
# A `JaxprEqn` whose variables are known to be arrays, which its own type does not say.
Equation: TypeAlias = Any

# The primitives that treat each element apart from the others.
ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag
    integer_pow is_finite le log log1p logistic lt max min mul ne neg nextafter not or pow real
    reduce_precision rem round rsqrt select_n sign sin sinh sqrt square
    stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA will split the operation being lowered over several devices."""
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        sizes = context.mesh.shape.items()
        return any(size > 1 for name, size in sizes if name not in context.manual_axes)
    return getattr(context, "num_devices", 1) > 1


def is_exported(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the program is being lowered for `jax.export`."""
    return ctx.module_context.lowering_parameters.for_export


def program_mesh(ctx: mlir.LoweringRuleContext) -> AbstractMesh:
    """The mesh of the program being lowered, for operands whose types name none."""
    if not is_partitioned(ctx):
        return AbstractMesh((), ())
    context: Any = ctx.module_context.axis_context
    return context.abstract_mesh or AbstractMesh(
        (context.num_devices,), ("devices",), (AxisType.Auto,)
    )


def donated_arguments(ctx: mlir.LoweringRuleContext, aval: Aval) -> list[bool]:
    """For each argument of the program being lowered that has this type, whether it is donated."""
    main: Any = ir.SymbolTable(ctx.module_context.module.operation)["main"]
    wanted = ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype))
    marks = main.arg_attrs if "arg_attrs" in main.attributes else [()] * len(main.arguments)
    return [
        "tf.aliasing_output" in mark or "jax.buffer_donor" in mark
        for argument, mark in zip(main.arguments, marks, strict=True)
        if argument.type == wanted
    ]


def is_lowering_a_loop() -> bool:
    """Whether the operation being lowered is in the body of a loop. Only the stack shows that.

    A loop whose condition is a bare flag does not count: `skip_nonfinite` runs one in each step.
    """
    return any(
        frame.f_code.co_name == "_while_lowering"
        and open_jaxpr(frame.f_locals["cond_jaxpr"])[0].eqns
        for frame, _ in traceback.walk_stack(None)
    )


def copy_first_if_alone(primitive: Primitive) -> None:
    """For a primitive that returns its two operands: drop it where the second is not used."""

    def rule(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
        # JAX 0.12 passes one more argument beside the equation.
        (eqn,) = (x for x in rest if isinstance(x, JaxprEqn))
        if used[1]:
            return [True, True], eqn
        copy = eqn.replace(
            primitive=primitives.copy_p, invars=eqn.invars[:1], outvars=eqn.outvars[:1]
        )
        return [used[0], False], copy if used[0] else None

    partial_eval.dce_rules[primitive] = rule


def open_jaxpr(jaxpr: Jaxpr | ClosedJaxpr) -> tuple[Any, list[Value]]:
    """A jaxpr and its constants. JAX 0.10 has closed and open jaxprs; 0.12 has one kind."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def remove_dead_code(
    jaxpr: Jaxpr, used_outputs: Sequence[bool], *, keep_inputs: bool = False
) -> tuple[Any, list[bool]]:
    """The part of `jaxpr` that the used outputs need, and which inputs that part reads."""
    return partial_eval.dce_jaxpr(jaxpr, list(used_outputs), instantiate=keep_inputs)


@contextlib.contextmanager
def equation_context(eqn: JaxprEqn) -> Iterator[None]:
    """Trace with the source line, name scope and mesh that `eqn` was first traced with."""
    stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=stack),
        eqn.ctx.manager,
    ):
        yield


def bind(eqn: JaxprEqn, args: Sequence[Value]) -> list[Value]:
    """Apply the operation of `eqn` to `args`."""
    outs = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(outs) if eqn.primitive.multiple_results else [outs]


def called_jaxpr(eqn: JaxprEqn) -> ClosedJaxpr:
    """The body of a call, such as `jit` or `checkpoint`."""
    (body,) = (eqn.params[name] for name in ("jaxpr", "call_jaxpr") if name in eqn.params)
    return body


def can_inline(eqn: JaxprEqn) -> bool:
    """Whether a call means no more than its body: `jit` may also fix shardings."""
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    return not any(isinstance(sharding, Sharding) for sharding in shardings)


def is_platform_dependent(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is the `cond` that `lax.platform_dependent` makes."""
    return bool(eqn.params.get("branches_platforms"))


def remat_barrier_operands(eqn: JaxprEqn) -> list[int]:
    """The operands of a `checkpoint` that JAX would put behind an optimization barrier."""
    if not eqn.params["differentiated"]:
        return []
    return np.flatnonzero(np.broadcast_to(eqn.params["prevent_cse"], len(eqn.invars))).tolist()


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many the carry."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def shard_map_options(eqn: JaxprEqn) -> dict[str, Any]:
    """The arguments of `jax.shard_map` that made `eqn`, other than `out_specs`."""
    return {
        "mesh": eqn.params["mesh"],
        "in_specs": tuple(eqn.params["in_specs"]),
        "axis_names": eqn.params["newly_manual_axes"],
        "check_vma": eqn.params["check_vma"],
    }
