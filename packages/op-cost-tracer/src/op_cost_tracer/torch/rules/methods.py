"""Which of its kernels eager torch picks for an op on a GPU, from the operands' strides and dtypes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from op_cost_tracer._graph.methods import TILE, Method
from op_cost_tracer._graph.work import Work
from op_cost_tracer.torch.rules.arithmetic import OpCall

_VECTOR_BYTES = 16  # the widest load
_FILLING_ROWS = 256  # fewer rows leave cores idle, and take as long as this many
_ROW_THREADS = 512  # a norm gives each row threads for at least this many elements
_FILLING_BLOCKS = 128  # the same for blocks so large that a core runs one at a time
_LONGEST_ROW = 2**17  # a reduction shares a longer row among several blocks
_WARP_ROW_BYTES = 4096  # the longest row of a softmax that one warp keeps in its registers

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "_addmm_activation")
_COPIES = ("copy", "_to_copy", "clone", "fill", "zero")
# These work out the place of every element, however their operands lie.
_INDEXED = ("upsample", "_pad", "index", "flip", "roll", "tril", "triu", "repeat", "shuffle")


def eager_method(call: OpCall, work: Work, tags: Sequence[Any]) -> Method | None:
    """None stands for a kernel that is as fast as its FLOPs and its bytes allow."""
    name, inputs, outputs = call.name, call.inputs, call.outputs
    if work.method or not outputs or not all(tensor.numel() for tensor in outputs[:1]):
        return work.method
    if name in _PRODUCTS:
        lhs, rhs = inputs[1:3] if "add" in name else inputs[:2]
        return _product(lhs, rhs, outputs[0])
    if work.kernel_class == "attention":
        return _attention(work)
    if work.matmul_flops or not inputs:
        return None
    if torch.Tag.pointwise in tags or name in _COPIES:
        return _elementwise(inputs, outputs[0])
    if name in ("cat", "stack") or any(word in name for word in _INDEXED):
        return Method("strided", outputs[0].numel())
    if "pool" in name:
        return Method("pooling", outputs[0].numel())
    if not inputs[0].numel():  # an empty batch, whose sums and whose weights' gradients are zeros
        return None
    if "batch_norm" in name:
        return _batch_norm(call)
    if "softmax" in name:
        return _softmax(call)
    if any(word in name for word in ("layer_norm", "rms_norm", "group_norm")):
        return _norm(call)
    if torch.Tag.reduction in tags or name.startswith("cum"):
        # A block of threads takes a whole row, unless that is very long.
        size = inputs[0].numel()
        row = min(size // outputs[0].numel(), _LONGEST_ROW)
        return Method("reduction", max(size, _FILLING_ROWS * row))
    return None


def compiled_method(eager: Method | None) -> Method | None:
    """Inductor puts the channels of convolutions last, adds their biases itself, and pads matmuls."""
    if eager is None or eager.name == "unaligned":
        return None
    if eager.name in ("convolution", "depthwise", "planar_depthwise"):
        return Method("convolution" if eager.name == "convolution" else "depthwise", eager.elements)
    return eager


def _elementwise(inputs: list[Any], result: Any) -> Method | None:
    """The vectorised kernel needs operands that all lie alike, with no gaps and no casts."""
    operands = [tensor for tensor in inputs if tensor.dim()]  # a scalar is passed by value
    places = [_strides(tensor, result) for tensor in (result, *operands)]
    if not places[0]:
        return None
    fastest = places[0].index(min(places[0]))
    if any(own[fastest] > 1 and 1 in own for own in places[1:]):
        return Method("transposing", result.numel())
    span = 1 + sum(
        (size - 1) * step for size, step in zip(result.shape, result.stride(), strict=True)
    )
    alike = span == result.numel() and all(own == places[0] for own in places)
    dtypes = {tensor.dtype for tensor in (result, *operands)} - {torch.bool}
    # Only the casts from float32 to 16 bits have vectorised kernels of their own.
    narrows = result.element_size() == 2 and dtypes - {result.dtype} == {torch.float32}
    sources = {tensor.dtype for tensor in operands if tensor is not result}
    if alike and (len(dtypes) <= 1 or (narrows and len(sources) == 1)):
        return None
    return Method("strided", result.numel())


def _strides(tensor: Any, result: Any) -> list[int]:
    """An operand's stride along each of the result's axes that is longer than 1."""
    steps = [0] * (result.dim() - tensor.dim())
    steps += [
        step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return [step for size, step in zip(result.shape, steps, strict=False) if size > 1]


def _product(lhs: Any, rhs: Any, result: Any) -> Method | None:
    """If rows do not start at multiples of 16 bytes, tiles are loaded in smaller pieces."""
    *batch, m, n = result.shape
    k, size = lhs.shape[-1], lhs.element_size()
    if min(m, n, k) <= 1:
        return None
    row_steps = [max(tensor.stride()[-2:]) for tensor in (lhs, rhs, result)]
    piece_bytes = math.gcd(_VECTOR_BYTES, *(step * size for step in row_steps))
    if piece_bytes == _VECTOR_BYTES:
        return None
    loaded = k * (m * math.ceil(n / TILE) + n * math.ceil(m / TILE))
    return Method("unaligned", math.prod(batch) * (loaded + m * n) * size // piece_bytes)


def _attention(work: Work) -> Method | None:
    """A block of threads takes one head's tile of queries, so few of those leave cores idle."""
    if not work.dims or not work.matmul_flops:
        return None
    queries, keys, width = work.dims
    each_head = 2 * queries * keys * width  # multiply-adds
    heads = max(1, work.matmul_flops // (2 * each_head))
    blocks = heads * math.ceil(queries / TILE)
    if blocks >= _FILLING_BLOCKS:
        return None
    return Method("small_attention", work.matmul_flops // 2 * _FILLING_BLOCKS // blocks)


def _batch_norm(call: OpCall) -> Method | None:
    """The statistics, or their gradients, need a pass of their own over the inputs."""
    source = call.inputs[0]
    # With the channels first, a block of threads takes a whole channel.
    rows = _FILLING_ROWS if source.stride(1) == 1 else source.shape[1]
    elements = source.numel() * max(rows, _FILLING_ROWS) // rows
    if "backward" in call.name:
        return Method("batch_norm", 2 * elements, extra_passes=2 / 3)
    if call.args.get("training", "with_update" in call.name):
        return Method("batch_norm", elements, extra_passes=1 / 2)
    return Method("strided", source.numel())


def _softmax(call: OpCall) -> Method:
    """A long row is read for its maximum, for its sum, and for the result."""
    rows, axis = call.inputs[0], call.args.get("dim")
    width = rows.shape[-1 if axis is None else axis] if rows.dim() else 1
    if width * rows.element_size() <= _WARP_ROW_BYTES:
        return Method("rows", rows.numel())
    elements = max(rows.numel(), _FILLING_ROWS * width)
    return Method("rows", elements * 3 // 2, extra_passes=1 / 3 if "backward" in call.name else 1)


def _norm(call: OpCall) -> Method:
    """The gradients of the scales need a second pass over the inputs."""
    size = call.inputs[0].numel()
    grouped = "group" in call.args
    if grouped:
        rows = call.args["N"] * call.args["group"]
    else:
        rows = size // math.prod(call.args["normalized_shape"])
    elements = max(rows, _FILLING_ROWS) * max(size // rows, _ROW_THREADS)
    if "backward" in call.name:
        return Method("rows", 2 * elements, extra_passes=2 / 3)
    return Method("rows", elements, extra_passes=1 / 2 if grouped else 0)
