"""The kernels that Mamba-2 and gated DeltaNet share: a short convolution, and a linear recurrence.

Each head has a matrix for its state. A token decays the state, adds the outer product of its key
and its value, and reads the state with its query. The delta rule first takes from the value what
the state already holds for that key.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from op_cost_tracer._graph.regions import kernel, with_role
from op_cost_tracer._graph.work import KernelRole
from op_cost_tracer._models import kernels
from op_cost_tracer._models.parts import Bound, CacheArray, LayerCache
from op_cost_tracer._models.weights import Params


def recurrent_cache(
    channels: int, taps: int, heads: int, key_width: int, value_width: int
) -> tuple[CacheArray, ...]:
    """The convolution's last inputs, and the state. Neither grows with the sequence."""
    state = CacheArray((heads, key_width, value_width), tp=0, dtype="float32")
    return CacheArray((max(taps - 1, 1), channels), tp=1, dtype="activations"), state


def convolve(params: Bound, x: Array, cache: LayerCache) -> Array:
    """A causal convolution of each channel by itself, and then SiLU."""
    taps, length = len(params["taps"]), x.shape[1]
    history = max(taps - 1, 1)

    def apply(x: Array, before: Array, weights: Params) -> Array:
        padded = jnp.concatenate([before, x], 1)[:, history - taps + 1 :]
        y = sum(padded[:, i : i + length] * weights["taps"][i].astype(x.dtype) for i in range(taps))
        return jax.nn.silu(y + weights["bias"].astype(x.dtype) if "bias" in weights else y)

    with with_role(KernelRole.STATE, "convolution"):
        before = (
            cache.read(0) if cache.decoding else jnp.zeros((len(x), history, x.shape[2]), x.dtype)
        )
        y = kernels.fused(apply, x, before, params.arrays)
        latest = jnp.concatenate([before, x[:, -history:]], 1)[:, -history:]
    if cache.decoding:
        cache.write(0, latest)
    else:
        cache.keep(latest, as_is=True)
    return y


def recur(
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array | None,
    chunk: int,
    cache: LayerCache,
) -> Array:
    """Run the recurrence, with the delta rule if `beta` is given.

    Queries and keys are (batch, token, group, width). Values are (batch, token, group, head,
    width), and the decay and `beta` are (batch, token, group, head).
    """
    shape = (len(q), *v.shape[2:4], k.shape[-1], v.shape[-1])
    with with_role(KernelRole.STATE, "core"), kernel("scan"):
        state = cache.read(1).reshape(shape) if cache.decoding else jnp.zeros(shape, jnp.float32)
        tokens = q, k, v, log_decay, beta
        state, y = kernels.saves_inputs(_in_chunks, state, tokens, chunk=min(chunk, q.shape[1]))
        state = state.reshape(len(q), -1, *shape[-2:])
        if cache.decoding:
            cache.overwrite(1, state)
    if not cache.decoding:
        cache.keep(state, as_is=True)
    return checkpoint_name(y, "attention")


def _in_chunks(state: Array, tokens: tuple[Any, ...], chunk: int) -> tuple[Array, Array]:
    batch, length = tokens[0].shape[:2]

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % chunk), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(batch, -1, chunk, *x.shape[2:]).swapaxes(0, 1)

    state, y = lax.scan(_one_chunk, state, jax.tree.map(split, tokens))
    return state, y.swapaxes(0, 1).reshape(batch, -1, *y.shape[3:])[:, :length]


def _one_chunk(state: Array, tokens: tuple[Any, ...]) -> tuple[Array, Array]:
    """Within a chunk the recurrence is masked attention, and only the state passes between them."""
    q, k, v, log_decay, beta = tokens
    dtype, size = v.dtype, q.shape[1]
    v = v.transpose(0, 2, 3, 1, 4)
    decayed = jnp.cumsum(log_decay.astype(jnp.float32), 1).transpose(0, 2, 3, 1)[..., None]
    between = jnp.exp(jnp.where(jnp.tri(size, dtype=bool), decayed - decayed.mT, -jnp.inf))

    def read_state(x: Array) -> Array:
        return jnp.exp(decayed) * jnp.einsum("btgn,bghnp->bghtp", x, state.astype(dtype))

    def against_keys(x: Array) -> Array:
        return jnp.einsum("btgn,bsgn->bgts", x, k)[:, :, None] * between

    if beta is not None:
        beta = beta.transpose(0, 2, 3, 1)[..., None]
        v = lax.linalg.triangular_solve(
            beta * against_keys(k),
            beta * (v - read_state(k)),
            left_side=True,
            lower=True,
            unit_diagonal=True,
        ).astype(dtype)
    y = read_state(q) + jnp.einsum("bghts,bghsp->bghtp", against_keys(q).astype(dtype), v)
    at_end = decayed[..., -1:, :]
    added = jnp.einsum("bsgn,bghsp->bghnp", k, (v * jnp.exp(at_end - decayed)).astype(dtype))
    return jnp.exp(at_end) * state + added, y.astype(dtype).transpose(0, 3, 1, 2, 4)


def log_decay_of(params: Bound, step_size: Array) -> tuple[Array, Array]:
    """Each head's step size, made positive, and the logarithm of its decay over that step."""
    step_size = jax.nn.softplus(step_size.astype(jnp.float32) + params["step_bias"])
    return step_size, -jnp.exp(params["log_rate"]) * step_size
