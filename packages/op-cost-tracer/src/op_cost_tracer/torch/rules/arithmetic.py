"""The arithmetic of each ATen op that is not a product, by name."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from op_cost_tracer._graph import formulas
from op_cost_tracer._graph.formulas import HASH_OPS
from op_cost_tracer._graph.methods import Method, MethodName, radix_sort
from op_cost_tracer._graph.op import TensorInfo
from op_cost_tracer._graph.work import Kind, Work
from op_cost_tracer.torch._abstract import dtype_name, tensors_in


class OpCall(NamedTuple):
    """An op on meta tensors, with every argument under its name in the schema."""

    name: str  # "add" for both aten.add and aten.add_
    args: dict[str, Any]
    outputs: list[Any]

    @property
    def inputs(self) -> list[Any]:
        return tensors_in(self.args)

    @property
    def dtype(self) -> str:
        """The dtype that it computes in: its result's, unless that is boolean."""
        types = (tensor.dtype for tensor in (*self.outputs, *self.inputs))
        return dtype_name(next((dtype for dtype in types if dtype != torch.bool), torch.bool))


Rule = Callable[[OpCall], Work]
Count = Callable[[OpCall], int]
RULES: dict[str, Rule] = {}


def info(tensor: torch.Tensor) -> TensorInfo:
    return TensorInfo(tuple(tensor.shape), dtype_name(tensor.dtype))


def rule(names: str) -> Callable[[Rule], Rule]:
    def add(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return add


def _counts(names: str) -> Callable[[Count], Rule]:
    def add(count: Count) -> Rule:
        return rule(names)(lambda call: Work(Kind.KERNEL, call.dtype, other_flops=count(call)))

    return add


def _per_output(flops: int, names: str) -> None:
    _counts(names)(lambda call: flops and flops * call.outputs[0].numel())


def _per_input(flops: int, names: str) -> None:
    _counts(names)(lambda call: flops * call.inputs[0].numel())


_per_output(
    0,
    """_to_copy arange bitwise_and bitwise_not bitwise_or cat channel_shuffle clone col2im complex
    constant_pad_nd copy diag_embed diagonal_backward diagonal_scatter embedding eq eye fill flip
    full full_like gather ge gt hardtanh_backward im2col index index_copy index_fill index_select
    isfinite isin isinf isnan isneginf isposinf le logical_and logical_not logical_or lt
    masked_fill masked_scatter masked_scatter_backward masked_select nan_to_num ne new_full new_ones
    new_zeros nonzero nonzero_static ones ones_like pixel_shuffle pixel_unshuffle reflection_pad1d
    reflection_pad2d reflection_pad3d repeat repeat_interleave replication_pad1d replication_pad2d
    replication_pad3d roll scalar_tensor select_backward select_scatter signbit slice_backward
    slice_scatter stack take threshold threshold_backward tril tril_indices triu triu_indices
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d _unsafe_index where zero zeros zeros_like
    _efficientzerotensor _pack_padded_sequence _chunk_cat max_unpool2d max_unpool3d equal
    split_with_sizes_copy""",
)
_per_output(1, "_amp_update_scale")
_per_output(1, "abs div exp log maximum minimum mul neg reciprocal relu sigmoid sign sqrt tanh")
_per_output(2, "hardtanh leaky_relu linspace silu native_dropout_backward _prelu_kernel")
_per_output(3, "addcdiv addcmul lerp sigmoid_backward tanh_backward softplus elu mish")
_per_output(4, "hardsigmoid")
_per_output(5, "hardswish silu_backward")
_per_output(8, "gelu upsample_bilinear2d upsample_linear1d grid_sampler_2d")
_per_output(16, "gelu_backward upsample_trilinear3d grid_sampler_3d")
_per_output(32, "upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa")
_per_output(
    HASH_OPS,
    """bernoulli cauchy exponential geometric log_normal normal rand rand_like randint randint_like
    randn randn_like random randperm uniform""",
)
_per_output(HASH_OPS + 1, "native_dropout")
_per_output(3 * HASH_OPS, "poisson _standard_gamma _sample_dirichlet binomial")
_per_input(
    1,
    """all amax amin any argmax argmin bincount count_nonzero cummax cummin cumprod cumsum
    embedding_dense_backward histc max mean min nansum prod sum _adaptive_avg_pool2d
    _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d adaptive_max_pool2d_backward
    adaptive_max_pool3d_backward max_pool2d_with_indices_backward max_pool3d_with_indices_backward
    unfold_backward reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
    upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
    _is_all_true _is_any_true""",
)
_per_output(1, "_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
_per_input(2, "aminmax linalg_vector_norm norm multinomial mse_loss_backward")
_per_input(3, "mse_loss logcumsumexp _weight_norm_interface")
_per_input(
    4,
    """logsumexp std std_mean var var_mean _softmax_backward_data _log_softmax_backward_data
    _fused_rms_norm _native_batch_norm_legit_no_training _batch_norm_no_update""",
)
_per_input(5, "_softmax _safe_softmax _log_softmax _masked_softmax")
_per_input(7, "native_layer_norm native_group_norm _batch_norm_with_update")
_per_input(
    8,
    """_fused_rms_norm_backward upsample_linear1d_backward upsample_bilinear2d_backward
    _weight_norm_interface_backward""",
)
_per_input(
    12,
    """native_layer_norm_backward native_group_norm_backward native_batch_norm_backward
    batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward
    _thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell_backward""",
)
_per_input(16, "upsample_trilinear3d_backward grid_sampler_2d_backward grid_sampler_3d_backward")
_per_input(32, "upsample_bicubic2d_backward")
_per_input(4, "_thnn_fused_lstm_cell _thnn_fused_gru_cell")
_counts("_fused_adam _fused_adamw")(lambda call: 14 * _total(call.args["self"]))
_counts("_fused_sgd _fused_adagrad")(lambda call: 6 * _total(call.args["self"]))
_counts("_amp_foreach_non_finite_check_and_unscale")(lambda call: _total(call.args["self"]))
_counts("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")(
    lambda call: call.args["target"].numel()
)


def _total(tensors: list[Any]) -> int:
    return sum(tensor.numel() for tensor in tensors)


@_counts("native_batch_norm _native_batch_norm_legit cudnn_batch_norm miopen_batch_norm")
def _batch_norm(call: OpCall) -> int:
    return int((7 if call.args["training"] else 4) * call.inputs[0].numel())


@_counts("add sub rsub")
def _add(call: OpCall) -> int:
    return int((1 if call.args.get("alpha", 1) == 1 else 2) * call.outputs[0].numel())


@_counts("clamp")
def _clamp(call: OpCall) -> int:
    return int(sum(call.args[end] is not None for end in ("min", "max")) * call.outputs[0].numel())


@_counts("pow")
def _power(call: OpCall) -> int:
    power = call.args["exponent"]
    whole = isinstance(power, int | float) and float(power).is_integer()
    return int((formulas.power_flops(int(power)) if whole else 1) * call.outputs[0].numel())


@_counts(
    """max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d avg_pool2d_backward
    avg_pool3d_backward"""
)
def _window(call: OpCall) -> int:
    window = call.args["kernel_size"]
    taps = math.prod(window) ** ((3 if "3d" in call.name else 2) if len(window) == 1 else 1)
    return int(taps * call.args.get("grad_output", call.outputs[0]).numel())


@rule("sort median nanmedian mode kthvalue _unique2 unique_dim unique_consecutive")
def _sort(call: OpCall) -> Work:
    keys, dim = call.inputs[0], call.args.get("dim")
    length = keys.numel() if dim is None or not keys.dim() else keys.shape[dim]
    flops = formulas.sort_flops(keys.numel(), length)
    return Work(Kind.KERNEL, call.dtype, other_flops=flops, method=radix_sort(keys.element_size()))


_counts("topk")(lambda call: call.inputs[0].numel() * call.args["k"].bit_length())
_counts("searchsorted")(
    lambda call: formulas.sort_flops(_total(call.outputs), call.inputs[0].size(-1))
)
_counts("bucketize")(
    lambda call: formulas.sort_flops(_total(call.outputs), call.inputs[-1].numel())
)


@_counts("_fft_c2c _fft_r2c _fft_c2r")
def _fft(call: OpCall) -> int:
    whole = call.outputs[0] if call.name == "_fft_c2r" else call.inputs[0]
    points = math.prod(whole.shape[dim] for dim in call.args["dim"])
    return formulas.fft_flops(whole.numel(), points, real=call.name != "_fft_c2c")


@_counts("_cdist_forward _cdist_backward")
def _distances(call: OpCall) -> int:
    return int(3 * call.args["x1"].numel() * call.args["x2"].shape[-2])


def bag_elements(call: OpCall) -> int:
    """The elements in the rows that an embedding bag, or its gradient, visits."""
    return int(call.args["indices"].numel() * call.inputs[0].shape[-1])


_counts(
    """_embedding_bag _embedding_bag_forward_only _embedding_bag_backward
    _embedding_bag_dense_backward _embedding_bag_per_sample_weights_backward"""
)(bag_elements)

SCATTERS = """index_add index_put _index_put_impl _unsafe_index_put index_reduce put scatter
    scatter_add scatter_reduce index_copy index_fill"""


def scattered(call: OpCall) -> tuple[int, bool]:
    """How many elements a scatter changes, and whether it combines them with the old ones."""
    args, target = call.args, call.args["self"]
    combines = any(word in call.name for word in ("add", "reduce"))
    combines = combines or bool(args.get("accumulate") or args.get("reduce"))
    if "indices" in args:
        if any(index is not None and index.dtype == torch.bool for index in args["indices"]):
            return target.numel(), combines  # at most
        return torch.ops.aten.index(target, args["indices"]).numel(), combines
    count = args["index"].numel()
    if call.name.startswith("index") and target.dim():
        count *= target.numel() // max(target.shape[args["dim"]], 1)
    return count, combines


@rule(SCATTERS)
def _scatter(call: OpCall) -> Work:
    count, combines = scattered(call)
    return Work(
        Kind.KERNEL,
        call.dtype,
        other_flops=count if combines else 0,
        method=Method("scatter", count),
    )


def _factorisation(
    names: str, method: MethodName, flops: Callable[[int, int, OpCall], float], operand: int = 0
) -> None:
    @rule(names)
    def _(call: OpCall) -> Work:
        matrix = info(call.inputs[operand])
        m, n = matrix.shape[-2:]
        return formulas.factorisation(matrix, flops(m, n, call), method)


def _substitution(n: int, call: OpCall) -> float:
    """One triangular solve for each right-hand side."""
    result = call.outputs[0]
    batch = max(math.prod(matrix.shape[:-2]) for matrix in call.inputs)
    return float(n * result.numel() / max(batch, 1))


_lu = formulas.elimination_flops
_factorisation("linalg_cholesky_ex cholesky", "triangular", lambda m, n, call: n**3 / 3)
_factorisation("cholesky_inverse", "triangular", lambda m, n, call: 2 * n**3 / 3)
_factorisation(
    "linalg_lu linalg_lu_factor_ex _linalg_det _linalg_slogdet",
    "elimination",
    lambda m, n, _: _lu(m, n),
)
_factorisation("geqrf linalg_householder_product", "householder", lambda m, n, call: 2 * _lu(m, n))
_factorisation("linalg_qr", "householder", lambda m, n, call: 4 * _lu(m, n))
_factorisation("linalg_inv_ex", "elimination", lambda m, n, call: _lu(m, n) + 2 * n**3)
_factorisation(
    "_linalg_solve_ex", "elimination", lambda m, n, call: _lu(m, n) + 2 * _substitution(n, call)
)
_factorisation("linalg_lu_solve", "triangular", lambda m, n, call: 2 * _substitution(n, call))
_factorisation(
    "cholesky_solve", "triangular", lambda m, n, call: 2 * _substitution(n, call), operand=1
)
_factorisation("linalg_solve_triangular", "triangular", lambda m, n, call: _substitution(n, call))
_factorisation(
    "triangular_solve", "triangular", lambda m, n, call: _substitution(n, call), operand=1
)
_factorisation("_linalg_eigh", "eigen", lambda m, n, call: 9 * n**3)
_factorisation("linalg_eig", "eigen", lambda m, n, call: 25 * n**3)
_factorisation("_linalg_eigvals", "eigen", lambda m, n, call: 10 * n**3)
_factorisation(
    "_linalg_svd",
    "svd",
    lambda m, n, call: formulas.svd_flops(
        m, n, vectors=call.args["compute_uv"], full=call.args["full_matrices"]
    ),
)


def rule_by_kind(name: str, tags: Any) -> Rule | None:
    """A rule for an op that is in no table, guessed from its name or its tags."""
    if name.startswith("_foreach_"):
        return _for_each
    if torch.Tag.pointwise in tags:
        return RULES["mul"]
    return RULES["sum"] if torch.Tag.reduction in tags else None


def _for_each(call: OpCall) -> Work:
    single = RULES.get(call.name.removeprefix("_foreach_"), RULES["mul"])
    flops = 0
    for index, output in enumerate(call.outputs):
        args = {key: arg[index] if type(arg) is list else arg for key, arg in call.args.items()}
        flops += single(OpCall(call.name, args, [output])).other_flops
    return Work(Kind.KERNEL, call.dtype, other_flops=flops)
