"""Declare an option once, with its type, default, check and help."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from op_cost_tracer._util.checks import suggest

F = TypeVar("F", bound=Callable[..., Any])


class OptionKind(NamedTuple):
    """The values that an option takes. Both functions raise an error that says what is wrong."""

    check: Callable[[str, str, Any], Any]  # (caller, name, value) to the value's usual form
    parse: Callable[[str], Any] | None  # from a flag's text; a switch has none
    metavar: str = ""
    choices: Collection[str] = ()  # for completion


def option(default: Any, kind: OptionKind, help: str, *, training: bool = False) -> Any:
    """A field of a `Declared`. With `training`, only a training step may set it."""
    metadata = {"kind": kind, "help": help, "training": training}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def defaults_of(struct: type[Declared]) -> dict[str, Any]:
    return {field.name: _default(field) for field in dataclasses.fields(struct)}


def _default(field: dataclasses.Field[Any]) -> Any:
    return {} if field.default is dataclasses.MISSING else field.default


@dataclasses.dataclass(frozen=True, kw_only=True)
class Declared:
    """A set of options. Each is checked, and put in its usual form, when the set is made."""

    where: ClassVar[str]  # starts its errors

    def __post_init__(self) -> None:
        for name, field in self.__dataclass_fields__.items():
            if field.metadata and (value := getattr(self, name)) is not field.default:
                check = field.metadata["kind"].check
                value = _default(field) if value is None else check(self.where, name, value)
                object.__setattr__(self, name, value)

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """The options from a user's keywords, of which any may be misspelt."""
        known = defaults_of(cls)
        for name in keywords:
            if name not in known:
                raise UnknownOption(
                    f"{cls.where}: there is no option {name!r}. {suggest(name, known)}"
                )
        return cls(**keywords)

    def chosen(self) -> dict[str, Any]:
        """The options that differ from their defaults, as plain data."""
        defaults = defaults_of(type(self))
        values = {name: getattr(self, name) for name in defaults}
        return {name: _plain(value) for name, value in values.items() if value != defaults[name]}


class UnknownOption(TypeError, ValueError):
    """A keyword that names no option."""


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else getattr(value, "name", value)


def takes(*structs: type[Declared], but: Collection[str] = ()) -> Callable[[F], F]:
    """Show these options in the signature and the docstring of a function, for its `**options`."""
    fields = [f for struct in structs for f in dataclasses.fields(struct) if f.name not in but]
    defaults = {name: value for struct in structs for name, value in defaults_of(struct).items()}

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        named += [keyword(f.name, default=defaults[f.name], annotation=f.type) for f in fields]
        vars(function)["__signature__"] = signature.replace(parameters=named)
        wrapper = textwrap.TextWrapper(96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        entries = (wrapper.fill(f"{f.name}: {f.metadata['help']}") for f in fields)
        text = inspect.getdoc(function) or ""
        function.__doc__ = text.replace("    **options", "\n".join(entries))
        return function

    return decorate
