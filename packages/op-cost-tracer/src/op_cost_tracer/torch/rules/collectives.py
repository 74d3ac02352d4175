"""The collectives of `torch.distributed`, functional and in place. None is sent."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from op_cost_tracer._graph.formulas import collective
from op_cost_tracer._graph.work import Transfer, Work
from op_cost_tracer.torch import _compat
from op_cost_tracer.torch._abstract import tensors_in
from op_cost_tracer.torch.rules.arithmetic import OpCall

NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor", "c10d")
_KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "send": "permute",
}


def world_size() -> int:
    ready = torch.distributed.is_available() and torch.distributed.is_initialized()
    return int(torch.distributed.get_world_size()) if ready else 1


def axis_of(group: Any) -> tuple[int, int]:
    """A group's size, and the distance between neighbours in it."""
    ranks = sorted(torch.distributed.get_process_group_ranks(group))
    return len(ranks), ranks[1] - ranks[0] if len(ranks) > 1 else 1


def collective_work(call: OpCall) -> Work | None:
    kind = next((op for word, op in _KINDS.items() if word in call.name.replace("_", "")), None)
    if kind is None:
        return None
    group = _compat.process_group(
        call.args["group_name" if "group_name" in call.args else "process_group"]
    )
    size, stride = axis_of(group)
    sent = [arg for name, arg in call.args.items() if not name.startswith("out")]
    payload = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(sent))
    if kind == "all_gather":
        payload *= size
    # A device mesh describes each of its groups as "mesh_<axis>".
    axis = "world" if group.group_desc in ("default_pg", "undefined") else group.group_desc
    transfer = Transfer(kind, (axis.removeprefix("mesh_"),), size, stride, payload)
    return collective(transfer, call.dtype)


def finished(schema: torch.FunctionSchema, args: Sequence[Any]) -> Any:
    """What an in-place collective returns: its first operand, and a handle that need not wait."""
    handle = _compat.finished_work()
    return handle if len(schema.returns) == 1 else (args[0], handle)
