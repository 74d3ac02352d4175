"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from op_cost_tracer._graph.regions import region
from op_cost_tracer._models import kernels
from op_cost_tracer._models.mixers.recurrence import convolve, log_decay_of, recur, recurrent_cache
from op_cost_tracer._models.parts import (
    Bound,
    CacheArray,
    LayerCache,
    Split,
    StepContext,
    indivisible,
    no_ring,
)
from op_cost_tracer._models.weights import COLUMNS, ROWS, Weight, Weights, linear, norm_weights

_CHUNK = 64


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    name: ClassVar[str] = "linear_attention"

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    taps: int

    @property
    def _channels(self) -> int:
        return 2 * self.key_heads * self.key_width + self.value_heads * self.value_width

    def weights(self, width: int) -> Weights:
        values = self.value_heads * self.value_width
        return {
            "qkv": linear(width, self._channels, COLUMNS, "linear_attn.in_proj_qkv"),
            "gate": linear(width, values, COLUMNS, "linear_attn.in_proj_z"),
            "rates": linear(width, 2 * self.value_heads, COLUMNS, "linear_attn.in_proj_a"),
            "convolution": {"taps": Weight((self.taps, self._channels), -1)},
            **dict.fromkeys(("step_bias", "log_rate"), Weight((self.value_heads,), -1)),
            "out_norm": norm_weights(self.value_width),
            "out": linear(values, width, ROWS, "linear_attn.out_proj"),
        }

    def cache(self, seq: int, tp: int) -> tuple[CacheArray, ...]:
        return recurrent_cache(
            self._channels, self.taps, self.value_heads, self.key_width, self.value_width
        )

    def mesh_fault(self, split: Split) -> str | None:
        return no_ring(split, "linear attention") or indivisible(
            split.tp, key_heads_of_linear_attention=self.key_heads
        )

    def __call__(self, step: StepContext, params: Bound, x: Array, cache: LayerCache) -> Array:
        lead = (*x.shape[:2], self.key_heads // step.parallelism.tp)
        mixed = convolve(params.child("convolution"), params.linear("qkv", x), cache)
        q, k, v = jnp.split(mixed.reshape(*lead, -1), [self.key_width, 2 * self.key_width], -1)
        with region("qk_norm"):
            q, k = (kernels.norm(y, jnp.float32(self.key_width**-0.5)) for y in (q, k))
        beta, step_size = jnp.unstack(
            params.linear("rates", x).reshape(*x.shape[:2], -1, 2), axis=-1
        )
        log_decay = log_decay_of(params, step_size)[1].reshape(*lead, -1)
        beta = jax.nn.sigmoid(beta).reshape(*lead, -1)
        y = recur(q, k, v.reshape(*lead, -1, self.value_width), log_decay, beta, _CHUNK, cache)
        y = params.norm("out_norm", y).reshape(*x.shape[:2], -1)
        gate = params.linear("gate", x)
        with region("activation"):
            y = kernels.activate(y, gate, jax.nn.silu)
        return params.linear("out", y)
