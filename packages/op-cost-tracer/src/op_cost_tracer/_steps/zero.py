"""Sum gradients over the devices that hold copies of a weight, and shard its state for ZeRO."""

from __future__ import annotations

import contextlib

import jax.numpy as jnp
from jax import Array, lax

from op_cost_tracer._graph.regions import with_role
from op_cost_tracer._graph.work import KernelRole
from op_cost_tracer._models.parallelism import Gather
from op_cost_tracer._models.transformer import Transformer
from op_cost_tracer._models.weights import Weight
from op_cost_tracer._options.mesh import Role, axes_with


def gradient_sum() -> contextlib.AbstractContextManager[None]:
    return with_role(KernelRole.GRADIENT_SUM, "gradient_sum")


class Shares:
    """Each device's share of a weight's optimiser state. Without ZeRO, that is all that it holds."""

    def __init__(self, model: Transformer) -> None:
        self._parallelism, self._dtype = model.parallelism, model.dtype
        self._data_axes = axes_with(model.parallelism.mesh, Role.DATA) if model.options.zero else ()

    def _axes(self, weight: Weight) -> tuple[str, ...]:
        """The axes that share a weight's state. They split the dimension that `fsdp` would."""
        copies = () if weight.fsdp is None else self._parallelism.copy_axes(weight)
        return tuple(axis for axis in copies if axis in self._data_axes)

    def shape(self, weight: Weight) -> tuple[int, ...]:
        shape = list(self._parallelism.local_shape(weight))
        if weight.fsdp is not None:
            shape[weight.fsdp] = -(
                -shape[weight.fsdp] // self._parallelism.size(self._axes(weight))
            )
        return tuple(shape)

    def _padded(self, array: Array, weight: Weight) -> tuple[Array, int]:
        """An array that the sharing devices divide, and the dimension along which they do."""
        assert weight.fsdp is not None
        dim = array.ndim + weight.fsdp
        widths = [(0, 0)] * array.ndim
        widths[dim] = 0, -array.shape[dim] % self._parallelism.size(self._axes(weight))
        return jnp.pad(array, widths) if widths[dim][1] else array, dim

    def reduce(self, gradient: Array, weight: Weight) -> Array:
        """This device's share of the summed gradient."""
        sharing, total = self._axes(weight), gradient
        copies = tuple(a for a in self._parallelism.copy_axes(weight) if a not in sharing)
        with gradient_sum():
            if sharing:
                total, dim = self._padded(total.astype(self._dtype), weight)
                total = lax.psum_scatter(total, sharing, scatter_dimension=dim, tiled=True)
            total = lax.psum(total.astype(self._dtype), copies) if copies else total
            return total.astype(gradient.dtype)

    def own(self, array: Array, weight: Weight) -> Array:
        if not (sharing := self._axes(weight)):
            return array
        array, dim = self._padded(array, weight)
        size = array.shape[dim] // self._parallelism.size(sharing)
        return lax.dynamic_slice_in_dim(array, lax.axis_index(sharing) * size, size, dim)

    def whole(self, share: Array, weight: Weight) -> Array:
        """The reverse of `own`."""
        if weight.fsdp is None:
            return share
        sharing, size = self._axes(weight), self._parallelism.local_shape(weight)[weight.fsdp]
        return Gather(sharing, self._parallelism.size(sharing), weight.fsdp, size)(share)
