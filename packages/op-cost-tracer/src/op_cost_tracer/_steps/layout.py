"""The abstract arguments of a step, each with its place on the mesh."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from op_cost_tracer._models.parts import CacheArray
from op_cost_tracer._models.transformer import Transformer


class Call(NamedTuple):
    """A function and its abstract arguments."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    donate_argnums: tuple[int, ...]


@dataclass(frozen=True)
class Placed:
    """An abstract array, and how it is split."""

    array: jax.ShapeDtypeStruct
    spec: P


def specs_of(tree: Any) -> Any:
    return jax.tree.map(lambda placed: placed.spec, tree)


class Layout:
    """Makes the arguments of one model's steps, as trees of `Placed`."""

    def __init__(self, model: Transformer, mesh: Mesh | AbstractMesh | None = None) -> None:
        self._model, self._batch, sizes = model, model.options.batch, model.options.mesh
        if mesh is None and sizes:
            kinds = (AxisType.Explicit,) * len(sizes)
            mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), axis_types=kinds)
        self._mesh, parallelism = mesh, model.parallelism
        self._rows, self._heads = parallelism.batch_axes or None, parallelism.tp_axes or None
        self._ring = parallelism.ring_axes or None
        # The axes that split a sequence between blocks.
        self._between = parallelism.ring_axes + parallelism.tp_axes * parallelism.splits_sequence

    def _place(self, shape: tuple[int, ...], dtype: DTypeLike, spec: P) -> Placed:
        sharding = self._mesh and NamedSharding(self._mesh, spec)
        return Placed(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding), spec)

    def narrow(self, placed: Placed) -> Placed:
        """The same array, in the dtype of the activations."""
        return self._place(placed.array.shape, self._model.dtype, placed.spec)

    def params(self) -> Any:
        parallelism = self._model.parallelism
        return jax.tree.map(
            lambda w: self._place(parallelism.stored_shape(w), w.dtype, parallelism.spec(w)),
            self._model.weights,
        )

    def tokens(self) -> Placed:
        return self._place((self._batch, self._model.length), jnp.int32, P(self._rows, self._ring))

    def position(self) -> Placed:
        return self._place((), jnp.int32, P())

    def hidden(self) -> Placed:
        shape = self._batch, self._model.length, self._model.arch.width
        return self._place(shape, self._model.dtype, P(self._rows, self._between or None))

    def logits_spec(self, *, whole_sequence: bool) -> P:
        if self._model.splits_head:
            return P(self._rows, self._ring if whole_sequence else None, self._heads)
        return P(self._rows, self._between or None if whole_sequence else None)

    def caches(self) -> list[tuple[Placed, ...]]:
        """For each group of layers, the arrays of its cache."""
        model = self._model
        dtypes = {None: model.storage.cache_dtype, "activations": model.dtype}

        def place(entry: CacheArray, layers: int) -> Placed:
            split = [self._heads if dim == entry.tp else None for dim in range(len(entry.shape))]
            spec = P(None, self._rows, self._ring or split[0], *split[1:])
            dtype = dtypes.get(entry.dtype) or str(entry.dtype)
            return self._place((layers, self._batch, *entry.shape), dtype, spec)

        return [
            tuple(
                place(entry, group.size)
                for part in group.layer.parts
                for entry in part.cache(model.seq, model.parallelism.tp)
            )
            for group in model.storage.groups
        ]

    def side_by_side(self, shards: Any, *, on_host: bool = False) -> Any:
        """Arrays of which each device has its own, laid end to end along their first dimension."""
        mesh = self._mesh or AbstractMesh((), ())

        def place(shard: jax.ShapeDtypeStruct) -> Placed:
            spec = P(mesh.axis_names) if shard.ndim and self._mesh else P()
            shape = (shard.shape[0] * max(mesh.size, 1), *shard.shape[1:]) if shard.ndim else ()
            if not on_host:
                return self._place(shape, shard.dtype, spec)
            sharding = NamedSharding(mesh, spec, memory_kind="pinned_host")
            return Placed(jax.ShapeDtypeStruct(shape, shard.dtype, sharding=sharding), spec)

        return jax.tree.map(place, shards)

    def call(
        self,
        body: Callable[..., Any],
        args: tuple[Any, ...],
        result_specs: Any,
        *,
        donated: tuple[int, ...] = (),
    ) -> Call:
        """The step in which every device runs `body` on its part of `args`."""
        mesh, specs = self._mesh, specs_of(args)

        def step(*args: Any) -> Any:
            # The model is written for JAX's default rules, whatever the caller has set.
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                if mesh is None:
                    return body(*args)
                return jax.shard_map(
                    body, mesh=mesh, in_specs=specs, out_specs=result_specs, check_vma=False
                )(*args)

        vars(step)["__signature__"] = inspect.signature(body)  # for the names of the arguments
        return Call(step, jax.tree.map(lambda placed: placed.array, args), donated)
