"""How many ranks do distinct work in each op. Work that ranks duplicate counts once towards MFU.

Ranks are taken to have different data, except along a mesh axis over which `DTensor`s are
multiplied. There a plain tensor is the same on all of them, unless it comes from a sharded one. So
each buffer keeps the axes along which it varies, and an op varies along those of its operands.
"""

from __future__ import annotations

import math
from typing import Any

from op_cost_tracer.torch import _compat
from op_cost_tracer.torch._abstract import AbstractTensor, tensors_in
from op_cost_tracer.torch._tape import Axis, TracedOp
from op_cost_tracer.torch._user_tensors import UserTensors
from op_cost_tracer.torch.rules.collectives import axis_of

_PRODUCTS = ("mm", "matmul", "linear", "convolution", "attention")  # ends of the names of ops


class Copies:
    def __init__(self, user_tensors: UserTensors) -> None:
        self._user_tensors = user_tensors
        self.model_axes: set[Axis] = set()
        self.axes: dict[Any, list[Axis]] = {}  # of each mesh that has been seen

    def read_placements(self, name: str, args: Any, *, in_optimizer: bool) -> None:
        """Learn from an op on `DTensor`s, before it comes back as one on their local parts."""
        for tensor in tensors_in(args):
            if not hasattr(tensor, "placements"):
                continue
            axes = self._axes_of(tensor.device_mesh)
            if name.endswith(_PRODUCTS) and not in_optimizer:
                self.model_axes.update(axes)
            pairs = list(zip(axes, tensor.placements, strict=True))
            split = {axis for axis, placement in pairs if not placement.is_replicate()}
            for local in _compat.plain_tensors(tensor):
                buffer = self._user_tensors.abstract(local).buffer
                buffer.varies = buffer.varies.difference(axes) | split

    def _axes_of(self, mesh: Any) -> list[Axis]:
        if mesh not in self.axes:
            self.axes[mesh] = list(map(axis_of, mesh.get_all_groups()))
        return self.axes[mesh]

    def follow(
        self, op: TracedOp, operands: list[AbstractTensor], results: list[AbstractTensor]
    ) -> None:
        op.varies = varies = frozenset().union(*(operand.buffer.varies for operand in operands))
        if transfer := op.work.transfer:
            axis = transfer.group, transfer.stride
            alike = transfer.op in ("all_reduce", "all_gather", "broadcast")
            varies = varies - {axis} if alike else varies | {axis}
        for result in results:
            result.buffer.varies = varies

    def shards(self, op: TracedOp, devices: int) -> int:
        return max(1, devices // math.prod(size for size, _ in self.model_axes - op.varies))
