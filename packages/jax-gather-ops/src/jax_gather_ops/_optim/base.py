"""What all optimisers share: which leaves are trained, checks, clipping and skipping."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int32, PyTree

from .. import grads as grad_ops
from .._row_grad import Gradient, batch_shape, dense_shape, is_row_grad, rows_of
from .._row_lists import expand
from .._types import in_range, is_trainable
from .guard import apply_if
from .resize import carry_over

STATE_DOES_NOT_FIT = (
    "state was not made for these params by this optimiser. Make it with init(params), and call "
    "step(params, grads, state). If params holds a Python float, which init skips and jax.jit "
    "turns into an array, make it an array first."
)


# Pickled states name this class by its module, so it stays here.
class State(NamedTuple):
    """The state of a built-in optimiser. If rows can miss steps, it has a third field, `missed`.

    Attributes:
        steps: The number of steps taken.
        slots: The rule's accumulators, each a tree like the parameters.
    """

    steps: Int32[Array, ""]
    slots: tuple[PyTree, ...]


def _up_to_date(params: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
    return params, state


class Optimizer(NamedTuple):
    """An optimiser, as three functions.

    Donate `params` and `state` to the enclosing `jax.jit`, or each step copies the tables.

    Attributes:
        init: `init(params)` returns the state. `params` is any pytree; its float arrays are
            trained.
        step: `step(params, grads, state, **extra)` returns `(params, state)`. Each leaf of `grads`
            is a `RowGrad`, an array, or None to leave the parameter alone. `extra` is for the optax
            rules that take more, such as `value=`. It raises ValueError if the three trees
            disagree.
        flush: `flush(params, state)` returns `(params, state)`, with every row given the steps
            that it has missed. Call it before you evaluate or export. It costs a pass over the
            tables, and training may go on from its result.
    """

    init: Callable[[PyTree], PyTree]
    step: Callable[..., tuple[PyTree, PyTree]]
    flush: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]] = _up_to_date

    def resize(self, params: PyTree, state: PyTree) -> PyTree:
        """Make the state for tables that have gained rows. Call it outside `jax.jit`.

        Args:
            params: The parameters after `Tables.resize`, or with rows appended to arrays.
            state: The state from before, which must have been flushed.

        Returns:
            A state in which the old rows have what they had, and the new ones start afresh.

        Raises:
            ValueError: If a row has missed steps, or a table has changed in another way.
        """
        return carry_over(self.init(params), state)


def optimizer(
    init: Callable[..., Any],
    step: Callable[..., Any],
    flush: Callable[..., Any],
    clip_norm: ArrayLike | None,
    skip_nonfinite: bool,
) -> Optimizer:
    """Wrap functions that see only float arrays, and the gradients as a list in their order."""
    if isinstance(clip_norm, int | float) and not clip_norm > 0:
        raise ValueError(f"clip_norm must be positive or None, but is {clip_norm}.")
    flush = jax.jit(flush)

    @jax.jit
    def guarded_step(floats: PyTree, grads: list[Gradient], state: PyTree, extra: PyTree) -> Any:
        def take(floats: PyTree, state: PyTree) -> Any:
            clipped = grads if clip_norm is None else grad_ops.clip(grads, clip_norm)
            return step(floats, clipped, state, **extra)

        if not skip_nonfinite:
            return take(floats, state)
        _, complete = jax.eval_shape(flush, floats, state)
        if _dtypes(complete) != _dtypes(state):
            # A state from dense training gains a record and is widened, even if the step is skipped.
            floats, state = flush(floats, state)
        return apply_if(_all_finite(grads), lambda both: take(*both), (floats, state))

    def whole_step(
        params: PyTree, grads: PyTree, state: PyTree, **extra: PyTree
    ) -> tuple[PyTree, PyTree]:
        trained = _trained(params)
        # A function, such as a line search's `value_fn`, passes through jit as a Partial.
        extra = jax.tree.map(lambda x: jax.tree_util.Partial(x) if callable(x) else x, extra)
        floats, state = guarded_step(
            _only(trained, params), matched(trained, params, grads), state, extra
        )
        return _with(trained, params, floats), state

    def whole_flush(params: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        trained = _trained(params)
        floats, state = flush(_only(trained, params), state)
        return _with(trained, params, floats), state

    return Optimizer(lambda params: init(_only(_trained(params), params)), whole_step, whole_flush)


def _dtypes(tree: PyTree) -> list[jnp.dtype]:
    return [leaf.dtype for leaf in jax.tree.leaves(tree)]


def _all_finite(grads: list[Gradient]) -> Array:
    def is_finite(grad: Gradient) -> Array:
        if not is_row_grad(grad):
            return jnp.isfinite(grad).all()
        part = rows_of(grad)
        largest = jnp.abs(part.rows).max(tuple(range(part.ids.ndim, part.rows.ndim)), initial=0)
        ids, sizes, *_ = expand(part._replace(rows=largest))
        return (jnp.isfinite(sizes) | ~in_range(ids, grad.num_rows)).all()

    flags = [is_finite(grad) for grad in grads if grad is not None]
    return functools.reduce(jnp.logical_and, flags, jnp.array(True))


def _trained(params: PyTree) -> list[bool]:
    """For each leaf, whether it is a float array other than an nnx batch statistic."""
    nnx = sys.modules.get("flax.nnx")
    variable, statistic = (nnx.Variable, nnx.BatchStat) if nnx else ((), ())
    trained: list[bool] = []
    seen: dict[int, str] = {}
    for path, node in jax.tree.leaves_with_path(params, lambda x: isinstance(x, variable)):
        name, leaves = f"params{jax.tree_util.keystr(path)}", jax.tree.leaves(node)
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
            raise TypeError(
                f"{name} is abstract. For the types of the state, call "
                "jax.eval_shape(opt.init, params)."
            )
        flags = [is_trainable(leaf) and not isinstance(node, statistic) for leaf in leaves]
        if isinstance(node, variable) and any(flags) and seen.setdefault(id(node), name) != name:
            raise ValueError(
                f"{name} and {seen[id(node)]} are one nnx variable, which a step on the whole model "
                "would untie. Train the params of `graph, params, rest = nnx.split(model, "
                "nnx.Param, ...)`, and call nnx.merge in the loss."
            )
        trained += flags
    return trained


def _only(trained: list[bool], params: PyTree) -> PyTree:
    """`params` with None for each leaf that is not trained."""
    leaves, structure = jax.tree.flatten(params)
    leaves = [jnp.asarray(p) if used else None for p, used in zip(leaves, trained, strict=True)]
    return jax.tree.unflatten(structure, leaves)


def _with(trained: list[bool], params: PyTree, floats: PyTree) -> PyTree:
    """`params` with the leaves of `floats` in place of those that are trained."""
    new = iter(jax.tree.leaves(floats))
    leaves, structure = jax.tree.flatten(params)
    leaves = [next(new) if used else p for p, used in zip(leaves, trained, strict=True)]
    return jax.tree.unflatten(structure, leaves)


def matched(trained: list[bool], params: PyTree, grads: PyTree) -> list[Any]:
    """The gradient of each trained leaf, in order, checked against the leaf's shape."""
    structure: Any
    paths, structure = jax.tree.flatten_with_path(params)
    try:
        leaves = structure.flatten_up_to(grads)
    except ValueError as error:
        raise ValueError(
            f"step: grads does not have the structure of params: {error}\n"
            "The call is step(params, grads, state)."
        ) from None
    found = []
    for (path, param), grad, used in zip(paths, leaves, trained, strict=True):
        if not used:
            continue
        found.append(grad)
        if grad is None:
            continue
        shape = dense_shape(grad) if is_row_grad(grad) else jnp.shape(grad)
        batched = is_row_grad(grad) and batch_shape(grad)
        if shape != param.shape or batched:
            name = jax.tree_util.keystr(path)
            raise ValueError(
                f"step: params{name} has shape {param.shape}, but grads{name} is "
                f"{'a batch of gradients, ' if batched else ''}for shape {shape}. "
                "Sum per-example gradients first, or vmap the step over a stack of models."
            )
    return found
