"""Sparse training for flax nnx.

`value_and_grad`, `grad` and `Optimizer` replace nnx's own, and need no change to the model. `Embed`
and `EmbedBag` are `nnx.Embed`s that read through `lookup` and `bag`.
"""

from __future__ import annotations

from typing import Any, Self

import jax
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Integer, PyTree

from ._layers import check_options, lookup_options
from ._nnx_grad import grad, value_and_grad
from ._ops.bag import Combiner, bag
from ._ops.ids import Mode
from ._ops.lookup import lookup
from ._optim import for_flax
from ._types import OutSharding

__all__ = ["value_and_grad", "grad", "Optimizer", "Embed", "EmbedBag"]


class Optimizer(nnx.Optimizer):
    """`nnx.Optimizer` for gradients that hold `RowGrad`s: it updates only a table's touched rows.

    A row that is updated first gets the steps that it missed, and `flush` gives them to all rows.
    `step` and `opt_state` are those of `nnx.Optimizer`. If rows can miss steps or are rounded
    stochastically, there is one more attribute, `missed`. Donate the model and the optimiser to
    `nnx.jit`, or each step copies the tables.

    Args:
        model: The model to train.
        tx: An optax optimiser, which runs as in `optim.from_optax`, or one from `optim`.
        wrt: Which variables to train, such as `nnx.Param`.
        graph: As for `nnx.Optimizer`.
        lazy: As for `optim.from_optax`.
    """

    def __init__(
        self, model: nnx.Module, tx: Any, *, wrt: Any, graph: bool | None = None, lazy: bool = False
    ) -> None:
        super().__init__(model, for_flax.with_wide_state(tx, lazy), wrt=wrt, graph=graph)
        self.tx, self.lazy = tx, lazy
        record = for_flax.start(tx, lazy, self._params(model), nnx.as_pure(self.opt_state))
        self.missed = nnx.data(jax.tree.map(nnx.OptArray, record)) if record else None

    def update(self, model: nnx.Module, grads: PyTree, /, **kwargs: PyTree) -> PyTree:
        """Take one step, changing the model and this optimiser in place.

        Args:
            model: The model that this optimiser was made for.
            grads: Its gradients, from this module's `value_and_grad` or `grad`, or from nnx's.
            **kwargs: The extra arguments of the optax rule, such as `value=`.

        Returns:
            The updates of an optax `tx`, with a `RowGrad` for each table, or else None.

        Raises:
            ValueError: With `lazy=True`, if a row's update needs the other rows.
        """
        state, record, extra = nnx.as_pure((self.opt_state, self.missed, kwargs))
        *new, updates = for_flax.step(
            self.tx,
            self.lazy,
            self._params(model),
            self._params(grads),
            state,
            record,
            extra,
            keep_updates=True,
        )
        self._store(model, *new)
        self.step[...] += 1
        return updates

    def flush(self, model: nnx.Module) -> None:
        """Give every row the steps that it has missed, before you evaluate or export the model.

        Args:
            model: The model that this optimiser was made for. Both are changed in place.
        """
        state, record = nnx.as_pure((self.opt_state, self.missed))
        self._store(model, *for_flax.flush(self.tx, self.lazy, self._params(model), state, record))

    def _params(self, model: PyTree) -> PyTree:
        return nnx.as_pure(nnx.state(model, self.wrt, graph=self.graph))

    def _store(self, model: nnx.Module, params: PyTree, state: PyTree, record: PyTree) -> None:
        nnx.update(model, params)
        # `nnx.update` would take apart a value that is itself a pytree, such as `Tables`.
        jax.tree.map(
            lambda old, new: old.set_value(new),
            (self.opt_state, self.missed),
            (state, record),
            is_leaf=lambda node: isinstance(node, nnx.Variable),
        )


class _NnxTable(nnx.Embed):
    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        mode: Mode = "nan",
        pad_id: int | None = None,
        **options: Any,
    ) -> None:
        self.mode, self.pad_id = mode, pad_id
        check_options(self)
        super().__init__(num_embeddings, features, **options)

    @classmethod
    def from_layer(cls, layer: nnx.Embed, **options: Any) -> Self:
        """Convert one of nnx's own embedding layers.

        Args:
            layer: The layer whose weights and settings to take.
            **options: `mode`, `pad_id` and, for a bag, `combiner`.

        Returns:
            A layer of this class.
        """
        options = {"dtype": layer.dtype, "param_dtype": layer.param_dtype, **options}
        new = nnx.eval_shape(
            lambda: cls(layer.num_embeddings, layer.features, rngs=nnx.Rngs(0), **options)
        )
        new.embedding = layer.embedding.copy()
        return new

    def _options(self, out_sharding: OutSharding) -> dict[str, Any]:
        return {"dtype": self.dtype, "out_sharding": out_sharding, **lookup_options(self)}


class Embed(_NnxTable):
    """`nnx.Embed`, read through `lookup`.

    Args:
        num_embeddings: The number of rows.
        features: The width of a row.
        mode: What an id outside the table gets, as in `lookup`.
        pad_id: An id that reads as zeros and gets no gradient.
        **options: The other arguments of `nnx.Embed`, such as `rngs` and `dtype`.

    Raises:
        ValueError: If an option is unknown.
    """

    def __call__(
        self, inputs: Integer[ArrayLike, "*ids"], out_sharding: OutSharding = None
    ) -> Float[Array, "*ids features"]:
        """Look rows up.

        Args:
            inputs: Integer ids of any shape.
            out_sharding: The result's sharding.

        Returns:
            One row for each id.
        """
        return lookup(self.embedding.get_value(), inputs, **self._options(out_sharding))


class EmbedBag(_NnxTable):
    """A table whose rows are pooled by `bag`.

    Args:
        *args: As for `Embed`.
        combiner: `"sum"`, `"mean"`, `"sqrtn"` or `"max"`.
        **options: As for `Embed`.

    Raises:
        ValueError: If an option is unknown.
    """

    def __init__(self, *args: Any, combiner: Combiner = "sum", **options: Any) -> None:
        self.combiner = combiner
        super().__init__(*args, **options)

    def __call__(
        self,
        inputs: Integer[ArrayLike, "*bags length"],
        out_sharding: OutSharding = None,
        *,
        weights: Float[ArrayLike, "*bags length"] | None = None,
        offsets: Integer[ArrayLike, " bags"] | None = None,
        lengths: Integer[ArrayLike, "*lines bags"] | None = None,
    ) -> Float[Array, "*bags features"]:
        """Look rows up and pool them.

        Args:
            inputs: Integer ids, pooled over their last axis.
            out_sharding: The result's sharding.
            weights: A factor for each id.
            offsets: Where each ragged bag starts, as in `bag`.
            lengths: In place of `offsets`, the number of ids in each bag.

        Returns:
            One row for each bag.
        """
        options = {"combiner": self.combiner, **self._options(out_sharding)}
        return bag(
            self.embedding.get_value(),
            inputs,
            weights=weights,
            offsets=offsets,
            lengths=lengths,
            **options,
        )
