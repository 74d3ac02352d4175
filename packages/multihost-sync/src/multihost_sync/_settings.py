"""The options of a process, from `configure` or the environment."""

from __future__ import annotations

import dataclasses
import numbers
import os
from typing import Any

from ._transports import TRANSPORTS

_FLAGS = {"1": True, "true": True, "0": False, "false": False}


def check_seconds(name: str, value: object) -> float:
    """`value` as a positive number of seconds. Infinity is allowed, and means no limit."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, got {value!r}.")
    if not float(value) > 0:
        raise ValueError(
            f"{name} must be a positive number of seconds, or math.inf for no limit, got {value!r}."
        )
    return float(value)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options, which `configure` describes."""

    transport: str = "zmq"
    encrypt: bool | None = None  # None encrypts what is not on loopback
    address: str = ""
    secret: str = dataclasses.field(default="", repr=False)
    timeout: float = 600.0
    frozen_after: float = 30.0  # well under the 100 s after which JAX itself aborts the job
    log_after: float = 30.0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, kind = getattr(self, field.name), _kind_of(field)
            if kind is float:
                check_seconds(field.name, value)
            elif not isinstance(value, kind) and value is not field.default:
                raise TypeError(f"{field.name} must be a {kind.__name__}, got {type(value)}.")
        if self.transport not in TRANSPORTS:
            raise ValueError(
                f"transport must be one of {', '.join(map(repr, TRANSPORTS))}, "
                f"got {self.transport!r}."
            )
        if self.encrypt and not TRANSPORTS[self.transport].encrypts:
            raise ValueError(
                f"transport={self.transport!r} cannot encrypt. Use transport='zmq', or leave "
                "encrypt out."
            )


def _kind_of(field: dataclasses.Field[Any]) -> Any:
    return bool if field.default is None else type(field.default)


def from_environment() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for field in dataclasses.fields(Settings):
        variable = f"MULTIHOST_SYNC_{field.name.upper()}"
        if text := os.environ.get(variable):
            kind = _kind_of(field)
            try:
                found[field.name] = _FLAGS[text.lower()] if kind is bool else kind(text)
            except (KeyError, ValueError):
                wanted = "0 or 1" if kind is bool else "a number of seconds"
                raise ValueError(f"{variable} must be {wanted}, got {text!r}.") from None
    return found
