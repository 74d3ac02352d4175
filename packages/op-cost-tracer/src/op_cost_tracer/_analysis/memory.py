"""Memory over a step, from when each stored value is made and last read."""

from __future__ import annotations

import dataclasses
import operator
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import accumulate

from op_cost_tracer._analysis.fusion import FusedGraph, Kernel
from op_cost_tracer._analysis.origins import Origins
from op_cost_tracer._analysis.roles import RoleFinder
from op_cost_tracer._analysis.rows import Buffer
from op_cost_tracer._graph.nodes import TOP, Block, Graph, Op, Value
from op_cost_tracer._graph.program import Lifetime
from op_cost_tracer._graph.work import Kind


class MemoryUsage:
    """The memory of one graph under a tuned framework, with time counted in kernels.

    `xla_memory.py` overrides what XLA does in another way.

    Args:
        reusable: inputs whose buffers may be freed or overwritten.
        block: the loop or conditional of which this is a body. The enclosing graph counts its
            inputs, its carries and a conditional's results.
    """

    def __init__(
        self, fused: FusedGraph, reusable: Collection[Value], block: Block | None = None
    ) -> None:
        self.fused, self._block = fused, block
        self.copied: dict[Kernel, int] = {}  # bytes copied so that an update may go in place
        self.inner: dict[Kernel, list[MemoryUsage]] = {}
        self._kernels = kernels = self._order()
        self._end = len(kernels)
        self._counted_outside = _counted_outside(fused, block)
        self._lifetimes: list[Lifetime] = []
        self._owned: dict[Value, Lifetime] = {}
        self._last_read = {value: i for i, kernel in enumerate(kernels) for value in kernel.reads}
        self._returned = {fused.buffer(value) for value in fused.graph.outputs}
        self._last = self._last_read | dict.fromkeys(self._returned, self._end)
        self._repeats = self._find_repeats()
        self._phases = {kernel.root.phase for kernel in kernels}

        self._add_inputs(reusable)
        for index, kernel in enumerate(kernels):
            self._add_kernel(index, kernel)
        self._copy_aliased_outputs(reusable)
        self._adjust_lifetimes()

        self._unwritten = self._find_unwritten(reusable)
        self._totals = list(map(operator.add, self._timeline(self._lifetimes), self._unwritten))
        self.live = dict(zip(kernels, self._totals, strict=False))  # without what a body adds
        for index, kernel in enumerate(kernels):
            if kernel.bodies:
                self._totals[index] += max(usage.peak for usage in self.inner[kernel])
        self.peak: int = max(self._totals)

    def _order(self) -> list[Kernel]:
        return self.fused.kernels

    def at_peak(self, role_of: RoleFinder) -> list[Buffer]:
        """The buffers that make up the peak, largest first."""
        when = self._totals.index(self.peak)
        for value in self.fused.graph.outputs:
            buffer = self.fused.buffer(value)
            buffer.role = buffer.role or value.role
        live = [
            lifetime
            for lifetime in self._lifetimes
            if lifetime.bytes and lifetime.first <= when <= lifetime.last
        ]
        origins = Origins()
        buffers = [self._describe(lifetime, role_of(lifetime), origins) for lifetime in live]
        later = [
            lifetime for lifetime in self._lifetimes if lifetime.returned and lifetime.first > when
        ]
        awaited = role_of(max(later, key=lambda lifetime: lifetime.bytes)) if later else "other"
        unwritten = self._unwritten[when]
        buffers.append(Buffer("(not yet written)", "output", TOP, (), "", unwritten, awaited))
        if when < self._end and (inner := self.inner.get(self._kernels[when])):
            largest = max(inner, key=lambda usage: usage.peak).at_peak(role_of)
            buffers += [buffer._replace(kind="temporary") for buffer in largest]
        return sorted((buffer for buffer in buffers if buffer.bytes), key=lambda b: -b.bytes)

    def _describe(self, lifetime: Lifetime, role: str, origins: Origins) -> Buffer:
        value, producer = lifetime.value, lifetime.producer
        if producer is None:
            kind = "output" if value.name == "copy" and lifetime.returned else "argument"
            return Buffer(value.name or "slice", kind, TOP, *value.type, lifetime.bytes, role)
        kind, maker = "output" if lifetime.returned else "temporary", origins.maker(producer, value)
        buffer = Buffer(maker.name, kind, maker.layer or TOP, *value.type, lifetime.bytes, role)
        if lifetime.returned or lifetime.last >= self._end:
            return buffer
        last = self._kernels[lifetime.last].root
        saved = producer.phase == "forward" and last.phase in ("backward", "recompute")
        return buffer._replace(saved=saved, reader=origins.reader(last, value).layer or TOP)

    def _timeline(self, lifetimes: Iterable[Lifetime]) -> list[int]:
        """The bytes in use at each step."""
        change = [0] * (self._end + 2)
        for lifetime in lifetimes:
            change[lifetime.first] += lifetime.bytes
            change[lifetime.last + 1] -= lifetime.bytes
        return list(accumulate(change))[:-1]

    def _results(self) -> list[Lifetime]:
        return [lifetime for lifetime in self._lifetimes if lifetime.returned and lifetime.producer]

    def _reserved(self, reusable: Collection[Value]) -> int:
        """The bytes of outputs that are allocated before the start. A loop's are counted outside."""
        size = sum(value.bytes for value in self._returned) - sum(v.bytes for v in reusable)
        return 0 if self._block else min(size, sum(result.bytes for result in self._results()))

    def _find_unwritten(self, reusable: Collection[Value]) -> list[int]:
        """The bytes reserved for outputs that are not written yet, at each step.

        Meanwhile they serve for temporaries of the same shape and dtype. A piece's gradients stay
        in the step, and so are no outputs.
        """
        reserved = 0 if "backward" in self._phases else self._reserved(reusable)
        types = {result.value.type for result in self._results()}
        held = self._timeline(x for x in self._lifetimes if x.producer and x.value.type in types)
        return [max(0, reserved - size) for size in held]

    def _find_repeats(self) -> dict[Value, int]:
        """How many copies to count of each residual that a repeated region saves for its gradient."""
        return {
            value: kernel.root.region.repeat
            for kernel in self.fused.kernels
            if kernel.root.region.repeat > 1 and kernel.root.phase in ("backward", "recompute")
            for value in kernel.reads
        }

    def _add_inputs(self, reusable: Collection[Value]) -> None:
        for value in self.fused.graph.inputs:
            lifetime = Lifetime(
                value, None, 0, self._end, 0 if value in self._counted_outside else value.bytes
            )
            self._lifetimes.append(lifetime)
            if value in reusable:
                lifetime.last = self._last.get(value, 0)
                self._owned[value] = lifetime

    def _add_kernel(self, index: int, kernel: Kernel) -> None:
        root = kernel.root
        for value in kernel.writes:
            last = self._last.get(value, index)
            size = 0 if value in self._counted_outside else value.bytes
            if self._repeats and root.phase == "forward":
                size *= self._repeats.get(value, 1)
            reused = self._reuse(index, kernel, value)
            if reused is not None and reused.bytes in (0, size):
                reused.last, reused.returned = last, value in self._returned
                self._owned[value] = reused
                if reused.producer is not None:
                    reused.value, reused.producer = value, root
            else:
                lifetime = Lifetime(value, root, index, last, size, value in self._returned)
                self._owned[value] = lifetime
                self._lifetimes.append(lifetime)
        if isinstance(root, Block):
            carried = slice(root.consts, root.consts + root.carries)
            self.inner[kernel] = [
                type(self)(body, set(body.graph.inputs[carried]), root) for body in kernel.bodies
            ]
        elif root.region.fused is None:
            for value in map(root.inputs.__getitem__, root.work.relayout):
                # A loop's slice is a copy already, and can be made in any layout.
                if self.fused.buffer(value) not in self._counted_outside:
                    self._lifetimes.append(Lifetime(value, root, index, index, value.bytes))

    def _reuse(self, index: int, kernel: Kernel, value: Value) -> Lifetime | None:
        """The buffer of an operand that `value` can be written over."""
        for new, old in kernel.in_place:
            if new is value:
                if (lifetime := self._take(old, index)) is None:
                    self.copied[kernel] = self.copied.get(kernel, 0) + value.bytes
                return lifetime
        root = kernel.root
        if isinstance(root, Op) and root.work.kind in (Kind.CHEAP, Kind.COSTLY):
            # Try named values first: XLA prefers to write an output over a donated argument.
            for old in sorted(kernel.reads, key=lambda old: not old.name):
                alike = old.bytes == value.bytes and old.size == value.size
                if (
                    alike
                    and self._may_overwrite(kernel, old)
                    and (lifetime := self._take(old, index))
                ):
                    return lifetime
        return None

    def _may_overwrite(self, kernel: Kernel, value: Value) -> bool:
        return True

    def _take(self, value: Value, index: int) -> Lifetime | None:
        """The buffer of `value`, if this kernel is the last to need it."""
        if self._last.get(value) == index:
            return self._owned.pop(value, None)
        return None

    def _adjust_lifetimes(self) -> None:
        """As in FSDP, a layer's gathered weights are all there throughout its backward pass."""
        if not self._block or "backward" not in self._phases or "forward" in self._phases:
            return
        for lifetime in self._lifetimes:
            producer = lifetime.producer
            # Dequantising is the one kind of uncounted work on weights, and is done for each use.
            if (
                producer is not None
                and producer.region.counted
                and lifetime.value.role == "weights"
            ):
                lifetime.first, lifetime.last = 0, self._end

    def _copy_aliased_outputs(self, reusable: Collection[Value]) -> None:
        """Add a copy for each output that is an argument the caller keeps, or another output."""
        kept = {value for value in self.fused.graph.inputs if value not in reusable}
        for value in self.fused.graph.outputs:
            buffer = self.fused.buffer(value)
            if buffer in kept and value not in self._counted_outside:
                copy = Value(value.type, value.size, value.bytes, "copy")
                self._lifetimes.append(
                    Lifetime(copy, None, self._end, self._end, value.bytes, True)
                )
            kept.add(buffer)


class EagerMemoryUsage(MemoryUsage):
    """The memory of a program whose front end saw each buffer come and go."""

    def __init__(self, fused: FusedGraph, lifetimes: list[Lifetime]) -> None:
        self.fused, self.copied, self.inner = fused, {}, {}
        self._kernels, self._end = fused.kernels, len(fused.kernels)
        steps = [index for index, kernel in enumerate(fused.kernels) for _ in kernel.nodes]
        steps.append(self._end)
        written = {value for kernel in fused.kernels for value in kernel.writes}
        self._lifetimes = []
        for lifetime in lifetimes:
            if lifetime.first <= lifetime.last:
                first, last = steps[lifetime.first], steps[lifetime.last]
                in_region = first == last < self._end and fused.kernels[first].root.region.fused
                if not in_region or lifetime.value in written:
                    self._lifetimes.append(dataclasses.replace(lifetime, first=first, last=last))
        self._unwritten = [0] * (self._end + 1)
        self._totals = self._timeline(self._lifetimes)
        self.live = dict(zip(fused.kernels, self._totals, strict=False))
        self.peak = max(self._totals)


def reusable_inputs(graph: Graph, donated: Collection[Value]) -> set[Value]:
    """As in XLA, a donated buffer is of use only if some output has its size."""
    wanted = Counter(value.bytes for value in graph.outputs)
    reusable = set()
    for value in graph.inputs:
        if value in donated and wanted[value.bytes] > 0:
            wanted[value.bytes] -= 1
            reusable.add(value)
    return reusable


def _counted_outside(body: FusedGraph, block: Block | None) -> set[Value]:
    if block is None:
        return set()
    results = body.graph.outputs[: block.carries] if block.loop else body.graph.outputs
    return {*body.graph.inputs, *results, *map(body.buffer, results)}
