"""The devices backend: it prepares a call's arguments for one compiled program."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from pytree_types import Static, is_staging, tree_pad, tree_unstack

from .._arrays import Array, PyTree, is_array, is_key, on_one_device, on_this_host, stack
from .._call import Call
from .._reach import Contents, Walk
from .._run import Item
from ._base import Backend, Event, Finished, refuse_tracers
from ._hardware import local_devices
from ._sharded_map import (
    AXIS,
    Arrays,
    Signature,
    Skeleton,
    merge,
    on_context_mesh,
    sharded_map,
    split,
)


class Devices(Backend):
    """Runs a call whole. Only a lazy map, a checkpoint or a progress bar needs it in chunks."""

    honours = ("platform", "vectorize")

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        refuse_tracers(call, "A map in chunks")
        self._program = _Program(call)
        # Chunks of one size, so that one compile serves them all.
        devices = self._program.mesh.size
        each = 8 if call.length is None else min(256, max(1, call.length // (16 * devices)))
        self.min_chunk = self.max_chunk = devices * max(each, call.options.vectorize)

    def submit(self, slot: int, indices: Sequence[int], items: Sequence[Item]) -> None:
        self._next = list(indices), list(items)

    def wait(self, seconds: float) -> list[Event]:
        start, (indices, items) = time.perf_counter(), self._next
        extra = self.max_chunk - len(items)
        columns = zip(*items, *items[-1:] * extra, strict=True)
        mapped = [
            _stacked(self.call, i, x) for i, x in zip(self.call.argnums, columns, strict=True)
        ]
        out = self._program(mapped, np.array(indices + indices[-1:] * extra))
        values = _unstacked(jax.block_until_ready(out), len(items))
        took = time.perf_counter() - start
        return [Finished(0, values, [took / len(items)] * len(items), took)]

    @classmethod
    def run_whole(cls, call: Call) -> Any:
        if call.options.checkpoint is not None or call.options.progress:
            return NotImplemented
        call.read_all()
        assert call.length is not None
        mapped = [
            value if by_axis else _stacked(call, position, value)
            for position, value, by_axis in zip(
                call.argnums, call.mapped, call.by_axis, strict=True
            )
        ]
        out = _Program(call)(mapped, np.arange(call.length))
        return out if call.by_axis[0] else _unstacked(out, call.length)


def _stacked(call: Call, position: int, items: Iterable[PyTree]) -> PyTree:
    items = _local(list(items))
    try:
        return stack(items)
    except ValueError as error:
        raise ValueError(
            f'backend="devices" needs the items of {call.name(position)} to have one structure, '
            f'shape and dtype; backend="processes" does not. {error}'
        ) from None


def _local(tree: PyTree) -> PyTree:
    """The program runs on this host's devices alone, so it cannot take a job's global arrays."""
    return on_this_host(tree) if jax.process_count() > 1 else tree


def _is_transformed_under_a_mesh() -> bool:
    """Whether this is under `jax.set_mesh` and jit, grad or vmap, but not inside a `shard_map`."""
    context = jax.sharding.get_abstract_mesh()
    if context.empty or context.manual_axes:
        return False
    try:
        jax.sharding.get_mesh()
    except ValueError:  # JAX gives the devices only outside all transforms
        return True
    return False


def _check_callers_mesh(call: Call) -> None:
    size, workers = jax.sharding.get_abstract_mesh().size, call.options.workers
    if (workers or size) < size or call.options.platform is not None:
        raise ValueError(
            f"Under jax.set_mesh and a transform, a map runs on the mesh's {size} device(s), so it "
            f"cannot honour workers={workers} with platform={call.options.platform!r}. Leave them "
            "out, or set a mesh of the devices that you want."
        )


def _check_ints(call: Call, arguments: Iterable[tuple[int | str, PyTree]]) -> None:
    """Refuse the 64-bit ints that JAX would silently cut to 32 bits."""
    for position, tree in arguments:
        for leaf in jax.tree.leaves(tree):
            if isinstance(leaf, (np.ndarray, np.generic)) and not _fits(np.asarray(leaf)):
                raise OverflowError(
                    f"{call.name(position)} has an int that is too large for the devices. Enable "
                    'jax_enable_x64, or use backend="processes".'
                )


def _fits(x: np.ndarray) -> bool:
    if x.dtype.kind not in "iu":
        return x.dtype.kind != "O"
    narrow = jax.dtypes.canonicalize_dtype(x.dtype)
    return narrow == x.dtype or bool((x.astype(narrow) == x).all())


def _unstacked(tree: PyTree, count: int) -> list[PyTree]:
    if not any(map(is_array, jax.tree.leaves(tree))):
        return [tree] * count
    return tree_unstack(on_one_device(tree))[:count]


@dataclasses.dataclass(frozen=True)
class _ByIdentity:
    """Compares by the identity of an object, and keeps it alive so that its id is not reused."""

    address: int
    value: object = dataclasses.field(compare=False)


class _Capture(Walk):
    """Reads what a trace would take in as constants, so that a change compiles the program again."""

    def take_apart(self, value: Any) -> Contents:
        if isinstance(value, jax.Array):  # it cannot change, and may be a tracer or far away
            return self.leave_unread(value)
        return super().take_apart(value)

    @classmethod
    def key(cls, static: object) -> Hashable:
        walk = cls()
        parts = walk.reach([walk.of(static)])
        digests = tuple(piece.digest for part in parts for piece in part.pieces.values())
        return digests, tuple(_ByIdentity(id(x), x) for x in walk.unread)


# A trace may itself change what the function captures, such as a count of traces. This gives, for
# the key that a call left behind, the one that its program was compiled under.
_compiled_under: dict[Hashable, Hashable] = {}
_MOST_KEYS = 16


class _Program:
    """A call's function and shared arguments, placed on the devices once for all of its chunks."""

    def __init__(self, call: Call) -> None:
        self.mesh = Mesh(np.array(local_devices(call.options)), (AXIS,), (AxisType.Auto,))
        self._call = call
        self._keeps_callers_mesh = _is_transformed_under_a_mesh()
        if self._keeps_callers_mesh:
            _check_callers_mesh(call)
        _check_ints(call, call.unmapped())
        arrays, self._skeleton = split((call.f, call.shared))
        self._shared = [self._place(x, PartitionSpec()) for x in _local(arrays)]
        key = _Capture.key(self._skeleton[1])
        self._captured = _compiled_under.get(key, key)

    def _place(self, x: Array, spec: PartitionSpec) -> Array:
        if is_staging() or self._keeps_callers_mesh:
            return x
        return jax.device_put(x, NamedSharding(self.mesh, spec))

    def _spread(self, x: Array, length: int) -> Array:
        """Pad a mapped array to `length` rows, and give each device its share."""
        if x.shape[0] < length:
            if isinstance(x, jax.Array) and (
                isinstance(x, jax.core.Tracer) or is_key(x) or x.weak_type
            ):
                return self._place(x, PartitionSpec())  # NumPy cannot hold it: the program pads it
            x = tree_pad(np.asarray(x), length)  # on the host, so no device holds all the items
        return self._place(x, PartitionSpec(AXIS))

    def __call__(self, mapped: list[PyTree], indices: np.ndarray) -> PyTree:
        out = self._run(mapped, indices)
        if (key := _Capture.key(self._skeleton[1])) != self._captured:
            _compiled_under[key] = self._captured
            if len(_compiled_under) > _MOST_KEYS:
                del _compiled_under[next(iter(_compiled_under))]
        return out

    def _run(self, mapped: list[PyTree], indices: np.ndarray) -> PyTree:
        call, count = self._call, len(indices)
        _check_ints(call, zip(call.argnums, mapped, strict=True))
        length = count + -count % self.mesh.size
        arrays, skeleton = split((mapped, None if call.options.key is None else indices))
        signature = Signature(
            shared=self._skeleton,
            mapped=skeleton,
            argnums=call.argnums,
            vectorize=call.options.vectorize,
            is_transformed=is_staging()
            or any(isinstance(x, jax.core.Tracer) for x in (*arrays, *self._shared)),
            captured=self._captured,
        )
        try:
            static = Static(signature)
        except TypeError:
            raise self._unhashable() from None
        arrays = _local(arrays)

        def run() -> tuple[Arrays, Static[Skeleton]]:
            spread = [self._spread(x, length) for x in arrays]
            return sharded_map(self._shared, spread, static, self.mesh, count)

        context = jax.sharding.get_abstract_mesh()
        if self._keeps_callers_mesh:  # JAX allows no other there
            shared = self._shared
            if context.explicit_axes:
                shared, arrays = on_context_mesh(shared), on_context_mesh(arrays)
            out, out_skeleton = sharded_map(shared, arrays, static, context, count)
        elif is_staging() or context.empty:
            out, out_skeleton = run()
        else:
            with jax.set_mesh(self.mesh):
                out, out_skeleton = run()
            out = self._for_callers_mesh(out)
        return merge(out, out_skeleton.value)

    def _for_callers_mesh(self, arrays: Arrays) -> Arrays:
        """Move results that could not be used under the caller's mesh onto it."""
        mesh = jax.sharding.get_mesh()
        is_usable = list(mesh.devices.flat) == list(self.mesh.devices) and not mesh.explicit_axes
        if is_usable or mesh.is_multi_process:
            return arrays
        return jax.device_put(arrays, NamedSharding(mesh, PartitionSpec()))

    def _unhashable(self) -> TypeError:
        call = self._call
        name = "the function"
        for position, value in [*call.unmapped(), *zip(call.argnums, call.mapped, strict=True)]:
            try:
                hash(split(value)[1])
            except TypeError:
                name = call.name(position)
        return TypeError(
            f'On backend="devices", all but arrays is static, and {name} is not hashable.\n'
            "Make it a pytree or a frozen dataclass."
        )
