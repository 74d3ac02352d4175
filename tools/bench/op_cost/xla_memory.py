"""Peak memory, against XLA's own figure for an H100. No GPU is needed.

The compiler is kept out of the default environment, in the folder to which `.ci/run` installs it.
"""

import statistics
import sys
from pathlib import Path

import jax
from harness import Row
from op_cost.memory_programs import HELD_OUT, STUDIED
from op_cost_tracer import compiled_memory, trace

PLUGIN = Path(__file__).parents[3] / ".venv-h100"


def _compare(title, programs):
    errors, trivial = [], []
    for name, make in programs.items():
        fn, args = make()
        report = trace(fn)(*args)
        theirs = compiled_memory(fn, hardware="h100-sxm")(*args)
        show, error = Row("", 0, unit="B").show, 100 * (report.peak_memory / theirs - 1)
        yield Row(f"{name}: {show(report.peak_memory)}, XLA {show(theirs)}", error, unit="%")
        errors.append(abs(error))
        # The rule of thumb: the arguments, and every array that a kernel writes.
        held = sum(buffer.bytes for buffer in report.at_peak if buffer.kind == "argument")
        trivial.append(100 * abs((held + report.per_device.bytes_written) / theirs - 1))
    baseline = "nothing freed", statistics.median(trivial)
    yield Row(
        f"median of {len(errors)} {title}", statistics.median(errors), *baseline, "%", under=3
    )
    yield Row(f"worst of {len(errors)} {title}", max(errors), unit="%", under=10)


def _plugin_found():
    jax.devices()  # first, so that this process does not load the plugin
    sys.path.append(str(PLUGIN))
    return PLUGIN.exists()


def memory():
    if _plugin_found():
        yield from _compare("programs that set no rule", HELD_OUT)


def studied_memory():
    if _plugin_found():
        yield from _compare("programs that the rules were written from", STUDIED)
