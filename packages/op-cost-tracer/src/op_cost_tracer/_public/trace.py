"""`trace` and `compiled_memory`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from op_cost_tracer._analysis.attribution import analyse
from op_cost_tracer._graph.registry import RuleSet
from op_cost_tracer._jax.arguments import ArgNums, FlatCall
from op_cost_tracer._jax.gpu_compiler import GpuCompiler
from op_cost_tracer._jax.loops import StatedTrips
from op_cost_tracer._jax.program import compiled_bytes, program_of
from op_cost_tracer._public.hardware import HardwareLike, resolve
from op_cost_tracer._public.report import Report, as_report
from op_cost_tracer._software.software import SoftwareLike, resolve_software
from op_cost_tracer._util.garbage import gc_paused


def trace(
    fn: Callable[..., Any],
    *,
    donate_argnums: ArgNums = (),
    static_argnums: ArgNums = (),
    while_trips: int | Mapping[str, int] | None = None,
    strict: bool = False,
    software: SoftwareLike = "xla",
) -> Callable[..., Report]:
    """Find what a JAX function costs, without running it.

    Args:
        fn: the function, or a callable model. If it is jitted, its donation and shardings apply.
        donate_argnums: the arguments whose memory the results may reuse, as for `jax.jit`.
        static_argnums: the arguments that are not traced, as for `jax.jit`.
        while_trips: the trip count of while loops that depend on data. It is one number for all of
            them, or a dict from a loop's source line, such as "solver.py:42", to its count. A
            loop with no count is guessed to make one trip, and `Report.doubts` gives its line.
        strict: raise where the default is to guess: `UnknownOpError` for an op with no rule, and
            `UncertainCostError` for a trip count, a kernel's grid or a sharding.
        software: what runs it: a `Software`, a preset's name, or the path of a TOML file.

    Returns:
        A function that takes `fn`'s arguments and returns a `Report`. They may be arrays,
        `jax.ShapeDtypeStruct`s, or trees and models of them, with or without shardings.

    Raises:
        TypeError: `fn` is not callable.
        ValueError: an argument position is out of range, a shape is symbolic, or
            `while_trips` names a line that holds no loop.

    >>> import jax
    >>> x = jax.ShapeDtypeStruct((128, 128), "float32")
    >>> report = trace(lambda x, w: jax.nn.relu(x @ w))(x, x)
    >>> report.total.matmul_flops, report.total.launches
    (4194304, 2)
    """
    check_callable("trace", fn)
    stated_trips, chosen = StatedTrips(while_trips), resolve_software(software)

    def traced(*args: Any, **kwargs: Any) -> Report:
        rules = RuleSet(strict=strict)
        call = FlatCall("trace", fn, args, kwargs, donate_argnums, static_argnums)
        with gc_paused():
            report = as_report(analyse(program_of(call, rules, stated_trips)), chosen)
        rules.warn()
        return report

    return traced


def compiled_memory(
    fn: Callable[..., Any], *, donate_argnums: ArgNums = (), hardware: HardwareLike | None = None
) -> Callable[..., int]:
    """Compile a function, to get XLA's own figure for its memory.

    Args:
        fn: the function, as for `trace`.
        donate_argnums: the arguments whose memory the results may reuse, as for `jax.jit`.
        hardware: an NVIDIA GPU to compile for in place of the local device, such as "h100-sxm".
            This needs the extra `cuda`, but no GPU, and a mesh may have any number of them.

    Returns:
        A function that takes `fn`'s arguments and returns the bytes needed on one device:
        arguments + outputs − aliased + temporaries.

    Raises:
        TypeError: `fn` is not callable.
        ValueError: `hardware` is no NVIDIA GPU with a built-in profile.
        ImportError: `hardware` is given, and the extra `cuda` is not installed.

    >>> import jax
    >>> x = jax.ShapeDtypeStruct((1024,), "float32")
    >>> compiled_memory(lambda x: x + 1)(x), compiled_memory(lambda x: x + 1, donate_argnums=0)(x)
    (8192, 4096)
    """
    check_callable("compiled_memory", fn)
    gpu = None if hardware is None else GpuCompiler(resolve(hardware))

    def compiled(*args: Any, **kwargs: Any) -> int:
        call = FlatCall("compiled_memory", fn, args, kwargs, donate_argnums, ())
        return compiled_bytes(call, gpu)

    return compiled


def check_callable(where: str, fn: object) -> None:
    if not callable(fn):
        raise TypeError(
            f"{where}: fn must be a function, got a {type(fn).__name__}. Write {where}(fn)(*args)."
        )
