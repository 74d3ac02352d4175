"""Ring attention: queries stay, while keys and values visit every device that shares a sequence.

Each block is sent on before it is used, so that its transfer can hide behind the kernel.
See Liu et al., "Ring Attention with Blockwise Transformers" (arXiv:2310.01889).
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from op_cost_tracer._graph.regions import kernel
from op_cost_tracer._jax.traced_once import traced_once
from op_cost_tracer._models.mixers.softmax import Extras, Mask, flash_backward, masked_scores
from op_cost_tracer._models.parallelism import Parallelism


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def ring_attention(
    q: Array, k: Array, v: Array, sinks: Array | None, mask: Mask, ring: Parallelism
) -> Array:
    return _forward(q, k, v, sinks, mask, ring)[0]


def _block(q: Array, turn: Array | int, ring: Parallelism) -> Extras:
    """The positions of this device's queries, and of the keys that it holds at some turn."""
    # Without the barrier, JAX would find each turn's mask once for all layers, and store them.
    turn, _ = lax.optimization_barrier((turn, q[0, 0, 0, 0, 0]))
    return Extras(
        positions=(ring.positions(q.shape[1], turn * 0), ring.positions(q.shape[1], turn))
    )


def _absorb(
    out: Array, total: Array, q: Array, k: Array, v: Array, block: Extras, mask: Mask
) -> tuple[Array, Array]:
    """The result and the log of the softmax's sum, with one more block of keys."""
    scores = masked_scores(q, k, 0, mask, block)
    new = jnp.logaddexp(total, jax.nn.logsumexp(scores, axis=-1, keepdims=True))
    part = jnp.einsum("bkgts,bskh->btkgh", jnp.exp(scores - new).astype(q.dtype), v)
    kept = jnp.exp(total - new).transpose(0, 3, 1, 2, 4)
    return (out * kept + part).astype(q.dtype), new


def _forward(
    q: Array, k: Array, v: Array, sinks: Array | None, mask: Mask, ring: Parallelism
) -> tuple[Array, Any]:
    batch, length, heads, group, _ = q.shape

    def absorb(
        out: Array, total: Array, k: Array, v: Array, turn: Array | int
    ) -> tuple[Array, Array]:
        with kernel("attention", mask.density(length * ring.cp)):
            return traced_once(_absorb, out, total, q, k, v, _block(q, turn, ring), mask=mask)

    def visit(state: tuple[Array, ...], turn: Array) -> tuple[tuple[Array, ...], None]:
        out, total, k, v = state
        following = ring.pass_on(k), ring.pass_on(v)
        return (*absorb(out, total, k, v, turn), *following), None

    start = -1e30 if sinks is None else sinks.astype(jnp.float32).reshape(heads, group, 1, 1)
    total = jnp.full((batch, heads, group, length, 1), start, jnp.float32)
    state: tuple[Array, ...] = jnp.zeros((*q.shape[:-1], v.shape[-1]), q.dtype), total, k, v
    (out, total, last_k, last_v), _ = lax.scan(visit, state, jnp.arange(ring.cp - 1))
    out, total = absorb(out, total, last_k, last_v, ring.cp - 1)
    out, total = (checkpoint_name(y, "attention") for y in (out.reshape(batch, length, -1), total))
    return out, (q, k, v, sinks, out, total)


def _backward(mask: Mask, ring: Parallelism, saved: tuple[Any, ...], ct: Array) -> tuple[Any, ...]:
    q, k, v, sinks, out, total = saved

    def add_block(
        sums: tuple[Array, ...], k: Array, v: Array, turn: Array | int
    ) -> tuple[Any, Any]:
        """A block's gradients follow it round the ring, and are home after the last turn."""
        with kernel("attention", mask.density(q.shape[1] * ring.cp)):
            extras = _block(q, turn, ring)._replace(sinks=sinks)
            to_q, to_k, to_v, rest = flash_backward(
                mask, (q, k, v, extras, out, total), (ct, total)
            )
            to_q += sums[0]
        return (to_q, ring.pass_on(sums[1] + to_k), ring.pass_on(sums[2] + to_v)), rest.sinks

    def visit(state: tuple[Any, ...], turn: Array) -> tuple[tuple[Any, ...], None]:
        sums, k, v = state
        following = ring.pass_on(k), ring.pass_on(v)
        return (add_block(sums, k, v, turn)[0], *following), None

    state = tuple(map(jnp.zeros_like, (q, k, v))), k, v
    sums, to_sinks = add_block(*lax.scan(visit, state, jnp.arange(ring.cp - 1))[0], ring.cp - 1)
    return (*sums, to_sinks)


ring_attention.defvjp(_forward, _backward)
