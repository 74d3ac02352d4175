"""Where XLA's use of memory differs from a tuned framework's, as its programs for an H100 show."""

from __future__ import annotations

import functools
from bisect import bisect_left
from collections.abc import Collection

from op_cost_tracer._analysis.fusion import Kernel
from op_cost_tracer._analysis.memory import MemoryUsage
from op_cost_tracer._graph.nodes import Block, Op, Value
from op_cost_tracer._graph.op import TensorInfo
from op_cost_tracer._graph.program import Lifetime
from op_cost_tracer._graph.work import Kind

_MOST_GUESTS = 256  # only so many of the largest temporaries are offered an output's buffer


class XlaMemoryUsage(MemoryUsage):
    def _order(self) -> list[Kernel]:
        """Each weight is updated once the backward pass is done with it, which frees its gradient."""
        kernels = self.fused.kernels
        backward = [i for i, kernel in enumerate(kernels) if kernel.root.phase == "backward"]
        if not backward:
            return kernels
        times: dict[Kernel, int] = {}
        last_used: dict[Value, int] = {}
        for time, kernel in enumerate(kernels):
            if time > backward[-1]:
                time = max((last_used.get(value, 0) for value in kernel.reads), default=time)
            times[kernel] = time
            for value in (*kernel.writes, *(x for x in kernel.reads if x.size > 1)):
                last_used[value] = time
        return sorted(kernels, key=times.__getitem__)

    def _add_inputs(self, reusable: Collection[Value]) -> None:
        """A scan's slice is copied out for the kernels that cannot read it in place."""
        super()._add_inputs(reusable)
        if self._block is None:
            return
        slices = set(self.fused.graph.inputs[self._block.consts + self._block.carries :])
        for index, kernel in enumerate(self._kernels):
            for value in kernel.reads if kernel.fusion_barrier else ():
                if value in slices:
                    if value not in self._owned:
                        self._owned[value] = Lifetime(value, None, index, index, value.bytes)
                        self._lifetimes.append(self._owned[value])
                    self._owned[value].last = index

    def _may_overwrite(self, kernel: Kernel, value: Value) -> bool:
        """Not if an element of the result needs others, as in a stencil, a softmax or a norm."""
        normalises = value in self._reduced and kernel.root.phase != "backward"
        return not (normalises or value in self._sliced)

    @functools.cached_property
    def _sliced(self) -> set[Value]:
        ops = [node for node in self.fused.graph.nodes if isinstance(node, Op)]
        return {self.fused.buffer(op.inputs[0]) for op in ops if op.work.kind is Kind.SLICE}

    @functools.cached_property
    def _reduced(self) -> set[Value]:
        reductions = [kernel for kernel in self._kernels if kernel.root.name.startswith("reduce_")]
        return {value for kernel in reductions for value in kernel.reads}

    def _adjust_lifetimes(self) -> None:
        if self._block and self._block.loop:
            self._hold_new_carries(self._block)
            self._stack_at_once(self._block)
        self._fill_together()

    def _hold_new_carries(self, loop: Block) -> None:
        """A new carry waits in a buffer of its own for as long as the old one is needed."""
        graph = self.fused.graph
        results = map(self.fused.buffer, graph.outputs[: loop.carries])
        for old, new in zip(graph.inputs[loop.consts :], results, strict=False):
            lifetime, needed = self._owned.get(new), self._last_read.get(old, -1)
            if lifetime and lifetime.producer and not lifetime.bytes and needed >= lifetime.first:
                lifetime.bytes, lifetime.last = new.bytes, max(needed, self._last_read.get(new, 0))

    def _stack_at_once(self, loop: Block) -> None:
        """A value goes to its stack when it is made. An elementwise kernel writes it only there."""
        written = {value: i for i, kernel in enumerate(self._kernels) for value in kernel.writes}
        for value in map(self.fused.buffer, self.fused.graph.outputs[loop.carries :]):
            lifetime = self._owned.get(value)
            if lifetime and value in written and value not in self._counted_outside:
                made = written[value]
                lifetime.last = self._last_read.get(value, made)
                if lifetime.first == lifetime.last and not self._kernels[made].fusion_barrier:
                    lifetime.bytes = 0

    def _fill_together(self) -> None:
        """One kernel makes all equal arrays of a constant, such as the zeros that scatters add to."""
        first_fill: dict[TensorInfo, int] = {}
        for lifetime in (lifetime for lifetime in self._lifetimes if lifetime.producer):
            index = lifetime.first
            root = self._kernels[index].root
            if root.name == "broadcast_in_dim" and root.inputs[0].size == 1:
                lifetime.first = first_fill.setdefault(root.outputs[0].type, index)

    def _find_unwritten(self, reusable: Collection[Value]) -> list[int]:
        """Until it is written, an output's buffer can hold one temporary at a time."""
        held, reserved = self._results(), self._reserved(reusable)
        hosts = sorted(held, key=lambda host: host.bytes)
        taken = {host: -1 << host.first for host in hosts}  # with one bit for each step
        guests = [x for x in self._lifetimes if reserved > 0 and x.producer and not x.returned]
        for guest in sorted(guests, key=lambda guest: -guest.bytes)[:_MOST_GUESTS]:
            steps = (2 << guest.last) - (1 << guest.first)
            for host in hosts[bisect_left(hosts, guest.bytes, key=lambda host: host.bytes) :]:
                if not taken[host] & steps:
                    taken[host] |= steps
                    held.append(guest)
                    break
        return [max(0, reserved - size) for size in self._timeline(held)]
