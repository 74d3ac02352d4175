"""The kinds of option: how each is checked in Python, and read from a flag."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

from op_cost_tracer._options.declare import OptionKind
from op_cost_tracer._options.mesh import AXES, MAX_DEVICES
from op_cost_tracer._software.software import Software
from op_cost_tracer._util.checks import check_choice, check_count, check_number, suggest
from op_cost_tracer._util.dtypes import DTYPE_ALIASES
from op_cost_tracer._util.units import parse_amount, parse_seconds

_DTYPES_OF_SCHEMES = {"nf4": "int4", "awq": "int4", "gptq": "int4", "mxfp4": "fp4", "nvfp4": "fp4"}


def parse_count(text: str, least: int = 1) -> int:
    """`8192`, `8,192` or `8k`. As for a model's context, k is 1024."""
    pattern = r"\s*(\d{1,3}(?:,\d{3}){1,9}|[\d_]{0,29}\d(?:\.\d{1,9})?)\s*([km]?)\s*"
    if match := re.fullmatch(pattern, text.lower()):
        number = Decimal(re.sub("[,_]", "", match[1])) * {"": 1, "k": 2**10, "m": 2**20}[match[2]]
        if number >= least and number == int(number):
            return int(number)
    raise ValueError(f"{text!r} is not a whole number{' above 0' if least else ''}, like 512 or 8k")


def count(most: int, *, least: int = 1) -> OptionKind:
    def check(where: str, name: str, value: Any) -> int:
        number = check_count(where, name, value, least=least)
        if number > most:
            raise ValueError(f"{where}: {name} is {number:,}, above the limit of {most:,}.")
        return number

    return OptionKind(check, functools.partial(parse_count, least=min(least, 1)), "N")


def number(*, least: float = 1e-12, most: float = 1e12) -> OptionKind:
    """A number above 0. As a flag, it may have a currency's sign."""

    def parse(text: str) -> float:
        try:
            return check_number("", "", float(text.strip().lstrip("$€£")), most=1e12)
        except ValueError:
            raise ValueError(f"{text!r} is not a number above 0, like 2.50") from None

    return OptionKind(functools.partial(check_number, least=least, most=most), parse, "X")


def choice(*choices: str) -> OptionKind:
    def check(where: str, name: str, value: Any) -> str:
        check_choice(where, name, value, choices)
        return str(value)

    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"it cannot be {text!r}. {suggest(text, choices)}")
        return text

    return OptionKind(check, parse, f"[{'|'.join(choices)}]", choices)


def dtype(*dtypes: str) -> OptionKind:
    def check(where: str, name: str, value: Any) -> str:
        full = DTYPE_ALIASES.get(str(value).lower(), str(value).lower())
        if name == "weight_dtype" and full in _DTYPES_OF_SCHEMES:
            raise ValueError(
                f"weight_dtype is {full!r}, which is a quantisation scheme and not a dtype. Use "
                f"{_DTYPES_OF_SCHEMES[full]!r}, or to count its scales too, give a config.json "
                "that has a quantization_config."
            )
        check_choice(where, name, full, dtypes)
        return full

    return OptionKind(check, str, "DTYPE", dtypes)


def names(example: str, choices: Collection[str] = ()) -> OptionKind:
    """A list of names, or one text with commas."""

    def check(where: str, name: str, value: Any) -> tuple[str, ...]:
        words = [
            str(word).strip() for word in (value.split(",") if isinstance(value, str) else value)
        ]
        for word in words if choices and value else ():
            check_choice(where, name, word, choices)
        return tuple(words) if value else ()

    return OptionKind(check, str, example, choices)


def _check_mesh(where: str, name: str, mesh: Any) -> dict[str, int]:
    """The axes in device order, without those of size 1."""
    if not isinstance(mesh, Mapping):
        raise TypeError(f"{where}: {name} must be a dict, like {{'tp': 2}}, got {mesh!r:.60}.")
    for axis, size in mesh.items():
        check_choice(where, "a mesh axis", axis, AXES)
        check_count(where, f"the mesh axis {axis}", size)
    sizes = {axis: int(mesh[axis]) for axis in AXES if mesh.get(axis, 1) > 1}
    if (devices := math.prod(sizes.values())) > MAX_DEVICES:
        raise ValueError(f"The mesh has {devices:,} devices, above the limit of {MAX_DEVICES:,}.")
    return sizes


def parse_mesh(text: str) -> dict[str, int]:
    sizes = {}
    for part in filter(str.strip, text.split(",")):
        axis, equals, size = (word.strip().lower() for word in part.partition("="))
        if not equals or axis in sizes:
            raise ValueError(f"{text!r} must give each axis once, like dp=2,fsdp=4")
        sizes[axis] = parse_count(size)
    return sizes


def _check_text(where: str, name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{where}: {name} must be a text or a path, got {value!r:.60}.")
    return os.fspath(value)


def text(metavar: str) -> OptionKind:
    return OptionKind(_check_text, str, metavar)


def _check_software(where: str, name: str, value: Any) -> Software | str:
    return value if isinstance(value, Software) else _check_text(where, name, value)


SWITCH = OptionKind(lambda where, name, value: bool(value), None)
MESH = OptionKind(_check_mesh, parse_mesh, "AXIS=N,...")
AMOUNT = OptionKind(lambda where, name, value: parse_amount(name, value), str, "N")
SECONDS = OptionKind(lambda where, name, value: parse_seconds(name, value), str, "TIME")
SOFTWARE = OptionKind(_check_software, str, "NAME|FILE", Software.names())
