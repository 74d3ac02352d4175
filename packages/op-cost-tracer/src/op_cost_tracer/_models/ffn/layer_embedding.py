"""The per-layer embeddings of the small Gemma 4 models."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import jax
from jax import Array

from op_cost_tracer._models import kernels
from op_cost_tracer._models.parts import Bound, StepContext
from op_cost_tracer._models.weights import Weight, Weights, linear, norm_weights


@dataclass(frozen=True)
class LayerEmbedding:
    """A narrow embedding of each token for this layer alone, which the layer's output gates."""

    name: ClassVar[str] = "layer_embedding"

    vocab: int
    width: int

    def weights(self, width: int) -> Weights:
        return {
            "table": Weight((self.vocab, self.width), None, -1, table=True),
            "context": linear(width, self.width, None, "per_layer_model_projection"),
            "gate": linear(width, self.width, None, "per_layer_input_gate"),
            "out": linear(self.width, width, None, "per_layer_projection"),
            "post_norm": norm_weights(width),
        }

    def __call__(self, step: StepContext, params: Bound, x: Array) -> Array:
        context = kernels.norm(
            params.linear("context", step.embedded), **step.shared["layer_embedding_norm"]
        )
        y = params.table("table")[step.parallelism.own_tokens(step.tokens)] + context
        y = kernels.activate(y, params.linear("gate", x), jax.nn.gelu)
        return params.norm("post_norm", params.linear("out", y))
