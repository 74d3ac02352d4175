"""Follow a value into loops, to the op that really makes it and the one that really reads it."""

from __future__ import annotations

import functools

from op_cost_tracer._graph.nodes import Block, Op, Value
from op_cost_tracer._graph.work import Kind


class Origins:
    def __init__(self) -> None:
        self._makers = functools.cache(lambda body: {x: n for n in body.nodes for x in n.outputs})
        self._readers = functools.cache(lambda body: {x: n for n in body.nodes for x in n.inputs})

    def maker(self, node: Op | Block, value: Value) -> Op | Block:
        """The op behind one of a node's outputs. A loop answers for what it only hands on."""
        if isinstance(node, Op) or value not in node.outputs:
            return node
        body = node.costliest()
        makers = self._makers(body)
        inner = makers.get(value := body.outputs[node.outputs.index(value)])
        while isinstance(inner, Op) and inner.work.kind is Kind.VIEW and inner.inputs:
            inner = makers.get(value := inner.inputs[0])
        return node if inner is None else self.maker(inner, value)

    def reader(self, node: Op | Block, value: Value) -> Op | Block:
        """The last op that reads one of a node's inputs."""
        if isinstance(node, Op) or value not in node.inputs:
            return node
        body = node.costliest()
        value = body.inputs[node.inputs.index(value)]
        inner = self._readers(body).get(value)
        return node if inner is None else self.reader(inner, value)
