"""Quantities with units, read from profiles and written for people."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Mapping
from decimal import Decimal

_PREFIXES = {"": 1, "k": 10**3, "K": 10**3, **{p: 1000 ** (i + 2) for i, p in enumerate("MGTPE")}}
_BINARY = {f"{p}i": 1024 ** (i + 1) for i, p in enumerate("KMGTP")}
_BYTES = {f"{prefix}B": Decimal(scale) for prefix, scale in (_PREFIXES | _BINARY).items()}
_UNITS: dict[str, dict[str, Decimal]] = {
    "B": _BYTES,
    "B/s": {
        **{name + per: scale for name, scale in _BYTES.items() for per in ("/s", "ps")},
        **{
            p + bit: Decimal(s) / 8 for p, s in _PREFIXES.items() for bit in ("b/s", "bit/s", "bps")
        },
    },
    "FLOP/s": {
        prefix + name: Decimal(scale)
        for prefix, scale in _PREFIXES.items()
        for name in ("FLOP/s", "FLOPS", "FLOPs", "FLOPs/s", "OP/s", "OPS")
    },
    "s": {
        name: Decimal(10) ** power
        for name, power in {"s": 0, "ms": -3, "us": -6, "µs": -6, "μs": -6, "ns": -9}.items()
    },
}
_EXAMPLES = {"B": "80 GiB", "B/s": "3.35 TB/s", "FLOP/s": "989 TFLOP/s", "s": "5 us"}
_QUANTITY = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)\s*(\S+)\s*")


def parse_quantity(text: object, unit: str) -> float:
    """The number in a text such as "3.35 TB/s", in the base `unit`: B, B/s, FLOP/s or s.

    The error's message continues a sentence whose subject the caller supplies.
    """
    match = _QUANTITY.fullmatch(text) if isinstance(text, str) else None
    if match is None or match[2] not in _UNITS[unit]:
        raise ValueError(
            f'is {text!r}, but must be a number and its unit, like "{_EXAMPLES[unit]}"'
        )
    return float(Decimal(match[1]) * _UNITS[unit][match[2]])


def parse_amount(name: str, value: object) -> int:
    """A large count, given as a number or as a text such as "15T", "300B" or "1.4e12"."""
    scales = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
    text = "" if isinstance(value, bool) else re.sub("[,_ ]", "", f"{value!s:.40}".lower())
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d{1,2})?)([kmbgt]?)", text)
    if not match or not 1 <= (amount := int(Decimal(match[1]) * scales[match[2]])) <= 10**18:
        raise ValueError(
            f"{name} is {value!r:.40}, but must be a count from 1 to 1e18, like 15T or 300B."
        )
    return amount


def write_quantity(value: float, unit: str) -> str:
    """Text that `parse_quantity` reads back as exactly `value`."""
    number = Decimal(str(value))
    if unit == "B" and value and value % 2**30 == 0:
        return f"{int(value) // 2**30} GiB"
    if unit == "B" and value and value % 2**20 == 0:
        return f"{int(value) // 2**20} MiB"
    names = ["s", "ms", "us"] if unit == "s" else [p + unit for p in ("T", "G", "M", "")]
    name = next((name for name in names if number >= _UNITS[unit][name]), names[-1])
    return f"{(number / _UNITS[unit][name]).normalize():f} {name}"


def format_count(count: float) -> str:
    """Three digits and an SI prefix: `474 T`."""
    power = min(8, int(math.log10(count * 1.0005)) // 3) if count >= 1 else 0
    return f"{count / 1000**power:.3g} {' kMGTPEZY'[power]}".strip()


def format_bytes(count: float, *, binary: bool = False) -> str:
    """Such as `85.9 GB`. pytree-types has the same, but to import that is to import JAX."""
    base, prefixes, unit = (1024, "KMGTPEZY", "iB") if binary else (1000, "kMGTPEZY", "B")
    power = sum(abs(count) >= (base - 0.05) * base**n for n in range(len(prefixes)))
    return (
        f"{count / base**power:,.1f} {prefixes[power - 1]}{unit}" if power else f"{round(count)} B"
    )


def parse_seconds(name: str, value: object) -> float:
    """A time above zero, given as seconds or as a text such as "910ms"."""
    try:
        number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        seconds = float(value) if number else parse_quantity(value, "s")  # type: ignore[arg-type]
    except (ValueError, OverflowError):
        seconds = math.nan
    if not 1e-9 <= seconds <= 1e9:
        raise ValueError(
            f"{name} is {value!r:.40}, but must be a time above 0 with its unit, like 30ms or 1.5s."
        )
    return seconds


def format_seconds(seconds: float) -> str:
    steps = (1, "s"), (1e-3, "ms"), (1e-6, "µs")
    scale, name = next((step for step in steps if seconds >= 0.9995 * step[0]), steps[-1])
    value = seconds / scale
    return f"{value:,.0f} {name}" if value >= 100 else f"{value:.3g} {name}"


def format_amount(number: float) -> str:
    """Three digits, or all the whole ones."""
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def format_mesh(mesh: Mapping[str, int]) -> str:
    """Such as `fsdp=8,tp=2`. Axes of size 1 are left out."""
    return ",".join(f"{axis}={size}" for axis, size in mesh.items() if size > 1)
