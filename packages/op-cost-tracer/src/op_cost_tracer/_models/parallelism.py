"""How weights and activations are sharded over the mesh, and the collectives that follow."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from op_cost_tracer._jax.traced_once import traced_once
from op_cost_tracer._models.weights import Weight
from op_cost_tracer._options.mesh import Role, axes_with, ways, without
from op_cost_tracer._options.model import Options


class Gather(NamedTuple):
    """Joins the shards of an array, and drops their padding."""

    axes: tuple[str, ...] = ()
    devices: int = 1
    dim: int = 0  # from the end
    size: int = 0  # of that dimension, without padding

    def __call__(self, array: Array) -> Array:
        if not self.axes:
            return array
        dim = array.ndim + self.dim
        array = lax.all_gather(array, self.axes, axis=dim, tiled=True)
        if array.shape[dim] == self.size:
            return array
        return lax.slice_in_dim(array, 0, self.size, axis=dim)


class Parallelism:
    """The collectives of one device's program. Each does nothing where its axes are absent."""

    def __init__(self, options: Options, tokens: int) -> None:
        """`tokens` is the length of a whole sequence in this step."""
        mesh = self.mesh = options.mesh
        self.batch_axes = axes_with(mesh, Role.BATCH)
        self.ring_axes, self.cp = axes_with(mesh, Role.SEQUENCE), ways(mesh, Role.SEQUENCE)
        self.tp_axes, self.tp = axes_with(mesh, Role.FEATURES), ways(mesh, Role.FEATURES)
        self.expert_axes = options.expert_axes
        # Between blocks, each device keeps only its part of the sequence.
        self.splits_sequence = self.tp > 1 and tokens // self.cp % self.tp == 0
        self.splits_experts_over_tp = any(axis in self.expert_axes for axis in self.tp_axes)
        if axes_with(mesh, Role.WEIGHTS):
            self._sharing = axes_with(without(mesh, Role.REPLICAS), Role.DATA)
        elif options.zero or options.dp_attention:
            self._sharing = ()
        else:
            self._sharing = axes_with(mesh, Role.EXPERTS)

    def size(self, axes: Iterable[str]) -> int:
        return math.prod(self.mesh[axis] for axis in axes)

    def storage_axes(self, weight: Weight) -> tuple[str, ...]:
        """The axes along which a weight is stored in shards, and gathered for use."""
        if weight.fsdp is None:
            return ()
        return tuple(a for a in self._sharing if not (weight.expert and a in self.expert_axes))

    def stored_shape(self, weight: Weight) -> tuple[int, ...]:
        """Padded, so that any number of devices can share it."""
        shape = list(weight.shape)
        if weight.fsdp is not None:
            shape[weight.fsdp] += -shape[weight.fsdp] % self.size(self.storage_axes(weight))
        return tuple(shape)

    def _axes(self, weight: Weight) -> list[tuple[str, ...]]:
        axes: list[tuple[str, ...]] = [()] * len(weight.shape)
        if weight.tp is not None:
            axes[weight.tp] = self.tp_axes
        if weight.fsdp is not None:
            axes[weight.fsdp] = self.storage_axes(weight)
        if weight.expert:
            axes[-3] = self.expert_axes
        return axes

    def spec(self, weight: Weight) -> P:
        return P(*(axes or None for axes in self._axes(weight)))

    def gather(self, weight: Weight) -> Gather:
        if weight.fsdp is None or not (axes := self.storage_axes(weight)):
            return Gather()
        return Gather(axes, self.size(axes), weight.fsdp, weight.shape[weight.fsdp])

    def copy_axes(self, weight: Weight) -> tuple[str, ...]:
        """The axes along which devices hold copies of a weight, and must sum its gradient."""
        split = {axis for axes in self._axes(weight) for axis in axes}
        return tuple(axis for axis in self.mesh if axis not in split)

    def local_shape(self, weight: Weight) -> tuple[int, ...]:
        pairs = zip(self.stored_shape(weight), self._axes(weight), strict=True)
        return tuple(size // self.size(axes) for size, axes in pairs)

    def positions(self, length: int, behind: Array | int = 0) -> Array:
        """Where in their sequence the `length` tokens of this device lie, or of one `behind` it.

        A ring of n devices cuts a sequence into 2n pieces, and pairs the earliest with the latest.
        So under a causal mask every device has the same work at every turn of the ring.
        """
        if self.cp == 1:
            return jnp.arange(length)
        return traced_once(
            _ring_positions, lax.axis_index(self.ring_axes), behind, devices=self.cp, length=length
        )

    def pass_on(self, x: Array) -> Array:
        """The array of the previous device in the ring."""
        return lax.ppermute(x, self.ring_axes, [(i, (i + 1) % self.cp) for i in range(self.cp)])

    def tp_index(self) -> Array:
        return lax.axis_index(self.tp_axes)

    def enter(self, x: Array) -> Array:
        """The whole sequence, for a block that is split by heads or columns."""
        return lax.all_gather(x, self.tp_axes, axis=1, tiled=True) if self.splits_sequence else x

    def leave(self, x: Array) -> Array:
        """The sum of such a block's partial results."""
        if self.splits_sequence:
            return lax.psum_scatter(x, self.tp_axes, scatter_dimension=1, tiled=True)
        return lax.psum(x, self.tp_axes) if self.tp > 1 else x

    def own_tokens(self, x: Array) -> Array:
        if not self.splits_sequence:
            return x
        length = x.shape[1] // self.tp
        return lax.dynamic_slice_in_dim(x, self.tp_index() * length, length, axis=1)

    def whole_heads(self, x: Array, heads: int) -> Array:
        """With more devices than key heads, those that share a head each project a part of it."""
        if self.tp <= heads:
            return x
        sharing = self.tp // heads
        groups = [list(range(head * sharing, (head + 1) * sharing)) for head in range(heads)]
        return lax.all_gather(
            x, self.tp_axes, axis=x.ndim - 1, tiled=True, axis_index_groups=groups
        )


def _ring_positions(index: Array, behind: Array, devices: int, length: int) -> Array:
    place, half = (index - behind) % devices, length // 2
    starts = jnp.stack([place, 2 * devices - 1 - place]) * half
    return (starts[:, None] + jnp.arange(half)).ravel()
