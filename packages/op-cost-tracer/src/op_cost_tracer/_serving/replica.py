"""One copy of a model on its devices: the time of any step, and the room for its KV cache."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from op_cost_tracer._hardware.profile import Hardware
from op_cost_tracer._models.architecture import Architecture, Layer
from op_cost_tracer._models.ffn.experts import Experts
from op_cost_tracer._models.mesh import Role, ways
from op_cost_tracer._models.mixers.softmax import Mask
from op_cost_tracer._models.options import Options
from op_cost_tracer._models.stages import Assembled, Stages
from op_cost_tracer._models.storage import Storage
from op_cost_tracer._serving.piece_time import Batch, PieceTime, TracedSizes, reach
from op_cost_tracer._serving.resizing import Resizable, Sample
from op_cost_tracer._timing.collectives import collective_seconds
from op_cost_tracer._util.dtypes import dtype_bits

_DECODE_BATCHES, _PROMPT, _CACHED = (64, 256), 512, 128
_LONG = 2**40  # tokens; more than any window


class CacheSize(NamedTuple):
    """The bytes that one request holds on one device."""

    fixed: float  # such as a recurrent layer's state
    each_token: dict[float, float]  # by the most tokens that the layers keep

    def of(self, tokens: np.ndarray | float) -> np.ndarray:
        kept = (size * np.minimum(tokens, most) for most, size in self.each_token.items())
        return sum(kept, np.full(np.shape(tokens), self.fixed))


class StageMemory(NamedTuple):
    weights: int
    activations: float  # for each token in a step
    cache: CacheSize


class Replica:
    """A mesh with no `dp` axis. Each device of `ep` attends to requests of its own."""

    def __init__(
        self, arch: Architecture, options: Options, hardware: Hardware, stages: Stages
    ) -> None:
        self.devices = math.prod(options.mesh.values())
        self.ranks, self.stages = ways(options.mesh, Role.BATCH), options.stages
        storage = Storage(arch, options)
        layers = [group.layer for group in storage.groups]
        masks = [Mask(), *map(_mask_of, layers), Mask()]
        longest = arch.positions or _LONG
        cached = int(min(_CACHED, longest, *map(reach, masks)))
        prompts = _prompt_lengths([reach(mask) for mask in masks], longest)
        sizes = TracedSizes(
            list(zip(_DECODE_BATCHES, (-(-cached // 2), cached), strict=True)), prompts
        )

        def traced(mode: str, batch: int, seq: int) -> Assembled:
            return stages.assemble(
                dataclasses.replace(options, mode=mode, batch=batch * self.ranks, seq=seq)
            )

        decoding = [traced("decode", *size) for size in sizes.decoding]
        prefill = [traced("prefill", 1, length) for length in prompts]
        spread = math.prod(options.mesh[axis] for axis in options.expert_axes)

        def resizable(piece: int, counts: Sequence[int], traces: list[Assembled]) -> Resizable:
            ffn = layers[piece - 1].ffn if 0 < piece <= len(layers) else None
            small, large = (
                Sample(n, t.pipeline.pieces[piece].forward)
                for n, t in zip(counts, traces, strict=True)
            )
            return Resizable(
                small, large, experts=ffn.count // spread if isinstance(ffn, Experts) else 0
            )

        self._pieces = [
            PieceTime(
                resizable(piece, _DECODE_BATCHES, decoding),
                # The head reads only the last token of a prompt.
                resizable(piece, prompts, prefill) if piece <= len(layers) else None,
                sizes,
                mask,
                hardware,
                self.devices,
                storage.groups[piece - 1].size if 0 < piece <= len(layers) else 1,
            )
            for piece, mask in enumerate(masks)
        ]
        pipeline, memory = prefill[1]
        self._held = [pipeline.held_by(stage) for stage in range(self.stages)]
        self._send, self._sent_tokens, self._hardware = pipeline.send, prompts[1], hardware
        self.reaches = sorted({most for piece in self._pieces for most in piece.reaches})
        self.launches = max(
            sum(n * self._pieces[p].launches for p, n in held.items()) for held in self._held
        )
        self.launch_seconds = [  # of each stage, in decoding
            hardware.launch * sum(n * self._pieces[p].decoding_launches for p, n in held.items())
            for held in self._held
        ]
        caches = [layer_cache(layer, options, storage.cache_dtype) for layer in layers]
        tied = sum(b.bytes for b, _ in memory[-1].state.buffers if b.name == "params['embed']")
        self.memory = [
            StageMemory(
                sum(count * memory[piece].state.bytes for piece, count in held.items())
                - (tied if self.stages == 1 else 0),
                max(memory[piece].working.bytes for piece in held) / prompts[1],
                _total(
                    [
                        (caches[piece - 1], n)
                        for piece, n in held.items()
                        if 0 < piece <= len(layers)
                    ]
                ),
            )
            for held in self._held
        ]

    def stage_seconds(self, batch: Batch, mean_tokens: float) -> list[float]:
        """Each stage's time for one batch, with its send to the next."""
        sampled = batch.decodes + len(batch.chunks)
        seconds = [piece.seconds(batch, mean_tokens) for piece in self._pieces[:-1]]
        seconds.append(self._pieces[-1].seconds(Batch(sampled, {}), sampled))
        totals = [
            sum(count * seconds[piece] for piece, count in held.items()) for held in self._held
        ]
        if self.stages == 1:
            return totals
        send = self._send._replace(
            bytes=math.ceil(self._send.bytes * batch.tokens / self._sent_tokens)
        )
        sending = collective_seconds(send, self._hardware, self.devices)[1]
        return [*(total + sending for total in totals[:-1]), totals[-1]]


def _prompt_lengths(reaches: list[float], longest: int) -> list[int]:
    """Two lengths on the same side of every window, so that their traces have the same kernels."""
    short = min(_PROMPT, max(2, longest // 2))
    while any(short <= most < 2 * short for most in reaches):
        short *= 2
    return [short, min(2 * short, max(longest, 3))]


def _mask_of(layer: Layer) -> Mask:
    """Sparse attention reads as many keys as a window of its size does."""
    return getattr(layer.mixer, "mask", None) or Mask(window=getattr(layer.mixer, "top_keys", None))


def layer_cache(layer: Layer, options: Options, dtype: str) -> CacheSize:
    tp, dtypes = (
        ways(options.mesh, Role.FEATURES),
        {None: dtype, "activations": options.activation_dtype},
    )

    def size(tokens: int) -> float:
        return sum(
            math.prod(array.shape)
            / (1 if array.tp is None else tp)
            * dtype_bits(dtypes.get(array.dtype) or str(array.dtype))
            / 8
            for part in layer.parts
            for array in part.cache(tokens, tp)
        )

    if not (each := size(2) - size(1)):
        return CacheSize(size(1), {})
    most = (size(_LONG) - size(1)) / each + 1
    return CacheSize(size(1) - each, {math.inf if most > _LONG / 2 else round(most): each})


def _total(layers: list[tuple[CacheSize, int]]) -> CacheSize:
    each_token: dict[float, float] = defaultdict(float)
    for cache, count in layers:
        for most, size in cache.each_token.items():
            each_token[most] += count * size
    return CacheSize(sum(count * cache.fixed for cache, count in layers), dict(each_token))
