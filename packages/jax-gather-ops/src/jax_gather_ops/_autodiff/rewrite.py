"""Run a backward pass, and beside each table's gradient compute the same gradient as rows.

Nothing is taken out here: dead-code elimination drops the dense values that the rows replace.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.sharding import PartitionSpec

from .. import _compat
from .._backends.rows import Rows
from .._compat import Aval, Equation, Value
from .._primitives.gather import scatter_p
from .._row_lists import concatenate, flatten, plain
from .._types import axis_names, in_range, reshard, spec_of, spec_of_type, vary, vary_together
from .forms import (
    Dense,
    Form,
    Sparse,
    densified,
    describe,
    has_rows,
    of_equation,
    of_indexing,
    of_scatter,
)
from .indexing import writes_rows
from .interpreter import CALLS, evaluate

Result = tuple[list[Any], list[Form]]


def run(
    closed: ClosedJaxpr, args: Sequence[Value], forms: Sequence[Form], indexing: bool
) -> Result:
    """Evaluate a jaxpr whose inputs have `forms`, and return its outputs and their forms.

    With `indexing`, the transposes of plain row gathers count as lookups too.
    """
    origins = {var: eqn for eqn in _compat.open_jaxpr(closed)[0].eqns for var in eqn.outvars}

    def rule(eqn: JaxprEqn, args: list[Value], forms: list[Form]) -> Result:
        made_by = [None if isinstance(v, Literal) else origins.get(v) for v in eqn.invars]
        return _equation(eqn, args, forms, made_by, indexing)

    of_literal = lambda value: None if np.any(value) else Sparse()
    return evaluate(closed, args, forms, rule, of_literal)


def _table_sizes(eqns: Sequence[Equation], indexing: bool) -> set[int]:
    """The row counts of the tables whose lookups are transposed here, at any depth."""
    sizes = set()
    for eqn in eqns:
        if eqn.primitive is scatter_p and eqn.params["transposed"]:
            sizes.add(eqn.params["num_rows"])
        elif indexing and writes_rows(eqn):
            sizes.add(eqn.invars[0].aval.shape[0])
        for inner in jaxprs_in_params(eqn.params):
            sizes |= _table_sizes(inner.eqns, indexing)
    return sizes


def _equation(
    eqn: JaxprEqn,
    args: list[Value],
    forms: list[Form],
    origins: list[JaxprEqn | None],
    indexing: bool,
) -> Result:
    sizes = _table_sizes([eqn], indexing)
    # `lax.platform_dependent` is a cond that `lax.switch` cannot rebuild.
    rule = None if _compat.is_platform_dependent(eqn) else _RULES.get(eqn.primitive.name)
    if rule and (sizes or any(map(has_rows, forms))):
        return rule(eqn, args, forms, indexing)
    outs = _compat.bind(eqn, args)
    if not sizes:
        return outs, of_equation(eqn, args, forms, origins)
    if eqn.primitive is scatter_p:
        return outs, [of_scatter(eqn, [jnp.asarray(arg) for arg in args])]
    if writes_rows(eqn):
        return outs, [of_indexing(eqn, args, forms[0])]
    hidden = Dense(f"it is looked up inside {describe(eqn)}, where rows cannot be collected")
    return outs, [hidden if sizes & set(out.shape[:1]) else None for out in outs]


def _call(eqn: JaxprEqn, args: list[Value], forms: list[Form], indexing: bool) -> Result:
    return run(_compat.called_jaxpr(eqn), args, forms, indexing)


def _remat(eqn: JaxprEqn, args: list[Value], forms: list[Form], indexing: bool) -> Result:
    """Inline the body, behind the barrier that keeps XLA from reusing the forward pass's values."""
    groups: dict[Hashable, list[int]] = {}
    for i in _compat.remat_barrier_operands(eqn):
        if forms[i] is None:
            # One barrier for all would make its operands vary over the same mesh axes.
            groups.setdefault(jax.typeof(args[i]).manual_axis_type, []).append(i)
    for group in groups.values():
        for i, arg in zip(group, lax.optimization_barrier([args[i] for i in group]), strict=True):
            args[i] = arg
    return _call(eqn, args, forms, indexing)


def _entering(eqn: JaxprEqn, forms: Sequence[Form]) -> list[Form]:
    """The forms of operands as a body sees them: rows made outside it cannot be passed in."""
    return [densified([form], f"it is computed before {describe(eqn)}") for form in forms]


def _scan(eqn: JaxprEqn, args: list[Value], forms: list[Form], indexing: bool) -> Result:
    """A carry that only accumulates scattered rows becomes the stack of each step's rows."""
    start, count = _compat.scan_counts(eqn.params)
    end = start + count
    inner = _entering(eqn, forms)
    for i, form in enumerate(forms[start:end]):
        inner[start + i] = Sparse(carries=(i,)) if isinstance(form, Sparse) else form

    def step(carry: list[Any], xs: list[Any]) -> Any:
        outs, found = run(eqn.params["jaxpr"], [*args[:start], *carry, *xs], inner, indexing)
        return outs[:count], (outs[count:], found)

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    with jax.disable_jit(False):
        carry, (ys, found) = lax.scan(step, args[start:end], args[end:], **options)

    out_forms: list[Form] = []
    for i, (before, form) in enumerate(zip(forms[start:end], found, strict=False)):
        if isinstance(before, Sparse) and isinstance(form, Sparse) and form.carries == (i,):
            out_forms.append(
                Sparse(before.parts + _as_lists(form, keep_sharded=True).parts, before.carries)
            )
        else:
            reason = f"it is changed or used densely in {describe(eqn)}"
            out_forms.append(densified([form, before], reason))
    reason = f"it is a stack of tables, one for each step of {describe(eqn)}"
    return [*carry, *ys], out_forms + [densified([form], reason) for form in found[count:]]


def _joined(form: Form) -> Form:
    """`form` as one plain list, so that lists from different branches differ only in length."""
    if isinstance(form, Sparse) and form.parts:
        return Sparse((concatenate([*map(plain, form.parts)]),))
    return form


def _cond(eqn: JaxprEqn, args: list[Value], forms: list[Form], indexing: bool) -> Result:
    """Every branch gives as many rows as the longest, padded with ids outside the table."""
    branches, inner = eqn.params["branches"], _entering(eqn, forms[1:])

    def types_of_forms(branch: ClosedJaxpr) -> list[Any]:
        probe = lambda: [*map(_joined, run(branch, args[1:], inner, indexing)[1])]
        traced, shapes = jax.make_jaxpr(probe, return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(shapes), traced.out_avals)

    by_output = list(zip(*map(types_of_forms, branches), strict=True))
    longest = {
        i: max((part for form in options for part in form.parts), key=lambda part: part.ids.shape)
        for i, options in enumerate(by_output)
        if all(isinstance(form, Sparse) for form in options) and any(map(has_rows, options))
    }

    def padded(branch: ClosedJaxpr) -> Any:
        outs, found = run(branch, args[1:], inner, indexing)
        return outs, {i: _pad(_joined(found[i]), longest[i], outs[i].shape[0]) for i in longest}

    outs, parts = lax.switch(args[0], [functools.partial(padded, branch) for branch in branches])
    reason = f"it is also used densely, in a branch of {describe(eqn)}"
    return outs, [
        Sparse((parts[i],)) if i in parts else densified(options, reason)
        for i, options in enumerate(by_output)
    ]


def _pad(form: Any, types: Any, num_rows: int) -> Rows:
    """A joined `form` as one list of these `types`."""
    parts = [*form.parts]
    # Lists that are sharded differently may not divide evenly, so they are padded whole.
    alike = all(spec_of(part.ids) == spec_of_type(types.ids) for part in parts)
    if not alike:
        parts = [flatten(part, spec_of(part.rows)[1:]) for part in parts]
    missing = types.ids.shape[0] - sum(len(part.ids) for part in parts)

    def filler(aval: Aval, value: int) -> Array:
        x, spec = jnp.full((missing, *aval.shape[1:]), value, aval.dtype), spec_of_type(aval)
        return vary(reshard(x, spec if alike else (None, *spec[1:])), aval.manual_axis_type.varying)

    if missing or not parts:
        parts.append(Rows(filler(types.ids, num_rows), filler(types.rows, 0)))
    return jax.tree.map(
        lambda x, aval: vary(reshard(x, spec_of_type(aval)), aval.manual_axis_type.varying),
        concatenate(parts),
        types,
    )


def _shard_map(eqn: JaxprEqn, args: list[Value], forms: list[Form], indexing: bool) -> Result:
    """Collect each device's rows, with their ids made relative to the whole table."""
    specs = [spec.partitions for spec in eqn.params["out_specs"]]
    row_axes = [axis_names(spec[0]) if spec else () for spec in specs]

    def leaving(i: int, shard: Array, form: Form) -> Form:
        if any(specs[i][1:]) or eqn.params["out_specs"][i].unreduced:
            return densified([form], f"it is split by columns, or unreduced, in {describe(eqn)}")
        if not (row_axes[i] and isinstance(form, Sparse) and form.parts):
            return form
        part = jax.tree.map(lambda x: vary(x, row_axes[i]), concatenate(form.parts))
        ids, first = vary_together(part.ids, lax.axis_index(row_axes[i]) * len(shard))
        return Sparse((part._replace(ids=jnp.where(in_range(ids, len(shard)), ids + first, -1)),))

    def body(*shards: Array) -> Result:
        outs, found = run(eqn.params["jaxpr"], shards, _entering(eqn, forms), indexing)
        return outs, [*map(leaving, range(len(outs)), outs, found)]

    outs, found = jax.shard_map(
        body,
        out_specs=([*eqn.params["out_specs"]], [PartitionSpec(axes or None) for axes in row_axes]),
        **_compat.shard_map_options(eqn),
    )(*args)
    return outs, [_as_lists(form) for form in found]


def _as_lists(form: Form, keep_sharded: bool = False) -> Any:
    """`form` with each part flattened to one list."""
    if not isinstance(form, Sparse):
        return form
    parts = tuple(
        flatten(part, spec_of(part.rows)[part.ids.ndim :], keep_sharded=keep_sharded)
        for part in form.parts
    )
    return Sparse(parts, form.carries)


_RULES = {
    **dict.fromkeys(CALLS, _call),
    "remat2": _remat,
    "scan": _scan,
    "cond": _cond,
    "shard_map": _shard_map,
}
