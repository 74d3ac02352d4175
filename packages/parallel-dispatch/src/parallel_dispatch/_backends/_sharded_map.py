"""The compiled program of the devices backend: each device loops over its share of the items.

Equinox, and so lineax, optimistix and diffrax, fail when they are traced inside `shard_map`: they
compare `ShapeDtypeStruct`s, which there differ in their mesh. So one device's loop is traced
outside it, and only the finished jaxpr is replayed inside.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from pytree_types import Static, tree_pad, tree_unstack

from .._arrays import REGISTER, PyTree, is_array, on_this_host
from .._reach import Guarded, Own
from .._run import bind

AXIS = "parallel_dispatch"

Arrays = list[Any]
AnyMesh = Mesh | AbstractMesh  # the items are split over all of its axes
Skeleton = tuple[Any, tuple[Any, ...]]  # a tree's structure, and its leaves with None for arrays
Program = Callable[[Arrays, Arrays], Arrays]  # takes the shared arrays and the mapped ones


class Signature(NamedTuple):
    """Everything but the arrays that determines the program, and so its key in jit's cache."""

    shared: Skeleton  # of the function and the shared arguments
    mapped: Skeleton  # of the mapped arguments and the indices
    argnums: tuple[int, ...]
    vectorize: bool | int
    is_transformed: bool  # whether the map is under jit, grad or vmap
    captured: Hashable


def split(tree: PyTree) -> tuple[Arrays, Skeleton]:
    """A tree's arrays, and all the rest of it."""
    leaves, treedef = jax.tree.flatten(tree)
    rest = tuple(None if is_array(leaf) else leaf for leaf in leaves)
    return [leaf for leaf in leaves if is_array(leaf)], (treedef, rest)


def merge(arrays: Sequence[Any], skeleton: Skeleton) -> PyTree:
    """The inverse of `split`."""
    treedef, rest = skeleton
    supply = iter(arrays)
    return jax.tree.unflatten(treedef, [next(supply) if x is None else x for x in rest])


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def sharded_map(
    shared: Arrays, mapped: Arrays, static: Static[Signature], mesh: AnyMesh, count: int
) -> tuple[Arrays, Static[Skeleton]]:
    """Run `count` items, and return the arrays and the skeleton of the stacked results."""
    signature = static.value
    is_nested = _is_on_one_device()
    length = count + -count % mesh.size
    skeletons = []

    def one_item(shared: Arrays, row: Arrays) -> Arrays:
        # Through tree_unstack, which knows what losing an axis means for each kind of tree.
        batch = merge([x[None] for x in row], signature.mapped)
        item, index = tree_unstack(batch)[0] if row else batch
        f, arguments = merge(shared, signature.shared)  # here, as nnx ties a module to its trace
        result = bind(Guarded(f, Own()), signature.argnums, lambda: arguments)(index, tuple(item))
        as_array = lambda x: jnp.asarray(x) if isinstance(x, (int, float, complex)) else x
        arrays, skeleton = split(jax.tree.map(as_array, result))
        skeletons.append(skeleton)
        return arrays

    def one_device(shared: Arrays, mapped: Arrays) -> Arrays:
        one = functools.partial(one_item, shared)
        if not mapped:
            rows = length if is_nested else length // mesh.size
            return jax.lax.map(lambda _: one([]), jnp.arange(rows))
        if signature.vectorize is True:
            return jax.vmap(one)(mapped)
        return jax.lax.map(one, mapped, batch_size=signature.vectorize or None)

    # Padding repeats a real item: zeros could loop for ever, or put NaN in a gradient.
    if length > count and mesh.explicit_axes:  # which allow no padding of a sharded dimension
        mapped = jax.sharding.reshard(mapped, PartitionSpec())
    mapped = [tree_pad(x, length) for x in mapped]
    if is_nested:
        out = one_device(shared, mapped)
    else:
        out = _on_every_device(one_device, shared, mapped, mesh, signature.is_transformed)
    try:
        return [x[:count] for x in out], Static(skeletons[-1])
    except TypeError as error:
        raise TypeError(
            f'On backend="devices", the result must be a pytree of arrays and hashable values, but '
            f"it holds {[x for x in skeletons[-1][1] if x is not None]}.\n{REGISTER}"
        ) from error


def _is_on_one_device() -> bool:
    """Whether this map is inside another, or inside a `shard_map`, and so has a single device."""
    try:
        return bool(jax.sharding.get_abstract_mesh().manual_axes or jax.lax.axis_size(AXIS))
    except NameError:
        return False


def _on_every_device(
    one_device: Program, shared: Arrays, mapped: Arrays, mesh: AnyMesh, is_transformed: bool
) -> Arrays:
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        traced = jax.make_jaxpr(one_device, axis_env=[(AXIS, mesh.size)])(
            [_spec(x, x.shape) for x in shared],
            [_spec(x, (len(x) // mesh.size, *x.shape[1:])) for x in mapped],
        )
    # Tracers that the function closes over become arguments, so that they have derivatives.
    constants = [on_this_host(x) for x in traced.consts]
    tracers = [x for x in constants if isinstance(x, jax.core.Tracer)]

    def replay(shared: Arrays, mapped: Arrays) -> Arrays:
        supply = iter(shared)
        filled = [next(supply) if isinstance(x, jax.core.Tracer) else x for x in constants]
        return jax.core.eval_jaxpr(traced.jaxpr, filled, *supply, *mapped)

    def run(shared: Arrays, mapped: Arrays) -> Arrays:
        auto_mesh = jax.sharding.get_abstract_mesh() if mesh.explicit_axes else mesh
        # Unchecked, so that a loop may start from a constant and carry values of its own item.
        specs = PartitionSpec(), PartitionSpec(mesh.axis_names)
        program: Program = jax.shard_map(
            replay, mesh=auto_mesh, in_specs=specs, out_specs=specs[1], check_vma=False
        )
        if (is_transformed or tracers) and not traced.effects:  # custom_jvp refuses some effects
            program = _with_derivative(program, [program, _with_vmap(replay, auto_mesh)])
        return program(shared, mapped)

    if not mesh.explicit_axes:
        return run([*tracers, *shared], mapped)

    def run_on_auto_axes(shared: Arrays, mapped: Arrays) -> Arrays:
        whole = PartitionSpec()
        program = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=whole)
        return program(on_context_mesh(shared), on_context_mesh(mapped))

    # The types of arrays in a closure name the explicit mesh, and so do those in the function's
    # jaxpr. JAX can run that inside a `shard_map`, where the mesh is another, but not transpose it.
    has_mesh = tracers or any(not jax.typeof(x).sharding.mesh.empty for x in traced.consts)
    other = None
    if has_mesh and not traced.effects:
        other = _trace_on_explicit_mesh(one_device, shared, mapped, mesh, traced.consts)
    if other is None:
        return run_on_auto_axes([*tracers, *shared], mapped)
    first, count = len(other.consts), len(other.consts) + len(tracers)
    return _with_derivative(
        lambda xs, mapped: run_on_auto_axes(xs[first:], mapped),
        [lambda xs, mapped: jax.core.eval_jaxpr(other.jaxpr, xs[:first], *xs[count:], *mapped)],
    )([*other.consts, *tracers, *shared], mapped)


def on_context_mesh(arrays: Arrays) -> Arrays:
    """An array that is on no mesh yet would get its gradient on the one with automatic axes."""
    return [jax.sharding.reshard(x, jax.typeof(x).sharding.spec) for x in arrays]


def _trace_on_explicit_mesh(
    one_device: Program, shared: Arrays, mapped: Arrays, mesh: AnyMesh, closed_over: Arrays
) -> ClosedJaxpr | None:
    """The map as a `vmap` over the devices, or None if the function cannot run on the mesh."""
    reshard, whole = jax.sharding.reshard, PartitionSpec()

    def program(spec: PartitionSpec, shared: Arrays, mapped: Arrays) -> Arrays:
        shared, mapped = reshard((shared, mapped), whole)
        mapped = [x.reshape(mesh.size, len(x) // mesh.size, *x.shape[1:]) for x in mapped]
        batched = jax.vmap(one_device, (None, 0), axis_name=AXIS, axis_size=mesh.size)
        out = reshard(batched(shared, reshard(mapped, spec)), whole)
        return [x.reshape(mesh.size * x.shape[1], *x.shape[2:]) for x in out]

    # No value can be sharded twice over one axis, so the items take those that the closure leaves.
    taken = jax.tree.leaves([tuple(jax.typeof(x).sharding.spec) for x in closed_over])
    free = tuple(axis for axis in mesh.explicit_axes if axis not in taken)
    # JAX cannot batch some uses of `cond` over a sharded axis, so the second try has none.
    for spec in (PartitionSpec(free or None), whole):
        with contextlib.suppress(Exception):
            return jax.make_jaxpr(functools.partial(program, spec))(shared, mapped)
    return None


def _with_vmap(one_device: Program, mesh: AnyMesh) -> Program:
    """The same program, as a `vmap` over the devices that the compiler partitions.

    It can be slower, since under `vmap` a loop on one device waits for those on the others.
    """

    def by_device(x: jax.Array) -> jax.Array:
        x = x.reshape(mesh.size, len(x) // mesh.size, *x.shape[1:])
        sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        return jax.lax.with_sharding_constraint(x, sharding)

    def program(shared: Arrays, mapped: Arrays) -> Arrays:
        batched = jax.vmap(one_device, (None, 0), axis_name=AXIS, axis_size=mesh.size)
        out = batched(shared, list(map(by_device, mapped)))
        return [x.reshape(mesh.size * x.shape[1], *x.shape[2:]) for x in out]

    return program


def _with_derivative(program: Program, choices: Sequence[Program]) -> Program:
    """`program`, differentiated through the first of these equal ones that can be lowered.

    A gradient of the whole map runs the libraries' derivative rules inside `shard_map`, where they
    fail just as their functions do.
    """

    def jvp(primals: tuple[Arrays, Arrays], tangents: tuple[Arrays, Arrays]) -> Any:
        inputs, shared_count = [*primals[0], *primals[1]], len(primals[0])
        moving = {
            i: tangent
            for i, tangent in enumerate([*tangents[0], *tangents[1]])
            if not isinstance(tangent, SymbolicZero)
        }

        def call(f: Program, inputs: Arrays, moved: dict[int, jax.Array]) -> Arrays:
            values = [moved.get(i, x) for i, x in enumerate(inputs)]
            return f(values[:shared_count], values[shared_count:])

        def forward(f: Program, inputs: Arrays, directions: dict[int, Any] | None = None) -> Any:
            point = {i: inputs[i] for i in moving}
            return jax.jvp(lambda x: call(f, inputs, x), (point,), (directions or point,))

        def backward(f: Program, inputs: Arrays) -> Any:
            def floats(moved: dict[int, jax.Array]) -> Arrays:
                return [x for x in call(f, inputs, moved) if jnp.issubdtype(x.dtype, jnp.inexact)]

            out, pull_back = jax.vjp(floats, {i: inputs[i] for i in moving})
            return pull_back(out)

        # A while loop has no backward derivative in any program, and needs only the forward one.
        tries = [*((backward, f) for f in choices), *((forward, f) for f in choices[:-1])]
        for derivative, f in tries if len(choices) > 1 else []:
            if _can_lower(functools.partial(derivative, f), inputs):
                return forward(f, inputs, moving)
        return forward(choices[-1], inputs, moving)

    wrapped = jax.custom_jvp(lambda shared, mapped: program(shared, mapped))
    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped


def _can_lower(f: Callable[[Arrays], object], arguments: Arrays) -> bool:
    try:
        jax.jit(f).lower([_spec(x, x.shape) for x in arguments])
    except Exception:
        return False
    return True


def _spec(x: jax.Array, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    """An array's type with another shape, and with no mesh."""
    return jax.ShapeDtypeStruct(shape, x.dtype, weak_type=jax.typeof(x).weak_type)
