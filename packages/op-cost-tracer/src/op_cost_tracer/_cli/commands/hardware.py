"""`op-cost hardware`."""

from __future__ import annotations

from types import SimpleNamespace

from op_cost_tracer._cli.output import write
from op_cost_tracer._public.hardware import Hardware, resolve, to_toml
from op_cost_tracer._render.blocks import text_table
from op_cost_tracer._render.text import text
from op_cost_tracer._timing.kernels import peak
from op_cost_tracer._util.units import format_bytes


def run(arguments: SimpleNamespace) -> int:
    if arguments.name:
        write(None, to_toml(resolve(arguments.name)))
    else:
        write(None, profiles_table([Hardware.named(name) for name in Hardware.names()]))
    return 0


def profiles_table(profiles: list[Hardware]) -> str:
    rows = [
        [
            profile.name,
            f"{peak(profile.matmul, 'bfloat16') / 1e12:,.4g}",
            format_bytes(profile.memory, binary=True),
            format_bytes(profile.memory_bandwidth) + "/s",
            format_bytes(profile.links.bandwidth) + "/s" if profile.links else "",
        ]
        for profile in profiles
    ]
    return text(
        [text_table("profiles", "", ["name", "bf16 TFLOP/s", "memory", "bandwidth", "link"], rows)]
    )
