"""`partition`: one optimiser for each part of a tree."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
from jaxtyping import PyTree

from .._row_grad import Gradient
from .base import STATE_DOES_NOT_FIT, Optimizer, optimizer
from .from_optax import check_transformation, from_stepper
from .plans import Transformation
from .stepper import Stepper


def partition(
    optimizers: Mapping[Any, Optimizer | Transformation],
    labels: PyTree | Callable[[PyTree], PyTree],
    *,
    clip_norm: float | None = None,
    skip_nonfinite: bool = False,
) -> Optimizer:
    """Use a different optimiser for each part of the parameters, as `optax.partition` does.

    Args:
        optimizers: An optimiser for each label. One from optax runs as in `from_optax`.
        labels: A tree of labels with the structure of the parameters, in which one label may stand
            for a whole subtree. Or a function that makes such a tree from the parameters.
        clip_norm: Clip the gradients of all parts together to this global norm.
        skip_nonfinite: Skip the step in all parts if a gradient in any is NaN or infinite.

    Returns:
        An `Optimizer` whose state is a dict with each label's state.

    Raises:
        TypeError: If `optimizers` is not a mapping of optimisers.
        ValueError: From `init`, if the labels do not fit the parameters, or one has no optimiser.

    >>> import jax.numpy as jnp
    >>> from jax_gather_ops import optim
    >>> rules = {"rows": optim.rowwise_adagrad(0.1), "dense": optim.adam(1e-3)}
    >>> opt = partition(rules, {"table": "rows", "head": "dense"})
    >>> opt.init({"table": jnp.ones((9, 4)), "head": jnp.ones(4)})["rows"].slots[0]["table"].shape
    (9,)
    """
    if not isinstance(optimizers, Mapping):
        raise TypeError(
            f"partition: optimizers must be a dict of optimisers by label, but is {optimizers!r}."
        )
    for label, opt in optimizers.items():
        if not isinstance(opt, Optimizer):
            check_transformation(f"partition: optimizers[{label!r}]", opt)
    # A part may hold no table, so only a step can tell whether its rule is slow.
    parts = {
        label: opt
        if isinstance(opt, Optimizer)
        else from_stepper(Stepper(opt, warns_at_init=False))
        for label, opt in optimizers.items()
    }
    # A tree of labels may itself be callable, as a model or `Tables` is.
    is_function = callable(labels) and any(map(callable, jax.tree.leaves(labels)))

    def leaf_labels(params: PyTree) -> list[Hashable]:
        return _spread(labels(params) if is_function else labels, params, parts)

    def part_of(
        label: Hashable, params: PyTree, names: list[Hashable], leaves: list[Any]
    ) -> PyTree:
        own = [leaf if name == label else None for leaf, name in zip(leaves, names, strict=True)]
        return jax.tree.unflatten(jax.tree.structure(params), own)

    def init(params: PyTree) -> dict[Hashable, PyTree]:
        names, leaves = leaf_labels(params), jax.tree.leaves(params)
        return {
            label: opt.init(part_of(label, params, names, leaves)) for label, opt in parts.items()
        }

    def in_each_part(
        call: Callable[..., Any], params: PyTree, state: PyTree, *trees: list[Any]
    ) -> Any:
        """Join the results of `call(opt, params, *trees, state)` for each part."""
        if not isinstance(state, dict) or state.keys() != parts.keys():
            raise ValueError(STATE_DOES_NOT_FIT)
        names, (leaves, structure) = leaf_labels(params), jax.tree.flatten(params)
        updated, new_state = {}, {}
        for label, opt in parts.items():
            own = (part_of(label, params, names, x) for x in (leaves, *trees))
            new, new_state[label] = call(opt, *own, state[label])
            updated[label] = iter(jax.tree.leaves(new))
        return jax.tree.unflatten(structure, [next(updated[name]) for name in names]), new_state

    def step(params: PyTree, grads: list[Gradient], state: PyTree, **extra: PyTree) -> Any:
        return in_each_part(lambda opt, *args: opt.step(*args, **extra), params, state, grads)

    def flush(params: PyTree, state: PyTree) -> Any:
        return in_each_part(lambda opt, *args: opt.flush(*args), params, state)

    return optimizer(init, step, flush, clip_norm, skip_nonfinite)


def _spread(labels: PyTree, params: PyTree, known: Mapping[Any, Optimizer]) -> list[Hashable]:
    """The label of each leaf of `params`. Untrained leaves are None there, and need no label."""
    structure: Any
    paths, structure = jax.tree.flatten_with_path(labels, is_leaf=lambda label: label is None)
    try:
        subtrees = structure.flatten_up_to(params)
    except ValueError as error:
        raise ValueError(
            f"partition: labels does not have the structure of params: {error}\n"
            "Give one label for each leaf, or for each subtree."
        ) from None
    names: list[Hashable] = []
    for (path, label), subtree in zip(paths, subtrees, strict=True):
        count = len(jax.tree.leaves(subtree))
        if count and not (isinstance(label, Hashable) and label in known):
            raise ValueError(
                f"partition: labels{jax.tree_util.keystr(path)} is {label!r}, but optimizers has "
                f"only {list(known)}. Add an optimiser for it, or change the label."
            )
        names += [label] * count
    return names
