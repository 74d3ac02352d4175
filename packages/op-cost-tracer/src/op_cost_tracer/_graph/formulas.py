"""FLOP counts that the JAX and torch front ends share."""

from __future__ import annotations

import dataclasses
import math

from op_cost_tracer._graph.methods import TILE, Method, MethodName
from op_cost_tracer._graph.op import TensorInfo
from op_cost_tracer._graph.work import Kind, Transfer, Work
from op_cost_tracer._util.dtypes import dtype_bits

# A block of Threefry is 20 rounds of add, rotate and xor, and 5 key injections, for 64 bits.
HASH_OPS = 70


def matmul(lhs: TensorInfo, rhs: TensorInfo, batch: int, m: int, n: int, k: int) -> Work:
    """`batch` products of an m×k and a k×n matrix."""
    dtype = max(lhs.dtype, rhs.dtype, key=dtype_bits)
    # A complex multiply-add is four real ones.
    per_term = 2 * 2 ** sum(array.dtype.startswith("complex") for array in (lhs, rhs))
    return Work(Kind.KERNEL, dtype, matmul_flops=per_term * batch * m * n * k, dims=(m, n, k))


def convolution(work: Work, extra_passes: float = 0.0, *, channels_last: bool = True) -> Work:
    """Turn a convolution's matmuls into the kernel that runs them."""
    assert work.dims is not None
    _, n, k = work.dims
    if n > 1:
        # The windows are gathered once for each tile of output channels, however few it has.
        # If they are aligned, that takes 8 elements at a time.
        gathered = work.matmul_flops // (2 * n) * math.ceil(n / TILE) // (1 if k % 8 else 8)
        return dataclasses.replace(work, method=Method("convolution", gathered, extra_passes))
    # With one channel in each group, the matrix units are of no use.
    name: MethodName = "depthwise" if channels_last else "planar_depthwise"
    return dataclasses.replace(work, dims=None, method=Method(name, work.matmul_flops // 2))


def collective(transfer: Transfer, dtype: str) -> Work:
    return Work(Kind.COLLECTIVE, dtype, transfer=transfer)


def attention(
    dtype: str,
    heads: int,
    queries: int,
    keys: int,
    key_width: int,
    value_width: int,
    *,
    density: float = 1.0,
    backward: bool = False,
) -> Work:
    """A fused attention kernel over `heads` heads, those of the whole batch."""
    scores = heads * queries * keys
    passes = 2 if backward else 1
    return Work(
        Kind.KERNEL,
        dtype,
        matmul_flops=passes * 2 * scores * (key_width + value_width),
        other_flops=passes * 5 * scores,  # the softmax
        dims=(queries, keys, key_width),
        # The backward kernel finds the scores again: five products for the four that count.
        density=density * (1.25 if backward else 1),
        unmasked=density,
        kernel_class="attention",
    )


def causal_density(queries: int, keys: int, window: int | None = None) -> float:
    """The share of the scores that a causal kernel computes, with the last query at the last key."""
    if not queries or not keys:
        return 1.0
    reach = min(window or keys, keys)
    # Queries that have fewer keys behind them than the window holds.
    short = max(0, reach - (keys - min(queries, keys)) - 1)
    return (queries * reach - short * (short + 1) / 2) / (queries * keys)


def grouped(work: Work, groups: int) -> tuple[Work, int]:
    """Turn a matmul into one whose rows are shared out among `groups` weight matrices.

    Also returns how many of the matrices are read. With few rows, most groups get none, so this is
    the expected number of groups hit when each row picks one at random.
    """
    assert work.dims is not None
    m, n, k = work.dims
    used = max(1, round(groups * (1 - (1 - 1 / groups) ** m)))
    shaped = dataclasses.replace(work, dims=(-(-m // used), n, k), kernel_class="grouped_matmul")
    return shaped, used


def power_flops(power: int) -> int:
    """The multiplications that raise one number to a whole power, by repeated squaring."""
    return max(0, abs(power).bit_length() + abs(power).bit_count() - 2) + (power < 0)


def sort_flops(size: int, length: int) -> int:
    """The comparisons that sort `size` elements in runs of `length`: n log2 n for each run."""
    return size * max(0, length - 1).bit_length()


def fft_flops(size: int, points: int, *, real: bool) -> int:
    """5 n log2 n for a complex transform, and half that for a real one."""
    return round((2.5 if real else 5) * size * math.log2(max(points, 1)))


def factorisation(matrix: TensorInfo, flops: float, method: MethodName) -> Work:
    """A factorisation of a stack of matrices. `flops` is LAPACK's count for one real matrix."""
    scale = math.prod(matrix.shape[:-2]) * (4 if matrix.dtype.startswith("complex") else 1)
    columns = Method(method, min(matrix.shape[-2:]))
    return Work(Kind.KERNEL, matrix.dtype, other_flops=int(scale * flops), method=columns)


def elimination_flops(m: int, n: int) -> float:
    """The leading term of an LU factorisation. Householder's QR takes twice as many."""
    small, large = sorted((m, n))
    return large * small**2 - small**3 / 3


def svd_flops(m: int, n: int, *, vectors: bool, full: bool) -> float:
    """The leading term of the Golub-Reinsch SVD, with or without singular vectors."""
    small, large = sorted((m, n))
    if not vectors:
        return 4 * elimination_flops(m, n)
    if full:
        return 4 * large**2 * small + 8 * large * small**2 + 9 * small**3
    return 14 * large * small**2 + 8 * small**3
