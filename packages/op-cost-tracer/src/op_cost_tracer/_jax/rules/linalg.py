"""Rules for products, convolutions, attention and factorisations."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jax import lax

from op_cost_tracer._graph.formulas import (
    attention,
    causal_density,
    convolution,
    elimination_flops,
    factorisation,
    grouped,
    matmul,
    svd_flops,
)
from op_cost_tracer._graph.methods import MethodName
from op_cost_tracer._graph.op import OpInfo, TensorInfo
from op_cost_tracer._graph.work import Kind, Work


def _extent(array: TensorInfo, dims: Iterable[int]) -> int:
    return math.prod(array.shape[dim] for dim in dims)


def _free(array: TensorInfo, *taken: Iterable[int]) -> int:
    return _extent(array, set(range(len(array.shape))).difference(*taken))


# The peak that the inputs of each `DotAlgorithmPreset` run at. "float32" is TF32 on a GPU.
_ALGORITHM_PEAKS = {
    "ANY": "float8",
    "F16": "float16",
    "BF16": "bfloat16",
    "TF32": "float32",
    "F32": "float32_highest",
    "F64": "float64",
}


def _precision(op: OpInfo, work: Work) -> str:
    """The peak that `precision=` selects. JAX puts its default matmul precision there too."""
    precision = op.params.get("precision")
    if isinstance(precision, lax.DotAlgorithm):
        name = np.dtype(precision.lhs_precision_type).name
        count = min(precision.num_primitive_operations, 9)
        return ("float32_highest" if name == "float32" else name) + f"*{count}" * (count > 1)
    if isinstance(precision, lax.DotAlgorithmPreset):
        algorithm, _, passes = precision.name.partition("_X")
        return _ALGORITHM_PEAKS.get(algorithm.partition("_")[0], "") + (passes and f"*{passes}")
    levels = {level.name for level in precision or ()}
    if work.dtype not in ("float32", "complex64") or levels <= {"DEFAULT"}:
        return ""
    return "float32_highest" if "HIGHEST" in levels else "float32_high"


def _dot(op: OpInfo) -> Work:
    lhs, rhs = op.inputs[:2]
    (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = op.params["dimension_numbers"]
    m, n = _free(lhs, lhs_sum, lhs_batch), _free(rhs, rhs_sum, rhs_batch)
    work = matmul(lhs, rhs, _extent(lhs, lhs_batch), m, n, _extent(lhs, lhs_sum))
    operands = (lhs, lhs_sum, lhs_batch), (rhs, rhs_sum, rhs_batch)
    relayout = [i for i, operand in enumerate(operands) if not _is_stack_of_matrices(*operand)]
    if min(m, n) == 1:  # a product with a vector is a reduction, which reads any layout
        relayout = []
    return dataclasses.replace(work, relayout=tuple(relayout), precision=_precision(op, work))


def _is_stack_of_matrices(array: TensorInfo, summed: Sequence[int], batch: Sequence[int]) -> bool:
    """Whether a matrix library can take an operand as it lies, transposed or not."""
    dims = [dim for dim, size in enumerate(array.shape) if size > 1]
    roles = "".join("b" if dim in batch else "k" if dim in summed else "m" for dim in dims)
    return re.fullmatch("b*(m*k*|km*)", roles) is not None


def _scaled_matmul(op: OpInfo) -> Work:
    lhs, rhs = op.inputs[:2]
    batch, m, k = lhs.shape
    return matmul(lhs, rhs, batch, m, rhs.shape[1], k)


def _ragged_dot(op: OpInfo) -> Work:
    """Each row meets one group's matrix, so the groups do not multiply the FLOPs."""
    lhs, rhs, sizes = op.inputs
    numbers = op.params["ragged_dot_dimension_numbers"]
    (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = numbers.dot_dimension_numbers
    m, k = _free(lhs, lhs_sum, lhs_batch), _extent(lhs, lhs_sum)
    n = _free(rhs, rhs_sum, rhs_batch, numbers.rhs_group_dimensions)
    work = matmul(lhs, rhs, _extent(lhs, lhs_batch), m, n, k)
    work = dataclasses.replace(work, precision=_precision(op, work), kernel_class="grouped_matmul")
    groups = max(sizes.shape[-1], 1)
    if not numbers.rhs_group_dimensions:
        ragged_sum = numbers.lhs_ragged_dimensions[0] in lhs_sum
        return dataclasses.replace(work, dims=(m, n, -(-k // groups) if ragged_sum else k))
    work, used = grouped(work, groups)
    return dataclasses.replace(work, reads=(lhs.size, rhs.size * used // groups, sizes.size))


def _convolution(op: OpInfo) -> Work:
    (lhs, rhs), out, params = op.inputs, op.outputs[0], op.params
    lhs_dims, rhs_dims, out_dims = params["dimension_numbers"]
    points = taps = 1
    for axis, stride in enumerate(params["window_strides"]):
        source, result = lhs.shape[lhs_dims[2 + axis]], out.shape[out_dims[2 + axis]]
        window = rhs.shape[rhs_dims[2 + axis]]
        dilated = params["lhs_dilation"][axis] > 1
        # A transposed convolution spreads each real input over the window; the rest is zeros.
        if params.get("input_gradient") and (dilated or stride == 1):
            result = source
        elif dilated:
            result, window = -(-source // stride), min(window, result)
        points, taps = points * result, taps * window
    groups = params["feature_group_count"] * params["batch_group_count"]
    m, n = out.shape[out_dims[0]] * points, out.shape[out_dims[1]] // groups
    work = convolution(matmul(lhs, rhs, groups, m, n, rhs.shape[rhs_dims[1]] * taps))
    return dataclasses.replace(work, precision=_precision(op, work))


def _cudnn_attention(op: OpInfo) -> Work:
    query, _, value = op.inputs[:3]
    heads_first = op.params.get("layout") == 1
    batch, heads, queries, width = query.shape
    if not heads_first:
        heads, queries = queries, heads
    keys = value.shape[2 if heads_first else 1]
    # A paged cache is a pool of pages, of which a table lists each sequence's own.
    pages = op.inputs[9] if len(op.inputs) > 9 and "fp8" not in op.name else None
    reads = None
    if pages is not None and len(pages.shape) == 4:
        keys *= pages.size // pages.shape[0]
        sizes = [array.size for array in op.inputs]
        reads = (
            sizes[0],
            *(size * pages.size // value.shape[0] for size in sizes[1:3]),
            *sizes[3:],
        )
    causal = op.params.get("use_causal_mask") or "CAUSAL" in str(op.params.get("mask_type"))
    window = op.params.get("sliding_window_length")
    work = attention(
        query.dtype,
        batch * heads,
        queries,
        keys,
        width,
        value.shape[3],
        density=causal_density(queries, keys, window) if causal or window else 1.0,
        backward="bwd" in op.name,
    )
    return dataclasses.replace(work, reads=reads)


def _factorisation(
    method: MethodName, flops: Callable[[int, int, OpInfo], float]
) -> Callable[[OpInfo], Work]:
    """`flops(m, n, op)` is the count for one m×n matrix."""

    def rule(op: OpInfo) -> Work:
        m, n = op.inputs[0].shape[-2:]
        return factorisation(op.inputs[0], flops(m, n, op), method)

    return rule


def _householder(m: int, n: int, op: OpInfo) -> float:
    return 2 * elimination_flops(m, n)


def _svd(m: int, n: int, op: OpInfo) -> float:
    return svd_flops(m, n, vectors=op.params["compute_uv"], full=op.params["full_matrices"])


def _eig(m: int, n: int, op: OpInfo) -> float:
    vectors = op.params["compute_left_eigenvectors"] or op.params["compute_right_eigenvectors"]
    return (25 if vectors else 10) * n**3


def _apply_reflectors(m: int, n: int, op: OpInfo) -> float:
    count, target = op.inputs[1].shape[-1], op.inputs[2]
    other = math.prod(target.shape[-2:]) // max(m, 1)
    return 4 * m * other * count - 2 * other * count**2


def _triangular_solve(m: int, n: int, op: OpInfo) -> float:
    return n * math.prod(op.inputs[1].shape[-2:])


def _linear(per_element: int, operand: int) -> Callable[[OpInfo], Work]:
    return lambda op: Work(
        Kind.KERNEL, op.inputs[operand].dtype, other_flops=per_element * op.inputs[operand].size
    )


RULES: dict[str, Callable[[OpInfo], Work]] = {
    "dot_general": _dot,
    "scaled_dot": _dot,
    "scaled_matmul": _scaled_matmul,
    "scaled_matmul_wrapper": _scaled_matmul,
    "ragged_dot_general": _ragged_dot,
    "conv_general_dilated": _convolution,
    **{
        f"dot_product_attention_{precision}{direction}{wrapper}": _cudnn_attention
        for precision in ("", "fp8_")
        for direction in ("fwd", "bwd")
        for wrapper in ("", "_wrapper")
    },
    "cholesky": _factorisation("triangular", lambda m, n, op: n**3 / 3),
    "cholesky_update": _factorisation("triangular", lambda m, n, op: 3 * n**2),
    "lu": _factorisation("elimination", lambda m, n, op: elimination_flops(m, n)),
    "geqrf": _factorisation("householder", _householder),
    "geqp3": _factorisation("householder", _householder),
    "householder_product": _factorisation("householder", _householder),
    "qr": _factorisation("householder", lambda m, n, op: 2 * _householder(m, n, op)),
    "ormqr": _factorisation("householder", _apply_reflectors),
    "svd": _factorisation("svd", _svd),
    "eig": _factorisation("eigen", _eig),
    "eigh": _factorisation("eigen", lambda m, n, op: 9 * n**3),
    "schur": _factorisation("eigen", lambda m, n, op: 25 * n**3),
    "hessenberg": _factorisation("householder", lambda m, n, op: 10 * n**3 / 3),
    "tridiagonal": _factorisation("householder", lambda m, n, op: 4 * n**3 / 3),
    "triangular_solve": _factorisation("triangular", _triangular_solve),
    "symmetric_product": lambda op: matmul(
        op.inputs[0],
        op.inputs[0],
        math.prod(op.inputs[0].shape[:-2]),
        op.inputs[0].shape[-2],
        op.inputs[0].shape[-2] // 2 + 1,
        op.inputs[0].shape[-1],
    ),
    "tridiagonal_solve": _linear(8, 3),
    "lu_pivots_to_permutation": _linear(1, 0),
}
