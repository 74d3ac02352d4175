"""Softmax attention itself: plain, and as a flash kernel.

Queries are (batch, token, key head, group, width). Keys and values are (batch, token, key head,
width).
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from op_cost_tracer._graph.formulas import causal_density
from op_cost_tracer._graph.regions import kernel, uncounted, with_role
from op_cost_tracer._graph.work import KernelRole
from op_cost_tracer._jax.traced_once import traced_once
from op_cost_tracer._models.parts import StepContext


@dataclass(frozen=True)
class Mask:
    """Which keys each query sees."""

    causal: bool = True
    window: int | None = None  # only this many of the latest
    chunk: int | None = None  # only those in the query's own chunk of this size

    def reach(self, keys: int) -> int:
        """The most keys that a query sees, which is what the KV cache must hold."""
        return min(keys, self.window or keys, self.chunk or keys)

    def density(self, length: int) -> float:
        if not self.causal:
            return min(1.0, (2 * self.window - 1) / length) if self.window else 1.0
        if self.chunk:
            whole, rest = divmod(length, self.chunk)
            return (whole * self.chunk * (self.chunk + 1) + rest * (rest + 1)) / (2 * length**2)
        return causal_density(length, length, self.window)


class Extras(NamedTuple):
    sinks: Array | None = None  # a logit for each head that takes weight and has no value
    selected: Array | None = None  # bits (batch, query, key / 8) that replace the mask
    positions: tuple[Array, Array] | None = None  # of queries and keys, if they are not in order


def masked_scores(q: Array, k: Array, last: Array | int, mask: Mask, extras: Extras) -> Array:
    """The masked scores, where the final query is at position `last`."""
    scores = (
        jnp.einsum("btkgh,bskh->bkgts", q, k, preferred_element_type=jnp.float32)
        * q.shape[-1] ** -0.5
    )
    if extras.selected is not None:
        seen = jnp.unpackbits(extras.selected, axis=-1, count=k.shape[1])[:, None, None] > 0
        return jnp.where(seen, scores, -1e30)
    queries, keys = extras.positions or (
        jnp.arange(1 - q.shape[1], 1) + last,
        jnp.arange(k.shape[1]),
    )
    queries = queries[:, None]
    ahead = queries - keys if mask.causal else abs(queries - keys)
    seen = ahead >= 0 if mask.window is None else (ahead >= 0) & (ahead < mask.window)
    if mask.chunk:
        seen &= queries // mask.chunk == keys // mask.chunk
    return jnp.where(seen, scores, -1e30)


def _log_total(scores: Array, sinks: Array | None) -> Array:
    total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
    return total if sinks is None else jnp.logaddexp(total, _by_head(sinks, total))


def _by_head(sinks: Array, like: Array) -> Array:
    return sinks.astype(jnp.float32).reshape(*like.shape[1:3], 1, 1)


def plain_attention(
    q: Array, k: Array, v: Array, last: Array | int, mask: Mask, extras: Extras
) -> Array:
    scores = masked_scores(q, k, last, mask, extras)
    if extras.sinks is None:
        weights = jax.nn.softmax(scores)
    else:
        weights = jnp.exp(scores - _log_total(scores, extras.sinks))
    return jnp.einsum("bkgts,bskh->btkgh", weights.astype(q.dtype), v)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def flash(q: Array, k: Array, v: Array, extras: Extras, mask: Mask) -> tuple[Array, Array]:
    return traced_once(_flash, q, k, v, extras, mask=mask)


def _flash(q: Array, k: Array, v: Array, extras: Extras, mask: Mask) -> tuple[Array, Array]:
    scores = masked_scores(q, k, k.shape[1] - 1, mask, extras)
    total = _log_total(scores, extras.sinks)
    out = jnp.einsum("bkgts,bskh->btkgh", jnp.exp(scores - total).astype(q.dtype), v)
    # In the shape that the next projection saves, so that the two share one residual.
    return out.reshape(*q.shape[:2], -1), total


def _flash_forward(q: Array, k: Array, v: Array, extras: Extras, mask: Mask) -> tuple[Any, Any]:
    out, total = (checkpoint_name(array, "attention") for array in flash.fun(q, k, v, extras, mask))
    return (out, total), (q, k, v, extras, out, total)


def flash_backward(mask: Mask, saved: tuple[Any, ...], cts: tuple[Array, Array]) -> tuple[Any, ...]:
    return traced_once(_flash_gradients, saved, cts[0], mask=mask)


def _flash_gradients(saved: tuple[Any, ...], ct: Array, mask: Mask) -> tuple[Any, ...]:
    q, k, v, extras, out, total = saved
    out, ct = (array.reshape(*q.shape[:-1], -1) for array in (out, ct))
    with uncounted():
        weights = jnp.exp(masked_scores(q, k, k.shape[1] - 1, mask, extras) - total)
    mean = (out.astype(jnp.float32) * ct).sum(-1).transpose(0, 2, 3, 1)[..., None]
    to_weights = jnp.einsum("btkgh,bskh->bkgts", ct, v, preferred_element_type=jnp.float32)
    to_scores = (weights * (to_weights - mean) * q.shape[-1] ** -0.5).astype(q.dtype)
    to_sinks = None
    if (sinks := extras.sinks) is not None:
        taken = jnp.exp(_by_head(sinks, total) - total)
        to_sinks = -(taken * mean).sum((0, 3, 4)).ravel().astype(sinks.dtype)
    return (
        jnp.einsum("bkgts,bskh->btkgh", to_scores, k),
        jnp.einsum("bkgts,btkgh->bskh", to_scores, q),
        jnp.einsum("bkgts,btkgh->bskh", weights.astype(q.dtype), ct),
        Extras(to_sinks),
    )


flash.defvjp(_flash_forward, flash_backward)


@contextlib.contextmanager
def decode_kernel(step: StepContext) -> Iterator[None]:
    """The region in which one token attends to the cache."""
    with (
        with_role(KernelRole.STATE, "core"),
        kernel("attention") if step.flash else contextlib.nullcontext(),
    ):
        yield
