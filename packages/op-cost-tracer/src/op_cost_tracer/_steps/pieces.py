"""Trace the pieces of one model, and keep them.

A piece does not depend on the number of stages or of micro-batches, nor on the schedule, and it can
be resized to another batch. So a search tries all of those for the price of one trace.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Hashable
from fractions import Fraction
from typing import Any, TypeVar

import jax

from op_cost_tracer._analysis.attribution import analyse
from op_cost_tracer._analysis.stage_memory import Buffers
from op_cost_tracer._graph.program import Program
from op_cost_tracer._graph.resize import resized
from op_cost_tracer._jax.program import plain_program
from op_cost_tracer._jax.traced_once import sharing
from op_cost_tracer._models.architecture import Architecture
from op_cost_tracer._models.ffn.experts import Experts
from op_cost_tracer._models.storage import Storage
from op_cost_tracer._models.transformer import Transformer
from op_cost_tracer._options.mesh import Role, axes_with, batch_ways, ways, without
from op_cost_tracer._options.model import Options
from op_cost_tracer._software.software import Software
from op_cost_tracer._steps import programs, reading
from op_cost_tracer._steps.layout import Layout
from op_cost_tracer._steps.programs import EMBED, HEAD, PieceName
from op_cost_tracer._steps.zero import Shares
from op_cost_tracer._util.dtypes import dtype_bits

T = TypeVar("T")
_MARKERS = (67, 71, 73, 79, 83, 89, 97, 101, 103, 107, 109, 113)


class Pieces:
    """With `resizes`, each piece is traced at one batch size, and resized to the others."""

    def __init__(self, arch: Architecture, software: Software, *, resizes: bool = False) -> None:
        self.arch, self.software, self._resizes = arch, software, resizes
        self._known: dict[Hashable, Any] = {}

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._known:
            with sharing(self._known):
                self._known[key] = make()
        return self._known[key]

    def storage(self, options: Options) -> Storage:
        """The same for every step that differs only in its batch, its schedule or its data axes."""
        plain = _for_piece(options, without(options.mesh, Role.LAYERS | Role.BATCH), "none")
        plain = dataclasses.replace(plain, accumulate=1, zero=min(plain.zero, 1))
        return self._once(("storage", repr(plain)), lambda: Storage(self.arch, plain))

    def micro_batch(
        self, options: Options, name: PieceName, sequences: Fraction | None = None
    ) -> reading.MicroBatch:
        """A piece's work on one micro-batch of a step, or on this many `sequences` a device."""
        own, lends = self._micro_batch_options(options, name), self._lends_table(options, name)
        size = sequences or Fraction(options.batch, options.accumulate * batch_ways(options.mesh))

        def traced(batch: int) -> Program:
            sized = dataclasses.replace(own, batch=batch * batch_ways(own.mesh))
            model = self._model(sized, name, 1, has_table=True, trains_table=not lends)
            if own.mode == "train":
                call = programs.training_call(model, name, lends_table=lends and not own.lora)
                return _without_last_casts(plain_program(*call))
            return plain_program(*programs.inference_call(model, name))

        def read() -> reading.MicroBatch:
            unit = self._unit(own, name)
            if sequences or (self._resizes and size % unit == 0):
                marker = self._marker(own)
                program = self._once(("program", *key), lambda: traced(marker * unit))
                program = resized(program, marker, size / (marker * unit))
            else:
                program = traced(int(size))
            return reading.read_micro_batch(program, name, own, self.software)

        key = name, lends, repr(own)
        return self._once(("micro-batch", size, *key), read)

    def update(self, options: Options, name: PieceName, layers: int) -> reading.Update:
        """The update of a piece. If it is a layer, that of so many of them, stacked."""
        own = _for_piece(options, without(options.mesh, Role.LAYERS), "none")
        has_table = not self._lends_table(options, name)

        def read() -> reading.Update:
            model = self._model(own, name, layers, has_table=has_table)
            call = programs.update_call(model, clears=self.keeps_totals(options, name))
            return reading.read_update(call, analyse(plain_program(*call)), layers)

        return self._once(("update", name, layers, has_table, repr(own)), read)

    def weights(self, options: Options, name: PieceName) -> Buffers:
        """A piece's weights in inference."""
        own = _for_piece(options, without(options.mesh, Role.LAYERS), "none")
        has_table = not self._lends_table(options, name)

        def read() -> Buffers:
            params = Layout(self._model(own, name, 1, has_table=has_table)).params()
            return reading.arguments(jax.tree.map(lambda p: p.array, params), "params", "weights")

        return self._once(("weights", name, has_table, repr(own)), read)

    @staticmethod
    def keeps_totals(options: Options, name: PieceName) -> bool:
        """Whether a piece's gradients have buffers throughout the step, and not only once made."""
        return isinstance(name, int) or options.accumulate * options.stages > 1

    def least_state(self, options: Options) -> float:
        """A lower bound on a device's bytes of weights, gradients and optimiser state.

        It takes no trace, and lets a search skip what cannot fit. No result shows it.
        """
        own = _for_piece(options, without(options.mesh, Role.LAYERS), "none")

        def count() -> float:
            model = Transformer(self.arch, own, self.storage(own))
            shares, total = Shares(model), 0.0
            copies = 2 * (own.optimizer == "adamw") + own.has_master_copy
            for path, weight in jax.tree.leaves_with_path(model.weights):
                held = math.prod(model.parallelism.local_shape(weight))
                total += held * dtype_bits(weight.dtype) / 8
                if weight.trainable:
                    share = math.prod(shares.shape(weight))
                    size = 4 if own.has_master_copy else dtype_bits(weight.dtype) / 8
                    if path[0].key == "layers" or own.accumulate > 1:  # as in `keeps_totals`
                        total += size * (share if own.reduces_at_once else held)
                    total += 0 if own.offload_optimizer else size * share * copies
            return total

        return self._once(("least", repr(own)), count) / options.stages

    def _lends_table(self, options: Options, name: PieceName) -> bool:
        """With tied weights and one stage, the head reads the embedding's own table."""
        tied = self.arch.tied and self.arch.outputs > 0
        return tied and options.stages == 1 and name in (EMBED, HEAD)

    def _model(
        self, own: Options, name: PieceName, layers: int, has_table: bool, trains_table: bool = True
    ) -> Transformer:
        """The last two arguments are for a head with tied weights."""
        whole = self.storage(own)
        if isinstance(name, int):
            return Transformer(self.arch, own, whole.only(["shared"], name, layers))
        if name == EMBED:
            return Transformer(self.arch, own, whole.only(["embed", "positions"]))
        storage = whole.only(["norm", "head"])
        if self.arch.tied and self.arch.outputs and has_table:
            table = whole.outer["embed"]
            trainable = table.trainable and trains_table
            storage.outer["embed"] = dataclasses.replace(table, trainable=trainable)
        return Transformer(self.arch, own, storage)

    def _micro_batch_options(self, options: Options, name: PieceName) -> Options:
        """Only what a piece's trace depends on, so that as many steps as possible share it."""
        unused = Role.LAYERS
        # Copies of a weight first meet in the update, unless its gradient is reduced at once.
        if not (options.mode == "train" and options.reduces_at_once):
            unused |= Role.REPLICAS
            holds_copies = options.zero or options.dp_attention
            if holds_copies and not axes_with(options.mesh, Role.WEIGHTS):
                unused |= Role(0) if self._has_experts(options, name) else Role.EXPERTS
        remat = options.remat if isinstance(name, int) else "none"
        own = _for_piece(options, without(options.mesh, unused), remat)
        if not self._has_experts(options, name):
            own = dataclasses.replace(own, experts_over=())
        return own

    def _has_experts(self, options: Options, name: PieceName) -> bool:
        groups = self.storage(options).groups
        return isinstance(name, int) and isinstance(groups[name].layer.ffn, Experts)

    def _unit(self, own: Options, name: PieceName) -> int:
        """The fewest sequences whose tokens divide evenly among the loss's chunks or the experts."""
        length = 1 if own.mode == "decode" else own.length(self.arch.positions)
        tokens = length // math.gcd(length, ways(own.mesh, Role.SEQUENCE | Role.FEATURES))
        parts = own.loss_chunks if name == HEAD else math.prod(own.mesh[a] for a in own.expert_axes)
        return parts // math.gcd(parts, tokens)

    def _marker(self, own: Options) -> int:
        """A prime that divides no size but the batch."""
        model = Transformer(self.arch, own, self.storage(own))
        weights = jax.tree.leaves(model.weights)
        sizes = {size for w in weights for size in (*w.shape, *model.parallelism.stored_shape(w))}
        return next(p for p in _MARKERS if all(size % p for size in (*sizes, model.seq)))


def _for_piece(options: Options, mesh: dict[str, int], remat: str) -> Options:
    """Options with no pipeline and the least batch. All counts of micro-batches above 1 are alike."""
    several = options.mode == "train" and options.accumulate * options.stages > 1
    return dataclasses.replace(
        options,
        mesh=mesh,
        batch=batch_ways(mesh),
        accumulate=2 if several else 1,
        remat=remat,
        schedule="1f1b",
        interleave=1,
        unroll=False,
        software=None,
    )


def _without_last_casts(program: Program) -> Program:
    """In the whole step, the cast of a gradient is fused into the kernel that reads it."""
    nodes, outputs = program.graph.nodes, program.graph.outputs
    readers = Counter(value for node in nodes for value in node.inputs)
    for node in nodes[::-1]:
        if node.name in ("convert_element_type", "reshard"):  # the second leaves `shard_map`
            (old,), (new,) = node.inputs, node.outputs
            if new in outputs and not readers[new] and new.bytes >= old.bytes:
                nodes.remove(node)
                readers[old] -= 1
                outputs[outputs.index(new)] = old
    return program
