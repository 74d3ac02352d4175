"""A built-in model's step as one JAX program, which really runs.

The package assembles a step from the traces of its pieces. This is the reference for that.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from op_cost_tracer import Software
from op_cost_tracer._analysis import routines
from op_cost_tracer._analysis.attribution import analyse
from op_cost_tracer._analysis.step import Step
from op_cost_tracer._jax.program import plain_program
from op_cost_tracer._models.storage import Storage
from op_cost_tracer._models.transformer import Transformer
from op_cost_tracer._public.report import as_report
from op_cost_tracer._steps import programs
from op_cost_tracer._steps.gradients import Accumulator
from op_cost_tracer._steps.layout import Layout, specs_of
from op_cost_tracer._steps.loss import loss_of
from op_cost_tracer._steps.training import Trainer
from op_cost_tracer._steps.zero import gradient_sum


def build_step(arch, options, mesh=None):
    """A step with no pipeline, on an abstract mesh or on the real `mesh` of the same shape."""
    model = Transformer(arch, options, Storage(arch, options))
    layout = Layout(model, mesh)
    params, tokens, caches = layout.params(), layout.tokens(), layout.caches()
    generated = {"logits": layout.logits_spec(whole_sequence=False), "cache": specs_of(caches)}

    def forward(params, tokens):
        return programs.logits(model, params, _hidden(model, params, tokens)[0])

    def prefill(params, tokens):
        x, cache = _hidden(model, params, tokens)
        return {"logits": programs.logits(model, params, x), "cache": cache}

    def decode(params, cache, tokens, position):
        x, cache = _hidden(model, params, tokens, cache, position)
        return {"logits": model.logits(params, x), "cache": cache}

    def train(params, opt_state, tokens, labels):
        loss, gradients = _gradient(model, params, tokens, labels)
        params, opt_state = Trainer(model).update(params, opt_state, gradients)
        return params, opt_state, loss[None]

    if options.mode == "forward":
        return layout.call(forward, (params, tokens), layout.logits_spec(whole_sequence=True))
    if options.mode == "prefill":
        return layout.call(prefill, (params, tokens), generated)
    if options.mode == "decode":
        args = params, caches, tokens, layout.position()
        return layout.call(decode, args, generated, donated=(1,))
    state = layout.side_by_side(Trainer(model).state_shapes(), on_host=options.offload_optimizer)
    results = (
        specs_of(params),
        specs_of(state),
        P(tuple(options.mesh) or None),
    )  # a share of the loss
    return layout.call(train, (params, state, tokens, tokens), results, donated=(0, 1))


def whole_report(arch, options):
    """The step's report from one trace, with what a tuned framework does that JAX cannot express."""
    costs = analyse(plain_program(*build_step(arch, options)))
    routine = costs._step.routine
    if options.mode == "train" and options.accumulate > 1:
        routine = routines.accumulate_in_matmuls(routine)
    if options.tp_overlap:
        routine = routines.overlap_with_matmuls(routine, ("tp",))
    return as_report(dataclasses.replace(costs, _step=Step.of(routine)), Software.named("xla"))


def _hidden(model, params, tokens, caches=None, position=0, tap=None):
    x = model.embed(params, tokens, position)
    x, caches = model.layers(params, x, tokens, caches, position, tap)
    return model.final_norm(params, x), caches


def _gradient(model, params, tokens, labels):
    """The loss, and the gradients of the trained weights, summed over devices and micro-batches."""
    count, accumulator = model.options.accumulate, Accumulator(model)

    def micro_batch(state, batch):
        def forward(params, carries, _, tap):
            hidden, carries = _hidden(model, params, batch[0], carries, tap=tap)
            return loss_of(model, params, hidden, batch[1]), carries

        loss, _, totals = accumulator.add(forward, params, state[1], None, np.float32(1))
        with gradient_sum():
            return (loss if count == 1 else state[0] + loss, totals), None

    with gradient_sum():
        state = np.float32(0), jax.tree.map(jnp.zeros_like, accumulator.shapes())
    if count == 1:
        return micro_batch(state, (tokens, labels))[0]
    batches = [array.reshape(count, -1, array.shape[1]) for array in (tokens, labels)]
    (loss, totals), _ = lax.scan(micro_batch, state, batches)
    return loss, accumulator.finish(totals)
