"""`op-cost diff`."""

from __future__ import annotations

from argparse import Namespace

from op_cost_tracer._cli.output import output_format, say, to_terminal, typed_command, write
from op_cost_tracer._formats.report_file import load_report
from op_cost_tracer._render.diff import diff_to_html, diff_to_text, failures, timed_alike


def run(arguments: Namespace) -> int:
    form = output_format(arguments, ("table", "html"))
    old, new, budget = load_report(arguments.old), load_report(arguments.new), arguments.fail_over
    on_a_device = bool(old.hardware or new.hardware)
    old, new = timed_alike(old, new)
    over = [] if budget is None else failures(old, new, budget, on_a_device=on_a_device)
    for text in over:
        say("failed", text)
    if form == "html":
        write(arguments.output, diff_to_html(old, new, over, typed_command(arguments)))
    else:
        write(arguments.output, diff_to_text(old, new, terminal=to_terminal(arguments)))
    return int(bool(over))
