"""The JSON trace format, which both profilers write."""

from __future__ import annotations

import json
import math
from typing import Any

import msgspec
from msgspec import Raw, Struct

from op_cost_tracer._measured.events import NotATrace


class JsonEvent(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str | None = 0
    tid: int | str | None = 0
    ts: float = 0.0
    dur: float = 0.0
    args: Raw = Raw(b"{}")  # most are never needed, and are not decoded


class _Device(Struct):
    id: int = 0
    name: str = ""
    memory: float = msgspec.field(default=0.0, name="totalGlobalMem")


class _Job(Struct):
    rank: int = 0


class JsonTrace(Struct):
    events: list[JsonEvent] | None = msgspec.field(default=None, name="traceEvents")
    devices: list[_Device] = msgspec.field(default_factory=list, name="deviceProperties")
    job: _Job | None = msgspec.field(default=None, name="distributedInfo")


def parse_json(data: bytes | bytearray) -> JsonTrace:
    """Its errors quote nothing from the file."""
    try:
        parsed = _decoded(data)
    except msgspec.ValidationError as error:
        kind = ValueError if "traceEvents" in str(error) else NotATrace
        raise kind(f"is not a trace as a profiler writes it: {error}.") from None
    except msgspec.DecodeError as error:
        if "truncated" in str(error):
            raise ValueError("is truncated. Did the profiler finish writing it?") from None
        raise ValueError(f"is damaged: {error}.") from None
    trace = JsonTrace(parsed) if isinstance(parsed, list) else parsed
    if trace.events is None:
        raise NotATrace("is JSON, but not a profiler's trace: it has no traceEvents.")
    trace.events = [
        event
        for event in trace.events
        if event.ph == "M" or (event.ph == "X" and 0 <= event.dur < 1e13 and abs(event.ts) < 1e19)
    ]
    return trace


def _decoded(data: bytes | bytearray) -> JsonTrace | list[JsonEvent]:
    decoder = msgspec.json.Decoder(JsonTrace | list[JsonEvent], strict=False)
    encoding = json.detect_encoding(bytes(data[:4]))
    if encoding == "utf-8" and data.isascii():
        return decoder.decode(data)
    # Kineto copies the bytes of a kernel's name, whether or not they are UTF-8.
    return decoder.decode(data.decode(encoding, errors="replace"))


def arguments(event: JsonEvent) -> dict[str, Any]:
    found = msgspec.json.decode(event.args)
    return found if isinstance(found, dict) else {}


def number(value: object) -> float:
    """A figure that a trace may hold as text. Anything else is 0."""
    try:
        found = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return 0.0
    return found if math.isfinite(found) else 0.0
