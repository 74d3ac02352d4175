"""Rules for the Pallas kernels that come with JAX, and for copies of them in other libraries.

A kernel's body says what it runs. It cannot say that the kernel is attention, how many of its
FLOPs the convention counts, or how long the sequences in a cache are. A kernel is recognised by
the file that defines it, or by its operands, and none is imported.
"""

from __future__ import annotations

import dataclasses
import functools
import linecache
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, jaxprs_in_params

from op_cost_tracer._graph.cost import Cost
from op_cost_tracer._graph.formulas import attention, causal_density, grouped, matmul
from op_cost_tracer._graph.op import OpInfo, TensorInfo
from op_cost_tracer._graph.work import Work
from op_cost_tracer._util.dtypes import dtype_bits

# Each of JAX's files of attention kernels, and functions by which a copy of it is known.
_ORIGINALS = {
    "splash_attention": {"flash_attention_kernel", "_splash_attention_forward"},
    "tpu/flash_attention.py": {"_flash_attention_kernel_single_batch", "_flash_attention_impl"},
    "ops/gpu/attention.py": {"mha_forward_kernel", "_preprocess_backward_kernel", "segment_mask"},
    "tpu/paged_attention/paged_attention_kernel.py": {
        "paged_flash_attention_kernel_inline_seq_dim"
    },
    "tpu/ragged_paged_attention/kernel.py": {
        "ragged_paged_attention_kernel",
        "get_min_heads_per_blk",
    },
    "gpu/paged_attention.py": {"paged_attention_kernel", "paged_attention_unbatched"},
    "gpu/decode_attention.py": {"attn_forward_kernel", "decode_attn_unbatched"},
}


@functools.cache
def original_of(path: str) -> str:
    """The key in `_ORIGINALS` of the file that this is, or is a copy of, or else ""."""
    defined = set(re.findall(r"^def (\w+)", "".join(linecache.getlines(path)), re.M))
    return next((key for key, names in _ORIGINALS.items() if key in path or names <= defined), "")


class KernelCall(NamedTuple):
    source: str  # from `original_of`
    name: str
    scalars: Sequence[TensorInfo]  # the operands that are prefetched
    operands: Sequence[TensorInfo]  # the others
    outputs: Sequence[TensorInfo]
    counted: Work  # from its body
    products: Sequence[Work]  # the matmuls in its body


def block_attention_work(call: KernelCall) -> Work | None:
    """Splash and flash attention, forward and backward, which skip the blocks that are masked.

    The count is the full square, as for any attention. The body gives the share that is run.
    """
    heads_first = call.source in ("splash_attention", "tpu/flash_attention.py")
    if not (heads_first or call.source == "ops/gpu/attention.py") or not call.products:
        return None
    query, key, value = call.operands[:3]
    if heads_first:  # splash may have the last two axes either way round
        width = (call.products[0].dims or key.shape[-1:])[-1]
        width = width if width in key.shape[-2:] else key.shape[-1]
        keys = math.prod(key.shape[-2:]) // width
    else:
        width, keys = key.shape[-1], key.shape[-3]
    with_keys = 2 * query.size * keys  # the FLOPs of one product with the keys
    with_values = with_keys * value.size // key.size

    # The backward pass counts four products: two for dV and the scores' gradient, and one each for
    # dQ and dK. The kernels run more, as each finds the scores again.
    if "dq" in call.name:
        counted, full = with_keys, 2 * with_keys + with_values
    elif "dkv" in call.name:
        also_dq = len(call.products) % 5 == 0
        counted = (1 + also_dq) * with_keys + 2 * with_values
        full = counted + with_keys
    elif "backward" in call.name:
        counted, full = 2 * (with_keys + with_values), 4 * with_keys + 3 * with_values
    else:
        counted = full = with_keys + with_values
    run, traffic = call.counted.matmul_flops, call.counted.traffic
    if not heads_first:  # a GPU's cache serves the keys that several blocks of queries read
        read, written = (sum(a.bytes for a in arrays) for arrays in (call.operands, call.outputs))
        traffic = Cost(bytes_read=read, bytes_written=written)
    return dataclasses.replace(
        call.counted,
        traffic=traffic,
        dtype=query.dtype,
        matmul_flops=counted,
        other_flops=5 * (query.size // width) * keys * counted // (with_keys + with_values),
        dims=(query.shape[-2 if heads_first else -3], keys, width),
        density=run / counted,
        unmasked=min(1.0, run / full),
        kernel_class="attention",
        precision="",
    )


def decode_attention_work(call: KernelCall) -> Work | None:
    """Attention over a KV cache, in which the lengths are data. Every sequence is taken as full."""
    source, operands = call.source, call.operands
    if source == "tpu/paged_attention/paged_attention_kernel.py":
        query, cache, (lengths, pages) = operands[0], operands[1:], call.scalars[:2]
        keys = pages.size // lengths.size * cache[0].shape[-2]
        return _cached_attention(call, query, cache, keys, pages.size / cache[0].shape[-3])
    if source == "tpu/ragged_paged_attention/kernel.py":
        query, cache, pages = operands[0], operands[1:2], call.scalars[1]
        keys = pages.shape[-1] * cache[0].shape[1]
        sequences = min(pages.shape[0], query.shape[0])
        return _cached_attention(
            call, query, cache, keys, sequences * pages.shape[-1] / cache[0].shape[0]
        )
    if source == "gpu/paged_attention.py":
        query, pages = operands[0], next(a for a in operands[3:] if a.dtype == "int32")
        cache = operands[1 : operands.index(pages)]
        keys = math.prod(pages.shape[-2:]) * cache[0].shape[-2]
        return _cached_attention(call, query, cache, keys, pages.size / cache[0].shape[-3])
    if source == "gpu/decode_attention.py":
        query, cache = operands[0], operands[1:3]
        return _cached_attention(call, query, cache, math.prod(cache[0].shape[-3:-1]), 1.0)
    return None


def _cached_attention(
    call: KernelCall, query: TensorInfo, cache: Sequence[TensorInfo], keys: int, share_read: float
) -> Work:
    width = query.shape[-1]
    # A kernel may widen its queries to float32, but multiplies at the cache's precision or above.
    dtype = cache[0].dtype if dtype_bits(cache[0].dtype) >= 16 else "bfloat16"
    work = attention(dtype, query.size // width, 1, keys, width, width)
    read = query.bytes + round(share_read * sum(array.bytes for array in cache))
    written = sum(array.bytes for array in call.outputs)
    return dataclasses.replace(work, traffic=Cost(bytes_read=read, bytes_written=written))


def is_megablox(call: KernelCall) -> bool:
    """Whether a kernel takes what `gmm` and `tgmm` do.

    Their scalars are the groups' offsets, the group and the rows of each tile, and the first group.
    """
    shapes = [scalar.shape for scalar in call.scalars]
    if len(shapes) != 4 or shapes[1] != shapes[2] or shapes[3] != (1,) or not call.products:
        return False
    ranks = {len(array.shape) for array in (*call.operands[1:], call.outputs[0])}
    return len(call.operands) > 1 and len(call.operands[0].shape) == 2 and ranks >= {2, 3}


def megablox_arrays(call: KernelCall) -> tuple[TensorInfo, TensorInfo]:
    """The rows, and the stack of matrices. One of them is the result. Scales are passed over."""
    result = call.outputs[0]
    others = [array for array in call.operands[1:] if len(array.shape) + len(result.shape) == 5]
    other = max(others, key=lambda array: array.size)
    return (other, result) if len(result.shape) == 3 else (result, other)


def megablox_work(call: KernelCall, work: Work, used: int) -> Work:
    """The cost of a call with `used` rows in its groups. `work` is that of all its rows."""
    (rows, stack), lhs = megablox_arrays(call), call.operands[0]
    part = rows._replace(shape=(used, rows.shape[1]))
    makes_rows = rows is call.outputs[0]
    shaped = _grouped_matmul(lhs, stack, part) if makes_rows else _grouped_matmul(lhs, part, stack)
    share, groups = used / rows.shape[0], stack.shape[0]
    assert work.traffic is not None
    read, written = work.traffic.bytes_read, work.traffic.bytes_written
    if makes_rows:
        # The estimate reads every group's matrix, but the kernel skips the groups with no rows.
        _, hit = grouped(matmul(lhs, stack, 1, used, 1, 1), groups)
        read = round(max(0, read - stack.bytes) * share) + stack.bytes * hit // groups
        written = round(written * share)
    else:
        read = round(read * share)
    return dataclasses.replace(
        work,
        matmul_flops=shaped.matmul_flops,
        dims=shaped.dims,
        kernel_class=shaped.kernel_class,
        traffic=Cost(bytes_read=read, bytes_written=written),
    )


def _grouped_matmul(lhs: TensorInfo, rhs: TensorInfo, result: TensorInfo) -> Work:
    if len(result.shape) == 3:  # the gradient of the weights, which sums over each group's rows
        groups, k, n = result.shape
        rows = rhs.size // n
        work = matmul(lhs, rhs, 1, k, n, rows)
        return dataclasses.replace(
            work, dims=(k, n, -(-rows // groups)), kernel_class="grouped_matmul"
        )
    (m, n), k = result.shape[-2:], lhs.shape[-1]
    return grouped(matmul(lhs, rhs, 1, m, n, k), rhs.shape[0])[0]


def mosaic_gpu_work(sources: Sequence[str], op: OpInfo) -> Work | None:
    """The Mosaic GPU kernels for attention and for plain and ragged matmuls, from their shapes."""
    files = [path.rpartition("/")[2] for path in sources if "pallas/ops/gpu/" in path]
    arrays = [array for array in op.inputs if "float" in array.dtype or len(array.shape) > 1]
    if not files or len(arrays) < 2 or not op.outputs:
        return None
    if "ragged_dot" in files[0]:
        return _grouped_matmul(arrays[0], arrays[1], op.outputs[0])
    if re.fullmatch(r"(hopper|blackwell)\w*_matmul_mgpu\.py", files[0]):
        m, n = op.outputs[0].shape
        return matmul(arrays[0], arrays[1], 1, m, n, arrays[0].shape[-1])
    if files[0] == "attention_mgpu.py":
        (batch, queries, heads, width), keys = arrays[0].shape, arrays[1].shape[1]
        work = attention(arrays[0].dtype, batch * heads, queries, keys, width, width)
        if len(arrays) == 3:
            # Only the causal kernel has a loop whose length depends on the block.
            causal = any(map(_has_while_loop, jaxprs_in_params(dict(op.params))))
            share = causal_density(queries, keys) if causal else 1.0
            return dataclasses.replace(work, density=share, unmasked=share)
        # One kernel makes dK and dV with four products, and the other dQ with three.
        counted, run = (3, 4) if len(op.outputs) == 2 else (1, 3)
        flops = work.matmul_flops * counted // 2
        return dataclasses.replace(work, matmul_flops=flops, density=run / counted)
    return None


def _has_while_loop(jaxpr: Jaxpr) -> bool:
    return any(
        eqn.primitive.name == "while" or any(map(_has_while_loop, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )
