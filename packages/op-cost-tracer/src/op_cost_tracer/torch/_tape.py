"""The record of a traced call: its ops in order, their scopes, and the lifetime of each buffer."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from op_cost_tracer._graph.nodes import Op, RegionContext, Value
from op_cost_tracer._graph.op import TensorInfo
from op_cost_tracer._graph.program import Lifetime
from op_cost_tracer._graph.work import Kind, Work
from op_cost_tracer.torch import _compat
from op_cost_tracer.torch._compat import Wrapper, checkpoint_id, next_node, running_node

Axis = tuple[int, int]  # a group of ranks, by its size and the distance between neighbours
ALIVE = sys.maxsize
_GRAPH = "op_cost_graph"
_LIBRARIES = re.compile(
    r"[/\\](torch|einops|opt_einsum|jaxtyping|op_cost_tracer)[/\\](?!.*(test_|examples))|"
    r"[/\\](contextlib|functools|threading)\.py$|^<frozen"
)


@dataclass(slots=True, eq=False)
class Allocation(Lifetime):
    freed_in_backward: bool = False


class CallScope:
    """One call of a module, or one entry into a region."""

    def __init__(self, parent: CallScope | None, layer: str, module: str | None = None) -> None:
        self.parent, self.layer = parent, layer
        # The path of the innermost module around it.
        self.module: str | None = parent.module if module is None and parent else module
        self.first_node, self.checkpoint = next_node(), checkpoint_id()
        self.repeat, self.density, self.fused = 1, 1.0, False
        self._region: RegionContext | None = None

    def region(self) -> RegionContext:
        """The repeats and fusion around this scope. Call it after the trace: replay raises `repeat`."""
        if self._region is None:
            outer = self.parent.region() if self.parent else RegionContext()
            fused = outer.fused or (self if self.fused else None)
            repeat, density = outer.repeat * self.repeat, outer.density * self.density
            self._region = RegionContext(fused, repeat, density, launcher="eager")
        return self._region

    def within(self, other: CallScope) -> bool:
        scope: CallScope | None = self
        while scope is not None and scope is not other:
            scope = scope.parent
        return scope is other


@dataclass(eq=False)
class CompiledGraph:
    """Code that is compiled together, in its forward and its backward pass."""

    launcher: str = "compiled"


class Loop(NamedTuple):
    """An op as a loop that a compiler can fuse with others."""

    size: int  # the elements that it visits
    rows: int = 0  # how many results a reduction has
    inner: bool = False  # each result comes from a row in memory, which a kernel can use again


class Place(NamedTuple):
    """Where the running code is."""

    scope: CallScope
    phase: str
    line: str
    graph: CompiledGraph | None
    wrapper: Wrapper | None


@dataclass(slots=True, eq=False, kw_only=True)
class TracedOp(Op):
    scope: CallScope
    graph: CompiledGraph | None
    wrapper: Wrapper | None
    loop: Loop | None
    varies: frozenset[Axis] = frozenset()  # see _copies.py


class Tape:
    """The ops and allocations of one traced call, and the stack of scopes while it runs."""

    def __init__(self, *, compiled: bool = False) -> None:
        """With `compiled`, the whole call is taken to be under `torch.compile`."""
        self.ops: list[TracedOp] = []
        self.allocations: list[Allocation] = []
        self.assumptions: dict[str, None] = {}
        self.top = CallScope(None, "")
        self.owners: dict[int, str] = {}  # the module path of each parameter, by id
        self.optimizers: list[torch.optim.Optimizer] = []  # those whose step is running
        self.open = True
        self.silent = CallScope(None, "")  # for autograd nodes whose ops another scope counts
        self._stack: list[tuple[CallScope, int]] = [(self.top, -1)]  # scope, autograd node
        self._origins: dict[int, Place] = {}  # by autograd node
        self._whole_call: dict[str, Any] | None = {} if compiled else None
        self._differentiated = False
        self._libraries: dict[str, bool] = {}
        self._lines: dict[tuple[Any, int], str] = {}

    def assume(self, text: str) -> None:
        self.assumptions[text] = None

    def allocate(
        self, type: TensorInfo, size: int, producer: Op | None, name: str = ""
    ) -> Allocation:
        """A buffer of `size` bytes, from the next op on. One with no producer was always there."""
        first = len(self.ops) if producer else 0
        allocation = Allocation(Value(type, type.size, size, name), producer, first, ALIVE, size)
        self.allocations.append(allocation)
        return allocation

    def copy(self, original: Allocation, first: int, last: int, times: int = 1) -> Allocation:
        """Add a copy of a buffer, to stand for it in `times` repeats that did not run."""
        size = times * original.bytes
        value = Value(original.value.type, times * original.value.size, size)
        allocation = Allocation(value, original.producer, first, last, size)
        self.allocations.append(allocation)
        return allocation

    def free(self, allocation: Allocation) -> None:
        if self.open and allocation.last == ALIVE:
            allocation.last = len(self.ops) - 1
            allocation.freed_in_backward = _compat.in_backward()

    def restart(self, name: str) -> None:
        """Forget the ops so far. What they left in memory counts as an argument of this name."""
        self.ops.clear()
        self.allocations[:] = [a for a in self.allocations if a.last == ALIVE]
        for allocation in self.allocations:
            if allocation.producer is not None:
                allocation.value.name = name
            allocation.producer, allocation.first = None, 0

    def rehearse(self, fn: Callable[[], Any]) -> int:
        """Return the FLOPs of a function, and leave none of its ops on the tape."""
        ops, allocations = len(self.ops), len(self.allocations)
        with torch.no_grad():
            fn()
        flops = sum(op.work.matmul_flops + op.work.other_flops for op in self.ops[ops:])
        del self.ops[ops:]
        self.allocations[allocations:] = [
            a for a in self.allocations[allocations:] if not a.producer
        ]
        return flops

    def label(self, name: str) -> Op:
        """The producer of a buffer that no kernel writes."""
        return Op(name, Work(Kind.VIEW, ""), [], [], self.here().scope.layer)

    def push(self, scope: CallScope) -> None:
        node = running_node()
        self._stack.append((scope, -1 if node is None else _compat.node_number(node)))

    def pop(self) -> None:
        self._stack.pop()

    def silence(self, node: int) -> None:
        self._origins[node] = Place(self.silent, "forward", "", None, None)

    def here(self) -> Place:
        scope, entered_by = self._stack[-1]
        line, recomputing = self._read_stack()
        node = running_node()
        graph, wrapper = self._compiled_graph()
        phase = "forward"
        if node is not None:
            self._differentiated = True
            phase = "recompute" if recomputing else "backward"
            number = _compat.node_number(node)
            origin = self._origin(node, number)
            if entered_by != number:
                scope, checkpoint = origin.scope, origin.scope.checkpoint
                # A recomputation starts again from where the checkpoint was called.
                while recomputing and checkpoint and scope.checkpoint == checkpoint:
                    scope = scope.parent or self.top
            line = line if recomputing and line else origin.line or line
            graph = None if wrapper else origin.graph or graph
        elif _compat.in_backward():  # a callback at its end
            phase = "backward"
        elif not torch.is_grad_enabled():
            after_backward = self._differentiated and scope.module is None
            phase = "other" if after_backward or self.optimizers else phase
        place = Place(scope, phase, line or "(unknown)", graph, wrapper)
        self._origins.setdefault(next_node() - 1, place)
        return place

    def _compiled_graph(self) -> tuple[CompiledGraph | None, Wrapper | None]:
        """A call of compiled code keeps its graph among its variables, until eager code breaks it."""
        wrapper, disabled, call = _compat.read_callers()
        options = _compat.inductor_options(call) if call is not None else None
        if self._whole_call is not None and _compat.in_backward():
            self._whole_call[_GRAPH] = None
        elif call is None:
            call = self._whole_call
        if call is None:
            return None, wrapper
        if wrapper or disabled:
            call[_GRAPH] = None
        elif call.get(_GRAPH) is None:
            replays = options and options.get("triton.cudagraphs")
            call[_GRAPH] = CompiledGraph("graph" if replays else "compiled")
        return call[_GRAPH], wrapper

    def _origin(self, node: Any, number: int) -> Place:
        scope = self.top
        if type(node).__name__ == "AccumulateGrad":
            scope = CallScope(self.top, self.owners.get(id(node.variable), ""))
            return Place(scope, "forward", "", None, None)
        # A few nodes, such as those of a view that was changed in place, have no op of their own.
        for near in (number, number - 1, number + 1, number - 2, number + 2):
            if (place := self._origins.get(near)) is not None:
                # The node of a custom function is older than the modules that it calls.
                scope = place.scope
                while scope.parent and scope.first_node > near:
                    scope = scope.parent
                return Place(scope, *place[1:])
        return Place(scope, "forward", "", None, None)

    def _read_stack(self) -> tuple[str, bool]:
        """The user's innermost line, and whether a checkpoint is running its function again."""
        line, backward = "", running_node() is not None
        frame: Any = sys._getframe(2)
        while frame is not None:
            code = frame.f_code
            path = code.co_filename
            library = self._libraries.get(path)
            if library is None:
                library = self._libraries[path] = bool(_LIBRARIES.search(path))
            if not library:
                if not line:
                    key = code, frame.f_lasti
                    line = self._lines.get(key) or self._lines.setdefault(
                        key, f"{os.path.basename(path)}:{frame.f_lineno}"
                    )
                if not backward:
                    break
            elif backward:
                if _compat.starts_backward(code):
                    break
                if _compat.starts_recomputation(code):
                    return line, True
            frame = frame.f_back
        return line, False
