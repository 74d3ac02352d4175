"""`op-cost fit`."""

from __future__ import annotations

from argparse import Namespace

from op_cost_tracer._cli.output import given, output_format, say, to_terminal, typed_command, write
from op_cost_tracer._cli.parser import FORMATS, MODEL_FLAGS
from op_cost_tracer._cli.user_file import is_user_file
from op_cost_tracer._hardware.profile import resolve
from op_cost_tracer._planning.advice import flags_that_fit
from op_cost_tracer._planning.fit import fit
from op_cost_tracer._planning.render import PlanView


def run(arguments: Namespace) -> int:
    if is_user_file(arguments.model):
        raise ValueError(
            "fit takes a named model. For your own step, call op_cost_tracer.fit from Python."
        )
    form, hardware = output_format(arguments, FORMATS), resolve(arguments.hardware)
    result = fit(
        arguments.model, hardware, arguments.devices, progress=True, **given(arguments, MODEL_FLAGS)
    )
    advice = ""
    if (nearest := result.nearest) and form != "json":
        step = {key: value for key, value in nearest.report.settings.items() if key != "model"}
        advice = flags_that_fit(arguments.model, step, nearest.report, hardware)
    view = PlanView(result, arguments.top, arguments.hardware, advice)
    if form == "table":
        write(arguments.output, view.text(terminal=to_terminal(arguments)))
    else:
        write(
            arguments.output, view.json() if form == "json" else view.html(typed_command(arguments))
        )
    if arguments.require_fit and not result.plans:
        say("failed", view.verdict())
        return 1
    return 0
