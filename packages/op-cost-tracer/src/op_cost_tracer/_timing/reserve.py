"""The device memory that a program's arrays cannot have."""

from __future__ import annotations

from op_cost_tracer._hardware.profile import Hardware

_GIB = 2**30
_CONTEXT = {"gpu": 0.5 * _GIB, "tpu": 0.25 * _GIB}
_LIBRARIES, _COLLECTIVES, _ALLOCATOR = 0.25 * _GIB, 1.85 * _GIB, 0.03


def library_bytes(hardware: Hardware, devices: int) -> float:
    if hardware.platform != "gpu":
        return 0.0
    return _LIBRARIES + (_COLLECTIVES if devices > 1 else 0)


def reserved_bytes(hardware: Hardware, devices: int) -> int:
    runtime = _CONTEXT.get(hardware.platform, 0) + library_bytes(hardware, devices)
    return round(runtime + _ALLOCATOR * hardware.memory)


def usable_bytes(hardware: Hardware, devices: int) -> int:
    return hardware.memory - reserved_bytes(hardware, devices)
