"""The walk from a function to all that it reaches.

What it finds is a graph of named `Part`s: the user's functions and classes, and the variables that
those read. A part's digest covers its own data and only the names of the parts that it refers to.
So a change shows in the one part that it was made to, and that part's name can be reported.
Installed libraries are not entered: their functions and classes count by name.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import importlib.util
import io
import itertools
import os
import sys
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from ._bytecode import Chain, read_code
from ._contents import ATOMS, Contents, Unreadable, attributes_of, closure_of, contents
from ._digest import Seen, fold
from ._modules import import_if_users, is_users, is_users_function, name_of, qualified_name

_ALLOWANCE = 4096  # entries of a variable, shared out among its levels, that have their own digests
_SAMPLE = 100  # members that a skim takes from a long container
# Globals that Python sets. They describe a module, and are none of its settings.
_MODULE_NOTES = {"__name__", "__doc__", "__package__", "__loader__", "__spec__", "__file__"}
_MODULE_NOTES |= {"__path__", "__cached__", "__builtins__", "__annotations__"}


class Piece(NamedTuple):
    """A variable, or an entry or attribute inside one."""

    value: Any
    digest: bytes


@dataclasses.dataclass(eq=False)
class Part:
    """A definition or a variable. `Walk.reach` fills in the fields from `pieces` on."""

    label: str
    place: str  # the module or function that holds a variable; empty for a definition
    read: Callable[[], Any]  # gives its present value
    owner: object = None  # a module, class or function whose `attribute` it is
    attribute: str = ""
    pieces: dict[str, Piece] = dataclasses.field(default_factory=dict)  # by name
    needs: list[Part] = dataclasses.field(default_factory=list)
    words: set[str] = dataclasses.field(default_factory=set)  # the names and strings in it

    @property
    def name(self) -> str:
        return f"{self.label} in {self.place}" if self.place else self.label

    @property
    def digest(self) -> bytes:
        """Of a part from `Walk.of`, which is in one piece."""
        return self.pieces[""].digest


def key_token(text: str) -> str:
    """Stands for a key, given as its `repr`, in a piece's name. A key may itself be a secret."""
    return f"[#{hashlib.sha256(text.encode()).hexdigest()[:12]}]"


class Walk:
    """Finds parts and takes digests. It reads each part once, when it is first reached.

    A subclass can override `take_apart` to treat some values in its own way.
    """

    imports_modules = False  # whether to import what the user's functions would import as they run

    def __init__(self) -> None:
        self.unread: list[object] = []  # the values that count only by their type
        self.assigned: set[tuple[str, str]] = set()  # the globals that the code assigns, by module
        self._parts: dict[Hashable, Part] = {}
        self._name_counts: collections.Counter[str] = collections.Counter()
        self._begin(Part("", "", tuple))

    def _begin(self, part: Part, whole: bool = False, as_argument: bool = False) -> None:
        self._current, self._whole, self._as_argument = part, whole, as_argument

    def of(self, value: object, *, whole: bool = False, as_argument: bool = False) -> Part:
        """A value as a part with no name, which has the value's digest and needs.

        Args:
            value: anything.
            whole: has the digest cover a function that its name does not tell from others: a lambda,
                a closure or a wrapper. Otherwise such a function is a part of its own.
            as_argument: compares as a sweep's shared arguments are: dicts in any order, and arrays
                by their elements. A value that cannot be read is then an error.
        """
        part = Part("", "", lambda: value)
        self._begin(part, whole, as_argument)
        part.pieces[""] = Piece(value, self._fold(value, {}))
        return part

    def digest(self, value: object, *, as_argument: bool = False) -> bytes:
        """The digest of a value, with its lambdas, closures and wrappers."""
        return self.of(value, whole=True, as_argument=as_argument).digest

    def reach(self, roots: Iterable[Part]) -> list[Part]:
        """These parts, and all that they need."""
        found = list(dict.fromkeys(roots))
        known = set(found)
        for part in found:  # the list grows
            if not part.pieces:
                self._fill(part)
            for needed in part.needs:
                if needed not in known:
                    known.add(needed)
                    found.append(needed)
        return found

    def changed(self) -> set[str]:
        """The names of the pieces that are no longer as they were read."""
        names = set()
        for part in [part for part in self._parts.values() if part.pieces]:
            now = Part(part.label, part.place, part.read)
            self._fill(now)
            for name, piece in part.pieces.items():
                if name not in now.pieces or now.pieces[name].digest != piece.digest:
                    names.add(name)
                    if (
                        type(piece.value) is list
                    ):  # a log, whose old entries mean no more than its new
                        start = name.removesuffix(f" in {part.place}") + "["
                        names.update(inner for inner in part.pieces if inner.startswith(start))
        return names

    def take_apart(self, value: Any) -> Contents:
        if type(value) in (tuple, list, dict):
            return contents(value, self._as_argument)
        if isinstance(value, types.ModuleType):
            if is_users(value.__name__):
                self._definition(value)
            return Contents("module", [value.__name__])
        if _is_definition(value):
            is_known_by_name = name_of(value) and not hasattr(value, "__wrapped__")
            if self._whole and not (is_known_by_name or isinstance(value, type)):
                return self._inside(value)
            return Contents("definition", [self._definition(value).label])
        if value is os.environ or value is os.getenv:
            self._current.words.add("environ")
        if callable(value) and (name := name_of(value)):
            return Contents("installed", name)
        return self._inside(value)

    def leave_unread(self, value: object) -> Contents:
        self.unread.append(value)
        file_name = getattr(value, "name", None) if issubclass(type(value), io.IOBase) else None
        return Contents("unread", [type(value), file_name if isinstance(file_name, str) else None])

    def _inside(self, value: Any) -> Contents:
        if is_users_function(value):
            held = {name: _without_module(read()) for name, read in _held_by(value).items()}
            return Contents("function", [self._code_of(value), held])
        return contents(value, self._as_argument)

    def _try(self, take_apart: Callable[[Any], Contents], value: object) -> Contents:
        """Looking into a value runs its own code, which may raise anything."""
        try:
            return take_apart(value)
        except Exception as error:
            if self._as_argument:
                raise Unreadable(str(error)) from error
            return self.leave_unread(value)

    def _fold(self, value: object, seen: Seen) -> bytes:
        return fold(value, functools.partial(self._try, self.take_apart), seen, self._current.words)

    # Finding parts

    def _need(self, key: Hashable, part: Part) -> Part:
        """Note that the current part needs this one, or the one that already has this key."""
        if key not in self._parts:
            self._parts[key] = part
            # All closures of one function have the same name.
            self._name_counts[name := part.name] += 1
            if self._name_counts[name] > 1:
                part.label += f" ({self._name_counts[name]})"
        self._current.needs.append(self._parts[key])
        return self._parts[key]

    def _definition(self, obj: Any) -> Part:
        is_module = isinstance(obj, types.ModuleType)
        label = (
            f"the names in {obj.__name__}" if is_module else f"the code of {qualified_name(obj)}"
        )
        return self._need(id(obj), Part(label, "", lambda: obj))

    def _global(self, scope: dict[str, Any], name: str) -> Any:
        module_name = str(scope.get("__name__"))
        module = sys.modules.get(module_name)
        owner = module if getattr(module, "__dict__", None) is scope else None
        read = functools.partial(scope.get, name)
        self._need((id(scope), name), Part(name, module_name, read, owner, name))
        return scope[name]

    def _follow(self, value: object, attributes: Chain) -> None:
        """Go down `package.config.RATE`. A module that is used as a value is needed whole."""
        if value is sys and attributes[:1] == ("argv",):
            self._global(vars(sys), "argv")
        for name in attributes:
            if not _is_users_module(value):
                return
            if name not in vars(value):
                if "__getattr__" in vars(value):
                    self._global(vars(value), "__getattr__")
                return
            value = self._global(vars(value), name)
        if _is_users_module(value):
            self._definition(value)

    def _code_of(self, f: types.FunctionType) -> list[Any]:
        """What stands for a function's code. The globals that it reads become needs."""
        first_need = len(self._current.needs)
        reading, scope = read_code(f.__code__), f.__globals__
        self._current.words |= reading.words
        self.assigned.update((str(scope.get("__name__")), name) for name in reading.assigned)
        chains = [chain for chain in reading.globals if chain[0] in scope]
        if any(chain[0] in ("globals", "eval") for chain in reading.globals):
            chains += [(name,) for name in _public(scope)]
        for name, *attributes in chains:
            if name not in _MODULE_NOTES:
                self._follow(self._global(scope, name), tuple(attributes))
        starts: list[tuple[str, object, Chain]] = [
            (name, read(), ()) for name, read in _held_by(f).items()
        ]
        for name, (module, *attributes) in reading.imports:
            starts.append((name, self._imported(f, name, module, attributes), tuple(attributes)))
        for name, value, first in starts:
            if _is_users_module(value) or value is sys:
                for chain in reading.locals:
                    if chain[0] == name:
                        self._follow(value, first + chain[1:])
        return [
            reading.digest,
            sorted({part.attribute for part in self._current.needs[first_need:]}),
        ]

    def _imported(self, f: types.FunctionType, bound: str, module: str, names: list[str]) -> object:
        """The module from which an `import` statement inside `f` starts, if it is loaded."""
        try:
            module = importlib.util.resolve_name(module, f.__globals__.get("__package__"))
        except ImportError:
            return None
        if self.imports_modules:
            for name in (module, *(f"{module}.{name}" for name in names)):
                import_if_users(name)
        binds_package = not names and module.partition(".")[0] == bound
        return sys.modules.get(bound if binds_package else module)

    # Reading parts

    def _fill(self, part: Part) -> None:
        self._begin(part)
        value = part.read()
        if part.place:
            is_attribute = isinstance(part.owner, type) or part.attribute.startswith(".")
            self._split(
                part.label, value if is_attribute else _without_module(value), _ALLOWANCE, {}
            )
        else:
            part.pieces[part.name] = Piece(value, self._fold(self._define(value), {}))

    def _define(self, obj: Any) -> Any:
        """What stands for a definition. The variables in it become needs."""
        if isinstance(obj, types.ModuleType):
            for name in _public(vars(obj)):
                self._follow(self._global(vars(obj), name), ())
            return _public(vars(obj))
        if isinstance(obj, type):
            names = [name for name, value in vars(obj).items() if _counts_in_class(name, value)]
            for name in names:
                read: Callable[[], Any] = functools.partial(vars(obj).get, name)
                label = f"{obj.__qualname__}.{name}"
                self._need((id(obj), name), Part(label, obj.__module__, read, obj, name))
            return [type(obj), obj.__bases__, sorted(names), _fields_of(obj)]
        if is_users_function(obj):
            held = _held_by(obj)
            for name, read in held.items():
                self._need((id(obj), name), Part(name, obj.__qualname__, read, obj, name))
            return [self._code_of(obj), list(held)]
        wrapper = self._try(self._inside, obj)
        return [wrapper.kind, *wrapper.members]

    def _split(self, path: str, value: Any, allowance: int, seen: Seen) -> None:
        """Give each entry a digest of its own, so that a counter does not hide the setting beside it."""
        entries = self._entries(value, allowance) if allowance and id(value) not in seen else None
        summary = value if entries is None else [type(value), list(entries)]
        name = f"{path} in {self._current.place}"
        self._current.pieces[name] = Piece(value, self._fold(summary, seen))
        if entries:
            share = allowance // max(2, sum(type(x) not in ATOMS for x in entries.values()))
            seen[id(value)] = value, name.encode()
            for step, entry in entries.items():
                self._split(path + step, entry, share, seen)
            del seen[id(value)]

    def _entries(self, value: Any, allowance: int) -> dict[str, Any] | None:
        """What a small container or a plain object holds, by the expression that reaches it."""
        cls = type(value)
        if cls in (list, tuple, dict, collections.OrderedDict, collections.defaultdict):
            if len(value) > max(allowance, 32):
                return None
            entries = dict(value if isinstance(value, dict) else enumerate(value))
            if not ATOMS.issuperset(map(type, entries)):
                return None
            if cls is collections.defaultdict:
                entries[...] = value.default_factory
            return {key_token(repr(key)): x for key, x in entries.items()}
        if not cls.__dictoffset__ or issubclass(cls, (np.ndarray, jax.Array)):
            return None
        match self._try(self.take_apart, value):
            case Contents("object", [_, arguments, dict(state), [], []]):
                if all(x is cls for x in arguments):
                    return {f".{name}": state[name] for name in sorted(state, key=str)}
        return None


class Skim(Walk):
    """A quick walk that finds parts. Its digests mean nothing, as it skips the bulk of the data."""

    def take_apart(self, value: Any) -> Contents:
        if isinstance(value, (np.generic, jax.Array)):
            return Contents("array")
        if isinstance(value, np.ndarray):
            value = value.ravel().tolist() if value.dtype == object else []
        elif hasattr(type(value), "__dlpack__"):  # another library's tensor
            return Contents("array")
        if type(value) not in (list, tuple, set, frozenset, dict):
            return super().take_apart(value)
        members = [*value, *value.values()] if type(value) is dict else list(value)
        one_of_each_type = dict(zip(map(type, members), members, strict=True))
        if one_of_each_type.keys() <= ATOMS:
            return Contents("sample")
        others = (x for x in members if type(x) not in ATOMS)
        sample = [*itertools.islice(others, _SAMPLE), *one_of_each_type.values()]
        return Contents("sample", [*sample, *filter(callable, members)])

    def _split(self, path: str, value: Any, allowance: int, seen: Seen) -> None:
        super()._split(path, value, 0, seen)


def _is_module(value: object) -> bool:
    return issubclass(type(value), types.ModuleType)  # `isinstance` would consult a proxy


def _is_users_module(value: Any) -> bool:
    return _is_module(value) and is_users(value.__name__)


def _without_module(value: Any) -> object:
    """A module in a variable counts by name, since the code shows which of its attributes matter."""
    return ("module", value.__name__) if _is_module(value) else value


def _public(scope: dict[str, Any]) -> list[str]:
    return sorted(name for name in scope if not name.startswith("__"))


def _is_definition(value: Any) -> bool:
    """Whether this is a function or class of the user's, or a library's wrapper around one."""
    if isinstance(value, type):
        if is_users(value.__module__):
            return True
        # A class that `exec` or `make_dataclass` made claims to be from the standard library.
        # One that a library derived from the user's, as `flax.linen.remat` does, claims that library.
        return name_of(value) is None and (
            any(map(is_users_function, vars(value).values()))
            or any(map(_is_definition, value.__bases__))
        )
    if not callable(value) or isinstance(value, types.MethodType):
        return False
    is_wrapper = "__wrapped__" in getattr(value, "__dict__", ()) and hasattr(value, "__qualname__")
    return is_users_function(value) or (is_wrapper and is_users(value.__module__))


def _counts_in_class(name: str, value: object) -> bool:
    """Leaves out what Python and libraries note in a class, such as `__slotnames__`."""
    if name.startswith("_") and name.endswith("_"):
        is_method = isinstance(value, (types.FunctionType, classmethod, functools.partialmethod))
        is_wrapped = callable(value) and hasattr(value, "__wrapped__")  # such as a jitted method
        is_number = type(value) in (int, float) and name != "__firstlineno__"
        return is_method or is_wrapped or is_number
    return name != "_abc_impl" and not isinstance(value, types.MemberDescriptorType)


def _fields_of(cls: type) -> Any:
    """What a record class declares for its fields, and keeps apart from its attributes and code."""
    pydantic = sys.modules.get("pydantic")
    if pydantic and issubclass(cls, pydantic.BaseModel):
        return [
            (
                name,
                x.annotation,
                x.default,
                x.default_factory,
                x.alias,
                getattr(x, "metadata", None),
            )
            for name, x in getattr(cls, "model_fields", {}).items()
        ]
    if dataclasses.is_dataclass(cls):
        return [(field.name, field.metadata) for field in dataclasses.fields(cls)]
    return getattr(cls, "__struct_defaults__", None)  # msgspec's


def _held_by(f: types.FunctionType) -> dict[str, Callable[[], Any]]:
    """A reader for each of a function's closure variables, default arguments and attributes."""
    held: dict[str, Callable[[], Any]] = {}
    for name, cell in closure_of(f).items():
        held[name] = functools.partial(getattr, cell, "cell_contents")
    positional = f.__code__.co_varnames[: f.__code__.co_argcount]
    defaults = dict(zip(positional[::-1], (f.__defaults__ or ())[::-1], strict=False))
    defaults |= f.__kwdefaults__ or {}
    for name in defaults:
        held[name] = functools.partial(defaults.get, name)
    for name in attributes_of(f):
        if not name.startswith("__"):
            held[f".{name}"] = functools.partial(vars(f).get, name)
    return held
