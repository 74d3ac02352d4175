"""Single ATen ops that profilers timed on GPUs. Each is traced again from its shapes and strides.

`eager_kernels.csv` has those of 10 µs or more, without copies to and from the host. They are from
the traces of AMD-AGI/TraceLens and facebookresearch/HolisticTraceAnalysis (both MIT).
"""

import csv
import functools
from pathlib import Path
from typing import NamedTuple

from op_cost_tracer._measured.events import Operands
from op_cost_tracer.torch import _profiled


class TimedOp(NamedTuple):
    source: str
    hardware: str
    op: str
    seconds: float
    kernels: list  # the rows of our trace


def replayed(row):
    """The row's kernels in our trace, or None if the profiler recorded too little of the call."""
    recorded = (row[key] for key in ("shapes", "dtypes", "strides", "scalars"))
    return _profiled.replayed(Operands(f"aten::{row['op']}", *recorded))


@functools.cache
def timed_ops(file="eager_kernels.csv"):
    """The ops that could be traced again, and how many rows there are in all."""
    with Path(__file__).with_name(file).open(newline="") as stream:
        rows = list(csv.DictReader(stream))
    found = (
        TimedOp(row["source"], row["hardware"], row["op"], float(row["us"]) / 1e6, replayed(row))
        for row in rows
    )
    return [op for op in found if op.kernels], len(rows)
