"""The part of a sharded program that falls to one device: what all kinds of mesh have in common.

`Placement` itself handles `shard_map` and the collectives written in it. Its subclasses add the
collectives that explicit shardings imply, and those that XLA's partitioner inserts.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, cast

import jax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from op_cost_tracer._graph.formulas import collective
from op_cost_tracer._graph.nodes import Graph, Op, Value
from op_cost_tracer._graph.op import TensorInfo
from op_cost_tracer._graph.tables import Table
from op_cost_tracer._graph.work import Kind, Transfer, Work
from op_cost_tracer._jax._compat import Atom, Aval
from op_cost_tracer._jax.builder import GraphBuilder, name_of
from op_cost_tracer._jax.rules.collectives import COLLECTIVES, axes_of, transfer
from op_cost_tracer._jax.static_values import join_axis, split_axis

Spec = tuple[tuple[Any, ...], ...]  # the mesh axes that split each dimension
PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")


class Placement:
    """Emits each equation with the shapes that one device sees."""

    follows_types = True  # whether shardings come from types, rather than from XLA

    def __init__(self, builder: GraphBuilder, mesh: dict[Any, int]) -> None:
        self.builder = builder
        self.mesh = mesh
        self._sizes = dict(mesh)  # and the axes of any other mesh met on the way
        self._specs: dict[Value, Spec | None] = {}  # None: the first use decides the sharding
        self._moved: dict[tuple[Graph, Value, Spec], Value] = {}

    # Shapes

    def spec(
        self, partition: PartitionSpec, rank: int, only: Collection[Any] | None = None
    ) -> Spec:
        """A `PartitionSpec` as a `Spec`, without axes of size 1 or axes that are not in `only`."""
        entries = [*getattr(partition, "partitions", partition), *[None] * rank][:rank]
        groups = [entry if isinstance(entry, tuple) else (entry,) for entry in entries]
        return tuple(
            tuple(a for a in group if self._sizes.get(a, 1) > 1 and (only is None or a in only))
            for group in groups
        )

    def ways(self, axes: Iterable[Any]) -> int:
        """The number of devices along these mesh axes."""
        return math.prod(self._sizes[axis] for axis in set(axes))

    def local(self, aval: Aval, spec: Spec) -> TensorInfo:
        """The type of one device's shard."""
        shape, dtype = self.builder.type_of(aval)
        pairs = zip(shape, spec, strict=True)
        return TensorInfo(tuple(-(-size // self.ways(axes)) for size, axes in pairs), dtype)

    def spec_of(self, aval: Aval) -> Spec:
        """What an array's type says of its sharding, which is nothing on an automatic mesh."""
        rank = len(self.builder.type_of(aval).shape)
        sharding = getattr(getattr(aval, "inner_aval", aval), "sharding", None)
        return self.spec(sharding.spec if sharding is not None else PartitionSpec(), rank)

    def start(
        self, variables: Sequence[Any], inputs: Sequence[Value], specs: Sequence[Any]
    ) -> None:
        """Shrink the program's arguments to their shards."""
        for var, value, struct in zip(variables, inputs, specs, strict=True):
            sharding = getattr(struct, "sharding", None)
            self._specs[value] = None
            if isinstance(sharding, jax.NamedSharding):
                self._assign_spec(value, var.aval, self.spec(sharding.spec, len(value.type.shape)))

    def _assign_spec(self, value: Value, aval: Aval, spec: Spec) -> None:
        self._specs[value] = spec
        resize(value, self.local(aval, spec))

    # Equations

    def place(self, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
        """Emit one device's part of an equation, with any collectives that it needs."""
        if name_of(eqn) in COLLECTIVES and name_of(eqn) not in self.builder.rules.user_rules:
            return self._manual_collective(eqn, inputs)
        return self.compute(eqn, inputs)

    def compute(self, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
        return self.run(eqn, inputs, [self.builder.type_of(var.aval) for var in eqn.outvars], 1)

    def run(
        self, eqn: JaxprEqn, inputs: list[Value], types: list[TensorInfo], shards: int
    ) -> list[Value]:
        """Emit an equation whose work is split `shards` ways, beyond any manual axes."""
        builder = self.builder
        before = len(builder.graph.nodes)
        if eqn.primitive.name in PRODUCTS and shards > 1:
            work = self._local_product(eqn, inputs, types[0], shards)
            outputs = builder.emit(name_of(eqn), work, inputs, types)
        else:
            outputs = builder.op(eqn, inputs, types)
        if len(builder.graph.nodes) > before:
            own = axes_of(eqn.params) if eqn.primitive.name == "axis_index" else ()
            self.note(inputs, outputs, shards, own)
        return outputs

    def note(
        self, inputs: list[Value], outputs: list[Value], shards: int = 1, own: Iterable[Any] = ()
    ) -> None:
        """Record how many devices do different work in the op just emitted."""
        varies = self.builder.varying_axes(inputs).union(own)
        self.builder.varies.update(dict.fromkeys(outputs, varies))
        op = self.builder.graph.nodes[-1]
        assert isinstance(op, Op)
        op.shards = shards * self.ways(varies)

    def _local_product(
        self, eqn: JaxprEqn, inputs: list[Value], result: TensorInfo, shards: int
    ) -> Work:
        whole = [
            tuple(self.builder.type_of(v.aval) for v in vs) for vs in (eqn.invars, eqn.outvars)
        ]
        work = self.builder.work(eqn, inputs, *whole)
        flops, dims = work.matmul_flops // shards, work.dims
        if eqn.primitive.name == "dot_general" and result.size:
            (summed, _), (batch, _) = eqn.params["dimension_numbers"]
            split = len(whole[0][0].shape) - len(summed)
            m, n = math.prod(result.shape[len(batch) : split]), math.prod(result.shape[split:])
            dims = m, n, max(1, flops // (2 * result.size))
        method = work.method and work.method._replace(elements=work.method.elements // shards)
        return dataclasses.replace(work, matmul_flops=flops, dims=dims, method=method, reads=None)

    def _manual_collective(self, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
        builder, op = self.builder, COLLECTIVES[eqn.primitive.name]
        types = [self.local(var.aval, self.spec_of(var.aval)) for var in eqn.outvars]
        axes = [axis for axis in axes_of(eqn.params) if axis in self._sizes]
        groups = eqn.params.get("axis_index_groups")
        if self.ways(axes) == 1:  # a sum over an axis of the array, or over one device
            same = types[0].size == inputs[0].size and len(types) == 1
            flops = 0 if same else inputs[0].size
            work = Work(Kind.VIEW if same else Kind.REDUCE, types[0].dtype, other_flops=flops)
        else:
            moved = types if op == "all_gather" else [value.type for value in inputs]
            payload = sum(type.bytes for type in moved[: max(len(types), 1)])
            if eqn.primitive.name == "ragged_all_to_all":  # it sends no padding
                rows = math.prod(moved[0].shape[:-1])
                sent = min(builder.padding.filled(rows), math.prod(types[0].shape[:-1]))
                payload = payload * sent // max(rows, 1)
            group = len(groups[0]) if groups else None
            mesh = self.mesh if set(axes) <= set(self.mesh) else self._sizes
            work = collective(transfer(op, axes, mesh, payload, group=group), moved[0].dtype)
        outputs = builder.emit(eqn.primitive.name, work, inputs, types)
        agree = op in ("all_reduce", "all_gather", "broadcast") and not groups
        varies = builder.varying_axes(inputs)
        varies = varies - set(axes) if agree else varies | set(axes)
        builder.varies.update(dict.fromkeys(outputs, varies))
        return outputs

    def send(self, move: Transfer, value: Value, result: TensorInfo) -> Value:
        """Emit a collective that the program does not write out."""
        outputs = self.builder.emit(move.op, collective(move, result.dtype), [value], [result])
        self.note([value], outputs)
        return outputs[0]

    def reshape(self, value: Value, type: TensorInfo) -> Value:
        """View another shard of the same array, which takes no communication."""
        if value.type == type or not (value.bytes or value.on_host):
            return value
        kind = Kind.SLICE if type.size <= value.size else Kind.CHEAP
        outputs = self.builder.emit("reshard", Work(kind, type.dtype), [value], [type])
        self.note([value], outputs)
        return outputs[0]

    def reshard(self, value: Value, aval: Aval, old: Spec, new: Spec) -> Value:
        """Move an array between shardings. Like XLA, do it once however many ops ask."""
        if old == new or not value.bytes:
            return value
        key = self.builder.graph, value, new
        if key not in self._moved:
            before = {axis: dim for dim, axes in enumerate(old) for axis in axes}
            after = {axis: dim for dim, axes in enumerate(new) for axis in axes}
            # Slicing is free, so do it first and send less.
            spec = tuple(
                (*axes, *(a for a in new[dim] if a not in before and set(axes) <= set(new[dim])))
                for dim, axes in enumerate(old)
            )
            value = self.reshape(value, self.local(aval, spec))
            if swapped := [
                axis for axis in before if after.get(axis, before[axis]) != before[axis]
            ]:
                move = transfer("all_to_all", swapped, self._sizes, value.bytes)
                value = self.send(move, value, value.type)
            if dropped := [axis for axis in before if axis not in after]:
                kept = tuple(tuple(a for a in axes if a not in dropped) for axes in spec)
                result = self.local(aval, kept)
                value = self.send(
                    transfer("all_gather", dropped, self._sizes, result.bytes), value, result
                )
            self._moved[key] = self.reshape(value, self.local(aval, new))
        return self._moved[key]

    # Calls and bodies

    def move_to(self, value: Value, aval: Aval, spec: Spec) -> Value:
        """Give an array the sharding that a `jit` or a `shard_map` asks of it."""
        old = self._specs.get(value, self.spec_of(aval))
        if old is None:
            self._assign_spec(value, aval, spec)
            return value
        moved = self.reshard(value, aval, old, spec)
        self._specs[moved] = spec
        return moved

    def jit(self, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
        """Inline a jitted function, and apply its `in_shardings` and `out_shardings`."""

        def apply_shardings(
            values: list[Value], variables: Sequence[Any], shardings: Any
        ) -> list[Value]:
            return [
                self.move_to(value, var.aval, self.spec(sharding.spec, len(value.type.shape)))
                if isinstance(sharding, jax.NamedSharding)
                else value
                for value, var, sharding in zip(values, variables, shardings, strict=True)
            ]

        inputs = apply_shardings(inputs, eqn.invars, eqn.params["in_shardings"])
        # On explicit axes the body goes by its types, whatever the arguments' own layout.
        typed = [
            cast(Aval, var.aval).sharding
            if isinstance(s, jax.NamedSharding) and s.mesh.explicit_axes
            else None
            for var, s in zip(eqn.invars, eqn.params["in_shardings"], strict=True)
        ]
        if self.follows_types:
            inputs = apply_shardings(inputs, eqn.invars, typed)
        outputs = self.builder.call(eqn.params["jaxpr"], inputs)
        return apply_shardings(outputs, eqn.outvars, eqn.params["out_shardings"])

    def shard_map(self, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
        """Inline a `shard_map`, whose body already has the shapes of one device."""
        params, static = eqn.params, self.builder.static
        self._sizes.update(params["mesh"].shape)
        manual = params["newly_manual_axes"]
        dims = {axis: static.mesh_dim(axis, self._sizes[axis]) for axis in manual}

        def full_spec(var: Atom, partition: PartitionSpec) -> Spec:
            own = self.spec_of(var.aval)
            given = self.spec(partition, len(own), manual)
            pairs = zip(given, own, strict=True)
            return tuple((*new, *(a for a in old if a not in manual)) for new, old in pairs)

        def shard_of(value: Value, shape: tuple[int, ...], spec: Spec) -> Table | None:
            table = static.get(value)
            for position, (length, axes) in enumerate(zip(shape, spec, strict=True)):
                for dim in filter(None, map(dims.get, axes)):
                    if table is None or dim in table.dims:
                        return None
                    table, length = split_axis(table, position, dim, length), length // dim.size
            return table

        def whole_of(value: Value, shape: tuple[int, ...], spec: Spec) -> Table | None:
            table = static.get(value)
            for position, (length, axes) in enumerate(zip(shape, spec, strict=True)):
                joined = [dims[axis] for axis in reversed(axes) if axis in dims]
                length //= math.prod(dim.size for dim in joined)
                for dim in joined:
                    table = table and join_axis(table, position, dim, length)
                    length *= dim.size
            return None if table is None or set(table.dims) & set(dims.values()) else table

        shards = []
        for value, var, partition in zip(inputs, eqn.invars, params["in_specs"], strict=True):
            spec = full_spec(var, partition)
            shard = self.move_to(value, var.aval, spec)
            if split := {axis for axes in spec for axis in axes if axis in manual}:
                shard = self._alias(shard, self.builder.varying_axes([shard]) | split)
            if shard is not value:
                static.define(
                    shard, functools.partial(shard_of, value, cast(Aval, var.aval).shape, spec)
                )
            shards.append(shard)
        outputs = []
        results = self.builder.call(params["jaxpr"], shards)
        for value, var, partition in zip(results, eqn.outvars, params["out_specs"], strict=True):
            outputs.append(
                self._alias(value, self.builder.varying_axes([value]).difference(manual))
            )
            self._specs[outputs[-1]] = spec = full_spec(var, partition)
            static.define(
                outputs[-1], functools.partial(whole_of, value, cast(Aval, var.aval).shape, spec)
            )
        return outputs

    def _alias(self, value: Value, varies: frozenset[Any]) -> Value:
        """A second name for an array, for the other side of a `shard_map`.

        Inside, a shard differs between devices. Outside, the same buffer is part of one sharded
        array, and an op on it would be credited twice with being split if it kept that mark.
        """
        (alias,) = self.builder.emit(
            "reshard", Work(Kind.VIEW, value.type.dtype), [value], [value.type]
        )
        alias.bytes = value.bytes
        self.builder.varies[alias] = varies
        return alias


def resize(value: Value, type: TensorInfo) -> None:
    value.type, value.size, value.bytes = type, type.size, 0 if value.on_host else type.bytes
