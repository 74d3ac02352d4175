"""Compare two leaves: their types, their shardings and their values."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from ._device_values import belongs_on_device, find_mismatch_on_device
from ._leaves import (
    AnyArray,
    Leaf,
    PyTree,
    contrast,
    is_array,
    is_instance,
    is_key,
    is_numpy,
    is_stored_array,
    same_static,
    short_repr,
)
from ._spec import annotations_of, check_annotation, is_number, leaf_spec
from ._torch import is_tensor, tensor_values
from ._values import find_mismatch, is_numeric


@dataclasses.dataclass(frozen=True)
class Difference:
    """One difference between two trees.

    Attributes:
        path: Where it is, as `jax.tree_util.keystr` writes it. It is empty for the root.
        kind: What differs.
        message: The difference in words.
        max_error: The largest absolute error, for a `"value"` difference between numbers.
    """

    path: str
    kind: Literal["structure", "static", "shape", "dtype", "sharding", "value"]
    message: str
    max_error: float | None = None

    def __str__(self) -> str:
        return f"{self.path or '(root)'}: {self.message}"


class Rules(NamedTuple):
    """The options of `tree_diff`."""

    rtol: float
    atol: float
    containers: bool
    cast: bool


def compare_static(path: str, a: Leaf, b: Leaf) -> Iterator[Difference]:
    if not same_static(a, b):
        yield Difference(path, "static", " vs ".join(contrast(a, b, describe)))


def describe(x: PyTree) -> str:
    if is_array(x) or is_tensor(x) or isinstance(x, jax.ShapeDtypeStruct):
        return f"{x.dtype}[{','.join(map(str, x.shape))}]"
    return short_repr(x)


def children_and_node_data(node: PyTree) -> tuple[list[tuple[Any, Any]], Any]:
    """A node's children with their keys, and its (type, static data), which is None for a leaf."""
    if not jax.tree_util.is_tree_node(type(node)):
        return [], None
    # JAX's `flatten_one_level_with_keys` gives every field of a named tuple the first one's name.
    treedef: Any
    pairs, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    return [(path[0], child) for path, child in pairs], treedef.node_data()


def compare_leaves(path: str, a: Leaf, b: Leaf, rules: Rules) -> Iterator[Difference]:
    # Most leaves are arrays of one type, and to make their specs would take most of the time.
    if is_array(a) and is_array(b) and a.shape and a.shape == b.shape and a.dtype == b.dtype:
        return _compare_values(path, a, b, rules)
    return _compare_by_spec(path, a, b, rules)


def _compare_by_spec(path: str, a: Leaf, b: Leaf, rules: Rules) -> Iterator[Difference]:
    spec_a, spec_b = leaf_spec(a), leaf_spec(b)
    for spec, other in ((spec_a, b), (spec_b, a)):
        if isinstance(spec, jax.ShapeDtypeStruct) and (options := annotations_of(other)):
            wanted = " | ".join(f"{o.dtype.__name__}[{o.dim_str!r}]" for o in options)
            for kind, message in check_annotation(spec, other).items():
                yield Difference(path, kind, f"expected {wanted}: {message}")  # type: ignore[arg-type]
            return
    if not (isinstance(spec_a, jax.ShapeDtypeStruct) and isinstance(spec_b, jax.ShapeDtypeStruct)):
        if {type(a).__name__, type(b).__name__} != {"StringMetadata", "str"}:  # orbax's
            yield from compare_static(path, a, b)
        return

    specs = sum(map(_is_spec, (a, b)))  # how many of the two have no values
    # A checkpoint records neither weak types nor meshes, so those count only for jit's purposes.
    stored = not rules.containers or is_stored_array(a) or is_stored_array(b)
    if stored and specs:
        spec_a, spec_b = _as_stored(spec_a, spec_b), _as_stored(spec_b, spec_a)
    same_shape = spec_a.shape == spec_b.shape
    is_text = all(is_numpy(x) and x.dtype.kind == "U" for x in (a, b))
    casts = rules.cast and is_numeric(spec_a.dtype) and is_numeric(spec_b.dtype)
    same_dtype = is_text or casts or spec_a.dtype == spec_b.dtype
    # A weakly typed scalar is the usual cause of a retrace, so it counts as a difference. A weakly
    # typed array does not: `jnp.full` makes those without the user meaning to.
    compare_weak_types = specs == 2 or not (spec_a.shape or is_numpy(a) or is_numpy(b))
    compare_weak_types &= not (stored or casts or is_tensor(a) or is_tensor(b))
    if not same_shape:
        yield Difference(path, "shape", f"shape {spec_a.shape} vs {spec_b.shape}")
    if not same_dtype or (compare_weak_types and spec_a.weak_type != spec_b.weak_type):
        first, second = (f"{'weak ' * s.weak_type}{s.dtype}" for s in (spec_a, spec_b))
        yield Difference(path, "dtype", f"dtype {first} vs {second}")
    if specs and same_shape and not _same_sharding(spec_a.sharding, spec_b.sharding, spec_a.ndim):
        first, second = str(spec_a.sharding), str(spec_b.sharding)
        if first == second:  # a mesh is shown without its devices
            first, second = (f"{first} on {_device_ids(s.sharding)}" for s in (spec_a, spec_b))
        yield Difference(path, "sharding", f"sharding {first} vs {second}")
    elif specs == 2 and same_shape and not stored:
        first, second = _traced_sharding(a), _traced_sharding(b)
        if first != second:
            yield Difference(path, "sharding", f"jit sees {first} vs {second}")
    if not specs and same_shape and same_dtype:
        yield from _compare_values(path, a, b, rules)


def _is_spec(x: Leaf) -> bool:
    if is_tensor(x):
        return x.is_meta
    return isinstance(x, (jax.ShapeDtypeStruct, jax.core.ShapedArray)) or is_stored_array(x)


def _device_ids(sharding: Any) -> str:
    return f"devices {sharding.mesh.device_ids.tolist()}"


def _as_stored(spec: jax.ShapeDtypeStruct, other: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """A checkpoint holds a typed key as its uint32 data, and a Python number in 64 bits."""
    if jax.dtypes.issubdtype(spec.dtype, jax.dtypes.prng_key) and other.dtype == np.uint32:
        return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(spec.shape, spec.dtype))
    if spec.weak_type and not spec.shape and getattr(other.dtype, "kind", "") == spec.dtype.kind:
        return spec.update(dtype=other.dtype) if other.dtype.itemsize == 8 else spec
    return spec


def _traced_sharding(spec: Leaf) -> str:
    """What of a sharding is part of a traced type: the mesh, its explicit axes and the memory."""
    if not isinstance(spec, jax.core.ShapedArray):
        spec = jax.typeof(jax.ShapeDtypeStruct(spec.shape, np.float32, sharding=spec.sharding))
    mesh, layout = spec.sharding.mesh, spec.sharding.spec
    where = "no mesh" if mesh.empty else f"{mesh} with {layout}"
    return where if spec.memory_space.name == "Device" else f"{where} in {spec.memory_space}"


def _same_sharding(
    a: jax.sharding.Sharding | None, b: jax.sharding.Sharding | None, ndim: int
) -> bool:
    if a is None or b is None:
        return True
    meshes = [s.mesh for s in (a, b) if hasattr(s, "mesh")]
    # jit tells an explicit mesh from an automatic one, even if they place the data alike.
    if len({mesh.explicit_axes for mesh in meshes}) > 1:
        return False
    if any(isinstance(mesh, jax.sharding.AbstractMesh) for mesh in meshes):
        first, second = ((*getattr(s, "spec", ()), *[None] * ndim)[:ndim] for s in (a, b))
        return first == second
    return a.is_equivalent_to(b, ndim)


def _compare_values(path: str, a: Leaf, b: Leaf, rules: Rules) -> Iterator[Difference]:
    if isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        raise TypeError(
            f"tree_diff: tree{path} is being traced, so it has no values to compare.\n"
            "Compare types, with tree_diff(a, tree_spec(b)), or call it outside the transform."
        )
    a, b = _readable(a), _readable(b)
    rtol, atol = rules.rtol, rules.atol
    if is_key(a):
        a, b, rtol, atol = jax.random.key_data(a), jax.random.key_data(b), 0, 0
    if is_number(a) or is_number(b):
        a, b = _as_arrays(a, b)
    if belongs_on_device(a, b):
        found = find_mismatch_on_device(a, b, rtol, atol)
    else:
        x, y = np.asarray(a), np.asarray(b)
        if (_is_masked(a) or _is_masked(b)) and not x.dtype.names:
            mask_a, mask_b = np.ma.getmaskarray(a), np.ma.getmaskarray(b)
            if count := np.count_nonzero(mask_a != mask_b):
                message = f"the masks differ at {count:,} of {x.size:,} places"
                yield Difference(path, "value", message)
            x, y = (np.where(mask_a | mask_b, np.zeros((), z.dtype), z) for z in (x, y))
        found = find_mismatch(x, y, rtol, atol)
    if found is None:
        return
    message = " vs ".join(contrast(found.x, found.y, str))
    if a.ndim:
        index = [int(i) for i in np.unravel_index(found.position, a.shape)]
        message = f"{found.total:,} of {a.size:,} values differ; at {index}, {message}"
    if found.error is not None:
        message += f" (worst error {found.error:.3g})"
    yield Difference(path, "value", message, found.error)


def _readable(leaf: Leaf) -> AnyArray:
    if is_array(leaf):
        return leaf
    if is_tensor(leaf):
        return tensor_values(leaf)
    return leaf[...] if isinstance(leaf, jax.Ref) else leaf


def _is_masked(x: AnyArray) -> bool:
    return is_instance(x, "numpy.ma", "MaskedArray")


def _as_arrays(a: Leaf, b: Leaf) -> list[AnyArray]:
    """Convert the Python numbers. A float rounds to the other side's dtype, as it does in JAX."""
    dtype = next((x.dtype for x in (a, b) if not is_number(x) and x.dtype.kind in "fc"), None)
    if dtype is not None and complex in (type(a), type(b)):
        dtype = np.result_type(dtype, np.complex64)
    try:
        with np.errstate(over="raise"):
            return [np.asarray(x, dtype) if is_number(x) else x for x in (a, b)]
    except FloatingPointError:  # a float that would overflow is compared as it is
        return [np.asarray(x) for x in (a, b)]
