"""Rules for products, convolutions, attention and recurrent layers."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from op_cost_tracer._graph.formulas import attention, causal_density, convolution, grouped, matmul
from op_cost_tracer._graph.work import Kind, Work
from op_cost_tracer.torch.rules.arithmetic import RULES, OpCall, info, rule

__all__ = ["RULES", "allows_tf32", "grouped_matmul"]


def allows_tf32(op_name: str) -> bool:
    """Whether a GPU may run this float32 op in TF32. By default only cuDNN's ops may."""
    cudnn = torch.backends.cudnn
    if "conv" in op_name:
        return bool(cudnn.conv.fp32_precision == "tf32")
    switch = cudnn.rnn if "rnn" in op_name else torch.backends.cuda.matmul
    return bool(switch.fp32_precision == "tf32")


def _product(lhs: torch.Tensor, rhs: torch.Tensor) -> Work:
    *batch, m, k = lhs.shape if lhs.dim() > 1 else (1, *lhs.shape)
    n = rhs.shape[-1] if rhs.dim() > 1 else 1
    return matmul(info(lhs), info(rhs), math.prod(batch), m, n, k)


def _with_extra_flops(work: Work, flops: int) -> Work:
    return dataclasses.replace(work, other_flops=work.other_flops + flops)


rule("mm bmm mv dot vdot _int_mm _scaled_mm _scaled_mm_v2")(lambda call: _product(*call.inputs[:2]))


@rule("addmm addmv addbmm baddbmm _addmm_activation")
def _product_and_sum(call: OpCall) -> Work:
    beta, alpha = call.args["beta"], call.args["alpha"]
    passes = (beta != 0) + (beta not in (0, 1)) + (alpha != 1) + ("activation" in call.name)
    return _with_extra_flops(_product(*call.inputs[1:3]), passes * call.outputs[0].numel())


@rule("addr")
def _outer_product(call: OpCall) -> Work:
    _, lhs, rhs = call.inputs[:3]
    return _product(lhs[:, None], rhs[None])


@rule(
    """_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _dyn_quant_matmul_4bit
    _weight_int4pack_mm_with_scales_and_zeros _mixed_dtypes_linear mkldnn_linear"""
)
def _packed_product(call: OpCall) -> Work:
    rows, result = info(call.inputs[0]), call.outputs[0]
    return matmul(rows, rows, 1, math.prod(rows.shape[:-1]), result.shape[-1], rows.shape[-1])


def grouped_matmul(call: OpCall) -> tuple[Work, int]:
    """The work of multiplying each row by its group's matrix, and the matrix elements read."""
    lhs, rhs = call.inputs[:2]
    if lhs.dim() == 2 and rhs.dim() == 3:
        work, used = grouped(_product(lhs, rhs), max(len(rhs), 1))
        return work, rhs.numel() * used // max(len(rhs), 1)
    if lhs.dim() == rhs.dim() == 3:
        return _product(lhs, rhs), rhs.numel()
    # The groups share out the columns or, for a weight's gradient, the sum.
    groups = max(call.args["offs"].numel(), 1)
    (m, k), n = lhs.shape[-2:], rhs.shape[-1]
    dims = (m, -(-n // groups), k) if lhs.dim() == 3 else (m, n, -(-k // groups))
    return dataclasses.replace(matmul(info(lhs), info(rhs), 1, m, n, k), dims=dims), rhs.numel()


rule("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")(lambda call: grouped_matmul(call)[0])


@rule("_trilinear")
def _trilinear(call: OpCall) -> Work:
    """`nn.Bilinear` and its gradients: one product over all four axes, and a far smaller one."""
    shapes = []
    for tensor, added in zip(call.inputs, ("expand1", "expand2", "expand3"), strict=False):
        shape = list(tensor.shape)
        for dim in sorted(call.args[added]):
            shape.insert(dim, 1)
        shapes.append(shape)
    m, n, *rest = torch.broadcast_shapes(*shapes)
    first = info(call.inputs[0])
    return matmul(first, first, 1, m, n, math.prod(rest))


@rule("_euclidean_dist")
def _euclidean(call: OpCall) -> Work:
    return _with_extra_flops(
        _product(call.inputs[0], call.inputs[1].mT), 3 * call.outputs[0].numel()
    )


def keeps_channels_last(source: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether a convolution works, and gives its result, with the channels as the fastest axis."""
    return source.dim() > 3 and any(x.stride(1) == 1 < x.stride(-1) for x in (source, weight))


def _convolve(call: OpCall, source: torch.Tensor, weight: torch.Tensor, result: Any) -> Work:
    # A transposed convolution spreads each real input over the window; the rest is zeros.
    points = source if call.args.get("transposed") or "transpose" in call.name else result
    groups, channels = call.args.get("groups", 1), weight.shape[0]
    m, k = points.numel() // max(channels, 1), math.prod(weight.shape[1:])
    work = matmul(info(source), info(weight), groups, m, channels // groups, k)
    # cuDNN's matrix kernels want the channels last, so it copies other operands there and back. A
    # window of one point is a plain matmul either way.
    channels_last = keeps_channels_last(source, weight)
    pointwise = k == weight.shape[1] and source.shape[2:] == result.shape[2:]
    passes = 0.0 if channels_last or pointwise else 2.0
    if call.args.get("bias") is not None:  # which a second kernel adds
        passes += 2 * result.numel() / max(1, source.numel() + weight.numel() + result.numel())
    return convolution(work, passes, channels_last=channels_last)


@rule(
    """convolution _convolution convolution_overrideable cudnn_convolution mkldnn_convolution
    cudnn_convolution_transpose cudnn_convolution_relu miopen_convolution _slow_conv2d_forward
    miopen_convolution_transpose _conv_depthwise2d slow_conv_transpose2d slow_conv_dilated2d"""
)
def _convolution(call: OpCall) -> Work:
    source, weight = call.inputs[:2]
    bias = call.outputs[0].numel() if call.args.get("bias") is not None else 0
    return _with_extra_flops(_convolve(call, source, weight, call.outputs[0]), bias)


@rule("convolution_backward convolution_backward_overrideable")
def _convolution_gradients(call: OpCall) -> Work:
    result, source, weight = call.inputs[:3]
    work = _convolve(call, source, weight, result)
    for_input, for_weight, for_bias = call.args["output_mask"]
    return dataclasses.replace(
        work,
        matmul_flops=(for_input + for_weight) * work.matmul_flops,
        other_flops=for_bias * result.numel(),
    )


def _attend(call: OpCall, heads: int, queries: int, keys: int) -> Work:
    args = call.args
    causal = args.get("is_causal") or args.get("custom_mask_type")
    left = args.get("window_size_left")
    window = left + 1 if left is not None and left >= 0 else args.get("window_size")
    return attention(
        info(args["query"]).dtype,
        heads,
        queries,
        keys,
        args["query"].shape[-1],
        args["value"].shape[-1],
        density=causal_density(queries, keys, window) if causal else 1.0,
        backward="backward" in call.name,
    )


@rule(
    " ".join(
        f"_scaled_dot_product_{kernel}{direction}"
        for direction in ("", "_backward")
        for kernel in (
            *("flash_attention", "flash_attention_for_cpu", "efficient_attention"),
            *("cudnn_attention", "fused_attention_overrideable", "attention_math_for_mps"),
        )
    )
)
def _heads_first(call: OpCall) -> Work:
    *heads, queries, _ = call.args["query"].shape
    return _attend(call, math.prod(heads), queries, call.args["key"].shape[-2])


@rule(
    """_flash_attention_forward _flash_attention_backward _efficient_attention_forward
    _efficient_attention_backward _cudnn_attention_forward _cudnn_attention_backward"""
)
def _tokens_first(call: OpCall) -> Work:
    args = call.args
    *batch, queries, heads, _ = args["query"].shape
    keys = args["key"].shape[-3]
    starts = args.get("cum_seq_q", args.get("cu_seqlens_q"))
    if starts is not None and starts.numel() > 1:
        # Packed sequences, whose lengths are data: each query meets at most the longest.
        keys = args.get("max_k") or args.get("max_seqlen_k") or keys
    elif "cudnn" in call.name:
        return _heads_first(call)
    return _attend(call, math.prod(batch) * heads, queries, keys)


def _tokens_through_weights(source: torch.Tensor, weights: list[Any], call: OpCall) -> Work:
    """Each token goes once through each of the matrices."""
    tokens = source.numel() // max(source.shape[-1], 1)
    matrices = [weight for weight in weights if weight.dim() == 2]
    work = matmul(info(source), info(source), 1, tokens, *matrices[0].shape)
    passes = 1
    if "backward" in call.name:
        passes = 1 + call.args.get("output_mask", [True])[-1]
    return dataclasses.replace(
        work,
        matmul_flops=passes * 2 * tokens * sum(matrix.numel() for matrix in matrices),
        other_flops=passes * 2 * tokens * sum(len(matrix) for matrix in matrices),
    )


rule("mkldnn_rnn_layer mkldnn_rnn_layer_backward")(
    lambda call: _tokens_through_weights(call.inputs[0], call.inputs[1:3], call)
)
rule("_cudnn_rnn _cudnn_rnn_backward miopen_rnn miopen_rnn_backward")(
    lambda call: _tokens_through_weights(call.args["input"], call.args["weight"], call)
)


@rule("_native_multi_head_attention _transformer_encoder_layer_fwd")
def _whole_layer(call: OpCall) -> Work:
    source = call.inputs[0]
    weights = [arg for name, arg in call.args.items() if "weight" in name.split("_")]
    work = _tokens_through_weights(
        source, [weight for weight in weights if torch.is_tensor(weight)], call
    )
    batch, tokens, width = source.shape
    heads = call.args.get("num_head") or call.args["num_heads"]
    scores = attention(work.dtype, batch * heads, tokens, tokens, width // heads, width // heads)
    flops = work.matmul_flops + scores.matmul_flops, work.other_flops + scores.other_flops
    return Work(Kind.KERNEL, work.dtype, *flops, dims=work.dims)
