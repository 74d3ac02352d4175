"""`sparse_grad` and `sparse_value_and_grad`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr
from jaxtyping import PyTree

from .. import _compat
from .._primitives.after import depending_on
from .._row_grad import Gradient, from_rows
from .._row_lists import concatenate
from .._types import in_range, is_trainable, or_sentinel, trailing, varying
from . import rewrite
from .fast_reads import with_fast_reads
from .forms import Dense, Sparse


class DenseGradientError(ValueError):
    """With `strict=True`, a leaf that is read as a table would get a dense gradient."""


def sparse_value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    strict: bool = False,
    indexing: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """As `jax.value_and_grad`, but a leaf read only by `lookup` or `bag` gets a `RowGrad`.

    Args:
        fun: Returns a real scalar, or with `has_aux` a pair of that and anything else.
        argnums: Which positional arguments to differentiate. They may be any pytrees, such as whole
            models: leaves that are not float arrays get None.
        has_aux: Whether `fun` returns a pair.
        strict: Raise if a table would get a dense gradient, because it is also used in another way,
            or is indexed plainly while `indexing` is off.
        indexing: Also give a `RowGrad` to a leaf that is read only by plain row gathers:
            `table[ids]`, `jnp.take`, or the embedding layers of flax and equinox. Negative and
            out-of-range ids keep JAX's own meaning.

    Returns:
        A function with the arguments of `fun` that returns `(value, gradients)`.

    Raises:
        TypeError: From the call, if `fun` does not return a real scalar.
        DenseGradientError: From the call, with `strict=True`. It names the leaf and the reason.

    >>> from jax_gather_ops import lookup
    >>> loss = lambda table, ids: lookup(table, ids).sum()
    >>> value, grad = sparse_value_and_grad(loss)(jnp.ones((1000, 2)), jnp.array([7, 3]))
    >>> grad.ids.tolist(), grad.rows.tolist()
    ([7, 3], [[1.0, 1.0], [1.0, 1.0]])
    """
    return differentiate(fun, argnums, has_aux, strict, indexing, returns_loss=True)


def sparse_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    strict: bool = False,
    indexing: bool = False,
) -> Callable[..., Any]:
    """As `jax.grad`, but a leaf read only by `lookup` or `bag` gets a `RowGrad`.

    Args:
        fun: Returns a real scalar, or with `has_aux` a pair of that and anything else.
        argnums: Which positional arguments to differentiate. They may be any pytrees, such as whole
            models: leaves that are not float arrays get None.
        has_aux: Whether `fun` returns a pair.
        strict: Raise if a table would get a dense gradient, because it is also used in another way,
            or is indexed plainly while `indexing` is off.
        indexing: Also give a `RowGrad` to a leaf that is read only by plain row gathers:
            `table[ids]`, `jnp.take`, or the embedding layers of flax and equinox. Negative and
            out-of-range ids keep JAX's own meaning.

    Returns:
        A function with the arguments of `fun` that returns the gradients, or with `has_aux` the
        pair `(gradients, aux)`.

    Raises:
        TypeError: From the call, if `fun` does not return a real scalar.
        DenseGradientError: From the call, with `strict=True`. It names the leaf and the reason.

    >>> loss = lambda table: table[jnp.array([7, -1])].sum()
    >>> sparse_grad(loss, indexing=True)(jnp.ones((1000, 2))).ids.tolist()
    [7, 999]
    """
    return differentiate(fun, argnums, has_aux, strict, indexing, returns_loss=False)


def differentiate(
    fun: Callable[..., Any],
    argnums: int | Sequence[int],
    has_aux: bool,
    strict: bool,
    indexing: bool,
    returns_loss: bool,
    name_leaf: Callable[[tuple[Any, ...]], str] | None = None,
) -> Callable[..., Any]:
    """Both public functions. `name_leaf` turns a path in an argument into its name in errors."""
    if not callable(fun):
        raise TypeError(f"sparse_grad: fun must be a function, but is {fun!r}.")
    several = isinstance(argnums, Sequence)
    wanted = [*map(operator.index, argnums if isinstance(argnums, Sequence) else [argnums])]

    @functools.wraps(fun)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        positions = positions_of(wanted, len(args))
        paths, structure = jax.tree.flatten_with_path([args[i] for i in positions])
        leaves = [leaf for _, leaf in paths]
        trained = [i for i, leaf in enumerate(leaves) if is_trainable(leaf)]

        def rebuild(base: Sequence[Any], values: Sequence[Any]) -> list[Any]:
            new = dict(zip(trained, values, strict=True))
            return jax.tree.unflatten(structure, [new.get(i, leaf) for i, leaf in enumerate(base)])

        def of_floats(*floats: Array) -> tuple[Array, Any]:
            new = dict(zip(positions, rebuild(leaves, floats), strict=True))
            out = fun(*(new.get(i, arg) for i, arg in enumerate(args)), **kwargs)
            return loss_and_aux(out, has_aux)

        def name(i: int) -> str:
            first, *rest = paths[trained[i]][0]
            if name_leaf:
                return name_leaf(tuple(rest))
            return f"args[{positions[first.idx]}]{jax.tree_util.keystr(tuple(rest))}"

        def both_passes(*floats: Array) -> tuple[Array, Any, list[Gradient]]:
            loss, pullback, aux = jax.vjp(of_floats, *floats, has_aux=True)
            # Only the backward pass is traced, so the loss may use Python control flow.
            backward = jax.make_jaxpr(pullback)(jnp.ones_like(loss))
            if strict:
                _refuse_dense_tables(backward, loss, indexing, name)
            return loss, aux, _row_gradients(backward, loss, indexing, returns_loss)

        floats = [leaves[i] for i in trained]
        loss, aux, flat = with_fast_reads(both_passes, floats) if indexing else both_passes(*floats)
        trees = rebuild([None] * len(leaves), flat)
        grads = tuple(trees) if several else trees[0]
        if returns_loss:
            return (loss, aux) if has_aux else loss, grads
        return (grads, aux) if has_aux else grads

    return differentiated


def positions_of(argnums: list[int], count: int) -> list[int]:
    """`argnums` as positions among `count` arguments, checked."""
    if any(not -count <= i < count for i in argnums):
        raise TypeError(
            f"sparse_grad: argnums is {argnums}, but the call has {count} positional arguments. "
            "Pass the arguments to differentiate by position."
        )
    positions = [i % count for i in argnums]
    if len(set(positions)) < len(positions):
        raise ValueError(f"sparse_grad: argnums is {argnums}, which names an argument twice.")
    return positions


def loss_and_aux(out: PyTree, has_aux: bool) -> tuple[Array, Any]:
    """What the loss function returned, as a checked scalar and the rest."""
    if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError(
            "sparse_grad: with has_aux=True the function must return (loss, aux), "
            f"but it returned {type(out).__name__}."
        )
    loss, aux = out if has_aux else (out, None)
    is_array = is_trainable(loss) or isinstance(loss, Array | float)
    if not is_array or jnp.ndim(loss) or not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        raise TypeError(
            "sparse_grad: the loss must be a real scalar, but is "
            f"{jax.typeof(loss).str_short() if is_array else type(loss).__name__}. "
            "Reduce it with sum or mean, and return anything else with has_aux=True."
        )
    return jnp.asarray(loss), aux


def _refuse_dense_tables(
    backward: ClosedJaxpr, loss: Array, indexing: bool, name: Callable[[int], str]
) -> None:
    """Raise `DenseGradientError` for the first leaf that is read as a table but gets no rows."""

    def check(seed: Array) -> None:
        grads, by_lookup = rewrite.run(backward, [seed], [None], indexing=False)
        _, by_any_read = rewrite.run(backward, [seed], [None], indexing=True)
        for i, (grad, without, form) in enumerate(zip(grads, by_lookup, by_any_read, strict=True)):
            fix = "Read it only by rows, or pass strict=False."
            if isinstance(form, Dense) and (isinstance(without, Dense) or not form.upstream):
                reason = (without if isinstance(without, Dense) and not indexing else form).reason
            elif isinstance(form, Sparse) and form.parts and not indexing:
                if isinstance(without, Sparse) and without.parts:
                    continue
                reason = "it is read by plain indexing"
                fix = "Pass indexing=True, or read it with lookup or bag."
            else:
                continue
            raise DenseGradientError(
                f"sparse_grad: {name(i)} gets a dense gradient of shape {grad.shape}, because "
                f"{reason}. {fix}"
            )

    jax.make_jaxpr(check)(jnp.ones_like(loss))


def _row_gradients(
    backward: ClosedJaxpr, loss: Array, indexing: bool, returns_loss: bool
) -> list[Gradient]:
    """Run the backward pass, giving a `RowGrad` in place of each gradient that can be one."""
    seed = jnp.ones_like(loss)

    def with_rows(seed: Array) -> list[Gradient]:
        grads, forms = rewrite.run(backward, [seed], [None], indexing)
        for i, (grad, form) in enumerate(zip(grads, forms, strict=True)):
            if isinstance(form, Sparse) and form.parts:
                part = concatenate(form.parts)
                ids, rows = part.ids, part.rows
                if returns_loss and varying(loss) <= varying(ids):
                    # If the loss is linear in the rows, their gradient does not depend on the
                    # lookup. XLA could then update the table first, and copies it to be safe.
                    ids = depending_on(ids, loss)
                if part.sources is None:
                    # A bad id reads as NaN, and its row of the gradient often is NaN too.
                    rows = jnp.where(trailing(in_range(ids, len(grad)), rows.ndim), rows, 0)
                part = part._replace(ids=or_sentinel(ids, len(grad)), rows=rows)
                grads[i] = from_rows(part, len(grad), grad.dtype)
        return grads

    traced, shapes = jax.make_jaxpr(with_rows, return_shape=True)(seed)
    jaxpr, consts = _compat.open_jaxpr(traced)
    live, _ = _compat.remove_dead_code(jaxpr, [True] * len(jaxpr.outvars), keep_inputs=True)
    outs = jax.core.eval_jaxpr(live, consts, seed)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(jnp.asarray, outs))
