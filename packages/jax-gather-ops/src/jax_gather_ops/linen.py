"""Sparse training for flax linen.

`value_and_grad`, `grad` and `TrainState` replace JAX's and flax's own, and need no change to the
model. `Embed` is a `flax.linen.Embed` that reads through `lookup`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from flax import linen, struct
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state
from jaxtyping import Array, ArrayLike, Float, Integer, PyTree

from ._autodiff.sparse_grad import sparse_grad, sparse_value_and_grad
from ._layers import check_options, lookup_options
from ._ops.ids import Mode
from ._ops.lookup import lookup
from ._optim import for_flax

__all__ = ["value_and_grad", "grad", "TrainState", "Embed"]


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    strict: bool = False,
) -> Callable[..., Any]:
    """As `jax.value_and_grad`, but a table that is only read by rows gets a `RowGrad`.

    Args:
        fun, argnums, has_aux, strict: As for `sparse_value_and_grad`.

    Returns:
        `sparse_value_and_grad` of these arguments, with `indexing=True`.
    """
    return sparse_value_and_grad(fun, argnums, has_aux, strict=strict, indexing=True)


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    strict: bool = False,
) -> Callable[..., Any]:
    """As `jax.grad`, but a table that is only read by rows gets a `RowGrad`.

    Args:
        fun, argnums, has_aux, strict: As for `sparse_grad`.

    Returns:
        `sparse_grad` of these arguments, with `indexing=True`.
    """
    return sparse_grad(fun, argnums, has_aux, strict=strict, indexing=True)


class TrainState(train_state.TrainState):
    """flax's `TrainState` for gradients that hold `RowGrad`s: it updates only the touched rows.

    Make it with `create`, and subclass it to add fields, as with flax's own. `tx` is an optax
    optimiser, which runs as in `optim.from_optax`, or one from `optim`. A row that is updated first
    gets the steps that it missed, and `flush` gives them to all rows. Donate the state to
    `jax.jit`, or each step copies the tables.

    It has the fields of flax's own. If rows can miss steps or are rounded stochastically, `create`
    returns a subclass with one more, `missed`.

    Attributes:
        lazy: As for `optim.from_optax`. Pass it to `create`.
    """

    lazy: bool = struct.field(pytree_node=False, default=False, kw_only=True)

    @classmethod
    def create(cls, *, apply_fn: Any, params: PyTree, tx: Any, **kwargs: PyTree) -> Self:
        """Make the state before the first step.

        Args:
            apply_fn: Usually `model.apply`.
            params: The parameters.
            tx: The optimiser.
            **kwargs: `lazy`, and the fields of a subclass.

        Returns:
            The state.
        """
        lazy = kwargs.get("lazy", False)
        opt_state = for_flax.with_wide_state(tx, lazy).init(_trained(params))
        record = for_flax.start(tx, lazy, _trained(params), opt_state)
        state = cls(step=0, apply_fn=apply_fn, params=params, tx=tx, opt_state=opt_state, **kwargs)
        return state._with_record(record)

    def apply_gradients(self, *, grads: PyTree, **kwargs: PyTree) -> Self:
        """Take one step.

        Args:
            grads: Gradients with the structure of `params`.
            **kwargs: Other fields to replace.

        Returns:
            A state with the new `params` and `opt_state`, and `step` one higher.

        Raises:
            ValueError: With `lazy=True`, if a row's update needs the other rows.
        """
        params, opt_state, record, _ = for_flax.step(
            self.tx,
            self.lazy,
            _trained(self.params),
            _trained(grads),
            self.opt_state,
            getattr(self, "missed", None),
            {},
        )
        params = _with_scales(params, grads)
        new = self.replace(step=self.step + 1, params=params, opt_state=opt_state, **kwargs)
        return new._with_record(record)

    def flush(self) -> Self:
        """Give every row the steps that it has missed, before you evaluate or export `params`.

        Returns:
            A state from which training may go on.
        """
        params, opt_state, record = for_flax.flush(
            self.tx, self.lazy, _trained(self.params), self.opt_state, getattr(self, "missed", None)
        )
        new = self.replace(params=_with_scales(params, self.params), opt_state=opt_state)
        return new._with_record(record)

    def _with_record(self, record: PyTree) -> Self:
        if record is None:
            return self
        if hasattr(self, "missed"):
            return self.replace(missed=record)
        return _make_with_missed(type(self), vars(self) | {"missed": record})


@functools.cache
def _with_missed(base: Any) -> Any:
    """A subclass with the field `missed`. Even as None, it would be a key in a checkpoint."""
    members = {
        "__annotations__": {"missed": Any},
        "missed": struct.field(kw_only=True),
        # pickle cannot find this class by its name.
        "__reduce__": lambda self: (_make_with_missed, (base, vars(self))),
    }
    return type(base.__name__, (base,), members)


def _make_with_missed(base: type, fields: dict[str, PyTree]) -> Any:
    return _with_missed(base)(**fields)


def _has_scales(tree: PyTree) -> bool:
    """flax's fp8 layers keep scales beside the parameters, which their gradients replace."""
    return isinstance(tree, Mapping) and OVERWRITE_WITH_GRADIENT in tree


def _trained(tree: PyTree) -> PyTree:
    return tree["params"] if _has_scales(tree) else tree


def _with_scales(params: PyTree, source: PyTree) -> PyTree:
    if not _has_scales(source):
        return params
    return {"params": params, OVERWRITE_WITH_GRADIENT: source[OVERWRITE_WITH_GRADIENT]}


class Embed(linen.Embed):
    """`flax.linen.Embed`, read through `lookup`. It takes that layer's arguments, and two more.

    Attributes:
        mode: What an id outside the table gets, as in `lookup`.
        pad_id: An id that reads as zeros and gets no gradient.

    Raises:
        ValueError: If an option is unknown.
    """

    mode: Mode = "nan"
    pad_id: int | None = None

    def __post_init__(self) -> None:
        check_options(self)
        super().__post_init__()

    def __call__(self, inputs: Integer[ArrayLike, "*ids"]) -> Float[Array, "*ids features"]:
        """Look rows up.

        Args:
            inputs: Integer ids of any shape.

        Returns:
            One row for each id.
        """
        return lookup(self.embedding, inputs, dtype=self.dtype, **lookup_options(self))
