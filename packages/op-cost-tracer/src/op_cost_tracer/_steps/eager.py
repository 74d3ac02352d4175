"""Make a piece's trace run as eager PyTorch would: each op is a kernel of its own."""

from __future__ import annotations

import dataclasses

from op_cost_tracer._graph.methods import Method
from op_cost_tracer._graph.nodes import Block, Graph, Op, Value
from op_cost_tracer._graph.work import Kind

# In torch these only change strides or read a few elements, so the next kernel does their work.
_VIEWS = ("broadcast_in_dim", "transpose", "slice", "split", "iota", "gather")


def launch_singly(graph: Graph) -> None:
    """Change a graph so that each elementwise op stores its result, and in a new buffer.

    That is how a reduction behaves. The ops of a fused region are still one kernel.
    """
    views: set[Value] = set()
    for node in graph.nodes:
        if node.region.kernel_class:
            continue
        if isinstance(node, Block):
            for body in node.bodies:
                launch_singly(body)
        elif node.name in _VIEWS:
            views.update(node.outputs)
        elif node.work.kind in (Kind.CHEAP, Kind.COSTLY) and node.outputs[0].size > 1:
            method = Method("strided", node.outputs[0].size) if _is_strided(node, views) else None
            node.work = dataclasses.replace(node.work, kind=Kind.REDUCE, method=method)


def _is_strided(op: Op, views: set[Value]) -> bool:
    """As in `torch/rules/methods.py`: a view, a broadcast or a widening cast is not vectorised."""
    result = op.outputs[0]
    return any(
        value in views or value.size != result.size or value.bytes < result.bytes
        for value in op.inputs
        if value.size > 1
    )
