"""Read and write a dataclass as TOML, with the types and the ranges that its fields declare.

People write these files by hand. So quantities carry their units, which is all that is added to
msgspec here, besides naming a misspelt field.
"""

from __future__ import annotations

import copy
import re
import tomllib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, inspect

from op_cost_tracer._util.checks import suggest
from op_cost_tracer._util.files import PathLike, read_text, refuse_newer
from op_cost_tracer._util.units import parse_quantity, write_quantity

T = TypeVar("T")

Bytes = Annotated[int, Meta(ge=0, le=2**62, extra={"unit": "B"})]
Rate = Annotated[float, Meta(ge=0, le=1e24, extra={"unit": "B/s"})]
Flops = Annotated[float, Meta(ge=1, le=1e24, extra={"unit": "FLOP/s"})]
Seconds = Annotated[float, Meta(ge=0, le=1e3, extra={"unit": "s"})]
Count = Annotated[int, Meta(ge=1, le=2**30)]
Number = Annotated[float, Meta(ge=0, le=1e12)]
Share = Annotated[float, Meta(ge=0, le=1)]
PositiveShare = Annotated[float, Meta(ge=1e-9, le=1)]
Origin = Literal["sheet", "measured", "fitted", "guessed"]
_KINDS = {
    "float": "a number",
    "int": "a whole number",
    "str": "text in quotes",
    "bool": "true or false",
    "object": "a table",
    "array": "a list",
}


def read_toml(path: PathLike) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, limit=10**6))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}.") from None


def take_version(data: dict[str, Any], source: str, newest: int) -> int:
    """Remove a file's version from its data, and check it."""
    version = data.pop("version", newest)
    if type(version) is not int or version < 1:
        raise ValueError(
            f"{source}: version is {version!r}, but must be a whole number: version = {newest}."
        )
    refuse_newer(source, version, newest)
    return version


def from_table(data: Mapping[str, Any], kind: type[T], source: str) -> T:
    """An instance of the dataclass `kind`. An error names the `source` and the field."""
    try:
        numbers = _convert(data, inspect.type_info(kind), _read, "")
        return msgspec.convert(numbers, kind)
    except msgspec.ValidationError as error:
        cause = _in_plain_words(_with_key(str(error), numbers, kind), data)
    except ValueError as error:
        cause = str(error)
    raise ValueError(f"{source}: {cause}{'' if cause[-1] in '.?' else '.'}")


def to_table(value: object) -> dict[str, Any]:
    """The reverse of `from_table`. Fields that are None are left out."""
    return _convert(msgspec.to_builtins(value), inspect.type_info(type(value)), write_quantity, "")


def _read(text: object, unit: str) -> float:
    number = parse_quantity(text, unit)
    return round(min(number, 1e30)) if unit == "B" else number


def _convert(data: Any, kind: inspect.Type, quantity: Callable[[Any, str], Any], name: str) -> Any:
    """`data`, with `quantity` applied to each field that has a unit."""
    if isinstance(kind, inspect.UnionType):  # with None
        kind = kind.types[0]
    if isinstance(kind, inspect.Metadata) and kind.extra:
        try:
            return quantity(data, kind.extra["unit"])
        except ValueError as error:
            raise ValueError(f"{name} {error}") from None
    if isinstance(kind, inspect.LiteralType) and data not in kind.values:
        raise ValueError(f"{name} is {data!r:.60}, but must be one of {list(kind.values)}")
    if isinstance(kind, inspect.VarTupleType) and isinstance(data, list | tuple):
        return [_convert(item, kind.item_type, quantity, name) for item in data]
    if not isinstance(data, Mapping):
        return data
    kinds = {field.name: field.type for field in getattr(kind, "fields", ())}
    names = list(kinds)
    if isinstance(kind, inspect.DictType) and isinstance(kind.key_type, inspect.LiteralType):
        names = list(kind.key_type.values)
    converted = {}
    for key, value in data.items():
        path = f"{name}.{key}".lstrip(".")
        if names and key not in names:
            raise ValueError(f"there is no field {path!r}. {suggest(key, names)}")
        if value is not None:
            own = kind.value_type if isinstance(kind, inspect.DictType) else kinds.get(key, kind)
            converted[key] = _convert(value, own, quantity, path)
    return converted


def _with_key(message: str, data: dict[str, Any], kind: type) -> str:
    """msgspec writes [...] for a table's key. Find it by trying each entry alone."""
    if table := re.search(r"`\$\.([\w.]+)\[\.\.\.\]", message):
        *outer, name = table[1].split(".")
        parent = trial = copy.deepcopy(data)
        for part in outer:
            parent = parent[part]
        for key, value in parent[name].items():
            parent[name] = {key: value}
            try:
                msgspec.convert(trial, kind)
            except msgspec.ValidationError as error:
                if str(error) == message:
                    return message.replace("[...]", f"['{key}']")
    return message


def _in_plain_words(message: str, data: Any) -> str:
    """One of msgspec's messages, with the field first and its value as it was written."""
    cause, _, place = message.partition(" - at `$.")
    place = place.removesuffix("`")
    if missing := re.fullmatch(r"Object missing required field `(.*)`", cause):
        return f"the field {f'{place}.{missing[1]}'.lstrip('.')!r} is missing"
    if not place:
        return message
    for field, index, key in re.findall(r"(\w+)|\[(\d+)\]|\['(.*)'\]", place, re.DOTALL):
        data = data[int(index) if index else field or key]
    expected = re.match(r"Expected `(\w+)[^`]*`(?: ([<>])= (\S+))?", cause)
    if not expected:
        return f"{place} is {data!r:.60}: {cause}"
    kind, side, bound = expected.groups()
    if side:
        wanted = f"at {'most' if side == '<' else 'least'} {float(bound):g}"
    else:
        wanted = _KINDS.get(kind, kind)
    return f"{place} is {data!r:.60}, but must be {wanted.replace('at least 1e-09', 'above 0')}"
