"""FSDP2 runs its own code in a trace. Here is what its streams and its storages would add."""

from __future__ import annotations

from collections.abc import Sequence

from op_cost_tracer.torch._abstract import AbstractTensor
from op_cost_tracer.torch._compat import Wrapper
from op_cost_tracer.torch._tape import ALIVE, Tape, TracedOp

_ROLES: dict[Wrapper | None, str] = {Wrapper.GATHERING: "weights", Wrapper.REDUCING: "gradients"}


class ResizableStorage:
    """What FSDP gets as the storage of a gathered weight, which it frees and makes again."""

    def __init__(self, abstract: AbstractTensor) -> None:
        self._buffer, self._type = abstract.buffer, abstract.geometry.type

    def size(self) -> int:
        allocation = self._buffer.allocation
        return allocation.bytes if allocation.last == ALIVE else 0

    def resize_(self, size: int) -> None:
        tape, buffer = self._buffer.tape, self._buffer
        tape.free(buffer.allocation)
        if size:
            buffer.allocation = tape.allocate(self._type, size, tape.label("all_gather"))
            buffer.allocation.value.role = "weights"


def mark_roles(tape: Tape) -> None:
    """FSDP's flat buffers have no shape to show what they hold."""
    for allocation in tape.allocations:
        if isinstance(allocation.producer, TracedOp) and not allocation.value.role:
            allocation.value.role = _ROLES.get(allocation.producer.wrapper, "")


def moved_by_streams(ops: Sequence[TracedOp]) -> dict[int, int]:
    """For each op that the device runs out of the host's order, the op that it then follows.

    The host runs ahead of the device, and FSDP has streams of its own. So in the forward pass a
    group is gathered as soon as the one before it has been copied out. What follows a
    reduce-scatter on its stream holds up nothing until the next one, or the end of the pass.
    """
    moved: dict[int, int] = {}
    trailing: list[int] = []
    copied_out, scattered = None, False
    for position, op in enumerate(ops):
        if op.wrapper is Wrapper.REDUCING and scattered and op.name != "aten._chunk_cat":
            if op.work.transfer is None or trailing:
                trailing.append(position)
            continue
        if op.wrapper is Wrapper.REDUCING or op.phase not in ("backward", "recompute"):
            moved |= dict.fromkeys(trailing, position - 1)
            trailing, scattered = [], op.wrapper is Wrapper.REDUCING and bool(op.work.transfer)
        if op.phase != "forward":
            copied_out = None
        elif op.name == "aten.split_with_sizes_copy" and op.wrapper:
            copied_out = position
        elif op.wrapper is Wrapper.GATHERING and copied_out is not None:
            moved[position] = copied_out
    return moved | dict.fromkeys(trailing, len(ops) - 1)
