"""The ops that Inductor writes as loops, which it can then fuse. It calls a kernel for the rest."""

from __future__ import annotations

import math
from typing import Any

import torch

from op_cost_tracer.torch._tape import Loop
from op_cost_tracer.torch.rules.arithmetic import OpCall

# Those that torch does not tag as pointwise, or as reductions.
_POINTWISE = frozenset(
    """_to_copy _unsafe_index arange bernoulli cat clone constant_pad_nd copy elu_backward embedding
    fill flip full full_like gather gelu gelu_backward hardswish hardswish_backward hardtanh_backward
    index index_select leaky_relu_backward masked_fill mse_loss_backward native_dropout
    native_dropout_backward new_full new_ones new_zeros nll_loss_backward normal ones ones_like
    pixel_shuffle rand rand_like randn randn_like repeat roll scalar_tensor select_backward
    silu_backward slice_backward stack tril triu uniform upsample_nearest2d where zero zeros
    zeros_like""".split()  # noqa: SIM905
)
_REDUCTIONS = frozenset(
    """_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
    mse_loss""".split()  # noqa: SIM905
)


def loop_of(call: OpCall, tags: Any) -> Loop | None:
    name, args = call.name, call.args
    if name in ("_foreach_norm", "_foreach_max") or not call.outputs:
        return None
    if name.startswith("_foreach_"):
        return Loop(sum(tensor.numel() for tensor in call.outputs))
    if name in _POINTWISE or torch.Tag.pointwise in tags:
        return Loop(call.outputs[0].numel())
    if name == "nll_loss_forward":
        return Loop(args["target"].numel(), rows=1)
    if not call.inputs or not (size := call.inputs[0].numel()):
        return None
    source = call.inputs[0]
    if "batch_norm" in name:
        learns = args.get("training", args.get("train", "no_" not in name))
        return Loop(size, rows=source.shape[1] if learns else 0)
    if "group_norm" in name:
        return Loop(size, args["N"] * args["group"], inner=True)
    if "normalized_shape" in args:
        return Loop(size, size // math.prod(args["normalized_shape"]), inner=True)
    if name in _REDUCTIONS or torch.Tag.reduction in tags:
        return _reduction(source, args.get("dim"))
    return None


def _reduction(source: torch.Tensor, dim: int | list[int] | None) -> Loop:
    dims = [dim] if isinstance(dim, int) else dim
    if not dims or not source.dim():
        return Loop(source.numel(), rows=1)
    length = math.prod(source.shape[axis] for axis in dims)
    if length == 1:
        return Loop(source.numel())
    inner = any(source.stride(axis) <= 1 for axis in dims)
    return Loop(source.numel(), source.numel() // length, inner)
