"""Digests for `assert_equal`, which are equal only if the values really are.

Some parts of a tree cannot be sent: functions, and the static objects of pytree nodes. A receiver
takes those from its own template, so there their names are enough. Two closures of one name may
hold different numbers, though. So here each is taken apart, and what cannot be is an error.
"""

from __future__ import annotations

import contextlib
import copyreg
import dis
import enum
import functools
import site
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from .._errors import LeafError
from . import _format as f
from ._encode import Digester, check_readable, is_whole
from ._format import PyTree, TreeNode
from ._names import find, label

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def fingerprint(value: PyTree, on_sharded: Callable[[], None] | None = None) -> bytes:
    """Raises LeafError, with the path, for a part that cannot be compared."""
    return Fingerprinter(on_sharded).digest(value)


class Fingerprinter(Digester):
    """For an array that is sharded over hosts it calls `on_sharded`, and uses only its type."""

    def __init__(self, on_sharded: Callable[[], None] | None) -> None:
        super().__init__()
        self._on_sharded = on_sharded
        self._around: list[object] = []  # the functions and objects that are being taken apart
        self._globals_seen: set[tuple[int, str]] = set()

    def jax_array(self, value: jax.Array) -> TreeNode:
        check_readable(value)
        if is_whole(value) or self._on_sharded is None or self._around:
            return super().jax_array(value)
        self._on_sharded()
        return [f.LOCAL, f"sharded {value.dtype}{list(value.shape)}", None]

    def array(self, value: np.ndarray, kind: int) -> list[Any]:
        if self._around and value.dtype == object:  # such as the devices of a mesh
            return self.node(value.tolist(), len(self._around))
        return super().array(value, kind)

    def instance(self, value: PyTree, depth: int) -> TreeNode:
        if isinstance(value, enum.Enum) and _name_of(type(value)) is None:
            return self._taken_apart(value, label(type(value)), {"value": value.value}, depth)
        return super().instance(value, depth)

    def static_object(self, value: object) -> object:
        return _object_parts(value)

    def static_data(self, data: object, depth: int) -> bytes:
        inner = Fingerprinter(None)
        inner._around = [*self._around, None]
        try:
            return inner.digest(data, depth + 1)
        except LeafError as error:
            raise LeafError(f"has static data with a part that {error.problem}") from None

    def function(self, value: Any, depth: int) -> TreeNode:
        if name := _name_of(value):
            return [f.NAMED, name]
        if isinstance(value, types.FunctionType):
            parts = self._function_parts(value)
        elif isinstance(value, type):
            parts = _class_parts(value)
        else:
            parts = _object_parts(value)
        return self._taken_apart(value, label(value), parts, depth)

    def unknown(self, value: PyTree, depth: int) -> TreeNode:
        if not self._around:
            return super().unknown(value, depth)  # a leaf of the tree itself must be data
        if isinstance(value, types.ModuleType):
            return [f.NAMED, value.__name__]
        return self._taken_apart(value, label(type(value)), _object_parts(value), depth)

    def _taken_apart(self, value: object, name: str, parts: dict[str, Any], depth: int) -> TreeNode:
        for level, outer in enumerate(self._around):
            if outer is value:
                return [f.LOCAL, f"{name} again, from level {level}", None]
        self._around.append(value)
        try:
            return self.branch(f.OBJECT, name, list(parts), parts.values(), depth)
        finally:
            self._around.pop()

    def _function_parts(self, function: types.FunctionType) -> dict[str, Any]:
        """Its code, and what it reads other than its arguments, by the names in its source."""
        code = function.__code__
        parts = {
            "__code__": fingerprint(_code_as_data(code)).hex()[:32],
            "__defaults__": function.__defaults__,
            "__kwdefaults__": function.__kwdefaults__,
        }
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                parts[name] = cell.cell_contents
        # A library keeps caches in globals and on its functions, but a program keeps settings.
        if not code.co_filename.startswith(_INSTALLED):
            parts |= {f"<{name}>": item for name, item in sorted(vars(function).items())}
            for name in _globals_read(code):
                key = id(function.__globals__), name
                if name in function.__globals__ and key not in self._globals_seen:
                    self._globals_seen.add(key)
                    parts[name] = function.__globals__[name]
        return parts


def _name_of(value: object) -> str | None:
    """The name under which every host imports this. A script may define anything under a name."""
    name = label(value)
    return name if find(name) is value and not name.startswith("__main__:") else None


def _code_as_data(code: types.CodeType) -> list[Any]:
    """What the code does, without the file and the lines, which may differ between hosts."""
    constants = [_code_as_data(c) if isinstance(c, types.CodeType) else c for c in code.co_consts]
    arguments = code.co_argcount, code.co_kwonlyargcount, code.co_varnames
    return [code.co_code, code.co_exceptiontable, constants, code.co_names, arguments]


def _globals_read(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _globals_read(constant)


def _class_parts(cls: type) -> dict[str, Any]:
    """The bases, attributes and methods of a class that a script or a function made."""
    if issubclass(cls, enum.Enum):  # its other attributes are caches
        return {name: member.value for name, member in cls.__members__.items()}
    parts: dict[str, Any] = {"__bases__": cls.__bases__}
    for name, item in sorted(vars(cls).items()):
        is_generated = name.startswith("__") and not isinstance(item, types.FunctionType)
        if not is_generated and name != "_abc_impl":
            parts[name] = item
    return parts


def _object_parts(value: Any) -> dict[str, Any]:
    """The state of an object, as its class would give it to `copy` or `pickle`."""
    if isinstance(value, jax.Device):
        return {"platform": value.platform, "id": value.id}
    if isinstance(value, jax.stages.Wrapped | staticmethod | classmethod):
        return {"__wrapped__": value.__wrapped__}  # type: ignore[union-attr]
    if label(type(value)) == "flax.ids:FlaxId":  # counts the linen modules made on this host
        return {}
    if isinstance(value, types.CodeType):
        return {"__code__": _code_as_data(value)}
    if isinstance(value, property):
        return {"fget": value.fget}
    if isinstance(value, functools.cached_property):
        return {"func": value.func}
    if isinstance(value, types.MethodType):
        return {"__self__": value.__self__, "__func__": value.__func__}
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:
        raise _opaque(value) from None
    if isinstance(reduced, str):  # a singleton, or a wrapper such as `functools.cache`
        wrapped = getattr(value, "__wrapped__", None)
        if wrapped is None and not reduced.replace(".", "_").isidentifier():
            raise _opaque(value)  # no module can hold it by that name, as with `np.frompyfunc`
        return {"__name__": reduced, "__wrapped__": wrapped}
    _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    parts = {"<arguments>": arguments, "<items>": [*(items or ()), *(pairs or ())]}
    if type(state) is dict and all(type(name) is str for name in state):
        return parts | dict(sorted(state.items()))
    return parts | {"<state>": state}


def _opaque(value: object) -> LeafError:
    return LeafError(
        f"is a {label(type(value)).replace(':', '.')}, whose contents cannot be compared. "
        "Leave it out, or compare the settings that it was made from."
    )
