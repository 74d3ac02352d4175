"""Replay the repeated blocks of a model, with no change to its code.

Of blocks that are alike, the first two and the last two run. The ends may differ from the rest,
and since memory changes by the same amount with each block between, the peak is in one of the
four. The second is the template: its ops count once more for each block that is left out. In
place of such a block, one autograd node makes its results and its gradients, so that all the rest
of the step, the optimiser too, runs as it would.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module, ModuleDict, ModuleList, Sequential

from op_cost_tracer.torch import _compat
from op_cost_tracer.torch._abstract import Geometry, map_tensors, tensors_in
from op_cost_tracer.torch._compat import checkpoint_id, next_node, running_node
from op_cost_tracer.torch._dispatch_mode import Recorder
from op_cost_tracer.torch._state import ReachableObjects
from op_cost_tracer.torch._tape import Allocation, CallScope

_LISTS = (ModuleList, Sequential, ModuleDict)
_NUMBERING = re.compile(r"(^|_)(idx|index|id|i|number|num|depth)$")
_SIMPLE = (bool, int, str, type(None))


class UnlikeBlocks(ValueError):
    """A replay would give a wrong answer."""


def check_repeat(repeat: Any) -> tuple[Any, ...]:
    items = tuple(repeat) if type(repeat) in (tuple, list) else (repeat,)
    if repeat is None or isinstance(repeat, bool):
        return items if repeat else ()
    for item in items:
        if not (isinstance(item, _LISTS) or (isinstance(item, type) and issubclass(item, Module))):
            raise TypeError(
                f"trace: repeat must be True, a module class, a ModuleList, a Sequential or a "
                f"list of these, got {item!r:.60}. For a count, use region(name, repeat=count)."
            )
    return items


def structure(block: Module) -> tuple[Any, ...]:
    """A key that is equal for blocks that will do the same work."""
    parts: list[Any] = []
    for module in block.modules():
        parts.append(type(module))
        for name, value in vars(module).items():
            kind = type(value)
            if kind is float:
                parts.append(bool(value))  # such as a dropout rate: only zero changes the work
            elif kind in _SIMPLE:
                if name[0] != "_" and not (kind is int and _NUMBERING.search(name)):
                    parts.append(value)
            elif kind is tuple and all(type(item) in _SIMPLE for item in value):
                parts.append(value)
        for _, tensor in _compat.own_tensors(module):
            if tensor is not None:
                parts.append((tensor.shape, tensor.dtype, tensor.requires_grad))
    return tuple(parts)


@dataclass(slots=True)
class _Skipped:
    operands: list[Allocation]
    results: list[Allocation]
    forward: int  # when it would have run
    backward: int | None = None


@dataclass(slots=True)
class _Template:
    signature: Any
    products: int  # its matmul FLOPs
    scope: CallScope
    operands: list[Allocation]
    needed: list[bool]  # for each operand, then each parameter: whether it gets a gradient
    results: Any  # what the block returned, with a `_BlockResult` for each tensor
    made: list[Allocation]  # the results
    others: list[Allocation]  # all else that the call made
    skipped: list[_Skipped] = field(default_factory=list)


@dataclass(slots=True, frozen=True)
class _BlockResult:
    geometry: Geometry
    requires_grad: bool
    operand: int | None  # if the block returns one of its operands, its position


class _Skip(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorder: Recorder, results: Any, record: Any, *tensors: Any) -> Any:
        ctx.recorder, ctx.record = recorder, record
        ctx.geometries = [recorder.user_tensors.gradient_geometry(tensor) for tensor in tensors]
        ctx.set_materialize_grads(False)
        made = recorder.blanks([result.geometry for result in results], "replayed")
        pairs = zip(made, results, strict=True)
        ctx.mark_non_differentiable(*[new for new, result in pairs if not result.requires_grad])
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        ctx.record.backward = len(ctx.recorder.tape.ops)
        with _compat.no_function_mode():
            return None, None, None, *ctx.recorder.blanks(ctx.geometries, "gradient")


class _Stack:
    """Blocks that are alike, in the order in which they run."""

    def __init__(self, replay: Replay, blocks: list[Module]) -> None:
        self.replay, self.blocks = replay, blocks
        self.recorder, self.tape = replay.recorder, replay.recorder.tape
        self.template: _Template | None = None
        self.left_out: set[int] = set()
        self.checkpoint = 0
        for index, block in enumerate(blocks):
            vars(block)["forward"] = functools.partial(self._call, index, block.forward)

    def _call(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        template, recomputing = self.template, running_node() is not None
        if recomputing:
            if index == 1 and template:
                self.tape.here().scope.repeat = template.scope.repeat
            skips = index in self.left_out
        else:
            # One checkpoint around several blocks recomputes them together, so they must all run.
            previous, self.checkpoint = self.checkpoint, checkpoint_id()
            self.left_out.discard(index)
            if index < 2:
                self.template = None
            skips = bool(self.checkpoint != previous or not previous)
            if index == 1 and skips:
                return self._record(forward, args, kwargs)
            skips = skips and bool(template and template.signature == self._signature(args, kwargs))
        if not skips or index < 2 or template is None:
            return forward(*args, **kwargs)
        if index >= len(self.blocks) - 2:
            return self._compare(template, forward, args, kwargs)
        with _compat.no_function_mode():
            return self._skip(index, template, tensors_in((args, kwargs)), recomputing)

    def _products(self, first_op: int) -> int:
        return sum(op.work.matmul_flops for op in self.tape.ops[first_op:])

    def _compare(self, template: _Template, forward: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """The last blocks show whether one's place in the list changes what it does."""
        first_op = len(self.tape.ops)
        output = forward(*args, **kwargs)
        if template.skipped and self._products(first_op) != template.products:
            raise UnlikeBlocks(
                f"trace: {template.scope.layer} and {self.tape.here().scope.layer} are built alike "
                "but do different work, so one cannot stand for the other. Leave repeat out."
            )
        return output

    def _signature(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with _compat.no_function_mode():
            tensors = [(t.shape, t.dtype, t.requires_grad) for t in tensors_in((args, kwargs))]
        flags = [x for x in (*args, *kwargs.values()) if type(x) in _SIMPLE and type(x) is not int]
        return tensors, flags, torch.is_grad_enabled()

    def _record(
        self, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        tape, user_tensors = self.tape, self.recorder.user_tensors
        signature = self._signature(args, kwargs)
        first_op, first, first_node = len(tape.ops), len(tape.allocations), next_node()
        output = forward(*args, **kwargs)
        with _compat.no_function_mode():
            operands, results = tensors_in((args, kwargs)), tensors_in(output)
            tensors = [*operands, *self.blocks[1].parameters()]
            if not _is_plain(output) or any(hasattr(t, "__tensor_flatten__") for t in tensors):
                return output
            born = [a for a in tape.allocations[first:] if a.producer]
            places = {id(tensor): index for index, tensor in enumerate(operands)}
            made = [
                user_tensors.abstract(t).buffer.allocation for t in results if id(t) not in places
            ]
            touched = {value for op in tape.ops[first_op:] for value in op.outputs}
            given = [user_tensors.abstract(tensor).buffer.allocation for tensor in tensors]
            if len({*made} & {*born}) < len(made) or any(a.value in touched for a in given):
                return output  # it works in place, or returns a view of something else
            edges = _edges(results, first_node)
            needed = [t.requires_grad and (t.grad_fn or id(t)) in edges for t in tensors]
            described = map_tensors(
                lambda t: _BlockResult(
                    user_tensors.abstract(t).geometry, t.requires_grad, places.get(id(t))
                ),
                output,
            )
        others = [allocation for allocation in born if allocation not in made]
        scope, given = tape.here().scope, given[: len(operands)]
        self.template = _Template(
            signature, self._products(first_op), scope, given, needed, described, made, others
        )
        self.replay.templates.append(self.template)
        return output

    def _skip(self, index: int, template: _Template, operands: list[Any], again: bool) -> Any:
        tape, user_tensors = self.tape, self.recorder.user_tensors
        tensors = [*operands, *self.blocks[index].parameters()]
        homes = [user_tensors.abstract(tensor).buffer.allocation for tensor in operands]
        record = _Skipped(homes, [], len(tape.ops))
        wanted = [tensor for tensor, need in zip(tensors, template.needed, strict=True) if need]
        if again and not any(template.needed):  # a reentrant checkpoint ran it with no gradients
            wanted = [tensor for tensor in tensors if tensor.requires_grad]
        results: list[_BlockResult] = []
        _fill(template.results, results.append)
        new = [result for result in results if result.operand is None]
        if again:
            new = [_BlockResult(r.geometry, r.geometry.dtype.is_floating_point, None) for r in new]
        node = next_node()
        made = _Skip.apply(self.recorder, new, record, *wanted)
        # Autograd sums gradients as this node returns them. The template's sums count for those.
        tape.silence(node)
        if not again:
            record.results = [abstract.buffer.allocation for abstract in made]
            template.skipped.append(record)
            template.scope.repeat += 1
            self.left_out.add(index)
        supply = iter(made)
        return _fill(
            template.results, lambda r: next(supply) if r.operand is None else operands[r.operand]
        )


class Replay:
    def __init__(
        self, recorder: Recorder, state: ReachableObjects, repeat: tuple[Any, ...]
    ) -> None:
        self.recorder, self.state, self.repeat = recorder, state, repeat
        self.templates: list[_Template] = []
        self._matched: set[int] = set()
        self._taken: set[int] = set()

    def attach(self, roots: Iterable[Module]) -> None:
        """Put a `forward` on each block, which restoring the module takes off again."""
        for root in roots if self.repeat else ():
            for parent in root.modules():
                if id(parent) not in self._taken:
                    self._attach(parent)

    def _attach(self, parent: Module) -> None:
        groups = defaultdict(list)
        children = _compat.children(parent)
        for child in children:
            for position, item in enumerate(self.repeat):
                listed = item is parent or (item is True and isinstance(parent, _LISTS))
                if child is not None and (listed or type(child) is item):
                    self._matched.add(position)
                    if len(children) > 4 and children.count(child) == 1:
                        groups[structure(child)].append(child)
                    break
        for blocks in groups.values():
            own = [id(parameter) for block in blocks for parameter in block.parameters()]
            # FSDP's hooks would run even for a block that does not, with no work to hide behind.
            sharded = any(map(_compat.fsdp_groups, blocks[0].modules()))
            if len(blocks) > 4 and own and len(own) == len(set(own)) and not sharded:
                self._taken.update(id(module) for block in blocks for module in block.modules())
                _Stack(self, blocks)

    def finish(self) -> dict[str, str]:
        """Give the blocks left out the memory of their template. Returns new names for layers."""
        for position, item in enumerate(self.repeat):
            if item is not True and position not in self._matched:
                name = item.__name__ if isinstance(item, type) else f"this {type(item).__name__}"
                raise ValueError(
                    f"trace: repeat names {name}, but the traced modules do not hold it. Name the "
                    "class of the repeated block or the list of them, or pass repeat=True."
                )
        tape, names = self.recorder.tape, {}
        for template in self.templates:
            for skipped in template.skipped:
                for original in template.others:
                    if (last := _mirrored(original, skipped)) >= skipped.forward:
                        tape.copy(original, skipped.forward, last)
            # A block's operands and results are real, but it does not hold on to them.
            ends = [
                (mine, _mirrored(original, skipped))
                for skipped in template.skipped
                for original, mine in zip(
                    template.operands + template.made,
                    skipped.operands + skipped.results,
                    strict=True,
                )
            ]
            for mine, last in ends:
                mine.last = max(mine.last, last)
            if template.skipped:
                layer, count = template.scope.layer, template.scope.repeat
                names[layer] = f"{layer} ×{count}"
        return names


def _mirrored(original: Allocation, skipped: _Skipped) -> int:
    """When a skipped block would free the buffer that corresponds to the template's `original`."""
    if original.freed_in_backward and skipped.backward is not None:
        return skipped.backward - 1
    return original.last


def _edges(results: list[Any], first_node: int) -> set[Any]:
    """The older nodes, and the ids of the leaves, that the gradients of a call flow into."""
    seen: set[Any] = set()
    leaves = set()
    pending = [
        t.grad_fn for t in results if t.grad_fn and _compat.node_number(t.grad_fn) >= first_node
    ]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            leaves.add(id(node.variable))
        elif _compat.node_number(node) >= first_node:
            pending += [following for following, _ in node.next_functions]
    return seen | leaves


def _is_plain(output: Any) -> bool:
    if type(output) in (tuple, list, dict):
        return all(map(_is_plain, output.values() if type(output) is dict else output))
    return output is None or isinstance(output, torch.Tensor)


def _fill(tree: Any, fn: Callable[[_BlockResult], Any]) -> Any:
    if type(tree) is dict:
        return {key: _fill(item, fn) for key, item in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)([_fill(item, fn) for item in tree])
    return tree and fn(tree)
