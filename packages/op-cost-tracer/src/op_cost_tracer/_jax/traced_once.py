"""Trace each kernel of a built-in model once, for all the meshes and policies that run it.

`jax.jit` would trace it again for every mesh. And each of JAX's passes over a layer, of which its
gradient takes about six, would visit all of the kernel's equations. Here the kernel is one
equation, which holds a jaxpr that belongs to no mesh. It can be costed, but not run or
differentiated, so it belongs inside the rules of a `custom_vjp`, or where nothing has a gradient.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import partial_eval

from op_cost_tracer._jax._compat import open_jaxpr, plain_jaxpr

Traces = dict[Hashable, Any]
_traces: ContextVar[Traces | None] = ContextVar("traces", default=None)
_call = Primitive("traced_once")
_call.multiple_results = True


@contextlib.contextmanager
def sharing(traces: Traces) -> Iterator[None]:
    """Within this block, `traced_once` keeps its traces here. Outside it, that is a plain call."""
    token = _traces.set(traces)
    try:
        yield
    finally:
        _traces.reset(token)


def traced_once(fn: Callable[..., Any], /, *arrays: Any, **static: Hashable) -> Any:
    """`fn(*arrays, **static)`, where `fn` depends on nothing else, and holds no constant array."""
    traces = _traces.get()
    if traces is None:
        return fn(*arrays, **static)
    leaves, tree = jax.tree.flatten(arrays)
    types = tuple((t.shape, t.dtype, t.weak_type) for t in map(jax.typeof, leaves))
    key = fn, tree, types, *static.items()
    if key not in traces:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            shapes = [jax.ShapeDtypeStruct(s, dtype, weak_type=weak) for s, dtype, weak in types]
            traced = jax.jit(functools.partial(fn, **static)).trace(
                *jax.tree.unflatten(tree, shapes)
            )
        traces[key] = plain_jaxpr(traced), traced.out_tree
    jaxpr, results = traces[key]
    return results.unflatten(_call.bind(*leaves, jaxpr=jaxpr))


@_call.def_abstract_eval
def _result_types(*_: object, jaxpr: ClosedJaxpr) -> list[jax.core.ShapedArray]:
    """Made anew, so that they belong to the caller's mesh."""
    results: Any = jaxpr.out_avals
    return [jax.core.ShapedArray(t.shape, t.dtype, weak_type=t.weak_type) for t in results]


def _without_unused(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Drop the work whose results nothing reads, such as the gradient of a frozen weight."""
    eqn = rest[-1]  # JAX 0.12 passes one more argument before it
    jaxpr, consts = open_jaxpr(eqn.params["jaxpr"])
    pruned, read = partial_eval.dce_jaxpr(jaxpr, used)
    if not any(used):
        return read, None
    return read, eqn.replace(
        invars=[var for var, is_read in zip(eqn.invars, read, strict=True) if is_read],
        outvars=[var for var, is_used in zip(eqn.outvars, used, strict=True) if is_used],
        params={"jaxpr": ClosedJaxpr(pruned, consts)},
    )


partial_eval.dce_rules[_call] = _without_unused
