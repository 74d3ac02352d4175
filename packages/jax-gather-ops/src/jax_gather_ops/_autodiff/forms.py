"""What the rewrite knows of a value in the backward pass, and how one equation changes that.

That knowledge is the value's form. It is `Sparse` if the value is a sum of scattered rows, `Dense`
if scattered rows went into it but it can no longer be written as rows, and None if no lookup
affects it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from .._backends.portable import split_extras
from .._backends.rows import Rows
from .._compat import Aval, Equation, Value
from .._primitives.gather import bag_of_each_id, scatter
from .._row_lists import all_gather, expand, flatten, on_rows, plain
from .._types import (
    axes_in,
    axis_names,
    is_inexact,
    reshard,
    spec_of,
    spec_of_type,
    sum_dtype,
    vary_together,
)
from .indexing import written_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sparse:
    """The sum of `parts`, each a list of rows, and of the enclosing scan's `carries`."""

    parts: tuple[Rows, ...] = ()
    carries: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Dense:
    """A gradient that a lookup contributes to, but that cannot be written as rows.

    Attributes:
        reason: Why not, as the end of a sentence.
        upstream: Whether the value is only an ingredient of what was indexed, as a layer's weights
            are of its output. Indexing into activations does not make those weights a table.
    """

    reason: str
    upstream: bool = False


Form = Sparse | Dense | None

_UNCHANGED = {"copy", "copy_p", "name", "pvary", "sharding_constraint", "device_put"}


def has_rows(form: Form) -> bool:
    """Whether a lookup's gradient has gone into the value."""
    return isinstance(form, Dense) or (form is not None and bool(form.parts))


def densified(forms: Sequence[Form], reason: str) -> Form:
    """The form of something computed densely from `forms`. The earliest reason stands."""
    earlier = [form for form in forms if isinstance(form, Dense)]
    here = [Dense(reason) for form in forms if isinstance(form, Sparse) and form.parts]
    return min(earlier + here, key=lambda form: form.upstream, default=None)


def describe(eqn: JaxprEqn) -> str:
    """The operation and the user's line, for an error message."""
    place = source_info_util.summarize(eqn.source_info)
    return f"`{eqn.primitive.name}`" + (f" at {place}" if place else "")


def of_scatter(eqn: Equation, args: Sequence[Array]) -> Form:
    """The form of the result of `jgo_scatter`, the transpose of a lookup."""
    params = eqn.params
    if params["batch_dims"]:
        return Dense(f"it is a stack of tables, which vmap maps over in {describe(eqn)}")
    rows, ids, *extras = args
    weights, offsets = split_extras(extras, params["weighted"], params["pool"])
    rows = rows.astype(sum_dtype(params["dtype"]))
    part = Rows(ids, rows)
    if params["pool"] != "none":
        part = _of_bags(ids, rows, weights, offsets)
    return Sparse((as_part(part, eqn.outvars[0].aval),))


def _of_bags(ids: Array, pooled: Array, weights: Array | None, offsets: Array | None) -> Rows:
    """The gradient of bags. It stays factored where that takes fewer rows."""
    if offsets is None:
        part = Rows(ids, jnp.expand_dims(pooled, ids.ndim - 1), jnp.zeros_like(ids), weights)
    else:
        # Offsets that are not valid make the bags NaN, and must not lead to another line's rows.
        sources = bag_of_each_id(offsets, ids.shape[-1]).clip(0, None)
        part = Rows(ids, pooled, reshard(sources, spec_of(ids)), weights)
    leaves, structure = jax.tree.flatten(part)
    part = jax.tree.unflatten(structure, vary_together(*leaves))
    count, bags = ids.shape[-1], part.rows.shape[ids.ndim - 1]
    is_shorter = isinstance(count * bags, int) and 0 < bags < count
    spans_devices = bool(spec_of(ids)[-1])
    return (
        part if is_shorter and not spans_devices and not jnp.iscomplexobj(pooled) else expand(part)
    )


def of_indexing(eqn: Equation, args: Sequence[Value], target: Form) -> Form:
    """The form after plain indexing's transpose writes rows to a value of form `target`."""
    # A scatter adds to its target, but a slice update overwrites it, so that must be all zeros.
    adds = eqn.primitive.name == "scatter-add"
    if isinstance(target, Sparse) and (adds or not (target.parts or target.carries)):
        part = as_part(Rows(*written_rows(eqn, args)), eqn.outvars[0].aval)
        return Sparse((*target.parts, part), target.carries)
    return Dense(f"it is also used densely, besides {describe(eqn)}")


def as_part(part: Rows, table: Aval) -> Rows:
    """The list that stands for `part` in a gradient of the type `table`."""
    row_axes, *row_spec = spec_of_type(table)
    of_ids, num_rows = axes_in(spec_of(part.ids)), table.shape[0]
    if row_axes:
        # The optimiser will send each row to its owner, so no device needs the whole list.
        return flatten(part, row_spec, keep_sharded=set(axis_names(row_axes)) <= set(of_ids))
    if of_ids and isinstance(part.ids.size, int) and part.ids.size > 2 * num_rows:
        # A small replicated table: summing all its rows over the devices sends less than the list.
        ids, rows, *_ = expand(part)
        touched = scatter(jnp.ones_like(ids), ids, num_rows) > 0
        every_id = jnp.where(touched, lax.iota(jnp.int32, num_rows), -1)
        part = Rows(every_id, scatter(rows, ids, num_rows))
    return flatten(part, row_spec)


def of_equation(
    eqn: Equation, args: Sequence[Array], forms: Sequence[Form], origins: Sequence[Any]
) -> list[Form]:
    """The forms of a first-order equation's results. `origins` made its operands."""
    name = eqn.primitive.name
    if name in ("add_any", "add") and _same_shapes(eqn):
        left, right = forms
        if isinstance(left, Sparse) and isinstance(right, Sparse):
            return [Sparse(left.parts + right.parts, left.carries + right.carries)]
        other = origins[0] if left is None else origins[1]
        use = f", in {describe(other)}" if other is not None else ""
        return [densified(forms, f"it is also used densely{use}")]
    if name == "reshard" and isinstance(forms[0], Sparse):
        parts = tuple(_on_mesh(part, eqn.outvars[0].aval) for part in forms[0].parts)
        return [Sparse(parts, forms[0].carries)]
    if name in _UNCHANGED:
        return list(forms)
    if len(eqn.outvars) == 1 and (form := _row_by_row(eqn, args, forms)):
        return [form]
    form = densified(forms, f"it is looked up only after a dense operation, {describe(eqn)}")
    if isinstance(form, Dense) and not _is_elementwise(eqn, forms):
        form = Dense(form.reason, upstream=True)
    return [form] * len(eqn.outvars)


def _is_elementwise(eqn: Equation, forms: Sequence[Form]) -> bool:
    """A guess from the shapes, which decides only what `strict=True` reports."""
    shapes = {var.aval.shape for var, form in zip(eqn.invars, forms, strict=True) if has_rows(form)}
    is_product = eqn.primitive.name in ("dot_general", "conv_general_dilated")
    return not is_product and all({var.aval.shape} == shapes for var in eqn.outvars)


def _on_mesh(part: Rows, table: Aval) -> Rows:
    """Rows that leave an `auto_axes` region must move to the mesh outside it."""
    mesh = table.sharding.mesh
    if jax.typeof(part.rows).sharding.mesh in (mesh, jax.sharding.AbstractMesh((), ())):
        return part
    with jax.sharding.use_abstract_mesh(jax.typeof(part.rows).sharding.mesh):
        ids, rows, *_ = plain(part)
    row_axes, *row_spec = spec_of_type(table)
    devices = math.prod(mesh.shape[name] for name in axis_names(row_axes))
    listed = None if len(ids) % devices else row_axes
    with jax.sharding.use_abstract_mesh(mesh):
        return Rows(*jax.sharding.reshard((ids, rows), (jax.P(listed), jax.P(listed, *row_spec))))


def _same_shapes(eqn: Equation) -> bool:
    return eqn.invars[0].aval.shape == eqn.invars[1].aval.shape


def _row_by_row(eqn: Equation, args: Sequence[Array], forms: Sequence[Form]) -> Form:
    """Linear operations that can be applied to the touched rows alone."""
    name, out = eqn.primitive.name, eqn.outvars[0].aval
    side = int(name == "mul" and has_rows(forms[1]))
    form = forms[side] if forms else None
    if not isinstance(form, Sparse) or form.carries or not is_inexact(out.dtype):
        return None
    if not form.parts:
        return form if name in ("broadcast_in_dim", "convert_element_type") else None
    dtype, shape = sum_dtype(out.dtype), eqn.invars[side].aval.shape

    def each(fn: Callable[[Array], Array]) -> Sparse:
        return Sparse(tuple(on_rows(fn, part) for part in form.parts))

    if name == "convert_element_type":
        return each(lambda rows: (rows if dtype.kind == "c" else rows.real).astype(dtype))
    if name == "neg":
        return each(jnp.negative)
    if name in ("mul", "div") and jnp.ndim(args[1 - side]) == 0:
        factor = jnp.asarray(args[1 - side]).astype(dtype)
        return each(lambda rows: rows * factor if name == "mul" else rows / factor)
    if name == "reshape" and eqn.params["dimensions"] is None and out.shape[:1] == shape[:1]:
        return each(lambda rows: rows.reshape(rows.shape[0], *out.shape[1:]))
    if name == "transpose" and eqn.params["permutation"][0] == 0:
        return each(lambda rows: rows.transpose(eqn.params["permutation"]))
    if name in ("psum", "psum_invariant") and not eqn.params.get("axis_index_groups"):
        axes = eqn.params["axes"]
        if not any(isinstance(axis, int) for axis in axes):
            return Sparse(tuple(all_gather(part, axes) for part in form.parts))
    return None
