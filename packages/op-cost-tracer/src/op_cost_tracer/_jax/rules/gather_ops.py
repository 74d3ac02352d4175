"""Rules for the primitives of jax-gather-ops, which is not imported: names are enough."""

from __future__ import annotations

import math
from collections.abc import Callable

from op_cost_tracer._graph.op import OpInfo, TensorInfo
from op_cost_tracer._graph.work import Kind, Work

# Stochastic rounding of one element: 11 operations to hash a random number, and 12 to round.
_ROUNDING_FLOPS = 23


def _touched(table: TensorInfo, ids: TensorInfo, batch_dims: int) -> int:
    """Elements in the rows that the ids pick."""
    return ids.size * math.prod(table.shape[batch_dims + 1 :])


def _gather(op: OpInfo) -> Work:
    table, *rest = op.inputs
    touched = _touched(table, rest[0], op.params["batch_dims"])
    flops = touched * (op.params["weighted"] + (op.params["pool"] != "none"))
    reads = (min(touched, table.size), *(array.size for array in rest))
    return Work(Kind.REDUCE, op.outputs[0].dtype, other_flops=flops, reads=reads)


def _quantized_gather(op: OpInfo) -> Work:
    """Reads rows of bytes. Each value is scaled and offset, and with 4 bits first unpacked."""
    data, *rest = op.inputs
    decoding = 2 + (op.params["bits"] == 4)
    each = decoding + op.params["weighted"] + (op.params["pool"] != "none")
    flops = rest[0].size * op.params["width"] * each
    reads = (min(_touched(data, rest[0], 0), data.size), *(array.size for array in rest))
    return Work(Kind.REDUCE, op.outputs[0].dtype, other_flops=flops, reads=reads)


def _scatter(op: OpInfo) -> Work:
    table = op.outputs[0]
    touched = _touched(table, op.inputs[1], op.params["batch_dims"])
    return Work(
        Kind.REDUCE,
        table.dtype,
        other_flops=touched * (1 + op.params["weighted"]),
        updated=TensorInfo((touched,), table.dtype).bytes,
    )


def _merge(op: OpInfo) -> Work:
    ids, rows = op.inputs
    return Work(Kind.KERNEL, rows.dtype, other_flops=rows.size + ids.size * ids.size.bit_length())


def _reduce(op: OpInfo) -> Work:
    """Sorts the ids, sums the rows of each, and reduces a function of those sums."""
    ids, rows = op.inputs[:2]
    elements = _touched(rows, ids, 0)
    flops = elements * (1 + op.params["rule"].flops) + ids.size * ids.size.bit_length()
    return Work(Kind.KERNEL, rows.dtype, other_flops=flops)


def _update(op: OpInfo) -> Work:
    """After the ids, the gradient's rows and a seed come the arrays that it updates in place."""
    ids, rows = op.inputs[:2]
    rule, written = op.params["rule"], range(3, 3 + len(op.outputs))
    touched = [TensorInfo((_touched(t, ids, 0),), t.dtype) for t in op.outputs]
    return Work(
        Kind.KERNEL,
        rows.dtype,
        other_flops=(rule.flops + _ROUNDING_FLOPS * rule.rounds) * touched[0].size,
        reads=tuple(0 if i in written else x.size for i, x in enumerate(op.inputs)),
        in_place=tuple(enumerate(written)),
        updated=sum(array.bytes for array in touched),
    )


RULES: dict[str, Callable[[OpInfo], Work]] = {
    "jgo_gather": _gather,
    "jgo_quantized_gather": _quantized_gather,
    "jgo_scatter": _scatter,
    "jgo_merge": _merge,
    "jgo_reduce": _reduce,
    "jgo_update": _update,
    "jgo_after": lambda op: Work(Kind.CHEAP, op.outputs[0].dtype),
    "jgo_check": lambda op: Work(Kind.CHEAP, op.outputs[0].dtype),
}
