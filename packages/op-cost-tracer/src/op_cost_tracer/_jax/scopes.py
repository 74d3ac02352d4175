"""Read an equation's layer, phase and regions from its name stack, and its source line."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from op_cost_tracer._graph.nodes import RegionContext
from op_cost_tracer._graph.regions import MARKER, Region
from op_cost_tracer._jax import _compat
from op_cost_tracer._jax._compat import NameStack, Traceback

TAG = "op_cost_tag_"  # numbers the equations of a program that goes to XLA's partitioner

# Scopes that libraries add and that name no layer: einsum's subscripts, and a module's class.
_LIBRARY_SCOPES = re.compile(
    rf"{TAG}\d+|checkpoint|splash_m[hq]a_.*|eqx\..*|.*->.*|[a-zA-Z. ]*(,[a-zA-Z. ]*)+",
    re.S,
)
_LIBRARIES = """jax jaxlib flax equinox haliax optax jaxtyping einops opt_einsum pytree_types
    jax_gather_ops op_cost_tracer contextlib functools threading""".split()  # noqa: SIM905
_BUILT_IN_MODELS = Path(__file__).parents[1] / "_models"


@functools.cache
def is_library(path: str) -> bool:
    """Whether a file is part of a library. A user's folder may have the name of one."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    roots = tuple(file.removesuffix("__init__.py") for file in files if file)
    own = Path(path).is_relative_to(_BUILT_IN_MODELS)
    return path.startswith((*roots, "<string", "<frozen")) and not own


class NameScope:
    """The layer, phase and regions at one point of an inlined call."""

    __slots__ = ("_entered", "context", "layer", "names", "phase")

    def __init__(self, names: tuple[str, ...], phase: str, context: RegionContext) -> None:
        self.names = names
        self.layer = "/".join(names)
        self.phase = phase
        self.context = context
        self._entered: dict[Any, NameScope] = {}

    def call(self) -> NameScope:
        """A fresh copy, so that two calls of one function are two kernels of its fused regions."""
        return NameScope(self.names, self.phase, self.context)

    def enter(self, name_stack: NameStack, reader: ScopeReader) -> NameScope:
        """The scope of an equation with this name stack. Most stacks recur, so it is cached."""
        scope = self._entered.get(name_stack)
        if scope is None:
            scope = self._entered[name_stack] = reader.read(self, name_stack)
        return scope


class ScopeReader:
    """Turns name stacks into `NameScope`s, and tracebacks into source lines."""

    def __init__(self, class_names: Collection[str]) -> None:
        self._class_names = class_names
        self._forward: set[tuple[str, ...]] = set()
        self.line = functools.cache(_user_line)
        self.repeats = False

    def read(self, outer: NameScope, name_stack: NameStack) -> NameScope:
        phase, scopes = outer.phase, []
        for name, is_transform in _compat.stack_entries(name_stack):
            if name == "rematted_computation":
                phase = "recompute"
            elif not is_transform:
                scopes.append(name)
            elif name == "transpose" and phase != "recompute":
                phase = "backward"
            elif name == "jvp" and phase == "other":
                phase = "forward"
        names = self._names(outer, scopes)
        if phase == "backward" or phase == "recompute":
            names = self._drop_repeated_scopes(outer, scopes, names)
        if phase != "backward":
            self._forward.update(names[:end] for end in range(len(outer.names), len(names) + 1))

        context = outer.context
        for marker in dict.fromkeys(name for name in scopes if name.startswith(MARKER)):
            context = Region.decode(marker).within(context, outer)
        self.repeats |= context.repeat > 1
        return NameScope(names, phase, context)

    def _names(self, outer: NameScope, scopes: list[str]) -> tuple[str, ...]:
        names = list(outer.names)
        for name, following in zip(scopes, [*scopes[1:], ""], strict=False):
            noise = _LIBRARY_SCOPES.fullmatch(name) or name.partition(".")[0] in self._class_names
            if not name.startswith(MARKER) and (following.startswith(MARKER) or not noise):
                names.append(name)
        return tuple(names)

    def _drop_repeated_scopes(
        self, outer: NameScope, scopes: list[str], names: tuple[str, ...]
    ) -> tuple[str, ...]:
        """JAX repeats the enclosing scopes when it transposes a checkpoint or a custom rule."""
        if names not in self._forward:
            for size in range(len(scopes) // 2, 0, -1):
                if scopes[:size] == scopes[size : 2 * size]:
                    return self._drop_repeated_scopes(
                        outer, scopes[size:], self._names(outer, scopes[size:])
                    )
        return names


def _user_line(traceback: Traceback) -> str:
    """The innermost line of the user's own code, or "" if there is none."""
    for code, instruction in _compat.frames(traceback):
        if not is_library(code.co_filename):
            return f"{os.path.basename(code.co_filename)}:{_compat.line_number(code, instruction)}"
    return ""
