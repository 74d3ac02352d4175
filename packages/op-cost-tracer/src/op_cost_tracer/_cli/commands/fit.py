"""`op-cost fit`."""

from __future__ import annotations

import dataclasses
from types import SimpleNamespace

from op_cost_tracer._cli.output import given, say, show, write
from op_cost_tracer._cli.user_file import is_user_file
from op_cost_tracer._options.declare import defaults_of
from op_cost_tracer._options.model import Options
from op_cost_tracer._planning.fit import fit
from op_cost_tracer._planning.frameworks import translations
from op_cost_tracer._render.plans import PlanView


def run(arguments: SimpleNamespace) -> int:
    if is_user_file(arguments.model):
        raise ValueError(
            "fit takes a named model. For your own step, call op_cost_tracer.fit from Python."
        )
    form, flags = arguments.format, given(arguments, defaults_of(Options))
    result = fit(arguments.model, arguments.hardware, arguments.devices, progress=True, **flags)
    shown = [result.nearest] if result.nearest else result.plans[: arguments.top or 10]
    needs_advice = result.nearest and form != "json"
    view = PlanView(
        candidates=[(dataclasses.asdict(c.plan), c.report, c.estimate) for c in shown],
        count=len(result.plans),
        fewest_devices=result.fewest_devices,
        notes=result.notes,
        hardware=arguments.hardware,
        frameworks=translations(shown[0].report),
        advice=shown[0].report._with_advice(otherwise="")._advice if needs_advice else "",
    )
    if form == "json":
        write(arguments.file, view.json())
    else:
        show(arguments, view.blocks(), again=True)
    if arguments.require_fit and not result.plans:
        say("failed", view.verdict())
        return 1
    return 0
