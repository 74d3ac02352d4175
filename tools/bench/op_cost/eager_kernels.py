"""Single ATen ops that profilers timed on GPUs. Each is traced again from its shapes and strides.

`eager_kernels.csv` has those of 10 µs or more, without copies to and from the host. They are from
the traces of AMD-AGI/TraceLens and facebookresearch/HolisticTraceAnalysis (both MIT).
"""

import csv
import functools
import json
from pathlib import Path
from typing import NamedTuple

import torch
from op_cost_tracer.torch import trace

aten = torch.ops.aten
_DTYPES = {
    "BFloat16": torch.bfloat16,
    "Half": torch.float16,
    "float": torch.float32,
    "double": torch.float64,
    "complex<float>": torch.complex64,
    "complex<double>": torch.complex128,
    "long": torch.int64,
    "long int": torch.int64,
    "int": torch.int32,
    "bool": torch.bool,
    "unsigned char": torch.uint8,
}


class TimedOp(NamedTuple):
    source: str
    hardware: str
    op: str
    seconds: float
    kernels: list  # the rows of our trace


def _tensor(shape, dtype, strides):
    if not strides:
        return torch.empty(shape, dtype=dtype, device="meta")
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _argument(shape, dtype, strides, text):
    if dtype == "TensorList":  # the profiler does not record their dtype
        pairs = zip(shape, strides or [None] * len(shape), strict=True)
        return [_tensor(own, torch.bfloat16 if strides else torch.float32, s) for own, s in pairs]
    if dtype == "double" and not shape:
        return 2.0
    if dtype in _DTYPES:
        return _tensor(shape, _DTYPES[dtype], strides)
    return json.loads(text.lower() + "0" * text.endswith(".")) if text else None


def _convolution(x, weight, bias, padding, stride, dilation, groups, *_):
    return aten.convolution(x, weight, bias, stride, padding, dilation, False, [0], groups)


def _attention(query, key, value, causal):
    operands = (x.transpose(1, 2) for x in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=bool(causal))


# Ops that have no meta kernel, or whose arguments the profiler does not record in full.
_CALLS = {
    "cudnn_convolution": lambda x, weight, *rest: _convolution(x, weight, None, *rest),
    "miopen_convolution": _convolution,
    "miopen_batch_norm": aten.native_batch_norm,
    "_flash_attention_forward": lambda *args: _attention(*args[:3], args[8]),
    "_efficient_attention_forward": lambda *args: _attention(*args[:3], args[9]),
    "gelu": lambda x, _: aten.gelu(x),
    "mm": lambda lhs, rhs, *_: aten.mm(lhs, rhs),
    "gather": lambda x, dim, index, *_: aten.gather(x, dim or 0, index),
    "cat": lambda tensors, dim: aten.cat(tensors, dim or 0),
}


def _call(name, arguments):
    """Try each overload, and pass by keyword what its schema asks for so."""
    if name in _CALLS:
        return _CALLS[name](*arguments)
    packet = getattr(aten, name)
    for overload in (getattr(packet, key) for key in packet.overloads()):
        formal = overload._schema.arguments
        if len(formal) == len(arguments):
            given = {a.name: value for a, value in zip(formal, arguments, strict=True)}
            unknown = [a for a in formal if given[a.name] is None and a.has_default_value()]
            try:
                return overload(**given | {a.name: a.default_value for a in unknown})
            except (RuntimeError, TypeError):
                continue
    raise RuntimeError(f"no overload of {name} takes these arguments")


def replayed(row):
    """The row's kernels in our trace, or None if the profiler recorded too little of the call."""
    shapes, dtypes = json.loads(row["shapes"]), json.loads(row["dtypes"])
    strides, scalars = (json.loads(row[key] or "null") for key in ("strides", "scalars"))
    blank = [None] * len(shapes)
    try:
        arguments = list(map(_argument, shapes, dtypes, strides or blank, scalars or blank))
        report = trace(_call)(row["op"], arguments)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None
    return list(report._step.routine.kernels)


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
