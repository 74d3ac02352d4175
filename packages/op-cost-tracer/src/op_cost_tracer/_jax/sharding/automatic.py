"""Automatic meshes: ask XLA's partitioner how it splits each array and what it sends.

Each equation gets a numbered scope, which XLA keeps on the instructions that it makes from it. The
jaxpr stays the source of FLOPs, layers and loop counts.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

from op_cost_tracer._graph.nodes import Graph, Value
from op_cost_tracer._graph.op import TensorInfo
from op_cost_tracer._graph.work import Transfer
from op_cost_tracer._jax import _compat
from op_cost_tracer._jax._compat import Atom, Aval
from op_cost_tracer._jax.builder import GraphBuilder
from op_cost_tracer._jax.control_flow import HANDLERS
from op_cost_tracer._jax.rules.collectives import COLLECTIVES, transfer
from op_cost_tracer._jax.rules.primitives import IDENTITIES
from op_cost_tracer._jax.scopes import TAG
from op_cost_tracer._jax.sharding import hlo
from op_cost_tracer._jax.sharding.placement import PRODUCTS, Placement, Spec, resize
from op_cost_tracer._jax.sharding.stand_ins import holds_opaque_call, with_stand_in
from op_cost_tracer._util.dtypes import dtype_bits

_OPCODES = {
    "all-reduce": "all_reduce",
    "all-gather": "all_gather",
    "reduce-scatter": "reduce_scatter",
    "all-to-all": "all_to_all",
    "collective-permute": "permute",
    "collective-broadcast": "broadcast",
}
_RELABELS = ("copy", "reshape", "bitcast")


class _InsertedCollective(NamedTuple):
    transfer: Transfer
    operand: TensorInfo
    result: TensorInfo


class AutomaticPlacement(Placement):
    """Takes shard shapes and collectives from the HLO just before and after partitioning."""

    follows_types = False

    def __init__(
        self,
        builder: GraphBuilder,
        mesh: dict[Any, int],
        closed: ClosedJaxpr,
        specs: Sequence[Any],
        asked: Sequence[Any],
    ):
        super().__init__(builder, mesh)
        self._eqns: list[Any] = []
        self._partitions_a_kernel = False
        self.closed = map_equations(closed, self._tag)
        self._tags = {id(eqn): tag for tag, eqn in enumerate(self._eqns)}
        self._tiles: dict[tuple[int | None, tuple[int, ...]], tuple[int, ...]] = {}
        self._sent: dict[tuple[Graph, int], Value] = {}
        self._arguments: dict[int, TensorInfo] = {}
        self._before: dict[int, list[_InsertedCollective]] = defaultdict(list)
        self._after: dict[int, list[_InsertedCollective]] = defaultdict(list)

        def partition(*, unknown_too: bool) -> tuple[str, str]:
            change = functools.partial(with_stand_in, unknown_too=unknown_too)
            function = jaxpr_as_fun(map_equations(self.closed, change))
            program = jax.jit(function, in_shardings=tuple(asked), keep_unused=True)
            lowered = program.trace(*specs).lower(lowering_platforms=("cpu",))
            return _compat.partition(lowered, math.prod(mesh.values()))

        try:
            whole, split = partition(unknown_too=False)
        except (ValueError, NotImplementedError, RuntimeError):
            # Some primitive needs real devices, or has no lowering for the CPU.
            whole, split = partition(unknown_too=True)
            if self._partitions_a_kernel:
                builder.rules.doubt(
                    "The rule of a kernel under custom_partitioning could not be run, so each "
                    "device is charged with the whole kernel. Call it under shard_map instead."
                )
        for _, instructions in hlo.computations(whole):
            for instruction in instructions:
                if instruction.types:
                    key = instruction.tag, instruction.types[0].shape
                    self._tiles[key] = hlo.tiles(instruction)
        for entry, instructions in hlo.computations(split):
            self._read_collectives(instructions)
            if entry:
                self._arguments = {
                    int(instruction.text.partition(")")[0]): instruction.types[0]
                    for instruction in instructions
                    if instruction.opcode == "parameter" and instruction.types
                }

    def _tag(self, eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.name == "custom_partitioning" and holds_opaque_call(eqn):
            self._partitions_a_kernel = True
        if eqn.primitive.name in HANDLERS:
            return eqn
        source = eqn.source_info
        stack = source.name_stack.extend(f"{TAG}{len(self._eqns)}")
        self._eqns.append(eqn.replace(source_info=source.replace(name_stack=stack)))
        return self._eqns[-1]

    def _read_collectives(self, instructions: list[hlo.Instruction]) -> None:
        """Attach each collective that XLA inserted to the equation that it precedes or follows."""
        by_name = {instruction.name: instruction for instruction in instructions}
        users = defaultdict(list)
        for instruction in instructions:
            for operand in instruction.operands:
                users[operand].append(instruction)
        tags = [instruction.tag for instruction in instructions if instruction.tag is not None]

        def readers_of(instruction: hlo.Instruction, own: int | None) -> list[int]:
            pending, found = list(users[instruction.name]), []
            for user in pending:  # a breadth-first search: the list grows during the loop
                if user.tag not in (None, own) or user.opcode in ("dot", "convolution", "gather"):
                    found += [] if user.tag is None else [user.tag]
                else:
                    pending += [more for more in users[user.name] if more not in pending]
            return sorted(set(found))

        for instruction in instructions:
            op, tag = _OPCODES.get(instruction.opcode), instruction.tag
            written = tag is not None and COLLECTIVES.get(self._eqns[tag].primitive.name)
            if op is None or op == written:
                continue
            readers = {user.opcode for user in users[instruction.name]}
            sliced = op == "all_reduce" and readers == {"dynamic-slice"}
            operands = [by_name[name].types[0] for name in instruction.operands]
            sent = self._transfer(op, instruction, operands, sliced)
            if op not in ("all_reduce", "reduce_scatter"):
                sent = _in_narrowest_dtype(sent, instruction, by_name, users)
            move = _InsertedCollective(sent, operands[0], instruction.types[0])
            later = readers_of(instruction, tag)
            if tag is not None and (op in ("all_reduce", "reduce_scatter") or not later):
                self._after[tag].append(move)
            elif later:
                for reader in later:
                    self._before[reader].append(move)
            elif tags:
                self._after[max(tags)].append(move)
            else:
                self._before[-1].append(move)

    def _transfer(
        self, op: str, instruction: hlo.Instruction, operands: list[TensorInfo], sliced: bool
    ) -> Transfer:
        group = hlo.first_group(instruction, math.prod(self.mesh.values()))
        places = np.unravel_index(group, tuple(self.mesh.values()))
        axes = [axis for axis, at in zip(self.mesh, places, strict=True) if len(set(at)) > 1]
        payload = sum(
            type.bytes for type in (instruction.types if op == "all_gather" else operands)
        )
        return transfer(op, axes, self.mesh, payload, group=len(group), sliced=sliced)

    def start(
        self, variables: Sequence[Any], inputs: Sequence[Value], specs: Sequence[Any]
    ) -> None:
        first = len(self._arguments) - len(inputs)  # constants and tokens come before
        for index, value in enumerate(inputs, start=first):
            shape = self._arguments[index].shape[: len(value.type.shape)]
            resize(value, TensorInfo(shape, value.type.dtype))
        for move in self._before.pop(-1, []):
            self._move_one(move, list(inputs))

    def place(self, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
        tag = self._tags.get(id(eqn), -1)
        inputs = inputs.copy()
        for move in self._before.get(tag, ()):
            self._move_one(move, inputs)
        outputs = list(super().place(eqn, inputs))
        for move in self._after.get(tag, ()):
            self._move_one(move, outputs or inputs)
        if eqn.primitive.name in PRODUCTS:
            outputs = [self.reshape(outputs[0], self._result(eqn, eqn.outvars[0], inputs))]
        return outputs

    def _move_one(self, move: _InsertedCollective, values: list[Value]) -> None:
        """Send the one of `values` that is most like the collective's operand."""
        if not values:
            values = [Value(move.operand, move.operand.size, 0)]
        index = min(range(len(values)), key=lambda i: abs(values[i].size - move.operand.size))
        old = values[index]
        same = old.size == move.operand.size and len(old.type.shape) == len(move.result.shape)
        type = TensorInfo(move.result.shape, old.type.dtype) if same else old.type
        # XLA sends an array once, however many ops read it.
        key = self.builder.graph, id(move)
        if key not in self._sent:
            self._sent[key] = self.send(move.transfer, old, type)
        values[index] = self._sent[key]

    def compute(self, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
        types = [self._result(eqn, var, inputs) for var in eqn.outvars]
        if eqn.primitive.name in IDENTITIES:
            inputs = self.builder.op(eqn, inputs, [])
            return [self.reshape(value, type) for value, type in zip(inputs, types, strict=False)]
        shards = 1
        for move in self._after.get(self._tags.get(id(eqn), -1), ()):
            partial = move.transfer.op in ("all_reduce", "reduce_scatter")
            if partial and eqn.primitive.name in PRODUCTS:
                shards *= move.transfer.group
                if len(move.operand.shape) == len(types[0].shape):
                    types = [TensorInfo(move.operand.shape, types[0].dtype)]
            elif not partial and types and move.result.shape == types[0].shape:
                types = [TensorInfo(move.operand.shape, types[0].dtype), *types[1:]]
        if types and types[0].size:
            shards *= max(1, self.builder.type_of(eqn.outvars[0].aval).size // types[0].size)
        return self.run(eqn, inputs, types, min(shards, math.prod(self.mesh.values())))

    def _result(self, eqn: JaxprEqn, var: Atom, inputs: list[Value]) -> TensorInfo:
        shape, dtype = self.builder.type_of(var.aval)
        tag = self._tags.get(id(eqn), -1)
        # XLA stores a PRNG key as two words, which adds an axis.
        tiles = self._tiles.get((tag, shape), self._tiles.get((tag, (*shape, 2))))
        if tiles is not None:
            cuts = (*tiles, *[1] * len(shape))
            return TensorInfo(
                tuple(-(-n // cut) for n, cut in zip(shape, cuts, strict=False)), dtype
            )
        # XLA has no instruction of its own for this op, so it is sharded like its operand.
        pairs = zip(eqn.invars, inputs, strict=True)
        alike = [v.type.shape for var, v in pairs if self.builder.type_of(var.aval).shape == shape]
        return TensorInfo(min(alike, key=math.prod, default=shape), dtype)

    def move_to(self, value: Value, aval: Aval, spec: Spec) -> Value:
        return self.reshape(value, self.local(aval, spec))  # any collective was read from the HLO


def _in_narrowest_dtype(
    sent: Transfer,
    collective: hlo.Instruction,
    by_name: Mapping[str, hlo.Instruction],
    users: Mapping[str, list[hlo.Instruction]],
) -> Transfer:
    """A later pass of XLA moves a cast to the side of a collective on which it sends less."""
    own = dtype_bits(collective.types[0].dtype)
    readers, source = users[collective.name], by_name[collective.operands[0]]
    while len(readers) == 1 and readers[0].opcode in _RELABELS:
        readers = users[readers[0].name]
    while source.opcode in _RELABELS:
        source = by_name[source.operands[0]]
    bits = own
    if readers and all(reader.opcode == "convert" for reader in readers):
        bits = max(dtype_bits(reader.types[0].dtype) for reader in readers)
    if source.opcode == "convert":
        bits = min(bits, dtype_bits(by_name[source.operands[0]].types[0].dtype))
    return dataclasses.replace(sent, payload=sent.payload * min(bits, own) // own)


def map_equations(item: Any, change: Callable[[JaxprEqn], JaxprEqn]) -> Any:
    """A copy of a jaxpr, or of a parameter that holds some, with `change` applied throughout.

    No jaxpr is shared between calls in the copy, as each call may be split in its own way.
    """
    if isinstance(item, tuple) and any(isinstance(x, Jaxpr | ClosedJaxpr) for x in item):
        copies = [map_equations(x, change) for x in item]
        return type(item)(*copies) if hasattr(item, "_fields") else tuple(copies)
    if not isinstance(item, Jaxpr | ClosedJaxpr):
        return item
    eqns = [
        change(eqn.replace(params={k: map_equations(v, change) for k, v in eqn.params.items()}))
        if eqn.primitive.name in HANDLERS
        else change(eqn)
        for eqn in item.eqns
    ]
    return _compat.with_eqns(item, eqns)
