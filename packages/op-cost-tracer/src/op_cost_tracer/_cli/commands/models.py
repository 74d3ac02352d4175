"""`op-cost models`."""

from __future__ import annotations

from types import SimpleNamespace

from op_cost_tracer._cli.output import write
from op_cost_tracer._models.families.registry import KNOWN_FAMILIES, read_architecture
from op_cost_tracer._options.presets import PRESETS
from op_cost_tracer._render.blocks import text_table
from op_cost_tracer._render.text import text


def run(arguments: SimpleNamespace) -> int:
    rows = []
    for name, config in sorted(PRESETS.items()):
        arch = read_architecture(config, name)
        total, active = (f"{count / 1e9:,.1f}B" for count in arch.count_params())
        active = "" if active == total else active
        rows.append([name, config["model_type"], str(len(arch.layers)), total, active])
    hint = (
        "A config.json, its folder or a hub id works too. These families are built in: "
        f"{', '.join(sorted(KNOWN_FAMILIES))}. Others are traced through transformers, on one device."
    )
    headers = ["preset", "family", "layers", "parameters", "active"]
    write(None, text([text_table("presets", "", headers, rows, hint=hint)]))
    return 0
