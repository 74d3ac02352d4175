"""What an array's type says: the precision it sums in, and where it lives on a mesh."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import PyTree

from ._compat import Aval, Value

Spec = tuple[Any, ...]
OutSharding = NamedSharding | PartitionSpec | None
# What an id outside the table reads as. With "nan_above", negative ids are padding and read as 0.
Fill = Literal["zero", "nan", "nan_above", "any"]

MAX_ROWS = 2**31 - 1


def is_inexact(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_trainable(leaf: PyTree) -> bool:
    return isinstance(leaf, Array | np.ndarray | np.generic) and is_inexact(leaf.dtype)


def sum_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype to add in. Narrow floats are widened, since in bfloat16 256 + 1 is 256."""
    dtype = np.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).bits < 8:
        # JAX has little arithmetic on integers narrower than a byte.
        return np.dtype(np.int32 if jnp.iinfo(dtype).min else np.uint32)
    return np.dtype(np.float32) if is_inexact(dtype) and dtype.itemsize < 4 else dtype


def widened(x: Array) -> Array:
    """`x`, with narrow floats as float32."""
    return x.astype(sum_dtype(x.dtype)) if is_inexact(x.dtype) else x


def fill_value(dtype: DTypeLike) -> np.ndarray:
    """What `jnp.take` gives for an index out of range."""
    if is_inexact(dtype):
        return np.array(np.nan, dtype)
    if dtype == np.bool_:
        return np.array(True)
    info = jnp.iinfo(dtype)
    return np.array(info.min or info.max, dtype)


def in_range(ids: Any, num_rows: int) -> Any:
    return (ids >= 0) & (ids < num_rows)


def or_sentinel(ids: Array, num_rows: int) -> Array:
    """`num_rows` for every id outside the table. JAX's indexing would wrap a negative one."""
    return jnp.where(in_range(ids, num_rows), ids, np.int32(num_rows))


def trailing(x: Array, ndim: int) -> Array:
    """`x` with axes of size one appended, to broadcast over rows."""
    return lax.expand_dims(x, range(x.ndim, ndim))


def mesh_of(avals: Iterable[Any]) -> AbstractMesh:
    """The first mesh that one of the types names, or else the current mesh."""
    meshes = (aval.sharding.mesh for aval in avals)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def spec_of(x: Value) -> Spec:
    """The explicit mesh axes of each axis of `x`."""
    return spec_of_type(jax.typeof(x))


def spec_of_type(aval: Aval) -> Spec:
    """`spec_of`, given the array's type."""
    spec = aval.sharding.spec.partitions
    return spec + (None,) * (aval.ndim - len(spec))


def axes_in(spec: Sequence[Hashable]) -> tuple[Any, ...]:
    """All the mesh axes that `spec` names, in order."""
    return tuple(name for entry in spec for name in axis_names(entry))


def axis_names(entry: Hashable) -> tuple[Any, ...]:
    """One entry of a `PartitionSpec` as a tuple of mesh axes."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def device_count(entry: Hashable, x: Value) -> int:
    """Into how many parts one entry of a `PartitionSpec` splits an axis, on the mesh of `x`."""
    return math.prod(jax.typeof(x).sharding.mesh.shape[name] for name in axis_names(entry))


def sharding_for(spec: Sequence[Any], *arrays: Value) -> NamedSharding | None:
    """`spec` on the arrays' mesh, if that is explicit. A mesh axis stays where it first occurs."""
    mesh = mesh_of(map(jax.typeof, arrays))
    if not mesh.explicit_axes:
        return None
    entries: list[Any] = []
    for entry in spec:
        used = {name for earlier in entries for name in axis_names(earlier)}
        entries.append(tuple(name for name in axis_names(entry) if name not in used) or None)
    return NamedSharding(mesh, PartitionSpec(*entries))


def reshard(x: Array, spec: Sequence[Any], *others: Value) -> Array:
    """Move `x` to `spec` on an explicit mesh; anywhere else, leave it."""
    sharding = sharding_for(spec, x, *others)
    if sharding is None or tuple(sharding.spec) == spec_of(x):
        return x
    if not isinstance(x, jax.core.Tracer) and isinstance(x.sharding, NamedSharding):
        return jax.device_put(x, x.sharding.update(spec=sharding.spec))
    return jax.sharding.reshard(x, sharding)


def varying(x: Value) -> frozenset[Any]:
    """Inside `shard_map`, the mesh axes along which devices may hold different values of `x`."""
    return jax.typeof(x).manual_axis_type.varying


def vary(x: Array, axes: Iterable[Any]) -> Array:
    """`x`, typed as varying along `axes` too."""
    missing = tuple(sorted(frozenset(axes) - varying(x), key=str))
    return lax.pcast(x, missing, to="varying") if missing else x


def vary_together(*arrays: Array) -> list[Array]:
    """Inside `shard_map`, the operands of a primitive must vary over the same mesh axes."""
    axes = frozenset().union(*map(varying, arrays))
    return [vary(x, axes) for x in arrays]
