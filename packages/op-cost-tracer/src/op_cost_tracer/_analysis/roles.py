"""What each buffer is for: weights, gradients, optimiser state, activations or the KV cache."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from op_cost_tracer._analysis.rows import Buffer

if TYPE_CHECKING:  # reading a saved report needs this module, and should not wait for NumPy
    from op_cost_tracer._graph.nodes import Value
    from op_cost_tracer._graph.program import Lifetime

ROLES = ("weights", "gradients", "optimizer", "activations", "cache", "other")
_NAMED = {
    "cache": re.compile(r"cache|past_key_values|\bkv\b", re.I),
    "optimizer": re.compile(r"\bopt(_state|imi[sz]er)?\b|\.(mu|nu)\b|exp_avg"),
    "gradients": re.compile(r"\.grad$"),
}


def role_by_name(name: str) -> str:
    """The role that an argument's or a result's path shows, or "" if it shows none."""
    return next((role for role, pattern in _NAMED.items() if pattern.search(name)), "")


def bytes_by_role(buffers: Iterable[Buffer]) -> dict[str, int]:
    sizes = dict.fromkeys(ROLES, 0)
    for buffer in buffers:
        sizes[buffer.role] += buffer.bytes
    return sizes


class RoleFinder:
    """Front ends mark weights and what is derived from them. The rest follows from shape and phase."""

    def __init__(self, values: Iterable[Value]) -> None:
        shapes = [value.type.shape for value in values if value.role == "weights"]
        # A gradient may be transposed, or be that of one layer in a stack.
        self._weight_shapes = {
            tuple(sorted(s[start:])) for s in shapes for start in (0, len(s) > 2)
        }

    def __call__(self, lifetime: Lifetime) -> str:
        value, producer = lifetime.value, lifetime.producer
        if role := value.role or role_by_name(value.name):
            return role
        if producer is None:
            return "other" if value.name else "activations"  # the latter is a loop's slice
        if (
            producer.phase in ("backward", "other")
            and tuple(sorted(value.type.shape)) in self._weight_shapes
        ):
            return "gradients"
        return "other" if producer.phase == "other" else "activations"
