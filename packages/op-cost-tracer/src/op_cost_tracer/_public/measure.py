"""`measure`, for JAX."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from typing import Any

import jax

from op_cost_tracer._analysis.attribution import analyse
from op_cost_tracer._graph.registry import RuleSet
from op_cost_tracer._jax.arguments import FlatCall
from op_cost_tracer._jax.labelled import LabelledCall
from op_cost_tracer._measured.join import give_every_op_a_layer
from op_cost_tracer._measured.read import read_trace
from op_cost_tracer._public.comparison import (
    MEASURED_STEPS,
    WARM_UP_STEPS,
    Comparison,
    compared,
    local_hardware,
)
from op_cost_tracer._public.hardware import HardwareLike, resolve
from op_cost_tracer._public.report import as_report
from op_cost_tracer._public.trace import check_callable
from op_cost_tracer._software.software import Software


def measure(
    fn: Callable[..., Any], hardware: HardwareLike | None = None
) -> Callable[..., Comparison]:
    """Run a JAX step under the profiler, and compare it with its prediction, layer by layer.

    The step is compiled as one program, warmed up, and run five times. Its arguments are left as
    they were, even those that it donates.

    Args:
        fn: the function, or a callable model, as for `trace`.
        hardware: the profile to predict with. The default is the local device's built-in one. A
            device that has none, such as a CPU, is measured once, in some seconds.

    Returns:
        A function that takes `fn`'s arguments, as real arrays, and returns a `Comparison`.

    Raises:
        TypeError: `fn` is not callable, or an argument is only a shape.
    """
    check_callable("measure", fn)
    given = None if hardware is None else resolve(hardware)

    def measured(*args: Any, **kwargs: Any) -> Comparison:
        rules = RuleSet(strict=False)
        step = LabelledCall(FlatCall("measure", fn, args, kwargs, (), ()), rules)
        give_every_op_a_layer(step.program.graph)
        report = as_report(analyse(step.program), Software.named("xla"))
        rules.warn()
        for _ in range(WARM_UP_STEPS):
            step.run()
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # it would slow the host down
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder, profiler_options=options):
                for number in range(MEASURED_STEPS):
                    with jax.profiler.StepTraceAnnotation("step", step_num=number):
                        step.run()
            timeline = read_trace(folder)
        chosen = given or timeline.hardware or local_hardware(jax.default_backend())
        return compared(report.name, timeline, report, chosen, tags=step.labels())

    return measured
