"""`op-cost models`."""

from __future__ import annotations

from argparse import Namespace

from op_cost_tracer._cli.output import write
from op_cost_tracer._models.families.registry import KNOWN_FAMILIES, read_architecture
from op_cost_tracer._render.text import plain, render, table
from op_cost_tracer._util.presets import PRESETS


def run(arguments: Namespace) -> int:
    rows = []
    for name, config in sorted(PRESETS.items()):
        arch = read_architecture(config, name)
        total, active = (f"{count / 1e9:,.1f}B" for count in arch.count_params())
        rows.append(
            [name, config["model_type"], str(len(arch.layers)), total, active * (active != total)]
        )
    families = f"A config.json, its folder or a hub id works too. These families are built in: {', '.join(sorted(KNOWN_FAMILIES))}."
    presets = table(["preset", "family", "layers", "parameters", "active"], rows, left=2)
    write(
        None,
        render(
            [
                presets,
                plain(families),
                plain("Others are traced through transformers, on one device."),
            ]
        ),
    )
    return 0
