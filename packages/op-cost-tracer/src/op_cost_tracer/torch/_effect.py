"""What an op does, in a form that holds for all operands of the same geometry."""

from __future__ import annotations

from typing import Any, NamedTuple

from op_cost_tracer._graph.work import Work
from op_cost_tracer.torch._abstract import Geometry
from op_cost_tracer.torch._tape import Loop


class OpResult(NamedTuple):
    geometry: Geometry
    operand: int  # the position of the operand whose storage it shares, or -1
    same: bool  # whether it is that operand itself
    bytes: int  # the size of its storage


class Effect(NamedTuple):
    name: str
    work: Work | None  # None if no kernel runs
    results: Any  # what the op returns, with an `OpResult` for each tensor
    read: tuple[int, ...]  # positions among the operands
    mutated: tuple[int, ...]
    small: bool  # worth computing, if the operands are known
    loop: Loop | None = None
