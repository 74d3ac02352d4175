"""Memory over a step, from when each stored value is made and last read."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import accumulate

from op_cost_tracer._analysis.fusion import FusedGraph, Kernel
from op_cost_tracer._analysis.origins import Origins
from op_cost_tracer._analysis.roles import RoleFinder
from op_cost_tracer._analysis.rows import Buffer
from op_cost_tracer._graph.nodes import TOP, Block, Op, Value
from op_cost_tracer._graph.program import Lifetime
from op_cost_tracer._graph.work import Kind

# XLA packs all temporaries into one heap. A few of them fit without gaps. When more than the
# threshold are live at once, this share is lost to gaps. Both figures are fitted to XLA on the CPU.
_FRAGMENTATION_THRESHOLD = 18
_FRAGMENTATION = 0.08


class MemoryUsage:
    """The memory of one graph, with time counted in kernels.

    Args:
        reusable: inputs whose buffers may be freed or overwritten.
        counted_outside: inputs and outputs whose bytes the enclosing graph already counts.
        tuned: as in `Program`.
        slices: inputs that are one trip's part of a larger array.
    """

    def __init__(
        self,
        fused: FusedGraph,
        reusable: Collection[Value],
        counted_outside: Collection[Value] = (),
        slices: Collection[Value] = (),
        *,
        tuned: bool,
    ) -> None:
        self._tuned = tuned
        self.fused = fused
        self.copied: dict[Kernel, int] = {}  # bytes copied so that an update may go in place
        self.inner: dict[Kernel, list[MemoryUsage]] = {}
        self._end = len(fused.kernels)
        self._counted_outside = counted_outside
        self._lifetimes: list[Lifetime] = []
        self._owned: dict[Value, Lifetime] = {}
        self._last = {value: i for i, kernel in enumerate(fused.kernels) for value in kernel.reads}
        self._returned = {fused.buffer(value) for value in fused.graph.outputs}
        self._last.update(dict.fromkeys(self._returned, self._end))
        self._repeats = self._find_repeats()

        self._add_inputs(reusable)
        self._add_slices(() if tuned else slices)  # a framework has an array for each layer
        for index, kernel in enumerate(fused.kernels):
            self._add_kernel(index, kernel)
        self._copy_aliased_outputs(reusable)
        self._phases = {kernel.root.phase for kernel in fused.kernels}
        if (
            counted_outside
            and tuned
            and "backward" in self._phases
            and "forward" not in self._phases
        ):
            self._hold_weights()

        self._unwritten, self._gaps = self._find_unwritten(reusable), self._find_gaps()
        parts = self._timeline(self._lifetimes), self._unwritten, self._gaps
        self.live = list(map(sum, zip(*parts, strict=True)))
        self._totals = self.live.copy()
        for index, kernel in enumerate(fused.kernels):
            if kernel.bodies:
                self._totals[index] += max(usage.peak for usage in self.inner[kernel])
        self.peak: int = max(self._totals)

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
        buffers.append(Buffer("(gaps)", "temporary", TOP, (), "", self._gaps[when]))
        if when < self._end and (inner := self.inner.get(self.fused.kernels[when])):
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
        last = self.fused.kernels[lifetime.last].root
        saved = producer.phase == "forward" and last.phase in ("backward", "recompute")
        return buffer._replace(saved=saved, reader=origins.reader(last, value).layer or TOP)

    def _timeline(self, lifetimes: Iterable[Lifetime], *, count: bool = False) -> list[int]:
        """The bytes in use at each step, or with `count`, the number of buffers."""
        change = [0] * (self._end + 2)
        for lifetime in lifetimes:
            size = 1 if count else lifetime.bytes
            change[lifetime.first] += size
            change[lifetime.last + 1] -= size
        return list(accumulate(change))[:-1]

    def _find_unwritten(self, reusable: Collection[Value]) -> list[int]:
        """The bytes reserved for outputs that are not written yet, at each step.

        XLA allocates outputs before the step starts, and meanwhile uses them for temporaries of
        the same shape and dtype. Only what is left over adds to the total.
        """
        results = [
            lifetime for lifetime in self._lifetimes if lifetime.returned and lifetime.producer
        ]
        types = {lifetime.value.type for lifetime in results}
        held = self._timeline(
            lifetime
            for lifetime in self._lifetimes
            if lifetime.producer and lifetime.value.type in types
        )
        reserved = sum(value.bytes for value in self._returned) - sum(v.bytes for v in reusable)
        # The enclosing graph reserves a loop's outputs, and a piece's gradients stay in the step.
        if self._counted_outside or (self._tuned and "backward" in self._phases):
            reserved = 0
        reserved = min(reserved, sum(lifetime.bytes for lifetime in results))
        return [max(0, reserved - size) for size in held]

    def _find_gaps(self) -> list[int]:
        temporaries = [
            lifetime
            for lifetime in self._lifetimes
            if type(lifetime.producer) is Op and not lifetime.returned
        ]
        pairs = zip(
            self._timeline(temporaries), self._timeline(temporaries, count=True), strict=True
        )
        return [
            int(size * _FRAGMENTATION)
            if count > _FRAGMENTATION_THRESHOLD and not self._tuned
            else 0
            for size, count in pairs
        ]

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

    def _add_slices(self, slices: Collection[Value]) -> None:
        """Add copies of a scan's slices, for the kernels that cannot read a slice in place."""
        readers: dict[Value, list[int]] = {value: [] for value in slices}
        for index, kernel in enumerate(self.fused.kernels if slices else ()):
            if kernel.fusion_barrier:
                for value in readers.keys() & kernel.reads:
                    readers[value].append(index)
        for value, times in readers.items():
            if times:
                lifetime = self._owned[value] = Lifetime(
                    value, None, times[0], times[-1], value.bytes
                )
                self._lifetimes.append(lifetime)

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
            self.inner[kernel] = [_body_usage(root, body, self._tuned) for body in kernel.bodies]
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
                if alike and (lifetime := self._take(old, index)):
                    return lifetime
        return None

    def _take(self, value: Value, index: int) -> Lifetime | None:
        """The buffer of `value`, if this kernel is the last to need it."""
        if self._last.get(value) == index:
            return self._owned.pop(value, None)
        return None

    def _hold_weights(self) -> None:
        """As in FSDP, a layer's gathered weights are all there throughout its backward pass."""
        for lifetime in self._lifetimes:
            if lifetime.producer is not None and lifetime.value.role == "weights":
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
        self._end = len(fused.kernels)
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
        self._unwritten = self._gaps = [0] * (self._end + 1)
        self.live = self._totals = self._timeline(self._lifetimes)
        self.peak = max(self.live)


def program_usage(fused: FusedGraph, donated: Collection[Value], tuned: bool) -> MemoryUsage:
    """The memory of a whole program. As in XLA, a donated buffer needs an output of its size."""
    wanted = Counter(value.bytes for value in fused.graph.outputs)
    reusable = set()
    for value in fused.graph.inputs:
        if value in donated and wanted[value.bytes] > 0:
            wanted[value.bytes] -= 1
            reusable.add(value)
    return MemoryUsage(fused, reusable, tuned=tuned)


def _body_usage(block: Block, body: FusedGraph, tuned: bool) -> MemoryUsage:
    """The memory that a block's body needs beyond its inputs and carries."""
    inputs, outputs = body.graph.inputs, body.graph.outputs
    split = block.consts + block.carries
    results = outputs[: block.carries] if block.loop else outputs
    counted_outside = {*inputs, *results, *map(body.buffer, results)}
    carries = set(inputs[block.consts : split])
    return MemoryUsage(body, carries, counted_outside, inputs[split:], tuned=tuned)
