"""Which pointwise results the forward pass stores for the backward pass.

Eager autograd saves each op's operands. The compiler saves the fewest bytes from which the backward
kernels can compute those again by pointwise ops. As in torch's own partitioner, that is a minimum
cut between what cannot be computed again and what the backward pass reads.
"""

from __future__ import annotations

import bisect
from typing import Any

from op_cost_tracer.torch.inductor.nodes import Node, Version


def saved_results(nodes: list[Node]) -> set[Version]:
    """Of the results that could be inlined, those that are stored for the backward pass."""
    inlinable = {node.results[0]: node for node in nodes if node.can_be_inlined}
    wanted = [version for version in inlinable if _backward_users(version)]
    if not wanted:
        return set()
    import networkx  # a dependency of torch, which is slow to import

    barriers = [node.position for node in nodes if node.loop is None]
    flow: Any = networkx.DiGraph()
    flow.add_node("forward")
    flow.add_edges_from(((version, "out"), "backward") for version in wanted)
    pending, seen = list(wanted), set(wanted)
    while pending:
        version = pending.pop()
        node = inlinable.get(version)
        flow.add_edge((version, "in"), (version, "out"), capacity=_price(version, node is not None))
        if node is None or _reaches_back(node, barriers):
            flow.add_edge("forward", (version, "in"))
            continue
        for operand in node.reads:
            flow.add_edge((operand, "out"), (version, "in"))
            if operand not in seen:
                seen.add(operand)
                pending.append(operand)
    _, (before, after) = networkx.minimum_cut(flow, "forward", "backward")
    return {v for v in inlinable if (v, "in") in before and (v, "out") in after}


def _backward_users(version: Version) -> list[Node]:
    return [
        user
        for user in version.users
        if version.maker and user.unit.is_backward_of(version.maker.unit)
    ]


def _price(version: Version, inlinable: bool) -> int:
    """The traffic that saving a value adds: a read, and a write unless it is stored anyway."""
    if version.value.name or any(user.loop is None for user in _backward_users(version)):
        return 0
    return version.value.bytes * (2 if inlinable else 1)


def _reaches_back(node: Node, barriers: list[int]) -> bool:
    """Whether it reads a result again after a kernel such as a matmul, as a residual sum does.

    torch does not compute these again, since each would need all those before it.
    """
    return any(
        bisect.bisect(barriers, operand.users[0].position) < bisect.bisect(barriers, node.position)
        for operand in node.reads
        if operand.maker is not None
    )
