"""`op-cost report`."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable

from op_cost_tracer._cli.output import given, output_format, say, to_terminal, write
from op_cost_tracer._cli.parser import MODEL_FLAGS, REPORT_FORMATS
from op_cost_tracer._cli.user_file import is_user_file, trace_user_file
from op_cost_tracer._formats.report_file import to_json
from op_cost_tracer._graph.registry import UnknownOpWarning
from op_cost_tracer._hardware.profile import resolve
from op_cost_tracer._models.api import trace_model
from op_cost_tracer._planning.advice import advise
from op_cost_tracer._render.flags import flag
from op_cost_tracer._render.report_page import to_html
from op_cost_tracer._render.spreadsheet import to_csv
from op_cost_tracer._render.summary import verdict
from op_cost_tracer._render.terminal import to_text


def run(arguments: Namespace) -> int:
    warnings.simplefilter("always", UnknownOpWarning)
    form, flags = output_format(arguments, REPORT_FORMATS), given(arguments, MODEL_FLAGS)
    _refuse_idle_flags(arguments, form)
    hardware = None if arguments.hardware is None else resolve(arguments.hardware)
    named = not is_user_file(arguments.model)
    if named:
        report = trace_model(arguments.model, **flags)
    elif flags:
        raise ValueError(
            f"{flag(next(iter(flags)))} is for named models, but {arguments.model} builds its own step. Leave it out."
        )
    else:
        # What the user's file prints must not end up in the report.
        with contextlib.redirect_stdout(sys.stderr):
            report = dataclasses.replace(
                trace_user_file(arguments.model), settings={"model": arguments.model}
            )
    fits = True
    if hardware is not None:
        report = report.on(hardware)
        fits = bool(report.estimate and report.estimate.fits)
        if named and form in ("table", "html") and not fits:
            report = dataclasses.replace(
                report, _advice=advise(arguments.model, flags, report, hardware)
            )
    renderers: dict[str, Callable[[], str]] = {
        "table": lambda: to_text(report, arguments.by, terminal=to_terminal(arguments)),
        "json": lambda: to_json(report),
        "csv": lambda: to_csv(report, arguments.by),
        "html": lambda: to_html(report, arguments.hardware),
        "trace": report.to_chrome_trace,
    }
    write(arguments.output, renderers[form]())
    if arguments.require_fit and not fits:
        say("failed", verdict(report) or "")
        return 1
    return 0


def _refuse_idle_flags(arguments: Namespace, form: str) -> None:
    if arguments.by_given and form not in ("table", "csv"):
        raise ValueError(
            f"--by has no effect with --format {form}. Leave it out, or use table or csv."
        )
    if arguments.hardware and form == "csv" and arguments.by != "layer":
        raise ValueError(
            f"--hardware has no effect on a CSV by {arguments.by}, as only layers have times. Leave it out."
        )
    if arguments.require_fit and not arguments.hardware:
        raise ValueError("--require-fit needs a device to fit on. Add --hardware NAME.")
    for name in given(arguments, ("tokens", "price")):
        if form in ("csv", "trace"):
            raise ValueError(f"{flag(name)} has no effect with --format {form}. Leave it out.")
        if not arguments.hardware:
            raise ValueError(f"{flag(name)} has no effect without a time. Add --hardware NAME.")
