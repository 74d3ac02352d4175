"""Trace an op again from what the profiler recorded of it, so that our own rules cost it."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable
from typing import Any

import torch

from op_cost_tracer._analysis.rows import KernelRow
from op_cost_tracer._measured.events import Operands
from op_cost_tracer._measured.hlo import kernel_row
from op_cost_tracer.torch import _compat
from op_cost_tracer.torch._trace import trace

aten = torch.ops.aten
_DTYPES = {
    "BFloat16": torch.bfloat16,
    "Half": torch.float16,
    "float": torch.float32,
    "double": torch.float64,
    "complex<float>": torch.complex64,
    "complex<double>": torch.complex128,
    "Float8_e4m3fn": torch.float8_e4m3fn,
    "Float8_e4m3fnuz": torch.float8_e4m3fnuz,
    "Float8_e5m2": torch.float8_e5m2,
    "long": torch.int64,
    "long int": torch.int64,
    "int": torch.int32,
    "short int": torch.int16,
    "bool": torch.bool,
    "signed char": torch.int8,
    "unsigned char": torch.uint8,
}


def replayed(operands: Operands) -> list[KernelRow] | None:
    """The op's kernels in our trace, or None if the profiler recorded too little of the call."""
    space, _, name = operands.op.rpartition("::")
    try:
        shapes, dtypes, strides, scalars = (json.loads(part or "null") for part in operands[1:])
        blank = [None] * len(shapes)
        arguments = list(map(_argument, shapes, dtypes, strides or blank, scalars or blank))
        if name.startswith("triton_") and "_tem_" not in name:
            return [_fused(name, arguments)]
        if space != "aten":
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            report = trace(_call, strict=True)(name, arguments)
    except Exception:  # the arguments are a file's, and each op refuses them in its own way
        return None
    return list(report._step.routine.kernels)


def _fused(name: str, arguments: list[Any]) -> KernelRow:
    """Inductor's kernel for elementwise ops or a reduction reads or writes each operand once."""
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    moved = sum(min(x.numel() * x.element_size(), x.untyped_storage().nbytes()) for x in tensors)
    return kernel_row(name, "float32", 0, 0, moved)


def _tensor(shape: list[int], dtype: torch.dtype, strides: list[int] | None) -> torch.Tensor:
    if not strides:
        return torch.empty(shape, dtype=dtype, device="meta")
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _argument(shape: list[Any], dtype: str, strides: list[Any] | None, text: str | None) -> Any:
    if dtype == "TensorList":  # the profiler does not record their dtype
        pairs = zip(shape, strides or [None] * len(shape), strict=True)
        return [_tensor(own, torch.bfloat16 if strides else torch.float32, s) for own, s in pairs]
    if dtype == "double" and not shape:
        return 2.0
    if (known := dtype.removeprefix("c10::")) in _DTYPES:
        return _tensor(shape, _DTYPES[known], strides)
    if not text:
        return None
    return json.loads(text.lower() + "0" if text.endswith(".") else text.lower())  # "1." or "True"


def _convolution(x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    padding, stride, dilation, groups = rest[:4]
    return aten.convolution(x, weight, bias, stride, padding, dilation, False, [0], groups)


def _attention(query: Any, key: Any, value: Any, causal: Any) -> Any:
    operands = (x.transpose(1, 2) for x in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=bool(causal))


# Ops that have no meta kernel, or whose arguments the profiler does not record in full.
_CALLS: dict[str, Callable[..., Any]] = {
    "cudnn_convolution": lambda x, weight, *rest: _convolution(x, weight, None, *rest),
    "miopen_convolution": _convolution,
    "miopen_batch_norm": aten.native_batch_norm,
    "_flash_attention_forward": lambda *args: _attention(args[0], args[1], args[2], args[8]),
    "_efficient_attention_forward": lambda *args: _attention(args[0], args[1], args[2], args[9]),
    "gelu": lambda x, *_: aten.gelu(x),
    "mm": lambda lhs, rhs, *_: aten.mm(lhs, rhs),
    "gather": lambda x, dim, index, *_: aten.gather(x, dim or 0, index),
    "cat": lambda tensors, dim, *_: aten.cat(tensors, dim or 0),
}


def _call(name: str, arguments: list[Any]) -> Any:
    """Try each overload, and pass by keyword what its schema asks for so."""
    if name in _CALLS:
        return _CALLS[name](*arguments)
    packet = getattr(aten, name)
    for overload in (getattr(packet, key) for key in packet.overloads()):
        formal = _compat.schema(overload).arguments
        if len(formal) == len(arguments):
            given = {a.name: value for a, value in zip(formal, arguments, strict=True)}
            unknown = [a for a in formal if given[a.name] is None and a.has_default_value()]
            try:
                return overload(**given | {a.name: a.default_value for a in unknown})
            except (RuntimeError, TypeError):
                continue
    raise RuntimeError(f"no overload of {name} takes these arguments")
