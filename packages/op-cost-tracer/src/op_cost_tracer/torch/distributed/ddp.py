"""A stand-in for the reducer of `DistributedDataParallel`.

The real one is C++ whose state cannot be saved, so a trace must not run it. The stand-in does what
that does from the second step on, when its buckets follow the order in which gradients arrive.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from op_cost_tracer.torch import _compat
from op_cost_tracer.torch._dispatch_mode import Recorder

_COMPRESSED = {"fp16_compress": torch.float16, "bf16_compress": torch.bfloat16}


class TracedReducer:
    """It takes the place of a module's reducer and logger, until the module is restored."""

    def __init__(self, ddp: DistributedDataParallel, recorder: Recorder) -> None:
        self._ddp, self._recorder = ddp, recorder
        hook = _compat.communication_hook(ddp)
        self._sent_as = next((t for name, t in _COMPRESSED.items() if name in hook.lower()), None)
        self._unknown_hook = "" if self._sent_as or "allreduce" in hook.lower() else hook
        self._parameters = self._replace_parameters()
        self._slots: dict[Tensor, Tensor] = {}  # each parameter's place in its bucket
        self._waiting: list[Tensor] = []
        self._arrived: set[Tensor] = set()
        self._sent: dict[Any, int] = defaultdict(int)  # buckets, by dtype
        self._reducing = False
        vars(ddp).update(reducer=self, logger=self, static_graph=False)
        ddp.register_forward_pre_hook(self._allocate)

    def _replace_parameters(self) -> list[Tensor]:
        """Give the model new leaves, as the real reducer's hooks are on the old ones."""
        user_tensors, reduced = self._recorder.user_tensors, _compat.reduced_parameters(self._ddp)
        leaves = {id(parameter): user_tensors.new_leaf(parameter) for parameter in reduced}
        for module in self._ddp.modules():
            table, _ = _compat.tensor_tables(module)
            table.update({name: leaves[id(p)] for name, p in table.items() if id(p) in leaves})
        for leaf in leaves.values():
            leaf.register_post_accumulate_grad_hook(self._on_gradient)
        return list(leaves.values())

    def _allocate(self, *_: Any) -> None:
        """The buckets are in memory throughout."""
        recorder = self._recorder
        recorder.distributed = True
        if self._unknown_hook:
            recorder.rules.doubt(
                f"DDP's hook {self._unknown_hook} is counted as a plain all-reduce."
            )
        for parameter in [] if self._slots else self._parameters:
            if self._ddp.gradient_as_bucket_view and parameter.grad is not None:
                self._slots[parameter] = parameter.grad
                continue
            geometry = recorder.user_tensors.gradient_geometry(parameter)
            (slot,) = recorder.blanks([geometry], "bucket")
            allocation, self._slots[parameter] = slot.buffer.allocation, slot
            allocation.first, allocation.producer = 0, None
            allocation.value.name, allocation.value.role = "DDP's buckets", "gradients"

    # DDP calls these.

    def prepare_for_forward(self) -> None:
        pass

    set_runtime_stats_and_log = _rebuild_buckets = prepare_for_forward

    def prepare_for_backward(self, _: Any) -> None:
        self._allocate()
        self._reducing = True

    def _on_gradient(self, parameter: Tensor) -> None:
        if not self._reducing:  # as under `no_sync`
            return
        if not self._arrived:
            _compat.after_backward(self._finish)
        self._arrived.add(parameter)
        self._waiting.append(parameter)
        slot, share = self._slots[parameter], 1 / self._ddp.process_group.size()
        torch.mul(parameter.grad, share, out=slot)
        if self._ddp.gradient_as_bucket_view:
            parameter.grad = slot
        if bucket := self._full_bucket(parameter):
            self._send(bucket)

    @functools.cached_property
    def _fixed_buckets(self) -> dict[Tensor, list[Tensor]]:
        """With `find_unused_parameters`, the buckets stay in the order of the parameters."""
        buckets = _compat.initial_buckets(self._ddp, self._parameters)
        return {parameter: bucket for bucket in buckets for parameter in bucket}

    def _full_bucket(self, last: Tensor) -> list[Tensor] | None:
        if self._ddp.find_unused_parameters:
            bucket = self._fixed_buckets[last]
            return bucket if self._arrived.issuperset(bucket) else None
        bucket = [parameter for parameter in self._waiting if parameter.dtype == last.dtype]
        limits = _compat.bucket_limits(self._ddp)
        limit = limits[min(self._sent[last.dtype], len(limits) - 1)]
        return bucket if sum(parameter.nbytes for parameter in bucket) >= limit else None

    def _send(self, bucket: list[Tensor]) -> None:
        slots = [self._slots[parameter] for parameter in bucket]
        if self._sent_as is not None:
            slots = [torch.cat([slot.flatten() for slot in slots]).to(self._sent_as)]
        self._ddp.process_group.allreduce(slots)
        self._sent[bucket[0].dtype] += 1
        sent = set(bucket)
        self._waiting = [parameter for parameter in self._waiting if parameter not in sent]

    @torch.no_grad()
    def _finish(self) -> None:
        """Send the last buckets, and copy the means back into the gradients."""
        ddp = self._ddp
        if ddp.find_unused_parameters:
            for parameter in self._parameters:
                if parameter not in self._arrived:
                    self._slots[parameter].zero_()
                    self._waiting.append(parameter)
        while self._waiting:
            first = self._waiting[0]
            rest = [parameter for parameter in self._waiting if parameter.dtype == first.dtype]
            self._send(self._fixed_buckets[first] if ddp.find_unused_parameters else rest)
        if ddp.find_unused_parameters:  # the ranks tell each other which they used
            used = torch.zeros(len(self._parameters), dtype=torch.int32, device=ddp.device)
            ddp.process_group.allreduce([used])
        for parameter in [] if ddp.gradient_as_bucket_view else self._parameters:
            if parameter in self._arrived:
                parameter.grad.copy_(self._slots[parameter])
        self._arrived.clear()
        self._sent.clear()
        self._reducing = False
