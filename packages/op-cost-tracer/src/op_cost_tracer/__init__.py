"""FLOPs, bytes, peak memory, communication and time of a model, without running it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from op_cost_tracer._analysis.rows import Buffer, Collective
    from op_cost_tracer._compare import compare
    from op_cost_tracer._formats.comparison_file import ComparedRow, Finding
    from op_cost_tracer._graph.cost import Cost
    from op_cost_tracer._graph.op import OpInfo, TensorInfo
    from op_cost_tracer._graph.regions import region
    from op_cost_tracer._graph.registry import (
        UncertainCostError,
        UnknownOpError,
        UnknownOpWarning,
        register_rule,
    )
    from op_cost_tracer._hardware.profile import Efficiency, Links
    from op_cost_tracer._measured.read import read_trace
    from op_cost_tracer._measured.timeline import Timeline
    from op_cost_tracer._planning.fit import fit
    from op_cost_tracer._planning.plans import Candidate, FitResult, Plan
    from op_cost_tracer._public.comparison import Comparison
    from op_cost_tracer._public.hardware import Hardware
    from op_cost_tracer._public.measure import measure
    from op_cost_tracer._public.report import Report
    from op_cost_tracer._public.trace import compiled_memory, trace
    from op_cost_tracer._serving.api import serve
    from op_cost_tracer._serving.result import Serving, ServingPlans
    from op_cost_tracer._serving.search import plan_serving
    from op_cost_tracer._software.software import Software
    from op_cost_tracer._steps.api import trace_model
    from op_cost_tracer._timing.estimate import Estimate
    from op_cost_tracer._timing.kernels import Times

__all__ = [
    # Tracing
    "trace",
    "trace_model",
    "region",
    "compiled_memory",
    # Results
    "Report",
    "Cost",
    "Buffer",
    "Collective",
    # Time
    "Hardware",
    "Software",
    "Links",
    "Efficiency",
    "Estimate",
    "Times",
    # Planning
    "fit",
    "Plan",
    "Candidate",
    "FitResult",
    # Serving
    "serve",
    "Serving",
    "plan_serving",
    "ServingPlans",
    # Measuring
    "read_trace",
    "compare",
    "measure",
    "Timeline",
    "Comparison",
    "ComparedRow",
    "Finding",
    # Rules
    "register_rule",
    "OpInfo",
    "TensorInfo",
    "UnknownOpError",
    "UncertainCostError",
    "UnknownOpWarning",
]

# Those that need no JAX come first.
_MODULES = (
    *("_analysis.rows", "_graph.cost", "_hardware.profile", "_software.software"),
    *("_public.hardware", "_timing.kernels", "_timing.estimate", "_public.report"),
    *("_planning.plans", "_serving.result", "_graph.op", "_public.trace"),
    *("_graph.regions", "_graph.registry", "_steps.api", "_planning.fit", "_serving.api"),
    "_serving.search",
)
# These have their own places, as no other name should wait for their protobuf library.
_MEASURING = {
    "read_trace": "_measured.read",
    "compare": "_compare",
    "measure": "_public.measure",
    "Timeline": "_measured.timeline",
    "Comparison": "_public.comparison",
    "ComparedRow": "_formats.comparison_file",
    "Finding": "_formats.comparison_file",
}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that a program that only reads profiles need not wait for JAX.
    modules = [_MEASURING[name]] if name in _MEASURING else _MODULES
    for module in modules if name in __all__ else ():
        found = vars(importlib.import_module(f"{__name__}.{module}"))
        if name in found:
            globals()[name] = found[name]
            return found[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
