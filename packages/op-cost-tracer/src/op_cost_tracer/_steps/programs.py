"""The programs that a step is made of: the embedding, each kind of layer, and the head.

Each piece has one program for a micro-batch, and in training one that updates its weights.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec as P

from op_cost_tracer._graph.regions import region
from op_cost_tracer._models.transformer import Tap, Transformer
from op_cost_tracer._models.weights import Params
from op_cost_tracer._steps.gradients import Accumulator
from op_cost_tracer._steps.layout import Call, Layout, specs_of
from op_cost_tracer._steps.loss import loss_of
from op_cost_tracer._steps.zero import gradient_sum

EMBED, HEAD = "embed", "head"
PieceName = str | int  # one of those, or the number of a group of layers


def training_call(model: Transformer, piece: PieceName, *, lends_table: bool) -> Call:
    """One micro-batch's passes through a piece, with its gradients added to their totals.

    With `lends_table`, the head reads the embedding's table, and hands its part of the table's
    gradient back. So the two parts are added before they are summed over devices.
    """
    layout, accumulator = Layout(model), Accumulator(model)

    def step(params: Params, gradients: Params, tokens: Array, x: Array, ct: Any) -> Any:
        def embed(params: Params, carries: list[Params], _: None, tap: Tap) -> Any:
            return (model.embed(params, tokens), params["embed"] if lends_table else None), carries

        def head(params: Params, carries: list[Params], inputs: Any, tap: Tap) -> Any:
            x, table = inputs
            params = params | {"embed": table} if lends_table else params
            return loss_of(model, params, model.final_norm(params, x), tokens), carries

        def layer(params: Params, carries: list[Params], x: Array, tap: Tap) -> Any:
            return model.layers(params, x, tokens, carries, tap=tap)

        if piece == EMBED:
            rotary = model.rotary(tokens)
            ct = ct[0], ct[1].astype(params["embed"].dtype) if lends_table else None
            (y, _), _, gradients = accumulator.add(embed, params, gradients, None, ct)
            return gradients, (y, rotary), None
        if piece == HEAD:
            inputs = x, params["embed"] if lends_table else None
            loss, to_inputs, gradients = accumulator.add(
                head, params, gradients, inputs, np.float32(1)
            )
            return gradients, loss, to_inputs
        y, to_x, gradients = accumulator.add(layer, params, gradients, x, ct)
        return gradients, y, to_x

    params, hidden = layout.params(), layout.hidden()
    totals = layout.side_by_side(accumulator.shapes())
    passed = hidden, layout.narrow(params["embed"]) if lends_table else None
    # The cotangent of the piece's output, and the specs of that output and of its input's cotangent.
    ends: dict[PieceName, tuple[Any, Any]] = {
        EMBED: (passed, ((hidden.spec, P()), None)),
        HEAD: (None, (P(), specs_of(passed))),
    }
    ct, results = ends.get(piece, (hidden, (hidden.spec, hidden.spec)))
    args = params, totals, layout.tokens(), hidden, ct
    return layout.call(step, args, (specs_of(totals), *results), donated=(1,))


def inference_call(model: Transformer, piece: PieceName) -> Call:
    layout, mode = Layout(model), model.options.mode

    def step(params: Params, cache: Any, tokens: Array, x: Array, position: Array | None) -> Any:
        start = 0 if position is None else position
        if piece == EMBED:
            return {
                "hidden": model.embed(params, tokens, start),
                "rotary": model.rotary(tokens, start),
            }
        if piece == HEAD:
            return {"logits": logits(model, params, model.final_norm(params, x))}
        x, cache = model.layers(params, x, tokens, cache, start)
        return {"hidden": x, "cache": [] if mode == "forward" else cache}

    caches, hidden, decoding = layout.caches(), layout.hidden(), mode == "decode"
    position = layout.position() if decoding else None
    args = layout.params(), caches if decoding else None, layout.tokens(), hidden, position
    results: dict[str, Any]
    if piece == EMBED:
        results = {"hidden": hidden.spec, "rotary": P()}
    elif piece == HEAD:
        results = {"logits": layout.logits_spec(whole_sequence=mode == "forward")}
    else:
        results = {"hidden": hidden.spec, "cache": [] if mode == "forward" else specs_of(caches)}
    return layout.call(step, args, results, donated=(1,))


def logits(model: Transformer, params: Params, hidden: Array) -> Array:
    """Those of every token, or in prefill, of the last."""
    with region("head"):
        if model.options.mode == "prefill":
            hidden = model.parallelism.enter(hidden[:, -1:])[:, -1:]
        elif model.splits_head:
            hidden = model.parallelism.enter(hidden)
    return model.logits(params, hidden)


def update_call(model: Transformer, *, clears: bool) -> Call:
    """Sum one piece's gradients over devices and apply them.

    With `clears`, they are totals, which it zeroes. Otherwise they come as the backward pass made them.
    """
    # optax is slow to import, and only training needs it.
    from op_cost_tracer._steps.training import Trainer

    layout, trainer, accumulator = Layout(model), Trainer(model), Accumulator(model)
    totals = accumulator.shapes()

    def step(params: Params, gradients: Params, opt_state: Any) -> Any:
        with gradient_sum():
            wide = jax.tree.map(lambda own, total: own.astype(total.dtype), gradients, totals)
        params, opt_state = trainer.update(params, opt_state, accumulator.finish(wide))
        with gradient_sum():
            left = jax.tree.map(jnp.zeros_like, gradients) if clears else gradients
        return params, left, opt_state

    placed = layout.side_by_side(totals)
    args = (
        layout.params(),
        placed if clears else jax.tree.map(layout.narrow, placed),
        layout.side_by_side(trainer.state_shapes(), on_host=model.options.offload_optimizer),
    )
    return layout.call(step, args, specs_of(args), donated=(0, 1, 2))
