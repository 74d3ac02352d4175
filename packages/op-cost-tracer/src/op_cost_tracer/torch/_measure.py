"""`measure`, for torch."""

from __future__ import annotations

import contextlib
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import profiler
from torch.nn.modules import module as module_hooks

from op_cost_tracer._graph.nodes import TOP
from op_cost_tracer._graph.program import Program
from op_cost_tracer._graph.registry import RuleSet
from op_cost_tracer._measured.events import LAYER_MARK
from op_cost_tracer._measured.join import give_every_op_a_layer
from op_cost_tracer._measured.read import read_trace
from op_cost_tracer._public.comparison import MEASURED_STEPS, WARM_UP_STEPS, Comparison, compared
from op_cost_tracer._public.hardware import HardwareLike, resolve
from op_cost_tracer.torch._profiled import replayed
from op_cost_tracer.torch._trace import TracedCall


def measure(
    module_or_fn: Callable[..., Any], hardware: HardwareLike | None = None
) -> Callable[..., Comparison]:
    """Run a torch step under the profiler, and compare it with its prediction, layer by layer.

    The step really runs, seven times, so an optimiser in it changes the weights.

    Args:
        module_or_fn: A module, or a function of tensors, as for `trace`.
        hardware: The profile to predict with. The default is the built-in one of the GPU that the
            step uses. A CPU is measured once, in some seconds.

    Returns:
        A function of the same arguments, with real tensors, that returns a `Comparison`.

    Raises:
        TypeError: `module_or_fn` is not callable.
        ValueError: the step runs on a GPU that has no built-in profile, and `hardware` is not given.
    """
    if not callable(module_or_fn) or isinstance(module_or_fn, type):
        raise TypeError(
            f"measure: expected a module or a function, got {module_or_fn!r:.60}. "
            "Write measure(model)(*args)."
        )
    given = None if hardware is None else resolve(hardware)

    def measured(*args: Any, **kwargs: Any) -> Comparison:
        def run() -> None:
            module_or_fn(*args, **kwargs)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()

        run()  # after which an optimiser has its state, as in the steps that are measured
        rules = RuleSet(strict=False)
        traced = _WhollyNamedCall(rules, ())
        report, paths = traced.report(module_or_fn, args, kwargs), traced.state.paths
        rules.warn()
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), _named(paths):
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
            for _ in range(WARM_UP_STEPS - 1):
                run()
            warnings.filterwarnings("ignore", ".*Profiler clears events")
            with profiler.profile(record_shapes=True) as recording:
                for number in range(MEASURED_STEPS):
                    with profiler.record_function(f"ProfilerStep#{number}"):
                        run()
            recording.export_chrome_trace(path := os.path.join(folder, "trace.json"))
            timeline = read_trace(path)
        tags = {path: (path or TOP, "") for path in ("", "optimizer", *paths.values())}
        return compared(report.name, timeline, report, given, replayed, tags)

    return measured


class _WhollyNamedCall(TracedCall):
    def _finish(self, fn: Any) -> Program:
        program = super()._finish(fn)
        give_every_op_a_layer(program.graph)
        return program


@contextlib.contextmanager
def _named(paths: Mapping[int, str]) -> Iterator[None]:
    """Mark the time of each module with its path. Compiled code is left as it is."""
    entered: list[profiler.record_function] = []

    def enter(module: torch.nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling() and id(module) in paths:
            entered.append(profiler.record_function(LAYER_MARK + paths[id(module)]).__enter__())

    def leave(module: torch.nn.Module, *_: object) -> None:
        if not torch.compiler.is_compiling() and id(module) in paths:
            entered.pop().__exit__(None, None, None)

    with (
        module_hooks.register_module_forward_pre_hook(enter),
        module_hooks.register_module_forward_hook(leave, always_call=True),
    ):
        yield
