"""Find the modules, optimisers and tensors that a call can reach, and put them back afterwards."""

from __future__ import annotations

import functools
import inspect
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from op_cost_tracer.torch import _compat

_STATEFUL = (Module, Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
_ATOMS = (str, bytes, int, float, type, types.ModuleType, type(None), torch.dtype, torch.device)
_CONTAINERS = (dict, list, set, deque)
_DEEPEST = 6  # how many levels of nested objects are searched for modules
_LONGEST = 100_000  # a longer container is taken for a data set, and is not searched


class ReachableObjects:
    def __init__(self) -> None:
        self.roots: list[tuple[str, Module]] = []
        self.paths: dict[int, str] = {}  # the layer path of each module, by id
        self.modules: dict[int, Module] = {}
        self.tensors: dict[int, tuple[str, Any]] = {}
        self.arguments: set[int] = set()  # the tensors that the call was given
        self._seen: dict[int, Any] = {}
        self._contents: list[tuple[Any, Any]] = []
        self._found: list[tuple[str, Module]] = []

    def explore(self, name: str, start: Any, *, argument: bool = False) -> None:
        """Search from `start` for modules and tensors, and save the containers that may change."""
        # `owned` is whether an object belongs to something that must be left as it was.
        pending = deque([(name, start, 0, argument)])
        while pending:
            name, item, depth, owned = pending.popleft()
            if isinstance(item, torch.Tensor):
                self.tensors.setdefault(id(item), (name, item))
                if argument:
                    self.arguments.add(id(item))
                continue
            if id(item) in self._seen or depth > _DEEPEST:
                continue
            self._seen[id(item)] = item
            if isinstance(item, _STATEFUL) or _compat.is_wrapper_state(item):
                owned, depth = True, 0
                if isinstance(item, Module):
                    self._found.append((name, item))
            if isinstance(item, (*_CONTAINERS, tuple)):
                children = self._open(name, item, owned)
            elif isinstance(item, types.FunctionType | types.MethodType | functools.partial):
                children, depth, owned = list(_reached_by(item)), depth + 1, False
            elif isinstance(getattr(item, "__dict__", None), dict):
                if type(item).__module__.partition(".")[0] in ("logging", "threading", "_pytest"):
                    continue
                children, depth = self._open(name, vars(item), owned, dotted=True), depth + 1
            else:
                continue
            for label, child in children:
                if type(child) in _EMPTIABLE and not child:  # most of a module's attributes
                    if owned:
                        self._contents.append((child, ()))
                elif not isinstance(child, _ATOMS):
                    pending.append((label, child, depth, owned))

    def _open(self, name: str, items: Any, owned: bool, *, dotted: bool = False) -> list[Any]:
        if len(items) > _LONGEST:
            return []
        mapping = isinstance(items, dict)
        values = list(items.values() if mapping else items)
        # A list of numbers may be the user's log, and keeps what the call adds. A list of tensors
        # is restored, or it would be left holding abstract ones.
        if not isinstance(items, tuple) and (owned or any(map(torch.is_tensor, values))):
            self._contents.append((items, list(items.items()) if mapping else values))
        if dotted:
            return [(f"{name}.{key}", value) for key, value in items.items()]
        keys = items if mapping else range(len(values))
        labels = [f"{name}[{key!r}]" if isinstance(key, str | int) else name for key in keys]
        return list(zip(labels, values, strict=True))

    def name_modules(self) -> list[tuple[str, Module]]:
        """Give paths to the modules found since the last call, and return the new roots."""
        found, self._found = self._found, []
        inner = {id(child) for _, module in found for child in _compat.children(module)}
        roots = [
            pair for pair in found if id(pair[1]) not in inner and id(pair[1]) not in self.paths
        ]
        # A lone model's paths have no prefix. A module with no parameters, such as a loss, does
        # not count as a second model.
        holders = [root for _, root in roots if next(root.parameters(), None) is not None]
        only = (holders or [root for _, root in roots]) if not self.roots else []
        for name, root in roots:
            prefix = "" if len(only) == 1 and only[0] is root else name.replace(".", "/")
            for path, module in root.named_modules():
                self.modules[id(module)] = module
                path = ".".join(part for part in path.split(".") if part != "_orig_mod")  # compiled
                self.paths.setdefault(id(module), f"{prefix}/{path.replace('.', '/')}".strip("/"))
                for key, tensor in _compat.own_tensors(module):
                    if torch.nn.parameter.is_lazy(tensor):
                        raise ValueError(
                            f"trace: {path or name} is a lazy module, and its first call would "
                            "change it. Call the model once before you trace it."
                        )
                    if tensor is not None:
                        self.tensors[id(tensor)] = ".".join(filter(None, (name, path, key))), tensor
        self.roots += roots
        return roots

    def restore(self) -> None:
        for container, before in reversed(self._contents):
            if not (container or before):
                continue
            mapping = isinstance(container, dict)
            now = [x for pair in container.items() for x in pair] if mapping else list(container)
            then = [x for pair in before for x in pair] if mapping else before
            if len(now) != len(then) or any(a is not b for a, b in zip(now, then, strict=True)):
                container.clear()
                if mapping:
                    for key, value in before:
                        container[key] = value
                else:
                    (container.update if isinstance(container, set) else container.extend)(before)


_EMPTIABLE = frozenset({*_CONTAINERS, _compat.HookTable})


def _reached_by(fn: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(fn, functools.partial):
        yield from (("fn", fn.func), *(("model", arg) for arg in fn.args), *fn.keywords.items())
    elif inspect.ismethod(fn):
        yield from (("self", fn.__self__), ("fn", fn.__func__))
    else:
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            try:
                yield name, cell.cell_contents
            except ValueError:  # not yet assigned
                continue
        yield from (("default", value) for value in fn.__defaults__ or ())
        yield from (fn.__kwdefaults__ or {}).items()
        if "-packages" not in fn.__code__.co_filename:
            names = _global_names(fn.__code__)
            yield from ((name, fn.__globals__[name]) for name in names if name in fn.__globals__)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)
