"""`region` under torch. A repeated region runs once, and its memory is worked out afterwards.

Each iteration changes the memory by the same amount, so the peak is in the first or in the last.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from op_cost_tracer._graph.nodes import Op, Value
from op_cost_tracer._graph.regions import REPEATS, Region
from op_cost_tracer.torch import _compat
from op_cost_tracer.torch._abstract import AbstractTensor, make_abstract
from op_cost_tracer.torch._compat import checkpoint_id, running_node
from op_cost_tracer.torch._function_mode import FunctionMode
from op_cost_tracer.torch._state import ReachableObjects
from op_cost_tracer.torch._tape import Allocation, CallScope
from op_cost_tracer.torch.replay.blocks import structure

NO_GRADIENT = (
    "The input of a repeated checkpoint needs no gradient, so no iteration counts one for its input. "
    "Call requires_grad_() on it, or use trace(..., repeat=)."
)


@dataclass(slots=True, eq=False)
class _RepeatedRegion:
    scope: CallScope
    start: int
    depth: int  # how many module calls are around it
    end: int = 0
    carry: Allocation | None = None  # the first activation that it is given
    saved: set[Allocation] = field(default_factory=set)  # what autograd saves for backward
    omitted_gradients: list[Value] = field(default_factory=list)  # by the first iteration
    # Each parameter, with those of the other iterations.
    siblings: list[tuple[Any, list[Any]]] = field(default_factory=list)
    gradients: list[Allocation] = field(default_factory=list)  # of the other iterations
    blocks: list[Any] = field(default_factory=list)  # the outermost modules that it calls


class _RequireGradient(torch.autograd.Function):
    """Makes an input need a gradient, as that of every iteration but the first does."""

    @staticmethod
    def forward(
        ctx: Any, abstract: AbstractTensor, span: _RepeatedRegion, _: Any
    ) -> AbstractTensor:
        ctx.span = span
        return make_abstract(abstract.geometry, abstract.buffer)

    @staticmethod
    def backward(ctx: Any, grad: AbstractTensor) -> Any:
        ctx.span.omitted_gradients.append(grad.buffer.allocation.value)
        return None, None, None


class Regions:
    def __init__(self, function_mode: FunctionMode, state: ReachableObjects) -> None:
        self.function_mode, self.state, self.recorder = function_mode, state, function_mode.recorder
        self.tape, self.user_tensors = function_mode.recorder.tape, function_mode.user_tensors
        self.open: list[_RepeatedRegion] = []
        self.modules: list[Any] = []  # the modules that are running
        self._spans: list[_RepeatedRegion] = []  # inner ones first
        function_mode.after_backward.append(self._give_gradients)

    @contextlib.contextmanager
    def enter(self, name: str, region: Region) -> Iterator[None]:
        tape = self.tape
        parent = tape.here().scope
        scope = CallScope(parent, f"{parent.layer}/{name}".lstrip("/"))
        scope.repeat, scope.fused, scope.density = region.repeat, region.fused, region.density
        tape.push(scope)
        try:
            with self._repeating(scope) if region.repeat > 1 else contextlib.nullcontext():
                yield
        finally:
            tape.pop()

    @contextlib.contextmanager
    def _repeating(self, scope: CallScope) -> Iterator[None]:
        span = _RepeatedRegion(scope, len(self.tape.ops), len(self.modules))
        first = len(self.tape.allocations)
        linked: list[Any] = []

        def swap(tensor: torch.Tensor) -> Any:
            if span.carry is None and self._is_activation(tensor, first):
                span.carry = self.user_tensors.abstract(tensor).buffer.allocation
                if self._lacks_gradient(tensor, span):
                    seed = self.user_tensors.blank(tensor).requires_grad_()
                    linked.extend(
                        (
                            tensor,
                            _RequireGradient.apply(self.user_tensors.abstract(tensor), span, seed),
                        )
                    )
            return linked[1] if linked and tensor is linked[0] else tensor

        def save(tensor: torch.Tensor) -> Any:
            with _compat.no_function_mode():
                if not hasattr(tensor, "__tensor_flatten__"):
                    for outer in self.open:
                        outer.saved.add(self.user_tensors.abstract(tensor).buffer.allocation)
                return tensor.detach()

        # A checkpoint has hooks of its own, and what it saves shows in the backward pass.
        watch = torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor)
        self.function_mode.swaps.append(swap)
        self.open.append(span)
        try:
            with contextlib.nullcontext() if checkpoint_id() else watch:
                yield
        finally:
            self.function_mode.swaps.pop()
            self.open.pop()
            linked.clear()
        span.end = len(self.tape.ops)
        self._find_siblings(span)
        self._spans.append(span)

    def _is_activation(self, tensor: torch.Tensor, first: int) -> bool:
        if hasattr(tensor, "__tensor_flatten__") or not tensor.is_floating_point():
            return False
        if not tensor.dim() or id(tensor) in self.tape.owners:
            return False
        allocation = self.user_tensors.abstract(tensor).buffer.allocation
        return allocation.producer is None or allocation not in self.tape.allocations[first:]

    def _lacks_gradient(self, tensor: torch.Tensor, span: _RepeatedRegion) -> bool:
        if tensor.requires_grad or not torch.is_grad_enabled() or running_node() is not None:
            return False
        if checkpoint_id():  # a checkpoint's second run must save what its first did
            self.tape.assume(NO_GRADIENT)
            return False
        own = [parameter for block in span.blocks for parameter in block.parameters()]
        return any(t.requires_grad for t in own or [t for _, t in self.state.tensors.values()])

    def _find_siblings(self, span: _RepeatedRegion) -> None:
        """If a block is followed in its list by enough of the same kind, it stands for those."""
        count = span.scope.repeat
        for block in span.blocks:
            for parent in self.state.modules.values():
                row = _compat.children(parent)
                if block in row:
                    row = row[row.index(block) + 1 :][: count - 1]
                    if len(row) == count - 1 and {structure(block)} == set(map(structure, row)):
                        columns = zip(*(sibling.parameters() for sibling in row), strict=True)
                        span.siblings += zip(block.parameters(), map(list, columns), strict=True)
                    break
        if not span.siblings:
            self.tape.assume(REPEATS)

    def _give_gradients(self) -> None:
        for span in self._spans:
            for parameter, siblings in span.siblings:
                for sibling in siblings if parameter.grad is not None else ():
                    if sibling.grad is None:
                        geometry = self.user_tensors.gradient_geometry(sibling)
                        (sibling.grad,) = self.recorder.blanks([geometry], "gradient")
                        span.gradients.append(sibling.grad.buffer.allocation)

    def finish(self) -> None:
        for span in self._spans:
            steps = [
                step
                for step, op in enumerate(self.tape.ops)
                if step >= span.end and op.scope.within(span.scope)
            ]
            extras = self._forward(span, [self.tape.ops[step] for step in steps])
            if steps:
                self._backward(span, steps, extras)

    def _forward(self, span: _RepeatedRegion, later: list[Op]) -> list[Allocation]:
        """Add what the other iterations leave in memory by the time that the last one starts."""
        tape, start, end, carry = self.tape, span.start, span.end, span.carry
        left = [a for a in tape.allocations if a.producer and start <= a.first < end <= a.last]
        saved = span.saved
        read = {value for op in later for value in op.inputs}
        alike = [a for a in left if carry and a.value.size == carry.value.size]
        # The result is the last buffer that the region makes with the size of its input.
        for result in (alike or [a for a in left if a not in saved and a.value not in read])[-1:]:
            if not any(a in saved or a.value in read for a in (result, carry) if a):
                left.remove(result)
                if carry is None or carry.last >= end:  # the first input outlives its iteration
                    tape.copy(result, start, end - 1)
        return [tape.copy(a, start, a.last, span.scope.repeat - 1) for a in left]

    def _backward(self, span: _RepeatedRegion, steps: list[int], extras: list[Allocation]) -> None:
        """Adjust lifetimes so that the backward pass shows the iteration that uses most memory."""
        # The result may be freed early, but those of the other iterations were saved as inputs.
        released = [extra for extra in extras if extra.last <= steps[-1]]
        growth = sum(a.bytes for a in span.gradients) - sum(a.bytes for a in released)
        turn = steps[0] if growth > 0 else steps[-1] + 1
        for extra in released:
            extra.last = turn - 1
        for gradient in span.gradients:
            gradient.first = min(gradient.first, turn)
        omitted = self._omit_first(span, steps)
        if growth >= (span.scope.repeat - 1) * sum(a.bytes for a in omitted):
            for allocation in omitted:
                allocation.bytes = 0

    def _omit_first(self, span: _RepeatedRegion, steps: list[int]) -> list[Allocation]:
        """Count one repeat fewer for the ops that only compute the first input's gradient."""
        omitted_gradients, needed = set(span.omitted_gradients), set[Value]()
        entries = span.scope.region().repeat // span.scope.repeat
        for step in reversed(steps) if omitted_gradients else ():
            op = self.tape.ops[step]
            if (
                op.outputs
                and omitted_gradients.issuperset(op.outputs)
                and needed.isdisjoint(op.outputs)
            ):
                omitted_gradients.update(op.inputs)
                op.region = op.region._replace(repeat=op.region.repeat - entries)
            else:
                needed.update(op.inputs)
        unused = omitted_gradients - needed
        return [a for a in self.tape.allocations if a.first >= steps[0] and a.value in unused]
